//! The rules of the connection manager that random schedules rarely reach, or do not check exactly.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::*;
use crate::{
    runtime::TimerQueue,
    verbs::{CmAddress, LinkKind, PathKey, PathRecord, Status},
    wire::connection::{Address, ConnParams, ListenAddress, Port, Reply, Request, Secret},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);
const OWN_ID: u64 = 100;
const PROBE_PORT: u16 = 2;

#[derive(Debug, Clone, Copy, PartialEq)]
enum RequestKind {
    Connect,
    ProcessProbe,
    HostProbe,
}
use RequestKind::*;

fn create_address(id: u64) -> Address {
    let address = CmAddress::Ip(([10, 0, 0, id as u8], 1).into());
    let addresses = vec![ListenAddress { address, prefix_len: 24, probe_port: PROBE_PORT }];
    Address {
        id,
        secret: [1; 16],
        host: String::new(),
        queue_sizes: Vec::new(),
        has_large_message_queue: false,
        receive_queues: String::new(),
        ports: vec![Port { link: LinkKind::RoCE, subnet_prefix: 0, rate_mbps: None, addresses }],
    }
}

/// A manager whose addresses and routes resolve at once.
struct Fixture {
    manager: ConnectionManager,
    start: Instant,
    now: Instant,
    timers: TimerQueue<Timer>,
    /// With the time since the start.
    requests: Vec<(ConnId, RequestKind, Duration)>,
    host_probes: Vec<ConnId>,
    path_query_count: usize,
    /// With `is_final`.
    failures: Vec<(ConnectionError, bool)>,
}

impl Fixture {
    fn new(peers: impl IntoIterator<Item = u64>) -> Self {
        Self::with_queues(peers, 1)
    }

    /// `queues` has a bit for each receive queue to connect.
    fn with_queues(peers: impl IntoIterator<Item = u64>, queues: u32) -> Self {
        let (paths, now) = (PathCache::with_capacity(256), Instant::now());
        let manager = ConnectionManager::new(create_address(OWN_ID), 0, CONNECT_TIMEOUT, paths);
        let (timers, requests, host_probes, path_query_count, failures) = Default::default();
        let mut fixture =
            Self { manager, start: now, now, timers, requests, host_probes, path_query_count, failures };
        fixture.connect(peers, queues);
        fixture
    }

    fn connect(&mut self, peers: impl IntoIterator<Item = u64>, queues: u32) {
        for peer in peers {
            let info =
                PeerInfo::decode(&create_address(OWN_ID), &create_address(peer).encode(), false).unwrap();
            self.manager.set_demand(self.now, &Arc::new(info), Demand { queues, all_rails: false });
        }
        self.run_actions();
    }

    fn run_actions(&mut self) {
        while let Some(action) = self.manager.poll_action(self.now) {
            match action {
                Action::ResolveAddress { id, slot, route, .. } => {
                    self.host_probes.extend((route.to.address.port() == PROBE_PORT).then_some(id));
                    let key =
                        PathKey { gids: [[slot.peer as u8; 16]; 2], pkey: 0xffff, type_of_service: None };
                    self.manager.handle_event(self.now, id, Event::AddressResolved(Some(key)));
                }
                Action::ResolveRoute { id, path, .. } => {
                    self.path_query_count += usize::from(path.is_none());
                    self.manager.handle_event(self.now, id, Event::RouteResolved(Some(PathRecord([1; 8]))))
                }
                Action::Connect { id, request } => {
                    let probe = if self.host_probes.contains(&id) { HostProbe } else { ProcessProbe };
                    let kind = if request.secret == Secret::default() { probe } else { Connect };
                    self.requests.push((id, kind, self.now - self.start));
                }
                Action::SetTimer { delay, timer } => self.timers.insert(self.now + delay, timer),
                Action::ReportFailure { error, is_final, .. } => self.failures.push((error, is_final)),
                _ => {}
            }
        }
    }

    fn send_event(&mut self, request_index: usize, event: Event) {
        self.manager.handle_event(self.now, self.requests[request_index].0, event);
        self.run_actions();
    }

    /// Rejects the requests of the `rejected` kinds at once, and ignores the others.
    fn run_until(&mut self, elapsed: Duration, rejected: &[RequestKind]) {
        loop {
            let last = self.requests.len() - 1;
            if rejected.contains(&self.requests[last].1) {
                self.send_event(last, Event::Rejected(Vec::new()));
            }
            let Some(now) = self.timers.next_deadline().filter(|&time| time <= self.start + elapsed) else {
                return;
            };
            self.now = now;
            self.manager.handle_timer(now, self.timers.pop_expired(now).unwrap());
            self.run_actions();
        }
    }

    fn list_request_kinds(&self) -> Vec<RequestKind> {
        self.requests.iter().map(|&(_, kind, _)| kind).collect()
    }

    fn count_final_failures(&self) -> usize {
        self.failures.iter().filter(|(_, is_final)| *is_final).count()
    }
}

