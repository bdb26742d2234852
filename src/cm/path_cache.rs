//! InfiniBand path records by GID pair, in memory that the ranks of a node share.
//!
//! Any of them may be stopped or killed at any point, so there is no lock. A record counts only if its checksum
//! matches, and a claim on a query only saves duplicates: another rank can take it over.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    num::NonZeroU64,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
};

use crate::verbs::{PathKey, PathRecord};

/// The epoch, which is part of every checksum, and the count of the SA's answers.
const HEADER_WORDS: usize = 2;
/// The key's hash, the claim, the checksum and the record.
const SLOT_WORDS: usize = 3 + size_of::<PathRecord>() / size_of::<u64>();
/// A key that finds this many slots taken shares the first, whose record the checksum keeps apart.
const MAX_SEARCH_LENGTH: usize = 32;

/// Identifies one query.
pub type Claim = NonZeroU64;

pub type Words = dyn AsRef<[AtomicU64]> + Send + Sync;

#[derive(Clone)]
pub struct PathCache {
    words: Arc<Words>,
}

/// One key's part of the cache.
pub struct PathEntry<'a> {
    key_hash: u64,
    header: &'a [AtomicU64],
    claim: &'a AtomicU64,
    checksum: &'a AtomicU64,
    record: &'a [AtomicU64],
}

fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish().max(1)
}

impl PathCache {
    pub const fn count_words(slot_count: usize) -> usize {
        HEADER_WORDS + slot_count * SLOT_WORDS
    }

    /// `words` are zero at first, and hold at least one slot.
    pub fn new(words: Arc<Words>) -> Self {
        Self { words }
    }

    /// On the heap. Its clones share it.
    pub fn with_capacity(slot_count: usize) -> Self {
        Self::new(Arc::new((0..Self::count_words(slot_count)).map(|_| AtomicU64::new(0)).collect::<Vec<_>>()))
    }

    fn words(&self) -> &[AtomicU64] {
        (*self.words).as_ref()
    }

    pub fn clear(&self) {
        self.words()[0].fetch_add(1, SeqCst);
    }

    /// How many records have been stored. While it rises, the SA is alive.
    pub fn get_answer_count(&self) -> u64 {
        self.words()[1].load(SeqCst)
    }

    pub fn get_entry(&self, key: &PathKey) -> PathEntry<'_> {
        let (key_hash, (header, slots)) = (compute_hash(key), self.words().split_at(HEADER_WORDS));
        let (slots, _) = slots.as_chunks::<SLOT_WORDS>();
        let get_slot = |offset| &slots[((key_hash >> 32) as usize + offset) % slots.len()];
        let found = (0..MAX_SEARCH_LENGTH).map(get_slot).find(|slot| {
            slot[0].compare_exchange(0, key_hash, SeqCst, SeqCst).err().is_none_or(|hash| hash == key_hash)
        });
        let [_, claim, checksum, record @ ..] = found.unwrap_or_else(|| get_slot(0));
        PathEntry { key_hash, header, claim, checksum, record }
    }
}

impl PathEntry<'_> {
    fn compute_checksum(&self, record: &PathRecord) -> u64 {
        compute_hash((self.header[0].load(SeqCst), self.key_hash, record.0))
    }

    pub fn load(&self) -> Option<PathRecord> {
        let record = PathRecord(std::array::from_fn(|index| self.record[index].load(SeqCst)));
        (self.checksum.load(SeqCst) == self.compute_checksum(&record)).then_some(record)
    }

    pub fn store(&self, record: &PathRecord) {
        self.record.iter().zip(record.0).for_each(|(word, value)| word.store(value, SeqCst));
        self.checksum.store(self.compute_checksum(record), SeqCst);
        self.header[1].fetch_add(1, SeqCst);
    }

    pub fn invalidate(&self) {
        self.checksum.store(0, SeqCst);
    }

    /// Succeeds if there is no claim, or only the `expired` one. Otherwise it returns the one in force.
    pub fn try_claim(&self, claim: Claim, expired: Option<Claim>) -> Result<(), Claim> {
        let is_free = |word| word == 0 || Claim::new(word) == expired;
        let result = self.claim.try_update(SeqCst, SeqCst, |word| is_free(word).then_some(claim.get()));
        result.map(drop).map_err(|word| Claim::new(word).expect("0 is free"))
    }

    /// Does nothing if `claim` has been taken over.
    pub fn release(&self, claim: Claim) {
        let _ = self.claim.compare_exchange(claim.get(), 0, SeqCst, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_key(host: u8) -> PathKey {
        PathKey { gids: [[0; 16], [host; 16]], pkey: 0xffff, type_of_service: None }
    }

    #[test]
    fn a_full_cache_never_returns_the_record_of_another_key() {
        let cache = PathCache::with_capacity(4);
        let load = |host| cache.get_entry(&create_key(host)).load();
        for host in 0..50 {
            assert_eq!(load(host), None);
            cache.get_entry(&create_key(host)).store(&PathRecord([host.into(); 8]));
            assert_eq!(load(host), Some(PathRecord([host.into(); 8])));
        }
        assert_eq!((0..50).filter_map(load).count(), 4);
    }

    #[test]
    fn a_partly_written_or_cleared_record_is_a_miss() {
        let cache = PathCache::with_capacity(4);
        let entry = cache.get_entry(&create_key(1));
        entry.store(&PathRecord([1; 8]));
        entry.record[3].store(2, SeqCst);
        assert_eq!(entry.load(), None);
        entry.store(&PathRecord([1; 8]));
        cache.clear();
        assert_eq!(entry.load(), None);
    }

    #[test]
    fn only_one_rank_takes_over_an_expired_claim() {
        let cache = PathCache::with_capacity(4);
        let (entry, [a, b, c]) =
            (cache.get_entry(&create_key(1)), [1, 2, 3].map(|id| Claim::new(id).unwrap()));
        assert_eq!([entry.try_claim(a, None), entry.try_claim(b, None)], [Ok(()), Err(a)]);
        assert_eq!([entry.try_claim(b, Some(a)), entry.try_claim(c, Some(a))], [Ok(()), Err(b)]);
        entry.release(a);
        assert_eq!(entry.try_claim(c, None), Err(b));
        entry.release(b);
        assert_eq!(entry.try_claim(c, None), Ok(()));
    }
}
