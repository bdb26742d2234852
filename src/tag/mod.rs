//! MPI's tag matching and its protocols: eager, synchronous, and a rendezvous that reads or streams the data.
//!
//! It knows nothing of Open MPI or of devices. A `Platform` supplies the buffers, the links and the lock, and is never
//! called while that lock is held, so it may call back at once.

#![forbid(unsafe_code)]

mod arrival;
mod assembly;
mod deferred;
mod delivery;
mod matcher;
mod platform;
mod receive;
mod reorder;
mod route;
mod send;
#[cfg(test)]
mod simulation;
mod state;
mod stream;

pub use self::{
    arrival::handle_message,
    assembly::Assembly,
    deferred::{progress, progress_on_event_thread},
    delivery::{Read, finish_read},
    matcher::{ANY_SOURCE, ANY_TAG, matches_tag},
    platform::{Link, Platform, ReceiveBuffer, SendBuffer, Status},
    receive::{cancel_receive, post_receive, probe, receive_claimed},
    route::{Address, Identity},
    send::start_send,
    state::{Message, State},
};
