//! The connection manager's record of one connection, or of one attempt to make it.

use std::time::{Duration, Instant};

use super::{Slot, path_lookup::PathLookup, peer::Probe};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    ResolvingAddress,
    ResolvingRoute,
    /// The peer's request has replaced it. It stays open for the SA's answer, which other connections await.
    FinishingQuery,
    Requested,
    /// As `Requested`, while probes find out whether the peer is only busy. A new request would go to the end of the
    /// peer's queue, and add to its load.
    RequestTimedOut,
    /// The peer has not confirmed our reply.
    Accepted,
    /// As `Accepted`, for so long that we no longer count on it. It stays open: the peer may only be stopped, and
    /// would lose what it sends when it continues.
    AcceptTimedOut,
    Established,
}

/// Only the active side has it.
#[derive(Clone, Copy)]
pub struct Attempt {
    pub route_index: usize,
    pub probe: Option<Probe>,
    /// Whether the queue already has a connection, on other ports.
    pub is_stripe: bool,
}

pub struct Connection {
    pub slot: Slot,
    /// The local one and the peer's.
    pub rails: [u8; 2],
    pub state: State,
    pub attempt: Option<Attempt>,
    /// The active side's.
    pub attempt_number: u16,
    pub is_in_window: bool,
    pub path: Option<Box<PathLookup>>,
    pub start: Instant,
    /// Each step of an attempt has the whole `timeout`, since this process may be slow to take the next.
    pub step_start: Instant,
    pub timeout: Duration,
}

impl Connection {
    pub fn probe(&self) -> Option<Probe> {
        self.attempt?.probe
    }

    /// Whether it is the active side, and has no answer yet.
    pub fn is_connecting(&self) -> bool {
        matches!(
            self.state,
            State::ResolvingAddress | State::ResolvingRoute | State::Requested | State::RequestTimedOut
        )
    }

    /// Whether its queue needs no other attempt for now.
    pub fn serves_queue(&self) -> bool {
        !matches!(self.state, State::FinishingQuery | State::RequestTimedOut | State::AcceptTimedOut)
            && self.probe() != Some(Probe::Route)
    }
}
