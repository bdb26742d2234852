//! Values that name devices, ports and addresses.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use super::syntax::{Syntax, integer, items};

/// `device` or `device:port`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PortName {
    pub device: String,
    pub port: Option<u8>,
}

impl PortName {
    pub fn covers(&self, device: &str, port: u8) -> bool {
        self.device == device && self.port.is_none_or(|own| own == port)
    }

    fn parse(text: &str) -> Option<Self> {
        let (device, port) = match text.split_once(':') {
            Some((device, port)) => (device, Some(port.parse().ok()?)),
            None => (text, None),
        };
        let plain = !device.is_empty() && device.bytes().all(|byte| byte.is_ascii_graphic());
        plain.then(|| Self { device: device.into(), port })
    }

    pub(super) fn list() -> Syntax<Vec<Self>> {
        Syntax::new("names of the form `DEVICE` or `DEVICE:PORT`", Self::parse).list(',')
    }
}

impl fmt::Display for PortName {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.device)?;
        self.port.map_or(Ok(()), |port| write!(out, ":{port}"))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum DeviceType {
    All,
    /// InfiniBand and RoCE, which share a transport.
    Ib,
    RoCE,
    IWarp,
}

/// Rail weights in Mb/s. An entry without a name covers every port.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Bandwidths(pub(super) Vec<(Option<PortName>, u32)>);

impl Bandwidths {
    /// The most specific entry counts, and of those the last. 0 leaves the weight to the port's rate.
    pub fn of(&self, device: &str, port: u8) -> Option<u32> {
        let covering = self.0.iter().filter(|(name, _)| name.as_ref().is_none_or(|n| n.covers(device, port)));
        let best = covering.max_by_key(|(name, _)| name.as_ref().map(|name| name.port.is_some()));
        best.map(|&(_, megabits)| megabits).filter(|&megabits| megabits != 0)
    }

    pub(super) fn syntax() -> Syntax<Self> {
        let entry = |item: &str| {
            let (name, megabits) = match item.split_once('=') {
                Some((name, megabits)) => (Some(PortName::parse(name.trim())?), megabits.trim()),
                None => (None, item),
            };
            Some((name, u32::try_from(integer(megabits)?).ok()?))
        };
        Syntax::new(
            "entries of the form `MBPS`, `DEVICE=MBPS` or `DEVICE:PORT=MBPS`, separated by `,`",
            move |text| items(text, ',').map(entry).collect::<Option<_>>().map(Self),
        )
    }
}

pub(super) fn networks() -> Syntax<Vec<IpNet>> {
    let network = |text: &str| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    Syntax::new("IPv4 or IPv6 addresses, each with an optional `/PREFIX`", network).list(',')
}

pub(super) fn port_range() -> Syntax<RangeInclusive<u16>> {
    Syntax::new("`FIRST-LAST` (two ports or more) or `FIRST`, from 1 to 65535", |text| {
        let (first, last) = text.split_once('-').unwrap_or((text, "65535"));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (0 < first && first < last).then_some(first..=last)
    })
}
