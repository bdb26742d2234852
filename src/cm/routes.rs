//! The pairs of addresses on which two processes may reach each other. Both ends put them in the same order.

use ipnet::IpNet;

use crate::{
    discovery::SpeedClasses,
    verbs::{CmAddress, LinkKind, PKEY_FULL_MEMBER, PKEY_PARTITION},
    wire::connection::{ListenAddress, Port},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Route {
    pub rail: usize,
    pub from: CmAddress,
    pub to: ListenAddress,
}

/// How likely two addresses are to reach each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    SameNetwork,
    /// `AF_IB` between ports whose IP networks differ. Separate fabrics often have the same subnet prefix.
    SamePrefix,
    /// There may be a router between them.
    Routed,
}

/// A route as indexes, since two large nodes have hundreds. The local end is first in each pair.
#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub speed_class: u8,
    pub reach: Reach,
    pub rails: [u8; 2],
    address_indexes: [u8; 2],
}

impl Candidate {
    pub fn to_route(self, ports: [&[Port]; 2]) -> Route {
        let [from, to] = [0, 1].map(|side| {
            ports[side][usize::from(self.rails[side])].addresses[usize::from(self.address_indexes[side])]
        });
        Route { rail: self.rails[0].into(), from: from.address.with_port(0), to }
    }

    /// That of the slower port.
    fn get_rate_mbps(self, ports: [&[Port]; 2]) -> Option<u32> {
        (0..2).filter_map(|side| ports[side][usize::from(self.rails[side])].rate_mbps).min()
    }
}

/// `ports` are the local ones and the peer's, here and below.
pub fn has_candidate(ports: [&[Port]; 2], allows_routed: bool) -> bool {
    list_candidates(ports, allows_routed).next().is_some()
}

/// Best first: by speed class, reach, and the sum of the two ends' preferences. One end must break ties.
pub fn compute_candidates(ports: [&[Port]; 2], allows_routed: bool, breaks_ties: bool) -> Vec<Candidate> {
    let mut candidates: Vec<_> = list_candidates(ports, allows_routed).collect();
    let classes = SpeedClasses::new(candidates.iter().filter_map(|candidate| candidate.get_rate_mbps(ports)));
    for candidate in &mut candidates {
        candidate.speed_class = classes.classify(candidate.get_rate_mbps(ports));
    }
    let sides = if breaks_ties { [0, 1] } else { [1, 0] };
    candidates.sort_by_key(|&Candidate { speed_class, reach, rails, address_indexes }| {
        let rail_sum = u16::from(rails[0]) + u16::from(rails[1]);
        (speed_class, reach, rail_sum, rails[sides[0]], sides.map(|side| address_indexes[side]))
    });
    candidates
}

fn list_pairs<T>([own, peer]: [&[T]; 2]) -> impl Iterator<Item = ([u8; 2], [&T; 2])> + Clone {
    let indexes = || 0..=u8::MAX;
    own.iter().zip(indexes()).flat_map(move |(a, a_index)| {
        peer.iter().zip(indexes()).map(move |(b, b_index)| ([a_index, b_index], [a, b]))
    })
}

fn list_candidates(ports: [&[Port]; 2], allows_routed: bool) -> impl Iterator<Item = Candidate> {
    let is_compatible = |[a, b]: [&Port; 2]| (a.link, a.subnet_prefix) == (b.link, b.subnet_prefix);
    list_pairs(ports).filter(move |&(_, pair)| is_compatible(pair)).flat_map(move |(rails, [a, b])| {
        let pairs = list_pairs([&a.addresses, &b.addresses]);
        let has_ip = |port: &Port| port.addresses.iter().any(|own| matches!(own.address, CmAddress::Ip(_)));
        let is_apart = has_ip(a) && has_ip(b) && !pairs.clone().any(|(_, pair)| is_same_ip_network(pair));
        let is_routed = is_apart && allows_routed && a.link != LinkKind::InfiniBand;
        pairs.filter_map(move |(address_indexes, pair)| {
            let reach = match pair.map(|end| end.address) {
                [CmAddress::Ib { pkey: a, .. }, CmAddress::Ib { pkey: b, .. }] => {
                    let can_communicate = (a ^ b) & PKEY_PARTITION == 0 && (a | b) & PKEY_FULL_MEMBER != 0;
                    can_communicate.then_some(if is_apart {
                        Reach::SamePrefix
                    } else {
                        Reach::SameNetwork
                    })?
                }
                _ if is_same_ip_network(pair) => Reach::SameNetwork,
                [CmAddress::Ip(a), CmAddress::Ip(b)] if is_routed && a.is_ipv4() == b.is_ipv4() => {
                    Reach::Routed
                }
                _ => return None,
            };
            Some(Candidate { speed_class: 0, reach, rails, address_indexes })
        })
    })
}

