//! A failed call, and the three ways in which the C libraries report one.

use std::{ffi::c_int, io, ptr::NonNull};

use nix::errno::Errno;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {}", io::Error::from_raw_os_error(*.errno))]
pub struct Error {
    pub call: &'static str,
    pub errno: i32,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    pub fn last(call: &'static str) -> Self {
        Self { call, errno: Errno::last_raw() }
    }

    /// Whether memory or queues ran out. A locked-memory limit of zero shows as `EPERM`.
    pub fn is_shortage(&self) -> bool {
        matches!(self.errno, libc::ENOMEM | libc::EAGAIN | libc::ENOSPC | libc::EPERM)
    }

    /// Whether a registration exceeds the device's maximum length.
    pub fn is_region_too_long(&self) -> bool {
        self.errno == libc::EMSGSIZE
    }

    /// For `map_err` on calls made through `nix`.
    pub fn of(call: &'static str) -> impl Fn(Errno) -> Self {
        move |errno| Self { call, errno: errno as i32 }
    }
}

/// For calls that return 0, or else an errno value (libibverbs) or -1 with `errno` set (librdmacm).
#[inline]
pub(super) fn check(call: &'static str, status: c_int) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    std::hint::cold_path();
    match status {
        -1 => Err(Error::last(call)),
        // Some providers negate the value.
        errno => Err(Error { call, errno: errno.saturating_abs() }),
    }
}

/// For calls that return an object, or null with `errno` set.
pub(super) fn created<T>(call: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| Error::last(call))
}

/// For reads of a non-blocking descriptor: `false` if nothing was waiting.
pub(super) fn available(call: &'static str, status: c_int) -> Result<bool> {
    match check(call, status) {
        Ok(()) => Ok(true),
        Err(Error { errno: libc::EAGAIN | libc::EINTR, .. }) => Ok(false),
        Err(error) => Err(error),
    }
}
