//! Gets osc/rdma of Open MPI 4.1.1 to 4.1.4 past a lock that it holds itself.
//!
//! To look up another host's dynamic window, it locks that host's list of regions exclusively. It then asks for
//! the same lock in shared mode, by adding 1 until the exclusive bit is clear, which it never is. The owner of a
//! lock may share it, so that one request is shown the word without the bit. A program's atomics never come from
//! that function.

use std::{
    ffi::{CStr, c_void},
    ptr::null_mut,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

const EXCLUSIVE: u64 = 1 << 63;
const LOOKUP: &CStr = c"ompi_osc_rdma_find_dynamic_region";
/// More than we have on the stack.
const FRAMES: usize = 24;

/// The last word in which a fetch found the exclusive bit. Only a second try there is worth a look at the stack.
static CONTESTED: AtomicU64 = AtomicU64::new(0);

/// A fetch-and-add, as far as it concerns that lock.
#[derive(Clone, Copy)]
pub struct Fetch {
    address: u64,
    by_owner: bool,
}

impl Fetch {
    /// To be called from within the host's request.
    pub fn begin(address: u64) -> Self {
        Self { address, by_owner: CONTESTED.load(Relaxed) == address && is_called_from_lookup() }
    }

    /// What the host is told of a word that held `before`.
    pub fn finish(self, before: u64) -> u64 {
        if self.by_owner {
            return before & !EXCLUSIVE;
        }
        if before & EXCLUSIVE != 0 {
            CONTESTED.store(self.address, Relaxed);
        }
        before
    }
}

/// A build that does not export the function's name, as Debian's does, cannot be helped.
#[cold]
fn is_called_from_lookup() -> bool {
    // SAFETY: the structure is plain data, which `dladdr` fills or leaves.
    let place = |address: *const c_void| unsafe {
        let mut place = std::mem::zeroed();
        libc::dladdr(address, &mut place);
        place
    };
    let (ours, mut frames) = (place((&raw const CONTESTED).cast()).dli_fbase, [null_mut(); FRAMES]);
    // SAFETY: the array has that many entries.
    let count = unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as _) };
    let outside =
        frames[..count as usize].iter().map(|&frame| place(frame)).find(|place| place.dli_fbase != ours);
    let name = outside.map(|place| place.dli_sname).filter(|name| !name.is_null());
    // SAFETY: the name lies in the calling library, which stays loaded while its call lasts.
    name.is_some_and(|name| unsafe { CStr::from_ptr(name) } == LOOKUP)
}
