//! Finds a working route while a request is unanswered, by probes with staggered starts.
//!
//! The peer's kernel answers a probe. So a busy peer neither looks like a dead route nor gets more work, and a queue
//! never has two requests that could both succeed.

use std::time::{Duration, Instant};

use super::ConnectionManager;
use crate::{
    cm::{
        ConnId, Timer,
        connection::{Attempt, Connection, State},
        peer::Probe,
        reachability::RouteStatus::{Alive, Dead, Suspect, Unknown},
    },
    wire::connection::ProcessId,
};

/// Far above a round trip with ARP, and far below what a user notices.
const MAX_STAGGER_DELAY: Duration = Duration::from_millis(100);
/// The request's own route and one other. The number doubles with each delay.
const INITIAL_PROBE_ALLOWANCE: u8 = 2;
/// For all peers together. Each takes a QP.
const MAX_ROUTE_PROBES: usize = 64;

impl ConnectionManager {
    pub(super) fn get_stagger_delay(&self) -> Duration {
        MAX_STAGGER_DELAY.min(self.connect_timeout / 32)
    }

    pub(super) fn schedule_exploration(&mut self, peer: ProcessId) {
        if self.get_routes(peer).has_alternatives() && self.peers[&peer].probe_allowance.is_none() {
            self.set_exploration_timer(peer, INITIAL_PROBE_ALLOWANCE);
        }
    }

    fn set_exploration_timer(&mut self, peer: ProcessId, probe_allowance: u8) {
        self.get_peer(peer).probe_allowance = Some(probe_allowance);
        self.set_timer(self.get_stagger_delay(), Timer::Explore(peer));
    }

    pub(super) fn explore(&mut self, now: Instant, peer: ProcessId) {
        let Some(mut allowance) = self.peers[&peer].probe_allowance else { return };
        let is_stalled = |other: &Connection| {
            other.is_connecting() && other.probe().is_none() && self.get_route_status(now, other) != Alive
        };
        let stalled: Vec<_> =
            self.get_connections(peer).filter(|(_, other)| is_stalled(other)).map(|(id, _)| id).collect();
        if stalled.is_empty() {
            self.get_peer(peer).probe_allowance = None;
            return self.close_matching(peer, |other| other.probe() == Some(Probe::Route));
        }
        let mut has_probed = false;
        for id in stalled {
            has_probed |= self.explore_for_request(now, id, allowance.into());
        }
        if has_probed {
            allowance = allowance.saturating_mul(2);
        }
        self.set_exploration_timer(peer, allowance);
    }

    /// Moves the request to a better route, or else starts probes. Returns whether it has started any.
    fn explore_for_request(&mut self, now: Instant, id: ConnId, allowance: usize) -> bool {
        let connection @ &Connection { slot, attempt: Some(attempt), .. } = &self.connections[id] else {
            return false;
        };
        let (routes, status) = (self.get_routes(slot.peer), self.get_route_status(now, connection));
        let eligible =
            routes.list_eligible(now, &self.reachability, &self.get_scope(slot.peer, attempt.is_stripe));
        let best_status = routes.choose(&eligible).map(|(_, status)| status);
        if matches!((status, best_status), (Suspect | Dead, Some(Alive)) | (Dead, Some(Unknown) | None)) {
            self.close(id, None);
            self.get_attempts(slot.peer).take_probe();
            self.close_matching(slot.peer, |other| {
                other.slot.queue_index == slot.queue_index
                    && matches!(other.probe(), Some(Probe::Process | Probe::Host))
            });
            self.start_connects(now, slot.peer);
            return false;
        }
        // An SA reports a path that does not exist. If it is silent it is overloaded, and probes would add to that.
        let awaits_sa = connection.state == State::ResolvingRoute && connection.path.is_some();
        if awaits_sa || now - connection.start < self.get_stagger_delay() {
            return false;
        }
        let mut targets =
            routes.list_probe_targets(&self.reachability, (attempt.route_index, status), eligible);
        targets.truncate(allowance.min(MAX_ROUTE_PROBES - self.route_probe_count));
        for &route_index in &targets {
            self.start_attempt(
                now,
                slot.peer,
                slot.queue_index,
                Attempt { route_index, probe: Some(Probe::Route), ..attempt },
            );
        }
        !targets.is_empty()
    }
}
