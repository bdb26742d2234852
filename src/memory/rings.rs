//! Counts the rings that a driver pins for its queues.

use std::sync::Arc;

use crate::{counters::Counters, runtime::memlock::Reservation};

/// In the budget and in `pinned_bytes` for as long as it lives.
pub(super) struct PinnedRing {
    bytes: usize,
    counters: Arc<Counters>,
    _reservation: Reservation,
}

impl PinnedRing {
    pub fn new(bytes: usize, counters: Arc<Counters>, _reservation: Reservation) -> Self {
        counters.note_pinned(bytes);
        Self { bytes, counters, _reservation }
    }
}

impl Drop for PinnedRing {
    fn drop(&mut self) {
        self.counters.note_unpinned(self.bytes);
    }
}
