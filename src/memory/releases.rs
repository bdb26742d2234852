//! The address ranges whose pages have been given up since the cache last looked.

use std::{
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use arrayvec::ArrayVec;

use crate::runtime::Alarm;

/// How long the pages of a released range may stay pinned in a program that registers nothing more.
const SWEEP_DELAY: Duration = Duration::from_millis(100);

/// After this many releases the sweep is due at once, because each may have split a monitored mapping.
const MAX_UNSWEPT: usize = 1024;

#[derive(Default)]
pub(super) struct Log {
    /// One range that covers everything stands in for those that do not fit.
    pub ranges: ArrayVec<Range<usize>, 128>,
    pub release_count: usize,
}

/// It is written while a thread waits inside `free` or `munmap`, so nothing here may allocate. That
/// rules out parking_lot's mutex too.
pub struct Releases {
    log: Mutex<Log>,
    pub(crate) sweep: Arc<Alarm>,
}

impl Releases {
    pub(super) fn new(sweep: Arc<Alarm>) -> Self {
        Self { log: Mutex::default(), sweep }
    }

    /// Readers wait while `ranges` runs: the kernel resumes a releasing thread as soon as its event is read.
    pub fn record<I: IntoIterator<Item = Range<usize>>>(&self, ranges: impl FnOnce() -> I) {
        let mut log = self.lock();
        for range in ranges() {
            log.release_count += 1;
            match log.release_count {
                1 => self.sweep_later(),
                MAX_UNSWEPT => self.sweep.ring_in(Duration::ZERO),
                _ => {}
            }
            if log.ranges.last() != Some(&range) && log.ranges.try_push(range).is_err() {
                log.ranges.clear();
                log.ranges.push(0..usize::MAX);
            }
        }
    }

    pub(super) fn sweep_later(&self) {
        self.sweep.ring_in(SWEEP_DELAY);
    }

    pub(super) fn take(&self) -> Option<Log> {
        let mut log = self.lock();
        (log.release_count > 0).then(|| std::mem::take(&mut *log))
    }

    fn lock(&self) -> MutexGuard<'_, Log> {
        self.log.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
