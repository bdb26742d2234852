//! What follows a match: the data is copied, read or requested, the sender is answered, and the receive completes.

use super::{
    deferred::{Deferred, defer},
    platform::{Platform, ReceiveBuffer, Status},
    send::MAX_INLINE_LENGTH,
    state::{Header, Message, Thread},
    stream::accept_stream,
};
use crate::wire::tagged::{Kind, Protocol, Reply, encode_record};

/// A rendezvous that has been matched.
pub struct Read<P: Platform> {
    pub link: P::Link,
    pub receive: P::Receive,
    pub(super) token: u32,
    pub(super) status: Status,
}

impl<P: Platform> Read<P> {
    /// The number of bytes to transfer.
    pub fn get_length(&self) -> usize {
        self.status.length.min(self.receive.capacity())
    }
}

/// Writes the part of `data` that fits.
pub(super) fn write_truncated(receive: &mut impl ReceiveBuffer, offset: usize, data: &[u8]) {
    let length = data.len().min(receive.capacity().saturating_sub(offset));
    if length > 0 {
        receive.write(offset, &data[..length]);
    }
}

pub(super) fn deliver<P: Platform>(
    platform: &P,
    thread: Thread,
    mut receive: P::Receive,
    header: Header<P::Link>,
    payload: &[u8],
) {
    let needs_link = header.protocol != Protocol::Eager && header.origin.is_none();
    if thread == Thread::Event && (!receive.is_plain() || needs_link) {
        let payload = platform.lock().store_bytes(payload.into());
        return defer(platform, Deferred::Delivery(receive, Message { header, payload }));
    }
    let status = header.get_status(payload);
    let (Protocol::Synchronous { token } | Protocol::Rendezvous { token, .. }) = header.protocol else {
        write_truncated(&mut receive, 0, payload);
        return complete_receive(platform, thread, receive, status);
    };
    // Also for a native origin: only a peer that has been added can get further rails.
    let found_link =
        (thread == Thread::Application).then(|| platform.find_link(&receive, status.envelope.key.rank()));
    let Some(link) = header.origin.or(found_link.flatten()) else {
        return platform.complete_receive(receive, None);
    };
    let mut read = Read { link, receive, token, status };
    if matches!(header.protocol, Protocol::Synchronous { .. }) {
        write_truncated(&mut read.receive, 0, payload);
        acknowledge(platform, thread, read);
    } else if read.get_length() == 0 {
        acknowledge(platform, thread, read);
    } else if read.receive.is_plain() && !payload.is_empty() {
        platform.start_read(read, payload);
    } else {
        accept_stream(platform, read);
    }
}

#[inline]
pub(super) fn deliver_stored<P: Platform>(
    platform: &P,
    thread: Thread,
    mut receive: P::Receive,
    message: Message<P::Link>,
) {
    let Message { header, payload } = message;
    if thread == Thread::Application
        && header.protocol == Protocol::Eager
        && payload.len() <= receive.capacity()
    {
        receive.write(0, &payload);
        platform.complete_receive(receive, Some(Status { envelope: header.envelope, length: payload.len() }));
    } else {
        deliver(platform, thread, receive, header, &payload);
    }
    platform.lock().recycle_buffer(payload);
}

/// After a read that has failed or could not start, the data is requested as fragments.
pub fn finish_read<P: Platform>(platform: &P, read: Read<P>, has_succeeded: bool) {
    if !has_succeeded {
        return accept_stream(platform, read);
    }
    let thread = platform.lock().handler_thread;
    acknowledge(platform, thread, read);
}

fn acknowledge<P: Platform>(platform: &P, thread: Thread, Read { link, receive, token, status }: Read<P>) {
    let send_bytes = if status.length <= MAX_INLINE_LENGTH { P::send_bytes } else { P::send_urgent_bytes };
    send_bytes(platform, link, Kind::Reply, &encode_record(&Reply::Done { token }));
    complete_receive(platform, thread, receive, status);
}

pub(super) fn complete_receive<P: Platform>(
    platform: &P,
    thread: Thread,
    receive: P::Receive,
    status: Status,
) {
    match thread {
        Thread::Application => platform.complete_receive(receive, Some(status)),
        Thread::Event => defer(platform, Deferred::ReceiveCompletion(receive, status)),
    }
}
