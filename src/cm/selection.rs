//! One peer's routes, and which of them to use or to probe next.

use std::{sync::Arc, time::Instant};

use super::{
    PeerInfo, Route,
    reachability::{Reachability, RouteStatus},
    routes::{Candidate, compute_candidates},
};
use crate::{verbs::CmAddress, wire::connection::Address};

/// A speed class is left once each of its routes is dead or has failed this often.
const MAX_CLASS_FAILURES: u16 = 5;
/// A route for an additional rail is given up after this many failures.
const MAX_STRIPE_FAILURES: u16 = 2;

/// Where a connection may go.
pub enum Scope {
    /// The first one of a queue: on the fastest class that is left.
    Primary,
    /// An additional one, beside those on these pairs of rails: on their class, and sharing no port with them.
    Stripe(Vec<[u8; 2]>),
}

/// A route's index, and its status now.
pub type RouteState = (usize, RouteStatus);

pub struct RouteTable {
    own: Arc<Address>,
    info: Arc<PeerInfo>,
    /// Best first, and never empty. Each has its count of failures with this peer.
    entries: Vec<(Candidate, u16)>,
}

impl RouteTable {
    pub fn new(own: Arc<Address>, info: Arc<PeerInfo>) -> Self {
        let mut candidates =
            compute_candidates([&own.ports, &info.ports], info.allows_routed, own.id <= info.id);
        if own.id == info.id {
            // A process's atomics must reach its own first device, if that does them.
            let can_loop_back = |candidate: &&Candidate| {
                let addresses = &own.ports[usize::from(candidate.rails[0])].addresses;
                CmAddress::can_loop_back(addresses.iter().map(|own| own.address))
            };
            let rails = candidates.iter().find(can_loop_back).unwrap_or(&candidates[0]).rails;
            candidates.retain(|candidate| candidate.rails == rails);
        }
        Self { entries: candidates.iter().map(|&candidate| (candidate, 0)).collect(), own, info }
    }

    pub fn info(&self) -> &PeerInfo {
        &self.info
    }

    pub fn has_alternatives(&self) -> bool {
        self.entries.len() > 1
    }

    pub fn get_route(&self, index: usize) -> Route {
        self.entries[index].0.to_route([&self.own.ports, &self.info.ports])
    }

    pub fn get_rails(&self, index: usize) -> [u8; 2] {
        self.entries[index].0.rails
    }

    pub fn get_failure_count(&self, index: usize) -> u16 {
        self.entries[index].1
    }

    pub fn record_failure(&mut self, index: usize) {
        self.entries[index].1 = self.entries[index].1.saturating_add(1);
    }

    pub fn clear_failures(&mut self, index: usize) {
        self.entries[index].1 = 0;
    }

    fn list_all(&self, now: Instant, reachability: &Reachability) -> impl Iterator<Item = RouteState> {
        (0..self.entries.len())
            .map(move |index| (index, reachability.get_status(now, &self.get_route(index))))
    }

    pub fn has_untried_route(&self, now: Instant, reachability: &Reachability) -> bool {
        self.list_all(now, reachability)
            .any(|(index, status)| status != RouteStatus::Dead && self.get_failure_count(index) == 0)
    }

    /// Best first. Never empty for `Scope::Primary`.
    pub fn list_eligible(&self, now: Instant, reachability: &Reachability, scope: &Scope) -> Vec<RouteState> {
        let mut routes: Vec<_> = self.list_all(now, reachability).collect();
        let is_usable = |&(index, status): &RouteState, max_failures| {
            status != RouteStatus::Dead && self.get_failure_count(index) < max_failures
        };
        let get_candidate = |&(index, _): &RouteState| self.entries[index].0;
        match scope {
            Scope::Primary => {
                if let Some(best) =
                    routes.iter().find(|route| is_usable(route, MAX_CLASS_FAILURES)).map(get_candidate)
                {
                    routes.retain(|route| get_candidate(route).speed_class == best.speed_class);
                }
            }
            Scope::Stripe(used_rails) => {
                let best =
                    routes.iter().map(get_candidate).find(|candidate| used_rails.contains(&candidate.rails));
                routes.retain(|route| {
                    let Candidate { speed_class, reach, rails, .. } = get_candidate(route);
                    is_usable(route, MAX_STRIPE_FAILURES)
                        && best.is_some_and(|best| speed_class == best.speed_class && reach <= best.reach)
                        && !used_rails.iter().any(|&used| share_port(used, rails))
                });
            }
        }
        routes
    }

    /// The one that has failed least often, and among those the best.
    pub fn choose(&self, eligible: &[RouteState]) -> Option<RouteState> {
        // As long as every route to the host has worked, an unknown one is expected to, which spreads the load.
        let has_bad_route = eligible.iter().any(|&(_, status)| status >= RouteStatus::Suspect);
        eligible.iter().copied().min_by_key(|&(index, status)| {
            let penalty = match status {
                RouteStatus::Alive | RouteStatus::Unknown => 0,
                RouteStatus::Suspect => 2,
                RouteStatus::Dead => 8,
            };
            (self.get_failure_count(index).saturating_add(penalty), has_bad_route.then_some(status))
        })
    }

    /// The order in which to probe while a request on `stalled` is unanswered.
    pub fn list_probe_targets(
        &self,
        reachability: &Reachability,
        stalled: RouteState,
        mut eligible: Vec<RouteState>,
    ) -> Vec<usize> {
        if self.choose(&eligible).is_some_and(|(_, status)| status == RouteStatus::Alive) {
            eligible.clear();
        }
        eligible.retain(|&route| route != stalled);
        eligible.sort_by_key(|&(_, status)| status);
        let is_undecided = |&(index, status): &RouteState| {
            matches!(status, RouteStatus::Unknown | RouteStatus::Suspect)
                && !reachability.is_probed(&self.get_route(index))
        };
        [stalled].into_iter().chain(eligible).filter(is_undecided).map(|(index, _)| index).collect()
    }
}

/// For two pairs of a local rail and one of the peer.
pub fn share_port(a: [u8; 2], b: [u8; 2]) -> bool {
    a[0] == b[0] || a[1] == b[1]
}
