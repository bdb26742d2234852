//! Holds `Matcher` to a reference that has two lists and searches them linearly.

use std::{collections::HashMap, sync::LazyLock};

use proptest::{collection::vec, prelude::*, sample::select};

use super::{ANY_SOURCE, ANY_TAG, Matcher};
use crate::wire::tagged::{ChannelKey, Envelope};

const CONTEXTS: [u32; 3] = [0, 1, 70_000];
const TAGS: [i32; 4] = [0, 1, i32::MAX, -7];

/// Receives and messages are their ids, and a channel counts its arrivals.
type CountingMatcher = Matcher<usize, usize, u32>;

/// In contexts 0 and 1, one of them shares its cache entry with rank 0 of context 0.
static RANKS: LazyLock<[i32; 4]> = LazyLock::new(|| [0, 1, find_colliding_rank(0), find_colliding_rank(1)]);

/// By its effect, so that the test does not depend on the hash function.
fn find_colliding_rank(context: u32) -> i32 {
    let (mut matcher, victim) = (CountingMatcher::new(), ChannelKey::new(0, 0));
    let evicts_victim = |&rank: &i32| {
        // The first call may only insert the channel.
        for key in [victim, victim, ChannelKey::new(context, rank), ChannelKey::new(context, rank)] {
            matcher.get_or_insert_channel(key);
        }
        matcher.get_cached_peer(victim).is_none()
    };
    (2..1 << 20).find(evicts_victim).expect("the cache has fewer entries than that")
}

#[derive(Debug, Clone)]
enum Operation {
    Arrive(Envelope),
    Post(Envelope),
    /// The fast paths, with whether their callback agrees.
    TryArrive(Envelope, bool),
    TryPost(Envelope, bool),
    Probe(Envelope),
    Claim(Envelope),
    ProbeAndPost(Envelope),
    /// Selects one of the receives so far, which need not be posted any more.
    Cancel(prop::sample::Index),
    /// Claims from any source until nothing matches. The first sources to be served send again.
    Drain {
        context: u32,
        tag: i32,
        resend_count: usize,
    },
    RemoveContext(u32),
}

fn generate_operation() -> impl Strategy<Value = Operation> {
    let generate_envelope = |ranks: Vec<i32>, tags: Vec<i32>| {
        let contexts = prop_oneof![Just(CONTEXTS[0]), select(&CONTEXTS)];
        (contexts, select(ranks), select(tags))
            .prop_map(|(context, rank, tag)| Envelope { key: ChannelKey::new(context, rank), tag })
    };
    let generate_pattern =
        || generate_envelope([&RANKS[..], &[ANY_SOURCE; 2]].concat(), [&TAGS[..], &[ANY_TAG; 2]].concat());
    prop_oneof![
        20 => generate_envelope(RANKS.to_vec(), TAGS.to_vec()).prop_map(Operation::Arrive),
        10 => generate_pattern().prop_map(Operation::Post),
        8 => (generate_envelope(RANKS.to_vec(), TAGS.to_vec()), any::<bool>())
            .prop_map(|(envelope, accepts)| Operation::TryArrive(envelope, accepts)),
        8 => (generate_pattern(), any::<bool>())
            .prop_map(|(pattern, creates)| Operation::TryPost(pattern, creates)),
        3 => generate_pattern().prop_map(Operation::Probe),
        3 => generate_pattern().prop_map(Operation::Claim),
        3 => generate_pattern().prop_map(Operation::ProbeAndPost),
        5 => any::<prop::sample::Index>().prop_map(Operation::Cancel),
        1 => (generate_pattern(), 0..6usize).prop_map(|(Envelope { key, tag }, resend_count)| {
            Operation::Drain { context: key.context(), tag, resend_count }
        }),
        1 => select(&CONTEXTS).prop_map(Operation::RemoveContext),
    ]
}

