//! The inputs and outputs of the connection state machine.

use std::time::Duration;

use super::{ConnectionError, Route};
use crate::{
    verbs::{PathKey, PathRecord},
    wire::connection::{ConnParams, ProcessId, Request},
};

slotmap::new_key_type! {
    /// One rdmacm identifier with its queue pair. It is never reused.
    pub struct ConnId;
}

/// What a connection is for.
#[derive(Debug, Clone, Copy)]
pub struct Slot {
    pub peer: ProcessId,
    pub rail: usize,
    pub queue_index: usize,
}

/// The connections that an endpoint's work needs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Demand {
    /// A bit for each receive queue.
    pub queues: u32,
    /// Whether the primary queue should be connected on further rails, for striping.
    pub all_rails: bool,
}

#[derive(Debug)]
pub enum Event {
    /// With a key if the route takes a query to the SA.
    AddressResolved(Option<PathKey>),
    RouteResolved(Option<PathRecord>),
    /// The peer's reply or its confirmation of ours, with any private data.
    Established(Vec<u8>),
    Rejected(Vec<u8>),
    /// The queue pair carries traffic.
    QpReady,
    /// Also the result of an action that could not be carried out.
    Failed(ConnectionError),
}

#[derive(Debug, Clone, Copy)]
pub enum Timer {
    Attempt(ConnId),
    Retry(ProcessId),
    /// The next round of route probes.
    Explore(ProcessId),
    /// Another connection of this node is querying the same path.
    PollPath(ConnId),
}

#[derive(Debug)]
pub enum Action {
    /// Creates the identifier.
    ResolveAddress {
        id: ConnId,
        slot: Slot,
        route: Route,
        timeout: Duration,
    },
    ResolveRoute {
        id: ConnId,
        timeout: Duration,
        path: Option<PathRecord>,
    },
    /// Creates the queue pair, and sends the request with that pair's parameters in it.
    Connect {
        id: ConnId,
        request: Request,
    },
    /// Creates the queue pair, and sends the reply.
    Accept {
        id: ConnId,
        remote: ConnParams,
    },
    /// Completes the active side.
    Establish {
        id: ConnId,
        remote: ConnParams,
    },
    /// The passive side has the peer's confirmation.
    Confirm {
        id: ConnId,
    },
    /// Destroys the identifier and the queue pair. Without an `error`, the caller has asked for that.
    Close {
        id: ConnId,
        error: Option<ConnectionError>,
    },
    /// This receive queue and the larger ones cannot be connected, for lack of memory on either side.
    DisableQueue {
        peer: ProcessId,
        queue_index: usize,
    },
    /// `is_final` once `connect_timeout` has passed.
    ReportFailure {
        peer: ProcessId,
        route: Route,
        error: ConnectionError,
        is_final: bool,
    },
    SetTimer {
        delay: Duration,
        timer: Timer,
    },
}
