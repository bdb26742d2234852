//! What a connection does when a packet arrives, or fails to.

use std::time::Duration;

use btl_verbs_soft_core::fabric::fault::{Action, Fault};
use btl_verbs_soft_core::shared::{Address, Counter, IdKey, Message, Offer, Packet, ProcessKey, Step};
use libc::{ECONNREFUSED, ECONNRESET, ETIMEDOUT};

use super::channel::Notice;
use super::{Connection, Connections, State};
use crate::adapter::Adapter;
use crate::faults;
use crate::sys::*;

const REPEAT_INTERVAL: Duration = Duration::from_millis(50);
const TIMEWAIT: Duration = Duration::from_secs(1);

// InfiniBand's reasons for a rejection.
const NOBODY_LISTENS: i32 = 8;
pub const REJECTED_BY_PROGRAM: i32 = 28;

/// What a fault calls the step.
fn name(step: Step) -> Option<&'static str> {
    Some(match step {
        Step::Address { .. } => "address",
        Step::Route { .. } => "route",
        Step::Request { .. } => "request",
        Step::Reply => "reply",
        Step::Ready => "ready",
        Step::Disconnect => "disconnect",
        _ => return None,
    })
}

fn bare(from: IdKey, to: IdKey, step: Step) -> Packet {
    Packet { from, to, step, offer: Offer::NONE }
}

/// What the sender of a packet gets if its addressee does not exist.
fn bounce(packet: &Packet) -> Option<Packet> {
    let step = match packet.step {
        Step::Request { .. } => Step::Reject { reason: NOBODY_LISTENS },
        Step::Reply | Step::Disconnect => Step::Gone,
        _ => return None,
    };
    Some(bare(packet.to, packet.from, step))
}

impl Adapter {
    fn post_packet(&self, packet: Packet) {
        if !self.segment.send(packet.to.process, Message::Connection(packet)) {
            bounce(&packet).inspect(|&back| self.post_packet(back));
        }
    }

    pub fn receive_packet(&'static self, packet: Packet) {
        let card = self.connections.lock().addressee(&packet).and_then(|connection| connection.card());
        match name(packet.step).and_then(|step| self.admit(step, card).ok()?) {
            Some(fault) => self.disturb(packet, fault),
            None => self.cross_link(packet, self.view.fabric.cm_timeout()),
        }
    }

    fn disturb(&'static self, packet: Packet, fault: &Fault) {
        let (from, to, wait) =
            (packet.from, packet.to, faults::duration(fault).unwrap_or(self.view.fabric.cm_timeout()));
        match (fault.action, packet.step) {
            (Action::Delay, _) => {
                self.later(wait, move || self.cross_link(packet, self.view.fabric.cm_timeout()))
            }
            (Action::Lose, _) => self.later(wait, move || self.give_up(packet, ETIMEDOUT)),
            (_, Step::Address { .. } | Step::Route { .. }) => self.give_up(packet, libc::EHOSTUNREACH),
            (_, step) => {
                let rejection = Step::Reject { reason: REJECTED_BY_PROGRAM };
                self.post_packet(bare(to, from, rejection));
                if !matches!(step, Step::Request { .. }) {
                    self.post_packet(bare(from, to, rejection));
                }
            }
        }
    }

    /// Delivers the packet once both ports are up, if that happens within `patience`.
    fn cross_link(&'static self, packet: Packet, patience: Duration) {
        let mut connections = self.connections.lock();
        let ends = match packet.step {
            Step::Request { source, target, .. } => Some((source, target)),
            Step::Route { .. } | Step::Reply | Step::Ready => {
                connections.addressee(&packet).and_then(|connection| connection.local.zip(connection.remote))
            }
            _ => None,
        };
        let is_up = |index| self.view.fabric.ports().nth(index).is_none_or(|port| self.view.is_up(port));
        if ends.is_none_or(|(one, other)| is_up(one.port) && is_up(other.port)) {
            return connections.deliver(self, packet);
        }
        drop(connections);
        match patience.checked_sub(REPEAT_INTERVAL) {
            Some(left) => self.later(REPEAT_INTERVAL, move || self.cross_link(packet, left)),
            None => self.give_up(packet, ETIMEDOUT),
        }
    }

    /// Tells whoever waits for the packet, or for its answer, that it will not come.
    fn give_up(&'static self, packet: Packet, error: i32) {
        let deliver = |step| self.connections.lock().deliver(self, Packet { step, ..packet });
        match packet.step {
            Step::Address { .. } => deliver(Step::Address { error }),
            Step::Route { .. } => deliver(Step::Route { error }),
            Step::Ready => deliver(Step::Timeout),
            step => {
                if matches!(step, Step::Reply) {
                    deliver(Step::Timeout);
                }
                self.post_packet(bare(packet.to, packet.from, Step::Timeout));
            }
        }
    }
}

