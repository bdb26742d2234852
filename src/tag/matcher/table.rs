//! Finds a value by its channel's key, in constant time and with no memory for the keys that are not in use.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;

use crate::wire::tagged::ChannelKey;

const CACHE_BITS: u32 = 8;
/// No context has this number.
const NO_KEY: ChannelKey = ChannelKey::new(u32::MAX, -1);

pub struct ChannelTable<T> {
    /// Direct-mapped. A hit costs a third of a look-up in `indexes`.
    cache: [(ChannelKey, usize); 1 << CACHE_BITS],
    indexes: FxHashMap<ChannelKey, usize>,
    /// Not a slab, whose check for a vacant entry every message would pay.
    values: Vec<T>,
    vacant_indexes: Vec<usize>,
}

impl<T: Default> ChannelTable<T> {
    pub fn new() -> Self {
        let (indexes, values, vacant_indexes) = Default::default();
        Self { cache: [(NO_KEY, usize::MAX); _], indexes, values, vacant_indexes }
    }

    /// Fibonacci hashing, which also spreads the ranks of a stencil that are a power of two apart.
    #[inline(always)]
    fn get_cache_index(key: ChannelKey) -> usize {
        (key.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - CACHE_BITS)) as usize
    }

    /// Misses a key that `find` has not been asked for lately.
    #[inline(always)]
    pub fn get_cached(&self, key: ChannelKey) -> Option<&T> {
        let (cached_key, index) = self.cache[Self::get_cache_index(key)];
        if cached_key == key { self.values.get(index) } else { None }
    }

    #[inline(always)]
    pub fn get_cached_mut(&mut self, key: ChannelKey) -> Option<&mut T> {
        let (cached_key, index) = self.cache[Self::get_cache_index(key)];
        if cached_key == key { self.values.get_mut(index) } else { None }
    }

    #[inline(always)]
    pub fn find(&mut self, key: ChannelKey) -> Option<usize> {
        match self.cache[Self::get_cache_index(key)] {
            (cached_key, index) if cached_key == key && key != NO_KEY => Some(index),
            _ => self.find_uncached(key),
        }
    }

    #[cold]
    fn find_uncached(&mut self, key: ChannelKey) -> Option<usize> {
        let index = *self.indexes.get(&key)?;
        self.cache[Self::get_cache_index(key)] = (key, index);
        Some(index)
    }

    /// The key must be new.
    pub fn insert(&mut self, key: ChannelKey, value: T) -> usize {
        let index = self.vacant_indexes.pop().unwrap_or_else(|| {
            self.values.push(T::default());
            self.values.len() - 1
        });
        self.values[index] = value;
        self.indexes.insert(key, index);
        index
    }

    pub fn remove(&mut self, key: ChannelKey) {
        if let Some(index) = self.indexes.remove(&key) {
            self.cache[Self::get_cache_index(key)] = (NO_KEY, usize::MAX);
            self.values[index] = T::default();
            self.vacant_indexes.push(index);
        }
    }
}

impl<T> Index<usize> for ChannelTable<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: usize) -> &T {
        &self.values[index]
    }
}

impl<T> IndexMut<usize> for ChannelTable<T> {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut self.values[index]
    }
}
