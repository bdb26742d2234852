//! Values that each cover a range of addresses, with the order in which they were used.

use std::{collections::BTreeMap, ops::Range};

struct Entry<T> {
    end: usize,
    last_used: u64,
    value: T,
}

/// Within a class no range contains another, so the ends rise with the starts, and one step of the
/// tree finds a cover or an overlap.
pub struct Ranges<T> {
    entries: BTreeMap<(u32, usize), Entry<T>>,
    by_age: BTreeMap<u64, (u32, usize)>,
    clock: u64,
    bytes: usize,
}

impl<T> Ranges<T> {
    pub fn new() -> Self {
        Self { entries: BTreeMap::new(), by_age: BTreeMap::new(), clock: 0, bytes: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// A value of this class that covers all of `range`. Finding it counts as a use.
    pub fn cover(&mut self, class: u32, range: &Range<usize>) -> Option<&T> {
        let (&key, entry) = self.entries.range_mut((class, 0)..=(class, range.start)).next_back()?;
        if entry.end < range.end {
            return None;
        }
        if entry.last_used != self.clock {
            self.by_age.remove(&entry.last_used);
            self.clock += 1;
            entry.last_used = self.clock;
            self.by_age.insert(self.clock, key);
        }
        Some(&entry.value)
    }

    /// `range` must have no cover. It replaces the ranges that it contains.
    pub fn insert(&mut self, class: u32, range: Range<usize>, value: T) {
        while let Some((&key, entry)) = self.entries.range((class, range.start)..(class, range.end)).next()
            && entry.end <= range.end
        {
            self.remove(key);
        }
        self.clock += 1;
        self.bytes += range.len();
        self.by_age.insert(self.clock, (class, range.start));
        self.entries.insert((class, range.start), Entry { end: range.end, last_used: self.clock, value });
    }

    /// Removes every value that overlaps `range`, whatever its class.
    pub fn remove_overlapping(&mut self, range: &Range<usize>) {
        while let Some(key) = self.find_overlap(range) {
            self.remove(key);
        }
    }

    pub fn overlaps(&self, range: &Range<usize>) -> bool {
        self.find_overlap(range).is_some()
    }

    fn find_overlap(&self, range: &Range<usize>) -> Option<(u32, usize)> {
        let mut next_class = 0;
        while let Some((&(class, _), _)) = self.entries.range((next_class, 0)..).next() {
            if let Some((&key, entry)) = self.entries.range((class, 0)..(class, range.end)).next_back()
                && entry.end > range.start
            {
                return Some(key);
            }
            next_class = class + 1;
        }
        None
    }

    /// Removes the least recently used value that `may_go` accepts, if there is one.
    pub fn remove_oldest(&mut self, may_go: impl Fn(&T) -> bool) -> bool {
        let oldest = self.by_age.values().copied().find(|key| may_go(&self.entries[key].value));
        oldest.map(|key| self.remove(key)).is_some()
    }

    fn remove(&mut self, key: (u32, usize)) {
        if let Some(entry) = self.entries.remove(&key) {
            self.by_age.remove(&entry.last_used);
            self.bytes -= entry.end - key.1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn it_agrees_with_a_plain_list(steps in prop::collection::vec((0..4, 0..2u32, 0..40usize, 1..12usize), 0..80)) {
            let mut ranges = Ranges::new();
            let mut oldest_first: Vec<(u32, Range<usize>)> = Vec::new();
            let contains = |outer: &Range<usize>, inner: &Range<usize>| outer.start <= inner.start && inner.end <= outer.end;
            for (action, class, start, length) in steps {
                let range = start..start + length;
                if action == 0 {
                    let overlaps = oldest_first.iter().any(|(_, other)| range.start < other.end && other.start < range.end);
                    prop_assert_eq!(ranges.overlaps(&range), overlaps);
                    ranges.remove_overlapping(&range);
                    oldest_first.retain(|(_, other)| other.end <= range.start || range.end <= other.start);
                } else if action == 1 {
                    prop_assert_eq!(ranges.remove_oldest(|_| true), !oldest_first.is_empty());
                    oldest_first.drain(..oldest_first.len().min(1));
                } else if let Some(found) = ranges.cover(class, &range).cloned() {
                    prop_assert!(contains(&found, &range));
                    let place = oldest_first.iter().position(|entry| *entry == (class, found.clone())).unwrap();
                    oldest_first[place..].rotate_left(1);
                } else {
                    prop_assert!(!oldest_first.iter().any(|(other, outer)| *other == class && contains(outer, &range)));
                    oldest_first.retain(|(other, inner)| *other != class || !contains(&range, inner));
                    oldest_first.push((class, range.clone()));
                    ranges.insert(class, range.clone(), range);
                }
                prop_assert_eq!(ranges.len(), oldest_first.len());
                prop_assert_eq!(ranges.bytes(), oldest_first.iter().map(|(_, range)| range.len()).sum::<usize>());
            }
        }
    }
}
