//! The applications: each creates communicators, makes random calls on them, receives what is left, and frees them.

use fastrand::Rng;

use super::{
    coverage::Reached,
    network::{self, SimLink},
    platform::SimPlatform,
    requests::{MAX_MESSAGE_LENGTH, Outcome, Selector, SimReceive},
    scheduler::Thread,
    world::{World, choose, with_world},
};
use crate::{
    tag::{self, ANY_SOURCE, ANY_TAG, Identity, Link, Message, Platform, Status},
    wire::tagged::{ChannelKey, Envelope, Kind},
};

const COLLECTIVE_TAG: i32 = -7;
const TAGS: [i32; 5] = [0, 0, 0, i32::MAX, COLLECTIVE_TAG];
/// A process creates a communicator only after it has freed the one that is this many before it.
const MAX_LIVE_COMMUNICATORS: usize = 2;

pub struct Member {
    pub rank: i32,
    /// `None` until the process creates the communicator.
    pub context: Option<u32>,
    pub is_freed: bool,
    actions_left: u32,
    /// Those of matched probes, with their receives.
    claimed_messages: Vec<(SimReceive, Message<SimLink>)>,
}

pub struct Communicator {
    pub global_id: Option<u128>,
    /// By process.
    pub members: Vec<Member>,
}

impl Communicator {
    pub fn draw(rng: &mut Rng, process_count: usize) -> Self {
        let mut ranks: Vec<_> = (0..process_count as i32).collect();
        rng.shuffle(&mut ranks);
        let draw_member = |rank| Member {
            rank,
            context: None,
            is_freed: false,
            actions_left: choose(rng, &[0, 4, 10, 20]),
            claimed_messages: Vec::new(),
        };
        let members = ranks.into_iter().map(draw_member).collect();
        Self { global_id: rng.bool().then(|| rng.u128(..)), members }
    }

    /// Without a global id, the first member to create it reserves its context in every process.
    fn get_reserved_context(&self, process: usize) -> Option<u32> {
        let common_context =
            self.members.iter().find_map(|member| member.context).filter(|_| self.global_id.is_none());
        self.members[process].context.or(common_context).filter(|_| !self.members[process].is_freed)
    }
}

impl World {
    fn allocate_context(&mut self, index: usize, process: usize) -> Identity {
        let Self { communicators, coverage, platforms, .. } = self;
        let has_global_id = communicators[index].global_id.is_some();
        let is_free = |&context: &u32| {
            (0..platforms.len()).filter(|&other| other == process || !has_global_id).all(|other| {
                communicators.iter().all(|used| used.get_reserved_context(other) != Some(context))
            })
        };
        let context =
            communicators[index].get_reserved_context(process).or_else(|| (0..u32::MAX).find(is_free));
        let is_reused = communicators.iter().any(|other| other.members[process].context == context);
        coverage.record_if(is_reused, Reached::ReusedContext);
        let Communicator { global_id, members } = &mut communicators[index];
        let differs = members.iter().any(|member| member.context.is_some() && member.context != context);
        coverage.record_if(differs, Reached::DifferentContexts);
        members[process].context = context;
        let identity = Identity {
            context: context.expect("a context is free"),
            own_rank: members[process].rank,
            global_id: *global_id,
        };
        self.trace("create (communicator, context, rank)", (index, identity.context, identity.own_rank));
        identity
    }

    /// Often near the eager limit, where the protocols change.
    fn draw_length(&mut self) -> usize {
        let limit = self.network.eager_limit;
        let (min, max) = choose(
            &mut self.rng,
            &[(0, 0), (1, 20), (1, 20), (limit - 64, limit), (limit, MAX_MESSAGE_LENGTH)],
        );
        self.rng.usize(min..=max)
    }

    fn draw_capacity(&mut self) -> usize {
        if self.draw_chance(70) { MAX_MESSAGE_LENGTH } else { self.draw_length() }
    }
}

