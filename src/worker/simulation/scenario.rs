//! The parameters that a seed draws before its schedule starts: devices, receive queues, limits and latencies.

use std::time::Duration;

use fastrand::Rng;

use crate::{
    config::{DeviceTuning, Lane as ReceiveQueueSpec, LaneKind},
    verbs::{CmAddress, LinkKind},
    wire::connection::{Address, ListenAddress, Port},
    worker::config::{Config, DeviceConfig, RailConfig},
};

pub const MAX_WORKERS: usize = 4;
pub const MAX_MESSAGE_LENGTH: usize = 12_000;
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);
pub const PROBE_PORT: u16 = 2;
const LISTEN_PORT: u16 = 1;

#[derive(Debug)]
pub struct WorkerSpec {
    pub process_id: u64,
    pub rail_count: usize,
    pub device_count: usize,
    pub has_atomics: bool,
    pub has_srqs: bool,
    pub has_solicited_events: bool,
    pub has_large_message_queue: bool,
    pub queues: Vec<ReceiveQueueSpec>,
    pub max_inline: u32,
    pub max_queue_depth: u32,
    pub max_pool_buffers: usize,
    pub closes_early: bool,
}

#[derive(Debug)]
pub struct Scenario {
    pub is_iwarp: bool,
    pub workers: Vec<WorkerSpec>,
    pub max_wire_micros: u64,
    pub max_cm_micros: u64,
    pub max_wake_micros: u64,
    pub preemption_percent: u32,
    /// The one application that may stay away until the event thread has moved its work. Two would deadlock.
    pub absent_worker: usize,
    /// Of the messages and completions. With 0, there is no asynchronous transfer.
    pub async_safe_percent: u32,
}

pub fn choose<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

fn draw_queue(rng: &mut Rng, size: u32) -> ReceiveQueueSpec {
    let depth = choose(rng, &[2, 8, 64, 256]);
    let shared =
        LaneKind::Shared { depth, initial: depth.min(choose(rng, &[1, 4, 16])), limit: rng.u32(1..=2) };
    let (window, repost_batch) = (choose(rng, &[4, 4, 5, 7, 8, 12, 24, 255]), choose(rng, &[1, 2, 4, 64]));
    ReceiveQueueSpec { size, window, repost_batch, kind: choose(rng, &[LaneKind::PerPeer, shared]) }
}

impl Scenario {
    pub fn draw(rng: &mut Rng) -> Self {
        let is_iwarp = rng.u32(0..3) == 0;
        let sizes =
            choose::<&[u32]>(rng, &[&[128], &[128, 600], &[2048], &[2048, 3000], &[256, 2048, 2500, 4096]]);
        let early_close_percent = choose(rng, &[0, 0, 0, 50]);
        let workers: Vec<_> = (0..rng.u64(2..=MAX_WORKERS as u64))
            .map(|index| {
                let has_large_message_queue = sizes.last() >= Some(&2048) && rng.u32(0..3) == 0;
                let sizes = sizes.iter().copied().chain(has_large_message_queue.then_some(6000));
                let rail_count = rng.usize(1..=2);
                WorkerSpec {
                    process_id: rng.u64(..) << 8 | index,
                    rail_count,
                    device_count: rng.usize(1..=rail_count),
                    has_atomics: !is_iwarp && rng.u32(0..3) != 0,
                    has_srqs: !is_iwarp && rng.u32(0..8) != 0,
                    has_solicited_events: !is_iwarp && rng.u32(0..8) != 0,
                    has_large_message_queue,
                    queues: sizes.map(|size| draw_queue(rng, size)).collect(),
                    max_inline: choose(rng, &[0, 32, 220]),
                    max_queue_depth: choose(rng, &[4, 16, 1024, 1024]),
                    max_pool_buffers: choose(rng, &[1, 3, usize::MAX, usize::MAX]),
                    closes_early: rng.u32(0..100) < early_close_percent,
                }
            })
            .collect();
        Self {
            is_iwarp,
            absent_worker: rng.usize(..workers.len()),
            workers,
            max_wire_micros: choose(rng, &[2, 50, 2000]),
            max_cm_micros: choose(rng, &[10, 500, 20_000]),
            max_wake_micros: choose(rng, &[5, 200, 20_000]),
            preemption_percent: choose(rng, &[0, 10, 50]),
            async_safe_percent: choose(rng, &[0, 0, 90, 100]),
        }
    }

