//! A shared receive queue.

use std::{
    ffi::c_int,
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{
    ProtectionDomain, ReceiveQueue, RingReservation, Srq,
    error::{Error, Result, check, created},
    sys,
};

pub struct SharedReceiveQueue {
    pub(super) raw: NonNull<sys::ibv_srq>,
    post: unsafe extern "C" fn(*mut sys::ibv_srq, *mut sys::ibv_recv_wr, *mut *mut sys::ibv_recv_wr) -> c_int,
    domain: Arc<ProtectionDomain>,
    _ring: RingReservation,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for SharedReceiveQueue {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedReceiveQueue {}

impl SharedReceiveQueue {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        depth: u32,
        srq_limit: u32,
        _ring: RingReservation,
    ) -> Result<Arc<Self>> {
        let post = domain.context.operations().post_srq_recv;
        let post = post.ok_or(Error { call: "ibv_post_srq_recv", errno: libc::EOPNOTSUPP })?;
        let attr = sys::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit };
        let mut init = sys::ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is alive and `init` is writable.
        let raw = created("ibv_create_srq", unsafe { sys::ibv_create_srq(domain.checked_ptr(), &mut init) })?;
        Ok(Arc::new(Self { raw, post, domain: domain.clone(), _ring }))
    }
}

impl Srq for Arc<SharedReceiveQueue> {
    fn id(&self) -> usize {
        self.raw.addr().get()
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        let mut attr = sys::ibv_srq_attr { srq_limit: limit, ..Default::default() };
        // SAFETY: the queue is alive and `attr` is writable.
        check("ibv_modify_srq", unsafe {
            sys::ibv_modify_srq(self.domain.context.check_for(self.raw), &mut attr, sys::IBV_SRQ_LIMIT as _)
        })
    }
}

impl ReceiveQueue for Arc<SharedReceiveQueue> {
    #[inline]
    unsafe fn post_receives(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        // SAFETY: the function is this queue's provider's; the rest is the caller's promise.
        check("ibv_post_srq_recv", unsafe { (self.post)(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }
}

impl Drop for SharedReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: we own it, and its queue pairs held an `Arc` to us.
        unsafe { sys::ibv_destroy_srq(self.domain.context.check_for(self.raw)) };
    }
}
