//! The worker's errors and diagnostics. `report` has their texts.

use std::sync::Arc;

use super::config::Config;
use crate::{
    cm::{AddPeerError, ConnectionAttributes, ConnectionError},
    config::Notice,
    discovery,
    verbs::{self, CmAddress},
};

/// A connection, as an administrator would identify it.
#[derive(Clone)]
pub struct Path {
    pub config: Arc<Config>,
    pub rail: usize,
    /// `None` if the peer has connected and was never added.
    pub peer_host: Option<Box<str>>,
    /// The local address and the peer's.
    pub addresses: [Option<CmAddress>; 2],
}

#[derive(Clone)]
pub struct ConnectionFailure {
    pub path: Path,
    pub cause: ConnectionError,
    pub last_port_event: Option<&'static str>,
    pub pinned_bytes: u64,
}

/// After it, the work for one peer or for all of them fails.
#[derive(Clone)]
pub enum Error {
    ConnectionLost(ConnectionFailure),
    /// With the failure of the last attempt within `connect_timeout`.
    ConnectTimedOut(ConnectionFailure),
    /// There is work for a peer that has closed.
    PeerClosed {
        peer_host: Option<Box<str>>,
    },
    CloseTimedOut {
        peer_host: Option<Box<str>>,
    },
    AddPeer(AddPeerError),
    /// The event thread cannot read one of its descriptors.
    EventThread(verbs::Error),
    /// The application has closed a descriptor of the library.
    DescriptorLost,
    Panic,
}

#[derive(Debug)]
pub enum StartError {
    Discovery(discovery::Error),
    /// Fork protection is required, and has failed.
    Fork(verbs::Error),
    DescriptorLost,
    Prepare {
        cause: verbs::Error,
        devices: Vec<String>,
        min_locked_bytes: u64,
    },
}

impl StartError {
    /// Whether the host merely has no usable port.
    pub fn is_absence(&self) -> bool {
        matches!(self, Self::Discovery(error) if error.is_absence())
    }
}

pub enum Diagnostic<'a> {
    Notice(&'a Notice),
    /// It comes before the application's progress call gets the same error.
    Error(&'a Error),
    /// The worker has started with the other devices.
    DeviceDropped(&'a StartError),
    Connected {
        path: Path,
        queue_index: usize,
        attributes: &'a ConnectionAttributes,
    },
    AttemptFailed(&'a ConnectionFailure),
    PortEvent {
        device: &'a str,
        port: u8,
        event: &'static str,
    },
    UnknownEvent {
        device: &'a str,
        code: u32,
    },
    CacheDisabled(verbs::Error),
}

/// How a front end hears of what happens while the application is away.
pub trait Observer: Send + Sync {
    /// Called from any thread, but never under the worker's lock. It must not call the worker.
    fn notify(&self, diagnostic: Diagnostic);
    /// Whether it wants `Diagnostic::Connected`, which costs a query of the device.
    fn is_verbose(&self) -> bool;
}

pub enum Unavailable {
    /// It was never added, or has been removed.
    Unknown,
    /// It has closed or failed.
    Gone,
}
