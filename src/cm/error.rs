//! Why a peer cannot be added, and why a connection ends.

use std::time::Duration;

use crate::verbs::{self, Status};

#[derive(Debug, Clone)]
pub enum AddPeerError {
    /// Another transport may reach it.
    NoRoute {
        peer_host: String,
    },
    QueueMismatch {
        own_queues: String,
        peer_host: String,
        peer_queues: String,
    },
    Version(u8),
    DamagedAddress,
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum ConnectionError {
    #[error("{0}")]
    Completion(Status),
    #[error(transparent)]
    Call(#[from] verbs::Error),
    #[error("the peer disconnected without finalizing")]
    Disconnected,
    #[error("no answer for {} s", .0.as_secs())]
    TimedOut(Duration),
    #[error("the peer sent a malformed frame")]
    MalformedFrame,
    #[error("the peer closed, but its last messages did not arrive")]
    MissingFrames,
    /// An error event, as rdmacm names it.
    #[error("{0}")]
    CmEvent(String),
    #[error("{0}")]
    AsyncEvent(&'static str),
    /// The whole device has failed, for this reason.
    #[error("{0}")]
    Device(Box<ConnectionError>),
    #[error("rdmacm chose another device for the address")]
    WrongDevice,
    #[error("the request was rejected")]
    Rejected,
    #[error("the peer could not accept: {0}")]
    AcceptFailed(String),
    /// The endpoint has closed or is failing.
    #[error("it has lost another connection to this rank")]
    PeerUnavailable,
    #[error("another program answered on the peer's port")]
    InvalidReply,
    /// The peer keeps rejecting in favour of a request of its own.
    #[error("the peer's own request never arrived")]
    UnresolvedRace,
}

impl ConnectionError {
    /// Whether the peer ended the connection, and so knows of it or is dead.
    pub fn is_disconnect(&self) -> bool {
        matches!(self, Self::Disconnected | Self::Completion(Status::FLUSHED))
    }

    pub fn is_out_of_resources(&self) -> bool {
        matches!(self, Self::Call(error) if error.is_shortage())
    }
}
