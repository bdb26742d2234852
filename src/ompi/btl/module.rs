//! The one module of a process: what it tells the host of itself, its peers, and its end.

use std::{
    cell::UnsafeCell,
    collections::BTreeMap,
    ffi::{c_int, c_void},
    ptr::{null, null_mut},
    sync::atomic::{AtomicPtr, Ordering},
};

use parking_lot::Mutex;

use super::{
    component::COMPONENT,
    descriptor::Spares,
    hooks::Hooks,
    modex, rdma, receive, send,
    variables::{self, COUNTERS},
};
use crate::{
    cm::AddPeerError,
    config::{Protocols, Settings},
    ompi::{
        abi::{
            host::Host,
            layout::{self, Btl, ERROR, Endpoint, ErrorCallback, Proc, SUCCESS},
        },
        guarded,
    },
    report,
    worker::{EndpointId, Error, Worker},
};

/// The host's call for progress names no module.
static CURRENT: AtomicPtr<Module> = AtomicPtr::new(null_mut());

/// An endpoint is a peer's number with this bit, which no other BTL's pointer has.
const ENDPOINT_MARK: usize = 1 << 62;

#[inline]
pub fn endpoint_of(peer: EndpointId) -> Endpoint {
    std::ptr::without_provenance_mut(peer | ENDPOINT_MARK)
}

#[inline]
pub fn peer_of(endpoint: Endpoint) -> EndpointId {
    endpoint.addr() as u32 as EndpointId
}

/// `None` for null and for `MCA_BTL_ENDPOINT_ANY`.
#[inline]
pub fn find_peer(endpoint: Endpoint) -> Option<EndpointId> {
    Some(peer_of(endpoint)).filter(|&peer| endpoint_of(peer) == endpoint)
}

#[repr(C)]
pub struct Module {
    /// First, so that the host's pointer to it is one to the module.
    btl: UnsafeCell<Btl>,
    _hooks: Option<Hooks>,
    pub worker: Worker,
    pub host: &'static Host,
    pub spares: Spares,
    on_error: Mutex<Option<ErrorCallback>>,
    pub has_ulfm: bool,
    /// Null for a failed process once it has been abandoned.
    pub procs: Mutex<BTreeMap<EndpointId, *mut Proc>>,
    pub settings: Settings,
}

impl Module {
    pub fn new(host: &'static Host, worker: Worker, settings: Settings, trust_hooks: bool) -> Box<Self> {
        if host.is_v5() {
            worker.set_discardable_tag(layout::TAG_OB1_CID);
        }
        let mut module = Box::new(Self {
            btl: UnsafeCell::new(describe(host, &worker, &settings)),
            _hooks: trust_hooks.then(|| Hooks::install(host, worker.domain())).flatten(),
            worker,
            host,
            spares: Spares::new(),
            on_error: Mutex::new(None),
            has_ulfm: variables::is_ulfm_enabled(host),
            procs: Mutex::default(),
            settings,
        });
        receive::register_handlers(&mut module);
        crate::ompi::pml::attach_to_worker(&mut module.worker);
        module
    }

    /// Hands the module to the host, until it calls `finalize`.
    pub fn install(self: Box<Self>) -> *mut Btl {
        let module = Box::into_raw(self);
        CURRENT.store(module, Ordering::Release);
        module.cast()
    }

    #[inline]
    pub fn current<'a>() -> Option<&'a Self> {
        // SAFETY: the pointer is cleared before the module is freed, which no other call overlaps.
        unsafe { CURRENT.load(Ordering::Acquire).as_ref() }
    }

