//! The BTL component and its one module, which owns the worker.

mod component;
mod descriptor;
mod dynamic_window;
mod hooks;
mod modex;
mod module;
mod rdma;
mod receive;
mod send;
mod ulfm;
pub mod variables;

pub use module::{Module, peer_of};
