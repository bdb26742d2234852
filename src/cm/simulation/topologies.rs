//! Random hosts and cables, from discovery's choice of ports to the established connections.

use std::{net::Ipv4Addr, rc::Rc, time::Duration};

use fastrand::Rng;

use super::network::{CONNECT_TIMEOUT, Established, Link, Network, create_listen_address};
use crate::{
    cm::PathCache,
    discovery::tests::{PortSpec, choose_ports},
    read_simulation_variable,
    verbs::{CmAddress, LinkKind, PKEY_FULL_MEMBER, PKEY_PARTITION},
    wire::connection::Port,
};

const DEFAULT_TOPOLOGY_COUNT: u64 = 1000;
const RATES_MBPS: [u32; 6] = [10_000, 25_000, 56_000, 100_000, 200_000, 400_000];

#[derive(Debug, Clone, Copy, PartialEq)]
enum Addressing {
    SubnetPerNetwork,
    /// Networks that do not reach each other look like one.
    OneSubnet,
    SubnetPerPort,
    /// Only on InfiniBand.
    NoIp,
}

#[derive(Debug, Clone)]
struct CabledPort {
    spec: PortSpec,
    /// `None` if its cable leads nowhere.
    network: Option<u8>,
    /// Whether ARP gives another port's address for it, which leaves `AF_IB`.
    has_wrong_arp: bool,
}

#[derive(Debug)]
struct Topology {
    hosts: [Vec<CabledPort>; 2],
    is_silent: bool,
    /// Whether all networks have the same link kind, rate and addressing.
    is_uniform: bool,
}

fn choose<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

fn draw_network(rng: &mut Rng) -> (LinkKind, u32, Addressing) {
    use {Addressing::*, LinkKind::*};
    let link = choose(rng, &[InfiniBand, InfiniBand, RoCE, RoCE, IWarp]);
    let addressing =
        choose(rng, &[SubnetPerNetwork, OneSubnet, if link == InfiniBand { NoIp } else { SubnetPerPort }]);
    (link, choose(rng, &RATES_MBPS), addressing)
}

impl Topology {
    fn draw(rng: &mut Rng) -> Self {
        let (is_uniform, first, has_one_prefix) = (rng.bool(), draw_network(rng), rng.bool());
        let networks: Vec<_> = (0..choose(rng, &[1, 2, 3, 8, 16, 40]))
            .map(|_| if is_uniform { first } else { draw_network(rng) })
            .collect();
        let hosts = [0, 1].map(|host| {
            let port_count = choose(rng, &[1, 2, 4, 8, 16]);
            let draw_port = |index: u8| {
                let network = rng.u8(..networks.len() as u8);
                let (link, rate_mbps, addressing) = networks[usize::from(network)];
                let serial = host * 16 + index + 1;
                let subnet = match addressing {
                    Addressing::SubnetPerNetwork => Some([1, network]),
                    Addressing::OneSubnet => Some([2, link as u8]),
                    Addressing::SubnetPerPort => Some([3, serial]),
                    Addressing::NoIp => None,
                };
                let prefix = if has_one_prefix { 0 } else { u128::from(network) };
                let pkey_tables: [&[u16]; _] =
                    [&[0xffff], &[0xffff], &[0x7fff], &[0x7fff, 0x8001], &[0x7fff, 0x8002, 0x8001]];
                let spec = PortSpec {
                    link,
                    rate_mbps: if is_uniform || rng.u32(0..8) > 0 {
                        rate_mbps
                    } else {
                        choose(rng, &RATES_MBPS)
                    },
                    distance: choose(rng, &[10, 21]),
                    ip: subnet.map(|[a, b]| Ipv4Addr::new(10, a, b, serial)),
                    gid: (prefix << 64 | u128::from(serial)).to_be_bytes(),
                    pkeys: choose(rng, &pkey_tables).into(),
                };
                let has_wrong_arp = link == LinkKind::InfiniBand && rng.u32(0..4) == 0;
                CabledPort { spec, network: (rng.u32(0..10) > 0).then_some(network), has_wrong_arp }
            };
            (0..port_count).map(draw_port).collect()
        });
        Self { hosts, is_silent: rng.u32(0..4) > 0, is_uniform }
    }

    fn find_port(&self, address: CmAddress) -> &CabledPort {
        let has_address = |port: &&CabledPort| match address {
            CmAddress::Ip(socket) => port.spec.ip.is_some_and(|ip| ip == socket.ip()),
            CmAddress::Ib { gid, .. } => port.spec.gid == gid,
        };
        self.hosts.iter().flatten().find(has_address).expect("only ports have addresses")
    }

    fn get_link(&self, addresses: [CmAddress; 2]) -> Link {
        let ports @ [from, to] = addresses.map(|address| self.find_port(address));
        let is_one_subnet =
            from.spec.ip.map(|ip| ip.to_bits() >> 8) == to.spec.ip.map(|ip| ip.to_bits() >> 8);
        match addresses[0] {
            CmAddress::Ib { pkey, .. } if can_communicate(ports, pkey) => Link::Working,
            CmAddress::Ib { .. } => Link::PathError,
            CmAddress::Ip(_) if can_communicate(ports, 0xffff) && to.has_wrong_arp => Link::WrongPort,
            CmAddress::Ip(_) if can_communicate(ports, 0xffff) => Link::Working,
            CmAddress::Ip(_) if !self.is_silent => Link::AddressError,
            CmAddress::Ip(_) if is_one_subnet => Link::SilentAddress,
            CmAddress::Ip(_) => Link::SilentRequest,
        }
    }

