//! A lock between processes. Waiters sleep, and the death of the holder frees it.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};

/// It starts a cache line, so that taking it does not disturb readers of its neighbours.
#[repr(C, align(64))]
pub struct Lock<T> {
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    value: UnsafeCell<T>,
}

// SAFETY: the mutex gives one thread at a time access to the value.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Not `Send`: a robust mutex belongs to the thread that took it.
pub struct Guard<'a, T>(&'a Lock<T>, PhantomData<*mut ()>);

impl<T> Lock<T> {
    /// Turns zeroed memory, which nobody else can reach yet, into a lock.
    pub(super) fn prepare(&self) {
        let mut attributes = MaybeUninit::uninit();
        // SAFETY: the attributes are initialised before use, and the mutex is not in use.
        unsafe {
            libc::pthread_mutexattr_init(attributes.as_mut_ptr());
            libc::pthread_mutexattr_setpshared(attributes.as_mut_ptr(), libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes.as_mut_ptr(), libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(self.mutex.get(), attributes.as_ptr());
        }
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        // SAFETY: every reachable lock has been prepared. Holders order their writes so that the value
        // is usable wherever they die.
        unsafe {
            if libc::pthread_mutex_lock(self.mutex.get()) == libc::EOWNERDEAD {
                libc::pthread_mutex_consistent(self.mutex.get());
            }
        }
        Guard(self, PhantomData)
    }

    /// Whether the holder has died, found without a system call or a write.
    #[inline]
    pub fn is_abandoned(&self) -> bool {
        const FUTEX_OWNER_DIED: u32 = 1 << 30;
        // SAFETY: glibc's mutex begins with the futex word, which it and the kernel change atomically.
        let word = unsafe { AtomicU32::from_ptr(self.mutex.get().cast()) };
        word.load(Ordering::Acquire) & FUTEX_OWNER_DIED != 0
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the guard holds the mutex.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the mutex.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    fn drop(&mut self) {
        // SAFETY: this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.0.mutex.get()) };
    }
}

/// Keeps a value that one side writes off the cache lines that the other side reads.
#[repr(C, align(64))]
pub struct OwnLine<T>(pub T);
