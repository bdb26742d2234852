//! The locked-memory limit as one budget, from which all pinned memory of the process is taken.
//!
//! Pinning that only makes traffic faster gets a part of the limit, so that new connections find the rest.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// The limit is the process's, so all its workers share these.
static REQUIRED_BYTES: AtomicU64 = AtomicU64::new(0);
static REGION_BYTES: AtomicU64 = AtomicU64::new(0);
static GROWTH_BYTES: AtomicU64 = AtomicU64::new(0);
static ZERO_COPY_BYTES: AtomicU64 = AtomicU64::new(0);
static STANDBY_BYTES: AtomicU64 = AtomicU64::new(0);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The first buffers of a queue, or a window.
    Required,
    /// Application memory that cannot be copied instead, and is not a window.
    Region,
    /// Further buffers of a queue or a pool. They stay pinned, and traffic goes on without them.
    Growth,
    /// A transfer's buffer, which is copied if it is refused.
    ZeroCopy,
}

impl Purpose {
    fn total(self) -> &'static AtomicU64 {
        match self {
            Self::Required => &REQUIRED_BYTES,
            Self::Region => &REGION_BYTES,
            Self::Growth => &GROWTH_BYTES,
            Self::ZeroCopy => &ZERO_COPY_BYTES,
        }
    }
}

/// Counts against the budget until it is dropped.
pub struct Reservation {
    total: &'static AtomicU64,
    bytes: u64,
}

impl Reservation {
    /// Keeps optional pinning out of `bytes` that a device will need at its first connection. It pins nothing.
    pub fn for_standby(bytes: u64) -> Self {
        STANDBY_BYTES.fetch_add(bytes, Relaxed);
        Self { total: &STANDBY_BYTES, bytes }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub struct Budget {
    pub limit: Option<u64>,
    /// Without an SRQ, or with pinned rings, every connection pins memory, so more of the limit is kept free.
    pub has_per_peer_queues: bool,
}

impl Budget {
    pub fn reserve(&self, purpose: Purpose, bytes: usize) -> Option<Reservation> {
        // Counted before the check, so that two threads cannot both take the last bytes.
        let reservation = Reservation { total: purpose.total(), bytes: bytes as u64 };
        purpose.total().fetch_add(reservation.bytes, Relaxed);
        let required = REQUIRED_BYTES.load(Relaxed).saturating_add(REGION_BYTES.load(Relaxed));
        self.allows(purpose, [required, GROWTH_BYTES.load(Relaxed), ZERO_COPY_BYTES.load(Relaxed)])
            .then_some(reservation)
    }

    /// Whether evicting cached registrations could make `reserve` succeed.
    pub fn could_reserve(&self, purpose: Purpose, bytes: usize) -> bool {
        let (bytes, required, growth) =
            (bytes as u64, REQUIRED_BYTES.load(Relaxed), GROWTH_BYTES.load(Relaxed));
        match purpose {
            Purpose::Required | Purpose::Region => {
                self.allows(purpose, [required.saturating_add(bytes), growth, 0])
            }
            Purpose::Growth => self.allows(purpose, [required, growth + bytes, 0]),
            Purpose::ZeroCopy => self.allows(purpose, [required, growth, bytes]),
        }
    }

    fn allows(&self, purpose: Purpose, [required, growth, zero_copy]: [u64; 3]) -> bool {
        let Some(limit) = self.limit else { return true };
        let optional = growth.saturating_add(zero_copy);
        let available = limit.saturating_sub(required).saturating_sub(STANDBY_BYTES.load(Relaxed));
        let max_optional = available / 4 * if self.has_per_peer_queues { 2 } else { 3 };
        match purpose {
            Purpose::Required => required.saturating_add(optional) <= limit,
            Purpose::Region => required.saturating_add(optional) <= limit / 16 * 15,
            Purpose::Growth => optional <= max_optional && growth <= limit / 4,
            Purpose::ZeroCopy => optional <= max_optional,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Purpose::*, *};

    #[test]
    fn optional_pinning_leaves_memory_for_connections() {
        let budget = Budget { limit: Some(1600), has_per_peer_queues: false };
        assert!(budget.allows(ZeroCopy, [400, 100, 800]) && !budget.allows(ZeroCopy, [400, 100, 801]));
        assert!(budget.allows(Growth, [400, 400, 0]) && !budget.allows(Growth, [400, 401, 0]));
        assert!(!budget.allows(Growth, [400, 101, 800]));
        assert!(budget.allows(Required, [700, 100, 800]) && !budget.allows(Required, [701, 100, 800]));
        assert!(budget.allows(Region, [1500, 0, 0]) && !budget.allows(Region, [1501, 0, 0]));

        let budget = Budget { has_per_peer_queues: true, ..budget };
        assert!(budget.allows(ZeroCopy, [400, 100, 500]) && !budget.allows(ZeroCopy, [400, 100, 501]));
    }
}
