//! The I/O of connection establishment. Any of these calls may block.

use std::time::Duration;

use super::{ConnectionError, Event, PathCache, Route};
use crate::{
    verbs::{CmAddress, PathKey, PathRecord, Result, sys},
    wire::connection::ConnParams,
};

pub enum DriverEvent<Id> {
    Request {
        rail: usize,
        id: Id,
        private_data: Vec<u8>,
    },
    /// `key` is that of the identifier. The event lacks the results of `get_path_key` and `get_path`.
    Connection {
        key: usize,
        event: Event,
    },
}

/// What is in force on a connection, for the verbose log.
pub struct ConnectionAttributes {
    pub listen_port: u16,
    /// `None` on iWARP, whose drivers leave them unset.
    pub path: Option<Result<sys::ibv_qp_attr>>,
    pub max_inline: u32,
    pub uses_srq: bool,
}

pub trait Driver: Send {
    type Qp;
    /// Dropping it rejects its request, or disconnects it.
    type Id: Send;

    /// Unique among living identifiers. No event names an identifier after it is dropped.
    fn get_key(id: &Self::Id) -> usize;
    /// The local address and the peer's.
    fn get_addresses(&self, id: &Self::Id) -> [Option<CmAddress>; 2];
    fn next_event(&mut self) -> Result<Option<DriverEvent<Self::Id>>>;

    fn resolve_address(&mut self, route: &Route, timeout: Duration) -> Result<Self::Id>;
    /// With a `path`, it does not query the SA.
    fn resolve_route(&mut self, id: &Self::Id, timeout: Duration, path: Option<PathRecord>) -> Result<()>;
    fn open_path_cache(&self) -> PathCache;
    /// Once the address is resolved. `None` except on InfiniBand.
    fn get_path_key(&self, id: &Self::Id, rail: usize) -> Option<PathKey>;
    /// Once the route is resolved.
    fn get_path(&self, id: &Self::Id) -> Option<PathRecord>;
    /// To the state in which the pair takes receives.
    fn modify_to_init(&self, id: &Self::Id, qp: &Self::Qp, rail: usize) -> Result<(), ConnectionError>;
    /// To the state in which it sends. `params` are the local ones and the peer's.
    fn modify_to_rts(&self, id: &Self::Id, qp: &Self::Qp, rail: usize, params: [ConnParams; 2])
    -> Result<()>;

    fn connect(&mut self, id: &Self::Id, qp: &Self::Qp, rail: usize, private_data: Vec<u8>) -> Result<()>;
    fn accept(&mut self, id: &Self::Id, qp: &Self::Qp, max_rd_atomic: u8, private_data: &[u8]) -> Result<()>;
    /// Confirms the peer's reply. Not on iWARP.
    fn establish(&mut self, id: &Self::Id) -> Result<()>;

    /// These three fail only if the peer or another event was first, so they return nothing.
    fn reject(&mut self, id: &Self::Id, private_data: &[u8]);
    /// A packet has arrived, which stands for a confirmation that may have been lost.
    fn notify_established(&mut self, id: &Self::Id);
    fn disconnect(&mut self, id: &Self::Id);

    fn query_attributes(&self, qp: &Self::Qp, rail: usize) -> ConnectionAttributes;
    /// Queries the port again after an event, and returns the rail's rate in Mbit/s.
    fn refresh_rail(&mut self, rail: usize) -> u32;
}