fn is_match(pattern: Envelope, envelope: Envelope) -> bool {
    pattern.key.context() == envelope.key.context()
        && [ANY_SOURCE, envelope.key.rank()].contains(&pattern.key.rank())
        && if pattern.tag == ANY_TAG { envelope.tag >= 0 } else { pattern.tag == envelope.tag }
}

/// The matcher and the reference. Each method applies one operation to both, and compares them.
struct Comparison {
    matcher: CountingMatcher,
    posted: Vec<(usize, Envelope)>,
    unexpected: Vec<(usize, Envelope)>,
    arrival_counts: HashMap<ChannelKey, u32>,
    /// By id.
    receive_keys: Vec<ChannelKey>,
    message_count: usize,
}

impl Comparison {
    fn new() -> Self {
        let (posted, unexpected, arrival_counts, receive_keys) = Default::default();
        Self { matcher: Matcher::new(), posted, unexpected, arrival_counts, receive_keys, message_count: 0 }
    }

    fn add_message(&mut self, envelope: Envelope) {
        let channel = self.matcher.get_or_insert_channel(envelope.key);
        *self.matcher.peer_mut(channel) += 1;
        *self.arrival_counts.entry(envelope.key).or_default() += 1;
        let index = self.posted.iter().position(|&(_, pattern)| is_match(pattern, envelope));
        let expected = index.map(|index| self.posted.remove(index).0);
        assert_eq!(self.matcher.take_posted(channel, envelope.tag), expected, "the receive for {envelope:?}");
        if expected.is_none() {
            self.matcher.push_unexpected(channel, envelope.tag, self.message_count);
            self.unexpected.push((self.message_count, envelope));
            self.message_count += 1;
        }
    }

    /// It may miss, and must then change nothing.
    fn try_match_message(&mut self, envelope: Envelope, accepts: bool) {
        if let Some(id) = self.matcher.try_take_first(envelope, |_, _| accepts) {
            let index = self.posted.iter().position(|&(_, pattern)| is_match(pattern, envelope));
            assert_eq!(index.filter(|_| accepts).map(|index| self.posted.remove(index).0), Some(id));
        }
    }

    fn try_post_receive(&mut self, pattern: Envelope, creates: bool) {
        let id = self.receive_keys.len();
        if self.matcher.try_post(pattern, || creates.then_some(id)) {
            assert!(creates && self.check_found(pattern, None).is_none());
            self.receive_keys.push(pattern.key);
            self.posted.push((id, pattern));
        }
    }

    /// MPI allows the earliest match of any source. Returns the index of `found` in `unexpected`.
    fn check_found(&self, pattern: Envelope, found: Option<usize>) -> Option<usize> {
        let source = self.unexpected.iter().find(|&&(id, _)| Some(id) == found).map(|entry| entry.1.key);
        let index = self.unexpected.iter().position(|&(_, envelope)| {
            is_match(pattern, envelope) && source.is_none_or(|key| key == envelope.key)
        });
        assert_eq!(found, index.map(|index| self.unexpected[index].0), "the message for {pattern:?}");
        index
    }

    fn probe_message(&mut self, pattern: Envelope) -> Option<usize> {
        let found = self.matcher.peek_unexpected(pattern).copied();
        self.check_found(pattern, found);
        found
    }

    fn claim_message(&mut self, pattern: Envelope) -> Option<Envelope> {
        let found = self.matcher.take_unexpected(pattern);
        self.check_found(pattern, found).map(|index| self.unexpected.remove(index).1)
    }

    fn post_receive(&mut self, pattern: Envelope) -> Option<usize> {
        let id = self.receive_keys.len();
        self.receive_keys.push(pattern.key);
        let (receive, found) = self.matcher.post(pattern, id).unzip();
        assert_eq!(receive, found.and(Some(id)));
        match self.check_found(pattern, found) {
            Some(index) => drop(self.unexpected.remove(index)),
            None => self.posted.push((id, pattern)),
        }
        found
    }

