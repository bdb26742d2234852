//! Which ports and addresses are used, and in what order.

use std::net::{IpAddr, Ipv6Addr};

use ipnet::IpNet;

use super::{MAX_DEVICES, PortFacts, RailAddress, order::PortOrder};
use crate::{
    config::{DeviceType, Notice, Place, PortName, Settings},
    verbs::{CmAddress, LinkKind, PKEY_FULL_MEMBER, PKEY_PARTITION},
};

/// Each costs listeners, and room in the address that every peer stores.
const MAX_IP_ADDRESSES: usize = 4;
/// The same for the `AF_IB` addresses of a port, one for each partition.
const MAX_PARTITIONS: usize = 4;

#[derive(Clone)]
pub struct Port {
    pub facts: PortFacts,
    /// The addresses to use, preferred first and never none, or why the port is left out.
    pub usage: Result<Vec<RailAddress>, Unused>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unused {
    #[error("{0} leaves it out")]
    Parameter(String),
    #[error("ignore_device is set at {0}")]
    Ignored(Place),
    #[error("it is not active; check the cable, the interface and, on InfiniBand, the subnet manager")]
    Down,
    #[error("it has no IP address; give its network interface one that is not link-local")]
    NoAddress,
    #[error("a process uses at most {0} devices")]
    TooManyDevices(usize),
    #[error(transparent)]
    DeviceFailed(crate::verbs::Error),
}

/// All ports, best first. The order of `found` makes no difference.
pub(super) fn choose(
    mut found: Vec<PortFacts>,
    node_rank: usize,
    settings: &Settings,
    notices: &mut Vec<Notice>,
) -> Vec<Port> {
    found.sort_by_cached_key(PortFacts::name);
    let check_usage = |facts| {
        let usage = admit(&facts, settings).and_then(|()| addresses(&facts, settings, notices));
        Port { facts, usage }
    };
    let mut ports: Vec<_> = found.into_iter().map(check_usage).collect();
    let order = PortOrder::new(&ports, settings);
    order.sort(&mut ports);
    // Before the ranks are spread, which would leave them on different networks.
    let max_rails = settings.max_btls.unwrap_or(usize::MAX);
    for port in ports.iter_mut().filter(|port| port.usage.is_ok()).skip(max_rails) {
        port.usage = Err(Unused::Parameter(settings.name_of("max_btls")));
    }
    order.spread(&mut ports, node_rank);
    order.limit_devices(&mut ports, settings.max_devices.unwrap_or(MAX_DEVICES));
    ports
}

/// One sentence for each name in the device lists that matches nothing here.
pub(super) fn unknown_names(ports: &[Port], settings: &Settings) -> Vec<String> {
    let exists =
        |name: &PortName| ports.iter().any(|port| name.covers(&port.facts.device.name, port.facts.number));
    [("if_include", &settings.if_include), ("if_exclude", &settings.if_exclude)]
        .into_iter()
        .flat_map(|(parameter, names)| names.iter().map(move |name| (parameter, name)))
        .filter(|(_, name)| settings.warn_nonexistent_if && !exists(name))
        .map(|(parameter, name)| {
            format!(
                "{} names {name}, which this host lacks. Correct it, or set btl_verbs_warn_nonexistent_if=0.",
                settings.name_of(parameter)
            )
        })
        .collect()
}

fn keep_if(kept: bool, parameter: &str, settings: &Settings) -> Result<(), Unused> {
    kept.ok_or_else(|| Unused::Parameter(settings.name_of(parameter)))
}

fn admit(port: &PortFacts, settings: &Settings) -> Result<(), Unused> {
    let listed = |names: &[PortName]| names.iter().any(|name| name.covers(&port.device.name, port.number));
    keep_if(settings.if_include.is_empty() || listed(&settings.if_include), "if_include", settings)?;
    keep_if(!listed(&settings.if_exclude), "if_exclude", settings)?;
    let right_type = match settings.device_type {
        DeviceType::All => true,
        DeviceType::Ib => port.link != LinkKind::IWarp,
        DeviceType::RoCE => port.link == LinkKind::RoCE,
        DeviceType::IWarp => port.link == LinkKind::IWarp,
    };
    keep_if(right_type, "device_type", settings)?;
    keep_if(settings.allow_ib || port.link != LinkKind::InfiniBand, "allow_ib", settings)?;
    match settings.device_params.values(port.device.ids).ignore_device {
        Some(ignore) if ignore.value => Err(Unused::Ignored(ignore.place)),
        _ if !port.active => Err(Unused::Down),
        _ => Ok(()),
    }
}

fn ip_of(address: &RailAddress) -> Option<IpAddr> {
    match address.address {
        CmAddress::Ip(socket) => Some(socket.ip()),
        CmAddress::Ib { .. } => None,
    }
}

fn addresses(
    port: &PortFacts,
    settings: &Settings,
    notices: &mut Vec<Notice>,
) -> Result<Vec<RailAddress>, Unused> {
    let infiniband = port.link == LinkKind::InfiniBand;
    // To openib, partition 0 meant any.
    let partition = settings.pkey.map(|pkey| pkey & PKEY_PARTITION).filter(|&partition| partition != 0);
    let pkeys = choose_pkeys(&port.pkeys, partition);
    // Ethernet has only the default partition.
    let is_member = |requested| if infiniband { !pkeys.is_empty() } else { requested == PKEY_PARTITION };
    keep_if(partition.is_none_or(is_member), "pkey", settings)?;
    let in_partition =
        |pkey: u16| !infiniband || partition.is_none_or(|requested| pkey & PKEY_PARTITION == requested);
    let mut ips: Vec<_> = port
        .ip_addresses
        .iter()
        .filter(|(_, pkey)| in_partition(*pkey))
        .map(|&(address, _)| address)
        .collect();
    ips.sort_by_key(|address| ip_of(address).is_some_and(|ip| ip.is_ipv6()));

    if let Some(index) = settings.gid_index {
        match (port.link, port.gid.map(Ipv6Addr::from)) {
            (LinkKind::InfiniBand | LinkKind::RoCE, None) => keep_if(false, "gid_index", settings)?,
            // IP over InfiniBand runs on the first GID.
            (LinkKind::InfiniBand, _) => ips.retain(|_| index == 0),
            (LinkKind::RoCE, Some(gid)) if !gid.is_unicast_link_local() => {
                ips.retain(|address| ip_of(address) == Some(gid.to_canonical()));
                keep_if(!ips.is_empty(), "gid_index", settings)?;
            }
            // 0 was openib's default, so old scripts set it without meaning anything.
            _ => notices.push(Notice {
                text: format!(
                    "{} has no effect on {}: it has no routable IP address at GID {index}.",
                    settings.name_of("gid_index"),
                    port.name()
                ),
                only_when_verbose: index == 0,
            }),
        }
    }

    let within = |networks: &[IpNet], address: &RailAddress| {
        ip_of(address).is_some_and(|ip| networks.iter().any(|network| network.contains(&ip)))
    };
    let mut native_gid = port.gid.filter(|_| port.native);
    if !settings.ipaddr_include.is_empty() {
        ips.retain(|address| within(&settings.ipaddr_include, address));
        keep_if(!ips.is_empty(), "ipaddr_include", settings)?;
        native_gid = None;
    }
    if !ips.is_empty() {
        ips.retain(|address| !within(&settings.ipaddr_exclude, address));
        keep_if(!ips.is_empty(), "ipaddr_exclude", settings)?;
    }
    ips.truncate(MAX_IP_ADDRESSES - usize::from(native_gid.is_some()));
    ips.extend(pkeys.into_iter().filter_map(|pkey| Some(RailAddress::from_gid(native_gid?, pkey))));
    if ips.is_empty() { Err(Unused::NoAddress) } else { Ok(ips) }
}

/// One key of each partition. Those of a full member come first, since two limited members cannot communicate.
fn choose_pkeys(table: &[u16], partition: Option<u16>) -> Vec<u16> {
    let (full, limited) = table.iter().partition::<Vec<u16>, _>(|&pkey| pkey & PKEY_FULL_MEMBER != 0);
    let mut pkeys = Vec::<u16>::new();
    for pkey in full.into_iter().chain(limited) {
        let is_new = pkeys.iter().all(|other| (other ^ pkey) & PKEY_PARTITION != 0);
        if is_new && partition.is_none_or(|requested| pkey & PKEY_PARTITION == requested) {
            pkeys.push(pkey);
        }
    }
    pkeys.truncate(MAX_PARTITIONS);
    pkeys
}
