//! The order of preference among a host's ports, and which devices a process keeps if it cannot use them all.

use std::cmp::Reverse;

use ipnet::IpNet;

use super::{Port, PortFacts, SpeedClasses, Unused, plan::ASSUMED_MEGABITS};
use crate::{config::Settings, verbs::CmAddress};

/// The speed class, the NUMA distance, the rate and the link kind. Lower is better.
type Preference = (u8, u32, Reverse<u32>, u8);

/// Ports of two hosts with the same value probably reach each other.
type Network = (u8, u64, Option<IpNet>);

pub(super) struct PortOrder {
    classes: SpeedClasses,
    ignores_locality: bool,
}

impl PortOrder {
    /// Only usable ports define the speed classes.
    pub fn new(ports: &[Port], settings: &Settings) -> Self {
        let usable = ports.iter().filter(|port| port.usage.is_ok());
        let classes = SpeedClasses::new(usable.filter_map(|port| port.facts.rate.megabits()));
        Self { classes, ignores_locality: settings.ignore_locality }
    }

    fn get_preference(&self, facts: &PortFacts) -> Preference {
        let distance = facts.device.distance.filter(|_| !self.ignores_locality).unwrap_or(u32::MAX);
        let rate_mbps = facts.rate.megabits();
        let rate_order = Reverse(rate_mbps.unwrap_or(ASSUMED_MEGABITS));
        (self.classes.classify(rate_mbps), distance, rate_order, facts.link as u8)
    }

    pub fn sort(&self, ports: &mut [Port]) {
        ports.sort_by_cached_key(|Port { facts, usage }| {
            (self.get_preference(facts), usage.is_err(), facts.device.name.clone(), facts.number)
        });
    }

    /// Rotates each run of equally good ports, so that the ranks of a node start with different ones.
    pub fn spread(&self, ports: &mut [Port], node_rank: usize) {
        let get_key = |port: &Port| port.usage.is_ok().then(|| self.get_preference(&port.facts));
        for run in ports.chunk_by_mut(|a, b| get_key(a).is_some() && get_key(a) == get_key(b)) {
            run.rotate_left(compute_rotation(node_rank, run.len()));
        }
    }

    /// Keeps the first port, then a network on which all ranks agree whatever their CPUs, then further networks.
    pub fn limit_devices(&self, ports: &mut [Port], max_devices: usize) {
        let usable: Vec<_> =
            ports.iter().filter_map(|port| Some((&port.facts, get_network(port)?))).collect();
        let common = usable.iter().min_by_key(|(facts, network)| (self.get_preference(facts).0, *network));
        let is_new_network = |index: usize| usable[..index].iter().all(|other| other.1 != usable[index].1);
        let new_networks =
            (0..usable.len()).filter(|&index| is_new_network(index)).map(|index| &usable[index]);
        let mut kept_devices = Vec::new();
        for (facts, _) in usable.first().into_iter().chain(common).chain(new_networks).chain(&usable) {
            if kept_devices.len() < max_devices && !kept_devices.contains(&facts.device.name) {
                kept_devices.push(facts.device.name.clone());
            }
        }
        for port in ports.iter_mut().filter(|port| !kept_devices.contains(&port.facts.device.name)) {
            port.usage = port.usage.clone().and(Err(Unused::TooManyDevices(max_devices)));
        }
    }
}

/// `None` if the port is not used.
fn get_network(port: &Port) -> Option<Network> {
    let first = port.usage.as_ref().ok()?.first()?;
    let ip_network = match first.address {
        CmAddress::Ip(address) => {
            IpNet::new(address.ip(), first.prefix_len).ok().map(|network| network.trunc())
        }
        CmAddress::Ib { .. } => None,
    };
    Some((port.facts.link as u8, port.facts.subnet_prefix(), ip_network))
}

/// The sum of the digits of `node_rank` in base `port_count`. The last digit alone would leave out ports when the
/// ranks are mapped to the sockets in turn.
fn compute_rotation(node_rank: usize, port_count: usize) -> usize {
    match (node_rank, port_count) {
        (0, _) | (_, 1) => 0,
        _ => (node_rank + compute_rotation(node_rank / port_count, port_count)) % port_count,
    }
}
