//! The one place that knows the bytes that processes exchange. `connection::WIRE_VERSION` covers all of them.

pub mod connection;
pub mod control;
pub mod frame;
pub mod tagged;
