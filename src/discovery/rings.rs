//! The locked memory of a queue's ring, on a device with `pinned_rings`.
//!
//! No call reports it. The entry sizes follow mlx5 with our attributes, and for an SRQ bnxt_re.

const CQE_BYTES: usize = 64;
const SEND_WQE_BYTES: usize = 512;
const RECEIVE_WQE_BYTES: usize = 32;
const SRQ_WQE_BYTES: usize = 128;

#[derive(Clone, Copy)]
pub enum Ring {
    Cq {
        size: u32,
    },
    Srq {
        depth: u32,
    },
    /// `receive_depth` is 0 with an SRQ.
    Qp {
        send_depth: u32,
        receive_depth: u32,
    },
}

impl Ring {
    pub fn estimate_bytes(self) -> usize {
        let round_up = |count: u32| (count as usize).next_power_of_two();
        match self {
            Self::Cq { size } => round_up(size.saturating_add(1)) * CQE_BYTES,
            Self::Srq { depth } => round_up(depth.saturating_add(1)) * SRQ_WQE_BYTES,
            Self::Qp { send_depth, receive_depth: 0 } => round_up(send_depth) * SEND_WQE_BYTES,
            Self::Qp { send_depth, receive_depth } => {
                round_up(send_depth) * SEND_WQE_BYTES + round_up(receive_depth) * RECEIVE_WQE_BYTES
            }
        }
    }
}

/// A CQ is sized for connections that may never come, so one takes at most 1/16 of the limit, or 64 KiB.
pub(super) fn get_max_cq_size(memlock_limit: u64) -> u32 {
    count_entries(memlock_limit / 16, CQE_BYTES).max(1023)
}

/// With the default buffer size, the limit could not fill a deeper SRQ.
pub(super) fn get_max_srq_depth(memlock_limit: u64) -> u32 {
    count_entries(memlock_limit / 256, SRQ_WQE_BYTES).max(31)
}

/// The most that a ring of up to `bytes` holds: one below a power of two.
fn count_entries(bytes: u64, entry_bytes: usize) -> u32 {
    (1 << (bytes / entry_bytes as u64).clamp(1, u32::MAX.into()).ilog2()) - 1
}
