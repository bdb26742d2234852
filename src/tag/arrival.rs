//! The path of a message that has arrived: decoded, put in order, and matched or kept as unexpected.

use std::borrow::Cow;

use super::{
    delivery::{deliver, deliver_stored},
    platform::Platform,
    send::handle_reply,
    state::{Header, Message, State},
    stream::handle_fragment,
};
use crate::wire::{
    frame::Malformed,
    tagged::{Announcement, Envelope, Kind, Protocol, decode_eager, decode_record},
};

/// `origin` is the link that it has come on, if that is native.
#[inline(never)]
pub fn handle_message<P: Platform>(
    platform: &P,
    origin: Option<P::Link>,
    kind: Kind,
    bytes: &[u8],
) -> Result<(), Malformed> {
    match kind {
        Kind::Eager => handle_eager(platform, false, bytes),
        Kind::SequencedEager => handle_eager(platform, true, bytes),
        Kind::Announcement => handle_announcement(platform, origin, bytes),
        Kind::Reply => handle_reply(platform, decode_record(bytes)?.0),
        Kind::Fragment => handle_fragment(platform, None, bytes),
    }
}

impl<P: Platform> State<P> {
    /// The common case of an eager message, which the caller then delivers: it is next in order, and matches the first
    /// receive of its channel. It changes nothing unless `accept` takes that receive.
    #[inline(always)]
    pub fn try_match_eager(
        &mut self,
        envelope: Envelope,
        sequence: Option<u32>,
        accept: impl FnOnce(&P::Receive) -> bool,
    ) -> Option<P::Receive> {
        self.matcher.try_take_first(envelope, |receive, peer| {
            accept(receive) && sequence.is_none_or(|sequence| peer.reorder.try_advance_alone(sequence))
        })
    }
}

#[inline(always)]
fn handle_eager<P: Platform>(platform: &P, is_sequenced: bool, bytes: &[u8]) -> Result<(), Malformed> {
    let (envelope, sequence, data) = decode_eager(bytes, is_sequenced)?;
    match_arrival(platform, Header { envelope, protocol: Protocol::Eager, origin: None }, sequence, data)
}

fn handle_announcement<P: Platform>(
    platform: &P,
    origin: Option<P::Link>,
    bytes: &[u8],
) -> Result<(), Malformed> {
    let (Announcement { envelope, global_id, sequence, protocol }, payload) = decode_record(bytes)?;
    let mut header = Header { envelope, protocol, origin };
    if let Some(global_id) = global_id {
        let mut state = platform.lock();
        let Some(context) = state.global_contexts.find_context(global_id) else {
            let payload = state.store_bytes(payload.into());
            state.global_contexts.push_early(global_id, sequence, Message { header, payload });
            return Ok(());
        };
        state.translate_envelope(&mut header.envelope, context);
    }
    match_arrival(platform, header, sequence, payload)
}

#[inline(always)]
fn match_arrival<P: Platform>(
    platform: &P,
    header: Header<P::Link>,
    sequence: Option<u32>,
    payload: &[u8],
) -> Result<(), Malformed> {
    match sequence {
        Some(sequence) => return match_in_order(platform, header, sequence, payload.into()),
        None => match_message(platform, platform.lock(), header, payload.into()),
    }
    Ok(())
}

/// Matches the message if it is the next of its channel, and then those that have waited for it.
#[inline(never)]
fn match_in_order<P: Platform>(
    platform: &P,
    header: Header<P::Link>,
    sequence: u32,
    payload: Cow<[u8]>,
) -> Result<(), Malformed> {
    let mut state = platform.lock();
    let channel = state.matcher.get_or_insert_channel(header.envelope.key);
    if !state.matcher.peer_mut(channel).reorder.try_advance(sequence) {
        let message = Message { header, payload: state.store_bytes(payload) };
        return state.matcher.peer_mut(channel).reorder.defer(sequence, message);
    }
    let mut has_deferred = state.matcher.peer_mut(channel).reorder.has_deferred();
    match_message(platform, state, header, payload);
    while has_deferred {
        // A completion may have freed the communicator, so the channel is looked up anew.
        let mut state = platform.lock();
        let channel = state.matcher.get_or_insert_channel(header.envelope.key);
        let Some(Message { header, payload }) = state.matcher.peer_mut(channel).reorder.pop_expected() else {
            break;
        };
        has_deferred = state.matcher.peer_mut(channel).reorder.has_deferred();
        match_message(platform, state, header, payload.into());
    }
    Ok(())
}

/// It takes the guard, so that no other thread can match a later message first.
#[inline(always)]
pub(super) fn match_message<P: Platform>(
    platform: &P,
    mut state: impl std::ops::DerefMut<Target = State<P>>,
    header: Header<P::Link>,
    payload: Cow<[u8]>,
) {
    let Envelope { key, tag } = header.envelope;
    let (channel, thread) = (state.matcher.get_or_insert_channel(key), state.handler_thread);
    let Some(receive) = state.matcher.take_posted(channel, tag) else {
        let payload = state.store_bytes(payload);
        return state.matcher.push_unexpected(channel, tag, Message { header, payload });
    };
    drop(state);
    match payload {
        Cow::Borrowed(payload) => deliver(platform, thread, receive, header, payload),
        Cow::Owned(payload) => deliver_stored(platform, thread, receive, Message { header, payload }),
    }
}
