//! The sends of every mode. One that is finished at once needs no request.

use std::{ffi::c_int, hint::cold_path, ptr::null_mut};

use super::{
    Pml,
    data::{Buffer, Data, Direction},
    link::{self, PeerLink},
    lock::Guard,
    request::{Handle, Transfer},
    wait,
};
use crate::{
    ompi::{
        abi::{
            convertor::copy_bytes,
            layout::{Datatype, ERROR, SUCCESS, UNREACHABLE},
            pml_layout::{
                Communicator, MpiRequest, MpiStatus, NO_BUFFER_SPACE, SEND_BUFFERED, SEND_READY,
                SEND_SYNCHRONOUS,
            },
        },
        guarded,
    },
    tag::{self, Address, Platform, State},
    wire::tagged::{Envelope, Kind, MAX_HEADER_LENGTH},
};

/// Whoever makes one promises that its communicator is alive.
#[derive(Clone, Copy)]
pub struct Destination {
    pub communicator: *mut Communicator,
    pub rank: c_int,
    pub tag: c_int,
}

/// Where a buffered send keeps its data.
pub enum BufferedCopy {
    /// A part of the buffer from `MPI_Buffer_attach`.
    Attached(*mut u8),
    Heap(Vec<u8>),
}

impl Drop for BufferedCopy {
    fn drop(&mut self) {
        if let Self::Attached(address) = *self {
            // SAFETY: it came from this allocator, and is dropped by an application's thread while the PML is enabled.
            unsafe { (Pml::get().libmpi.symbols.mca_pml_base_bsend_request_free)(address) };
        }
    }
}

pub unsafe extern "C" fn send(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(
        ERROR,
        #[inline(always)]
        move || unsafe {
            start_send(
                Buffer { base, count, datatype },
                Destination { communicator, rank, tag },
                mode,
                null_mut(),
            )
        },
    )
}

pub unsafe extern "C" fn isend(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    rank: c_int,
    tag: c_int,
    mode: c_int,
    communicator: *mut Communicator,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: these are Open MPI's arguments.
    guarded(
        ERROR,
        #[inline(always)]
        move || unsafe {
            *request = Pml::get().libmpi.symbols.ompi_request_empty;
            start_send(
                Buffer { base, count, datatype },
                Destination { communicator, rank, tag },
                mode,
                request,
            )
        },
    )
}

/// It waits for the completion if `request` is null, and otherwise sets that unless the send is finished.
///
/// # Safety
/// The arguments are Open MPI's.
#[inline(always)]
unsafe fn start_send(
    buffer: Buffer,
    destination: Destination,
    mode: c_int,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let (pml, Destination { communicator, rank, tag }) = (Pml::get(), destination);
        let Some((address, length)) = buffer.get_plain_bytes(pml).filter(|_| mode >= SEND_READY) else {
            cold_path();
            let Buffer { base, count, datatype } = buffer;
            return send_general(base, count, datatype, (communicator, rank), tag, mode, request);
        };
        if try_send_direct(pml, pml.state.get_if_disabled(), address, length, destination) {
            return SUCCESS;
        }
        cold_path();
        send_contiguous(address, length, communicator, rank, tag, request)
    }
}

/// The whole path of a small contiguous message through the worker.
///
/// # Safety
/// `address` is readable for `length` bytes.
#[inline(always)]
unsafe fn try_send_direct(
    pml: &Pml,
    state: Option<Guard<State<Pml>>>,
    address: *mut u8,
    length: usize,
    Destination { communicator, rank, tag }: Destination,
) -> bool {
    // SAFETY: the promises of the caller and of the destination. The target has the length that is requested.
    unsafe {
        let route =
            state.and_then(|state| state.get_cached_route(pml.communicators.get_key(communicator, rank)));
        let Some((PeerLink::Worker(peer), key)) = route else { return false };
        pml.get_module().worker.lock().try_send_fast(
            peer,
            link::get_worker_tag(Kind::Eager),
            length.unchecked_add(Envelope::LENGTH),
            #[inline(always)]
            |target| {
                target.as_mut_ptr().cast::<[u8; Envelope::LENGTH]>().write(Envelope { key, tag }.encode());
                copy_bytes(address, target.as_mut_ptr().add(Envelope::LENGTH), length);
            },
        )
    }
}

/// # Safety
/// As for `start_send`. Structures as arguments would be built on its fast path, here and below.
#[inline(never)]
unsafe fn send_contiguous(
    address: *mut u8,
    length: usize,
    communicator: *mut Communicator,
    rank: c_int,
    tag: c_int,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let (pml, destination) = (Pml::get(), Destination { communicator, rank, tag });
        if pml.state.is_enabled()
            && try_send_direct(pml, Some(pml.state.lock()), address, length, destination)
        {
            return SUCCESS;
        }
        send_data(Data::from_bytes(address, length), destination, SEND_READY, request)
    }
}

/// # Safety
/// As for `start_send`.
#[inline(never)]
unsafe fn send_general(
    base: *mut u8,
    count: usize,
    datatype: *mut Datatype,
    (communicator, rank): (*mut Communicator, c_int),
    tag: c_int,
    mode: c_int,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let data = Data::new(Pml::get(), Buffer { base, count, datatype }, Direction::Send);
        send_data(data, Destination { communicator, rank, tag }, mode, request)
    }
}

