//! The nodes and links that discovery found.

use std::fmt;
use std::net::Ipv6Addr;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::capacity::Capacity;
use crate::mad::Failure;
use crate::mad::sa::Administrator;
use crate::mad::smp::{Ask, Kind, NodeInfo, PortInfo, Smp, SwitchInfo};
use crate::text;

/// An index into `Fabric::nodes`.
pub type NodeId = usize;

pub const LOCAL: NodeId = 0;

/// One end of a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub node: NodeId,
    pub port: u8,
}

pub struct Port {
    pub info: PortInfo,
    /// `None` if it is down, or if what is behind it could not be read.
    pub peer: Option<End>,
}

/// A switch, or one port of a host or router: such ports share nothing that matters here.
pub struct Node {
    pub name: String,
    pub route: Vec<u8>,
    pub info: NodeInfo,
    /// All zero unless it is a switch.
    pub switch: SwitchInfo,
    /// From `own_number` on.
    pub ports: Vec<Port>,
}

impl Node {
    pub fn is_switch(&self) -> bool {
        self.info.kind == Kind::Switch
    }

    /// The number of the port that has its LID and GUID.
    pub fn own_number(&self) -> u8 {
        if self.is_switch() { 0 } else { self.info.arrival }
    }

    pub fn own(&self) -> &PortInfo {
        &self.ports[0].info
    }

    pub fn numbered_ports(&self) -> impl Iterator<Item = (u8, &Port)> {
        (self.own_number()..=u8::MAX).zip(&self.ports)
    }

    pub fn has_port(&self, number: u8) -> bool {
        number.checked_sub(self.own_number()).is_some_and(|index| usize::from(index) < self.ports.len())
    }

    pub fn guid(&self) -> Guid {
        Guid(self.info.port_guid)
    }

    pub fn gid(&self) -> Ipv6Addr {
        Ipv6Addr::from(u128::from(self.own().subnet_prefix) << 64 | u128::from(self.info.port_guid))
    }

    /// Each has routes of its own.
    pub fn lids(&self) -> RangeInclusive<u16> {
        self.own().lid..=self.own().lid | ((1 << self.own().lid_mask_bits) - 1)
    }

    pub fn smp(&self, ask: Ask) -> Smp<'_> {
        Smp { route: &self.route, ask }
    }

    pub fn label(&self) -> Label {
        Label { name: self.name.clone(), guid: self.guid(), lid: self.own().lid }
    }
}

pub struct Fabric {
    pub nodes: Vec<Node>,
    /// Ports that are up, but whose peer could not be read.
    pub unread: Vec<(End, Failure)>,
}

impl Fabric {
    pub fn hosts(&self) -> impl Iterator<Item = NodeId> {
        (0..self.nodes.len()).filter(|&node| self.nodes[node].info.kind == Kind::Host)
    }

    pub fn administrator(&self) -> Administrator {
        let local = self.nodes[LOCAL].own();
        Administrator { lid: local.manager_lid, sl: local.manager_sl }
    }

    pub fn own_end(&self, node: NodeId) -> End {
        End { node, port: self.nodes[node].own_number() }
    }

    pub fn port(&self, end: End) -> &Port {
        let node = &self.nodes[end.node];
        &node.ports[usize::from(end.port - node.own_number())]
    }

    pub fn port_mut(&mut self, end: End) -> &mut Port {
        let node = &mut self.nodes[end.node];
        let index = usize::from(end.port - node.own_number());
        &mut node.ports[index]
    }

    pub fn place(&self, end: End) -> Place {
        Place { node: self.nodes[end.node].label(), port: end.port }
    }

    /// The link that leaves by `from`, if its other end is known.
    pub fn link(&self, from: End) -> Option<Link> {
        let to = self.port(from).peer?;
        let capacity = self.port(from).info.capacity.lesser(self.port(to).info.capacity);
        Some(Link { from: self.place(from), to: self.place(to), capacity })
    }

    /// A sentence for each node that could not be read.
    pub fn gaps(&self) -> Vec<String> {
        let gap = |&(end, failure)| format!("the node behind {} cannot be read: {failure}", self.place(end));
        self.unread.iter().map(gap).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Guid(pub u64);

impl fmt::Display for Guid {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:#018x}", self.0)
    }
}

impl TryFrom<String> for Guid {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text::number(&text).map(Self).map_err(|problem| format!("a GUID is wrong: {problem}"))
    }
}

impl From<Guid> for String {
    fn from(guid: Guid) -> Self {
        guid.to_string()
    }
}

/// A node, as reports name it.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Label {
    pub name: String,
    pub guid: Guid,
    pub lid: u16,
}

impl fmt::Display for Label {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "\"{}\" (LID {})", self.name, self.lid)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Place {
    #[serde(flatten)]
    pub node: Label,
    pub port: u8,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} port {}", self.node, self.port)
    }
}

#[derive(Debug, Clone, Serialize)]
pub struct Link {
    pub from: Place,
    pub to: Place,
    #[serde(flatten)]
    pub capacity: Capacity,
}

impl fmt::Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} to {}, at {}", self.from, self.to, self.capacity)
    }
}
