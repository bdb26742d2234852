//! The work that a front end gives to a worker, and how it learns the outcome.

use crate::memory::Keys;
pub use crate::wire::control::AtomicOp;

/// A peer's number within one worker.
pub type EndpointId = usize;

/// A message, as a header and a payload.
pub type Slices<'a> = [&'a [u8]; 2];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// An atomic is done, and found this value.
    Fetched(u64),
    Failed,
}

pub trait CompletionHandler: Send {
    /// Called once, from the application's own progress call, with no lock held.
    fn complete(self: Box<Self>, outcome: Outcome);

    /// Whether `Core::deliver_async` may call it too, on the event thread.
    fn is_async_safe(&self) -> bool {
        false
    }
}

/// A message that can wait. It completes once its bytes have been copied, to frames or to the send buffer.
pub trait SendRequest: CompletionHandler {
    fn tag(&self) -> u8;
    fn slices(&self) -> Slices<'_>;
    /// Whether it may complete from the send buffer. A fragment of a rendezvous must not: its completion paces the
    /// sender.
    fn is_eager(&self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RmaKind {
    Put,
    Get,
}

#[derive(Clone, Copy)]
pub struct RmaOp {
    pub kind: RmaKind,
    pub local: u64,
    /// `None` if the bytes are not registered. They are then staged through send buffers.
    pub local_keys: Option<Keys>,
    pub remote: u64,
    pub remote_keys: Keys,
    pub length: usize,
}

impl RmaOp {
    /// Up to this length, to stage the local bytes costs less than to confirm a cached registration.
    pub const MAX_CHEAPLY_STAGED_LENGTH: usize = 16 << 10;
}

#[derive(Clone, Copy)]
pub struct Atomic {
    pub op: AtomicOp,
    pub remote: u64,
    pub remote_keys: Keys,
}
