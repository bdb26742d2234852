//! A one-shot timer that the poller can wait for.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::Duration,
};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::CheckedDescriptor;
use crate::verbs::{Error, Result};

/// Once the application has closed its descriptor it does nothing, and the event thread reports that.
pub struct Alarm(CheckedDescriptor<TimerFd>);

impl Alarm {
    pub fn new() -> Result<Arc<Self>> {
        let timer =
            TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC);
        Ok(Arc::new(Self(CheckedDescriptor::new(timer.map_err(Error::of("timerfd_create"))?))))
    }

    /// Replaces the time that was set before.
    pub fn ring_in(&self, delay: Duration) {
        // A delay of zero would switch the timer off.
        let delay = Expiration::OneShot(delay.max(Duration::from_nanos(1)).into());
        let _ = self.0.get().map(|timer| timer.set(delay, TimerSetTimeFlags::empty()));
    }

    pub fn cancel(&self) {
        let _ = self.0.get().map(TimerFd::unset);
    }

    /// Silences the alarm. `false` if it was not ringing, because it has been set anew.
    pub fn acknowledge(&self) -> bool {
        self.0.get().is_ok_and(|timer| timer.wait().is_ok())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
