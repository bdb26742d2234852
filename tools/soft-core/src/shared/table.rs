//! A table whose slots keep their type for ever, so that a stale key is harmless.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{Lock, ProcessKey};

/// A value of a table. All zeroes must be valid for it.
pub trait Entry {
    /// Called once, before the slot is first used.
    fn prepare(&self);
}

#[repr(C)]
struct Slot<T> {
    /// 0 while the slot is free.
    key: AtomicU32,
    generation: AtomicU32,
    owner: AtomicU32,
    next_free: AtomicU32,
    value: T,
}

/// A key is a slot's index below a generation that is never 0, in `KEY_BITS` bits.
#[repr(C)]
pub struct Table<T, const SLOTS: usize, const KEY_BITS: u32> {
    /// One more than the index of the first free slot.
    free: Lock<u32>,
    used: AtomicU32,
    slots: [Slot<T>; SLOTS],
}

impl<T: Entry, const SLOTS: usize, const KEY_BITS: u32> Table<T, SLOTS, KEY_BITS> {
    pub(super) fn prepare(&self) {
        self.free.prepare();
    }

    /// Takes a slot, which others can find only once `fill` has returned.
    pub fn claim(&self, owner: ProcessKey, fill: impl FnOnce(&T, u32)) -> Option<(u32, &T)> {
        let index = self.take_index()?;
        let slot = &self.slots[index];
        let generations = ((1u64 << KEY_BITS) / SLOTS as u64 - 1) as u32;
        let generation = slot.generation.load(Relaxed) % generations + 1;
        let key = generation * SLOTS as u32 + index as u32;
        slot.generation.store(generation, Relaxed);
        slot.owner.store(owner, Relaxed);
        fill(&slot.value, key);
        slot.key.store(key, Release);
        Some((key, &slot.value))
    }

    fn take_index(&self) -> Option<usize> {
        let mut free = self.free.lock();
        if let Some(index) = (*free as usize).checked_sub(1) {
            *free = self.slots[index].next_free.load(Relaxed);
            return Some(index);
        }
        let index = self.used.load(Relaxed);
        self.slots.get(index as usize)?.value.prepare();
        self.used.store(index + 1, Release);
        Some(index as usize)
    }

    #[inline]
    pub fn get(&self, key: u32) -> Option<&T> {
        let slot = &self.slots[key as usize % SLOTS];
        (key != 0 && slot.key.load(Acquire) == key).then_some(&slot.value)
    }

    pub fn release(&self, key: u32) {
        let index = key as usize % SLOTS;
        let slot = &self.slots[index];
        let mut free = self.free.lock();
        if key != 0 && slot.key.compare_exchange(key, 0, Release, Relaxed).is_ok() {
            slot.next_free.store(*free, Relaxed);
            *free = index as u32 + 1;
        }
    }

    /// The key, owner and value of each slot in use.
    pub fn iter(&self) -> impl Iterator<Item = (u32, ProcessKey, &T)> {
        self.slots[..self.used.load(Acquire) as usize]
            .iter()
            .map(|slot| (slot.key.load(Acquire), slot.owner.load(Relaxed), &slot.value))
            .filter(|&(key, ..)| key != 0)
    }

    pub(super) fn keys_of(&self, process: ProcessKey) -> impl Iterator<Item = u32> {
        self.iter().filter(move |&(_, owner, _)| owner == process).map(|(key, ..)| key)
    }
}
