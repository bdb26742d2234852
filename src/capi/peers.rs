//! Addresses and peers.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
};

use super::{
    error::*,
    instance::{Instance, with_instance},
};
use crate::{
    cm::AddPeerError,
    worker::{EndpointId, Unavailable},
};

/// A peer's number within one instance. Like a file descriptor, it may be given out again once it is removed.
pub type Peer = u32;

pub(super) fn explain(peer: Peer, why: Unavailable) -> Status {
    match why {
        Unavailable::Unknown => {
            invalid(format_args!("there is no peer {peer}; btl_verbs_add_peer gives the numbers"))
        }
        Unavailable::Gone => {
            fail(BTL_VERBS_UNREACHABLE, format_args!("peer {peer} has closed or has failed"))
        }
    }
}

/// Stores where the instance's address is, and its length. Carry these bytes to the peers by any means.
///
/// They hold the secret that admits a peer, so keep them from strangers. They are the library's, and last until
/// btl_verbs_close. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_address(
    instance: Option<&Instance>,
    address: Option<&mut MaybeUninit<*const c_void>>,
    length: Option<&mut MaybeUninit<usize>>,
) -> c_int {
    with_instance(instance, |Instance { worker, .. }| {
        let (address, length) = (required(address, "address")?, required(length, "length")?);
        address.write(worker.address().as_ptr().cast());
        length.write(worker.address().len());
        Ok(BTL_VERBS_OK)
    })
}

/// Stores the number of the peer that has this address, which may be the instance's own.
///
/// It connects only when there is something to send. Adding a peer again gives the same number. The address is
/// copied. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_add_peer(
    instance: Option<&Instance>,
    address: *const c_void,
    length: usize,
    peer: Option<&mut MaybeUninit<Peer>>,
) -> c_int {
    with_instance(instance, |instance| {
        // SAFETY: the caller's address has that length.
        let (address, peer) = (unsafe { bytes(address, length, "address") }?, required(peer, "peer")?);
        let id = instance.worker.add_peer(address).map_err(|refusal| match refusal {
            AddPeerError::DamagedAddress => invalid(refusal),
            _ => fail(BTL_VERBS_UNREACHABLE, refusal),
        })?;
        peer.write(id as Peer);
        Ok(BTL_VERBS_OK)
    })
}

/// Gives up a peer's number, however often it was added.
///
/// Work that was accepted goes on. The connections stay until either side closes, so the peer's messages still
/// arrive. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_remove_peer(instance: Option<&Instance>, peer: Peer) -> c_int {
    with_instance(instance, |instance| {
        instance.worker.remove_peer(peer as EndpointId).map_err(|why| explain(peer, why))?;
        Ok(BTL_VERBS_OK)
    })
}

/// Returns BTL_VERBS_UNREACHABLE if the peer is known to have closed or failed. It sends nothing.
///
/// Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_check_peer(instance: Option<&Instance>, peer: Peer) -> c_int {
    with_instance(instance, |instance| {
        instance
            .worker
            .lock_if_available(peer as EndpointId)
            .map(|_| BTL_VERBS_OK)
            .map_err(|why| explain(peer, why))
    })
}
