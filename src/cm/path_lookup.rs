//! How one connection gets its InfiniBand path: from the cache, from another connection's query, or from the SA.

use std::time::{Duration, Instant};

use super::path_cache::{Claim, PathCache};
use crate::verbs::{PathKey, PathRecord};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(1);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

pub enum PathStep {
    Use(PathRecord),
    /// With the timeout to give to rdmacm.
    Query(Duration),
    /// Poll again after this delay.
    Wait(Duration),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// With the claim that is in force, and when it was first seen.
    Waiting(Option<(Claim, Instant)>),
    Querying,
    Cached,
    Done,
}

pub struct PathLookup {
    key: PathKey,
    claim: Claim,
    state: State,
    initial_answer_count: u64,
}

impl PathLookup {
    /// `random` differs for each lookup on the node.
    pub fn new(cache: &PathCache, key: PathKey, random: u64) -> Self {
        let claim = Claim::new(random).unwrap_or(Claim::MIN);
        Self { key, claim, state: State::Waiting(None), initial_answer_count: cache.get_answer_count() }
    }

    /// `timeout` is that of the connection's attempt.
    pub fn poll(&mut self, cache: &PathCache, now: Instant, timeout: Duration) -> PathStep {
        let entry = cache.get_entry(&self.key);
        let seen = if let State::Waiting(seen) = self.state { seen } else { None };
        // Its owner may have been stopped or killed.
        let expired = seen.filter(|&(_, time)| now - time >= timeout / 2).map(|(claim, _)| claim);
        // The claim comes first, since its previous owner stores the record before it releases it.
        let claimed = entry.try_claim(self.claim, expired);
        if let Some(record) = entry.load() {
            entry.release(self.claim);
            self.state = State::Cached;
            return PathStep::Use(record);
        }
        let Err(other) = claimed else {
            self.state = State::Querying;
            // The kernel repeats a query at tenths of the timeout. Equal intervals would make the queries that an
            // overloaded SA has dropped return all at once.
            return PathStep::Query(timeout.mul_f64(0.5 + f64::from(self.claim.get() as u8) / 512.0));
        };
        let (_, since) = seen.filter(|&(claim, _)| claim == other).unwrap_or((other, now));
        self.state = State::Waiting(Some((other, since)));
        PathStep::Wait((now - since).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL))
    }

    pub fn is_querying(&self) -> bool {
        self.state == State::Querying
    }

    /// With the result of the query, or without one if the connection ends.
    pub fn finish(&mut self, cache: &PathCache, record: Option<PathRecord>) {
        if self.is_querying() {
            let entry = cache.get_entry(&self.key);
            record.inspect(|record| entry.store(record));
            entry.release(self.claim);
            self.state = State::Done;
        }
    }

    /// Whether the SA has answered any query of this node since the lookup began.
    pub fn is_sa_alive(&self, cache: &PathCache) -> bool {
        cache.get_answer_count() != self.initial_answer_count
    }

    /// For a path that has failed. Returns whether it came from the cache, and so may merely be stale.
    pub fn invalidate(&self, cache: &PathCache) -> bool {
        let is_cached = self.state == State::Cached;
        if is_cached {
            cache.get_entry(&self.key).invalidate();
        }
        is_cached
    }
}
