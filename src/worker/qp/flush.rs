//! A work request whose completion proves that all before it have arrived, and the keepalive that uses it.
//!
//! On iWARP a send or a write completes once TCP has taken it, so a flush is a read. The peer's device answers that
//! even while its process is stopped. Elsewhere a flush is a write of no bytes, which needs no key.

use std::time::Duration;

use super::send_queue::{Held, SendQueue};
use crate::{
    verbs::{Operation, sys},
    wire::connection::ConnParams,
};

pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
/// Counted in rounds, not by the clock, so that time during which this process was stopped does not count.
const MAX_SILENT_ROUNDS: u32 = 9;

pub struct Flush {
    /// Where the read puts its byte. `None` unless on iWARP.
    read_target: Option<sys::ibv_sge>,
    is_requested: bool,
    last_serial: u64,
    /// What the next flush's completion releases.
    waiting: Vec<Held>,
    completed_at_last_round: u64,
    silent_rounds: u32,
}

impl Flush {
    pub fn new(read_target: Option<sys::ibv_sge>, queue: &SendQueue) -> Self {
        let (last_serial, completed_at_last_round) = (queue.posted(), queue.posted());
        Self {
            read_target,
            is_requested: false,
            last_serial,
            waiting: Vec::new(),
            completed_at_last_round,
            silent_rounds: 0,
        }
    }

    /// Whether a completion does not prove arrival.
    #[inline]
    pub fn is_needed(&self) -> bool {
        self.read_target.is_some()
    }

    #[inline]
    pub fn is_requested(&self) -> bool {
        self.is_requested
    }

    pub fn is_outstanding(&self, queue: &SendQueue) -> bool {
        self.last_serial > queue.completed()
    }

    /// Whether everything that was posted has arrived.
    pub fn is_confirmed(&self, queue: &SendQueue) -> bool {
        queue.completed() == queue.posted() && (!self.is_needed() || self.last_serial == queue.posted())
    }

    pub fn request(&mut self, held: Option<Held>) {
        self.is_requested = true;
        self.waiting.extend(held);
    }

    pub fn get_operation(&self, remote: &ConnParams) -> (Operation, sys::ibv_sge) {
        let (address, key) = (remote.flush_address, remote.flush_rkey);
        match self.read_target {
            Some(target) => (Operation::Read { address, key }, target),
            None => (Operation::Write { address, key }, sys::ibv_sge::default()),
        }
    }

    /// The latest request of `queue` is the flush.
    pub fn record_post(&mut self, queue: &mut SendQueue) {
        (self.is_requested, self.last_serial) = (false, queue.posted());
        self.waiting.drain(..).for_each(|held| queue.hold(held));
    }

    /// Notices a dead iWARP link, over which TCP would retry for a quarter of an hour. Fails with the time of silence.
    pub fn run_keepalive_round(&mut self, queue: &SendQueue) -> Result<(), Duration> {
        let is_silent = self.is_outstanding(queue) || self.is_requested;
        let has_advanced =
            std::mem::replace(&mut self.completed_at_last_round, queue.completed()) != queue.completed();
        self.silent_rounds = if is_silent && !has_advanced { self.silent_rounds + 1 } else { 0 };
        // Also behind one that is outstanding. Soft-iWARP leaves bytes unread if they arrive while it accepts the
        // connection, until more arrive.
        self.is_requested |= !self.is_confirmed(queue);
        // The round that requested the flush counts too.
        (self.silent_rounds + 1 < MAX_SILENT_ROUNDS).ok_or(KEEPALIVE_INTERVAL * MAX_SILENT_ROUNDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn post_request(queue: &mut SendQueue) -> u64 {
        queue.reserve();
        queue.assign_serial().0
    }

    #[test]
    fn an_unanswered_flush_is_repeated_until_the_timeout() {
        let mut queue = SendQueue::new(32);
        let mut flush = Flush::new(Some(sys::ibv_sge::default()), &queue);
        post_request(&mut queue);
        let mut flush_count = 0;
        while flush.run_keepalive_round(&queue).is_ok() {
            assert!(flush.is_requested());
            post_request(&mut queue);
            flush.record_post(&mut queue);
            flush_count += 1;
        }
        assert_eq!(flush_count, MAX_SILENT_ROUNDS - 1);
    }

    #[test]
    fn a_confirmed_connection_needs_no_flush() {
        let mut queue = SendQueue::new(32);
        let mut flush = Flush::new(Some(sys::ibv_sge::default()), &queue);
        let serial = post_request(&mut queue);
        flush.record_post(&mut queue);
        queue.complete_up_to(serial);
        assert!((0..2 * MAX_SILENT_ROUNDS).all(|_| flush.run_keepalive_round(&queue).is_ok()));
        assert!(!flush.is_requested());
    }
}
