//! A file descriptor of the library's own, which the application may close by mistake.

use std::{
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    time::Duration,
};

use crate::verbs::{Result, TrackedDescriptor};

/// The longest that a thread may sleep in `poll` without checking its descriptors. Closing one does not wake the
/// thread, and nothing can wake it through a closed one.
pub const DESCRIPTOR_CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// Gives access to `T`, and closes it, only while its number still refers to the original file.
///
/// A failed check is recorded for the whole process, and every event thread then stops its worker and reports it.
pub struct CheckedDescriptor<T> {
    tracked: TrackedDescriptor,
    file: ManuallyDrop<T>,
}

impl<T: AsFd> CheckedDescriptor<T> {
    pub fn new(file: T) -> Self {
        Self { tracked: TrackedDescriptor::new(file.as_fd().as_raw_fd()), file: ManuallyDrop::new(file) }
    }

    /// To be called before each use. It makes one system call, and neither locks nor allocates.
    pub fn get(&self) -> Result<&T> {
        self.tracked.check().map(|()| &*self.file)
    }
}

/// Unchecked, and for `poll` only.
impl<T> AsFd for CheckedDescriptor<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.tracked.as_fd()
    }
}

impl<T> Drop for CheckedDescriptor<T> {
    fn drop(&mut self) {
        if self.tracked.untrack().is_ok() {
            // SAFETY: it is dropped only here.
            unsafe { ManuallyDrop::drop(&mut self.file) };
        }
    }
}
