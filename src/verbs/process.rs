//! The library's per-process state, which the child of a `fork` does not inherit.

use std::{
    ptr,
    sync::atomic::{AtomicPtr, Ordering::*},
};

use super::descriptor::DescriptorTable;

/// Null before the first use, and again in the child of a `fork`.
static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());

/// It is never freed, so its address differs from that of every ancestor's.
#[derive(Default)]
pub struct Process {
    pub descriptors: DescriptorTable,
}

impl Process {
    pub fn current() -> &'static Self {
        extern "C" fn reset_in_child() {
            CURRENT.store(ptr::null_mut(), Relaxed);
        }
        loop {
            // SAFETY: only leaked boxes are stored.
            if let Some(process) = unsafe { CURRENT.load(Acquire).as_ref() } {
                return process;
            }
            // No `Once`: a child would wait for ever for one that another thread was running during the fork.
            // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(reset_in_child)) };
            let _ = CURRENT.compare_exchange(ptr::null_mut(), Box::leak(Box::default()), Release, Relaxed);
        }
    }

    /// `false` in the child of a `fork`. It costs one load.
    #[inline]
    pub fn is_current(&self) -> bool {
        ptr::eq(CURRENT.load(Relaxed), self)
    }
}
