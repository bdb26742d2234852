//! The soft adapter: preloaded, it answers the calls of libibverbs and librdmacm over shared memory.
//!
//! `verbs` and `cm` hold the exported calls, and `transfer` moves the data. Calls that need no device,
//! such as `ibv_wc_status_str`, are left to the real libraries. A panic aborts at the C boundary.

mod adapter;
mod boundary;
mod cm;
mod events;
mod faults;
mod interposed;
mod memlock;
mod objects;
mod service;
mod transfer;
mod unsupported;
mod verbs;

#[allow(nonstandard_style, dead_code, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/rdma.rs"));
}
