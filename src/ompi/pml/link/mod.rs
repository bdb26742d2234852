//! The way to each peer. Open MPI's BML chooses the BTL, as it does for ob1; if that is ours, the PML uses its worker.

mod bml;
mod btl;
mod btl_put;
mod btl_rdma;
pub mod worker;

use std::{ffi::c_int, sync::Arc};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::{
    bml::EndpointSlot,
    btl::{BtlLink, BtlLinkRef},
    btl_rdma::BtlRegistration,
};
pub use self::{
    bml::{add_procs, del_procs, get_all_btl_flags},
    worker::{attach_to_worker, get_worker_tag},
};
use super::Pml;
use crate::{
    memory::Region,
    ompi::{
        abi::{
            layout::{Convertor, Proc},
            libmpi::Libmpi,
            object,
            pml_layout::Communicator,
        },
        btl::{Module, peer_of},
    },
    tag::Link,
    worker::EndpointId,
};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum PeerLink {
    /// It exists only if the PML has the BTL's module.
    Worker(EndpointId),
    Btl(BtlLinkRef),
}

impl Link for PeerLink {
    #[inline(always)]
    fn is_native(self) -> bool {
        matches!(self, Self::Worker(_))
    }
}

/// Keeps a send's buffer open to its receiver.
#[allow(dead_code, reason = "it acts when it is dropped")]
pub enum Registration {
    Worker(Arc<Region>),
    Btl(BtlRegistration),
}

pub struct Links {
    /// A receive that is at least this long may get a rendezvous through the worker.
    min_async_length: usize,
    /// 4.1's smcuda looks at one even for a message without a payload.
    empty_convertor: *mut Convertor,
    endpoint_slot: EndpointSlot,
    /// They are kept until the PML ends, since channels refer to them.
    btl_links: Mutex<FxHashMap<*mut Proc, Box<BtlLink>>>,
    /// Those that have messages or sends waiting.
    busy_links: Mutex<Vec<BtlLinkRef>>,
}

impl Links {
    pub fn new(libmpi: &Libmpi, module: Option<&Module>) -> Self {
        // SAFETY: the datatype engine has been initialized.
        let empty_convertor =
            unsafe { (libmpi.symbols.opal_convertor_create)(*libmpi.symbols.opal_local_arch, 0) };
        Self {
            min_async_length: module.map_or(usize::MAX, worker::get_min_rendezvous_length),
            empty_convertor,
            endpoint_slot: EndpointSlot::default(),
            btl_links: Mutex::default(),
            busy_links: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn min_async_length(&self) -> usize {
        self.min_async_length
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        // SAFETY: it has the only reference.
        unsafe { object::destroy(self.empty_convertor.cast()) };
    }
}

impl Pml {
    /// # Safety
    /// There is a `PeerLink::Worker`.
    #[inline(always)]
    pub(super) unsafe fn get_module(&self) -> &Module {
        // SAFETY: the caller's promise.
        unsafe { self.module.unwrap_unchecked() }
    }

    /// Adds the peer to the BML if it is new. Open MPI has said why if it cannot be reached.
    ///
    /// # Safety
    /// `communicator` is alive.
    pub(super) unsafe fn find_peer_link(
        &self,
        communicator: *mut Communicator,
        rank: c_int,
    ) -> Option<PeerLink> {
        // SAFETY: the caller's promise.
        let key = unsafe { self.communicators.get_key(communicator, rank) };
        let route = self.state.lock().get_cached_route(key);
        // SAFETY: the caller's promise.
        route.map(|(link, _)| link).or_else(|| unsafe { self.look_up_peer_link(communicator, rank) })
    }

    /// # Safety
    /// `communicator` is alive.
    unsafe fn look_up_peer_link(&self, communicator: *mut Communicator, rank: c_int) -> Option<PeerLink> {
        // SAFETY: the caller's promise. A process lives until the PML ends.
        let (process, (entry, all_entries)) = unsafe {
            let process = self.communicators.find_process(self.libmpi, communicator, rank)?;
            (process, self.links.endpoint_slot.find_btls(self.libmpi, process)?)
        };
        if self.module.is_some_and(|module| module.as_btl() == entry.btl) {
            return Some(PeerLink::Worker(peer_of(entry.endpoint)));
        }
        let mut links = self.links.btl_links.lock();
        // SAFETY: the BML has given the entry, and the box is kept for as long as any channel.
        Some(PeerLink::Btl(unsafe {
            BtlLinkRef::new(
                links.entry(process).or_insert_with(|| Box::new(BtlLink::new(entry, all_entries))),
            )
        }))
    }

    /// Returns the number of things that it has done.
    pub(super) fn progress_btl_links(&self) -> usize {
        let links = std::mem::take(&mut *self.links.busy_links.lock());
        links.into_iter().map(|link| link.progress(self)).sum()
    }
}
