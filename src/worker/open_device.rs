//! Opens a device, and finds out by trial whether it works and what inline size it has.

use std::sync::Arc;

use super::config::SEND_DEPTH;
use crate::{
    config::DeviceTuning,
    discovery::Device,
    verbs::{
        CompletionChannel, CompletionQueue, Cq, ProtectionDomain, QueuePair, QueuePairShape, RegionPolicy,
        Result,
    },
};

/// No call tells a device's inline size, so these are tried in turn. 220 fills whole cache lines on mlx5; 101, 96
/// and 48 are the limits of other drivers.
const INLINE_SIZES: [u32; 7] = [220, 128, 101, 96, 64, 48, 32];

/// It has no queue and no registration, so it pins no memory.
pub struct OpenDevice {
    pub domain: Arc<ProtectionDomain>,
    pub channel: Arc<CompletionChannel>,
    pub inline_size: u32,
    pub tuning: DeviceTuning,
}

impl OpenDevice {
    pub fn new(device: &Device) -> Result<Self> {
        let tuning = device.tuning;
        let policy =
            RegionPolicy { max_length: device.max_region_length, allows_relaxed: tuning.relaxed_ordering };
        let domain = ProtectionDomain::new(device.context, policy)?;
        let channel = CompletionChannel::new(&domain.context, tuning.solicited_arming)?;
        let cq = CompletionQueue::new(&channel, 2, None)?;
        cq.arm(true)?;

        let create_qp = |inline| {
            let send_depth = SEND_DEPTH.min(device.max_queue_depth);
            let shape =
                QueuePairShape { completions: &cq, shared: None, send_depth, receive_depth: 1, inline };
            QueuePair::new(&domain, shape, None).map(|_| inline)
        };
        let sizes = device.max_inline.into_iter().chain(INLINE_SIZES).filter(|_| tuning.inline_sends);
        let inline_size = sizes.map(create_qp).find(Result::is_ok).unwrap_or_else(|| create_qp(0))?;
        Ok(Self { domain, channel, inline_size, tuning })
    }
}
