//! Carries out the managers' actions as rdmacm and the kernels would. Each rank reads its events in order.

use std::{
    hash::BuildHasher,
    sync::Arc,
    time::{Duration, Instant},
};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::administrator::Administrator;
use crate::{
    cm::{
        Action, ConnId, ConnectionError, ConnectionManager, Demand, Event, PathCache, PeerInfo, Route, Slot,
        Timer,
    },
    runtime::TimerQueue,
    verbs::{CmAddress, LinkKind, PathKey, PathRecord},
    wire::connection::{Address, ConnParams, ListenAddress, Port, Reply, Request},
};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const LATENCY: Duration = Duration::from_micros(20);
/// How often the kernel sends a path query within its timeout.
const QUERY_SEND_COUNT: u32 = 10;

/// What becomes of an attempt between two addresses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Link {
    Working,
    AddressError,
    SilentAddress,
    /// The SA knows no path.
    PathError,
    SilentRequest,
    /// Another port's kernel gets the request, and rejects it.
    WrongPort,
}

/// The fabric's answer for a source and a destination, without port numbers.
pub type Fabric = Box<dyn Fn([CmAddress; 2]) -> Link>;

pub struct Rank {
    manager: ConnectionManager,
    pub address: Address,
    /// Of the manager's connections, into `Network::ids`.
    ids: FxHashMap<ConnId, usize>,
    /// What one event costs its thread.
    pub service_time: Duration,
    pub busy_until: Instant,
}

/// One end of a connection.
#[derive(Clone, Copy)]
struct Id {
    rank: usize,
    rail: usize,
    connection: Option<ConnId>,
    peer: Option<usize>,
    is_closed: bool,
    is_established: bool,
}

enum Task {
    Event(usize, Event),
    Request(usize, Request),
    Timer(usize, Timer),
    SendQuery { id: usize, interval: Duration, sends_left: u32 },
    AnswerQuery(usize),
}

/// An established connection, with the active side first.
#[derive(Debug, Clone, Copy)]
pub struct Established {
    pub ranks: [usize; 2],
    pub addresses: [CmAddress; 2],
    pub time: Duration,
}

pub struct Network {
    pub ranks: Vec<Rank>,
    pub administrator: Administrator,
    pub established: Vec<Established>,
    /// The rank that has given up on a peer, and when.
    pub final_failures: Vec<(usize, Duration)>,
    /// Those with the secret, which cost their receiver a QP.
    pub request_count: usize,
    pub attempt_count: usize,
    fabric: Fabric,
    /// The rank and the rail.
    listeners: FxHashMap<CmAddress, (usize, usize)>,
    ids: Vec<Id>,
    /// Of the active sides that have no answer yet.
    routes: FxHashMap<usize, Route>,
    tasks: TimerQueue<Task>,
    start: Instant,
    now: Instant,
}

/// Each rank of a host has its own port numbers.
pub fn create_listen_address(address: CmAddress, prefix_len: u8, node_rank: usize) -> ListenAddress {
    let number = 2 * node_rank as u16 + 1;
    ListenAddress { address: address.with_port(number), prefix_len, probe_port: number + 1 }
}

fn get_addresses(route: &Route) -> [CmAddress; 2] {
    [route.from, route.to.address.with_port(0)]
}

/// As if each IP address had a GID of its own.
fn get_path_key(route: &Route) -> PathKey {
    let gids = get_addresses(route).map(|address| u128::from(FxBuildHasher.hash_one(address)).to_ne_bytes());
    PathKey { gids, pkey: 0xffff, type_of_service: None }
}

fn get_path(route: &Route) -> PathRecord {
    PathRecord([FxBuildHasher.hash_one(get_path_key(route)); 8])
}

fn create_error(name: &str) -> Event {
    Event::Failed(ConnectionError::CmEvent(name.into()))
}

impl Network {
    pub fn new(fabric: Fabric) -> Self {
        let (ranks, administrator, established, final_failures, listeners, ids, routes, tasks) =
            Default::default();
        let now = Instant::now();
        Self {
            ranks,
            administrator,
            established,
            final_failures,
            request_count: 0,
            attempt_count: 0,
            fabric,
            listeners,
            ids,
            routes,
            tasks,
            start: now,
            now,
        }
    }

