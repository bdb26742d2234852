//! The receives, and their cancellation.

use std::{ffi::c_int, hint::cold_path, ptr::null_mut};

use super::{
    Pml,
    data::{Buffer, Data, Direction},
    link::{self, PeerLink},
    request::{Handle, Transfer},
    wait,
};
use crate::{
    ompi::{
        abi::{
            convertor::copy_bytes,
            layout::{Datatype, ERROR, SUCCESS},
            pml_layout::{Communicator, MpiRequest, MpiStatus},
        },
        guarded,
    },
    tag::{self, ANY_SOURCE, Status, matches_tag},
    wire::tagged::{Envelope, Kind, decode_eager},
};

pub unsafe extern "C" fn irecv(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    unsafe {
        let pml = Pml::get();
        let pattern = pml.communicators.get_pattern(communicator, source, tag);
        if let Some(bytes) = (Buffer { base, count, datatype }).get_plain_bytes(pml)
            && try_post_fast::<false>(pml, bytes, pattern, communicator, request)
        {
            return SUCCESS;
        }
        cold_path();
        irecv_general(base, count, datatype, source, tag, communicator, request)
    }
}

/// The common case: a small contiguous receive on a recent channel that has no unexpected message. It cannot panic.
///
/// # Safety
/// `communicator` is alive, and `request` is writable.
#[inline(always)]
unsafe fn try_post_fast<const MAY_LOCK: bool>(
    pml: &Pml,
    (address, length): (*mut u8, usize),
    pattern: Envelope,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> bool {
    let Some(mut state) =
        pml.get_state_if_alone::<MAY_LOCK>().filter(|_| length < pml.links.min_async_length())
    else {
        return false;
    };
    // SAFETY: the caller's promise.
    state.try_post_receive(
        pattern,
        #[inline(always)]
        || unsafe {
            let (handle, mut transfer) = Handle::try_start_spare(pml, communicator, address, length)?;
            transfer.set_posted_key(pattern.key);
            *request = handle.as_raw();
            Some(transfer)
        },
    )
}

#[inline(never)]
unsafe extern "C" fn irecv_general(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(ERROR, || unsafe {
        let pml = Pml::get();
        let (buffer, pattern) =
            (Buffer { base, count, datatype }, pml.communicators.get_pattern(communicator, source, tag));
        let try_post = |bytes| try_post_fast::<true>(pml, bytes, pattern, communicator, request);
        if !buffer.get_plain_bytes(pml).is_some_and(try_post) {
            let (handle, transfer) =
                Handle::start_new(pml, communicator, Data::new(pml, buffer, Direction::Receive), false);
            *request = handle.as_raw();
            post_transfer(pml, transfer, pattern);
        }
        SUCCESS
    })
}

#[inline(always)]
pub fn post_transfer(pml: &Pml, mut transfer: Transfer, pattern: Envelope) {
    transfer.set_posted_key(pattern.key);
    if transfer.data().length >= pml.links.min_async_length() {
        cold_path();
        prepare_rendezvous(pml, &mut transfer, pattern.key.rank());
    }
    tag::post_receive(pml, pattern, transfer);
}

/// For a receive that is large enough for a rendezvous through the worker, before it is posted.
#[inline(never)]
pub fn prepare_rendezvous(pml: &Pml, transfer: &mut Transfer, source: c_int) {
    if !transfer.data().is_plain() {
        return;
    }
    // SAFETY: the request holds a reference to its communicator.
    let link = (source != ANY_SOURCE).then(|| unsafe { pml.find_peer_link(transfer.communicator(), source) });
    let peer = match link {
        None => None,
        Some(Some(PeerLink::Worker(peer))) => Some(peer),
        Some(_) => return,
    };
    if let Some(region) = link::worker::find_receive_region(pml, peer, transfer.data()) {
        transfer.resources_mut().receive_region = Some(region);
    }
    if !transfer.is_blocking() {
        pml.begin_async_transfer(transfer);
    }
}

/// The whole path of an eager message whose receive is posted first, while no other thread matches. Returns `false`,
/// and changes nothing, in any other case.
#[inline(always)]
pub fn try_deliver_eager<const MAY_LOCK: bool>(pml: &Pml, bytes: &[u8], is_sequenced: bool) -> bool {
    let (Ok((envelope, sequence, data)), Some(mut state)) =
        (decode_eager(bytes, is_sequenced), pml.get_state_if_alone::<MAY_LOCK>())
    else {
        return false;
    };
    let Some(transfer) = state.try_match_eager(envelope, sequence, |transfer| transfer.is_simple(data.len()))
    else {
        return false;
    };
    // SAFETY: it is simple, so the data fits its buffer.
    unsafe {
        copy_bytes(
            data.as_ptr(),
            transfer.complete_simply(Status { envelope, length: data.len() }.into()),
            data.len(),
        )
    };
    true
}

pub unsafe extern "C" fn recv(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(
        ERROR,
        #[inline(always)]
        move || unsafe {
            let (pml, buffer) = (Pml::get(), Buffer { base, count, datatype });
            let pattern = pml.communicators.get_pattern(communicator, source, tag);
            let Some((address, capacity)) = buffer.get_plain_bytes(pml) else {
                cold_path();
                return receive_general(base, count, datatype, pattern, communicator, status);
            };
            match try_receive_direct::<false>(pml, (address, capacity), pattern, status) {
                true => SUCCESS,
                false => receive_contiguous(address, capacity, pattern, communicator, status),
            }
        },
    )
}

/// The whole path of a blocking receive whose message is the next to come through the worker. It is never posted, which
/// nothing can observe while no other thread matches.
///
/// # Safety
/// `status` is null or writable.
#[inline(always)]
unsafe fn try_receive_direct<const MAY_LOCK: bool>(
    pml: &Pml,
    (address, capacity): (*mut u8, usize),
    pattern: Envelope,
    status: *mut MpiStatus,
) -> bool {
    let is_idle = || {
        let link = pml.get_state_if_alone::<MAY_LOCK>().and_then(|state| state.get_idle_link(pattern.key));
        matches!(link, Some(PeerLink::Worker(_)))
    };
    // A larger receive is posted, so that its registration is confirmed while it waits.
    if capacity >= pml.links.min_async_length() || !is_idle() {
        cold_path();
        return false;
    }
    // SAFETY: there is a link through the worker.
    unsafe { pml.get_module() }.worker.poll_for_message(
        #[inline(always)]
        |worker_tag, bytes| {
            if worker_tag == link::get_worker_tag(Kind::Eager)
                && let Ok((envelope, data)) = Envelope::decode(bytes)
                && envelope.key == pattern.key
                && matches_tag(pattern.tag, envelope.tag)
                && data.len() <= capacity
                // The event thread may have taken an earlier message before the worker was locked.
                && (!MAY_LOCK || is_idle())
            {
                // SAFETY: the data fits the buffer, and the caller's promise.
                unsafe {
                    write_status(status, Status { envelope, length: data.len() }.into());
                    copy_bytes(data.as_ptr(), address, data.len());
                }
                return true;
            }
            cold_path();
            false
        },
    )
}

/// # Safety
/// The arguments are those of a blocking receive into contiguous host memory.
#[inline(never)]
unsafe fn receive_contiguous(
    address: *mut u8,
    capacity: usize,
    pattern: Envelope,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let (pml, mut request) = (Pml::get(), null_mut());
        if try_receive_direct::<true>(pml, (address, capacity), pattern, status) {
            SUCCESS
        } else if try_post_fast::<false>(pml, (address, capacity), pattern, communicator, &mut request) {
            wait::wait_and_free(request, status)
        } else {
            receive_data(Data::from_bytes(address, capacity), pattern, communicator, status)
        }
    }
}

