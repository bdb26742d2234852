//! What follows a rejection, an error or a timeout: a probe, a retry, or the end of the attempts.

use std::time::{Duration, Instant};

use super::ConnectionManager;
use crate::{
    cm::{
        Action, ConnId, ConnectionError, Demand, Route, Slot, Timer,
        connection::{Attempt, Connection, State},
        peer::Probe,
        reachability::{Evidence, RouteStatus},
    },
    wire::connection::{ProcessId, Reply},
};

/// rdmacm gives up on a silent peer after seconds at the earliest. An error that comes sooner has another cause.
const MIN_CM_TIMEOUT: Duration = Duration::from_secs(1);
/// Time for the peer's own request to arrive, after a simultaneous connect.
const RACE_DELAY: Duration = Duration::from_millis(200);

/// An attempt that has ended or timed out, and the status that its route had until then.
#[derive(Clone, Copy)]
struct Outcome {
    slot: Slot,
    attempt: Attempt,
    route: Route,
    status: RouteStatus,
    start: Instant,
}

impl ConnectionManager {
    fn get_outcome(&self, now: Instant, connection: &Connection) -> Outcome {
        let (Connection { slot, start, .. }, Some(attempt)) = (connection, connection.attempt) else {
            unreachable!("only the active side connects")
        };
        let route = self.get_routes(slot.peer).get_route(attempt.route_index);
        Outcome {
            slot: *slot,
            attempt,
            route,
            status: self.reachability.get_status(now, &route),
            start: *start,
        }
    }

    fn is_needed(&self, slot: Slot) -> bool {
        self.get_missing_queues(slot.peer) & 1 << slot.queue_index != 0
    }

    /// Returns whether the connection's path came from the cache.
    fn invalidate_path(&self, connection: &Connection) -> bool {
        connection.path.as_ref().is_some_and(|path| path.invalidate(&self.paths))
    }

    pub(super) fn handle_rejection(&mut self, now: Instant, id: ConnId, reply: Option<Reply>) {
        let connection = self.close(id, Some(ConnectionError::Rejected));
        let outcome @ Outcome { slot, attempt, route, .. } = self.get_outcome(now, &connection);
        let Slot { peer, queue_index, .. } = slot;
        if (connection.state, &reply) == (State::RequestTimedOut, &Some(Reply::Duplicate)) {
            self.get_attempts(peer).record_busy_peer(attempt.route_index);
        }
        let has_time_left = self.get_attempts(peer).waited() < self.connect_timeout;
        if attempt.probe.is_some() || reply.is_some() {
            self.reachability.record_answer(&route);
        } else {
            // A stale LID leads to another host, which has no such listener.
            self.invalidate_path(&connection);
        }
        let error = match (attempt.probe, reply) {
            (Some(Probe::Route), _) => return,
            // The peer has served all earlier requests, so the one that timed out was lost, and counts.
            (Some(Probe::Process), _) => return self.start_connects(now, peer),
            (Some(Probe::Host), _) => return self.wait_for_busy_peer(now, slot, attempt.route_index),
            (_, Some(Reply::Duplicate)) if has_time_left => {
                let delay = RACE_DELAY.min(self.get_attempt_timeout());
                if self.is_needed(slot) {
                    self.get_attempts(peer).record_wait(delay, now + delay);
                }
                return self.retry_after(peer, delay);
            }
            (_, Some(Reply::Duplicate)) => ConnectionError::UnresolvedRace,
            (_, Some(Reply::Failed(_))) if queue_index != self.primary_queue => {
                return self.disable_queue(peer, queue_index);
            }
            (_, Some(Reply::Failed(reason))) => ConnectionError::AcceptFailed(reason),
            _ => ConnectionError::Rejected,
        };
        self.record_failed_attempt(now, outcome, error);
    }

    /// The peer's host answers and its process does not. The request that timed out gets more time.
    fn wait_for_busy_peer(&mut self, now: Instant, slot: Slot, route_index: usize) {
        let base_timeout = self.get_attempt_timeout();
        let attempts = self.get_attempts(slot.peer);
        attempts.record_busy_peer(route_index);
        let timeout = attempts.get_timeout(None, base_timeout);
        let is_timed_out = |other: &Connection| {
            (other.slot.queue_index, other.state) == (slot.queue_index, State::RequestTimedOut)
        };
        // It stays outside the window, or stopped peers would keep this process from the others.
        if let Some(id) = self.find_connection(slot.peer, is_timed_out) {
            let request = &mut self.connections[id];
            (request.state, request.start, request.step_start, request.timeout) =
                (State::Requested, now, now, timeout);
            self.set_timer(timeout, Timer::Attempt(id));
        }
        self.window.shrink();
        self.start_connects(now, slot.peer);
    }

    pub(super) fn handle_timeout(&mut self, now: Instant, id: ConnId) {
        let connection = &self.connections[id];
        let error = ConnectionError::TimedOut(connection.timeout);
        if connection.state != State::Requested
            || connection.probe().is_some()
            || !self.is_needed(connection.slot)
        {
            return self.handle_failure(now, id, error);
        }
        let outcome @ Outcome { slot, attempt, route, .. } = self.get_outcome(now, connection);
        self.connections[id].state = State::RequestTimedOut;
        self.leave_window(id);
        self.reachability.record_timeout(&route);
        self.schedule_exploration(slot.peer);
        self.get_attempts(slot.peer).schedule_probe(attempt.route_index, None);
        self.record_failed_attempt(now, outcome, error);
    }