/// Makes a call on one of the process's communicators. Returns whether it had any to make.
pub fn run_action(platform: &SimPlatform) -> bool {
    let (count, first) = with_world(|world| (world.communicators.len(), world.rng.usize(..12)));
    (0..count).map(|offset| (first + offset) % count).any(|index| {
        let (member_state, may_create) = with_world(|World { communicators, .. }| {
            let get_member = |index: usize| &communicators[index].members[platform.process];
            let Member { rank, context, is_freed, actions_left, .. } = *get_member(index);
            let global_id = communicators[index].global_id;
            let identity = context.map(|context| Identity { context, own_rank: rank, global_id });
            let has_capacity =
                index < MAX_LIVE_COMMUNICATORS || get_member(index - MAX_LIVE_COMMUNICATORS).is_freed;
            (
                identity.filter(|_| !is_freed).map(|identity| (identity, actions_left)),
                context.is_none() && has_capacity,
            )
        });
        match member_state {
            Some((identity, 0)) => Caller { platform, index, identity }.advance_close(),
            Some((identity, _)) => {
                Caller { platform, index, identity }.make_random_call();
                true
            }
            None => may_create.then(|| Caller::create_communicator(platform, index)).is_some(),
        }
    })
}

/// One process's calls on one communicator.
pub struct Caller<'a> {
    platform: &'a SimPlatform,
    /// In `World::communicators`.
    index: usize,
    pub identity: Identity,
}

impl<'a> Caller<'a> {
    pub fn create_communicator(platform: &'a SimPlatform, index: usize) -> Self {
        let identity = with_world(|world| world.allocate_context(index, platform.process));
        platform.lock().add_communicator(identity);
        Self { platform, index, identity }
    }

    fn with_member<T>(&self, access: impl FnOnce(&mut Member) -> T) -> T {
        with_world(|world| access(&mut world.communicators[self.index].members[self.platform.process]))
    }

    pub fn get_selector(&self, source: i32, tag: i32) -> Selector {
        Selector { communicator: self.index, receiver: self.platform.process, source, tag }
    }

    fn get_pattern(&self, selector: Selector) -> Envelope {
        Envelope { key: ChannelKey::new(self.identity.context, selector.source), tag: selector.tag }
    }

    fn make_random_call(&self) {
        let (action, peer, tag, selector) = with_world(|world| {
            world.trace("call on", self.index);
            let (rng, count) = (&mut world.rng, world.platforms.len());
            let (rank, tag) = (rng.i32(0..count as i32), choose(rng, &TAGS));
            let selector = self.get_selector(choose(rng, &[rank, ANY_SOURCE]), choose(rng, &[tag, ANY_TAG]));
            (rng.u32(0..40), rng.usize(..count), tag, selector)
        });
        match action {
            0..17 => {
                let (length, is_synchronous) =
                    with_world(|world| (world.draw_length(), world.draw_chance(25)));
                self.send_message(peer, tag, length, is_synchronous);
            }
            17..27 if self.try_receive_direct(selector) => {}
            17..27 => self.post_receive(selector, with_world(World::draw_capacity), None),
            27..30 => _ = self.probe_and_receive(selector, with_world(|world| world.rng.bool())),
            30..32 => _ = self.claim_message(selector),
            32..34 => _ = self.receive_claimed(),
            34..39 => {
                let id = with_world(|world| {
                    let ids = self.list_incomplete_receives(world);
                    world.rng.choice(ids)
                });
                id.into_iter().for_each(|id| _ = self.cancel_receive(id));
            }
            _ => with_world(World::begin_absence),
        }
        self.with_member(|member| member.actions_left -= 1);
    }

