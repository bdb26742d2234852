//! Protection domains and registered memory.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use super::{
    Context, PrivateContext,
    error::{Error, Result, created},
    sys,
};

bitflags::bitflags! {
    #[repr(transparent)]
    #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    pub struct Access: u32 {
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        const REMOTE_ATOMIC = sys::IBV_ACCESS_REMOTE_ATOMIC;
    }
}

impl Access {
    /// For the local buffer of an RDMA read or an atomic. On iWARP the response arrives as a write.
    pub fn for_read_target(is_iwarp: bool) -> Self {
        if is_iwarp { Self::LOCAL_WRITE | Self::REMOTE_WRITE } else { Self::LOCAL_WRITE }
    }
}

impl Access {
    /// A hint that writes to the region may reach memory in any order. It is no right, so `from_bits` refuses it.
    pub const RELAXED_ORDERING: Self = Self::from_bits_retain(sys::IBV_ACCESS_RELAXED_ORDERING);
}

/// What holds for every region on a device.
#[derive(Clone, Copy)]
pub struct RegionPolicy {
    pub max_length: usize,
    /// Whether `Access::RELAXED_ORDERING` is passed to the driver.
    pub allows_relaxed: bool,
}

pub struct ProtectionDomain {
    raw: NonNull<sys::ibv_pd>,
    pub policy: RegionPolicy,
    pub context: Arc<PrivateContext>,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for ProtectionDomain {}
// SAFETY: as for `Send`.
unsafe impl Sync for ProtectionDomain {}

impl ProtectionDomain {
    /// Opens a private context on the device of `shared`, which the queues of this domain must use too.
    pub fn new(shared: Context, policy: RegionPolicy) -> Result<Arc<Self>> {
        let context = PrivateContext::open(shared)?;
        // SAFETY: the context is open.
        let raw = created("ibv_alloc_pd", unsafe { sys::ibv_alloc_pd(context.checked_ptr()) })?;
        Ok(Arc::new(Self { raw, policy, context }))
    }

    pub(super) fn checked_ptr(&self) -> *mut sys::ibv_pd {
        self.context.check_for(self.raw)
    }
}

impl Drop for ProtectionDomain {
    fn drop(&mut self) {
        // SAFETY: we own it, and everything made from it held an `Arc` to us.
        unsafe { sys::ibv_dealloc_pd(self.checked_ptr()) };
    }
}

pub struct MemoryRegion {
    raw: NonNull<sys::ibv_mr>,
    pub lkey: u32,
    pub rkey: u32,
    domain: Arc<ProtectionDomain>,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for MemoryRegion {}
// SAFETY: as for `Send`.
unsafe impl Sync for MemoryRegion {}

impl MemoryRegion {
    /// # Safety
    /// While the region lives, the device may touch `range` in the ways that `access` allows.
    pub unsafe fn new(
        domain: &Arc<ProtectionDomain>,
        range: Range<usize>,
        mut access: Access,
    ) -> Result<Self> {
        if range.len() > domain.policy.max_length {
            // Drivers say `EINVAL`, which has many other causes.
            return Err(Error { call: "ibv_reg_mr", errno: libc::EMSGSIZE });
        }
        if !domain.policy.allows_relaxed {
            access.remove(Access::RELAXED_ORDERING);
        }
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC) {
            access |= Access::LOCAL_WRITE; // ibv_reg_mr(3) demands it
        }
        // SAFETY: the domain is alive, the kernel checks the range, and the caller answers for its use.
        let raw = created("ibv_reg_mr", unsafe {
            sys::ibv_reg_mr(domain.checked_ptr(), range.start as _, range.len(), access.bits() as _)
        })?;
        // SAFETY: it has just been created.
        let &sys::ibv_mr { lkey, rkey, .. } = unsafe { raw.as_ref() };
        Ok(Self { raw, lkey, rkey, domain: domain.clone() })
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { sys::ibv_dereg_mr(self.domain.context.check_for(self.raw)) };
    }
}
