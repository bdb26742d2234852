//! The C API, for runtimes other than Open MPI. Glue only: it checks arguments, and decides nothing.
//!
//! The doc comments of public items become `include/btl_verbs.h`, so they speak C. A pointer to one object
//! arrives as an `Option` of a reference, which has the same layout.

// In the order of the header.
mod error;
mod instance;

mod describe;
mod peers;

mod messages;

mod memory;
mod rdma;
