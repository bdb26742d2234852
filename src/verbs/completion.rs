//! Completion queues, and the channel through which one wakes a sleeping thread.

use std::{
    ffi::{CStr, c_int},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{
    Cq, PrivateContext, RingReservation, TrackedDescriptor,
    error::{Error, Result, available, check, created},
    set_nonblocking, sys,
};

pub struct CompletionChannel {
    raw: NonNull<sys::ibv_comp_channel>,
    descriptor: TrackedDescriptor,
    has_solicited_arming: bool,
    pub context: Arc<PrivateContext>,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for CompletionChannel {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionChannel {}

impl CompletionChannel {
    /// Without `has_solicited_arming`, its queues are always armed for every completion.
    pub fn new(context: &Arc<PrivateContext>, has_solicited_arming: bool) -> Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = created("ibv_create_comp_channel", unsafe {
            sys::ibv_create_comp_channel(context.checked_ptr())
        })?;
        // SAFETY: `drop` ends the tracking before it frees the channel.
        let descriptor = unsafe { TrackedDescriptor::in_field(&raw mut (*raw.as_ptr()).fd) };
        let channel = Self { raw, descriptor, has_solicited_arming, context: context.clone() };
        set_nonblocking(&channel)?;
        Ok(Arc::new(channel))
    }

    /// Takes and acknowledges one notification, if there is one.
    pub fn take_notification(&self) -> Result<bool> {
        self.descriptor.check()?;
        let (mut queue, mut user_data) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive and both results are writable.
        let status = unsafe { sys::ibv_get_cq_event(self.raw.as_ptr(), &mut queue, &mut user_data) };
        let taken = available("ibv_get_cq_event", status)?;
        if taken {
            // SAFETY: a queue cannot be destroyed before its notifications are acknowledged.
            unsafe { sys::ibv_ack_cq_events(queue, 1) };
        }
        Ok(taken)
    }
}

impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        let _ = self.descriptor.untrack();
        // SAFETY: we own it, and its queues held an `Arc` to us.
        unsafe { sys::ibv_destroy_comp_channel(self.raw.as_ptr()) };
    }
}

/// Of a failed completion only `wr_id`, `status`, `qp_num` and `vendor_err` are valid.
pub type WorkCompletion = sys::ibv_wc;

/// The outcome of a work request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status(pub sys::ibv_wc_status);

impl Status {
    pub const SUCCESS: Self = Self(sys::IBV_WC_SUCCESS);
    pub const FLUSHED: Self = Self(sys::IBV_WC_WR_FLUSH_ERR);
    pub const REMOTE_ACCESS: Self = Self(sys::IBV_WC_REM_ACCESS_ERR);
    pub const RETRY_EXCEEDED: Self = Self(sys::IBV_WC_RETRY_EXC_ERR);
    pub const RECEIVER_NOT_READY: Self = Self(sys::IBV_WC_RNR_RETRY_EXC_ERR);
}

impl std::fmt::Display for Status {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        // SAFETY: it returns a static string for any value.
        let text = unsafe { CStr::from_ptr(sys::ibv_wc_status_str(self.0)) };
        write!(out, "{} (status {})", text.to_string_lossy(), self.0)
    }
}

pub struct CompletionQueue {
    pub(super) raw: NonNull<sys::ibv_cq>,
    poll: unsafe extern "C" fn(*mut sys::ibv_cq, c_int, *mut sys::ibv_wc) -> c_int,
    channel: Arc<CompletionChannel>,
    _ring: RingReservation,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for CompletionQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for CompletionQueue {}

impl CompletionQueue {
    pub fn new(channel: &Arc<CompletionChannel>, entries: u32, _ring: RingReservation) -> Result<Arc<Self>> {
        let context = &channel.context;
        let poll =
            context.operations().poll_cq.ok_or(Error { call: "ibv_poll_cq", errno: libc::EOPNOTSUPP })?;
        // SAFETY: the context is open and the channel belongs to it.
        let raw = created("ibv_create_cq", unsafe {
            sys::ibv_create_cq(
                context.checked_ptr(),
                entries as c_int,
                ptr::null_mut(),
                channel.raw.as_ptr(),
                0,
            )
        })?;
        Ok(Arc::new(Self { raw, poll, channel: channel.clone(), _ring }))
    }
}

impl Cq for Arc<CompletionQueue> {
    #[inline]
    fn poll<'a>(&self, room: &'a mut [MaybeUninit<WorkCompletion>]) -> Result<&'a [WorkCompletion]> {
        let first = room.as_mut_ptr().cast();
        // SAFETY: the queue is alive and `room` is writable for the length given.
        let count = unsafe { (self.poll)(self.raw.as_ptr(), room.len() as c_int, first) };
        let count = usize::try_from(count).map_err(|_| Error { call: "ibv_poll_cq", errno: libc::EIO })?;
        // SAFETY: the provider has written `count` entries.
        Ok(unsafe { std::slice::from_raw_parts(first, count) })
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        const CALL: &str = "ibv_req_notify_cq";
        let notify = self.channel.context.operations().req_notify_cq;
        let notify = notify.ok_or(Error { call: CALL, errno: libc::EOPNOTSUPP })?;
        let solicited_only = solicited_only && self.channel.has_solicited_arming;
        // SAFETY: the queue is alive.
        check(CALL, unsafe { notify(self.channel.context.check_for(self.raw), solicited_only.into()) })
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: we own it, and its queue pairs held an `Arc` to us.
        unsafe { sys::ibv_destroy_cq(self.channel.context.check_for(self.raw)) };
    }
}
