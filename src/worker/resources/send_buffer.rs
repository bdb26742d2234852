//! Copies of messages that wait for a credit, so that their sends complete while the receiver computes.
//!
//! The copies are in unpinned memory, and all peers share one budget. Beyond it a send stays incomplete.

/// From this length up a copy's memory is reused, since malloc would return it to the kernel after each burst.
const MIN_REUSED_LENGTH: usize = 4 << 10;
const MAX_REUSED_BYTES: usize = 16 << 20;

/// It has been reported as sent, and must be given back to `SendBuffer::release`.
pub struct BufferedMessage {
    storage: Box<[u8]>,
    length: u32,
    tag: u8,
}

impl BufferedMessage {
    pub fn tag(&self) -> u8 {
        self.tag
    }

    pub fn bytes(&self) -> &[u8] {
        &self.storage[..self.length as usize]
    }
}

pub struct SendBuffer {
    limit: usize,
    used_bytes: usize,
    free_list: Vec<Box<[u8]>>,
    free_bytes: usize,
}

impl SendBuffer {
    /// What a copy costs besides its bytes: its queue entry, twice for the queue's spare capacity, and malloc's header.
    pub const OVERHEAD_PER_COPY: usize = 2 * size_of::<BufferedMessage>() + 32;

    pub fn new(limit: usize) -> Self {
        Self { limit, used_bytes: 0, free_list: Vec::new(), free_bytes: 0 }
    }

    pub fn has_capacity_for(&self, length: usize) -> bool {
        self.used_bytes + length + Self::OVERHEAD_PER_COPY <= self.limit
    }

    pub fn copy_message(&mut self, tag: u8, length: usize, fill: impl FnOnce(&mut [u8])) -> BufferedMessage {
        let reused = (length >= MIN_REUSED_LENGTH).then(|| self.pop_free_storage()).flatten();
        let mut storage = reused
            .filter(|storage| (length..length + length / 4).contains(&storage.len()))
            .unwrap_or_else(|| vec![0; length].into());
        fill(&mut storage[..length]);
        self.used_bytes += storage.len() + Self::OVERHEAD_PER_COPY;
        while self.used_bytes + self.free_bytes > self.limit && self.pop_free_storage().is_some() {}
        BufferedMessage { storage, length: length as u32, tag }
    }

    fn pop_free_storage(&mut self) -> Option<Box<[u8]>> {
        self.free_list.pop().inspect(|storage| self.free_bytes -= storage.len())
    }

    pub fn release(&mut self, BufferedMessage { storage, .. }: BufferedMessage) {
        self.used_bytes -= storage.len() + Self::OVERHEAD_PER_COPY;
        if storage.len() >= MIN_REUSED_LENGTH && self.free_bytes + storage.len() <= MAX_REUSED_BYTES {
            self.free_bytes += storage.len();
            self.free_list.push(storage);
        }
    }

    #[cfg(test)]
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }
}
