//! Progress on the two threads, and what the event thread leaves to the application's.

use super::{
    assembly::Assembly,
    delivery::deliver_stored,
    platform::{Platform, Status},
    state::{Message, Thread},
    stream::{advance_streams, handle_fragment},
};
use crate::wire::frame::Malformed;

/// The event thread stops once it has buffered this much, so that the transport's flow control holds the senders back.
const MAX_ASYNC_BUFFERED_BYTES: usize = 64 << 20;

pub(super) enum Deferred<P: Platform> {
    Delivery(P::Receive, Message<P::Link>),
    Assembly(Assembly<P>),
    Fragment(Vec<u8>),
    ReceiveCompletion(P::Receive, Status),
    SendCompletion(P::Send, Option<P::Link>),
}

pub(super) fn defer<P: Platform>(platform: &P, mut work: Deferred<P>) {
    match &mut work {
        Deferred::ReceiveCompletion(receive, _) => platform.handle_finished_receive(receive),
        Deferred::SendCompletion(send, _) => platform.handle_finished_send(send),
        _ => {}
    }
    platform.lock().deferred.push_back(work);
    platform.request_progress();
}

/// For the application, after `request_progress`. Returns the number of things that it has done.
pub fn progress<P: Platform>(platform: &P) -> Result<usize, Malformed> {
    let mut count = 0;
    loop {
        let mut state = platform.lock();
        state.async_buffered_bytes = 0;
        let Some(work) = state.deferred.pop_front() else { break };
        let has_more = !state.deferred.is_empty() || !state.outgoing_streams.is_empty();
        drop(state);
        if has_more {
            // A completion's callback may wait for the rest.
            platform.request_progress();
        }
        match work {
            Deferred::Delivery(receive, message) => {
                deliver_stored(platform, Thread::Application, receive, message)
            }
            Deferred::Assembly(assembly) => assembly.finish_on(platform, Thread::Application),
            Deferred::Fragment(bytes) => handle_fragment(platform, Some(Thread::Application), &bytes)?,
            Deferred::ReceiveCompletion(receive, status) => platform.complete_receive(receive, Some(status)),
            Deferred::SendCompletion(send, last_link) => platform.complete_send(send, last_link),
        }
        count += 1;
    }
    Ok(count + advance_streams(platform, Thread::Application))
}

/// Runs until neither the streams nor `deliver` have anything to do. That passes a few messages or completions to their
/// handlers, and returns whether there were any. The state must have the event thread as active.
pub fn progress_on_event_thread<P: Platform>(platform: &P, mut deliver: impl FnMut() -> bool) {
    loop {
        let buffered_bytes = platform.lock().async_buffered_bytes;
        if buffered_bytes > 0 {
            platform.request_progress();
        }
        let has_delivered = buffered_bytes < MAX_ASYNC_BUFFERED_BYTES && deliver();
        if advance_streams(platform, Thread::Event) == 0 && !has_delivered {
            return;
        }
    }
}
