//! Status codes, the last error, and the guard around every function.

use std::{
    cell::RefCell,
    ffi::{c_char, c_int, c_void},
    fmt::Display,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr::NonNull,
};

use crate::report;

/// Success. Every other status is negative, and comes with a text from btl_verbs_last_error.
pub const BTL_VERBS_OK: c_int = 0;
/// Nothing was sent. Call btl_verbs_progress, and try again.
pub const BTL_VERBS_AGAIN: c_int = -1;
/// An argument is wrong. Nothing was done.
pub const BTL_VERBS_INVALID: c_int = -2;
/// The library does not offer this version of the API.
pub const BTL_VERBS_WRONG_VERSION: c_int = -3;
/// This host has no usable RDMA port.
pub const BTL_VERBS_NO_DEVICE: c_int = -4;
/// The peer cannot be reached, has closed or has failed. Other peers are not affected.
pub const BTL_VERBS_UNREACHABLE: c_int = -5;
/// A setting is wrong, or the system or the device refused.
pub const BTL_VERBS_FAILED: c_int = -6;
/// The instance cannot go on, and can only be closed.
pub const BTL_VERBS_FATAL: c_int = -7;

pub(super) type Result<T = c_int> = std::result::Result<T, Status>;

/// A failure whose text has been recorded.
pub(super) struct Status(pub c_int);

thread_local! {
    /// Ends with a zero byte unless it is empty. Its room is reused, since a send may fail often.
    static LAST_ERROR: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[cold]
pub(super) fn fail(status: c_int, text: impl Display) -> Status {
    // It is gone while the thread exits, and then the status must do.
    let _ = LAST_ERROR.try_with(|last| {
        let mut last = last.borrow_mut();
        last.clear();
        let _ = write!(last, "{text}\0");
    });
    Status(status)
}

pub(super) fn invalid(text: impl Display) -> Status {
    fail(BTL_VERBS_INVALID, text)
}

#[inline]
pub(super) fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid(format_args!("`{name}` is null")))
}

/// # Safety
/// `start` is null, or `length` bytes are readable there for `'a`.
#[inline]
pub(super) unsafe fn bytes<'a>(start: *const c_void, length: usize, name: &str) -> Result<&'a [u8]> {
    if length == 0 {
        return Ok(&[]);
    }
    if isize::try_from(length).is_err() {
        return Err(invalid(format_args!("`{name}` cannot have {length} bytes")));
    }
    let start = required(NonNull::new(start.cast_mut()), name)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { std::slice::from_raw_parts(start.as_ptr().cast(), length) })
}

#[inline]
pub(super) fn guarded(work: impl FnOnce() -> Result) -> c_int {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(fail(BTL_VERBS_FATAL, report::INTERNAL_ERROR)))
        .unwrap_or_else(|Status(status)| status)
}

/// Says why this thread's last failed call failed; empty if none has. Never null.
///
/// The text is the library's, and lasts until another call on this thread fails, or the thread ends.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_last_error() -> *const c_char {
    let text = LAST_ERROR.try_with(|last| (!last.borrow().is_empty()).then(|| last.borrow().as_ptr().cast()));
    text.ok().flatten().unwrap_or(c"".as_ptr())
}
