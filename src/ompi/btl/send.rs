//! The module's functions for sending messages.

use std::{ffi::c_int, hint::cold_path, ptr::null_mut, slice::from_raw_parts};

use super::{
    descriptor::Fragment,
    module::{Module, peer_of},
};
use crate::{
    ompi::{
        abi::{
            convertor,
            layout::{
                ALWAYS_CALLBACK, Btl, Convertor, Descriptor, ERROR, Endpoint, OUT_OF_RESOURCE, SUCCESS,
                Segment,
            },
        },
        guarded,
    },
    worker::SendRequest,
};

/// `btl_send`'s answer for a message that needs no callback.
const SENT: c_int = 1;

pub unsafe extern "C" fn sendi(
    btl: *mut Btl,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    header: *const u8,
    header_size: usize,
    payload_size: usize,
    _order: u8,
    flags: u32,
    tag: u8,
    fallback: *mut *mut Descriptor,
) -> c_int {
    // SAFETY: the host passes our module, a header of this size, a convertor with the payload if there is
    // one, and null or a place for a descriptor.
    guarded(ERROR, || unsafe {
        let (module, length) = (Module::of(btl), header_size.unchecked_add(payload_size));
        if module.worker.lock().try_send_fast(
            peer_of(endpoint),
            tag,
            length,
            #[inline(always)]
            move |data: &mut [u8]| fill_message(module, header, header_size, convertor, data),
        ) {
            return SUCCESS;
        }
        cold_path();
        if send_or_buffer(module, endpoint, convertor, from_raw_parts(header, header_size), payload_size, tag)
        {
            return SUCCESS;
        }
        allocate_fallback(module, length, flags, fallback)
    })
}

/// # Safety
/// `convertor` has `payload_size` bytes, unless that is 0.
#[inline(never)]
unsafe fn send_or_buffer(
    module: &Module,
    endpoint: Endpoint,
    convertor: *mut Convertor,
    header: &[u8],
    payload_size: usize,
    tag: u8,
) -> bool {
    let (peer, length, mut path) = (peer_of(endpoint), header.len() + payload_size, module.worker.lock());
    // SAFETY: the caller's promise.
    let fill =
        |data: &mut [u8]| unsafe { fill_message(module, header.as_ptr(), header.len(), convertor, data) };
    let is_sent = if length <= module.worker.limits().max_unfragmented_length {
        path.try_send(peer, tag, length, fill)
    } else {
        // SAFETY: the caller's promise.
        let payload =
            unsafe { convertor::contiguous(convertor).map(|start| from_raw_parts(start, payload_size)) };
        // Otherwise it comes back packed, through `send`.
        let Some(payload) = payload else { return false };
        path.try_send_slices(peer, tag, [header, payload])
    };
    is_sent || path.try_buffer(peer, tag, length, fill)
}

/// # Safety
/// `header` has `header_size` bytes, and `convertor` has the rest of `data`, if there is any.
#[inline(always)]
unsafe fn fill_message(
    module: &Module,
    header: *const u8,
    header_size: usize,
    convertor: *mut Convertor,
    data: &mut [u8],
) {
    let (head, payload) = data.split_at_mut(header_size);
    // SAFETY: the caller's promise.
    unsafe {
        convertor::copy_bytes(header, head.as_mut_ptr(), header_size);
        if payload.is_empty() {
            return;
        }
        match convertor::contiguous(convertor) {
            Some(source) => convertor::copy_bytes(source, payload.as_mut_ptr(), payload.len()),
            None => {
                cold_path();
                let packed = convertor::pack(module.host, convertor, payload.as_mut_ptr(), payload.len());
                assert_eq!(packed, Some(payload.len()), "Open MPI could not pack a message");
            }
        }
    }
}

/// # Safety
/// `fallback` is null or writable.
unsafe fn allocate_fallback(
    module: &Module,
    length: usize,
    flags: u32,
    fallback: *mut *mut Descriptor,
) -> c_int {
    if !fallback.is_null() {
        // SAFETY: the caller's promise.
        unsafe { *fallback = Fragment::new(module, length, flags).into_descriptor() };
    }
    OUT_OF_RESOURCE
}

pub unsafe extern "C" fn alloc(
    btl: *mut Btl,
    _endpoint: Endpoint,
    _order: u8,
    size: usize,
    flags: u32,
) -> *mut Descriptor {
    guarded(null_mut(), || {
        // SAFETY: the host passes our module.
        let module = unsafe { Module::of(btl) };
        let fits = size <= module.worker.limits().max_message_length;
        if fits { Fragment::new(module, size, flags).into_descriptor() } else { null_mut() }
    })
}

pub unsafe extern "C" fn free(btl: *mut Btl, descriptor: *mut Descriptor) -> c_int {
    // SAFETY: the host passes our module, and a descriptor of ours that it is done with.
    unsafe { Module::of(btl).spares.keep(Fragment::from_descriptor(descriptor)) };
    SUCCESS
}

pub unsafe extern "C" fn prepare_src(
    btl: *mut Btl,
    _endpoint: Endpoint,
    convertor: *mut Convertor,
    _order: u8,
    reserve: usize,
    size: *mut usize,
    flags: u32,
) -> *mut Descriptor {
    // SAFETY: the host passes our module, the wanted size, and a convertor that has that much left.
    guarded(null_mut(), || unsafe {
        let module = Module::of(btl);
        let Some(room) = module.worker.limits().max_message_length.checked_sub(reserve) else {
            return null_mut();
        };
        let most = room.min(*size);
        // Under ULFM, ob1 completes the sends to a failed peer itself, and the application may then free their buffers.
        let is_in_place = most > 0 && !(module.has_ulfm && flags & ALWAYS_CALLBACK == 0);
        let in_place = is_in_place.then(|| convertor::contiguous(convertor)).flatten();
        let mut fragment = Fragment::new(module, reserve + if in_place.is_some() { 0 } else { most }, flags);
        if let Some(address) = in_place {
            // As in btl/sm, the convertor does not advance: ob1 sets its position before each further fragment.
            (fragment.segments[1], *size) = (Segment { address, length: most as u64 }, most);
            fragment.descriptor.segment_count = 2;
        } else {
            let target = fragment.segments[0].address.add(reserve);
            let packed =
                if most > 0 { convertor::pack(module.host, convertor, target, most) } else { Some(0) };
            let Some(packed) = packed else { return null_mut() };
            (fragment.segments[0].length, *size) = ((reserve + packed) as u64, packed);
        }
        fragment.into_descriptor()
    })
}

pub unsafe extern "C" fn send(
    btl: *mut Btl,
    endpoint: Endpoint,
    descriptor: *mut Descriptor,
    tag: u8,
) -> c_int {
    guarded(ERROR, || {
        // SAFETY: the host passes our module, and a descriptor of ours that it leaves alone until we are done.
        let (module, mut fragment) = unsafe { (Module::of(btl), Fragment::from_descriptor(descriptor)) };
        let peer = peer_of(endpoint);
        if fragment.descriptor.flags & ALWAYS_CALLBACK == 0
            && module.worker.lock().try_send_slices(peer, tag, fragment.slices())
        {
            fragment.finish(module);
            return SENT;
        }
        (fragment.endpoint, fragment.tag) = (endpoint, tag);
        module.worker.lock().send(peer, fragment);
        SUCCESS
    })
}