    pub(super) fn handle_failure(&mut self, now: Instant, id: ConnId, error: ConnectionError) {
        let connection = self.close(id, Some(error.clone()));
        let Slot { peer, queue_index, .. } = connection.slot;
        match connection.state {
            // Frames may have been lost with it, so the endpoint decides what follows.
            State::Established => self.get_peer(peer).demand = Demand::default(),
            State::Accepted | State::AcceptTimedOut | State::RequestTimedOut | State::FinishingQuery => {
                self.start_connects(now, peer)
            }
            _ if error.is_out_of_resources() && connection.probe() == Some(Probe::Route) => {}
            _ if error.is_out_of_resources() && queue_index != self.primary_queue => {
                self.disable_queue(peer, queue_index)
            }
            _ => self.handle_failed_attempt(now, &connection, error),
        }
    }

    fn handle_failed_attempt(&mut self, now: Instant, connection: &Connection, error: ConnectionError) {
        let outcome @ Outcome { slot, attempt, route, .. } = self.get_outcome(now, connection);
        let pending_path = connection.path.as_ref().filter(|_| connection.state == State::ResolvingRoute);
        let min_timeout = if pending_path.is_some() {
            connection.timeout.min(self.get_attempt_timeout()) / 4
        } else {
            MIN_CM_TIMEOUT
        };
        let has_timed_out = match error {
            ConnectionError::TimedOut(_) => true,
            ConnectionError::CmEvent(_) => now - connection.step_start >= min_timeout,
            _ => false,
        };
        if has_timed_out && pending_path.is_some_and(|path| path.is_sa_alive(&self.paths)) {
            // The SA is overloaded, which says nothing of the route or the peer.
            self.window.shrink();
            return self.start_connects(now, slot.peer);
        }
        match attempt.probe {
            Some(probe @ (Probe::Host | Probe::Route)) => {
                let is_unanswered =
                    !self.invalidate_path(connection) && has_timed_out && pending_path.is_none();
                let evidence = match probe {
                    _ if !is_unanswered => Evidence::Error,
                    Probe::Route => Evidence::UnansweredProbe,
                    _ => Evidence::UnansweredHost,
                };
                self.reachability.record_error(now, &route, evidence);
            }
            _ if has_timed_out => self.reachability.record_timeout(&route),
            _ if matches!(error, ConnectionError::CmEvent(_) | ConnectionError::WrongDevice) => {
                self.invalidate_path(connection);
                self.reachability.record_error(now, &route, Evidence::Error);
            }
            _ => {}
        }
        if attempt.probe == Some(Probe::Route) {
            return self.actions.push_back(Action::ReportFailure {
                peer: slot.peer,
                route,
                error,
                is_final: false,
            });
        }
        if connection.state == State::Requested && has_timed_out && self.is_needed(slot) {
            self.get_attempts(slot.peer).schedule_probe(attempt.route_index, attempt.probe);
        }
        self.record_failed_attempt(now, outcome, error);
    }

    /// A larger receive queue for which one side lacks the memory must not fail a peer that the primary one can serve.
    fn disable_queue(&mut self, peer: ProcessId, queue_index: usize) {
        self.get_peer(peer).demand.queues &= (1 << queue_index) - 1;
        self.actions.push_back(Action::DisableQueue { peer, queue_index });
    }

    fn record_failed_attempt(&mut self, now: Instant, outcome: Outcome, error: ConnectionError) {
        let Outcome {
            slot: Slot { peer, .. }, attempt: Attempt { route_index, is_stripe, .. }, route, ..
        } = outcome;
        self.get_attempts(peer).routes.record_failure(route_index);
        let routes = self.get_routes(peer);
        // Each route gets its turn before any backoff, and none that may be dead uses up the time of the others.
        let has_fresher_route = self
            .choose_route(now, peer, is_stripe)
            .is_some_and(|(next, _)| routes.get_failure_count(next) < routes.get_failure_count(route_index));
        let is_counted = self.get_missing_queues(peer) != 0
            && (outcome.status == RouteStatus::Alive || !routes.has_untried_route(now, &self.reachability));
        // Time beyond the timeout is time during which this process was stopped.
        let (elapsed, connect_timeout) =
            ((now - outcome.start).min(self.get_attempt_timeout()), self.connect_timeout);
        let attempts = self.get_attempts(peer);
        let backoff = if has_fresher_route {
            Duration::ZERO
        } else {
            attempts.get_backoff(route_index).saturating_sub(elapsed)
        };
        if is_counted {
            attempts.record_wait(elapsed + backoff, now + backoff);
        }
        let is_final = is_counted && attempts.waited() >= connect_timeout;
        self.actions.push_back(Action::ReportFailure { peer, route, error, is_final });
        if is_final {
            self.get_peer(peer).demand = Demand::default();
            self.close_matching(peer, Connection::is_connecting);
        } else {
            self.retry_after(peer, backoff);
        }
    }

    fn retry_after(&mut self, peer: ProcessId, delay: Duration) {
        self.get_peer(peer).is_deferred = true;
        self.set_timer(delay, Timer::Retry(peer));
    }
}
