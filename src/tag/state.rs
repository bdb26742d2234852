//! All that is under the platform's lock.

use std::{borrow::Cow, collections::VecDeque};

use rustc_hash::FxHashMap;
use slab::Slab;

use super::{
    deferred::Deferred,
    matcher::Matcher,
    platform::{Platform, Status},
    route::{GlobalContexts, Peer},
    stream::{IncomingStream, OutgoingStream},
};
use crate::wire::tagged::{Envelope, Protocol};

/// The spare buffers of each of the two size classes.
const MAX_SPARE_BUFFERS: [usize; 2] = [1024, 32];
const MAX_SMALL_BUFFER_LENGTH: usize = 256;

/// What the caller may do. The event thread may access only plain buffers and native links, and completes nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Thread {
    Application,
    Event,
}

/// A message to be matched, without its payload.
#[derive(Clone, Copy)]
pub(super) struct Header<L> {
    pub envelope: Envelope,
    pub protocol: Protocol,
    /// The link that it has come on, if that is native.
    pub origin: Option<L>,
}

impl<L> Header<L> {
    #[inline(always)]
    pub fn get_status(&self, payload: &[u8]) -> Status {
        let length =
            if let Protocol::Rendezvous { length, .. } = self.protocol { length } else { payload.len() };
        Status { envelope: self.envelope, length }
    }
}

/// A message that has arrived before its receive.
pub struct Message<L> {
    pub(super) header: Header<L>,
    /// The data, or the description of a region.
    pub(super) payload: Vec<u8>,
}

impl<L> Message<L> {
    pub fn get_status(&self) -> Status {
        self.header.get_status(&self.payload)
    }
}

pub struct State<P: Platform> {
    pub(super) matcher: Matcher<P::Receive, Message<P::Link>, Peer<P::Link>>,
    pub(super) global_contexts: GlobalContexts<P::Link>,
    /// Those that wait for a reply, by token.
    pub(super) sends: Slab<(P::Link, P::Send)>,
    /// By token.
    pub(super) incoming_streams: Slab<IncomingStream<P>>,
    pub(super) outgoing_streams: FxHashMap<P::Link, VecDeque<OutgoingStream<P>>>,
    /// What the event thread has left to the application.
    pub(super) deferred: VecDeque<Deferred<P>>,
    /// The bytes that the event thread has buffered since the application's last `progress`.
    pub(super) async_buffered_bytes: usize,
    /// `Event` while that thread is delivering. A handler cannot tell who calls it, so all then keep to its limits.
    pub(super) handler_thread: Thread,
    spare_buffers: [Vec<Vec<u8>>; 2],
}

impl<P: Platform> Default for State<P> {
    fn default() -> Self {
        Self {
            matcher: Matcher::new(),
            global_contexts: GlobalContexts::default(),
            sends: Slab::new(),
            incoming_streams: Slab::new(),
            outgoing_streams: FxHashMap::default(),
            deferred: VecDeque::new(),
            async_buffered_bytes: 0,
            handler_thread: Thread::Application,
            spare_buffers: Default::default(),
        }
    }
}

impl<P: Platform> State<P> {
    pub fn is_event_thread_active(&self) -> bool {
        self.handler_thread == Thread::Event
    }

    /// To be set around `progress_on_event_thread`.
    pub fn set_event_thread_active(&mut self, is_active: bool) {
        self.handler_thread = if is_active { Thread::Event } else { Thread::Application };
    }

    /// An empty one with at least this capacity.
    #[inline]
    pub(super) fn take_buffer(&mut self, capacity: usize) -> Vec<u8> {
        let mut buffer =
            self.spare_buffers[usize::from(capacity > MAX_SMALL_BUFFER_LENGTH)].pop().unwrap_or_default();
        buffer.reserve_exact(capacity);
        if self.is_event_thread_active() {
            self.async_buffered_bytes += capacity + size_of::<Message<P::Link>>();
        }
        buffer
    }

    #[inline]
    pub(super) fn store_bytes(&mut self, bytes: Cow<[u8]>) -> Vec<u8> {
        match bytes {
            Cow::Owned(buffer) => buffer,
            Cow::Borrowed(bytes) => {
                let mut buffer = self.take_buffer(bytes.len());
                buffer.extend_from_slice(bytes);
                buffer
            }
        }
    }

    #[inline]
    pub(super) fn recycle_buffer(&mut self, mut buffer: Vec<u8>) {
        let class = usize::from(buffer.capacity() > MAX_SMALL_BUFFER_LENGTH);
        if self.spare_buffers[class].len() < MAX_SPARE_BUFFERS[class] {
            buffer.clear();
            self.spare_buffers[class].push(buffer);
        }
    }
}
