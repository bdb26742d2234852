//! The module's functions for registration, put, get and atomics.

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
    sync::Arc,
};

use super::{
    dynamic_window::Fetch,
    module::{Module, find_peer, peer_of},
};
use crate::{
    discovery::MAX_DEVICES,
    memory::{Keys, Purpose, Region},
    ompi::{
        abi::layout::{self, Btl, ERROR, Endpoint, Handle, NOT_SUPPORTED, RdmaCallback, SUCCESS},
        guarded,
    },
    report,
    verbs::Access,
    worker::{Atomic, AtomicOp, CompletionHandler, Outcome, RmaKind, RmaOp, apply_with_cpu},
};

const RIGHTS: [(u32, Access); 4] = [
    (layout::ACCESS_LOCAL_WRITE, Access::LOCAL_WRITE),
    (layout::ACCESS_REMOTE_READ, Access::REMOTE_READ),
    (layout::ACCESS_REMOTE_WRITE, Access::REMOTE_WRITE),
    (layout::ACCESS_REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
];

/// In the name of the file that osc/rdma shares among a node's ranks.
const OSC_SEGMENT: &str = "/osc_rdma.";
const IN_ACCELERATOR: &str = "a window, or the buffer of a one-sided operation, is in accelerator memory, which this transport \
    does not register. Copy it to host memory first, or send it as a message.";
/// No callback follows.
const DONE_AT_ONCE: c_int = 1;

/// The first bytes of a `Region`, which Open MPI copies to the peer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct RemoteHandle {
    keys: Keys,
    access: Access,
}

// osc/rdma puts words for atomics after a handle.
const _: () = assert!(size_of::<RemoteHandle>().is_multiple_of(8));

static UNREGISTERED: [u8; size_of::<RemoteHandle>()] = [0; _];
/// The handle of a local buffer that is short, uncacheable or could not be registered, and whose transfers are staged.
const UNREGISTERED_HANDLE: Handle = (&raw const UNREGISTERED).cast_mut().cast();

fn is_registered(handle: Handle) -> bool {
    !handle.is_null() && handle != UNREGISTERED_HANDLE
}

/// A remote address, and the keys if the host passed a handle.
type Target = (u64, Option<Keys>);

/// Null makes ob1 copy the message instead.
pub unsafe extern "C" fn register_mem(
    btl: *mut Btl,
    endpoint: Endpoint,
    base: *mut c_void,
    size: usize,
    flags: u32,
) -> Handle {
    guarded(null_mut(), || {
        let access: Access =
            RIGHTS.into_iter().filter(|&(flag, _)| flags & flag != 0).map(|(_, right)| right).collect();
        let range = base as usize..(base as usize).saturating_add(size);
        // SAFETY: the host passes our module.
        let module @ Module { worker, host, .. } = unsafe { Module::of(btl) };
        // osc/rdma asks for no remote rights on an origin's buffer, and spins or fails if refused.
        let is_origin = flags & !layout::ACCESS_LOCAL_WRITE == 0;
        if host.is_accelerator_memory(base) {
            if is_origin || access.contains(Access::REMOTE_ATOMIC) {
                report::say_once_per_node(IN_ACCELERATOR, IN_ACCELERATOR);
                module.fail(None);
            }
            return null_mut();
        }
        // Under ULFM, each deregistration of that handle checks every peer.
        if is_origin && size <= RmaOp::MAX_CHEAPLY_STAGED_LENGTH && !module.has_ulfm {
            return UNREGISTERED_HANDLE;
        }
        // These flags are those of ob1's gets. Refused, it retries only when something else completes.
        let is_local = is_origin || access == Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        // Not for the target of ob1's pipelined puts, which would ask again for ever.
        if (is_local || access == Access::REMOTE_READ) && worker.domain().should_copy(&range) {
            return if is_local { UNREGISTERED_HANDLE } else { null_mut() };
        }
        let report_refusal = |error| {
            report::say_once_per_node(
                "register",
                &report::describe_registration_error(worker.domain(), error, size),
            )
        };
        // Under ULFM a transfer must not be staged unless `deregister_mem` can tell from its handle.
        let peer =
            find_peer(endpoint).filter(|_| !module.has_ulfm && !access.contains(Access::REMOTE_ATOMIC));
        // SAFETY: the host asks for these rights until it deregisters.
        match unsafe { worker.register(range, access, Purpose::ZeroCopy, peer) } {
            Ok(region) => return Arc::into_raw(region).cast_mut().cast(),
            Err(error) if is_local && (error.is_shortage() || error.is_region_too_long()) => {
                return UNREGISTERED_HANDLE;
            }
            Err(error) if is_origin => {
                report_refusal(error);
                module.fail(None);
            }
            // The host says no more than that the window is invalid.
            Err(error) if access.contains(Access::REMOTE_ATOMIC) => report_refusal(error),
            Err(_) => {}
        }
        null_mut()
    })
}

