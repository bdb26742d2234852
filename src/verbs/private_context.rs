//! A device context with one user, and its asynchronous events.

use std::{
    os::fd::{AsFd, BorrowedFd},
    ptr::NonNull,
    sync::Arc,
};

use super::{
    Context, TrackedDescriptor,
    error::{Result, available, created},
    set_nonblocking, sys,
};

pub const PORT_IS_DOWN: &str = "is down";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AsyncEvent {
    /// `queue` is its `Srq::id`.
    SharedQueueLow {
        queue: usize,
    },
    /// A packet reached this queue pair before its connection was confirmed.
    FirstPacket {
        qp_num: u32,
    },
    QueuePairFailed {
        qp_num: u32,
        what: &'static str,
    },
    /// The device, or a completion or shared receive queue on it, cannot be used again.
    DeviceFailed {
        what: &'static str,
    },
    PortChanged {
        port: u8,
        what: &'static str,
    },
    Other {
        code: u32,
    },
}

/// Whoever reads an event from librdmacm's context takes it from every other worker and library in the process. A
/// private context gets the events of its own queues, and a copy of each port and device event. Connections do not
/// need librdmacm's, since they name a queue pair by its number.
pub struct PrivateContext {
    raw: NonNull<sys::ibv_context>,
    /// `None` for a provider without a kernel driver.
    command_descriptor: Option<TrackedDescriptor>,
    async_descriptor: TrackedDescriptor,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for PrivateContext {}
// SAFETY: as for `Send`.
unsafe impl Sync for PrivateContext {}

impl PrivateContext {
    /// Opens the device of `shared` again.
    pub fn open(shared: Context) -> Result<Arc<Self>> {
        // SAFETY: an open context keeps its device alive.
        let raw = created("ibv_open_device", unsafe { sys::ibv_open_device((*shared.0.as_ptr()).device) })?;
        // SAFETY: it has just been opened, and `drop` ends the tracking before it frees the context.
        let context = unsafe {
            let command_field = &raw mut (*raw.as_ptr()).cmd_fd;
            Self {
                raw,
                command_descriptor: (*command_field >= 0).then(|| TrackedDescriptor::in_field(command_field)),
                async_descriptor: TrackedDescriptor::in_field(&raw mut (*raw.as_ptr()).async_fd),
            }
        };
        set_nonblocking(&context)?;
        Ok(Arc::new(context))
    }

    /// For a call on `object`, of this context, that may use the command descriptor. After a failed check, all such
    /// calls fail with `EBADF`.
    pub(super) fn check_for<T>(&self, object: NonNull<T>) -> *mut T {
        let _ = self.command_descriptor.as_ref().map(TrackedDescriptor::check);
        object.as_ptr()
    }

    pub(super) fn checked_ptr(&self) -> *mut sys::ibv_context {
        self.check_for(self.raw)
    }

    /// The provider's data-path functions, which the C header calls from inline code.
    pub(super) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the table is filled when the device is opened and not changed afterwards.
        unsafe { &(*self.raw.as_ptr()).ops }
    }

    /// Takes and acknowledges one event.
    pub fn next_event(&self) -> Result<Option<AsyncEvent>> {
        self.async_descriptor.check()?;
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open and `raw` is writable.
        if !available("ibv_get_async_event", unsafe {
            sys::ibv_get_async_event(self.raw.as_ptr(), &mut raw)
        })? {
            return Ok(None);
        }
        // SAFETY: called for queue-pair events only; the pair cannot be destroyed before the acknowledgement.
        let qp_num = || unsafe { (*raw.element.qp).qp_num };
        // SAFETY: called for port events only, which fill this member.
        let port = || unsafe { raw.element.port_num } as u8;
        let port_changed = |what| AsyncEvent::PortChanged { port: port(), what };
        let qp_failed = |what| AsyncEvent::QueuePairFailed { qp_num: qp_num(), what };
        let event = match raw.event_type {
            sys::IBV_EVENT_SRQ_LIMIT_REACHED => {
                // SAFETY: this event fills that member.
                AsyncEvent::SharedQueueLow { queue: unsafe { raw.element.srq }.addr() }
            }
            sys::IBV_EVENT_COMM_EST => AsyncEvent::FirstPacket { qp_num: qp_num() },
            sys::IBV_EVENT_QP_FATAL => qp_failed("fatal queue pair error"),
            sys::IBV_EVENT_QP_REQ_ERR => qp_failed("invalid request from the peer"),
            sys::IBV_EVENT_QP_ACCESS_ERR => qp_failed("access violation by the peer"),
            sys::IBV_EVENT_DEVICE_FATAL => AsyncEvent::DeviceFailed { what: "fatal device error" },
            sys::IBV_EVENT_CQ_ERR => AsyncEvent::DeviceFailed { what: "completion queue error" },
            sys::IBV_EVENT_SRQ_ERR => AsyncEvent::DeviceFailed { what: "shared receive queue error" },
            sys::IBV_EVENT_PORT_ACTIVE => port_changed("is up"),
            sys::IBV_EVENT_PORT_ERR => port_changed(PORT_IS_DOWN),
            sys::IBV_EVENT_LID_CHANGE => port_changed("has a new LID"),
            sys::IBV_EVENT_GID_CHANGE => port_changed("has a new GID table"),
            sys::IBV_EVENT_PKEY_CHANGE => port_changed("has a new partition table"),
            sys::IBV_EVENT_SM_CHANGE | sys::IBV_EVENT_CLIENT_REREGISTER => {
                port_changed("has a new subnet manager")
            }
            code => AsyncEvent::Other { code },
        };
        // SAFETY: `raw` came from `ibv_get_async_event` and is acknowledged only here.
        unsafe { sys::ibv_ack_async_event(&mut raw) };
        Ok(Some(event))
    }
}

/// Readable when there is an event.
impl AsFd for PrivateContext {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.async_descriptor.as_fd()
    }
}

impl Drop for PrivateContext {
    fn drop(&mut self) {
        for descriptor in self.command_descriptor.iter().chain([&self.async_descriptor]) {
            let _ = descriptor.untrack();
        }
        // SAFETY: we own it, and everything made from it held an `Arc` to us.
        unsafe { sys::ibv_close_device(self.raw.as_ptr()) };
    }
}
