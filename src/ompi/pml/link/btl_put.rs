//! The rendezvous through a BTL that can write to a peer's memory but not read it, as TCP: the receiver asks the sender
//! to write. That saves a copy on each side, and uses every interface that reaches the peer.

use std::{
    ffi::{c_int, c_void},
    ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut},
    sync::atomic::{AtomicUsize, Ordering::AcqRel},
};

use serde::{Deserialize, Serialize};

use super::btl::{BtlLink, BtlLinkRef, PUT_TAG, check_status};
use crate::{
    ompi::{
        abi::layout::{Btl, ERROR, Endpoint, FLAG_GET, FLAG_PUT, Handle, NO_ORDER, SUCCESS},
        guarded,
        pml::Pml,
    },
    tag::{self, Read},
    wire::{
        frame::Malformed,
        tagged::{decode_record, encode_record},
    },
};

/// Below it, the further round trip costs more than the copies.
const MIN_LENGTH: usize = 256 << 10;

/// As in ob1's protocol, each side's own addresses come back from its peer.
#[derive(Serialize, Deserialize)]
enum Message {
    Request { link: usize, source: usize, target: u64, length: usize, pending: usize },
    Written { pending: usize, length: usize },
}

struct PendingRead {
    read: Read<Pml>,
    remaining_length: AtomicUsize,
}

/// One put, which `Message::Written` follows on the same interface.
struct Chunk {
    stripe: BtlLinkRef,
    written: Message,
}

impl BtlLink {
    pub(super) fn can_only_put(&self) -> bool {
        self.entry.flags & (FLAG_PUT | FLAG_GET) == FLAG_PUT
            && self.btl().register_mem.is_none()
            && self.btl().put_alignment <= 1
    }

    /// What follows the address in the description of a region, if the receiver should ask for puts.
    pub(super) fn get_put_cookie(&self, length: usize) -> Option<[u8; 8]> {
        (length >= MIN_LENGTH).then(|| std::ptr::from_ref(self).expose_provenance().to_le_bytes())
    }
}

pub(super) fn request_puts(pml: &Pml, link: BtlLinkRef, read: Read<Pml>, source: u64, cookie: [u8; 8]) {
    let length = read.get_length();
    let target = read.receive.data().get_range(length).start as u64;
    let pending =
        Box::into_raw(Box::new(PendingRead { read, remaining_length: length.into() })).expose_provenance();
    let request = Message::Request {
        link: usize::from_le_bytes(cookie),
        source: source as usize,
        target,
        length,
        pending,
    };
    link.queue_tagged(pml, PUT_TAG, &encode_record(&request), None);
}

/// # Safety
/// `bytes` come from a process of the job, which repeats the addresses that it was given.
pub(super) unsafe fn handle_message(pml: &Pml, bytes: &[u8]) -> Result<(), Malformed> {
    match decode_record(bytes)?.0 {
        // SAFETY: the caller's promise. The link lives as long as the PML, and the send until the receiver's reply.
        Message::Request { link, source, target, length, pending } => unsafe {
            put_stripes(pml, &*with_exposed_provenance(link), source, target, length, pending)
        },
        // SAFETY: the caller's promise. Whoever counts the last bytes has the box alone.
        Message::Written { pending, length } => unsafe {
            let pending = with_exposed_provenance_mut::<PendingRead>(pending);
            if (*pending).remaining_length.fetch_sub(length, AcqRel) == length {
                tag::finish_read(pml, Box::from_raw(pending).read, true);
            }
        },
    }
    Ok(())
}

/// Divides the bytes among the interfaces by their bandwidths.
///
/// # Safety
/// The PML owns `link`, and the bytes at `source` stay valid until they have been written.
unsafe fn put_stripes(pml: &Pml, link: &BtlLink, source: usize, target: u64, length: usize, pending: usize) {
    let stripes = || std::iter::once(link).chain(&link.other_interfaces);
    let get_weight = |stripe: &BtlLink| u128::from(stripe.btl().bandwidth.max(1));
    let (mut remaining_weight, mut offset) = (stripes().map(get_weight).sum::<u128>(), 0);
    for stripe in stripes() {
        let end = offset + ((length - offset) as u128 * get_weight(stripe) / remaining_weight) as usize;
        remaining_weight -= get_weight(stripe);
        while offset < end {
            let &Btl { put, put_limit, rdma_pipeline_frag_size, .. } = stripe.btl();
            let length = (end - offset).min(put_limit).min(rdma_pipeline_frag_size).max(1);
            let (local, remote, none) =
                (with_exposed_provenance_mut(source + offset), target + offset as u64, null_mut());
            // SAFETY: the caller's promise. The callback frees the chunk.
            let status = put.map_or(ERROR, |put| unsafe {
                let chunk = Box::new(Chunk {
                    stripe: BtlLinkRef::new(stripe),
                    written: Message::Written { pending, length },
                });
                let (entry, order, context) = (stripe.entry, NO_ORDER.into(), Box::into_raw(chunk).cast());
                put(
                    entry.btl,
                    entry.endpoint,
                    local,
                    remote,
                    none,
                    none,
                    length,
                    0,
                    order,
                    Some(complete_put),
                    context,
                    none,
                )
            });
            check_status(pml, stripe.entry.btl, status.min(SUCCESS));
            offset += length;
        }
    }
}

unsafe extern "C" fn complete_put(
    btl: *mut Btl,
    _: Endpoint,
    _: *mut c_void,
    _: Handle,
    context: *mut c_void,
    _: *mut c_void,
    status: c_int,
) {
    guarded((), || {
        // SAFETY: the context is the one that `put_stripes` has passed.
        let chunk = unsafe { Box::from_raw(context.cast::<Chunk>()) };
        match Pml::current() {
            Some(pml) if status == SUCCESS => {
                chunk.stripe.queue_tagged(pml, PUT_TAG, &encode_record(&chunk.written), None)
            }
            Some(pml) => check_status(pml, btl, status),
            None => {}
        }
    });
}