pub unsafe extern "C" fn deregister_mem(btl: *mut Btl, handle: Handle) -> c_int {
    guarded(ERROR, || {
        // SAFETY: the host passes our module.
        let module = unsafe { Module::of(btl) };
        if is_registered(handle) {
            // SAFETY: the handle came from `register_mem`, and the host gives each back once.
            drop(unsafe { Arc::from_raw(handle.cast::<Region>()) });
        } else if module.has_ulfm {
            // ob1 may be cancelling a staged get from a failed peer, which must not be copied out afterwards.
            module.check_all_peers();
        }
        SUCCESS
    })
}

/// The arguments that the host wants back with the outcome.
struct Call {
    btl: *mut Btl,
    endpoint: Endpoint,
    local: *mut c_void,
    local_handle: Handle,
    callback: Option<RdmaCallback>,
    context: *mut c_void,
    data: *mut c_void,
    /// Set where the host may be waiting for a lock of its own.
    fetch: Option<Fetch>,
    /// osc/rdma waits for every callback, also for a failed peer. ob1 must get none then.
    is_for_window: bool,
}

// SAFETY: the host allows its completions on any thread that calls for progress.
unsafe impl Send for Call {}

impl CompletionHandler for Call {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let Self { btl, endpoint, local, local_handle, callback, context, data, fetch, is_for_window } =
            *self;
        // SAFETY: an atomic's local address is null or has room for its result, and the callback is the host's for this call.
        unsafe {
            if let Outcome::Fetched(before) = outcome {
                self.store(fetch.map_or(before, |fetch| fetch.finish(before)));
            }
            if let Some(callback) = callback.filter(|_| is_for_window || !self.has_failed_peer()) {
                callback(
                    btl,
                    endpoint,
                    local,
                    local_handle,
                    context,
                    data,
                    if outcome == Outcome::Failed { ERROR } else { SUCCESS },
                );
            }
        }
    }
}

impl Call {
    fn has_failed_peer(&self) -> bool {
        // SAFETY: the host passed our module, whose worker runs no completion once it is finalized.
        unsafe { Module::of(self.btl) }.has_failed(peer_of(self.endpoint))
    }

    /// # Safety
    /// The local address is null or has room for an atomic's result.
    unsafe fn store(&self, before: u64) {
        if !self.local.is_null() {
            // SAFETY: the caller's promise.
            unsafe { self.local.cast::<u64>().write_unaligned(before) };
        }
    }

    /// # Safety
    /// The fields are the host's arguments, and the local handle covers `length` bytes until the callback.
    unsafe fn transfer(self, direction: RmaKind, (remote, remote_keys): Target, length: usize) -> c_int {
        // Without a handle the device refuses the access, which is reported.
        let remote_keys = remote_keys.unwrap_or_else(|| Keys::from_array([0; MAX_DEVICES]));
        // SAFETY: the caller's promise. The handle may be null only for no bytes at all.
        unsafe {
            let local_keys =
                is_registered(self.local_handle).then(|| (*self.local_handle.cast::<Region>()).local_keys);
            let transfer =
                RmaOp { kind: direction, local: self.local as u64, local_keys, remote, remote_keys, length };
            Module::of(self.btl).worker.lock().post_rma(peer_of(self.endpoint), transfer, Box::new(self));
        }
        SUCCESS
    }