    /// Worked out from the cables, and not from the addresses.
    fn list_working_pairs(&self) -> Vec<[&CabledPort; 2]> {
        let pairs = self.hosts[0].iter().flat_map(|a| self.hosts[1].iter().map(move |b| [a, b]));
        pairs.filter(|&pair| pair[0].spec.pkeys.iter().any(|&pkey| can_communicate(pair, pkey))).collect()
    }
}

/// In the partition of `pkey`, on InfiniBand.
fn can_communicate([a, b]: [&CabledPort; 2], pkey: u16) -> bool {
    let find_pkey =
        |port: &CabledPort| port.spec.pkeys.iter().copied().find(|own| (own ^ pkey) & PKEY_PARTITION == 0);
    let is_admitted = find_pkey(a).zip(find_pkey(b)).is_some_and(|(a, b)| (a | b) & PKEY_FULL_MEMBER != 0);
    a.network.is_some() && a.network == b.network && (is_admitted || a.spec.link != LinkKind::InfiniBand)
}

fn get_rate_mbps([a, b]: [&CabledPort; 2]) -> u32 {
    a.spec.rate_mbps.min(b.spec.rate_mbps)
}

/// Rank 0 is on the first host, and ranks 1 and 2 are on the second.
fn create_network(topology: &Rc<Topology>, rng: &mut Rng) -> Network {
    let fabric = topology.clone();
    let mut network = Network::new(Box::new(move |addresses| fabric.get_link(addresses)));
    let (paths, first_node_rank) = ([(); 2].map(|()| PathCache::with_capacity(64)), rng.usize(..16));
    for (host, node_rank) in [(0, rng.usize(..16)), (1, first_node_rank), (1, first_node_rank + 1)] {
        let specs: Vec<_> = topology.hosts[host].iter().map(|port| port.spec.clone()).collect();
        let ports = choose_ports(&specs, node_rank).into_iter().map(|rail| Port {
            link: rail.link,
            subnet_prefix: rail.subnet_prefix,
            rate_mbps: rail.rate.megabits(),
            addresses: rail
                .addresses
                .iter()
                .map(|own| create_listen_address(own.address, own.prefix_len, node_rank))
                .collect(),
        });
        network.add_rank(rng.u64(..), ports.collect(), paths[host].clone());
    }
    network
}

/// Returns the time to the first connection, if there is a path.
fn check_topology(seed: u64) -> Option<Duration> {
    let mut rng = Rng::with_seed(seed);
    let topology = Rc::new(Topology::draw(&mut rng));
    let (mut network, working_pairs) = (create_network(&topology, &mut rng), topology.list_working_pairs());
    let Some(info) = network.decode_peer(0, 1) else {
        assert!(working_pairs.is_empty(), "a path exists, but no route");
        return None;
    };
    let is_simultaneous = rng.bool();
    network.connect(0, &info, false);
    if is_simultaneous {
        network.connect(1, &network.decode_peer(1, 0).expect("routes are symmetric"), false);
    }
    network.run(CONNECT_TIMEOUT * 4);
    let Some(best_rate_mbps) = working_pairs.iter().copied().map(get_rate_mbps).max() else {
        assert_eq!(network.final_failures.len(), 1 + usize::from(is_simultaneous));
        return None;
    };
    let [Established { time, .. }] = network.established[..] else { panic!("{:?}", network.established) };
    assert!(time < CONNECT_TIMEOUT, "the connection took {time:?}");

    // What rank 0 has learnt serves another rank of that host.
    let start = network.elapsed();
    network.connect(0, &network.decode_peer(0, 2).expect("it has the same ports"), false);
    network.run(CONNECT_TIMEOUT * 4);
    let second_time = network.established[1].time - start;
    assert!(is_simultaneous || second_time < Duration::from_secs(1), "another rank took {second_time:?}");

    network.connect(0, &info, true);
    network.run(CONNECT_TIMEOUT * 4);
    assert_eq!(network.final_failures, []);
    let mut used_ports = Vec::new();
    for Established { ranks, addresses, .. } in &network.established {
        let ports = addresses.map(|address| topology.find_port(address));
        assert!(get_rate_mbps(ports) * 2 >= best_rate_mbps, "{ports:?} is not in the fastest class");
        if ranks.contains(&1) {
            assert!(ports.iter().all(|port| !used_ports.contains(&port.spec.gid)), "stripes share a port");
            used_ports.extend(ports.map(|port| port.spec.gid));
        }
    }
    let is_free = |pair: &[&CabledPort; 2]| pair.iter().all(|port| !used_ports.contains(&port.spec.gid));
    let has_free_pair = topology.is_uniform && working_pairs.iter().any(is_free);
    assert!(
        if has_free_pair { used_ports.len() == 8 } else { used_ports.len() <= 8 },
        "{} stripes",
        used_ports.len() / 2
    );
    Some(time)
}

#[test]
fn if_a_path_exists_the_pair_connects_in_time_on_the_fastest_class() {
    let topology_count = read_simulation_variable("SIMULATION_TOPOLOGIES").unwrap_or(DEFAULT_TOPOLOGY_COUNT);
    let check_seed = |seed| {
        std::panic::catch_unwind(|| check_topology(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"))
    };
    let mut times: Vec<_> = (0..topology_count).filter_map(check_seed).collect();
    times.sort();
    let [median, high, max] = [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
    println!(
        "{} of {topology_count} have a path; median {median:.2?}, 99% {high:.2?}, maximum {max:.2?}",
        times.len()
    );
    assert!(
        times.len() as u64 > topology_count / 2 && max > CONNECT_TIMEOUT / 8,
        "the topologies are too easy or too hard"
    );
}
