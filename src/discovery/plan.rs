//! The outcome of start-up's second phase: all that the transport needs to prepare itself.

use super::survey::rate_of;
use crate::{
    config::{DeviceTuning, Ladder, Lane, Notice, Rate, Selector},
    verbs::{CmAddress, Context, LinkKind},
};

/// A registration handle carries one key for each device, so their number is fixed.
pub const MAX_DEVICES: usize = 16;

/// The weight of a port whose speed or width is unknown.
pub(super) const ASSUMED_MEGABITS: u32 = 10_000;

pub struct Plan {
    /// At most `MAX_DEVICES`, each with a rail.
    pub devices: Vec<Device>,
    /// The ports in use, best first. Never empty.
    pub rails: Vec<Rail>,
    /// The receive queues by rising size, one of each size. Never empty.
    pub lanes: Vec<Lane>,
    /// Whether the last of them is an extra, which is used only with peers that have it too.
    pub has_long_lane: bool,
    /// The `receive_queues` in force, as it was written.
    pub receive_queues: String,
    /// Where it came from.
    pub receive_queues_source: String,
    /// Like the next two, it counts the caller's header.
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    /// A longer message of Open MPI goes in parts.
    pub longest_whole: usize,
    pub notices: Vec<Notice>,
}

impl Plan {
    pub fn get_device_of(&self, rail: usize) -> &Device {
        &self.devices[self.rails[rail].device]
    }

    /// The device that does every atomic on this process's memory, for some peers by loopback. Without one the CPU does.
    pub fn find_atomic_device(&self) -> Option<usize> {
        let Rail { device, addresses, .. } = &self.rails[0];
        let can_loop_back = CmAddress::can_loop_back(addresses.iter().map(|own| own.address));
        (self.devices[*device].atomics && can_loop_back).then_some(*device)
    }

    /// Such as `mlx5_0:1`.
    pub fn get_port_name(&self, rail: usize) -> String {
        format!("{}:{}", self.get_device_of(rail).name, self.rails[rail].port)
    }

    /// Those that every peer must have.
    pub fn common_lanes(&self) -> &[Lane] {
        &self.lanes[..self.lanes.len() - usize::from(self.has_long_lane)]
    }

    pub fn largest_common_queue(&self) -> usize {
        self.common_lanes().last().map_or(0, |lane| lane.size as usize)
    }

    pub fn longest_parcel(&self) -> usize {
        self.largest_common_queue().max(self.eager_limit)
    }
}

pub struct Device {
    pub context: Context,
    pub name: String,
    pub iwarp: bool,
    pub tuning: DeviceTuning,
    pub atomics: bool,
    /// `None` to find it by trial.
    pub max_inline: Option<u32>,
    /// The most entries in a send or receive queue.
    pub max_queue_depth: u32,
    /// 0 if shared lanes must run as per-peer ones here: on iWARP, and without SRQs.
    pub max_shared_depth: u32,
    pub max_completions: u32,
    pub max_queue_pairs: u32,
    /// The longest registration, in bytes.
    pub max_region_length: usize,
    /// How many reads and atomics a queue pair can have outstanding, as initiator and as target.
    pub max_reads: u8,
}

/// One active port.
pub struct Rail {
    /// An index into `Plan::devices`.
    pub device: usize,
    pub port: u8,
    pub link: LinkKind,
    /// Preferred first. Never empty.
    pub addresses: Vec<RailAddress>,
    /// The GID prefix on InfiniBand, else 0.
    pub subnet_prefix: u64,
    /// The largest path MTU to use, as an `ibv_mtu`.
    pub mtu: u8,
    /// `None` keeps the route's.
    pub service_level: Option<u8>,
    /// As an `ibv_rate`. `None` keeps the route's.
    pub static_rate: Option<u8>,
    pub type_of_service: Option<u8>,
    /// The rail's weight when a transfer is striped. Never 0.
    pub megabits: u32,
    /// The longest single transfer.
    pub max_message: u32,
    /// The link's rate when it was last read; `Rate::CURRENT` if the device gave one that we do not know.
    pub rate: Rate,
    pub(super) wanted_rate: Option<Selector<Rate>>,
    pub(super) wanted_megabits: Option<u32>,
}

impl Rail {
    /// Reads the rate again, after a port event. If the port cannot be asked, the old one stays.
    pub fn refresh(&mut self, device: &Device) {
        if let Ok(port) = device.context.query_port(self.port) {
            self.set_rate(rate_of(&port));
        }
    }

    /// A link that has become too slow for the wanted rate runs unthrottled.
    pub(super) fn set_rate(&mut self, rate: Rate) {
        let throttle = self.wanted_rate.map(|wanted| wanted.choose(rate).unwrap_or(Rate::CURRENT));
        let effective = throttle.map_or(rate, |throttle| throttle.lesser(rate));
        self.rate = rate;
        self.static_rate = throttle.map(Rate::code);
        self.megabits = self.wanted_megabits.or(effective.megabits()).unwrap_or(ASSUMED_MEGABITS);
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RailAddress {
    /// With port number 0.
    pub address: CmAddress,
    /// The length of an IP address's network part.
    pub prefix_len: u8,
}

impl RailAddress {
    pub(super) fn from_gid(gid: [u8; 16], pkey: u16) -> Self {
        Self { address: CmAddress::Ib { gid, pkey, port: 0 }, prefix_len: 0 }
    }
}