    pub fn draw_config(&self, rng: &mut Rng, worker: usize) -> Config {
        let spec = &self.workers[worker];
        let tuning = DeviceTuning {
            solicited_events: spec.has_solicited_events,
            max_unsignaled_send_size: choose(rng, &[0, 512, u32::MAX, u32::MAX]),
            idle_polls_before_yield: choose(rng, &[1, 512]),
            max_coalesced_messages: choose(rng, &[3, 32]),
            ..DeviceTuning::default()
        };
        let create_device = |index| DeviceConfig {
            name: format!("sim{index}"),
            is_iwarp: self.is_iwarp,
            has_atomics: spec.has_atomics,
            max_queue_depth: spec.max_queue_depth,
            max_srq_depth: if spec.has_srqs { 1024 } else { 0 },
            max_cq_size: 1 << 16,
            max_qp_count: 1024,
            max_rd_atomic: 4,
            tuning,
        };
        let draw_rail = |index| RailConfig {
            device: index % spec.device_count,
            port: index as u8 + 1,
            mtu: 5,
            rate_mbps: choose(rng, &[25_000, 100_000]),
            max_rdma_length: choose(rng, &[1000, u32::MAX]),
        };
        let largest_size = spec.queues[spec.queues.len() - 1].size as usize;
        Config {
            devices: (0..spec.device_count).map(create_device).collect(),
            rails: (0..spec.rail_count).map(draw_rail).collect(),
            atomic_device: spec.has_atomics.then_some(0),
            queues: spec.queues.clone(),
            has_large_message_queue: spec.has_large_message_queue,
            max_unfragmented_length: largest_size.min(choose(rng, &[1024, usize::MAX, usize::MAX])),
            max_message_length: MAX_MESSAGE_LENGTH,
            flush_delay: Duration::from_micros(choose(rng, &[0, 400, 400])),
            connect_timeout: CONNECT_TIMEOUT,
            send_buffer_limit: choose(rng, &[0, 4000, 1 << 20]),
            max_pool_buffers: spec.max_pool_buffers,
            min_cq_size: choose(rng, &[1, 100, 1000]),
            stripe_threshold: choose(rng, &[0, 5000]),
            allow_different_subnets: false,
        }
    }

    pub fn create_address(&self, worker: usize) -> Address {
        let spec = &self.workers[worker];
        let create_port = |rail| Port {
            link: if self.is_iwarp { LinkKind::IWarp } else { LinkKind::InfiniBand },
            subnet_prefix: 0,
            rate_mbps: None,
            addresses: vec![ListenAddress {
                address: create_cm_address(worker, rail),
                prefix_len: 24,
                probe_port: PROBE_PORT,
            }],
        };
        let common_queues = &spec.queues[..spec.queues.len() - usize::from(spec.has_large_message_queue)];
        Address {
            id: spec.process_id,
            secret: [worker as u8 + 1; 16],
            host: worker.to_string(),
            queue_sizes: common_queues.iter().map(|queue| queue.size).collect(),
            has_large_message_queue: spec.has_large_message_queue,
            receive_queues: String::new(),
            ports: (0..spec.rail_count).map(create_port).collect(),
        }
    }
}

/// An arbitrary one, for unit tests.
pub fn create_config(is_iwarp: bool) -> Config {
    let rng = &mut Rng::with_seed(0);
    Scenario { is_iwarp, ..Scenario::draw(rng) }.draw_config(rng, 0)
}

/// Each rail is a subnet.
pub fn create_cm_address(worker: usize, rail: usize) -> CmAddress {
    CmAddress::Ip(([10, 0, rail as u8, worker as u8], LISTEN_PORT).into())
}

pub fn parse_worker_index(address: CmAddress) -> usize {
    let CmAddress::Ip(std::net::SocketAddr::V4(address)) = address else { panic!("{address} is not IPv4") };
    address.ip().octets()[3].into()
}
