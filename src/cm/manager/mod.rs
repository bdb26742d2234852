//! The connection state machine: which connections to make, and the steps of each.

mod exploration;
mod failure;

use std::{
    collections::VecDeque,
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::{FxBuildHasher, FxHashMap};
use slotmap::SlotMap;

use super::{
    Action, ConnId, ConnectionError, Demand, Event, PathCache, PeerInfo, Route, Slot, Timer,
    connection::{Attempt, Connection, State},
    path_lookup::{PathLookup, PathStep},
    peer::{Attempts, Probe},
    reachability::{Reachability, RouteStatus},
    selection::{RouteTable, Scope, share_port},
    window::ConnectWindow,
};
use crate::{
    verbs::Status,
    wire::connection::{Address, ConnParams, ProcessId, Reply, Request, Secret},
};

/// More rails between two ranks would cost QPs and registrations, and use devices that are near neither.
pub const MAX_STRIPE_RAILS: usize = 4;
/// For how many times `connect_timeout` a route counts as dead.
const DEAD_ROUTE_LIFETIME: u32 = 10;

#[derive(Default)]
struct Peer {
    demand: Demand,
    /// `None` until there is a demand.
    attempts: Option<Attempts>,
    connections: Vec<ConnId>,
    /// Whether it waits for a retry or for its turn.
    is_deferred: bool,
    /// How many route probes the next `Timer::Explore` may start. `None` if that timer is not set.
    probe_allowance: Option<u8>,
}

pub struct ConnectionManager {
    own: Arc<Address>,
    primary_queue: usize,
    connect_timeout: Duration,
    peers: FxHashMap<ProcessId, Peer>,
    connections: SlotMap<ConnId, Connection>,
    window: ConnectWindow,
    waiting_peers: VecDeque<ProcessId>,
    reachability: Reachability,
    route_probe_count: usize,
    paths: PathCache,
    actions: VecDeque<Action>,
}

impl ConnectionManager {
    pub fn new(own: Address, primary_queue: usize, connect_timeout: Duration, paths: PathCache) -> Self {
        Self {
            own: Arc::new(own),
            primary_queue,
            connect_timeout,
            peers: FxHashMap::default(),
            connections: SlotMap::default(),
            window: ConnectWindow::default(),
            waiting_peers: VecDeque::new(),
            reachability: Reachability::new(connect_timeout.saturating_mul(DEAD_ROUTE_LIFETIME)),
            route_probe_count: 0,
            paths,
            actions: VecDeque::new(),
        }
    }

    /// To be called after every input, until it returns `None`.
    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        while self.actions.is_empty() && !self.window.is_full() {
            let peer = self.waiting_peers.pop_front()?;
            self.handle_timer(now, Timer::Retry(peer));
        }
        self.actions.pop_front()
    }

    pub fn set_demand(&mut self, now: Instant, info: &Arc<PeerInfo>, demand: Demand) {
        let peer = self.peers.entry(info.id).or_default();
        if demand != Demand::default() {
            peer.attempts
                .get_or_insert_with(|| Attempts::new(RouteTable::new(self.own.clone(), info.clone())));
        }
        peer.demand = demand;
        self.start_connects(now, info.id);
    }

    /// Closes the peer's connections, and forgets it.
    pub fn remove_peer(&mut self, peer: ProcessId) {
        if self.peers.contains_key(&peer) {
            self.close_matching(peer, |_| true);
            self.peers.remove(&peer);
        }
    }

    /// LIDs may have changed, and dead routes may work.
    pub fn handle_port_event(&mut self) {
        self.paths.clear();
        self.reachability.forget_errors();
    }

    /// For an authenticated request. `None` if it is to be rejected as a duplicate.
    pub fn handle_request(&mut self, now: Instant, slot: Slot, request: &Request) -> Option<ConnId> {
        let rails = [slot.rail as u8, request.rail];
        self.peers.entry(slot.peer).or_default();
        let is_rival = |other: &Connection| {
            other.slot.queue_index == slot.queue_index
                && other.state != State::FinishingQuery
                && (!request.is_stripe || share_port(other.rails, rails))
        };
        let prevails = |other: &Connection| match other.state {
            _ if other.probe().is_some() => false,
            State::ResolvingAddress | State::ResolvingRoute | State::FinishingQuery => false,
            // A simultaneous connect: both sides let the higher id win, unless its request cannot arrive.
            State::Requested | State::RequestTimedOut => {
                self.own.id > request.from && self.get_route_status(now, other) != RouteStatus::Dead
            }
            State::Accepted | State::AcceptTimedOut => {
                request.attempt.wrapping_sub(other.attempt_number) as i16 <= 0
            }
            State::Established => true,
        };
        if self.get_connections(slot.peer).any(|(_, other)| is_rival(other) && prevails(other)) {
            return None;
        }
        while let Some(id) = self.find_connection(slot.peer, is_rival) {
            if self.connections[id].path.as_ref().is_some_and(|path| path.is_querying()) {
                self.connections[id].state = State::FinishingQuery;
                self.leave_window(id);
            } else {
                self.close(id, Some(ConnectionError::Disconnected));
            }
        }
        let id = self.insert(Connection {
            slot,
            rails,
            state: State::Accepted,
            attempt: None,
            attempt_number: request.attempt,
            is_in_window: false,
            path: None,
            start: now,
            step_start: now,
            timeout: self.get_attempt_timeout(),
        });
        self.actions.push_back(Action::Accept { id, remote: request.params });
        Some(id)
    }

    pub fn handle_event(&mut self, now: Instant, id: ConnId, event: Event) {
        let Some(connection) = self.connections.get_mut(id) else { return };
        match (event, connection.state) {
            (Event::AddressResolved(key), State::ResolvingAddress) => {
                let random = FxBuildHasher.hash_one((self.own.id, id));
                connection.path = key.map(|key| Box::new(PathLookup::new(&self.paths, key, random)));
                (connection.state, connection.step_start) = (State::ResolvingRoute, now);
                self.resolve_route(now, id);
            }
            (Event::RouteResolved(record), State::ResolvingRoute) => {
                connection.path.iter_mut().for_each(|path| path.finish(&self.paths, record));
                (connection.state, connection.step_start) = (State::Requested, now);
                self.send_request(id);
            }
            (Event::RouteResolved(record), State::FinishingQuery) => {
                connection.path.iter_mut().for_each(|path| path.finish(&self.paths, record));
                self.close(id, None);
            }
            (Event::Established(reply), State::Requested | State::RequestTimedOut) => {
                match Reply::decode(&reply) {
                    Some(Reply::Accepted(remote)) if connection.probe().is_none() => {
                        self.actions.push_back(Action::Establish { id, remote })
                    }
                    _ => self.handle_failure(now, id, ConnectionError::InvalidReply),
                }
            }
            (Event::Established(_), State::Accepted | State::AcceptTimedOut) => {
                self.actions.push_back(Action::Confirm { id })
            }
            (Event::Rejected(reply), State::Requested | State::RequestTimedOut) => {
                self.handle_rejection(now, id, Reply::decode(&reply))
            }
            (Event::Rejected(_), _) => self.handle_failure(now, id, ConnectionError::Disconnected),
            // On iWARP a rejection also flushes the receives. Its event follows, with the reason.
            (
                Event::Failed(ConnectionError::Completion(Status::FLUSHED)),
                State::Requested | State::RequestTimedOut,
            ) => {}
            (Event::Failed(error), _) => self.handle_failure(now, id, error),
            (Event::QpReady, _) => {
                (connection.state, connection.path) = (State::Established, None);
                let peer = connection.slot.peer;
                self.leave_window(id);
                self.window.grow();
                if let Some(route) = self.find_route(&self.connections[id]) {
                    self.reachability.record_answer(&route);
                }
                self.get_peer(peer).attempts.iter_mut().for_each(Attempts::record_success);
                self.start_connects(now, peer);
            }
            _ => {}
        }
    }

    /// Whether `timer` would act on the lack of an event. The caller then delivers any that it has not yet read.
    pub fn is_awaiting_event(&self, timer: Timer) -> bool {
        let is_pending =
            |id: &ConnId| self.connections.get(*id).is_some_and(|other| other.state != State::Established);
        match timer {
            Timer::Attempt(id) => is_pending(&id),
            Timer::Explore(peer) => {
                self.peers.get(&peer).is_some_and(|peer| peer.connections.iter().any(is_pending))
            }
            Timer::Retry(_) | Timer::PollPath(_) => false,
        }
    }

    pub fn handle_timer(&mut self, now: Instant, timer: Timer) {
        match timer {
            Timer::Retry(peer) if let Some(entry) = self.peers.get_mut(&peer) => {
                entry.is_deferred = false;
                self.start_connects(now, peer);
            }
            Timer::Explore(peer) if self.peers.contains_key(&peer) => self.explore(now, peer),
            Timer::PollPath(id) if self.connections.contains_key(id) => self.resolve_route(now, id),
            Timer::Attempt(id) if let Some(connection) = self.connections.get_mut(id) => {
                let Connection { slot, step_start, timeout, .. } = *connection;
                if connection.state == State::Accepted {
                    connection.state = State::AcceptTimedOut;
                    self.start_connects(now, slot.peer);
                } else if connection.state == State::FinishingQuery {
                    self.close(id, None);
                } else if connection.is_connecting() && now < step_start + timeout {
                    self.set_timer(step_start + timeout - now, timer);
                } else if connection.is_connecting() {
                    self.handle_timeout(now, id);
                }
            }
            _ => {}
        }
    }

    /// A few attempts fit into `connect_timeout`.
    fn get_attempt_timeout(&self) -> Duration {
        self.connect_timeout / 4
    }

    fn set_timer(&mut self, delay: Duration, timer: Timer) {
        self.actions.push_back(Action::SetTimer { delay, timer });
    }

    fn get_peer(&mut self, peer: ProcessId) -> &mut Peer {
        self.peers.get_mut(&peer).expect("a peer outlives its connections")
    }

    fn get_attempts(&mut self, peer: ProcessId) -> &mut Attempts {
        self.get_peer(peer).attempts.as_mut().expect("an active connect follows a demand")
    }

    fn get_routes(&self, peer: ProcessId) -> &RouteTable {
        &self.peers[&peer].attempts.as_ref().expect("an active connect follows a demand").routes
    }

    /// `None` on the passive side.
    fn find_route(&self, connection: &Connection) -> Option<Route> {
        connection.attempt.map(|attempt| self.get_routes(connection.slot.peer).get_route(attempt.route_index))
    }

    fn get_route_status(&self, now: Instant, connection: &Connection) -> RouteStatus {
        self.find_route(connection)
            .map_or(RouteStatus::Alive, |route| self.reachability.get_status(now, &route))
    }

    fn get_connections(&self, peer: ProcessId) -> impl Iterator<Item = (ConnId, &Connection)> + Clone {
        self.peers[&peer].connections.iter().map(|&id| (id, &self.connections[id]))
    }

    fn find_connection(&self, peer: ProcessId, is_match: impl Fn(&Connection) -> bool) -> Option<ConnId> {
        self.get_connections(peer).find(|(_, other)| is_match(other)).map(|(id, _)| id)
    }

    /// The bits of the queues that are in demand, and have no connection that `is_match` accepts.
    fn find_queues_without(&self, peer: ProcessId, is_match: impl Fn(&Connection) -> bool) -> u32 {
        let matching = self.get_connections(peer).filter(|(_, other)| is_match(other));
        matching
            .fold(self.peers[&peer].demand.queues, |bits, (_, other)| bits & !(1 << other.slot.queue_index))
    }

    fn get_missing_queues(&self, peer: ProcessId) -> u32 {
        self.find_queues_without(peer, |other| other.state == State::Established)
    }

    fn insert(&mut self, connection: Connection) -> ConnId {
        let (peer, timeout) = (connection.slot.peer, connection.timeout);
        let id = self.connections.insert(connection);
        self.get_peer(peer).connections.push(id);
        self.set_timer(timeout, Timer::Attempt(id));
        id
    }

    fn leave_window(&mut self, id: ConnId) {
        if std::mem::take(&mut self.connections[id].is_in_window) {
            self.window.release();
        }
    }

    fn close(&mut self, id: ConnId, error: Option<ConnectionError>) -> Connection {
        self.leave_window(id);
        let mut connection = self.connections.remove(id).expect("the caller has found it");
        connection.path.iter_mut().for_each(|path| path.finish(&self.paths, None));
        if let (Some(Probe::Route), Some(route)) = (connection.probe(), self.find_route(&connection)) {
            self.route_probe_count -= 1;
            self.reachability.end_probe(&route);
        }
        self.get_peer(connection.slot.peer).connections.retain(|&other| other != id);
        self.actions.push_back(Action::Close { id, error });
        connection
    }

    fn close_matching(&mut self, peer: ProcessId, is_match: impl Fn(&Connection) -> bool) {
        while let Some(id) = self.find_connection(peer, &is_match) {
            self.close(id, None);
        }
    }

    /// Starts whatever is in demand and not under way. It can be called at any time.
    fn start_connects(&mut self, now: Instant, peer: ProcessId) {
        while let Some((queue_index, is_stripe)) = self.find_unserved_demand(peer) {
            if self.window.is_full() {
                self.get_peer(peer).is_deferred = true;
                return self.waiting_peers.push_back(peer);
            }
            let attempt = if let Some((route_index, probe)) = self.get_attempts(peer).take_probe() {
                Attempt { route_index, probe: Some(probe), is_stripe }
            } else {
                let Some((route_index, status)) = self.choose_route(now, peer, is_stripe) else { return };
                self.close_matching(peer, |other| {
                    (other.slot.queue_index, other.state) == (queue_index, State::RequestTimedOut)
                });
                if status != RouteStatus::Alive {
                    self.schedule_exploration(peer);
                }
                Attempt { route_index, probe: None, is_stripe }
            };
            self.start_attempt(now, peer, queue_index, attempt);
        }
    }

    /// A queue, and whether it is to get a further rail. Those are added one at a time, each on ports that are free.
    fn find_unserved_demand(&self, peer: ProcessId) -> Option<(usize, bool)> {
        let Peer { demand, attempts: Some(_), is_deferred: false, .. } = &self.peers[&peer] else {
            return None;
        };
        let unserved = self.find_queues_without(peer, Connection::serves_queue);
        if unserved != 0 {
            return Some((unserved.trailing_zeros() as usize, false));
        }
        let primaries = self.get_connections(peer).map(|(_, other)| other);
        let mut primaries =
            primaries.filter(|other| other.slot.queue_index == self.primary_queue && other.serves_queue());
        let needs_stripe = demand.all_rails
            && (1..MAX_STRIPE_RAILS).contains(&primaries.clone().count())
            && primaries.all(|other| other.state == State::Established);
        needs_stripe.then_some((self.primary_queue, true))
    }

    fn get_scope(&self, peer: ProcessId, is_stripe: bool) -> Scope {
        let is_in_use = |other: &&Connection| {
            other.slot.queue_index == self.primary_queue && other.state == State::Established
        };
        let used = self.get_connections(peer).map(|(_, other)| other).filter(is_in_use);
        if is_stripe { Scope::Stripe(used.map(|other| other.rails).collect()) } else { Scope::Primary }
    }

    fn choose_route(&self, now: Instant, peer: ProcessId, is_stripe: bool) -> Option<(usize, RouteStatus)> {
        let routes = self.get_routes(peer);
        routes.choose(&routes.list_eligible(now, &self.reachability, &self.get_scope(peer, is_stripe)))
    }

    fn start_attempt(&mut self, now: Instant, peer: ProcessId, queue_index: usize, attempt: Attempt) {
        let (base_timeout, stagger_delay) = (self.get_attempt_timeout(), self.get_stagger_delay());
        let attempts = self.get_attempts(peer);
        let (attempt_number, timeout) =
            (attempts.take_attempt_number(), attempts.get_timeout(attempt.probe, base_timeout));
        let (mut route, rails) =
            (attempts.routes.get_route(attempt.route_index), attempts.routes.get_rails(attempt.route_index));
        let is_in_window = attempt.probe != Some(Probe::Route);
        if is_in_window {
            self.window.acquire();
        } else {
            self.route_probe_count += 1;
            self.reachability.begin_probe(now, &route, stagger_delay);
        }
        if matches!(attempt.probe, Some(Probe::Host | Probe::Route)) {
            route.to.address = route.to.address.with_port(route.to.probe_port);
        }
        let slot = Slot { peer, rail: route.rail, queue_index };
        let id = self.insert(Connection {
            slot,
            rails,
            state: State::ResolvingAddress,
            attempt: Some(attempt),
            attempt_number,
            is_in_window,
            path: None,
            start: now,
            step_start: now,
            timeout,
        });
        self.actions.push_back(Action::ResolveAddress { id, slot, route, timeout: base_timeout });
    }

    fn resolve_route(&mut self, now: Instant, id: ConnId) {
        let timeout = self.get_attempt_timeout();
        let lookup = self.connections[id].path.as_mut();
        match lookup.map_or(PathStep::Query(timeout), |lookup| lookup.poll(&self.paths, now, timeout)) {
            PathStep::Use(record) => {
                self.actions.push_back(Action::ResolveRoute { id, timeout, path: Some(record) })
            }
            PathStep::Query(timeout) => {
                self.actions.push_back(Action::ResolveRoute { id, timeout, path: None })
            }
            PathStep::Wait(delay) => self.set_timer(delay, Timer::PollPath(id)),
        }
    }

    fn send_request(&mut self, id: ConnId) {
        let connection @ &Connection { slot, attempt, .. } = &self.connections[id];
        let request = Request {
            secret: connection
                .probe()
                .map_or_else(|| self.get_routes(slot.peer).info().secret, |_| Secret::default()),
            from: self.own.id,
            rail: connection.rails[0],
            is_stripe: attempt.is_some_and(|attempt| attempt.is_stripe),
            queue_index: slot.queue_index as u8,
            attempt: connection.attempt_number,
            params: ConnParams::default(),
        };
        self.actions.push_back(Action::Connect { id, request });
    }
}
