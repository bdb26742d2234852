//! The queues of posted receives and of unexpected messages.
//!
//! Each source in each context has its own pair, a *channel*, which is made on first use. Each context has a queue of
//! the receives from any source. So a match never searches another source's or another context's queues.

mod table;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use slab::Slab;

use self::table::ChannelTable;
use crate::wire::tagged::{ChannelKey, Envelope};

pub const ANY_SOURCE: i32 = -1;
pub const ANY_TAG: i32 = -1;

/// Collectives use the negative tags, which the wildcard must leave to them.
#[inline(always)]
pub fn matches_tag(pattern: i32, tag: i32) -> bool {
    if pattern == tag {
        return true;
    }
    std::hint::cold_path();
    pattern == ANY_TAG && tag >= 0
}

struct Posted<R> {
    tag: i32,
    /// How many receives from any source had been posted before it.
    serial: u64,
    receive: R,
}

struct Channel<R, M, X> {
    posted: VecDeque<Posted<R>>,
    unexpected: VecDeque<(i32, M)>,
    context_index: usize,
    /// Whether its context's `backlog` has it.
    is_listed: bool,
    peer: X,
}

impl<R, M, X: Default> Default for Channel<R, M, X> {
    fn default() -> Self {
        let (posted, unexpected, peer) = Default::default();
        Self { posted, unexpected, context_index: 0, is_listed: false, peer }
    }
}

struct Context<R> {
    wildcards: VecDeque<Posted<R>>,
    /// The channels that may have unexpected messages, in the order in which a wildcard searches them.
    backlog: VecDeque<usize>,
    ranks: Vec<i32>,
}

/// `R` is a receive, `M` a message, and `X` what else the caller keeps for each channel.
pub struct Matcher<R, M, X> {
    channels: ChannelTable<Channel<R, M, X>>,
    contexts: Slab<Context<R>>,
    context_indexes: FxHashMap<u32, usize>,
    /// The receives from any source that are posted now, in all contexts.
    wildcard_count: usize,
    wildcard_serial: u64,
}

impl<R, M, X: Default> Matcher<R, M, X> {
    pub fn new() -> Self {
        let (contexts, context_indexes) = Default::default();
        Self {
            channels: ChannelTable::new(),
            contexts,
            context_indexes,
            wildcard_count: 0,
            wildcard_serial: 0,
        }
    }

    /// The index is valid until the context is removed.
    #[inline(always)]
    pub fn get_or_insert_channel(&mut self, key: ChannelKey) -> usize {
        self.channels.find(key).unwrap_or_else(|| self.insert_channel(key))
    }

    #[cold]
    fn insert_channel(&mut self, key: ChannelKey) -> usize {
        let context_index = self.get_or_insert_context(key.context());
        self.contexts[context_index].ranks.push(key.rank());
        self.channels.insert(key, Channel { context_index, ..Channel::default() })
    }

    fn get_or_insert_context(&mut self, context: u32) -> usize {
        *self.context_indexes.entry(context).or_insert_with(|| {
            self.contexts.insert(Context {
                wildcards: VecDeque::new(),
                backlog: VecDeque::new(),
                ranks: Vec::new(),
            })
        })
    }

    #[inline(always)]
    pub fn peer_mut(&mut self, channel: usize) -> &mut X {
        &mut self.channels[channel].peer
    }

    /// May miss a channel that has not been used lately.
    #[inline(always)]
    pub fn get_cached_peer(&self, key: ChannelKey) -> Option<&X> {
        self.channels.get_cached(key).map(|channel| &channel.peer)
    }

    /// The same, and only if the channel's next message would match a receive that is posted next.
    #[inline(always)]
    pub fn get_idle_peer(&self, key: ChannelKey) -> Option<&X> {
        let channel = self.channels.get_cached(key)?;
        let is_idle = channel.posted.len() | channel.unexpected.len() == 0
            && (self.wildcard_count == 0 || self.contexts.get(channel.context_index)?.wildcards.is_empty());
        is_idle.then_some(&channel.peer)
    }

    /// The common case of `take_posted`, which neither searches nor allocates: the first receive of a recent channel
    /// matches. It changes nothing unless `accept` takes that receive.
    #[inline(always)]
    pub fn try_take_first(
        &mut self,
        Envelope { key, tag }: Envelope,
        accept: impl FnOnce(&R, &mut X) -> bool,
    ) -> Option<R> {
        let Channel { posted, context_index, peer, .. } = self.channels.get_cached_mut(key)?;
        if self.wildcard_count > 0 && !self.contexts.get(*context_index)?.wildcards.is_empty() {
            return None;
        }
        posted
            .pop_front_if(|first| matches_tag(first.tag, tag) && accept(&first.receive, peer))
            .map(|first| first.receive)
    }

