//! Subnet management packets on directed routes, which need no forwarding table, and their attributes.

use btl_verbs::config::{Mtu, Printable, Rate};

use super::{Mad, Method, field, header, put};
use crate::capacity::Capacity;
use crate::lanes::{Lanes, SlMap};

/// With its version.
pub(super) const CLASS: [u8; 2] = [0x81, 1];
pub(crate) const MOST_HOPS: usize = 63;
pub(crate) const LIDS_IN_BLOCK: u16 = 64;

pub(crate) type Data = [u8; 64];
/// The port to leave by at each node, from the local one on.
pub(crate) type Route = [u8];

/// Which SL-to-VL tables of a node are meant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tables {
    One(Pair),
    /// A wildcard: every input to this output.
    Into(u8),
    /// A wildcard: every input to every output.
    All,
}

/// A host has one table, whose ports are both 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Pair {
    pub output: u8,
    pub input: u8,
}

impl Tables {
    pub fn modifier(self) -> u32 {
        const EVERY_OUTPUT: u32 = 1 << 16;
        const EVERY_INPUT: u32 = 1 << 17;
        match self {
            Self::One(Pair { output, input }) => u32::from(input) << 8 | u32::from(output),
            Self::Into(output) => EVERY_INPUT | u32::from(output),
            Self::All => EVERY_INPUT | EVERY_OUTPUT,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Ask {
    NodeDescription,
    NodeInfo,
    SwitchInfo,
    PortInfo(u8),
    PartitionKeys {
        block: u16,
    },
    SlMap(Pair),
    /// The only one that changes anything.
    SetSlMap(Tables, SlMap),
    /// Blocks 1 and 2 have low priority, 3 and 4 high.
    Arbitration {
        port: u8,
        block: u8,
    },
    Forwarding {
        block: u16,
    },
}

pub(crate) struct Smp<'a> {
    pub route: &'a Route,
    pub ask: Ask,
}

impl Smp<'_> {
    pub(super) fn encode(&self, m_key: u64) -> Mad {
        let (attribute, modifier) = match self.ask {
            Ask::NodeDescription => (0x10, 0),
            Ask::NodeInfo => (0x11, 0),
            Ask::SwitchInfo => (0x12, 0),
            Ask::PortInfo(port) => (0x15, port.into()),
            Ask::PartitionKeys { block } => (0x16, block.into()),
            Ask::SlMap(pair) => (0x17, Tables::One(pair).modifier()),
            Ask::SetSlMap(tables, _) => (0x17, tables.modifier()),
            Ask::Arbitration { port, block } => (0x18, u32::from(block) << 16 | u32::from(port)),
            Ask::Forwarding { block } => (0x19, block.into()),
        };
        let (method, payload) = match self.ask {
            Ask::SetSlMap(_, map) => (Method::Set, map.0),
            _ => (Method::Get, [0; _]),
        };
        let mut mad = header(CLASS, method, attribute, modifier);
        mad[7] = self.route.len() as u8;
        put(&mut mad, 24, m_key.to_be_bytes());
        // Both LIDs are permissive: the whole way is directed.
        put(&mut mad, 32, [0xff; 4]);
        put(&mut mad, 64, payload);
        mad[129..][..self.route.len()].copy_from_slice(self.route);
        mad
    }
}

pub(super) fn data(mad: &Mad) -> Data {
    field(mad, 64)
}

/// Any host's administrator chooses these bytes, so they are made harmless here, once.
pub(crate) fn description(data: &Data) -> String {
    let text = data.split(|&byte| byte == 0).next().unwrap_or_default();
    Printable(String::from_utf8_lossy(text).trim()).to_string()
}

pub(crate) fn sl_map(data: Data) -> SlMap {
    SlMap(field(&data, 0))
}

/// A bit for each lane that has weight in the first `entries` of an arbitration block.
pub(crate) fn weighted_lanes(data: &Data, entries: u8) -> u16 {
    let entries = data.as_chunks().0.iter().take(entries.into());
    entries.filter(|[_, weight]| *weight != 0).fold(0, |lanes, [lane, _]| lanes | 1 << (lane & 0xf))
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Host,
    Switch,
    Router,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeInfo {
    pub kind: Kind,
    pub ports: u8,
    /// On a switch, that of port 0.
    pub port_guid: u64,
    pub partitions: u16,
    /// The port by which the question came in.
    pub arrival: u8,
}

impl NodeInfo {
    pub fn decode(data: &Data) -> Self {
        Self {
            kind: match data[2] {
                1 => Kind::Host,
                2 => Kind::Switch,
                _ => Kind::Router,
            },
            ports: data[3],
            port_guid: u64::from_be_bytes(field(data, 20)),
            partitions: u16::from_be_bytes(field(data, 28)),
            arrival: data[36],
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct SwitchInfo {
    /// The highest LID that it forwards.
    pub top_lid: u16,
    pub takes_wildcards: bool,
    pub enhanced_port_0: bool,
}

impl SwitchInfo {
    pub fn decode(data: &Data) -> Self {
        Self {
            top_lid: u16::from_be_bytes(field(data, 6)),
            takes_wildcards: data[11] & 0x01 != 0,
            enhanced_port_0: data[16] & 0x08 != 0,
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct PortInfo {
    pub subnet_prefix: u64,
    pub lid: u16,
    pub lid_mask_bits: u8,
    pub manager_lid: u16,
    pub manager_sl: u8,
    pub maps_levels: bool,
    pub is_up: bool,
    pub is_active: bool,
    pub capacity: Capacity,
    pub lanes: Lanes,
    /// The entries in each of the four arbitration blocks. A port with one lane has none.
    pub arbitration_entries: [u8; 4],
}

impl PortInfo {
    /// A switch states the capabilities of all its ports in `own`, its port 0.
    pub fn decode(data: &Data, own: &Data) -> Self {
        const MAPS_LEVELS: u32 = 0x40;
        const EXTENDED_SPEEDS: u32 = 0x4000;
        const DOWN: u8 = 1;
        const ACTIVE: u8 = 4;
        let capabilities = u32::from_be_bytes(field(own, 20));
        // Verbs number the extended speeds from 16 up, as they stand in this byte.
        let speed = match data[62] & 0xf0 {
            extended if extended != 0 && capabilities & EXTENDED_SPEEDS != 0 => extended,
            _ => data[35] >> 4,
        };
        let [low, high] = if data[37] >> 4 > 1 { [data[40], data[39]] } else { [0, 0] };
        let state = data[32] & 0xf;
        Self {
            subnet_prefix: u64::from_be_bytes(field(data, 8)),
            lid: u16::from_be_bytes(field(data, 16)),
            lid_mask_bits: data[34] & 7,
            manager_lid: u16::from_be_bytes(field(data, 18)),
            manager_sl: data[36] & 0xf,
            maps_levels: capabilities & MAPS_LEVELS != 0,
            is_up: state > DOWN,
            is_active: state >= ACTIVE,
            capacity: Capacity {
                rate: Rate::of_link(data[31], speed.into()),
                mtu: Mtu::from_code((data[36] >> 4).into()).unwrap_or(Mtu::SAFE),
            },
            lanes: Lanes::from_code(data[43] >> 4),
            arbitration_entries: [low, low.saturating_sub(32), high, high.saturating_sub(32)]
                .map(|entries| entries.min(32)),
        }
    }
}