    /// `peer` is a process.
    pub fn send_message(&self, peer: usize, tag: i32, length: usize, is_synchronous: bool) {
        let (platform, Identity { context, own_rank, global_id }) = (self.platform, self.identity);
        let (send, rank, link, may_use_cache) = with_world(|world| {
            let selector = Selector { communicator: self.index, receiver: peer, source: own_rank, tag };
            let is_short = Envelope::LENGTH + length <= world.network.eager_limit;
            (
                world.add_send(selector, length, is_synchronous),
                world.communicators[self.index].members[peer].rank,
                world.network.get_link(platform.process, peer),
                is_short && !is_synchronous && world.rng.bool(),
            )
        });
        let key = ChannelKey::new(context, rank);
        let route = platform.lock().get_cached_route(key);
        assert!(route.is_none_or(|(cached, _)| cached == link), "the route to {key:?} is {route:?}");
        // As the front end's fast path does.
        if let Some((_, key)) = route.filter(|_| may_use_cache && link.is_native()) {
            let data = with_world(|world| {
                world.coverage.record(Reached::CachedRoute);
                world
                    .coverage
                    .record_if(global_id.is_some() && key.context() != context, Reached::TranslatedContext);
                world.read_send(send.0, 0..length)
            });
            network::transmit(platform, link, Kind::Eager, [&Envelope { key, tag }.encode(), data].concat());
            return with_world(|world| world.end_send(send));
        }
        let address = platform.lock().take_address(key, tag);
        let address =
            address.unwrap_or_else(|| platform.lock().take_address_with(link, self.identity, rank, tag));
        tag::start_send(platform, address, send, is_synchronous);
    }

    pub fn post_receive(&self, selector: Selector, capacity: usize, expected_status: Option<Status>) {
        let receive = with_world(|world| {
            let receive = world.add_receive(selector, capacity);
            world.receives[receive.0].expected_status = expected_status;
            receive
        });
        let (pattern, mut receive) = (self.get_pattern(selector), Some(receive));
        if with_world(|world| world.rng.bool()) {
            let is_posted = self.platform.lock().try_post_receive(pattern, || receive.take());
            assert_eq!(is_posted, receive.is_none());
            with_world(|world| world.coverage.record_if(is_posted, Reached::FastPost));
        }
        receive.into_iter().for_each(|receive| tag::post_receive(self.platform, pattern, receive));
    }

    /// As the front end's blocking receive does while no other thread matches: it takes the message from the link.
    fn try_receive_direct(&self, selector: Selector) -> bool {
        let (pattern, process) = (self.get_pattern(selector), self.platform.process);
        let link = self.platform.state.borrow().get_idle_link(pattern.key).filter(|link| link.is_native());
        with_world(|world| {
            let SimLink { peer, .. } =
                link.filter(|_| !world.network.incoming[process].is_in_native_handler)?;
            let (envelope, data) = world.network.peek_eager(process, peer)?;
            (envelope.key == pattern.key && tag::matches_tag(pattern.tag, envelope.tag)).then_some(())?;
            let data = data.to_vec();
            world.network.incoming[process].packets[peer].pop_front();
            world.coverage.record(Reached::DirectReceive);
            let receive = world.add_receive(selector, MAX_MESSAGE_LENGTH);
            world.write_receive(receive.0, 0, &data);
            world.end_receive(receive, Outcome::Received(Status { envelope, length: data.len() }));
            Some(())
        })
        .is_some()
    }

    /// Returns whether the probe has found a message. A receive with the same pattern must then get that one.
    fn probe_and_receive(&self, selector: Selector, should_receive: bool) -> bool {
        let Some(status) = tag::probe(self.platform, self.get_pattern(selector)) else { return false };
        let capacity = with_world(|world| {
            world
                .coverage
                .record_if(world.scheduler.has_preempted(Thread::Event), Reached::ProbeDuringEventThread);
            let probe = world.add_receive(selector, 0);
            world.end_receive(probe, Outcome::Probed(status));
            if world.rng.bool() { status.length } else { world.draw_capacity() }
        });
        if should_receive {
            self.post_receive(selector, capacity, Some(status));
        }
        true
    }

