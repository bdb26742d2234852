//! Connection establishment through rdmacm.
//!
//! `ConnectionManager` decides and does no I/O: events and time go in, and actions come out. A `Driver` does the I/O.

mod connect_threads;
mod connection;
mod driver;
mod error;
mod event;
mod listen;
mod manager;
mod path_cache;
mod path_file;
mod path_lookup;
mod peer;
mod rdmacm;
mod reachability;
mod routes;
mod selection;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
mod window;

pub use driver::{ConnectionAttributes, Driver, DriverEvent};
pub use error::{AddPeerError, ConnectionError};
pub use event::{Action, ConnId, Demand, Event, Slot, Timer};
pub use manager::{ConnectionManager, MAX_STRIPE_RAILS};
pub use path_cache::PathCache;
pub use peer::PeerInfo;
pub use rdmacm::Rdmacm;
pub use routes::Route;
