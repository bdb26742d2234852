//! The rendezvous through another BTL that can read a peer's memory, as shared memory does with CMA, XPMEM or KNEM.
//!
//! A region's description is the BTL's name, a zero, the address, and the BTL's handle.

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
};

use super::{
    Registration,
    btl::{BtlLink, BtlLinkRef, get_btl_name},
    btl_put::request_puts,
};
use crate::{
    ompi::{
        abi::layout::{
            ACCESS_LOCAL_WRITE, ACCESS_REMOTE_READ, ACCESS_REMOTE_WRITE, Btl, Endpoint, FLAG_GET, Handle,
            NO_ORDER, SUCCESS,
        },
        guarded,
        pml::{Pml, request::Transfer},
    },
    tag::{self, Read},
};

/// The handle is null if the BTL needs none.
pub struct BtlRegistration {
    btl: *mut Btl,
    handle: Handle,
}

impl Drop for BtlRegistration {
    fn drop(&mut self) {
        // SAFETY: the handle is this BTL's, which outlives the PML's transfers.
        unsafe {
            if let Some(deregister) = (*self.btl).deregister_mem.filter(|_| !self.handle.is_null()) {
                deregister(self.btl, self.handle);
            }
        }
    }
}

struct PendingRead {
    read: Read<Pml>,
    _registration: BtlRegistration,
    /// Words, for their alignment.
    remote_handle: Vec<u64>,
}

impl BtlLink {
    fn name(&self) -> &[u8] {
        // SAFETY: the entry has a module.
        unsafe { get_btl_name(self.entry.btl) }
    }

    /// `None` unless one read can move these bytes.
    fn register(&self, address: *mut u8, length: usize, access: u32) -> Option<BtlRegistration> {
        let btl = self.btl();
        (self.entry.flags & FLAG_GET != 0 && length <= btl.get_limit && btl.get_alignment <= 1)
            .then_some(())?;
        let Some(register) = btl.register_mem else {
            return Some(BtlRegistration { btl: self.entry.btl, handle: null_mut() });
        };
        // SAFETY: the application leaves the bytes to the transfer, which holds the registration no longer than that.
        let handle = unsafe { register(self.entry.btl, self.entry.endpoint, address.cast(), length, access) };
        (!handle.is_null()).then(|| BtlRegistration { btl: self.entry.btl, handle })
    }

    pub fn expose(&self, send: &mut Transfer, bytes: &mut Vec<u8>) {
        let (address, length) = (send.data().address, send.data().length);
        let mut describe = |handle: &[u8]| {
            let address = (address.expose_provenance() as u64).to_le_bytes();
            [self.name(), &[0], &address, handle].into_iter().for_each(|part| bytes.extend_from_slice(part));
        };
        if self.can_only_put() {
            return self.get_put_cookie(length).into_iter().for_each(|cookie| describe(&cookie));
        }
        match self.register(address, length, ACCESS_REMOTE_READ) {
            Some(registration) if registration.handle.is_null() => describe(&[]),
            Some(registration) => {
                // SAFETY: that many bytes of a handle are meant for the peer.
                describe(unsafe {
                    std::slice::from_raw_parts(
                        registration.handle.cast(),
                        self.btl().registration_handle_size,
                    )
                });
                send.resources_mut().registration = Some(Registration::Btl(registration));
            }
            None => {}
        }
    }
}

impl BtlLinkRef {
    pub fn start_read(self, pml: &Pml, read: Read<Pml>, description: &[u8]) {
        let (local, length) = (read.receive.data().address, read.get_length());
        let region = description
            .strip_prefix(self.name())
            .and_then(|rest| rest.strip_prefix(&[0])?.split_first_chunk());
        if let Some((&remote, handle_bytes)) = region.filter(|_| self.can_only_put())
            && let Ok(cookie) = handle_bytes.try_into()
        {
            return request_puts(pml, self, read, u64::from_le_bytes(remote), cookie);
        }
        let registration =
            region.and_then(|_| self.register(local, length, ACCESS_LOCAL_WRITE | ACCESS_REMOTE_WRITE));
        let (Some((&remote, handle_bytes)), Some(registration), Some(get)) =
            (region, registration, self.btl().get)
        else {
            return tag::finish_read(pml, read, false);
        };
        let read_word = |chunk: &[u8]| {
            u64::from_ne_bytes(std::array::from_fn(|index| chunk.get(index).copied().unwrap_or(0)))
        };
        let (local_handle, remote_handle) =
            (registration.handle, handle_bytes.chunks(8).map(read_word).collect());
        let pending =
            Box::into_raw(Box::new(PendingRead { read, _registration: registration, remote_handle }));
        // SAFETY: the box holds the buffer and both handles until the callback, which runs only if the call succeeds.
        unsafe {
            let remote_handle = if handle_bytes.is_empty() {
                null_mut()
            } else {
                (*pending).remote_handle.as_mut_ptr().cast()
            };
            let (btl, endpoint, remote, order) =
                (self.entry.btl, self.entry.endpoint, u64::from_le_bytes(remote), NO_ORDER.into());
            let (local, context) = (local.cast(), pending.cast());
            if get(
                btl,
                endpoint,
                local,
                remote,
                local_handle,
                remote_handle,
                length,
                0,
                order,
                Some(complete_read),
                context,
                null_mut(),
            ) < SUCCESS
            {
                finish_read(pending, false);
            }
        }
    }
}

/// # Safety
/// `pending` came from `start_read`, and is used no more.
unsafe fn finish_read(pending: *mut PendingRead, has_succeeded: bool) {
    // SAFETY: the caller's promise. The registration ends before the receive completes.
    let PendingRead { read, .. } = *{ unsafe { Box::from_raw(pending) } };
    if let Some(pml) = Pml::current() {
        tag::finish_read(pml, read, has_succeeded);
    }
}

unsafe extern "C" fn complete_read(
    _: *mut Btl,
    _: Endpoint,
    _: *mut c_void,
    _: Handle,
    context: *mut c_void,
    _: *mut c_void,
    status: c_int,
) {
    // SAFETY: the context is the one that `start_read` has passed.
    guarded((), || unsafe { finish_read(context.cast(), status == SUCCESS) });
}
