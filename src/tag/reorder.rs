//! Restores the order of numbered items, for the transports that do not promise it.

use std::collections::BTreeMap;

use crate::wire::frame::Malformed;

pub struct Reorder<T> {
    expected: u32,
    early: BTreeMap<u32, T>,
}

impl<T> Default for Reorder<T> {
    fn default() -> Self {
        Self { expected: 0, early: BTreeMap::new() }
    }
}

impl<T> Reorder<T> {
    /// Counts the item if it is the expected one.
    #[inline(always)]
    pub fn try_advance(&mut self, number: u32) -> bool {
        let is_expected = number == self.expected;
        self.expected = self.expected.wrapping_add(is_expected.into());
        is_expected
    }

    /// The same, unless other items wait for it.
    #[inline(always)]
    pub fn try_advance_alone(&mut self, number: u32) -> bool {
        !self.has_deferred() && self.try_advance(number)
    }

    pub fn defer(&mut self, number: u32, item: T) -> Result<(), Malformed> {
        self.early.insert(number, item).is_none().ok_or(Malformed)
    }

    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        !self.early.is_empty()
    }

    /// The deferred item that is expected now.
    pub fn pop_expected(&mut self) -> Option<T> {
        self.early.remove(&self.expected).inspect(|_| self.expected = self.expected.wrapping_add(1))
    }
}