#[test]
fn an_unreachable_peer_fails_once_at_connect_timeout() {
    let mut fixture = Fixture::new([1]);
    fixture.run_until(CONNECT_TIMEOUT - Duration::from_millis(1), &[]);
    assert_eq!(fixture.count_final_failures(), 0);
    fixture.run_until(CONNECT_TIMEOUT, &[]);
    assert!(matches!(fixture.failures.last(), Some((ConnectionError::TimedOut(_), true))));
    fixture.run_until(CONNECT_TIMEOUT * 10, &[]);
    assert_eq!(fixture.list_request_kinds(), [Connect, ProcessProbe, HostProbe].repeat(2));
    assert_eq!(fixture.count_final_failures(), 1);
}

#[test]
fn concurrent_attempts_do_not_shorten_connect_timeout() {
    let mut fixture = Fixture::with_queues([1], 0b1111);
    fixture.run_until(CONNECT_TIMEOUT - Duration::from_millis(1), &[]);
    assert_eq!(fixture.count_final_failures(), 0);
    fixture.run_until(CONNECT_TIMEOUT * 2, &[]);
    assert_eq!(fixture.count_final_failures(), 1);
}

#[test]
fn a_stopped_peer_never_fails_and_gets_one_request_and_ever_fewer_probes() {
    let mut fixture = Fixture::new([1]);
    fixture.run_until(CONNECT_TIMEOUT * 10, &[HostProbe]);
    assert_eq!(fixture.count_final_failures(), 0);
    assert_eq!(fixture.list_request_kinds(), [vec![Connect], [ProcessProbe, HostProbe].repeat(5)].concat());
    let timeouts = fixture.requests.windows(2).filter(|pair| pair[1].1 == ProcessProbe);
    let timeouts: Vec<_> = timeouts.map(|pair| (pair[1].2 - pair[0].2).as_secs()).collect();
    assert_eq!(timeouts, [5, 10, 20, 40, 80]);
}

#[test]
fn a_running_peer_that_answers_only_probes_fails() {
    let mut fixture = Fixture::new([1]);
    fixture.run_until(CONNECT_TIMEOUT, &[ProcessProbe]);
    assert_eq!(fixture.count_final_failures(), 1);
    assert!(fixture.list_request_kinds().iter().eq([Connect, ProcessProbe].iter().cycle().take(7)));
}

#[test]
fn at_most_32_connects_are_active_and_each_that_ends_admits_another() {
    let mut fixture = Fixture::new(1..=40);
    assert_eq!(fixture.requests.len(), 32);
    fixture.send_event(0, Event::QpReady);
    assert_eq!(fixture.requests.len(), 33);
    fixture.send_event(1, Event::Rejected(Vec::new()));
    assert_eq!(fixture.requests.len(), 34);
    fixture.manager.remove_peer(3);
    fixture.run_actions();
    assert_eq!(fixture.requests.len(), 35);
}

#[test]
fn a_busy_peer_halves_the_window() {
    let mut fixture = Fixture::new([1]);
    fixture.run_until(CONNECT_TIMEOUT / 2, &[HostProbe]);
    assert_eq!(fixture.list_request_kinds(), [Connect, ProcessProbe, HostProbe]);
    fixture.connect(2..=40, 1);
    assert_eq!(fixture.requests.len(), 3 + 16);
}

#[test]
fn a_cached_path_on_which_the_host_is_silent_is_queried_again() {
    let mut fixture = Fixture::new([1]);
    fixture.run_until(CONNECT_TIMEOUT / 2 - Duration::from_millis(1), &[]);
    assert_eq!((fixture.requests.len(), fixture.path_query_count), (3, 1));
    fixture.run_until(CONNECT_TIMEOUT / 2, &[]);
    assert_eq!((fixture.requests.len(), fixture.path_query_count), (4, 2));
}

#[test]
fn the_higher_id_wins_a_simultaneous_connect() {
    for (peer, is_accepted) in [(OWN_ID - 1, false), (OWN_ID + 1, true)] {
        let Fixture { mut manager, now, .. } = Fixture::new([peer]);
        let params = ConnParams::default();
        let request = Request {
            secret: [1; 16],
            from: peer,
            rail: 0,
            is_stripe: false,
            queue_index: 0,
            attempt: 1,
            params,
        };
        let slot = Slot { peer, rail: 0, queue_index: 0 };
        assert_eq!(manager.handle_request(now, slot, &request).is_some(), is_accepted);
    }
}

#[test]
fn flushed_receives_do_not_hide_the_reason_of_a_rejection() {
    let mut fixture = Fixture::new([1]);
    fixture.send_event(0, Event::Failed(ConnectionError::Completion(Status::FLUSHED)));
    fixture.send_event(0, Event::Rejected(Reply::failed("no memory").encode()));
    assert!(
        matches!(&fixture.failures[..], [(ConnectionError::AcceptFailed(reason), false)] if reason == "no memory")
    );
}
