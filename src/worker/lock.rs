//! The worker's lock: one atomic exchange when nobody else wants it, and no starvation by threads that poll.
//!
//! An ordinary mutex needs a second atomic operation to unlock. Here a plain store does, at the price that a thread
//! which has only just begun to wait may go unnoticed; so it never sleeps long.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::*},
    time::Duration,
};

use parking_lot::{Condvar, Mutex, lock_api};

const SPIN_COUNT: usize = 100;
const MAX_SLEEP: Duration = Duration::from_micros(500);

pub type WorkerLock<T> = lock_api::Mutex<RawWorkerLock, T>;
pub type MutexGuard<'a, T> = lock_api::MutexGuard<'a, RawWorkerLock, T>;

pub struct RawWorkerLock {
    is_locked: AtomicBool,
    waiter_count: AtomicU32,
    sleepers: Mutex<()>,
    unlocked: Condvar,
}

// SAFETY: only the thread that changes `is_locked` to `true` gets the lock, and only `unlock` changes it back.
unsafe impl lock_api::RawMutex for RawWorkerLock {
    const INIT: Self = Self {
        is_locked: AtomicBool::new(false),
        waiter_count: AtomicU32::new(0),
        sleepers: Mutex::new(()),
        unlocked: Condvar::new(),
    };
    type Guard = ();

    #[inline(always)]
    fn lock(&self) {
        if self.is_locked.swap(true, Acquire) {
            self.wait_for_lock();
        }
    }

    /// It gives way to a thread that waits.
    #[inline(always)]
    fn try_lock(&self) -> Option<()> {
        (self.waiter_count.load(Relaxed) == 0 && !self.is_locked.swap(true, Acquire)).then_some(())
    }

    #[inline(always)]
    unsafe fn unlock(&self, (): ()) {
        self.is_locked.store(false, Release);
        if self.waiter_count.load(Relaxed) != 0 {
            self.wake_waiter();
        }
    }

    fn is_locked(&self) -> bool {
        self.is_locked.load(Relaxed)
    }
}

impl RawWorkerLock {
    #[cold]
    fn wait_for_lock(&self) {
        let try_acquire = || !self.is_locked.load(Relaxed) && !self.is_locked.swap(true, Acquire);
        self.waiter_count.fetch_add(1, Relaxed);
        if !(0..SPIN_COUNT).inspect(|_| std::hint::spin_loop()).any(|_| try_acquire()) {
            let mut sleepers = self.sleepers.lock();
            while !try_acquire() {
                self.unlocked.wait_for(&mut sleepers, MAX_SLEEP);
            }
        }
        self.waiter_count.fetch_sub(1, Relaxed);
    }

    #[cold]
    fn wake_waiter(&self) {
        drop(self.sleepers.lock());
        self.unlocked.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lockers_and_pollers_exclude_each_other() {
        const ROUNDS: u64 = 20_000;
        let counter = WorkerLock::new(0);
        let increment = |mut guard: MutexGuard<u64>| *guard = std::hint::black_box(*guard) + 1;
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| (0..ROUNDS).for_each(|_| increment(counter.lock())));
            }
            let attempts = std::iter::repeat_with(|| counter.try_lock().ok_or_else(std::thread::yield_now));
            attempts.flatten().take(ROUNDS as usize).for_each(increment);
        });
        assert_eq!(counter.into_inner(), 3 * ROUNDS);
    }
}
