//! An eager message that its transport delivers in parts. If its receive is posted, they go straight there.

use super::{
    arrival::match_message,
    deferred::{Deferred, defer},
    delivery::{complete_receive, write_truncated},
    platform::{Platform, ReceiveBuffer, Status},
    state::{Header, Thread},
};
use crate::wire::tagged::{Envelope, Protocol};

/// No other message of its source may be handled until it is finished.
pub struct Assembly<P: Platform> {
    status: Status,
    receive: Option<P::Receive>,
    /// How much of the data has gone to the receive.
    written_length: usize,
    /// The data after that.
    buffer: Vec<u8>,
    /// How much of the envelope `append` has yet to skip.
    header_length: usize,
}

impl<P: Platform> Assembly<P> {
    /// For a message of `length` bytes that starts with `first_part`. `None` if that lacks the envelope.
    pub fn new(platform: &P, length: usize, first_part: &[u8]) -> Option<Self> {
        let (envelope, _) = Envelope::decode(first_part).ok()?;
        let status = Status { envelope, length: length.checked_sub(Envelope::LENGTH)? };
        let mut state = platform.lock();
        let channel = state.matcher.get_or_insert_channel(envelope.key);
        let receive = state.matcher.take_posted(channel, envelope.tag);
        Some(Self { status, receive, written_length: 0, buffer: Vec::new(), header_length: Envelope::LENGTH })
    }

    /// Takes each part in order, the first one too.
    pub fn append(&mut self, platform: &P, part: &[u8]) {
        let data = &part[std::mem::take(&mut self.header_length)..];
        let may_write = |receive: &&mut P::Receive| {
            self.buffer.is_empty() && (receive.is_plain() || !platform.lock().is_event_thread_active())
        };
        if let Some(receive) = self.receive.as_mut().filter(may_write) {
            write_truncated(receive, self.written_length, data);
            self.written_length += data.len();
            return;
        }
        if self.buffer.capacity() == 0 {
            self.buffer = platform.lock().take_buffer(self.status.length - self.written_length);
        }
        self.buffer.extend_from_slice(data);
    }

    pub fn finish(self, platform: &P) {
        let thread = platform.lock().handler_thread;
        self.finish_on(platform, thread);
    }

    pub(super) fn finish_on(self, platform: &P, thread: Thread) {
        if thread == Thread::Event && self.receive.is_some() && !self.buffer.is_empty() {
            return defer(platform, Deferred::Assembly(self));
        }
        let Some(mut receive) = self.receive else {
            let header = Header { envelope: self.status.envelope, protocol: Protocol::Eager, origin: None };
            return match_message(platform, platform.lock(), header, self.buffer.into());
        };
        write_truncated(&mut receive, self.written_length, &self.buffer);
        complete_receive(platform, thread, receive, self.status);
    }
}