    fn claim_message(&self, selector: Selector) -> bool {
        let message = self.platform.lock().claim_message(self.get_pattern(selector));
        let Some(message) = message else { return false };
        let receive = with_world(|world| {
            world
                .coverage
                .record_if(world.scheduler.has_preempted(Thread::Event), Reached::ClaimDuringEventThread);
            let capacity = world.draw_capacity();
            let receive = world.add_receive(selector, capacity);
            let record = &mut world.receives[receive.0];
            (record.is_claimed, record.expected_status) = (true, Some(message.get_status()));
            receive
        });
        self.with_member(|member| member.claimed_messages.push((receive, message)));
        true
    }

    fn receive_claimed(&self) -> bool {
        let Some((receive, message)) = self.with_member(|member| member.claimed_messages.pop()) else {
            return false;
        };
        with_world(|world| world.receives[receive.0].start_time = world.trace("receive claimed", receive.0));
        tag::receive_claimed(self.platform, receive, message);
        true
    }

    fn is_addressed(&self, selector: Selector) -> bool {
        (selector.communicator, selector.receiver) == (self.index, self.platform.process)
    }

    fn list_incomplete_receives(&self, world: &World) -> Vec<usize> {
        let records = world.receives.iter().enumerate();
        records
            .filter(|(_, record)| self.is_addressed(record.selector) && record.end.is_none())
            .map(|(id, _)| id)
            .collect()
    }

    fn cancel_receive(&self, id: usize) -> bool {
        let key = self.get_pattern(with_world(|world| world.receives[id].selector)).key;
        // Recorded before the guard's preemption, so that no later match appears to precede it.
        let is_target = |receive: &SimReceive| {
            with_world(|world| {
                (receive.0 == id).then(|| world.end_receive(SimReceive(id), Outcome::Cancelled))
            })
            .is_some()
        };
        let cancelled = tag::cancel_receive(self.platform, key, is_target).map(|receive| receive.0);
        with_world(|world| {
            world
                .coverage
                .record_if(world.scheduler.has_preempted(Thread::Event), Reached::CancelDuringEventThread);
            let record = &mut world.receives[id];
            assert_eq!(cancelled, matches!(record.end, Some((_, Outcome::Cancelled))).then_some(id));
            record.has_failed_cancel = cancelled.is_none();
        });
        cancelled.is_some()
    }

    /// Receives one of the remaining messages, or frees the communicator. Returns whether it could do either.
    fn advance_close(&self) -> bool {
        let take_message = |tag| match with_world(|world| world.draw_chance(70)) {
            true => self.probe_and_receive(self.get_selector(ANY_SOURCE, tag), true),
            false => self.claim_message(self.get_selector(ANY_SOURCE, tag)),
        };
        // Before the probes, so that they also show that no message is left.
        let is_finished = with_world(|world| self.has_finished_all_transfers(world));
        if self.receive_claimed() || [ANY_TAG, COLLECTIVE_TAG].into_iter().any(take_message) {
            return true;
        }
        if !is_finished {
            return false;
        }
        for id in with_world(|world| self.list_incomplete_receives(world)) {
            assert!(self.cancel_receive(id), "receive {id} has no message, and cannot be cancelled");
        }
        self.platform.lock().remove_communicator(self.identity);
        with_world(|world| world.trace("free", self.index));
        self.with_member(|member| member.is_freed = true);
        true
    }

    fn has_finished_all_transfers(&self, world: &World) -> bool {
        let get_sends = || world.sends.iter().filter(|send| send.selector.communicator == self.index);
        let received = world.receives.iter().filter(|receive| {
            self.is_addressed(receive.selector) && matches!(receive.end, Some((_, Outcome::Received(_))))
        });
        world.communicators[self.index].members.iter().all(|member| member.actions_left == 0)
            && get_sends().all(|send| send.sender != self.platform.process || send.end_time.is_some())
            && get_sends().filter(|send| self.is_addressed(send.selector)).count() == received.count()
    }
}