impl Connections {
    fn addressee(&mut self, packet: &Packet) -> Option<&mut Connection> {
        match packet.to.serial {
            0 => self.by_serial.values_mut().find(|connection| connection.peer == packet.from),
            serial => self.by_serial.get_mut(&serial),
        }
    }

    fn deliver(&mut self, adapter: &'static Adapter, packet: Packet) {
        let taken = match packet.step {
            Step::Request { .. } => self.take_request(adapter, &packet),
            _ => self.addressee(&packet).map(|connection| connection.take(packet)),
        };
        if taken.is_none() {
            bounce(&packet).inspect(|&back| adapter.post_packet(back));
        }
    }

    fn take_request(&mut self, adapter: &'static Adapter, packet: &Packet) -> Option<()> {
        let Step::Request { source, target, tos, ack_timeout, mtu, sl } = packet.step else { return None };
        let listener = self.addressee(packet).filter(|listener| listener.state == State::Listening)?;
        let (id, channel, own_tos) = (listener.id.clone(), listener.channel.clone(), listener.tos);
        let port = adapter.view.fabric.ports().nth(target.port)?;
        let pkey = match target.address {
            Address::Ip(ip) => adapter.view.fabric.port_with(ip).map_or(listener.pkey, |(_, pkey)| pkey),
            Address::Ib { pkey, .. } => pkey,
        };
        self.devices.context(adapter, port.card).ok()?;
        let (new, devices) = self.create(adapter, Some(channel), id.public.get().context).ok()?;
        new.attach(devices, port, pkey).ok()?;
        (new.local, new.remote, new.peer) = (Some(target), Some(source), packet.from);
        (new.tos, new.ack_timeout) = (own_tos.or(Some(tos)), Some(ack_timeout));
        (new.state, new.is_passive) = (State::RequestReceived, true);
        new.agree(packet.offer);
        new.show_addresses();
        new.store_path(ibv_sa_path_rec { mtu, sl, ..new.compute_path() });
        let kind = RDMA_CM_EVENT_CONNECT_REQUEST;
        new.channel.push(Notice {
            id: new.id.clone(),
            listener: Some(id),
            kind,
            status: 0,
            offer: packet.offer,
        });
        Some(())
    }

    /// What librdmacm does to an id's own queue pair as it hands over an event.
    pub(super) fn prepare_for_program(&mut self, notice: &mut Notice) {
        let Some(connection) = self.by_serial.get_mut(&notice.id.serial) else { return };
        match notice.kind {
            RDMA_CM_EVENT_CONNECT_RESPONSE if connection.own_queue_pair().is_some() => {
                (notice.kind, notice.status) = match connection.confirm() {
                    Ok(()) => (RDMA_CM_EVENT_ESTABLISHED, 0),
                    Err(_) => (RDMA_CM_EVENT_CONNECT_ERROR, -1),
                };
            }
            RDMA_CM_EVENT_REJECTED => _ = connection.own_queue_pair().inspect(|qp| qp.halt()),
            _ => {}
        }
    }

    pub fn lose_process(&mut self, process: ProcessKey) {
        for connection in self.by_serial.values_mut().filter(|connection| connection.peer.process == process)
        {
            connection.take(bare(connection.peer, connection.key(), Step::Gone));
        }
    }

    /// An iWARP connection ends with its queue pair.
    pub fn lose_queue_pair(&mut self, number: u32) {
        let is_its =
            |c: &&mut Connection| c.ours.qp == number && c.state == State::Established && c.is_iwarp();
        self.by_serial.values_mut().filter(is_its).for_each(Connection::close_stream);
    }
}

impl Connection {
    pub(super) fn tell_peer(&self, step: Step, offer: Offer) {
        self.adapter.post_packet(Packet { from: self.key(), to: self.peer, step, offer });
    }

    pub(super) fn tell_self(&self, step: Step) {
        self.adapter.post_packet(bare(self.key(), self.key(), step));
    }

    pub(super) fn tell_self_later(&self, delay: Duration, step: Step) {
        let (adapter, packet) = (self.adapter, bare(self.key(), self.key(), step));
        adapter.later(delay, move || adapter.post_packet(packet));
    }

    fn agree(&mut self, theirs: Offer) {
        (self.ours.responder_resources, self.ours.initiator_depth) =
            (theirs.initiator_depth, theirs.responder_resources);
        self.theirs = theirs;
    }

