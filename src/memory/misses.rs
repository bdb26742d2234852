//! Counts the misses of recent addresses, to find the buffers that are reused.

use rustc_hash::FxHashMap;

/// At least this many of the latest addresses are remembered, and at most twice as many.
const GENERATION_SIZE: usize = 14_000;
/// The most misses of an address between two attempts to cache it.
const MAX_BACKOFF: u32 = 64;

#[derive(Clone, Copy)]
struct Entry {
    miss_count: u32,
    /// The `miss_count` from which the address is cached.
    next_attempt: u32,
    /// Whether the last attempt found memory that cannot be monitored.
    is_uncacheable: bool,
}

impl Entry {
    const UNUSED: Self = Self { miss_count: 0, next_attempt: 2, is_uncacheable: false };
}

#[derive(Default)]
pub struct Misses {
    current: FxHashMap<usize, Entry>,
    previous: FxHashMap<usize, Entry>,
}

impl Misses {
    fn get_or_insert(&mut self, address: usize) -> &mut Entry {
        if self.current.len() == GENERATION_SIZE && !self.current.contains_key(&address) {
            std::mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        self.current.entry(address).or_insert_with(|| self.previous.remove(&address).unwrap_or(Entry::UNUSED))
    }

    /// A hit counts as a first use, so that the next miss, with another length or access flags, is cached.
    pub fn record_hit(&mut self, address: usize) {
        *self.get_or_insert(address) = Entry { miss_count: 1, ..Entry::UNUSED };
    }

    /// Returns the miss count of `address` if an attempt to cache it is due.
    pub fn record_miss(&mut self, address: usize) -> Option<u32> {
        let entry = self.get_or_insert(address);
        entry.miss_count = entry.miss_count.saturating_add(1);
        (entry.miss_count >= entry.next_attempt).then_some(entry.miss_count)
    }

    /// Counts a miss and returns `true`, if `address` was uncacheable and the next attempt is not yet due.
    pub fn record_miss_if_uncacheable(&mut self, address: usize) -> bool {
        let entry = self.current.get_mut(&address).or_else(|| self.previous.get_mut(&address));
        let entry = entry.filter(|entry| entry.is_uncacheable && entry.miss_count < entry.next_attempt - 1);
        entry.map(|entry| entry.miss_count += 1).is_some()
    }

    /// Backs off until the next hit: an address that `malloc` returns repeatedly looks reused, and never hits.
    pub fn record_attempt(&mut self, address: usize, is_uncacheable: bool) {
        let entry = self.get_or_insert(address);
        entry.is_uncacheable = is_uncacheable;
        entry.next_attempt = entry.miss_count.saturating_add(entry.miss_count.min(MAX_BACKOFF));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_start_at_the_second_miss_and_back_off_until_a_hit() {
        let mut misses = Misses::default();
        let attempts: Vec<_> = (0..200)
            .filter_map(|_| misses.record_miss(0x1000).inspect(|_| misses.record_attempt(0x1000, false)))
            .collect();
        assert_eq!(attempts, [2, 4, 8, 16, 32, 64, 128, 192]);
        misses.record_hit(0x1000);
        assert_eq!(misses.record_miss(0x1000), Some(2));
    }

    #[test]
    fn a_rotating_working_set_is_remembered_in_bounded_space() {
        let mut misses = Misses::default();
        let mut count_due =
            |pages: std::ops::Range<usize>| pages.filter_map(|page| misses.record_miss(page << 12)).count();
        assert_eq!(count_due(0..50_000), 0);
        for _ in 0..3 {
            assert_eq!(count_due(50_000 - GENERATION_SIZE..50_000), GENERATION_SIZE);
        }
        assert!(misses.current.len() + misses.previous.len() <= 2 * GENERATION_SIZE);
    }
}
