//! The `Platform` of one process. It checks who calls it, and may be preempted in every call and around its lock.

use std::{
    cell::{RefCell, RefMut},
    ops::{Deref, DerefMut, Range},
};

use super::{
    coverage::Reached,
    network::{self, PendingRead, SimLink},
    requests::{Outcome, SimReceive, SimSend},
    scheduler::{poll_in_completion, preempt_thread},
    world::{World, with_world},
};
use crate::{
    tag::{Link, Platform, Read, State, Status},
    wire::tagged::{Announcement, FragmentHeader, Kind, Protocol, decode_record},
};

pub struct SimPlatform {
    pub process: usize,
    /// To borrow it directly allows no preemption.
    pub state: RefCell<State<Self>>,
}

impl SimPlatform {
    pub fn new(process: usize) -> Self {
        Self { process, state: RefCell::default() }
    }
}

/// Checks that the lock is free, and may let other threads run before `call`.
pub fn enter_platform<T>(name: &str, call: impl FnOnce(&mut World) -> T) -> T {
    assert!(!with_world(|world| world.scheduler.is_locked), "{name} is called under the lock");
    preempt_thread();
    with_world(call)
}

fn enter_link<T>(name: &str, link: SimLink, call: impl FnOnce(&mut World) -> T) -> T {
    enter_platform(name, |world| {
        let is_permitted = link.is_native() || !world.scheduler.is_on_event_thread();
        assert!(is_permitted, "the event thread calls {name} with {link:?}");
        call(world)
    })
}

fn enter_on_application<T>(name: &str, call: impl FnOnce(&mut World) -> T) -> T {
    enter_platform(name, |world| {
        assert!(!world.scheduler.is_on_event_thread(), "the event thread calls {name}");
        call(world)
    })
}

/// `None` only while it is dropped.
struct Guard<'a>(Option<RefMut<'a, State<SimPlatform>>>);

impl Deref for Guard<'_> {
    type Target = State<SimPlatform>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl DerefMut for Guard<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.0.as_mut().expect("it has not been dropped")
    }
}

impl Drop for Guard<'_> {
    fn drop(&mut self) {
        self.0 = None;
        if !std::thread::panicking() {
            with_world(|world| world.scheduler.is_locked = false);
            preempt_thread();
        }
    }
}

impl Platform for SimPlatform {
    type Link = SimLink;
    type Send = SimSend;
    type Receive = SimReceive;

    fn lock(&self) -> impl DerefMut<Target = State<Self>> {
        enter_platform("lock", |world| world.scheduler.is_locked = true);
        Guard(Some(self.state.borrow_mut()))
    }

    fn request_progress(&self) {
        enter_platform("request_progress", |world| {
            world.scheduler.is_progress_requested[self.process] = true
        });
        preempt_thread();
    }

    fn find_link(&self, receive: &SimReceive, source: i32) -> Option<SimLink> {
        enter_on_application("find_link", |world| {
            let communicator = &world.communicators[world.receives[receive.0].selector.communicator];
            let peer = communicator.members.iter().position(|member| member.rank == source)?;
            Some(world.network.get_link(self.process, peer))
        })
    }

    fn get_eager_limit(&self, _: SimLink) -> usize {
        enter_on_application("get_eager_limit", |world| world.network.eager_limit)
    }

    fn send_bytes(&self, link: SimLink, kind: Kind, bytes: &[u8]) {
        enter_link("send_bytes", link, |world| {
            if kind == Kind::Announcement {
                let (Announcement { protocol, .. }, _) = decode_record(bytes).expect("it is well-formed");
                let is_rendezvous = matches!(protocol, Protocol::Rendezvous { .. });
                world.coverage.record(if is_rendezvous {
                    Reached::Rendezvous
                } else {
                    Reached::SynchronousEager
                });
                // Only the main thread starts sends, so this is its latest.
                let send = world.sends.iter_mut().rfind(|send| send.sender == self.process);
                send.expect("an announcement has a send").is_rendezvous = is_rendezvous;
            }
        });
        network::transmit(self, link, kind, bytes.to_vec());
    }

    fn send_eager(&self, link: SimLink, kind: Kind, header: &[u8], send: SimSend) {
        let data = enter_on_application("send_eager", |world| {
            world.coverage.record_if(kind == Kind::Eager, Reached::Eager);
            world.coverage.record_if(kind == Kind::SequencedEager, Reached::SequencedEager);
            world.read_send(send.0, 0..world.sends[send.0].range.len())
        });
        network::transmit(self, link, kind, [header, data].concat());
        self.complete_send(send, None);
    }

    fn expose(&self, _: SimLink, send: &mut SimSend, bytes: &mut Vec<u8>) {
        enter_on_application("expose", |world| {
            assert!(world.sends[send.0].is_plain, "send {} is exposed but not plain", send.0);
            let is_offered = world.draw_chance(world.network.read_offer_percent);
            world.sends[send.0].is_exposed = !world.coverage.record_if(!is_offered, Reached::ReadNotOffered);
            if is_offered {
                bytes.extend((send.0 as u32).to_le_bytes());
            }
        });
    }

    fn try_send_fragment(
        &self,
        link: SimLink,
        header: FragmentHeader,
        send: &SimSend,
        range: Range<usize>,
    ) -> usize {
        let data = enter_link("try_send_fragment", link, |world| {
            if world.draw_chance(world.network.refusal_percent) {
                world.trace("refuse a fragment of", send.0);
                world.coverage.record(Reached::RefusedFragment);
                // Any other link relies on the request for progress alone.
                world.scheduler.is_event_thread_due[self.process] |= link.is_native();
                return None;
            }
            world.coverage.record_if(world.scheduler.is_on_event_thread(), Reached::FragmentFromEventThread);
            let length = range.len().min(world.network.max_fragment_length);
            Some(world.read_send(send.0, range.start..range.start + length))
        });
        let Some(data) = data else { return 0 };
        network::transmit(self, link, Kind::Fragment, [&header.encode(), data].concat());
        data.len()
    }

    fn start_read(&self, read: Read<Self>, region: &[u8]) {
        enter_link("start_read", read.link, |world| {
            assert!(world.receives[read.receive.0].is_plain, "receive {} is not plain", read.receive.0);
            world.coverage.record_if(world.scheduler.is_on_event_thread(), Reached::ReadOnEventThread);
        });
        let send = region.first_chunk().map(|&id| u32::from_le_bytes(id) as usize);
        network::start_read(self, PendingRead { read, send });
    }

    fn handle_finished_send(&self, _: &mut SimSend) {
        enter_platform("handle_finished_send", |_| ());
    }

    fn handle_finished_receive(&self, _: &mut SimReceive) {
        enter_platform("handle_finished_receive", |_| ());
    }

    fn complete_send(&self, send: SimSend, last_link: Option<SimLink>) {
        enter_platform("complete_send", |world| {
            let record = &world.sends[send.0];
            let link = world.network.get_link(self.process, record.selector.receiver);
            // The platform must know of a link that may still hold fragments.
            let has_streamed = record.is_rendezvous && record.read_length > 0;
            assert!(last_link == Some(link) || (last_link.is_none() && !has_streamed), "for {record:?}");
            world.end_send(send)
        });
        poll_in_completion(self);
    }

    fn complete_receive(&self, receive: SimReceive, status: Option<Status>) {
        let outcome = status.map_or(Outcome::Unreachable, Outcome::Received);
        enter_platform("complete_receive", |world| world.end_receive(receive, outcome));
        poll_in_completion(self);
    }
}
