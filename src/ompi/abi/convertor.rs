//! Taking data out of Open MPI's convertor, which knows the datatype and where the buffer lives.

use super::{
    host::Host,
    layout::{CONVERTOR_DEVICE, CONVERTOR_NO_OP, Convertor},
};

/// Where the next bytes are, if they lie in one piece in the host's memory. The convertor does not advance.
///
/// # Safety
/// The convertor is prepared for sending, and has bytes left.
#[inline]
pub unsafe fn contiguous(convertor: *const Convertor) -> Option<*mut u8> {
    // SAFETY: the caller's promise; a prepared convertor has its datatype.
    unsafe {
        let convertor = &*convertor;
        (convertor.flags & (CONVERTOR_NO_OP | CONVERTOR_DEVICE) == CONVERTOR_NO_OP).then(|| {
            convertor
                .base
                .wrapping_add(convertor.converted)
                .wrapping_offset((*convertor.datatype).true_lower_bound)
        })
    }
}

/// Headers and the smallest payloads are two overlapping words, which is cheaper than a call.
///
/// # Safety
/// `from` is readable and `to` is writable for `length` bytes, and they do not overlap.
#[inline(always)]
pub unsafe fn copy_bytes(from: *const u8, to: *mut u8, length: usize) {
    // SAFETY: the caller's promise; both words lie within the length.
    unsafe {
        if (8..=16).contains(&length) {
            to.copy_from_nonoverlapping(from, 8);
            to.add(length - 8).copy_from_nonoverlapping(from.add(length - 8), 8);
        } else {
            std::hint::cold_path();
            to.copy_from_nonoverlapping(from, length);
        }
    }
}

/// Advances by up to `most` bytes, and returns their number. They are copied to `to`.
///
/// # Safety
/// The convertor is prepared for sending. `to` has room for `most` bytes.
pub unsafe fn pack(host: &Host, convertor: *mut Convertor, to: *mut u8, most: usize) -> Option<usize> {
    let (mut piece, mut pieces, mut packed) = (libc::iovec { iov_base: to.cast(), iov_len: most }, 1, most);
    // SAFETY: the caller's promise.
    let status = unsafe { (host.opal.opal_convertor_pack)(convertor, &mut piece, &mut pieces, &mut packed) };
    (status >= 0).then_some(packed)
}