    /// # Safety
    /// `btl` came from `install`, and has not been finalized.
    #[inline]
    pub unsafe fn of<'a>(btl: *mut Btl) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*btl.cast() }
    }

    #[inline]
    pub fn as_btl(&self) -> *mut Btl {
        std::ptr::from_ref(self).cast_mut().cast()
    }

    /// Asks the host to end the job, or with fault tolerance to give the peer up.
    #[cold]
    pub fn fail(&self, peer: Option<EndpointId>) {
        if peer.is_some_and(|peer| self.has_failed(peer)) {
            return;
        }
        let process = peer.and_then(|peer| self.procs.lock().get(&peer).copied()).unwrap_or(null_mut());
        // The cause has been printed. 4.1 would print this text as a format, and 5.0 as the place of the error.
        let text = if self.host.is_v5() { c"btl/verbs".as_ptr() } else { null() };
        let on_error = *self.on_error.lock();
        if let Some(on_error) = on_error {
            // SAFETY: the host registered it for this module.
            unsafe { on_error(self.as_btl(), layout::ERROR_IS_FATAL, process, text) };
        }
        // Only a PML registers a handler, and on 5.0 that ignores errors in MPI_Finalize, while a peer may still wait
        // for a message that was reported as sent.
        if !self.has_ulfm || process.is_null() {
            self.host.abort_job();
        }
    }

    /// `None` if we do not reach it.
    fn add(&self, process: *mut Proc, name: layout::ProcessName) -> Option<EndpointId> {
        match self.worker.add_peer(&modex::fetch(self.host, name)?) {
            Ok(peer) => {
                self.procs.lock().insert(peer, process);
                return Some(peer);
            }
            Err(refusal @ AddPeerError::NoRoute { .. }) if self.settings.verbose => {
                report::say(&refusal.to_string())
            }
            Err(AddPeerError::NoRoute { .. }) => {}
            Err(refusal) => {
                let error = Error::AddPeer(refusal);
                report::print_error(&error);
                self.worker.raise_error(error);
            }
        }
        None
    }
}

fn describe(host: &Host, worker: &Worker, settings: &Settings) -> Btl {
    let offer = |protocol, flag| if settings.flags.contains(protocol) { flag } else { 0 };
    let rdma = offer(Protocols::PUT, layout::FLAG_PUT) | offer(Protocols::GET, layout::FLAG_GET);
    let remote_completion = if host.is_v5() && rdma != 0 { layout::FLAG_REMOTE_COMPLETION } else { 0 };
    // Where it cannot register, the pipeline protocol waits for ever; the others copy instead.
    let no_pipeline = usize::MAX >> 2;
    // osc/rdma registers one transfer at a time, so within this length it seldom needs staging.
    let longest_transfer = worker.domain().safe_length().unwrap_or(usize::MAX);
    Btl {
        component: COMPONENT.as_ptr(),
        eager_limit: worker.limits().eager_limit,
        rndv_eager_limit: worker.limits().rndv_eager_limit,
        max_send_size: worker.limits().max_send_size,
        rdma_pipeline_send_length: settings.rdma_pipeline_send_length,
        rdma_pipeline_frag_size: settings.rdma_pipeline_frag_size,
        min_rdma_pipeline_size: settings.min_rdma_pipeline_size.unwrap_or(no_pipeline),
        exclusivity: settings.exclusivity,
        latency: settings.latency,
        bandwidth: worker.limits().rate_mbps,
        flags: offer(Protocols::SEND, layout::FLAG_SEND | layout::FLAG_SEND_INPLACE)
            | offer(Protocols::ATOMICS, layout::FLAG_ATOMIC_OPS | layout::FLAG_ATOMIC_FOPS)
            | rdma
            | remote_completion,
        atomic_flags: offer(Protocols::ATOMICS, layout::SUPPORTS_ADD | layout::SUPPORTS_CSWAP),
        registration_handle_size: size_of::<rdma::RemoteHandle>(),
        get_limit: longest_transfer,
        get_alignment: 0,
        put_limit: longest_transfer,
        put_alignment: 0,
        get_local_registration_threshold: 0,
        put_local_registration_threshold: 0,
        add_procs: Some(add_procs),
        del_procs: Some(del_procs),
        register: 0,
        finalize: Some(finalize),
        alloc: Some(send::alloc),
        free: Some(send::free),
        prepare_src: Some(send::prepare_src),
        send: Some(send::send),
        sendi: Some(send::sendi),
        put: Some(rdma::put),
        get: Some(rdma::get),
        dump: Some(dump),
        atomic_op: Some(rdma::op),
        atomic_fop: Some(rdma::fetch_and_op),
        atomic_cswap: Some(rdma::compare_and_swap),
        register_mem: Some(rdma::register_mem),
        deregister_mem: Some(rdma::deregister_mem),
        mpool: 0,
        register_error: Some(register_error),
        tail: [0; 92],
    }
}

