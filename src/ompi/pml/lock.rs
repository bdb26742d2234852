//! A lock that costs no atomic operation while only one thread can use it.

use std::{
    cell::UnsafeCell,
    ops::{Deref, DerefMut},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use parking_lot::lock_api::RawMutex;

use crate::worker::RawWorkerLock;

/// While it is disabled, only the application may take it, from one thread at a time. It is never taken twice by one
/// thread, because nothing that can call back runs under it.
pub struct OptionalLock<T> {
    /// Changed only under `raw`, and while no guard exists.
    is_enabled: AtomicBool,
    raw: RawWorkerLock,
    value: UnsafeCell<T>,
}

impl<T: Default> Default for OptionalLock<T> {
    fn default() -> Self {
        Self { is_enabled: AtomicBool::new(false), raw: RawWorkerLock::INIT, value: UnsafeCell::default() }
    }
}

impl<T> OptionalLock<T> {
    #[inline(always)]
    pub fn is_enabled(&self) -> bool {
        self.is_enabled.load(Relaxed)
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        let is_locked = self.is_enabled();
        if is_locked {
            std::hint::cold_path();
            self.raw.lock();
        }
        Guard { lock: self, is_locked }
    }

    /// For a short path that the application takes only when it needs no lock.
    #[inline(always)]
    pub fn get_if_disabled(&self) -> Option<Guard<'_, T>> {
        (!self.is_enabled()).then(|| Guard { lock: self, is_locked: false })
    }

    /// For a thread that may use it only while it is enabled.
    pub fn lock_if_enabled(&self) -> Option<Guard<'_, T>> {
        let guard = self.lock_raw();
        self.is_enabled().then_some(guard)
    }

    fn lock_raw(&self) -> Guard<'_, T> {
        self.raw.lock();
        Guard { lock: self, is_locked: true }
    }

    /// # Safety
    /// If it is disabled, the caller is the application, and holds no guard.
    pub unsafe fn enable(&self) {
        if !self.is_enabled() {
            let _guard = self.lock_raw();
            self.is_enabled.store(true, Relaxed);
        }
    }

    /// # Safety
    /// The caller is the application's only calling thread. If `is_unused` holds, other threads will take it only through
    /// `lock_if_enabled`.
    pub unsafe fn disable_if(&self, is_unused: impl FnOnce(&T) -> bool) {
        let guard = self.lock_raw();
        if is_unused(&guard) {
            self.is_enabled.store(false, Relaxed);
        }
    }
}

pub struct Guard<'a, T> {
    lock: &'a OptionalLock<T>,
    is_locked: bool,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard has the lock, or its thread is the only one that may take it.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as for `deref`.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_locked {
            std::hint::cold_path();
            // SAFETY: this guard has taken it.
            unsafe { self.lock.raw.unlock(()) };
        }
    }
}
