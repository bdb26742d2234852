//! Cards and their ports, as a fabric file describes them.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;
use serde::Deserialize;

use super::Driver;

/// The most scatter entries that any card may offer.
pub const MAX_SGE: usize = 32;
pub const DEFAULT_PKEY: u16 = 0xffff;
/// The membership bit of a P_Key. Two ports that both lack it cannot exchange packets.
pub const FULL_MEMBER: u16 = 0x8000;
const LINK_LOCAL_PREFIX: u64 = 0xfe80 << 48;
/// A locally administered EUI-64, which no maker's card has.
const GUID_BASE: u64 = 0x0250_4654_0000_0000;

pub type Gid = [u8; 16];

/// Whether both keys name one partition, and at least one is a full member's.
#[inline]
pub fn pkeys_match(ours: u16, theirs: u16) -> bool {
    (ours ^ theirs) & !FULL_MEMBER == 0 && (ours | theirs) & FULL_MEMBER != 0
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    #[default]
    Ib,
    Roce,
    Iwarp,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Card {
    /// Supplies the keys that are not given. `None` once it has.
    pub(super) profile: Option<String>,
    pub name: String,
    pub transport: Transport,
    pub vendor_id: u32,
    pub part_id: u32,
    /// What sysfs shows, if that is not `vendor_id`.
    pub pci_vendor_id: Option<u32>,
    pub numa_node: i32,
    pub srq: bool,
    pub ud: bool,
    pub atomics: bool,
    pub limits: Limits,
    pub driver: Driver,
    #[serde(rename = "port")]
    pub ports: Vec<Port>,
    /// Position among all cards of the fabric.
    #[serde(skip)]
    pub index: usize,
    #[serde(skip)]
    pub host: usize,
    /// The limit that is enforced, where `max_msg_sz` is 0 or above 1 GiB.
    #[serde(skip)]
    pub max_message_bytes: u32,
}

impl Default for Card {
    fn default() -> Self {
        Self {
            profile: None,
            name: String::new(),
            transport: Transport::Ib,
            vendor_id: 0,
            part_id: 0,
            pci_vendor_id: None,
            numa_node: -1,
            srq: true,
            ud: true,
            atomics: true,
            limits: Limits::default(),
            driver: Driver::default(),
            ports: Vec::new(),
            index: 0,
            host: 0,
            max_message_bytes: 0,
        }
    }
}

impl Card {
    pub fn guid(&self) -> u64 {
        GUID_BASE | (self.index as u64 + 1) << 8
    }

    pub fn port(&self, number: u8) -> Option<&Port> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }

    pub fn is_iwarp(&self) -> bool {
        self.transport == Transport::Iwarp
    }
}

/// Named as in `ibv_device_attr`. Numbers of objects are per process.
#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub max_qp: u32,
    pub max_qp_wr: u32,
    pub max_sge: u32,
    pub max_inline_data: u32,
    pub max_cq: u32,
    pub max_cqe: u32,
    pub max_mr: u32,
    pub max_mr_size: u64,
    pub max_pd: u32,
    pub max_qp_rd_atom: u8,
    max_qp_init_rd_atom: Option<u8>,
    max_res_rd_atom: Option<u32>,
    pub max_srq: u32,
    pub max_srq_wr: u32,
    pub max_msg_sz: u32,
}

impl Limits {
    pub fn max_qp_init_rd_atom(&self) -> u8 {
        self.max_qp_init_rd_atom.unwrap_or(self.max_qp_rd_atom)
    }

