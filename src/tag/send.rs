//! Chooses a send's protocol, and acts on the receiver's reply.

use super::{
    deferred::{Deferred, defer},
    platform::{Platform, SendBuffer},
    route::Address,
    state::Thread,
    stream::start_stream,
};
use crate::wire::{
    frame::Malformed,
    tagged::{Kind, MAX_HEADER_LENGTH, Protocol, Reply},
};

/// Up to this length, a send that must wait for its receive may carry its data along, which saves a transfer.
pub(super) const MAX_INLINE_LENGTH: usize = 16 << 10;

pub fn start_send<P: Platform>(
    platform: &P,
    address: Address<P::Link>,
    mut send: P::Send,
    is_synchronous: bool,
) {
    let (link, length) = (address.link, send.length());
    if !is_synchronous
        && address.with_eager_header(|_, header| header.len()) + length <= platform.get_eager_limit(link)
    {
        return address.with_eager_header(|kind, header| platform.send_eager(link, kind, header, send));
    }
    let is_inline =
        length <= MAX_INLINE_LENGTH && MAX_HEADER_LENGTH + length <= platform.get_inline_limit(link);
    // The header comes last, since it has the token.
    let mut bytes =
        platform.lock().take_buffer(MAX_HEADER_LENGTH + if is_inline { length } else { MAX_HEADER_LENGTH });
    bytes.resize(MAX_HEADER_LENGTH + if is_inline { length } else { 0 }, 0);
    if is_inline {
        send.read(0, &mut bytes[MAX_HEADER_LENGTH..]);
    } else if send.is_plain() {
        platform.expose(link, &mut send, &mut bytes);
    }
    // The reply may come before `send_bytes` returns.
    let token = platform.lock().sends.insert((link, send)) as u32;
    let protocol =
        if is_inline { Protocol::Synchronous { token } } else { Protocol::Rendezvous { token, length } };
    let header = address.encode_announcement(protocol);
    let message = &mut bytes[MAX_HEADER_LENGTH - header.len()..];
    message[..header.len()].copy_from_slice(&header);
    let send_bytes = if is_inline { P::send_bytes } else { P::send_urgent_bytes };
    send_bytes(platform, link, Kind::Announcement, message);
    platform.lock().recycle_buffer(bytes);
}

pub(super) fn handle_reply<P: Platform>(platform: &P, reply: Reply) -> Result<(), Malformed> {
    let (Reply::Done { token } | Reply::Accept { token, .. }) = reply;
    let mut state = platform.lock();
    let ((link, send), thread) =
        (state.sends.try_remove(token as usize).ok_or(Malformed)?, state.handler_thread);
    drop(state);
    match reply {
        Reply::Done { .. } => complete_send(platform, thread, send, None),
        Reply::Accept { receive_token, length, .. } => {
            (1..=send.length()).contains(&length).ok_or(Malformed)?;
            start_stream(platform, thread, link, send, receive_token, length);
        }
    }
    Ok(())
}

pub(super) fn complete_send<P: Platform>(
    platform: &P,
    thread: Thread,
    send: P::Send,
    last_link: Option<P::Link>,
) {
    match thread {
        Thread::Application => platform.complete_send(send, last_link),
        Thread::Event => defer(platform, Deferred::SendCompletion(send, last_link)),
    }
}
