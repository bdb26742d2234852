//! Limits the outstanding requests, so that a cold all-to-all floods neither the peers nor the SA.

const MIN_SIZE: usize = 4;
const MAX_SIZE: usize = 32;

/// It grows by one with each new connection, and halves whenever a peer or the SA is found to be overloaded.
pub struct ConnectWindow {
    size: usize,
    used_count: usize,
}

impl Default for ConnectWindow {
    fn default() -> Self {
        Self { size: MAX_SIZE, used_count: 0 }
    }
}

impl ConnectWindow {
    pub fn is_full(&self) -> bool {
        self.used_count >= self.size
    }

    pub fn acquire(&mut self) {
        self.used_count += 1;
    }

    pub fn release(&mut self) {
        self.used_count -= 1;
    }

    pub fn grow(&mut self) {
        self.size = (self.size + 1).min(MAX_SIZE);
    }

    pub fn shrink(&mut self) {
        self.size = (self.size / 2).max(MIN_SIZE);
    }
}
