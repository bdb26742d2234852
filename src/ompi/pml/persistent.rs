//! Persistent requests, on which Open MPI also builds the partitioned ones.

use std::ffi::c_int;

use super::{
    Pml,
    data::{Buffer, Data, Direction},
    receive::post_transfer,
    request::Handle,
    send::{self, Destination},
};
use crate::ompi::{
    abi::{
        layout::{Datatype, ERROR, SUCCESS},
        pml_layout::{Communicator, MpiRequest, REQUEST_TYPE_PML},
    },
    guarded,
};

/// What each start repeats. Its request holds a reference to the communicator and the datatype.
#[derive(Clone, Copy)]
pub struct Operation {
    pub buffer: Buffer,
    pub communicator: *mut Communicator,
    rank: c_int,
    tag: c_int,
    /// `None` for a receive.
    send_mode: Option<c_int>,
}

/// # Safety
/// The arguments are Open MPI's.
unsafe fn create_request(operation: Operation, request: *mut *mut MpiRequest) -> c_int {
    // SAFETY: the caller's promise.
    guarded(ERROR, || unsafe {
        *request = Handle::create_persistent(Pml::get(), operation).as_raw();
        SUCCESS
    })
}

pub unsafe extern "C" fn irecv_init(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    rank: c_int,
    tag: c_int,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> c_int {
    let buffer = Buffer { base, count, datatype };
    // SAFETY: these are Open MPI's arguments.
    unsafe { create_request(Operation { buffer, communicator, rank, tag, send_mode: None }, request) }
}

pub unsafe extern "C" fn isend_init(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> c_int {
    let buffer = Buffer { base, count, datatype };
    // SAFETY: these are Open MPI's arguments.
    unsafe { create_request(Operation { buffer, communicator, rank, tag, send_mode: Some(mode) }, request) }
}

pub unsafe extern "C" fn start(count: usize, requests: *mut *mut MpiRequest) -> c_int {
    // SAFETY: Open MPI passes `count` inactive requests, of which those of a PML are ours.
    guarded(ERROR, || unsafe {
        let requests = (0..count).map(|index| *requests.add(index));
        let mut own_requests =
            requests.filter(|request| !request.is_null() && (**request).kind == REQUEST_TYPE_PML);
        own_requests
            .try_for_each(|request| start_one(Pml::get(), Handle::from_raw(request)))
            .err()
            .unwrap_or(SUCCESS)
    })
}

/// # Safety
/// The request is not under way.
unsafe fn start_one(pml: &Pml, handle: Handle) -> Result<(), c_int> {
    let Operation { buffer, communicator, rank, tag, send_mode } = handle.get_operation().ok_or(ERROR)?;
    let Some(mode) = send_mode else {
        // SAFETY: the caller's promise, and the request holds the communicator.
        unsafe {
            let transfer = handle.restart(pml, Data::new(pml, buffer, Direction::Receive));
            post_transfer(pml, transfer, pml.communicators.get_pattern(communicator, rank, tag));
        }
        return Ok(());
    };
    let data = Data::new(pml, buffer, Direction::Send);
    let address = send::try_finish_at_once(pml, &data, Destination { communicator, rank, tag }, mode)?;
    // SAFETY: the caller's promise.
    let mut transfer = unsafe { handle.restart(pml, data) };
    match address {
        Some(address) => send::start_transfer(pml, transfer, address, tag, mode),
        None => {
            send::set_status(pml, &mut transfer, tag);
            transfer.complete(pml);
        }
    }
    Ok(())
}
