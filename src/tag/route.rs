//! How a channel's messages are addressed.
//!
//! Most communicators have the same context on all their ranks. The others have a global id, which a sender uses until
//! the receiver's own first message has told it the receiver's context.

use rustc_hash::FxHashMap;

use super::{
    platform::{Link, Platform},
    reorder::Reorder,
    state::{Message, State},
};
use crate::wire::tagged::{Announcement, ChannelKey, Envelope, HeaderBytes, Kind, Protocol, encode_record};

/// A communicator, as this process knows it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub context: u32,
    pub own_rank: i32,
    /// Only if its context may differ between its ranks.
    pub global_id: Option<u128>,
}

/// What a channel keeps besides its queues.
pub(super) struct Peer<L> {
    /// With the key of outgoing envelopes, once both are known.
    route: Option<(L, ChannelKey)>,
    remote_context: Option<u32>,
    has_sent_context: bool,
    next_sequence: u32,
    pub reorder: Reorder<Message<L>>,
}

impl<L> Default for Peer<L> {
    fn default() -> Self {
        Self {
            route: None,
            remote_context: None,
            has_sent_context: false,
            next_sequence: 0,
            reorder: Reorder::default(),
        }
    }
}

impl<L: Link> Peer<L> {
    #[inline(always)]
    fn take_sequence(&mut self, link: L) -> Option<u32> {
        let next = self.next_sequence.wrapping_add(1);
        (!link.is_native()).then(|| std::mem::replace(&mut self.next_sequence, next))
    }
}

/// The address of one message, which must then be sent, since it may hold a sequence number.
#[derive(Clone, Copy)]
pub struct Address<L> {
    pub link: L,
    envelope: Envelope,
    sequence: Option<u32>,
    global_id: Option<u128>,
}

impl<L> Address<L> {
    /// Passes the kind and the header of an eager message to `send`, in which each form's length is then a constant.
    #[inline(always)]
    pub fn with_eager_header<T>(&self, send: impl FnOnce(Kind, &[u8]) -> T) -> T {
        match (self.global_id, self.sequence) {
            (None, None) => send(Kind::Eager, &self.envelope.encode()),
            (None, Some(sequence)) => {
                send(Kind::SequencedEager, &self.envelope.encode_with_sequence(sequence))
            }
            (Some(_), _) => send(Kind::Announcement, &self.encode_announcement(Protocol::Eager)),
        }
    }

    pub(super) fn encode_announcement(&self, protocol: Protocol) -> HeaderBytes {
        let &Self { envelope, global_id, sequence, .. } = self;
        encode_record(&Announcement { envelope, global_id, sequence, protocol })
    }
}

/// With its sequence number.
type EarlyMessage<L> = (Option<u32>, Message<L>);

/// The communicators that have a global id.
pub(super) struct GlobalContexts<L> {
    contexts: FxHashMap<u128, u32>,
    /// Messages that have come before this process has created their communicator.
    early_messages: FxHashMap<u128, Vec<EarlyMessage<L>>>,
}

impl<L> Default for GlobalContexts<L> {
    fn default() -> Self {
        Self { contexts: FxHashMap::default(), early_messages: FxHashMap::default() }
    }
}

impl<L> GlobalContexts<L> {
    pub fn find_context(&self, global_id: u128) -> Option<u32> {
        self.contexts.get(&global_id).copied()
    }

    pub fn push_early(&mut self, global_id: u128, sequence: Option<u32>, message: Message<L>) {
        self.early_messages.entry(global_id).or_default().push((sequence, message));
    }
}

impl<P: Platform> State<P> {
    /// The link and the key for a message to `key`. It may miss, which `take_address` does not.
    #[inline(always)]
    pub fn get_cached_route(&self, key: ChannelKey) -> Option<(P::Link, ChannelKey)> {
        self.matcher.get_cached_peer(key)?.route
    }

    /// The link to `key`, if the next message from there would match a receive that is posted next. It may miss.
    #[inline(always)]
    pub fn get_idle_link(&self, key: ChannelKey) -> Option<P::Link> {
        Some(self.matcher.get_idle_peer(key)?.route?.0)
    }

    /// `None` if the caller must find the link, for `take_address_with`.
    #[inline(always)]
    pub fn take_address(&mut self, key: ChannelKey, tag: i32) -> Option<Address<P::Link>> {
        let channel = self.matcher.get_or_insert_channel(key);
        let peer = self.matcher.peer_mut(channel);
        let (link, key) = peer.route?;
        Some(Address {
            link,
            envelope: Envelope { key, tag },
            sequence: peer.take_sequence(link),
            global_id: None,
        })
    }

    pub fn take_address_with(
        &mut self,
        link: P::Link,
        identity: Identity,
        rank: i32,
        tag: i32,
    ) -> Address<P::Link> {
        let channel = self.matcher.get_or_insert_channel(ChannelKey::new(identity.context, rank));
        let peer = self.matcher.peer_mut(channel);
        // The first message has the global id even if it need not, since only that tells the peer our context.
        let has_sent_context = std::mem::replace(&mut peer.has_sent_context, true);
        let remote_context = peer.remote_context.filter(|_| has_sent_context);
        let key = ChannelKey::new(remote_context.unwrap_or(identity.context), identity.own_rank);
        let global_id = identity.global_id.filter(|_| remote_context.is_none());
        peer.route = global_id.is_none().then_some((link, key));
        Address { link, envelope: Envelope { key, tag }, sequence: peer.take_sequence(link), global_id }
    }

    /// Replaces the sender's context in `envelope` by ours, and keeps it for the way back.
    pub(super) fn translate_envelope(&mut self, envelope: &mut Envelope, context: u32) {
        let key = ChannelKey::new(context, envelope.key.rank());
        let channel = self.matcher.get_or_insert_channel(key);
        self.matcher.peer_mut(channel).remote_context = Some(envelope.key.context());
        envelope.key = key;
    }

    /// No receive has been posted on it yet.
    pub fn add_communicator(&mut self, Identity { context, global_id, .. }: Identity) {
        let Some(global_id) = global_id else { return };
        self.global_contexts.contexts.insert(global_id, context);
        for (sequence, mut message) in
            self.global_contexts.early_messages.remove(&global_id).unwrap_or_default()
        {
            self.translate_envelope(&mut message.header.envelope, context);
            let channel = self.matcher.get_or_insert_channel(message.header.envelope.key);
            let mut next = match sequence {
                Some(sequence) => {
                    let reorder = &mut self.matcher.peer_mut(channel).reorder;
                    // A duplicate cannot be reported to its connection any more.
                    let _ = reorder.defer(sequence, message);
                    reorder.pop_expected()
                }
                None => Some(message),
            };
            while let Some(message) = next {
                self.matcher.push_unexpected(channel, message.header.envelope.tag, message);
                next = self.matcher.peer_mut(channel).reorder.pop_expected();
            }
        }
    }

    pub fn remove_communicator(&mut self, Identity { context, global_id, .. }: Identity) {
        self.matcher.remove_context(context);
        global_id.and_then(|global_id| self.global_contexts.contexts.remove(&global_id));
    }
}
