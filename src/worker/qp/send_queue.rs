//! The WQEs of a send queue, and what its outstanding work requests hold.
//!
//! Most requests are unsignaled. A completion stands for all requests before it.

use std::collections::VecDeque;

use crate::memory::Buffer;

/// Serial numbers count from here, which tells them from the `wr_id` of a receive.
const FIRST_SERIAL: u64 = 1 << 63;

pub enum Held {
    Buffer(Buffer),
    /// It counts against the pool's budget for unsignaled sends.
    UnsignaledBuffer(Buffer),
    /// A segment of the endpoint's operation with this index.
    Segment(usize),
    /// The target of a read, whose bytes belong at `address`.
    StagedGet {
        buffer: Buffer,
        address: u64,
        length: u32,
    },
    Atomic {
        operation: usize,
        result: Buffer,
    },
    /// They become usable with the completion.
    Credits(u8),
}

pub struct SendQueue {
    /// WQEs that are neither in use nor reserved.
    available_wqes: u32,
    /// At least every this many requests are signaled, which leaves WQEs for the time until the completion.
    signal_interval: u32,
    posts_until_signal: u32,
    posted: u64,
    completed: u64,
    /// The highest serial number in any completion.
    reported: u64,
    /// Reads that are outstanding. Soft-iWARP completes later sends ahead of them.
    reads: VecDeque<u64>,
    held: VecDeque<(u64, Held)>,
}

impl SendQueue {
    pub fn new(depth: u32) -> Self {
        let signal_interval = depth - depth / 4;
        Self {
            available_wqes: depth,
            signal_interval,
            posts_until_signal: signal_interval,
            posted: FIRST_SERIAL,
            completed: FIRST_SERIAL,
            reported: FIRST_SERIAL,
            reads: VecDeque::new(),
            held: VecDeque::new(),
        }
    }

    #[inline]
    pub fn available_wqes(&self) -> u32 {
        self.available_wqes
    }

    /// The serial number of the latest request.
    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn is_unused(&self) -> bool {
        self.posted == FIRST_SERIAL
    }

    #[inline]
    pub fn reserve(&mut self) {
        self.available_wqes -= 1;
    }

    /// Numbers the request for a reserved WQE, and says whether it must be signaled to free WQEs.
    #[inline]
    pub fn assign_serial(&mut self) -> (u64, bool) {
        self.posted += 1;
        self.posts_until_signal -= 1;
        if self.posts_until_signal > 0 {
            return (self.posted, false);
        }
        std::hint::cold_path();
        self.posts_until_signal = self.signal_interval;
        (self.posted, true)
    }

    /// The latest request is a read, for which only its own completion can stand.
    pub fn record_read(&mut self) {
        self.reads.push_back(self.posted);
    }

    /// Until the latest request has completed.
    #[inline]
    pub fn hold(&mut self, held: Held) {
        self.held.push_back((self.posted, held));
    }

    #[inline]
    pub fn complete_up_to(&mut self, serial: u64) {
        if (self.completed..=self.posted).contains(&serial) {
            self.reads.pop_front_if(|read| *read == serial);
            self.reported = self.reported.max(serial);
            let completed = self.reads.front().map_or(self.reported, |read| self.reported.min(read - 1));
            self.available_wqes += (completed - self.completed) as u32;
            self.completed = completed;
        }
    }

    #[inline]
    pub fn pop_completed(&mut self) -> Option<Held> {
        self.held.pop_front_if(|(serial, _)| *serial <= self.completed).map(|(_, held)| held)
    }

    /// From now on no completion releases anything.
    #[cold]
    pub fn ignore_completions(&mut self) {
        self.held.iter_mut().for_each(|(serial, _)| *serial = u64::MAX);
    }

    /// For a queue pair that no longer exists.
    pub fn into_held(self) -> impl Iterator<Item = Held> {
        self.held.into_iter().map(|(_, held)| held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post(queue: &mut SendQueue) -> u64 {
        queue.reserve();
        queue.assign_serial().0
    }

    #[test]
    fn a_later_send_does_not_complete_a_read() {
        let mut queue = SendQueue::new(8);
        let read = post(&mut queue);
        queue.record_read();
        queue.hold(Held::Segment(7));
        let send = post(&mut queue);

        queue.complete_up_to(send);
        assert!(queue.pop_completed().is_none());
        queue.complete_up_to(read);
        assert!(matches!(queue.pop_completed(), Some(Held::Segment(7))));
        assert_eq!((queue.completed(), queue.available_wqes()), (send, 8));
    }

    #[test]
    fn a_later_send_does_not_complete_a_refused_write() {
        let mut queue = SendQueue::new(8);
        post(&mut queue);
        queue.hold(Held::Segment(1));
        queue.ignore_completions();
        let send = post(&mut queue);

        queue.complete_up_to(send);
        assert!(queue.pop_completed().is_none());
    }
}
