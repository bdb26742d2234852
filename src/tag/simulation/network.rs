//! The links between the processes, with the messages and reads that are in flight.

use std::collections::VecDeque;

use fastrand::Rng;

use super::{
    coverage::Reached,
    platform::SimPlatform,
    requests::PATTERN,
    scheduler::{Thread, preempt_thread},
    world::{MAX_PROCESSES, World, choose, with_world},
};
use crate::{
    tag::{self, Assembly, Link, Platform, Read, ReceiveBuffer, Status},
    wire::tagged::{Announcement, Envelope, Kind, decode_eager, decode_record},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum LinkKind {
    /// As the worker: in order, one handler at a time, on either thread, and an eager message possibly in parts.
    Native,
    /// In any order, and on several of the application's threads at once.
    Reordering,
    /// As `btl/self`: the handler runs inside the send.
    Inline,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SimLink {
    /// A process.
    pub peer: usize,
    pub kind: LinkKind,
}

impl Link for SimLink {
    fn is_native(self) -> bool {
        self.kind == LinkKind::Native
    }
}

pub struct Packet {
    pub kind: Kind,
    pub bytes: Vec<u8>,
    /// The parts that have been delivered are in it, and this is their length.
    assembly: Option<(Assembly<SimPlatform>, usize)>,
}

pub struct PendingRead {
    pub read: Read<SimPlatform>,
    /// The send that its region names.
    pub send: Option<usize>,
}

/// What is in flight to one process.
#[derive(Default)]
pub struct Incoming {
    /// By sender.
    pub packets: [VecDeque<Packet>; MAX_PROCESSES],
    pub reads: Vec<PendingRead>,
    pub is_in_native_handler: bool,
}

pub struct Network {
    /// By the lower and the higher process.
    pub link_kinds: [[LinkKind; MAX_PROCESSES]; MAX_PROCESSES],
    pub incoming: [Incoming; MAX_PROCESSES],
    pub eager_limit: usize,
    pub max_fragment_length: usize,
    pub refusal_percent: u32,
    pub read_offer_percent: u32,
    read_failure_percent: u32,
    assembly_percent: u32,
}

enum Delivery {
    Packet(SimLink, Packet),
    Read(PendingRead),
}

impl Network {
    pub fn draw(rng: &mut Rng) -> Self {
        let native_percent = choose(rng, &[0, 60, 60, 100]);
        let mut draw_kind = |is_loopback| match rng.u32(0..100) < native_percent {
            true => LinkKind::Native,
            false if is_loopback => LinkKind::Inline,
            false => LinkKind::Reordering,
        };
        Self {
            link_kinds: std::array::from_fn(|low| std::array::from_fn(|high| draw_kind(low == high))),
            incoming: Default::default(),
            eager_limit: choose(rng, &[64, 100, 200]),
            // With the shortest, a stream takes more than one call.
            max_fragment_length: choose(rng, &[12, 50, 50, 56, 56]),
            refusal_percent: choose(rng, &[0, 10, 60]),
            read_offer_percent: choose(rng, &[0, 70, 100]),
            read_failure_percent: choose(rng, &[0, 30]),
            assembly_percent: choose(rng, &[0, 50, 100]),
        }
    }

    pub fn get_link(&self, process: usize, peer: usize) -> SimLink {
        SimLink { peer, kind: self.link_kinds[process.min(peer)][process.max(peer)] }
    }

    /// The senders from which `process` can take a packet now.
    fn list_ready_links(&self, process: usize) -> impl Iterator<Item = SimLink> {
        let incoming = &self.incoming[process];
        (0..MAX_PROCESSES)
            .filter(|&peer| !incoming.packets[peer].is_empty())
            .map(move |peer| self.get_link(process, peer))
            .filter(|link| !(link.is_native() && incoming.is_in_native_handler))
    }

    pub fn has_native_work(&self, process: usize) -> bool {
        let read_links = self.incoming[process].reads.iter().map(|pending| pending.read.link);
        self.list_ready_links(process).chain(read_links).any(Link::is_native)
    }

    /// The next packet from `peer`, if that is a whole eager message.
    pub fn peek_eager(&self, process: usize, peer: usize) -> Option<(Envelope, &[u8])> {
        let packet = self.incoming[process].packets[peer].front()?;
        Envelope::decode(&packet.bytes)
            .ok()
            .filter(|_| packet.kind == Kind::Eager && packet.assembly.is_none())
    }
}

impl World {
    /// A random one of those that the current thread may deliver.
    fn take_delivery(&mut self, process: usize) -> Option<Delivery> {
        let Self { network, scheduler, rng, coverage, .. } = self;
        let is_permitted = |link: SimLink| link.is_native() || !scheduler.is_on_event_thread();
        let links: Vec<_> = network.list_ready_links(process).filter(|&link| is_permitted(link)).collect();
        let Incoming { packets, reads, is_in_native_handler } = &mut network.incoming[process];
        let read_indexes: Vec<_> =
            (0..reads.len()).filter(|&index| is_permitted(reads[index].read.link)).collect();
        let choice = rng.choice(0..links.len() + read_indexes.len())?;
        let Some(&link) = links.get(choice) else {
            return Some(Delivery::Read(reads.remove(read_indexes[choice - links.len()])));
        };
        let index = if link.is_native() { 0 } else { rng.usize(..packets[link.peer].len()) };
        let packet = packets[link.peer].remove(index)?;
        *is_in_native_handler |= link.is_native();
        coverage.record_if(index > 0 && packet.kind == Kind::Fragment, Reached::ReorderedFragment);
        coverage.record_if(index > 0 && packet.kind == Kind::SequencedEager, Reached::ReorderedMessage);
        coverage.record_if(scheduler.has_preempted(Thread::Event), Reached::HandlerDuringEventThread);
        if packet.kind == Kind::Announcement
            && let Ok((Announcement { global_id: Some(global_id), .. }, _)) = decode_record(&packet.bytes)
        {
            let communicator = self.communicators.iter().find(|other| other.global_id == Some(global_id));
            let is_early = communicator.is_some_and(|found| found.members[process].context.is_none());
            coverage.record_if(is_early, Reached::EarlyMessage);
        }
        self.trace("deliver (sender, kind, length)", (link.peer, packet.kind as u8, packet.bytes.len()));
        Some(Delivery::Packet(link, packet))
    }
}

pub fn transmit(platform: &SimPlatform, link: SimLink, kind: Kind, bytes: Vec<u8>) {
    with_world(|world| {
        assert!(bytes.len() <= world.network.eager_limit, "a message has {} bytes", bytes.len());
        world.trace("transmit (receiver, kind, length)", (link.peer, kind as u8, bytes.len()));
    });
    if link.kind == LinkKind::Inline {
        with_world(|world| world.coverage.record(Reached::InlineDelivery));
        return handle_message(platform, None, kind, &bytes);
    }
    let packet = Packet { kind, bytes, assembly: None };
    with_world(|world| world.network.incoming[link.peer].packets[platform.process].push_back(packet));
    // The reply may come before the send returns.
    preempt_thread();
}

pub fn start_read(platform: &SimPlatform, pending: PendingRead) {
    if with_world(|world| {
        world.coverage.record_if(pending.read.link.kind == LinkKind::Inline, Reached::InlineRead)
    }) {
        return finish_read(platform, pending);
    }
    with_world(|world| world.network.incoming[platform.process].reads.push(pending));
    preempt_thread();
}

/// The bytes move only now, so the send must still be exposed.
fn finish_read(platform: &SimPlatform, PendingRead { read, send }: PendingRead) {
    let length = read.get_length();
    let has_succeeded = with_world(|world| {
        let id = send.expect("a region names a send");
        let has_succeeded = !world.draw_chance(world.network.read_failure_percent);
        world.trace("read (send, receive, has succeeded)", (id, read.receive.0, has_succeeded));
        let send = &world.sends[id];
        assert!(send.is_exposed && send.end_time.is_none(), "{send:?} is read without being exposed");
        assert_eq!(send.sender, read.link.peer, "send {id} is read through another link");
        world.coverage.record(if has_succeeded { Reached::SuccessfulRead } else { Reached::FailedRead });
        if has_succeeded {
            world.write_receive(read.receive.0, 0, &PATTERN[world.sends[id].range.clone()][..length]);
        }
        has_succeeded
    });
    tag::finish_read(platform, read, has_succeeded);
}

/// Passes one message, part or finished read to `tag/`. Returns whether there was any.
pub fn deliver_next(platform: &SimPlatform) -> bool {
    match with_world(|world| world.take_delivery(platform.process)) {
        None => return false,
        Some(Delivery::Read(pending)) => finish_read(platform, pending),
        Some(Delivery::Packet(link, packet)) if link.is_native() => {
            let unfinished = deliver_native(platform, link, packet);
            with_world(|world| {
                let incoming = &mut world.network.incoming[platform.process];
                unfinished.into_iter().for_each(|packet| incoming.packets[link.peer].push_front(packet));
                incoming.is_in_native_handler = false;
            });
        }
        Some(Delivery::Packet(_, Packet { kind, bytes, .. })) => handle_message(platform, None, kind, &bytes),
    }
    true
}

/// At random it first tries the fast path, as the front end does.
fn handle_message(platform: &SimPlatform, origin: Option<SimLink>, kind: Kind, bytes: &[u8]) {
    if matches!(kind, Kind::Eager | Kind::SequencedEager) && with_world(|world| world.rng.bool()) {
        let (envelope, sequence, data) =
            decode_eager(bytes, kind == Kind::SequencedEager).expect("every message is well-formed");
        let mut state = platform.lock();
        let may_complete = !state.is_event_thread_active();
        let matched = state
            .try_match_eager(envelope, sequence, |receive| may_complete && data.len() <= receive.capacity());
        drop(state);
        if let Some(mut receive) = matched {
            with_world(|world| world.coverage.record(Reached::FastMatch));
            receive.write(0, data);
            return platform.complete_receive(receive, Some(Status { envelope, length: data.len() }));
        }
    }
    tag::handle_message(platform, origin, kind, bytes).expect("every message is well-formed");
}

/// Returns the packet if parts of it remain.
fn deliver_native(platform: &SimPlatform, link: SimLink, packet: Packet) -> Option<Packet> {
    let Packet { kind, bytes, assembly } = packet;
    let start = assembly.as_ref().map_or(0, |(_, delivered_length)| *delivered_length);
    let (is_split, end) = with_world(|world| {
        let is_split = kind == Kind::Eager && world.draw_chance(world.network.assembly_percent);
        (is_split, bytes.len().min(start + world.rng.usize(1..=60)))
    });
    let part = &bytes[start..end];
    let assembly = match assembly {
        Some((assembly, _)) => Some(assembly),
        // Without a sink, the worker joins the parts itself.
        None => (is_split && end < bytes.len()).then(|| Assembly::new(platform, bytes.len(), part)).flatten(),
    };
    let Some(mut assembly) = assembly else {
        handle_message(platform, Some(link), kind, &bytes);
        return None;
    };
    assembly.append(platform, part);
    if end < bytes.len() {
        return Some(Packet { kind, bytes, assembly: Some((assembly, end)) });
    }
    with_world(|World { coverage, scheduler, .. }| {
        coverage.record(Reached::AssembledMessage);
        coverage.record_if(scheduler.is_on_event_thread(), Reached::AssemblyOnEventThread);
    });
    assembly.finish(platform);
    None
}
