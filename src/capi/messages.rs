//! Sending, receiving and progress.

use std::{
    cell::Cell,
    ffi::{c_int, c_void},
};

use super::{
    error::*,
    instance::{Instance, with_instance},
    peers::{Peer, explain},
};
use crate::{
    wire::frame::Malformed,
    worker::{EndpointId, Handler, Overdraft},
};

/// Takes a message. `data` is the library's, and lasts only during the call.
///
/// One runs at a time in an instance, and a peer's messages come in the order in which they were sent. If the source
/// has not been added yet, its number is the one that btl_verbs_add_peer gives while it stays connected.
pub type ReceiveCallback = Option<
    unsafe extern "C" fn(context: *mut c_void, source: Peer, tag: u8, data: *const c_void, length: usize),
>;

#[derive(Clone, Copy)]
pub(super) struct Recipient {
    pub callback: unsafe extern "C" fn(*mut c_void, Peer, u8, *const c_void, usize),
    pub context: *mut c_void,
}

thread_local! {
    /// How many calls for progress this thread is within.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OVERDRAFT: Cell<Overdraft> = const { Cell::new(Overdraft::NONE) };
}

pub(super) fn is_in_callback() -> bool {
    DEPTH.get() > 0
}

// SAFETY: the API says that callbacks run on any thread that calls for progress.
unsafe impl Send for Recipient {}
// SAFETY: as for `Send`.
unsafe impl Sync for Recipient {}

impl Handler for Recipient {
    fn handle_message(
        &self,
        source: EndpointId,
        tag: u8,
        data: &mut [u8],
    ) -> std::result::Result<(), Malformed> {
        // SAFETY: the caller of `btl_verbs_open` gave the two for this.
        unsafe { (self.callback)(self.context, source as Peer, tag, data.as_ptr().cast(), data.len()) };
        Ok(())
    }
}

/// Sends `length` bytes with a tag of your choice. It never waits.
///
/// On success the bytes have been copied, and leave without a further call. BTL_VERBS_AGAIN means that there is no
/// connection yet, or that the peer has not taken enough of the earlier messages. A callback's messages are queued
/// instead, up to btl_verbs_send_buffer_limit, and it may wait for room by calling btl_verbs_progress. `data` may be
/// null if `length` is 0. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_send(
    instance: Option<&Instance>,
    peer: Peer,
    tag: u8,
    data: *const c_void,
    length: usize,
) -> c_int {
    with_instance(instance, |instance| {
        let longest = instance.worker.limits().max_common_queue_size;
        if length > longest {
            return Err(invalid(format_args!(
                "a message has at most {longest} bytes, not {length}; cut it up, or use btl_verbs_put"
            )));
        }
        // SAFETY: the caller's data has that length.
        let data = unsafe { bytes(data, length, "data") }?;
        let id = peer as EndpointId;
        let mut path = instance.worker.lock_if_available(id).map_err(|why| explain(peer, why))?;
        let is_sent = path.try_send(id, tag, length, |target| target.copy_from_slice(data)) || {
            let mut overdraft = OVERDRAFT.get();
            let is_queued = overdraft.try_queue(&mut path, id, (tag, data), is_in_callback());
            OVERDRAFT.set(overdraft);
            is_queued
        };
        drop(path);
        if is_sent {
            Ok(BTL_VERBS_OK)
        } else {
            Err(fail(BTL_VERBS_AGAIN, "the message cannot go yet; call btl_verbs_progress and try again"))
        }
    })
}

/// Runs the callbacks that are due, on this thread, and returns their number. It never waits.
///
/// It returns BTL_VERBS_UNREACHABLE instead, once, when a peer has failed: btl_verbs_check_peer tells which, and the
/// instance goes on. Any thread may call it, and several at once.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_progress(instance: Option<&Instance>) -> c_int {
    // Outside the guard, so that a panic cannot leave it raised.
    let depth = DEPTH.replace(DEPTH.get() + 1);
    let status = with_instance(instance, |instance| {
        let mut losses = Vec::new();
        let count = instance.worker.progress(|peer, error| match peer {
            Some(peer) => losses.push(format!("peer {peer}: {error}")),
            None => drop(instance.fatal.set(error.to_string())),
        });
        match instance.fatal.get() {
            Some(why) => Err(fail(BTL_VERBS_FATAL, why)),
            None if losses.is_empty() => Ok(count as c_int),
            None => Err(fail(BTL_VERBS_UNREACHABLE, losses.join("\n"))),
        }
    });
    DEPTH.set(depth);
    if depth == 0 {
        OVERDRAFT.set(Overdraft::NONE);
    }
    status
}
