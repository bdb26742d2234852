//! The queue operations of the data path. Statically dispatched, so that tests can substitute a simulated device.

use std::mem::MaybeUninit;

use super::{InlineSend, Result, SendWr, WorkCompletion, sys};

/// A completion queue. A clone is the same queue, here and below.
pub trait Cq: Clone + Send {
    fn poll<'a>(&self, batch: &'a mut [MaybeUninit<WorkCompletion>]) -> Result<&'a [WorkCompletion]>;

    /// Requests one notification, at the next completion, or only at one that is solicited or has failed.
    fn arm(&self, solicited_only: bool) -> Result<()>;
}

/// A queue pair's own receive queue, or an SRQ.
pub trait ReceiveQueue {
    /// # Safety
    /// `first` starts a valid list. Its buffers are registered, and are the device's until they complete or the queue
    /// is destroyed.
    unsafe fn post_receives(&self, first: *mut sys::ibv_recv_wr) -> Result<()>;
}

pub trait Srq: ReceiveQueue + Clone + Send {
    /// What its limit event carries.
    fn id(&self) -> usize;

    /// Requests one event, when fewer than `limit` receives are left.
    fn arm_limit(&self, limit: u32) -> Result<()>;
}

pub trait Qp: ReceiveQueue + Clone + Send {
    fn qp_num(&self) -> u32;

    /// The inline size that the device granted.
    fn max_inline(&self) -> u32;

    /// Posts all of them with one doorbell.
    ///
    /// # Safety
    /// Each `local` is valid, and unless inline is registered and stays valid until it completes.
    unsafe fn post<const N: usize>(&self, requests: [SendWr; N]) -> Result<()>;

    fn post_inline(&self, send: &mut InlineSend) -> Result<()>;

    /// Stops all traffic. Outstanding requests complete as flushed.
    fn modify_to_error(&self) -> Result<()>;
}
