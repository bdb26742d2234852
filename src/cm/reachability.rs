//! What is known of each pair of addresses. It ignores port numbers, so it serves all ranks of the peer's host.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Route;
use crate::verbs::CmAddress;

/// Consecutive errors that make a route dead.
const MAX_ERRORS: u8 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum RouteStatus {
    /// The peer's host has answered on it.
    Alive,
    Unknown,
    /// It has had an error, or the answer to a probe is late.
    Suspect,
    Dead,
}

/// How many errors a failure counts as.
#[derive(Clone, Copy)]
pub enum Evidence {
    Error = 1,
    /// The kernel repeats a request only after 4 s, so one lost packet leaves a probe unanswered.
    UnansweredProbe = 2,
    /// A request and both liveness probes.
    UnansweredHost = MAX_ERRORS as isize,
}

#[derive(Default)]
struct Entry {
    is_alive: bool,
    is_probed: bool,
    error_count: u8,
    suspect_from: Option<Instant>,
}

pub struct Reachability {
    entries: FxHashMap<[CmAddress; 2], Entry>,
    /// How long a route stays suspect or dead without new evidence.
    lifetime: Duration,
}

fn get_key(route: &Route) -> [CmAddress; 2] {
    [route.from, route.to.address.with_port(0)]
}

impl Reachability {
    pub fn new(lifetime: Duration) -> Self {
        Self { entries: FxHashMap::default(), lifetime }
    }

    pub fn get_status(&self, now: Instant, route: &Route) -> RouteStatus {
        match self.entries.get(&get_key(route)) {
            Some(Entry { is_alive: true, .. }) => RouteStatus::Alive,
            Some(&Entry { suspect_from: Some(time), error_count, .. })
                if time <= now && now - time < self.lifetime =>
            {
                if error_count < MAX_ERRORS {
                    RouteStatus::Suspect
                } else {
                    RouteStatus::Dead
                }
            }
            _ => RouteStatus::Unknown,
        }
    }

    /// Whether a route probe is outstanding, for any rank of that host.
    pub fn is_probed(&self, route: &Route) -> bool {
        self.entries.get(&get_key(route)).is_some_and(|entry| entry.is_probed)
    }

    fn get_entry(&mut self, route: &Route) -> &mut Entry {
        self.entries.entry(get_key(route)).or_default()
    }

    /// Without an answer, the route is suspect after `delay`.
    pub fn begin_probe(&mut self, now: Instant, route: &Route, delay: Duration) {
        if self.get_status(now, route) == RouteStatus::Unknown {
            *self.get_entry(route) = Entry { suspect_from: Some(now + delay), ..Entry::default() };
        }
        self.get_entry(route).is_probed = true;
    }

    pub fn end_probe(&mut self, route: &Route) {
        self.get_entry(route).is_probed = false;
    }

    pub fn record_answer(&mut self, route: &Route) {
        let entry = self.get_entry(route);
        *entry = Entry { is_alive: true, is_probed: entry.is_probed, ..Entry::default() };
    }

    /// A request has timed out, for which the peer's process may be the cause.
    pub fn record_timeout(&mut self, route: &Route) {
        self.get_entry(route).is_alive = false;
    }

    pub fn record_error(&mut self, now: Instant, route: &Route, evidence: Evidence) {
        let entry = self.get_entry(route);
        entry.error_count = entry.error_count.saturating_add(evidence as u8);
        (entry.is_alive, entry.suspect_from) = (false, Some(now));
    }

    /// After a port event, a dead route may work.
    pub fn forget_errors(&mut self) {
        self.entries.retain(|_, entry| entry.is_alive || entry.is_probed);
    }
}

#[test]
fn one_unanswered_probe_does_not_make_a_route_dead() {
    let address = CmAddress::Ip(([10, 0, 0, 1], 0).into());
    let to = crate::wire::connection::ListenAddress { address, prefix_len: 24, probe_port: 1 };
    let (route, now) = (Route { rail: 0, from: address, to }, Instant::now());
    let mut reachability = Reachability::new(Duration::from_secs(1));
    for expected in [RouteStatus::Suspect, RouteStatus::Dead] {
        reachability.record_error(now, &route, Evidence::UnansweredProbe);
        assert_eq!(reachability.get_status(now, &route), expected);
    }
}
