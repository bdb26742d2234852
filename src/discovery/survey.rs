//! Asks the system what there is. It decides nothing, and leaves nothing behind.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags, sys::socket::SockaddrStorage};

use super::{Error, RailAddress, locality::distance_to};
use crate::{
    config::{DeviceIds, Mtu, Rate, ResolvedTuning, Settings},
    verbs::{self, CmAddress, CmChannel, CmId, Context, LinkKind, PKEY_PARTITION, sys},
};

#[derive(Clone)]
pub struct DeviceFacts {
    pub name: String,
    pub ids: DeviceIds,
    pub limits: sys::ibv_device_attr,
    /// The NUMA distance from this process, if it is known and there is a choice.
    pub distance: Option<u32>,
}

#[derive(Clone)]
pub struct PortFacts {
    pub device: Arc<DeviceFacts>,
    pub number: u8,
    pub link: LinkKind,
    pub active: bool,
    pub rate: Rate,
    pub mtu: Mtu,
    pub max_message: u32,
    /// Each with its partition key.
    pub(super) ip_addresses: Vec<(RailAddress, u16)>,
    /// The entry that `gid_index` names, else the first. `None` if it is empty.
    pub(super) gid: Option<[u8; 16]>,
    /// The valid entries of an InfiniBand port's P_Key table.
    pub(super) pkeys: Vec<u16>,
    /// Whether rdmacm accepts `gid` as an `AF_IB` address.
    pub(super) native: bool,
}

impl PortFacts {
    /// The quirks and tuning of the port's device.
    pub fn resolve_tuning(&self, settings: &Settings) -> ResolvedTuning {
        settings.device_params.resolve_tuning(self.device.ids, self.link == LinkKind::IWarp)
    }

    pub fn name(&self) -> String {
        format!("{}:{}", self.device.name, self.number)
    }

    /// The GID prefix on InfiniBand, else 0.
    pub(super) fn subnet_prefix(&self) -> u64 {
        let gid = self.gid.filter(|_| self.link == LinkKind::InfiniBand);
        gid.map_or(0, |gid| (u128::from_be_bytes(gid) >> 64) as u64)
    }
}

#[derive(Default)]
pub(super) struct Survey {
    pub contexts: Vec<Context>,
    pub ports: Vec<PortFacts>,
    /// Why there are no facts about some devices and ports.
    pub failures: Vec<String>,
}

pub(super) fn survey(settings: &Settings) -> Result<Survey, Error> {
    let contexts = Context::all().map_err(|error| Error::NoDevice(Some(error)))?;
    if contexts.is_empty() {
        return Err(Error::NoDevice(None));
    }
    let channel = CmChannel::new().map_err(|error| Error::NoDevice(Some(error)))?;
    let addresses = ip_addresses(&channel)?;
    let mut survey = Survey::default();
    for &context in &contexts {
        let name = context.name();
        let limits = match context.query() {
            Ok(limits) => limits,
            Err(error) => {
                survey.failures.push(format!("{name}: {error}"));
                continue;
            }
        };
        let ids = DeviceIds { vendor: limits.vendor_id, part: limits.vendor_part_id };
        let distance = (contexts.len() > 1).then(|| distance_to(&context.sysfs_path())).flatten();
        let device = Arc::new(DeviceFacts { name, ids, limits, distance });
        for number in 1..=limits.phys_port_cnt {
            match port_facts(context, &device, number, settings) {
                Ok(mut port) => {
                    let own = addresses.iter().filter(|bound| bound.port == (context, number));
                    port.ip_addresses = own.map(|bound| (bound.address, bound.pkey)).collect();
                    if let (true, Some(gid), Some(&pkey)) = (port.active, port.gid, port.pkeys.first()) {
                        let bound = bind(&channel, RailAddress::from_gid(gid, pkey))?;
                        port.native = bound.is_some_and(|bound| bound.port == (context, number));
                    }
                    survey.ports.push(port);
                }
                Err(failure) => survey.failures.push(format!("{}:{number}: {failure}", device.name)),
            }
        }
    }
    Ok(Survey { contexts, ..survey })
}

pub(super) fn rate_of(port: &sys::ibv_port_attr) -> Rate {
    Rate::of_link(port.active_width, port.active_speed.into())
}

/// Without the addresses.
fn port_facts(
    context: Context,
    device: &Arc<DeviceFacts>,
    number: u8,
    settings: &Settings,
) -> Result<PortFacts, String> {
    let port = context.query_port(number).map_err(|error| error.to_string())?;
    let link = context.link_kind(&port).ok_or("it is not InfiniBand, RoCE or iWARP")?;
    let infiniband = link == LinkKind::InfiniBand;
    let gid_index = settings.gid_index.or(infiniband.then_some(0));
    let gid = gid_index.and_then(|index| context.query_gid(number, index.into()).ok());
    let pkey_count = if infiniband { port.pkey_tbl_len } else { 0 };
    let pkeys = (0..pkey_count).filter_map(|index| context.query_pkey(number, index.into()).ok());
    Ok(PortFacts {
        device: device.clone(),
        number,
        link,
        active: matches!(port.state, sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER),
        rate: rate_of(&port),
        mtu: Mtu::from_code(port.active_mtu).unwrap_or(Mtu::SAFE),
        // iWARP drivers report nothing, or -1.
        max_message: if port.max_msg_sz == 0 { 1 << 30 } else { port.max_msg_sz.min(1 << 31) },
        ip_addresses: Vec::new(),
        // An empty InfiniBand entry still has the subnet's prefix.
        gid: gid.filter(|gid| gid[if infiniband { 8 } else { 0 }..].iter().any(|&byte| byte != 0)),
        pkeys: pkeys.filter(|pkey| pkey & PKEY_PARTITION != 0).collect(),
        native: false,
    })
}

struct Bound {
    address: RailAddress,
    port: (Context, u8),
    pkey: u16,
}

/// Only rdmacm knows which port is behind an address, through VLANs, bonds and partitions.
fn bind(channel: &Arc<CmChannel>, address: RailAddress) -> verbs::Result<Option<Bound>> {
    let id = CmId::new(channel)?;
    let port = id.bind(address.address).ok().and_then(|()| id.port());
    Ok(port.map(|port| Bound { address, port, pkey: id.pkey() }))
}

fn ip_addresses(channel: &Arc<CmChannel>) -> verbs::Result<Vec<Bound>> {
    let ip = |address: SockaddrStorage| {
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::from(v4.ip()));
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    getifaddrs()
        .map_err(verbs::Error::of("getifaddrs"))?
        .filter(|interface| interface.flags.contains(InterfaceFlags::IFF_UP))
        .filter_map(|interface| Some((ip(interface.address?)?, ip(interface.netmask?)?)))
        // A link-local address needs a scope, which means nothing on the peer.
        .filter(|(address, _)| !matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local()))
        .filter_map(|(address, mask)| {
            let prefix_len = ipnet::ip_mask_to_prefix(mask).ok()?;
            bind(channel, RailAddress { address: CmAddress::Ip(SocketAddr::new(address, 0)), prefix_len })
                .transpose()
        })
        .collect()
}
