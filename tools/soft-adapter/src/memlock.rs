//! Pinned memory, counted against `registration_limit`: regions, and the rings of queues.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;

use btl_verbs_soft_core::fabric::Ring;
use btl_verbs_soft_core::shared::Counter;

use crate::adapter::Adapter;
use crate::boundary::Result;

// SAFETY: the call takes no pointer.
pub static PAGE: LazyLock<usize> = LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);

/// Whole pages, which count until this is dropped.
pub struct PinnedPages {
    adapter: &'static Adapter,
    bytes: u64,
}

impl Adapter {
    pub fn pin_pages(&'static self, bytes: u64) -> Result<PinnedPages> {
        let bytes = bytes.next_multiple_of(*PAGE as u64);
        let limit = self.view.fabric.registration_limit.unwrap_or(u64::MAX);
        let add_bytes = |before: u64| before.checked_add(bytes).filter(|&after| after <= limit);
        let before = self.pinned_bytes.try_update(Relaxed, Relaxed, add_bytes).map_err(|_| libc::ENOMEM)?;
        self.process.counter(Counter::PeakPinnedBytes).fetch_max(before + bytes, Relaxed);
        Ok(PinnedPages { adapter: self, bytes })
    }

    pub fn pin_ring(&'static self, ring: &Ring, depth: u32) -> Result<PinnedPages> {
        self.pin_pages(ring.compute_bytes(depth).ok_or(libc::EINVAL)?)
    }
}

impl Drop for PinnedPages {
    fn drop(&mut self) {
        self.adapter.pinned_bytes.fetch_sub(self.bytes, Relaxed);
    }
}
