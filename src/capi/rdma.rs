//! Put, get and atomics.

use std::{
    ffi::{c_int, c_void},
    sync::Arc,
};

use super::{
    error::*,
    instance::{Instance, with_instance},
    memory::{Region, Remote},
    peers::{Peer, explain},
};
use crate::{
    memory::{self, Keys},
    verbs::Access,
    worker::{Atomic, AtomicOp, CompletionHandler, EndpointId, Outcome, RmaKind, RmaOp},
};

/// Ends a put, a get or an atomic that was accepted. It is called once, from btl_verbs_progress, in any order.
///
/// `status` is BTL_VERBS_OK or BTL_VERBS_UNREACHABLE. `before` is the value that an atomic found, and otherwise 0.
pub type DoneCallback = Option<unsafe extern "C" fn(context: *mut c_void, status: c_int, before: u64)>;

struct Call {
    done: unsafe extern "C" fn(*mut c_void, c_int, u64),
    context: *mut c_void,
    /// Keeps the local memory registered, even if the caller deregisters it.
    local: Option<Arc<memory::Region>>,
}

// SAFETY: the API says that callbacks run on any thread that calls for progress.
unsafe impl Send for Call {}

impl CompletionHandler for Call {
    fn complete(self: Box<Self>, outcome: Outcome) {
        let Self { done, context, local } = *self;
        // The callback may free the memory.
        drop(local);
        let (status, before) = match outcome {
            Outcome::Done => (BTL_VERBS_OK, 0),
            Outcome::Fetched(before) => (BTL_VERBS_OK, before),
            Outcome::Failed => {
                (fail(BTL_VERBS_UNREACHABLE, "the operation's peer has closed or has failed").0, 0)
            }
        };
        // SAFETY: the caller gave the two for this operation.
        unsafe { done(context, status, before) };
    }
}

/// The arguments that all four functions have.
struct Request<'a> {
    instance: Option<&'a Instance>,
    peer: Peer,
    remote: Option<&'a Remote>,
    remote_offset: u64,
    done: DoneCallback,
    context: *mut c_void,
}

impl Request<'_> {
    fn call(&self, local: Option<Arc<memory::Region>>) -> Result<Box<Call>> {
        Ok(Box::new(Call { done: required(self.done, "done")?, context: self.context, local }))
    }

    fn transfer(
        self,
        direction: RmaKind,
        local: Option<&Region>,
        local_offset: usize,
        length: usize,
    ) -> c_int {
        with_instance(self.instance, |instance| {
            let (local, remote) = (required(local, "local")?, required(self.remote, "remote")?);
            if local.domain.as_ptr() != Arc::as_ptr(instance.worker.domain()) {
                return Err(invalid("the local region was registered with another instance"));
            }
            let (local_right, remote_right) = match direction {
                RmaKind::Put => (Access::empty(), Access::REMOTE_WRITE),
                RmaKind::Get => (Access::LOCAL_WRITE, Access::REMOTE_READ),
            };
            let transfer = RmaOp {
                kind: direction,
                local: local.extent.locate("local", local_offset as u64, length, local_right)?,
                local_keys: Some(local.registration.local_keys),
                remote: remote.locate("remote", self.remote_offset, length, remote_right)?,
                remote_keys: Keys::from_array(remote.keys),
                length,
            };
            let call = self.call(Some(local.registration.clone()))?;
            let id = self.peer as EndpointId;
            let mut path = instance.worker.lock_if_available(id).map_err(|why| explain(self.peer, why))?;
            // SAFETY: the bytes lie in a registration of this worker, which `call` holds until the completion.
            unsafe { path.post_rma(id, transfer, call) };
            Ok(BTL_VERBS_OK)
        })
    }

    fn atomic(self, update: AtomicOp) -> c_int {
        with_instance(self.instance, |instance| {
            let remote = required(self.remote, "remote")?;
            let address =
                remote.locate("remote", self.remote_offset, size_of::<u64>(), Access::REMOTE_ATOMIC)?;
            if !address.is_multiple_of(8) {
                return Err(invalid(format_args!(
                    "an atomic's word must be aligned to 8 bytes, and is at {address:#x}"
                )));
            }
            let (atomic, call) = (
                Atomic { op: update, remote: address, remote_keys: Keys::from_array(remote.keys) },
                self.call(None)?,
            );
            let id = self.peer as EndpointId;
            instance
                .worker
                .lock_if_available(id)
                .map_err(|why| explain(self.peer, why))?
                .post_atomic(id, atomic, call);
            Ok(BTL_VERBS_OK)
        })
    }
}

/// Starts to copy `length` bytes from the local region to the peer's. `done` follows once they are in its memory.
///
/// Leave the local bytes unchanged until then. `*remote` is copied. If the call fails, `done` is not called. Any
/// thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_put(
    instance: Option<&Instance>,
    peer: Peer,
    local: Option<&Region>,
    local_offset: usize,
    remote: Option<&Remote>,
    remote_offset: u64,
    length: usize,
    done: DoneCallback,
    context: *mut c_void,
) -> c_int {
    Request { instance, peer, remote, remote_offset, done, context }.transfer(
        RmaKind::Put,
        local,
        local_offset,
        length,
    )
}

/// Starts to copy `length` bytes from the peer's region to the local one. `done` follows once they are there.
///
/// Leave the local bytes alone until then. `*remote` is copied. If the call fails, `done` is not called. Any thread
/// may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_get(
    instance: Option<&Instance>,
    peer: Peer,
    local: Option<&Region>,
    local_offset: usize,
    remote: Option<&Remote>,
    remote_offset: u64,
    length: usize,
    done: DoneCallback,
    context: *mut c_void,
) -> c_int {
    Request { instance, peer, remote, remote_offset, done, context }.transfer(
        RmaKind::Get,
        local,
        local_offset,
        length,
    )
}

/// Starts to add to an aligned 64-bit word in the peer's region. `done` gets the value before.
///
/// It is atomic towards this API's other atomics, not towards a CPU's. `*remote` is copied. If the call fails, `done`
/// is not called. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_fetch_add(
    instance: Option<&Instance>,
    peer: Peer,
    remote: Option<&Remote>,
    remote_offset: u64,
    addend: u64,
    done: DoneCallback,
    context: *mut c_void,
) -> c_int {
    Request { instance, peer, remote, remote_offset, done, context }.atomic(AtomicOp::Add(addend))
}

/// Starts to store `desired` in such a word if it holds `expected`. Otherwise like btl_verbs_fetch_add.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_compare_swap(
    instance: Option<&Instance>,
    peer: Peer,
    remote: Option<&Remote>,
    remote_offset: u64,
    expected: u64,
    desired: u64,
    done: DoneCallback,
    context: *mut c_void,
) -> c_int {
    Request { instance, peer, remote, remote_offset, done, context }
        .atomic(AtomicOp::CompareSwap { expected, new: desired })
}