    fn cancel_receive(&mut self, id: usize) {
        let expected = self.posted.extract_if(.., |entry| entry.0 == id).next().map(|entry| entry.0);
        assert_eq!(self.matcher.cancel(self.receive_keys[id], |&other| other == id), expected);
    }

    fn drain_messages(&mut self, pattern: Envelope, resend_count: usize) {
        let mut served = Vec::new();
        while let Some(envelope) = self.claim_message(pattern) {
            if let Some(previous) = served.iter().rposition(|&key| key == envelope.key) {
                let skipped = self.unexpected.iter().find(|&&(_, other)| {
                    is_match(pattern, other) && !served[previous..].contains(&other.key)
                });
                assert_eq!(skipped, None, "{:?} is served twice before another source", envelope.key);
            }
            served.push(envelope.key);
            if served.len() <= resend_count {
                self.add_message(envelope);
            }
        }
    }

    fn remove_context(&mut self, context: u32) {
        self.matcher.remove_context(context);
        self.posted.retain(|entry| entry.1.key.context() != context);
        self.unexpected.retain(|entry| entry.1.key.context() != context);
        self.arrival_counts.retain(|key, _| key.context() != context);
    }

    /// The cache may miss, but a hit has the channel's own value and is idle exactly if the reference is.
    fn check_cached_peer(&self, key: ChannelKey) {
        let cached = self.matcher.get_cached_peer(key);
        let expected = self.arrival_counts.get(&key).unwrap_or(&0);
        assert!(cached.is_none_or(|count| count == expected), "{key:?} has {cached:?}, expected {expected}");
        let keys = [key, ChannelKey::new(key.context(), ANY_SOURCE)];
        let is_idle = !self.posted.iter().chain(&self.unexpected).any(|entry| keys.contains(&entry.1.key));
        assert_eq!(self.matcher.get_idle_peer(key), cached.filter(|_| is_idle), "the idle peer of {key:?}");
    }

    fn apply_operation(&mut self, operation: Operation) {
        match operation {
            Operation::Arrive(envelope) => self.add_message(envelope),
            Operation::Post(pattern) => drop(self.post_receive(pattern)),
            Operation::TryArrive(envelope, accepts) => self.try_match_message(envelope, accepts),
            Operation::TryPost(pattern, creates) => self.try_post_receive(pattern, creates),
            Operation::Probe(pattern) => drop(self.probe_message(pattern)),
            Operation::Claim(pattern) => drop(self.claim_message(pattern)),
            Operation::ProbeAndPost(pattern) => {
                assert_eq!(self.probe_message(pattern), self.post_receive(pattern), "for {pattern:?}")
            }
            Operation::Cancel(_) if self.receive_keys.is_empty() => {}
            Operation::Cancel(index) => self.cancel_receive(index.index(self.receive_keys.len())),
            Operation::Drain { context, tag, resend_count } => {
                self.drain_messages(Envelope { key: ChannelKey::new(context, ANY_SOURCE), tag }, resend_count)
            }
            Operation::RemoveContext(context) => self.remove_context(context),
        }
        for context in CONTEXTS {
            RANKS.iter().for_each(|&rank| self.check_cached_peer(ChannelKey::new(context, rank)));
        }
    }
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_matcher_agrees_with_the_reference(operations in vec(generate_operation(), 0..300)) {
        let mut comparison = Comparison::new();
        operations.into_iter().for_each(|operation| comparison.apply_operation(operation));
        // The matcher holds all that the reference holds, and nothing else.
        (0..comparison.receive_keys.len()).for_each(|id| comparison.cancel_receive(id));
        for (context, tag) in CONTEXTS.into_iter().flat_map(|context| TAGS.map(|tag| (context, tag))) {
            comparison.apply_operation(Operation::Drain { context, tag, resend_count: 0 });
        }
        prop_assert_eq!((comparison.posted, comparison.unexpected), (vec![], vec![]));
    }
}
