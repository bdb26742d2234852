//! Fault tolerance (ULFM) on Open MPI 5: once Open MPI has marked a process as failed, it hears no more of it.
//!
//! From then on ob1 cancels that process's requests and reuses them, without telling the BTL. A completion
//! callback, or a late message that names such a request, would act on another operation.

use std::{
    ptr::null_mut,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use super::module::Module;
use crate::{
    ompi::abi::{
        host::Family,
        layout::{PROC_ACTIVE_AFTER_BASE, Proc},
    },
    worker::EndpointId,
};

impl Module {
    /// Always `false` without ULFM.
    #[inline]
    pub fn has_failed(&self, peer: EndpointId) -> bool {
        self.has_ulfm && self.is_marked_failed(peer)
    }

    #[inline(never)]
    fn is_marked_failed(&self, peer: EndpointId) -> bool {
        let Family::V5(symbols) = &self.host.family else { return false };
        // SAFETY: every process that Open MPI adds is an `ompi_proc_t`, which lives until it is deleted from this
        // map. Its flag follows the `opal_proc_t`, whose size the class gives.
        let is_active = |&process: &*mut Proc| unsafe {
            let offset = (*symbols.opal_proc_t_class).size + PROC_ACTIVE_AFTER_BASE;
            !process.is_null() && AtomicBool::from_ptr(process.byte_add(offset).cast()).load(Relaxed)
        };
        !self.procs.lock().get(&peer).is_none_or(is_active)
    }

    /// Ends a failed peer's pending work, without waiting for its connections to fail.
    pub fn abandon_if_failed(&self, peer: EndpointId) -> bool {
        let has_failed = self.has_failed(peer);
        if has_failed && self.procs.lock().insert(peer, null_mut()) != Some(null_mut()) {
            self.worker.abandon_peer(peer);
        }
        has_failed
    }

    /// One peer for each call, so that progress costs the same in a job of any size.
    pub fn check_next_peer(&self) {
        static NEXT_PEER: AtomicUsize = AtomicUsize::new(0);
        let peer = self.procs.lock().range(NEXT_PEER.load(Relaxed)..).next().map(|(&peer, _)| peer);
        NEXT_PEER.store(peer.map_or(0, |peer| peer + 1), Relaxed);
        if let Some(peer) = peer {
            self.abandon_if_failed(peer);
        }
    }

    pub fn check_all_peers(&self) {
        let peers: Vec<_> = self.procs.lock().keys().copied().collect();
        peers.into_iter().for_each(|peer| _ = self.abandon_if_failed(peer));
    }
}