    pub fn max_res_rd_atom(&self) -> u32 {
        self.max_res_rd_atom.unwrap_or(self.max_qp.saturating_mul(self.max_qp_rd_atom.into()))
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_qp: 1 << 15,
            max_qp_wr: 1 << 14,
            max_sge: 16,
            max_inline_data: 512,
            max_cq: 1 << 12,
            max_cqe: (1 << 20) - 1,
            max_mr: 1 << 17,
            max_mr_size: 1 << 46,
            max_pd: 1 << 15,
            max_qp_rd_atom: 16,
            max_qp_init_rd_atom: None,
            max_res_rd_atom: None,
            max_srq: 1 << 12,
            max_srq_wr: 1 << 15,
            max_msg_sz: 1 << 30,
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum PortState {
    Active,
    Down,
}

/// A further InfiniBand partition of a port, with the addresses of its child interface.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Partition {
    pub pkey: u16,
    #[serde(default)]
    pub addresses: Vec<IpNet>,
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Port {
    pub state: PortState,
    /// The code of `ibv_port_attr.active_speed`, so that a file can hold one that programs do not know.
    pub speed: u8,
    /// The code of `ibv_port_attr.active_width`.
    pub width: u8,
    pub mtu: u32,
    /// Ports reach each other when they share this and their transport.
    pub subnet: u16,
    /// The upper half of an InfiniBand port's GID. By default each `subnet` has its own.
    pub subnet_prefix: Option<Ipv6Addr>,
    /// The first entry of the P_Key table, which is the partition of `addresses`.
    pub pkey: u16,
    pub addresses: Vec<IpNet>,
    pub partitions: Vec<Partition>,
    /// Position among all ports of the fabric.
    #[serde(skip)]
    pub index: usize,
    #[serde(skip)]
    pub card: usize,
    #[serde(skip)]
    pub number: u8,
    #[serde(skip)]
    pub transport: Transport,
    #[serde(skip)]
    pub gids: Vec<Gid>,
}

impl Default for Port {
    fn default() -> Self {
        Self {
            state: PortState::Active,
            // Four lanes of EDR: 100 Gb/s.
            speed: 32,
            width: 2,
            mtu: 4096,
            subnet: 0,
            subnet_prefix: None,
            pkey: DEFAULT_PKEY,
            addresses: Vec::new(),
            partitions: Vec::new(),
            index: 0,
            card: 0,
            number: 0,
            transport: Transport::Ib,
            gids: Vec::new(),
        }
    }
}

impl Port {
    /// Ethernet has no LIDs.
    pub fn lid(&self) -> u16 {
        if self.transport == Transport::Ib { self.index as u16 + 1 } else { 0 }
    }

    /// The value of `enum ibv_mtu`.
    pub fn mtu_code(&self) -> u32 {
        self.mtu.ilog2() - 7
    }

    pub fn pkeys(&self) -> impl Iterator<Item = u16> {
        [self.pkey].into_iter().chain(self.partitions.iter().map(|partition| partition.pkey))
    }

    /// The index and value of a partition's table entry. Like the kernel, it prefers full membership.
    pub fn find_pkey(&self, pkey: u16) -> Option<(usize, u16)> {
        let entries = self.pkeys().enumerate().filter(|(_, own)| (own ^ pkey) & !FULL_MEMBER == 0);
        entries.min_by_key(|(_, own)| own & FULL_MEMBER == 0)
    }

    /// Every IP address of the port, with its partition. IPoIB sets the membership bit in any case.
    pub fn networks(&self) -> impl Iterator<Item = (IpNet, u16)> {
        let children = self.partitions.iter().flat_map(|p| p.addresses.iter().map(|&net| (net, p.pkey)));
        let all = self.addresses.iter().map(|&net| (net, self.pkey)).chain(children);
        all.map(|(net, pkey)| (net, pkey | FULL_MEMBER))
    }

    /// Whether packets of the partition of `pkey` pass between the two ports while both are up.
    pub fn can_reach(&self, other: &Port, pkey: u16) -> bool {
        let entries = self.find_pkey(pkey).zip(other.find_pkey(pkey));
        self.is_cabled_to(other) && entries.is_some_and(|((_, ours), (_, theirs))| pkeys_match(ours, theirs))
    }

    pub fn is_cabled_to(&self, other: &Port) -> bool {
        self.subnet == other.subnet && self.transport == other.transport
    }

    /// The GID that traffic of this IP address carries.
    pub fn gid_of(&self, address: IpAddr) -> Gid {
        match (self.transport, address) {
            (Transport::Roce, IpAddr::V4(v4)) => v4.to_ipv6_mapped().octets(),
            (Transport::Roce, IpAddr::V6(v6)) => v6.octets(),
            _ => self.gids[0],
        }
    }

    pub(super) fn fill_gids(&mut self, card_guid: u64) {
        let subnet = if self.transport == Transport::Ib { self.subnet } else { 0 };
        let default_prefix = LINK_LOCAL_PREFIX | u64::from(subnet);
        let prefix = self.subnet_prefix.map_or(default_prefix, |prefix| (prefix.to_bits() >> 64) as u64);
        let guid = card_guid | u64::from(self.number);
        self.gids = vec![Ipv6Addr::from_bits(u128::from(prefix) << 64 | u128::from(guid)).octets()];
        if self.transport == Transport::Roce {
            let of_addresses: Vec<_> = self.addresses.iter().map(|net| self.gid_of(net.addr())).collect();
            self.gids.extend(of_addresses);
        }
    }
}
