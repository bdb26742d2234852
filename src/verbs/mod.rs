//! Owned libibverbs and librdmacm resources.
//!
//! Each has one owner, whose `Drop` is the only place that destroys it, and keeps what it was made
//! from alive through an `Arc`, so the order of destruction is right by construction.

mod address;
mod cm;
mod completion;
mod descriptor;
mod device;
mod error;
mod inline_send;
mod memory;
mod path;
mod private_context;
mod process;
mod queue_pair;
mod receive;
pub mod sys;
mod traits;

pub use address::{CmAddress, PKEY_FULL_MEMBER, PKEY_PARTITION};
pub use cm::{CmChannel, CmEvent, CmEventKind, CmId, ConnectParams};
pub use completion::{CompletionChannel, CompletionQueue, Status, WorkCompletion};
pub use descriptor::{DESCRIPTOR_LOST, TrackedDescriptor, set_nonblocking};
pub use device::{Context, LinkKind, protect_from_fork};
pub use error::{Error, Result};
pub use inline_send::InlineSend;
pub use memory::{Access, MemoryRegion, ProtectionDomain, RegionPolicy};
pub use path::{PathKey, PathRecord};
pub use private_context::{AsyncEvent, PORT_IS_DOWN, PrivateContext};
pub use process::Process;
pub use queue_pair::{Operation, QueuePair, QueuePairShape, SendWr};
pub use receive::SharedReceiveQueue;
pub use traits::{Cq, Qp, ReceiveQueue, Srq};

/// What accounts for the locked memory of a queue's ring. The queue keeps it until it is destroyed.
pub type RingReservation = Option<std::sync::Arc<dyn Send + Sync>>;
