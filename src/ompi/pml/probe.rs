//! Probes, matched probes, and the receives of their messages.

use std::{ffi::c_int, ptr::null_mut};

use super::{
    Pml,
    data::{Buffer, Data, Direction},
    link::PeerLink,
    receive::{prepare_rendezvous, write_status},
    request::Handle,
    wait,
};
use crate::{
    ompi::{
        abi::{
            layout::{Datatype, ERROR, Object, SUCCESS},
            object,
            pml_layout::{Communicator, FreeListItem, MPI_UNDEFINED, MpiMessage, MpiRequest, MpiStatus},
        },
        guarded,
    },
    tag::{self, Message},
};

/// It holds a reference to its communicator.
#[repr(C)]
struct ClaimedMessage {
    /// First, so that Open MPI's pointer to it is one to this.
    base: MpiMessage,
    message: Message<PeerLink>,
}

/// With a `claimed` that is not null, it is a matched probe. With a `found` that is null, it waits for a message.
///
/// # Safety
/// `communicator` is alive, and the other pointers are null or writable.
unsafe fn run_probe(
    (source, tag, communicator): (c_int, c_int, *mut Communicator),
    found: *mut c_int,
    claimed: *mut *mut MpiMessage,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    guarded(ERROR, || unsafe {
        let pml = Pml::get();
        let pattern = pml.communicators.get_pattern(communicator, source, tag);
        let try_probe = || {
            let result = if claimed.is_null() {
                tag::probe(pml, pattern).map(MpiStatus::from)
            } else {
                let message = pml.state.lock().claim_message(pattern);
                let result = message.as_ref().map(|message| message.get_status().into());
                *claimed = message
                    .map_or(pml.libmpi.null_message, |message| create_handle(pml, communicator, message));
                result
            };
            result.map(|result| write_status(status, result)).is_some()
        };
        if found.is_null() {
            while !wait::poll_until(pml, try_probe) {}
        } else {
            let progress_and_probe = || {
                (pml.libmpi.symbols.opal_progress)();
                try_probe()
            };
            *found = (try_probe() || progress_and_probe()).into();
        }
        SUCCESS
    })
}

/// # Safety
/// `communicator` is alive.
unsafe fn create_handle(
    pml: &Pml,
    communicator: *mut Communicator,
    message: Message<PeerLink>,
) -> *mut MpiMessage {
    // SAFETY: the caller's promise.
    unsafe { object::retain(communicator, pml.is_concurrent()) };
    let MpiStatus { source, length, .. } = message.get_status().into();
    let object = Object { class: pml.libmpi.symbols.ompi_message_t_class, reference_count: 1 };
    let item = FreeListItem { object, rest: [0; _] };
    let base = MpiMessage { item, fortran_index: MPI_UNDEFINED, communicator, unused: 0, source, length };
    Box::into_raw(Box::new(ClaimedMessage { base, message })).cast()
}

pub unsafe extern "C" fn iprobe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    found: *mut c_int,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    unsafe { run_probe((source, tag, communicator), found, null_mut(), status) }
}

pub unsafe extern "C" fn probe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    unsafe { run_probe((source, tag, communicator), null_mut(), null_mut(), status) }
}

pub unsafe extern "C" fn improbe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    found: *mut c_int,
    message: *mut *mut MpiMessage,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    unsafe { run_probe((source, tag, communicator), found, message, status) }
}

pub unsafe extern "C" fn mprobe(
    source: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    message: *mut *mut MpiMessage,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    unsafe { run_probe((source, tag, communicator), null_mut(), message, status) }
}

/// # Safety
/// `handle` holds a message from a matched probe.
unsafe fn start_receive(buffer: Buffer, handle: *mut *mut MpiMessage, is_blocking: bool) -> *mut MpiRequest {
    // SAFETY: the caller's promise. The message's references to the communicator and in the table end here.
    unsafe {
        let pml = Pml::get();
        let (symbols, data) = (&pml.libmpi.symbols, Data::new(pml, buffer, Direction::Receive));
        let ClaimedMessage { base, message } = *Box::from_raw(handle.replace(pml.libmpi.null_message).cast());
        if base.fortran_index != MPI_UNDEFINED {
            (symbols.opal_pointer_array_set_item)(
                symbols.ompi_message_f_to_c_table,
                base.fortran_index,
                null_mut(),
            );
        }
        let (request, mut transfer) = Handle::start_new(pml, base.communicator, data, is_blocking);
        object::release(base.communicator, pml.is_concurrent());
        if base.length >= pml.links.min_async_length() {
            prepare_rendezvous(pml, &mut transfer, message.get_status().envelope.key.rank());
        }
        tag::receive_claimed(pml, transfer, message);
        request.as_raw()
    }
}

pub unsafe extern "C" fn imrecv(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    message: *mut *mut MpiMessage,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(ERROR, || unsafe {
        *request = start_receive(Buffer { base, count, datatype }, message, false);
        SUCCESS
    })
}

pub unsafe extern "C" fn mrecv(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    message: *mut *mut MpiMessage,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(ERROR, || unsafe {
        wait::wait_and_free(start_receive(Buffer { base, count, datatype }, message, true), status)
    })
}
