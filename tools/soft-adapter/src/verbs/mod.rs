//! The calls of libibverbs.

mod address;
mod completion;
mod device;
mod extended_cq;
mod memory;
mod port;
mod queue_pair;
mod shared_queue;
mod thread_domain;
mod transition;

pub use address::{Ah, GRH_BYTES, Path};
pub use completion::Cq;
pub use device::{Context, Device};
pub use memory::Pd;
pub use queue_pair::Qp;
pub use shared_queue::Srq;
pub use thread_domain::ThreadDomain;
