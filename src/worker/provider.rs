//! All that a worker takes from its surroundings: devices, memory, the clock and timers.
//!
//! The library has one implementation, `VerbsProvider`. The simulation has the other.

use std::time::{Duration, Instant};

use crate::{
    cm::Driver,
    memory::{Block, Keys, Purpose},
    verbs::{Access, Cq, Qp, Result, Srq},
    wire::control::AtomicOp,
};

/// One-shot timers that wake the event thread.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Timer {
    Flush,
    Commands,
    Deadline,
}

/// What has become of an atomic that a peer has requested by message.
pub enum AtomicTarget {
    /// The CPU has done it, and found this value.
    Applied(u64),
    /// The device must do it, with these keys.
    Device(Keys),
    /// The word is not open to atomics with that key.
    Refused,
}

pub trait Provider: Send + Sync + 'static {
    type Cq: Cq;
    type Srq: Srq;
    type Qp: Qp;
    type Driver: Driver<Qp = Self::Qp>;

    fn now(&self) -> Instant;
    fn yield_now();
    /// Replaces the timer's previous setting. `None` cancels it.
    fn set_timer(&self, timer: Timer, delay: Option<Duration>);
    /// Whether any memory is open to atomics.
    fn has_atomic_regions(&self) -> bool;
    fn apply_atomic(&self, address: u64, rkey: u32, op: AtomicOp) -> AtomicTarget;

    // These may block, so they are never called under the worker's lock.

    fn create_cq(&self, device: usize, size: u32) -> Result<Self::Cq>;
    fn create_srq(&self, device: usize, depth: u32) -> Result<Self::Srq>;
    /// `depths` are those of the send queue and the receive queue.
    fn create_qp(
        &self,
        device: usize,
        cq: &Self::Cq,
        srq: Option<&Self::Srq>,
        depths: [u32; 2],
    ) -> Result<Self::Qp>;
    fn allocate_block(&self, device: usize, length: usize, access: Access, purpose: Purpose)
    -> Result<Block>;
}