/// # Safety
/// As for `start_send`.
#[inline(always)]
unsafe fn send_data(
    data: Data,
    destination: Destination,
    mode: c_int,
    request: *mut *mut MpiRequest,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let pml = Pml::get();
        let address = match try_finish_at_once(pml, &data, destination, mode) {
            Ok(Some(address)) => address,
            result => return result.err().unwrap_or(SUCCESS),
        };
        cold_path();
        let (handle, transfer) = Handle::start_new(pml, destination.communicator, data, request.is_null());
        start_transfer(pml, transfer, address, destination.tag, mode);
        if request.is_null() {
            return wait::wait_and_free(handle.as_raw(), null_mut());
        }
        *request = handle.as_raw();
        SUCCESS
    }
}

/// Returns the message's address if it needs a transfer, which must then be started.
#[inline(always)]
pub fn try_finish_at_once(
    pml: &Pml,
    data: &Data,
    destination: Destination,
    mode: c_int,
) -> Result<Option<Address<PeerLink>>, c_int> {
    if mode == SEND_BUFFERED {
        return send_buffered(pml, data, destination).map(|()| None);
    }
    let address = take_address(pml, destination)?;
    Ok((mode == SEND_SYNCHRONOUS || !try_send_eager(pml, &address, data)).then_some(address))
}

#[inline(always)]
fn try_send_eager(pml: &Pml, address: &Address<PeerLink>, data: &Data) -> bool {
    address.with_eager_header(
        #[inline(always)]
        |kind, header| {
            header.len() + data.length <= pml.get_eager_limit(address.link)
                && pml.try_send(address.link, kind, header, data)
        },
    )
}

#[inline(always)]
fn take_address(pml: &Pml, destination: Destination) -> Result<Address<PeerLink>, c_int> {
    // SAFETY: the destination's promise.
    let key = unsafe { pml.communicators.get_key(destination.communicator, destination.rank) };
    let address = pml.state.lock().take_address(key, destination.tag);
    address.map_or_else(|| take_first_address(pml, destination), Ok)
}

#[cold]
fn take_first_address(
    pml: &Pml,
    Destination { communicator, rank, tag }: Destination,
) -> Result<Address<PeerLink>, c_int> {
    // SAFETY: the destination's promise.
    let (link, identity) =
        unsafe { (pml.find_peer_link(communicator, rank), pml.communicators.get_identity(communicator)) };
    Ok(pml.state.lock().take_address_with(link.ok_or(UNREACHABLE)?, identity, rank, tag))
}

pub fn set_status(pml: &Pml, transfer: &mut Transfer, tag: c_int) {
    // SAFETY: the request holds a reference to its communicator.
    let source = unsafe { pml.communicators.get_own_rank(transfer.communicator()) };
    *transfer.status_mut() =
        MpiStatus { source, tag, length: transfer.data().length, ..MpiStatus::default() };
}

#[inline(never)]
pub fn start_transfer(
    pml: &Pml,
    mut transfer: Transfer,
    address: Address<PeerLink>,
    tag: c_int,
    mode: c_int,
) {
    set_status(pml, &mut transfer, tag);
    tag::start_send(pml, address, transfer, mode == SEND_SYNCHRONOUS);
}

/// It never waits: what cannot go at once is sent from a copy, by a request that nobody sees.
#[inline(never)]
fn send_buffered(pml: &Pml, data: &Data, destination: Destination) -> Result<(), c_int> {
    // SAFETY: the destination's promise.
    let link =
        unsafe { pml.find_peer_link(destination.communicator, destination.rank) }.ok_or(UNREACHABLE)?;
    // SAFETY: it takes any length above 0.
    let allocate =
        || unsafe { (pml.libmpi.symbols.mca_pml_base_bsend_request_alloc_buf)(data.length.max(1)) };
    // A failed attempt calls for progress, which may free space.
    let allocate_attached = || std::iter::repeat_with(allocate).take(2).find(|address| !address.is_null());
    // As under ob1, an eager message needs no space. A larger one gets it before it takes a sequence number.
    let is_eager = MAX_HEADER_LENGTH + data.length <= pml.get_eager_limit(link);
    let reserved = if is_eager { None } else { Some(allocate_attached().ok_or(NO_BUFFER_SPACE)?) };
    let reserved = reserved.map(BufferedCopy::Attached);
    let address = take_address(pml, destination)?;
    if try_send_eager(pml, &address, data) {
        return Ok(());
    }
    let mut copy = reserved
        .or_else(|| allocate_attached().map(BufferedCopy::Attached))
        .unwrap_or_else(|| BufferedCopy::Heap(vec![0; data.length]));
    let bytes = match &mut copy {
        // SAFETY: the allocator has given that many bytes to us alone.
        BufferedCopy::Attached(start) => unsafe { std::slice::from_raw_parts_mut(*start, data.length) },
        BufferedCopy::Heap(bytes) => bytes,
    };
    data.read(0, bytes);
    let data = Data::from_bytes(bytes.as_mut_ptr(), bytes.len());
    // SAFETY: the destination's promise.
    let (handle, mut transfer) = unsafe { Handle::start_new(pml, destination.communicator, data, false) };
    transfer.resources_mut().buffered_copy = Some(copy);
    start_transfer(pml, transfer, address, destination.tag, SEND_BUFFERED);
    handle.release(pml);
    Ok(())
}
