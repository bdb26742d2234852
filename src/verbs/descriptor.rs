//! Detects that the application has closed one of the library's file descriptors, and perhaps reused its number.
//!
//! `fstat` cannot tell: all eventfds, timerfds and verbs event files share one inode. So each open file is tagged with
//! `F_SETSIG`, which has no effect without `O_ASYNC`, and a table notices when the library itself reuses a number.

use std::{
    ffi::c_int,
    os::fd::{AsFd, BorrowedFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI32, Ordering::*},
    },
};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{Error, Process, Result};

/// From `asm-generic/fcntl.h`.
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
/// No application selects this signal for I/O, and it is ignored by default.
const TAG: c_int = libc::SIGWINCH;

/// What a check reports for a descriptor that is no longer the library's.
pub const DESCRIPTOR_LOST: Error = Error { call: "fcntl", errno: libc::EBADF };

#[derive(Default)]
pub struct DescriptorTable {
    entries: Mutex<FxHashMap<RawFd, Arc<Entry>>>,
    has_loss: AtomicBool,
}

impl DescriptorTable {
    /// Whether any check has failed in this process. It makes no system call, and never becomes `false` again.
    #[inline]
    pub fn has_loss(&self) -> bool {
        self.has_loss.load(Relaxed)
    }

    pub(super) fn record_loss(&self) {
        self.has_loss.store(true, Relaxed);
    }

    /// Checks every descriptor, with one system call each. Fails if any is lost, or ever was.
    pub fn check_all(&self) -> Result<()> {
        for entry in self.entries.lock().values() {
            let _ = entry.check();
        }
        (!self.has_loss()).ok_or(DESCRIPTOR_LOST)
    }
}

struct Entry {
    number: RawFd,
    /// Where a C library keeps the number.
    field: Option<*mut c_int>,
    is_lost: AtomicBool,
    table: &'static DescriptorTable,
}

// SAFETY: `field` is only written, atomically.
unsafe impl Send for Entry {}
// SAFETY: as for `Send`.
unsafe impl Sync for Entry {}

impl Entry {
    fn check(&self) -> Result<()> {
        // SAFETY: the call takes no pointer, and changes nothing in any file.
        let is_tagged = unsafe { libc::fcntl(self.number, F_GETSIG) } == TAG;
        // In this order, because a successor under this number marks the entry before it tags its own file.
        if is_tagged && !self.is_lost.load(SeqCst) {
            return Ok(());
        }
        self.mark_lost();
        Err(DESCRIPTOR_LOST)
    }

    #[cold]
    fn mark_lost(&self) {
        if let Some(field) = self.field {
            // SAFETY: the field outlives the entry's time in the table, and its owner checks only until then.
            unsafe { invalidate_field(field) };
        }
        self.is_lost.store(true, SeqCst);
        self.table.record_loss();
    }
}

/// Makes a C library's calls on a descriptor fail with `EBADF`, also those that no check precedes.
///
/// # Safety
/// `field` is valid, and the C library only reads it.
pub(super) unsafe fn invalidate_field(field: *mut c_int) {
    // SAFETY: the caller's promise.
    unsafe { AtomicI32::from_ptr(field) }.store(-1, SeqCst);
}

/// A descriptor's entry in the table of its process. It does not own the descriptor: the owner
/// calls `untrack` before it closes that.
pub struct TrackedDescriptor(Arc<Entry>);

impl TrackedDescriptor {
    pub fn new(number: RawFd) -> Self {
        Self::insert(number, None)
    }

    /// For a descriptor of a C library. `field` becomes -1 when a check fails.
    ///
    /// # Safety
    /// `field` holds the number, and is valid until `untrack`, which no `check` follows.
    pub(super) unsafe fn in_field(field: *mut c_int) -> Self {
        // SAFETY: the caller's promise.
        Self::insert(unsafe { field.read() }, Some(field))
    }

    fn insert(number: RawFd, field: Option<*mut c_int>) -> Self {
        let table = &Process::current().descriptors;
        let entry = Arc::new(Entry { number, field, is_lost: AtomicBool::new(false), table });
        let mut entries = table.entries.lock();
        // The kernel gives a number out again only after it was closed.
        entries.remove(&number).inspect(|predecessor| predecessor.mark_lost());
        // SAFETY: the call takes no pointer. If it fails, so does the first check.
        unsafe { libc::fcntl(number, F_SETSIG, TAG) };
        entries.insert(number, entry.clone());
        Self(entry)
    }

    /// Fails if the number no longer refers to the original file. It makes one system call, and neither locks nor
    /// allocates.
    pub fn check(&self) -> Result<()> {
        self.0.check()
    }

    /// Ends the tracking, and checks a last time whether the number may be closed.
    pub fn untrack(&self) -> Result<()> {
        let Self(entry) = self;
        let mut entries = entry.table.entries.lock();
        if entries.get(&entry.number).is_some_and(|listed| Arc::ptr_eq(listed, entry)) {
            entries.remove(&entry.number);
            return entry.check();
        }
        (!entry.is_lost.load(SeqCst)).ok_or(DESCRIPTOR_LOST)
    }
}

/// For `poll`, which does no harm to another file under this number.
impl AsFd for TrackedDescriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is that of a file which its owner closes only as it drops this.
        unsafe { BorrowedFd::borrow_raw(self.0.number) }
    }
}

impl Drop for TrackedDescriptor {
    fn drop(&mut self) {
        let _ = self.untrack();
    }
}

pub fn set_nonblocking(fd: impl AsFd) -> Result<()> {
    let flags = fcntl(&fd, FcntlArg::F_GETFL).map_err(Error::of("fcntl"))?;
    let flags = OFlag::from_bits_retain(flags) | OFlag::O_NONBLOCK;
    fcntl(&fd, FcntlArg::F_SETFL(flags)).map(drop).map_err(Error::of("fcntl"))
}
