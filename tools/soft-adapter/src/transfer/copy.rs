//! Checked pieces of memory, and copies between processes.

use std::sync::Once;

use arrayvec::ArrayVec;
use btl_verbs_soft_core::MEMORY_ACCESS_CURE;
use btl_verbs_soft_core::fabric::MAX_SGE;
use btl_verbs_soft_core::shared::{Segment, Sge};
use libc::iovec;

use crate::boundary::{complain, last_errno};

/// One spare, for a routing header or a last byte.
pub type Pieces = ArrayVec<iovec, { MAX_SGE + 1 }>;

#[inline]
pub fn piece(address: u64, len: u64) -> iovec {
    iovec { iov_base: address as *mut _, iov_len: len as usize }
}

/// The address of the first `len` bytes of an entry, if its key gives `pd` this access.
#[inline]
pub fn translate(segment: &Segment, pd: u32, access: u32, sge: &Sge, len: u64) -> Option<iovec> {
    Some(piece(segment.regions.get(sge.lkey)?.translate(pd, access, sge.addr, len)?, len))
}

/// # Safety
/// The pieces are readable, and `to` has room for all of them.
#[inline]
pub unsafe fn gather(pieces: &[iovec], mut to: *mut u8) {
    for piece in pieces {
        // SAFETY: by the function's contract.
        unsafe {
            to.copy_from_nonoverlapping(piece.iov_base.cast(), piece.iov_len);
            to = to.add(piece.iov_len);
        }
    }
}

pub enum CopyError {
    ProcessGone,
    Unmapped,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Read,
    Write,
}

/// Both lists hold the same number of bytes, and have been checked against their regions.
pub fn copy(direction: Direction, pid: i32, local: &[iovec], remote: &[iovec]) -> Result<(), CopyError> {
    let len: usize = remote.iter().map(|piece| piece.iov_len).sum();
    let call = if direction == Direction::Read { libc::process_vm_readv } else { libc::process_vm_writev };
    // SAFETY: the kernel checks the addresses, and their owners gave them to the device.
    let copied =
        unsafe { call(pid, local.as_ptr(), local.len() as _, remote.as_ptr(), remote.len() as _, 0) };
    if copied == len as isize {
        Ok(())
    } else {
        Err(explain(if copied < 0 { last_errno() } else { libc::EFAULT }))
    }
}

#[cold]
fn explain(errno: i32) -> CopyError {
    static DENIED: Once = Once::new();
    match errno {
        libc::EFAULT => return CopyError::Unmapped,
        libc::EPERM | libc::ENOSYS => DENIED.call_once(|| complain(format_args!("{MEMORY_ACCESS_CURE}"))),
        _ => {}
    }
    CopyError::ProcessGone
}
