//! Limits what monitoring costs the process: unmerged mappings, and reads of `/proc/self/maps`.
//!
//! Memory that is mapped and touched beside a monitored mapping gets its own `anon_vma` in the kernel. The two
//! then never merge, even once unregistered, so such splits can only be limited by monitoring less.

use super::mappings::{Mapping, mappings};

/// The lines of `/proc/self/maps` that one request pays for, and the most that can be saved up.
const LINES_PER_REQUEST: isize = 64;
const MAX_LINE_CREDIT: isize = 1 << 16;
const REQUESTS_PER_COUNT: usize = 32;

pub struct MonitorBudget {
    line_credit: isize,
    requests_until_count: usize,
    /// The lowest count of splits so far. These are taken to be the application's own.
    baseline: usize,
    added_splits: usize,
}

impl MonitorBudget {
    pub fn new() -> Self {
        Self { line_credit: MAX_LINE_CREDIT, requests_until_count: 0, baseline: usize::MAX, added_splits: 0 }
    }

    /// Whether a buffer that has missed `miss_count` times may have its mapping looked up and monitored.
    pub fn admit_request(&mut self, miss_count: u32) -> bool {
        self.line_credit = MAX_LINE_CREDIT.min(self.line_credit + LINES_PER_REQUEST);
        if self.line_credit < 0 {
            return false;
        }
        if self.requests_until_count == 0 {
            self.count_added_splits();
        }
        self.requests_until_count -= 1;
        u64::from(miss_count) >= compute_required_misses(self.added_splits)
    }

    /// The process's mappings. Each one that is read is charged.
    pub fn read_mappings(&mut self) -> impl Iterator<Item = Mapping> {
        mappings().inspect(|_| self.line_credit -= 1)
    }

    pub fn count_added_splits(&mut self) -> usize {
        let mut previous: Option<Mapping> = None;
        let mut split_count = 0;
        for mapping in self.read_mappings() {
            split_count += usize::from(previous.is_some_and(|previous| previous.is_split_from(&mapping)));
            previous = Some(mapping);
        }
        self.baseline = self.baseline.min(split_count);
        self.added_splits = split_count - self.baseline;
        self.requests_until_count = REQUESTS_PER_COUNT;
        self.added_splits
    }
}

/// The linear term stops buffers that are used a few times early. The exponential term stops all at 8,192 splits.
fn compute_required_misses(added_splits: usize) -> u64 {
    1 + added_splits as u64 / 64 + (1 << (added_splits / 256).min(32))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_miss_count_has_a_split_limit() {
        let find_limit =
            |miss_count: u32| (0..).find(|&splits| compute_required_misses(splits) > miss_count.into());
        assert_eq!([1, 2, 3, 10, 1000, u32::MAX].map(find_limit), [0, 64, 128, 512, 2560, 8192].map(Some));
    }
}