unsafe extern "C" fn add_procs(
    btl: *mut Btl,
    count: usize,
    procs: *const *mut Proc,
    endpoints: *mut Endpoint,
    reachable: *mut c_void,
) -> c_int {
    // SAFETY: the host passes our module, two arrays of `count` entries, and a bitmap or null.
    guarded(ERROR, || unsafe {
        let module = Module::of(btl);
        for index in 0..count {
            let process = *procs.add(index);
            let peer = module.add(process, (*process).name);
            *endpoints.add(index) = peer.map_or(null_mut(), endpoint_of);
            if peer.is_some() && !reachable.is_null() {
                (module.host.opal.opal_bitmap_set_bit)(reachable, index as c_int);
            }
        }
        SUCCESS
    })
}

unsafe extern "C" fn del_procs(
    btl: *mut Btl,
    count: usize,
    _procs: *const *mut Proc,
    endpoints: *const Endpoint,
) -> c_int {
    guarded(ERROR, || {
        // SAFETY: the host passes our module and `count` endpoints.
        let (module, endpoints) = unsafe { (Module::of(btl), std::slice::from_raw_parts(endpoints, count)) };
        for peer in endpoints.iter().filter(|endpoint| !endpoint.is_null()).copied().map(peer_of) {
            // A failed peer keeps its number, so that its last completions are still suppressed.
            if !module.abandon_if_failed(peer) && module.procs.lock().remove(&peer).is_some() {
                let _ = module.worker.remove_peer(peer);
            }
        }
        SUCCESS
    })
}

unsafe extern "C" fn register_error(btl: *mut Btl, callback: Option<ErrorCallback>) -> c_int {
    // SAFETY: the host passes our module.
    *unsafe { Module::of(btl) }.on_error.lock() = callback;
    SUCCESS
}

unsafe extern "C" fn dump(btl: *mut Btl, _endpoint: Endpoint, _verbose: c_int) {
    // SAFETY: the host passes our module.
    guarded((), || say_counters(&unsafe { Module::of(btl) }.worker));
}

fn say_counters(worker: &Worker) {
    let plan = worker.read_plan();
    let ports: Vec<_> = (0..plan.rails.len()).map(|rail| plan.get_port_name(rail)).collect();
    let counts: Vec<_> =
        COUNTERS.all().map(|(name, _, counter)| format!("{name}={}", counter.get())).collect();
    report::say(&format!(
        "stats host={} ports={} {}",
        report::host_name(),
        ports.join(","),
        counts.join(" ")
    ));
}

unsafe extern "C" fn finalize(btl: *mut Btl) -> c_int {
    CURRENT.store(null_mut(), Ordering::Release);
    receive::stop_progress();
    guarded(ERROR, || {
        // SAFETY: it came from `install`, and the host uses it no more.
        let mut module = unsafe { Box::from_raw(btl.cast::<Module>()) };
        if module.settings.stats {
            say_counters(&module.worker);
        }
        // With async_mpi_finalize or sessions, a receiver may compute for long after this call begins.
        if module.worker.close(None).has_fatal_error && !module.has_ulfm {
            module.host.abort_job();
        }
        SUCCESS
    })
}