    /// # Safety
    /// The fields are the host's arguments.
    unsafe fn atomic(mut self, update: AtomicOp, (remote, remote_keys): Target) -> c_int {
        // SAFETY: the caller's promise.
        let Module { worker, host, .. } = unsafe { Module::of(self.btl) };
        // osc/rdma ignores a callback's status, so only this refusal ends its wait for a failed peer's lock. It
        // retries after any other, as it does refused puts and gets, and aborts if the release of a lock is refused.
        if !self.local.is_null() && self.has_failed_peer() {
            return NOT_SUPPORTED;
        }
        self.fetch = (host.locks_itself_out() && update == AtomicOp::Add(1)).then(|| Fetch::begin(remote));
        // When all of a window's ranks share a node, 4.1 asks for a compare-and-swap on memory of the calling
        // process, and passes no handle. Other ranks reach the program's own memory through us, so this must
        // too. A word in osc/rdma's segment they all reach with their CPUs.
        let Some(remote_keys) = remote_keys.or_else(|| worker.domain().keys_of_window(remote, OSC_SEGMENT))
        else {
            // SAFETY: without a handle, the address is that of a word in this process.
            unsafe { self.store(apply_with_cpu(update, remote)) };
            return DONE_AT_ONCE;
        };
        worker.lock().post_atomic(
            peer_of(self.endpoint),
            Atomic { op: update, remote, remote_keys },
            Box::new(self),
        );
        SUCCESS
    }
}

/// The four functions differ only in their operands.
macro_rules! rdma_functions {
    ($($name:ident($($operand:ident: $type:ty),+) => |$call:ident, $target:ident| $body:expr;)+) => {$(
        pub unsafe extern "C" fn $name(
            btl: *mut Btl, endpoint: Endpoint, local: *mut c_void, remote: u64,
            local_handle: Handle, remote_handle: Handle,
            $($operand: $type,)+
            _flags: c_int, _order: c_int,
            callback: Option<RdmaCallback>, context: *mut c_void, data: *mut c_void,
        ) -> c_int {
            // SAFETY: these are the host's arguments. A remote handle is a copy of a region's first bytes, at
            // any alignment.
            guarded(ERROR, || unsafe {
                let handle = (!remote_handle.is_null()).then(|| remote_handle.cast::<RemoteHandle>().read_unaligned());
                let is_for_window = handle.is_none_or(|handle| handle.access.contains(Access::REMOTE_ATOMIC));
                let $call = Call { btl, endpoint, local, local_handle, callback, context, data, fetch: None, is_for_window };
                let $target = (remote, handle.map(|handle| handle.keys));
                $body
            })
        }
    )+};
}

rdma_functions! {
    put(length: usize) => |call, target| call.transfer(RmaKind::Put, target, length);
    get(length: usize) => |call, target| call.transfer(RmaKind::Get, target, length);
    compare_and_swap(expected: u64, new: u64) => |call, target| {
        call.atomic(AtomicOp::CompareSwap { expected, new }, target)
    };
    fetch_and_op(operation: c_int, operand: u64) => |call, target| match operation {
        layout::ATOMIC_ADD => call.atomic(AtomicOp::Add(operand), target),
        // To any other answer osc/rdma asks again for ever.
        _ => NOT_SUPPORTED,
    };
}

/// Without it osc/rdma needs a buffer to release a lock, and can wait for one inside the callback that
/// would free it.
pub unsafe extern "C" fn op(
    btl: *mut Btl,
    endpoint: Endpoint,
    remote: u64,
    remote_handle: Handle,
    operation: c_int,
    operand: u64,
    flags: c_int,
    order: c_int,
    callback: Option<RdmaCallback>,
    context: *mut c_void,
    data: *mut c_void,
) -> c_int {
    let none = null_mut();
    // SAFETY: these are the host's arguments, and no result is wanted.
    unsafe {
        fetch_and_op(
            btl,
            endpoint,
            none,
            remote,
            none,
            remote_handle,
            operation,
            operand,
            flags,
            order,
            callback,
            context,
            data,
        )
    }
}