    pub(super) fn enter(&mut self, state: State, event: rdma_cm_event_type, status: i32) {
        self.state = state;
        self.report(event, status, Offer::NONE);
    }

    pub(super) fn enter_established(&mut self) {
        self.state = State::Established;
        self.adapter.count(Counter::Connections, 1);
    }

    pub(super) fn establish(&mut self, offer: Offer) {
        self.enter_established();
        self.report(RDMA_CM_EVENT_ESTABLISHED, 0, offer);
    }

    pub(super) fn enter_timewait(&mut self) {
        self.state = State::Closed;
        self.tell_self_later(TIMEWAIT, Step::TimewaitExit);
    }

    pub(super) fn close_stream(&mut self) {
        self.halt_queue_pair();
        self.tell_peer(Step::Gone, Offer::NONE);
        self.enter(State::Closed, RDMA_CM_EVENT_DISCONNECTED, 0);
    }

    /// Its id is being destroyed.
    pub(super) fn abandon(&mut self) {
        if self.is_iwarp() && self.state == State::Established {
            self.halt_queue_pair();
        }
        if (State::RequestSent..State::Closed).contains(&self.state) {
            self.tell_peer(Step::Gone, Offer::NONE);
        }
    }

    fn take(&mut self, packet: Packet) {
        use State::*;
        match (self.state, packet.step) {
            (ResolvingAddress, Step::Address { error: 0 }) => {
                self.enter(AddressResolved, RDMA_CM_EVENT_ADDR_RESOLVED, 0);
            }
            (ResolvingAddress, Step::Address { error }) => {
                self.enter(Bound, RDMA_CM_EVENT_ADDR_ERROR, -error)
            }
            (ResolvingRoute, Step::Route { error: 0 }) => self.enter_route_resolved(self.compute_path()),
            (ResolvingRoute, Step::Route { error }) => {
                self.enter(AddressResolved, RDMA_CM_EVENT_ROUTE_ERROR, -error)
            }
            (RequestSent, Step::Reply) => self.take_reply(packet),
            (Closed, Step::Reply) => self.adapter.post_packet(bare(self.key(), packet.from, Step::Gone)),
            (ReplySent, Step::Ready) => self.establish(Offer::NONE),
            (RequestSent | ReplySent, Step::Timeout) => {
                self.tell_peer(Step::Gone, Offer::NONE);
                self.enter(Closed, RDMA_CM_EVENT_UNREACHABLE, -ETIMEDOUT);
            }
            (RequestReceived, Step::Gone) if self.is_iwarp() => self.state = Closed,
            (RequestSent | RequestReceived | ReplySent | ReplyReceived, Step::Gone) => {
                self.take_rejection(REJECTED_BY_PROGRAM, Offer::NONE);
            }
            (Established, Step::Gone | Step::Reject { .. }) if self.is_iwarp() => self.close_stream(),
            (
                RequestSent | RequestReceived | ReplySent | ReplyReceived | Established,
                Step::Reject { reason },
            ) => {
                self.take_rejection(reason, packet.offer);
            }
            (ReplySent | Established, Step::Disconnect) | (Established, Step::Gone) => {
                self.enter(DisconnectReceived, RDMA_CM_EVENT_DISCONNECTED, 0);
            }
            (DisconnectSent, step @ (Step::Disconnect | Step::Gone | Step::Timeout)) => {
                let status = if matches!(step, Step::Timeout) { -ETIMEDOUT } else { 0 };
                self.report(RDMA_CM_EVENT_DISCONNECTED, status, Offer::NONE);
                self.enter_timewait();
            }
            (Closed, Step::TimewaitExit) => self.report(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0, Offer::NONE),
            _ => {}
        }
    }

    fn take_reply(&mut self, packet: Packet) {
        self.peer = packet.from;
        self.agree(packet.offer);
        if !self.is_iwarp() {
            self.state = State::ReplyReceived;
            self.report(RDMA_CM_EVENT_CONNECT_RESPONSE, 0, packet.offer);
        } else if let Err(errno) = self.bring_up() {
            self.tell_peer(Step::Gone, Offer::NONE);
            self.enter(State::Closed, RDMA_CM_EVENT_CONNECT_ERROR, -errno);
        } else {
            self.establish(packet.offer);
        }
    }

    fn take_rejection(&mut self, reason: i32, offer: Offer) {
        let errno = if reason == NOBODY_LISTENS { ECONNREFUSED } else { ECONNRESET };
        let offer = if offer.private_len == 0 { self.padded_rejection() } else { offer };
        self.state = State::Closed;
        self.report(RDMA_CM_EVENT_REJECTED, if self.is_iwarp() { -errno } else { reason }, offer);
    }
}
