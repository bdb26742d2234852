//! What a worker needs to know of its devices and settings. It is resolved once, and holds no device handle.

use std::time::Duration;

use crate::{
    config::{DeviceTuning, Lane as ReceiveQueueSpec, LaneKind, Settings},
    discovery::{Plan, Ring},
    wire::frame,
};

/// The WQEs of each send queue, if the device allows as many.
pub(super) const SEND_DEPTH: u32 = 64;
/// A smaller receive queue could not hold a coalesced burst, so its messages use the next.
const MIN_PRIMARY_QUEUE_SIZE: u32 = 2048;
/// A rendezvous request with its keys must go, in fragments if the queues are smaller.
const MIN_MESSAGE_LIMIT: usize = 256;

pub struct DeviceConfig {
    pub name: String,
    pub is_iwarp: bool,
    pub has_atomics: bool,
    pub max_queue_depth: u32,
    /// 0 without SRQs.
    pub max_srq_depth: u32,
    pub max_cq_size: u32,
    pub max_qp_count: u32,
    pub max_rd_atomic: u8,
    pub tuning: DeviceTuning,
}

impl DeviceConfig {
    /// Drivers add an entry and round up, so a deep SRQ of 2^n entries gives one up to halve its pinned ring.
    pub fn fit_srq_depth(&self, depth: u32) -> u32 {
        let depth = depth.min(self.max_srq_depth);
        depth - u32::from(self.tuning.pinned_rings && depth >= 256 && depth.is_power_of_two())
    }
}

pub struct RailConfig {
    pub device: usize,
    pub port: u8,
    /// As an `ibv_mtu`.
    pub mtu: u8,
    /// At start-up.
    pub rate_mbps: u32,
    pub max_rdma_length: u32,
}

pub struct Config {
    pub devices: Vec<DeviceConfig>,
    pub rails: Vec<RailConfig>,
    /// The device that does every atomic on this process's memory. Without one the CPU does.
    pub atomic_device: Option<usize>,
    /// By rising size.
    pub queues: Vec<ReceiveQueueSpec>,
    /// Whether the last queue is used only with peers that have it too.
    pub has_large_message_queue: bool,
    /// Slices and send requests above this length are fragmented.
    pub max_unfragmented_length: usize,
    pub max_message_length: usize,
    /// Zero turns coalescing off.
    pub flush_delay: Duration,
    pub connect_timeout: Duration,
    pub send_buffer_limit: usize,
    pub max_pool_buffers: usize,
    pub min_cq_size: u32,
    pub stripe_threshold: usize,
    pub allow_different_subnets: bool,
}

impl Config {
    pub fn new(plan: &Plan, settings: &Settings) -> Self {
        let devices = plan.devices.iter().map(|device| DeviceConfig {
            name: device.name.clone(),
            is_iwarp: device.iwarp,
            has_atomics: device.atomics,
            max_queue_depth: device.max_queue_depth,
            max_srq_depth: device.max_shared_depth,
            max_cq_size: device.max_completions,
            max_qp_count: device.max_queue_pairs,
            max_rd_atomic: device.max_reads,
            tuning: device.tuning,
        });
        let rails = plan.rails.iter().map(|rail| RailConfig {
            device: rail.device,
            port: rail.port,
            mtu: rail.mtu,
            rate_mbps: rail.megabits,
            max_rdma_length: rail.max_message,
        });
        Self {
            devices: devices.collect(),
            rails: rails.collect(),
            atomic_device: plan.find_atomic_device(),
            queues: plan.lanes.clone(),
            has_large_message_queue: plan.has_long_lane,
            max_unfragmented_length: plan.longest_whole,
            max_message_length: plan.longest_parcel().max(MIN_MESSAGE_LIMIT),
            flush_delay: settings.flush_delay,
            connect_timeout: settings.connect_timeout,
            send_buffer_limit: settings.send_buffer_limit,
            max_pool_buffers: settings.free_list_max.map_or(usize::MAX, |count| count as usize),
            min_cq_size: settings.cq_size,
            stripe_threshold: settings.stripe_threshold,
            allow_different_subnets: settings.allow_different_subnets,
        }
    }

    /// The smallest queue that is used. Its queue pairs also carry RMA and atomics.
    pub fn find_primary_queue(&self) -> usize {
        let is_large_enough = |queue: &ReceiveQueueSpec| queue.size >= MIN_PRIMARY_QUEUE_SIZE;
        self.queues.iter().position(is_large_enough).unwrap_or(self.queues.len() - 1)
    }

    #[inline]
    pub fn get_frame_size(&self, queue_index: usize) -> usize {
        self.queues[queue_index].size as usize + frame::OVERHEAD
    }

    pub fn get_device_of(&self, rail: usize) -> &DeviceConfig {
        &self.devices[self.rails[rail].device]
    }

    pub fn get_idle_polls_before_yield(&self) -> u32 {
        self.devices.iter().map(|device| device.tuning.idle_polls_before_yield).min().unwrap_or(u32::MAX)
    }

    /// About how much locked memory it takes to talk to one peer, through the first device.
    pub fn estimate_min_locked_bytes(&self) -> u64 {
        const SMALL_BUFFER_BYTES: usize = 128 << 10;
        let (primary, device) = (self.find_primary_queue(), &self.devices[0]);
        let (buffer_count, srq_depth) = match self.queues[primary].kind {
            LaneKind::Shared { initial, depth, .. } => (initial.max(8), device.fit_srq_depth(depth)),
            LaneKind::PerPeer => (8, 0),
        };
        let rings = [
            Ring::Cq { size: self.min_cq_size.min(device.max_cq_size) },
            Ring::Srq { depth: srq_depth },
            Ring::Qp { send_depth: SEND_DEPTH, receive_depth: self.queues[primary].window },
        ];
        let ring_bytes: usize =
            rings.into_iter().filter(|_| device.tuning.pinned_rings).map(Ring::estimate_bytes).sum();
        let receive_bytes = buffer_count as usize * self.get_frame_size(primary);
        (receive_bytes + self.get_frame_size(self.queues.len() - 1) + SMALL_BUFFER_BYTES + ring_bytes) as u64
    }
}
