//! Open MPI's memory hooks, which `mpi_leave_pinned=1` asks us to trust for memory that the kernel cannot watch.

use std::{ffi::c_void, sync::Arc};

use crate::{
    memory::{MemoryDomain, Releases},
    ompi::abi::{
        host::Host,
        layout::{HOOKS_SEE_FREE_AND_MUNMAP, SUCCESS},
    },
};

pub struct Hooks {
    host: &'static Host,
    _releases: Arc<Releases>,
}

impl Hooks {
    /// `None` if this host has none that work.
    pub fn install(host: &'static Host, domain: &MemoryDomain) -> Option<Self> {
        let (opal, releases) = (&host.opal, domain.releases.clone());
        let data = Arc::as_ptr(&releases).cast_mut().cast();
        // SAFETY: the hook's data lives until `drop` has removed the hook and closed the framework.
        unsafe {
            if (opal.mca_base_framework_open)(opal.opal_memory_base_framework, 0) != SUCCESS {
                return None;
            }
            let hooks = Self { host, _releases: releases };
            let see_all = (opal.opal_mem_hooks_support_level)() & HOOKS_SEE_FREE_AND_MUNMAP
                == HOOKS_SEE_FREE_AND_MUNMAP;
            (see_all && (opal.opal_mem_hooks_register_release)(on_release, data) == SUCCESS).then(|| {
                domain.trust_hooks();
                hooks
            })
        }
    }
}

impl Drop for Hooks {
    fn drop(&mut self) {
        // SAFETY: `install` opened the framework; removing a hook that is not there does nothing.
        unsafe {
            (self.host.opal.opal_mem_hooks_unregister_release)(on_release);
            (self.host.opal.mca_base_framework_close)(self.host.opal.opal_memory_base_framework);
        }
    }
}

/// Runs inside the allocator, on any thread.
unsafe extern "C" fn on_release(
    start: *mut c_void,
    length: usize,
    releases: *mut c_void,
    _in_allocator: bool,
) {
    // SAFETY: it is the pointer that `install` gave, which is still alive.
    let releases = unsafe { &*releases.cast::<Releases>() };
    crate::ompi::guarded((), || {
        releases.record(|| Some(start as usize..(start as usize).saturating_add(length)))
    });
}