    pub fn add_rank(&mut self, id: u64, ports: Vec<Port>, paths: PathCache) {
        for (rail, port) in ports.iter().enumerate() {
            self.listeners.extend(port.addresses.iter().map(|own| (own.address, (self.ranks.len(), rail))));
        }
        let (host, queue_sizes, receive_queues) = Default::default();
        let address = Address {
            id,
            secret: [1; 16],
            host,
            queue_sizes,
            has_large_message_queue: false,
            receive_queues,
            ports,
        };
        let manager = ConnectionManager::new(address.clone(), 0, CONNECT_TIMEOUT, paths);
        let service_time = Duration::from_micros(200);
        self.ranks.push(Rank {
            manager,
            address,
            ids: FxHashMap::default(),
            service_time,
            busy_until: self.now,
        });
    }

    /// `None` if `rank` has no route to `peer`.
    pub fn decode_peer(&self, rank: usize, peer: usize) -> Option<Arc<PeerInfo>> {
        PeerInfo::decode(&self.ranks[rank].address, &self.ranks[peer].address.encode(), true)
            .ok()
            .map(Arc::new)
    }

    pub fn connect(&mut self, rank: usize, peer: &Arc<PeerInfo>, all_rails: bool) {
        self.ranks[rank].manager.set_demand(self.now, peer, Demand { queues: 1, all_rails });
        self.run_actions(rank);
    }

    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.now - self.start
    }

    /// Until nothing is left to do, which must be within `timeout`.
    pub fn run(&mut self, timeout: Duration) {
        let deadline = self.now + timeout;
        while let Some(now) = self.tasks.next_deadline() {
            assert!(now <= deadline, "the managers are still active after {timeout:?}");
            self.now = now;
            let task = self.tasks.pop_expired(now).expect("it has a deadline");
            self.run_task(task);
        }
    }

    fn enqueue(&mut self, rank: usize, task: Task) {
        let Rank { busy_until, service_time, .. } = &mut self.ranks[rank];
        let time = (self.now + LATENCY).max(*busy_until);
        *busy_until = time + *service_time;
        self.tasks.insert(time, task);
    }

    fn push_event(&mut self, id: usize, event: Event) {
        self.enqueue(self.ids[id].rank, Task::Event(id, event));
    }

    fn send_to_peer(&mut self, id: usize, event: Event) {
        if let Some(peer) = self.ids[id].peer.filter(|&peer| !self.ids[peer].is_closed) {
            self.push_event(peer, event);
        }
    }

    fn create_id(&mut self, rank: usize, rail: usize, peer: Option<usize>) -> usize {
        self.ids.push(Id { rank, rail, connection: None, peer, is_closed: false, is_established: false });
        self.ids.len() - 1
    }

    fn bind_id(&mut self, id: usize, connection: ConnId) {
        self.ids[id].connection = Some(connection);
        self.ranks[self.ids[id].rank].ids.insert(connection, id);
    }

    fn close_id(&mut self, id: usize, private_data: Vec<u8>) {
        assert!(!self.ids[id].is_established, "an established connection is closed");
        self.ids[id].is_closed = true;
        self.routes.remove(&id);
        self.send_to_peer(id, Event::Rejected(private_data));
    }

    fn get_link(&self, id: usize) -> Link {
        (self.fabric)(get_addresses(&self.routes[&id]))
    }

    fn is_infiniband(&self, id: usize) -> bool {
        self.ranks[self.ids[id].rank].address.ports[self.ids[id].rail].link == LinkKind::InfiniBand
    }

    fn run_task(&mut self, task: Task) {
        let now = self.now;
        match task {
            Task::Event(id, _) | Task::SendQuery { id, .. } | Task::AnswerQuery(id)
                if self.ids[id].is_closed => {}
            Task::Event(id, event) => {
                let Id { rank, connection, .. } = self.ids[id];
                self.ranks[rank].manager.handle_event(
                    now,
                    connection.expect("its request came first"),
                    event,
                );
                self.run_actions(rank);
            }
            Task::Request(id, request) => self.read_request(id, &request),
            // The event thread first reads what is in its channel.
            Task::Timer(rank, timer)
                if self.ranks[rank].busy_until > now && self.ranks[rank].manager.is_awaiting_event(timer) =>
            {
                self.tasks.insert(self.ranks[rank].busy_until, task)
            }
            Task::Timer(rank, timer) => {
                self.ranks[rank].manager.handle_timer(now, timer);
                self.run_actions(rank);
            }
            Task::SendQuery { id, sends_left: 0, .. } => self.push_event(id, create_error("ROUTE_ERROR")),
            Task::SendQuery { id, interval, sends_left } => match self.administrator.receive_query(now) {
                Some(time) => self.tasks.insert(time, Task::AnswerQuery(id)),
                None => self
                    .tasks
                    .insert(now + interval, Task::SendQuery { id, interval, sends_left: sends_left - 1 }),
            },
            Task::AnswerQuery(id) if self.get_link(id) == Link::PathError => {
                self.push_event(id, create_error("ROUTE_ERROR"))
            }
            Task::AnswerQuery(id) => {
                self.push_event(id, Event::RouteResolved(Some(get_path(&self.routes[&id]))))
            }
        }
    }

    fn send_request(&mut self, id: usize, request: Request) {
        match (self.get_link(id), self.listeners.get(&self.routes[&id].to.address)) {
            (Link::Working, Some(&(rank, rail))) => {
                let passive = self.create_id(rank, rail, Some(id));
                self.ids[id].peer = Some(passive);
                self.enqueue(rank, Task::Request(passive, request));
            }
            (Link::Working | Link::WrongPort, _) => self.push_event(id, Event::Rejected(Vec::new())),
            _ => {}
        }
    }

    fn read_request(&mut self, id: usize, request: &Request) {
        let Id { rank, rail, .. } = self.ids[id];
        if request.secret != self.ranks[rank].address.secret {
            return self.close_id(id, Vec::new());
        }
        self.request_count += 1;
        let slot = Slot { peer: request.from, rail, queue_index: 0 };
        match self.ranks[rank].manager.handle_request(self.now, slot, request) {
            Some(connection) => self.bind_id(id, connection),
            None => self.close_id(id, Reply::Duplicate.encode()),
        }
        self.run_actions(rank);
    }

    fn run_actions(&mut self, rank: usize) {
        while let Some(action) = self.ranks[rank].manager.poll_action(self.now) {
            self.run_action(rank, action);
        }
    }

    fn run_action(&mut self, rank: usize, action: Action) {
        let (now, ids) = (self.now, &self.ranks[rank].ids);
        match action {
            Action::ResolveAddress { id: connection, route, .. } => {
                let id = self.create_id(rank, route.rail, None);
                self.bind_id(id, connection);
                self.routes.insert(id, route);
                self.attempt_count += 1;
                match self.get_link(id) {
                    Link::SilentAddress => {}
                    Link::AddressError => self.push_event(id, create_error("ADDR_ERROR")),
                    _ => self.push_event(
                        id,
                        Event::AddressResolved(self.is_infiniband(id).then(|| get_path_key(&route))),
                    ),
                }
            }
            Action::ResolveRoute { id, timeout, path: None } if self.is_infiniband(ids[&id]) => {
                let interval = timeout / QUERY_SEND_COUNT;
                self.run_task(Task::SendQuery { id: ids[&id], interval, sends_left: QUERY_SEND_COUNT });
            }
            Action::ResolveRoute { id, path, .. } => {
                assert!(
                    path.is_none_or(|path| path == get_path(&self.routes[&ids[&id]])),
                    "a cached path is wrong"
                );
                self.push_event(ids[&id], Event::RouteResolved(path));
            }
            Action::Connect { id, request } => self.send_request(ids[&id], request),
            Action::Accept { id, .. } => {
                let params = ConnParams { credits: 8, rate_100_mbps: 1, ..ConnParams::default() };
                self.send_to_peer(ids[&id], Event::Established(Reply::Accepted(params).encode()));
            }
            Action::Establish { id: connection, .. } | Action::Confirm { id: connection } => {
                let id = ids[&connection];
                self.ids[id].is_established = true;
                if let Some(route) = self.routes.remove(&id) {
                    let peer = self.ids[self.ids[id].peer.expect("it has replied")];
                    assert!(!peer.is_closed, "a connection is established with one end closed");
                    let (ranks, addresses) = ([rank, peer.rank], get_addresses(&route));
                    self.established.push(Established { ranks, addresses, time: self.elapsed() });
                    self.send_to_peer(id, Event::Established(Vec::new()));
                }
                self.ranks[rank].manager.handle_event(now, connection, Event::QpReady);
            }
            Action::Close { id, .. } => self.close_id(ids[&id], Vec::new()),
            Action::ReportFailure { is_final, .. } => {
                self.final_failures.extend(is_final.then_some((rank, now - self.start)))
            }
            Action::SetTimer { delay, timer } => self.tasks.insert(now + delay, Task::Timer(rank, timer)),
            Action::DisableQueue { .. } => unreachable!("there is only one queue"),
        }
    }
}