fn is_same_ip_network([a, b]: [&ListenAddress; 2]) -> bool {
    let (CmAddress::Ip(ip_a), CmAddress::Ip(ip_b)) = (a.address, b.address) else { return false };
    IpNet::new(ip_a.ip(), a.prefix_len.max(b.prefix_len)).is_ok_and(|network| network.contains(&ip_b.ip()))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    fn create_listen_address(address: CmAddress) -> ListenAddress {
        ListenAddress { address, prefix_len: 24, probe_port: 0 }
    }

    /// One port on each of these /24 networks.
    fn create_ports(host: u8, link: LinkKind, networks: &[u8]) -> Vec<Port> {
        let create_port = |(index, &network): (usize, &u8)| {
            let address = CmAddress::Ip(([10, 0, network, host * 16 + index as u8], 0).into());
            Port {
                link,
                subnet_prefix: 0,
                rate_mbps: Some(100_000),
                addresses: vec![create_listen_address(address)],
            }
        };
        networks.iter().enumerate().map(create_port).collect()
    }

    fn list_routes(ports: [&[Port]; 2], allows_routed: bool, breaks_ties: bool) -> Vec<[CmAddress; 2]> {
        let routes = compute_candidates(ports, allows_routed, breaks_ties).into_iter();
        routes
            .map(|candidate| candidate.to_route(ports))
            .map(|route| [route.from, route.to.address])
            .collect()
    }

    fn describe_routes(own: &[Port], peer: &[Port], allows_routed: bool) -> Vec<String> {
        list_routes([own, peer], allows_routed, true)
            .iter()
            .map(|[from, to]| format!("{from}>{to}"))
            .collect()
    }

    #[test]
    fn ports_pair_by_network_whatever_their_order() {
        let (a, b) =
            (create_ports(1, LinkKind::RoCE, &[1, 2, 3]), create_ports(2, LinkKind::RoCE, &[9, 2, 1]));
        let expected = ["10.0.1.16>10.0.1.34", "10.0.2.17>10.0.2.33"];
        assert_eq!(describe_routes(&a, &b, false), expected);
        assert_eq!(describe_routes(&a, &b, true)[..2], expected);
    }

    #[test]
    fn a_routed_fast_port_comes_before_a_slow_one_on_the_same_network() {
        let (mut a, b) = (create_ports(1, LinkKind::RoCE, &[1, 2]), create_ports(2, LinkKind::RoCE, &[1]));
        a[0].rate_mbps = Some(25_000);
        assert_eq!(describe_routes(&a, &b, true), ["10.0.2.17>10.0.1.32", "10.0.1.16>10.0.1.32"]);
    }

    #[test]
    fn only_ethernet_is_routed_and_only_if_allowed() {
        let count_routes = |link, is_allowed| {
            describe_routes(&create_ports(1, link, &[1]), &create_ports(2, link, &[2]), is_allowed).len()
        };
        assert_eq!(count_routes(LinkKind::RoCE, true), 1);
        assert_eq!(count_routes(LinkKind::RoCE, false), 0);
        assert_eq!(count_routes(LinkKind::InfiniBand, true), 0);
    }

    #[test]
    fn unlike_links_do_not_meet() {
        let (a, b) = (create_ports(1, LinkKind::RoCE, &[1]), create_ports(2, LinkKind::IWarp, &[1]));
        assert!(!has_candidate([&a, &b], true));
    }

    #[test]
    fn af_ib_is_a_further_route_if_one_end_is_a_full_member() {
        let count_routes = |pkeys: [u16; 2]| {
            let [a, b] = [0, 1].map(|host| {
                let mut ports = create_ports(host, LinkKind::InfiniBand, &[1]);
                let address = CmAddress::Ib { gid: [host; 16], pkey: pkeys[usize::from(host)], port: 0 };
                ports[0].addresses.push(create_listen_address(address));
                ports
            });
            describe_routes(&a, &b, false).len()
        };
        assert_eq!(
            [[0xffff; 2], [0xffff, 0x7fff], [0x7fff; 2], [0x8001, 0x8002]].map(count_routes),
            [2, 2, 1, 1]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn both_ends_order_the_routes_alike(a in vec(0..3u8, 1..6), b in vec(0..3u8, 1..6), routed: bool) {
            let (a, b) = (create_ports(1, LinkKind::RoCE, &a), create_ports(2, LinkKind::RoCE, &b));
            let back: Vec<_> = list_routes([&b, &a], routed, false).into_iter().map(|[from, to]| [to, from]).collect();
            prop_assert_eq!(list_routes([&a, &b], routed, true), back);
        }
    }
}