/// # Safety
/// The arguments are Open MPI's. A structure as an argument would be built on the fast path of `recv`.
#[inline(never)]
unsafe fn receive_general(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    pattern: Envelope,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let data = Data::new(Pml::get(), Buffer { base, count, datatype }, Direction::Receive);
        receive_data(data, pattern, communicator, status)
    }
}

/// # Safety
/// The arguments are those of a blocking receive.
#[inline(never)]
unsafe fn receive_data(
    data: Data,
    pattern: Envelope,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let pml = Pml::get();
        let (handle, transfer) = Handle::start_new(pml, communicator, data, true);
        post_transfer(pml, transfer, pattern);
        wait::wait_and_free(handle.as_raw(), status)
    }
}

impl From<Status> for MpiStatus {
    #[inline(always)]
    fn from(Status { envelope, length }: Status) -> Self {
        Self { source: envelope.key.rank(), tag: envelope.tag, length, ..Self::default() }
    }
}

/// MPI leaves the error field to the calls that return several statuses.
///
/// # Safety
/// `target` is null or writable.
#[inline(always)]
pub unsafe fn write_status(target: *mut MpiStatus, status: MpiStatus) {
    if !target.is_null() {
        // SAFETY: the caller's promise.
        unsafe {
            ((*target).source, (*target).tag) = (status.source, status.tag);
            ((*target).is_cancelled, (*target).length) = (status.is_cancelled, status.length);
        }
    }
}

/// A send, or a receive that has been matched, goes on.
pub unsafe extern "C" fn cancel(request: *mut MpiRequest, _is_complete: c_int) -> c_int {
    guarded(ERROR, || {
        // SAFETY: Open MPI passes one of our requests.
        let (pml, handle) = unsafe { (Pml::get(), Handle::from_raw(request)) };
        let is_target = |transfer: &Transfer| transfer.belongs_to(handle);
        if let Some(mut transfer) =
            handle.get_posted_key().and_then(|key| tag::cancel_receive(pml, key, is_target))
        {
            // SAFETY: it is static.
            *transfer.status_mut() =
                MpiStatus { is_cancelled: 1, ..unsafe { *pml.libmpi.symbols.ompi_status_empty } };
            transfer.complete(pml);
        }
        SUCCESS
    })
}