    /// Removes the earliest receive that a message with `tag` matches.
    #[inline]
    pub fn take_posted(&mut self, channel: usize, tag: i32) -> Option<R> {
        let Channel { posted, context_index, .. } = &mut self.channels[channel];
        let wildcards = &mut self.contexts[*context_index].wildcards;
        let specific = posted.iter().position(|posted| matches_tag(posted.tag, tag));
        let end_serial = specific.map_or(u64::MAX, |index| posted[index].serial);
        let mut earlier_wildcards = wildcards.iter().take_while(|wildcard| wildcard.serial < end_serial);
        let entry = match earlier_wildcards.position(|wildcard| matches_tag(wildcard.tag, tag)) {
            Some(index) => wildcards.remove(index).inspect(|_| self.wildcard_count -= 1),
            None if specific == Some(0) => posted.pop_front(),
            None => posted.remove(specific?),
        };
        entry.map(|entry| entry.receive)
    }

    /// For a message that `take_posted` has not matched.
    #[inline]
    pub fn push_unexpected(&mut self, channel: usize, tag: i32, message: M) {
        let Channel { unexpected, context_index, is_listed, .. } = &mut self.channels[channel];
        unexpected.push_back((tag, message));
        if !std::mem::replace(is_listed, true) {
            self.contexts[*context_index].backlog.push_back(channel);
        }
    }

    /// The common case of `post`, which neither searches nor allocates: a recent channel has no unexpected message.
    /// Returns whether it has called `create`, and posted the result.
    #[inline(always)]
    pub fn try_post(&mut self, Envelope { key, tag }: Envelope, create: impl FnOnce() -> Option<R>) -> bool {
        if let Some(Channel { posted, unexpected, .. }) = self.channels.get_cached_mut(key)
            && unexpected.is_empty()
            && posted.len() != posted.capacity()
            && let Some(receive) = create()
        {
            posted.push_back(Posted { tag, serial: self.wildcard_serial, receive });
            return true;
        }
        std::hint::cold_path();
        false
    }

    /// Posts the receive, unless an unexpected message matches it.
    #[inline]
    pub fn post(&mut self, pattern: Envelope, receive: R) -> Option<(R, M)> {
        if let Some(message) = self.take_unexpected(pattern) {
            return Some((receive, message));
        }
        let posted = Posted { tag: pattern.tag, serial: self.wildcard_serial, receive };
        if pattern.key.rank() == ANY_SOURCE {
            self.wildcard_count += 1;
            self.wildcard_serial += 1;
        }
        self.get_posted_queue(pattern.key).push_back(posted);
        None
    }

    #[inline(always)]
    fn get_posted_queue(&mut self, key: ChannelKey) -> &mut VecDeque<Posted<R>> {
        if key.rank() == ANY_SOURCE {
            let context = self.get_or_insert_context(key.context());
            &mut self.contexts[context].wildcards
        } else {
            let channel = self.get_or_insert_channel(key);
            &mut self.channels[channel].posted
        }
    }

    /// Removes a receive that was posted with `key`, if it has not been matched.
    pub fn cancel(&mut self, key: ChannelKey, is_target: impl Fn(&R) -> bool) -> Option<R> {
        let queue = self.get_posted_queue(key);
        let posted = queue.remove(queue.iter().position(|posted| is_target(&posted.receive))?)?;
        self.wildcard_count -= usize::from(key.rank() == ANY_SOURCE);
        Some(posted.receive)
    }

    /// The channel and the index of a matching message. For any source, it leaves that channel first in the backlog,
    /// so that a receive gets what a probe has found.
    #[inline]
    fn find_unexpected(&mut self, Envelope { key, tag }: Envelope) -> Option<(usize, usize)> {
        let search = |channel: &Channel<R, M, X>| {
            channel.unexpected.iter().position(|entry| matches_tag(tag, entry.0))
        };
        if key.rank() != ANY_SOURCE {
            let channel = self.channels.find(key)?;
            return Some((channel, search(&self.channels[channel])?));
        }
        let backlog = &mut self.contexts[*self.context_indexes.get(&key.context())?].backlog;
        for _ in 0..backlog.len() {
            let channel = &mut self.channels[backlog[0]];
            if let Some(index) = search(channel) {
                return Some((backlog[0], index));
            }
            channel.is_listed = !channel.unexpected.is_empty();
            match channel.is_listed {
                true => backlog.rotate_left(1),
                false => drop(backlog.pop_front()),
            }
        }
        None
    }

    pub fn peek_unexpected(&mut self, pattern: Envelope) -> Option<&M> {
        self.find_unexpected(pattern).map(|(channel, index)| &self.channels[channel].unexpected[index].1)
    }

    /// The sources take turns at a wildcard, so that none starves.
    #[inline]
    pub fn take_unexpected(&mut self, pattern: Envelope) -> Option<M> {
        let (channel, index) = self.find_unexpected(pattern)?;
        let Channel { unexpected, context_index, .. } = &mut self.channels[channel];
        if pattern.key.rank() == ANY_SOURCE {
            self.contexts[*context_index].backlog.rotate_left(1);
        }
        let entry = if index == 0 { unexpected.pop_front() } else { unexpected.remove(index) };
        entry.map(|(_, message)| message)
    }

    /// Drops its channels with all that they hold.
    pub fn remove_context(&mut self, context: u32) {
        if let Some(index) = self.context_indexes.remove(&context) {
            let Context { wildcards, ranks, .. } = self.contexts.remove(index);
            self.wildcard_count -= wildcards.len();
            ranks.into_iter().for_each(|rank| self.channels.remove(ChannelKey::new(context, rank)));
        }
    }
}
