//! What the connection manager knows of one peer: its address, and how the attempts to connect have gone.

use std::time::{Duration, Instant};

use super::{AddPeerError, routes::has_candidate, selection::RouteTable};
use crate::wire::connection::{Address, DecodeError, Port, ProcessId, Secret};

const MAX_TIMEOUT_DOUBLINGS: u32 = 12;
const MIN_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// The address of a peer to which there is a route.
pub struct PeerInfo {
    pub id: ProcessId,
    pub host: Box<str>,
    pub has_large_message_queue: bool,
    pub(super) secret: Secret,
    pub(super) ports: Box<[Port]>,
    pub(super) allows_routed: bool,
}

impl PeerInfo {
    pub fn decode(own: &Address, address: &[u8], allows_routed: bool) -> Result<Self, AddPeerError> {
        let address = Address::decode(address).map_err(|error| match error {
            DecodeError::Version(version) => AddPeerError::Version(version),
            DecodeError::Damaged => AddPeerError::DamagedAddress,
        })?;
        let Address { id, secret, host, has_large_message_queue, ports, .. } = address;
        if !has_candidate([&own.ports, &ports], allows_routed) {
            return Err(AddPeerError::NoRoute { peer_host: host });
        }
        if address.queue_sizes != own.queue_sizes {
            let (own_queues, peer_queues) = (own.receive_queues.clone(), address.receive_queues);
            return Err(AddPeerError::QueueMismatch { own_queues, peer_host: host, peer_queues });
        }
        Ok(Self {
            id,
            host: host.into(),
            has_large_message_queue,
            secret,
            ports: ports.into(),
            allows_routed,
        })
    }
}

/// A request that is meant to be rejected.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Probe {
    /// To the listener, without the secret. The peer's process rejects it after it has served earlier requests.
    Process,
    /// To a port that does not listen. The peer's kernel rejects it, however busy or stopped the process is.
    Host,
    /// Like `Host`, but beside a request, to find out which routes work.
    Route,
}

/// The active side's history with one peer.
pub struct Attempts {
    pub routes: RouteTable,
    count: u16,
    /// The time spent on failed attempts, since the last sign of life.
    waited: Duration,
    waited_until: Option<Instant>,
    /// The route on which a request went unanswered, and the probe to send there next.
    next_probe: Option<(usize, Probe)>,
    /// One for each time that the peer was found busy, since a stopped peer's kernel queues only so many probes.
    timeout_doublings: u32,
}

impl Attempts {
    pub fn new(routes: RouteTable) -> Self {
        Self {
            routes,
            count: 0,
            waited: Duration::ZERO,
            waited_until: None,
            next_probe: None,
            timeout_doublings: 0,
        }
    }

    pub fn waited(&self) -> Duration {
        self.waited
    }

    pub fn take_attempt_number(&mut self) -> u16 {
        self.count = self.count.wrapping_add(1);
        self.count
    }

    pub fn get_timeout(&self, probe: Option<Probe>, base_timeout: Duration) -> Duration {
        match probe {
            // It takes two to find a route dead.
            Some(Probe::Route) => base_timeout / 4,
            // The two liveness probes together take as long as one request.
            Some(_) => base_timeout / 2,
            None => base_timeout * (1 << self.timeout_doublings.min(MAX_TIMEOUT_DOUBLINGS)),
        }
    }

    /// After a request or `probe` that has timed out.
    pub fn schedule_probe(&mut self, route_index: usize, probe: Option<Probe>) {
        self.next_probe = match probe {
            None => Some((route_index, Probe::Process)),
            Some(Probe::Process) => Some((route_index, Probe::Host)),
            Some(Probe::Host | Probe::Route) => None,
        };
    }

    /// The liveness probe that is due, with the index of its route.
    pub fn take_probe(&mut self) -> Option<(usize, Probe)> {
        self.next_probe.take()
    }

    /// The peer is busy or stopped, and its time does not count.
    pub fn record_busy_peer(&mut self, route_index: usize) {
        self.waited = Duration::ZERO;
        self.routes.clear_failures(route_index);
        self.timeout_doublings += 1;
    }

    pub fn record_success(&mut self) {
        (self.waited, self.timeout_doublings, self.next_probe) = (Duration::ZERO, 0, None);
    }

    /// For the `duration` that ends at `end`. Attempts run side by side, and the time that they share counts once.
    pub fn record_wait(&mut self, duration: Duration, end: Instant) {
        self.waited += self
            .waited_until
            .map_or(duration, |last_end| duration.min(end.saturating_duration_since(last_end)));
        self.waited_until = self.waited_until.max(Some(end));
    }

    /// The minimum time between the starts of two attempts on a route that has failed.
    pub fn get_backoff(&self, route_index: usize) -> Duration {
        (MIN_BACKOFF * (1 << self.routes.get_failure_count(route_index).min(8))).min(MAX_BACKOFF)
    }
}
