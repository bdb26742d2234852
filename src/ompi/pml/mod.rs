//! The PML component. It gives `tag/` Open MPI's buffers and requests, and its links: the BTL module's worker for the
//! peers that it serves, and Open MPI's other BTLs for the rest.

mod communicator;
mod component;
mod data;
mod link;
mod lock;
mod persistent;
mod platform;
mod probe;
mod progress;
mod receive;
mod request;
mod send;
mod wait;

use std::{
    ptr::null_mut,
    sync::atomic::{AtomicBool, AtomicPtr, AtomicU16, AtomicUsize, Ordering::*},
};

pub use self::link::attach_to_worker;
use self::{
    communicator::CommunicatorLayout,
    link::Links,
    lock::{Guard, OptionalLock},
    request::RequestPool,
    wait::Waiters,
};
use super::{
    abi::{host::Host, layout::DATATYPE_NO_GAPS, libmpi::Libmpi},
    btl::Module,
};
use crate::tag::State;

/// Open MPI's calls name no module.
static CURRENT: AtomicPtr<Pml> = AtomicPtr::new(null_mut());

/// It exists from Open MPI's `enable` until its `finalize`.
pub struct Pml {
    state: OptionalLock<State<Self>>,
    requests: OptionalLock<RequestPool>,
    /// Whether several of the application's threads may call at once.
    is_concurrent: AtomicBool,
    is_progress_registered: AtomicBool,
    /// The transfers that the event thread serves while the application is away.
    async_transfer_count: AtomicUsize,
    /// A datatype with one of these flags needs no convertor, whatever the buffer and the count.
    plain_flags: AtomicU16,
    communicators: CommunicatorLayout,
    links: Links,
    waiters: Waiters,
    /// It is finalized after the PML.
    module: Option<&'static Module>,
    host: &'static Host,
    libmpi: &'static Libmpi,
}

impl Pml {
    fn new(host: &'static Host, libmpi: &'static Libmpi, communicators: CommunicatorLayout) -> Self {
        Self {
            state: OptionalLock::default(),
            requests: OptionalLock::default(),
            is_concurrent: AtomicBool::new(false),
            is_progress_registered: AtomicBool::new(false),
            async_transfer_count: AtomicUsize::new(0),
            plain_flags: AtomicU16::new(0),
            communicators,
            links: Links::new(libmpi, Module::current()),
            waiters: Waiters::new(libmpi),
            module: Module::current(),
            host,
            libmpi,
        }
    }

    /// # Safety
    /// It is enabled, as in every call of Open MPI that has a communicator or one of our requests.
    #[inline(always)]
    unsafe fn get<'a>() -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*CURRENT.load(Acquire) }
    }

    #[inline(always)]
    fn current<'a>() -> Option<&'a Self> {
        // SAFETY: the pointer is cleared before the PML is freed, which no other call overlaps.
        unsafe { CURRENT.load(Acquire).as_ref() }
    }

    #[inline(always)]
    fn is_concurrent(&self) -> bool {
        self.is_concurrent.load(Relaxed)
    }

    /// The state, if no other thread is using the PML. Unless `MAY_LOCK`, only if that takes no lock either.
    #[inline(always)]
    fn get_state_if_alone<const MAY_LOCK: bool>(&self) -> Option<Guard<'_, State<Self>>> {
        if !MAY_LOCK {
            return self.state.get_if_disabled();
        }
        let is_shared_with_event_thread = self.state.is_enabled() && !self.is_concurrent();
        is_shared_with_event_thread.then(|| self.state.lock()).filter(|state| !state.is_event_thread_active())
    }

    /// At the start, and for each new communicator, since a later session may raise the thread level.
    fn update_modes(&self, has_threads: bool) {
        // 4.1 sets that variable for `MPI_THREAD_FUNNELED` too.
        // SAFETY: it is static.
        let is_concurrent =
            has_threads || (self.host.is_v5() && unsafe { *self.libmpi.symbols.opal_uses_threads });
        if is_concurrent && !self.is_concurrent.swap(true, Relaxed) {
            // SAFETY: until now only this thread could call, and it holds no guard.
            unsafe {
                self.state.enable();
                self.requests.enable();
            }
        }
        self.plain_flags.store(if self.libmpi.has_accelerator() { 0 } else { DATATYPE_NO_GAPS }, Relaxed);
    }

    /// For an error that leaves a message undelivered.
    #[cold]
    fn abort_job(&self, message: &str) {
        crate::report::say(message);
        self.host.abort_job();
    }
}

pub fn abort_if_running() {
    Pml::current().into_iter().for_each(|pml| pml.host.abort_job());
}
