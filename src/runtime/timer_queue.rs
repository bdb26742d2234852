//! Many deadlines for one timer. None is ever cancelled: its handler checks that it still applies.

use std::{collections::BTreeMap, time::Instant};

pub struct TimerQueue<T> {
    /// The serial number keeps equal deadlines apart, and in order.
    entries: BTreeMap<(Instant, u64), T>,
    serial: u64,
}

impl<T> Default for TimerQueue<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), serial: 0 }
    }
}

impl<T> TimerQueue<T> {
    pub fn insert(&mut self, deadline: Instant, event: T) {
        self.serial += 1;
        self.entries.insert((deadline, self.serial), event);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.entries.keys().next().map(|&(deadline, _)| deadline)
    }

    pub fn pop_expired(&mut self, now: Instant) -> Option<T> {
        self.entries.first_entry().filter(|entry| entry.key().0 <= now).map(|entry| entry.remove())
    }
}
