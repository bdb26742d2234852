//! The decisions, on made-up facts. The suite's `configuration` cases show them in real jobs.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use ipnet::IpNet;
use proptest::prelude::*;

use super::{
    DeviceFacts, Error, LaneKind, PortFacts, Rail, RailAddress, Unused,
    choice::{choose, unknown_names},
    paths,
    queues::{self, Layout},
};
use crate::{
    config::{DeviceIds, Mtu, Notice, Rate, Settings, tests::read},
    verbs::{CmAddress, LinkKind, sys},
};

/// An active RoCE port of 100 Gb/s and MTU 2048, on a card whose part id is the last byte of its address.
fn port(name: &str, part: u32) -> PortFacts {
    let limits = sys::ibv_device_attr { max_qp_wr: 512, max_srq: 1, max_srq_wr: 2048, ..Default::default() };
    let device =
        DeviceFacts { name: name.into(), ids: DeviceIds { vendor: 1, part }, limits, distance: None };
    PortFacts {
        device: Arc::new(device),
        number: 1,
        link: LinkKind::RoCE,
        active: true,
        rate: Rate::of_link(2, 32),
        mtu: Mtu::from_code(4).unwrap(),
        max_message: 1 << 20,
        ip_addresses: vec![ip(&format!("10.0.0.{part}/24"), 0xffff)],
        gid: None,
        pkeys: Vec::new(),
        native: false,
    }
}

fn ip(text: &str, pkey: u16) -> (RailAddress, u16) {
    let network: IpNet = text.parse().unwrap();
    let address = CmAddress::Ip(SocketAddr::new(network.addr(), 0));
    (RailAddress { address, prefix_len: network.prefix_len() }, pkey)
}

fn gid(text: &str) -> Option<[u8; 16]> {
    Some(text.parse::<std::net::Ipv6Addr>().unwrap().octets())
}

fn infiniband(name: &str, part: u32) -> PortFacts {
    PortFacts {
        link: LinkKind::InfiniBand,
        gid: gid("fe80::7"),
        pkeys: vec![0xffff],
        native: true,
        ..port(name, part)
    }
}

fn with_device(mut port: PortFacts, change: impl Fn(&mut DeviceFacts)) -> PortFacts {
    change(Arc::make_mut(&mut port.device));
    port
}

/// Each of `sections` is a part id, or 0 for the default section, and one line. Line 4 is the first's.
fn settings(pairs: &str, sections: &[(u32, &str)]) -> Settings {
    let section = |(part, line): &(u32, &str)| {
        format!("[]\nvendor_id={}\nvendor_part_id={part}\n{line}\n", part.min(&1))
    };
    let mut settings = read(pairs).unwrap();
    settings
        .device_params
        .add("site.ini", sections.iter().map(section).collect::<String>().as_bytes())
        .unwrap();
    settings
}

fn used(ports: &[PortFacts], settings: &Settings) -> Vec<PortFacts> {
    let ports = choose(ports.to_vec(), 0, settings, &mut Vec::new());
    ports.into_iter().filter(|port| port.usage.is_ok()).map(|port| port.facts).collect()
}

fn names(ports: &[PortFacts], pairs: &str) -> String {
    used(ports, &settings(pairs, &[])).iter().map(PortFacts::name).collect::<Vec<_>>().join(" ")
}

fn addresses(port: &PortFacts, pairs: &str) -> Result<String, Unused> {
    let usage = choose(vec![port.clone()], 0, &settings(pairs, &[]), &mut Vec::new()).remove(0).usage;
    Ok(usage?.iter().map(|rail| rail.address.to_string()).collect::<Vec<_>>().join(" "))
}

fn layout(ports: &[PortFacts], pairs: &str, sections: &[(u32, &str)]) -> Result<Layout, Error> {
    let settings = settings(pairs, sections);
    queues::resolve(&used(ports, &settings).iter().collect::<Vec<_>>(), &settings, true)
}

fn rail(port: &PortFacts, pairs: &str, sections: &[(u32, &str)]) -> Result<(Rail, Vec<Notice>), Error> {
    let mut notices = Vec::new();
    Ok((paths::rail(port, 0, Vec::new(), &settings(pairs, sections), &mut notices)?, notices))
}

/// A device with one active port, for the simulation of topologies.
#[derive(Debug, Clone)]
pub struct PortSpec {
    pub link: LinkKind,
    pub rate_mbps: u32,
    pub distance: u32,
    /// In a /24 network.
    pub ip: Option<Ipv4Addr>,
    pub gid: [u8; 16],
    pub pkeys: Vec<u16>,
}

/// The rails that a rank uses with default settings.
pub fn choose_ports(specs: &[PortSpec], node_rank: usize) -> Vec<Rail> {
    let create_facts = |(index, spec): (usize, &PortSpec)| PortFacts {
        link: spec.link,
        rate: Rate::from_megabits(spec.rate_mbps).unwrap(),
        ip_addresses: spec.ip.iter().map(|address| ip(&format!("{address}/24"), 0xffff)).collect(),
        gid: Some(spec.gid),
        pkeys: spec.pkeys.clone(),
        native: spec.link == LinkKind::InfiniBand,
        ..with_device(port(&format!("d{index}"), 1), |device| device.distance = Some(spec.distance))
    };
    let (settings, notices) = (&Settings::default(), &mut Vec::new());
    let ports = choose(specs.iter().enumerate().map(create_facts).collect(), node_rank, settings, notices);
    ports
        .into_iter()
        .filter_map(|port| paths::rail(&port.facts, 0, port.usage.ok()?, settings, notices).ok())
        .collect()
}

const UNLIKE: [(u32, &str); 2] = [(1, "receive_queues=P,4096,8"), (2, "receive_queues=P,8192,8")];

#[test]
fn a_conflict_names_everything() {
    let error = layout(&[port("b", 2), port("c", 3), port("a", 1)], "", &UNLIKE).err().unwrap();
    assert!(!error.is_absence());
    assert_eq!(
        error.to_string(),
        "the devices in use have conflicting receive_queues, and a process can have only one:\n  \
         a (vendor_id 0x0001, vendor_part_id 1) has P,4096,8 from site.ini:4\n  \
         b (vendor_id 0x0001, vendor_part_id 2) has P,8192,8 from site.ini:8\n\
         Give them the same value, set btl_verbs_receive_queues, or leave one out with btl_verbs_if_exclude."
    );
}

#[test]
fn only_devices_in_use_with_a_value_of_their_own_take_part() {
    let outcome =
        |second, pairs, sections: &[_]| layout(&[port("a", 1), second], pairs, sections).unwrap().queues.text;
    assert_eq!(outcome(port("b", 2), "openib_receive_queues=S,512,8", &UNLIKE), "S,512,8");
    assert_eq!(outcome(port("b", 2), "verbs_if_exclude=a", &UNLIKE), "P,8192,8");
    assert_eq!(outcome(port("b", 2), "verbs_max_btls=1", &UNLIKE), "P,4096,8");
    assert_eq!(outcome(PortFacts { active: false, ..port("b", 2) }, "", &UNLIKE), "P,4096,8");
    assert_eq!(outcome(port("b", 2), "", &[UNLIKE[0], UNLIKE[1], (1, "ignore_device=yes")]), "P,8192,8");
    assert_eq!(outcome(port("b", 2), "", &[UNLIKE[0], (2, "receive_queues=P,4k,8,6,4")]), "P,4096,8");
    let default = (0, "receive_queues=S,256,8");
    assert_eq!(outcome(port("b", 2), "", &[UNLIKE[1], default]), "P,8192,8");
    assert_eq!(outcome(port("b", 2), "", &[default]), "S,256,8");
    let anonymous = with_device(port("b", 2), |device| device.ids = DeviceIds::DEFAULT);
    assert_eq!(outcome(anonymous, "", &[UNLIKE[0], default]), "P,4096,8");
}

#[test]
fn default_limits_shrink_and_the_users_must_fit() {
    let limits = |pairs| {
        layout(&[port("a", 1)], pairs, &[]).map(|l| (l.eager_limit, l.max_send_size, l.queues.lanes.len()))
    };
    assert_eq!(limits(""), Ok((65664, 16376, 1)));
    assert_eq!(limits("verbs_receive_queues=P,4096,64"), Ok((4096, 4096, 1)));
    assert_eq!(limits("verbs_receive_queues=P,65536,64"), Ok((65536, 65536, 1)));
    assert_eq!(limits("verbs_max_send_size=1k"), Ok((1024, 1024, 1)));
    assert_eq!(limits("openib_eager_limit=56"), Ok((80, 16512, 1)));
    assert_eq!(limits("openib_eager_limit=64k"), Ok((65536, 65536, 2)));
    assert_eq!(limits("verbs_eager_limit=64k verbs_max_send_size=8k"), Ok((65536, 8192, 1)));
    let error = limits("verbs_receive_queues=P,4096,64 openib_max_send_size=4097").unwrap_err().to_string();
    assert!(error.starts_with("btl_openib_max_send_size is 4097") && error.contains("holds 4096"), "{error}");
}

#[test]
fn fragmentation_follows_the_keys_of_all_devices() {
    let get_limits = |ports: &[_], pairs, sections: &[_]| {
        let layout = layout(ports, pairs, sections).unwrap();
        (layout.eager_limit, layout.longest_whole)
    };
    let hca = || port("a", 1);
    let rxe = || with_device(port("b", 2), |device| device.ids.vendor = 0xffffff);
    let siw = || with_device(port("c", 3), |device| device.ids.vendor = 0x626d74);
    assert_eq!(get_limits(&[hca()], "", &[]), (65664, 16376));
    assert_eq!(get_limits(&[hca(), rxe()], "", &[]), (16512, 16512));
    assert_eq!(get_limits(&[hca(), siw()], "", &[]), (65664, 16512));
    assert_eq!(get_limits(&[rxe()], "verbs_eager_limit=64k verbs_max_send_size=8k", &[]), (65536, 16376));
    assert_eq!(get_limits(&[hca()], "", &[(1, "eager_fragmentation=no")]), (16512, 16512));
    assert_eq!(get_limits(&[hca()], "", &[(1, "max_unfragmented_size=4k")]), (65664, 4096));
}

#[test]
fn the_large_message_queue_needs_its_key_default_sizes_and_no_memlock_limit() {
    let (card, software) = (port("a", 1), with_device(port("b", 2), |device| device.ids.vendor = 0xffffff));
    let sizes = |ports: &[_], pairs, is_limited| {
        let layout = queues::resolve(ports, &settings(pairs, &[]), is_limited).unwrap();
        (layout.has_long_lane, layout.queues.largest_size(), layout.max_send_size)
    };
    assert_eq!(sizes(&[&software], "", false), (true, 131200, 131200));
    assert_eq!(sizes(&[&software], "", true), (false, 16512, 16512));
    assert_eq!(sizes(&[&software, &card], "", false), (false, 16512, 16512));
    assert_eq!(sizes(&[&software], "verbs_max_send_size=32k", false), (false, 32768, 32768));
    assert_eq!(sizes(&[&software], "verbs_receive_queues=P,4096,8", false), (false, 4096, 4096));
}

#[test]
fn queues_beyond_the_device_are_refused_but_the_built_in_one_shrinks() {
    let most = |port, queues| match layout(&[port], &format!("verbs_receive_queues={queues}"), &[]) {
        Err(Error::BeyondDevice { most, .. }) => Some(most),
        other => other.map(|_| None).unwrap(),
    };
    assert_eq!(most(port("a", 1), "P,1m,512:S,256,2048"), None);
    assert_eq!(most(port("a", 1), "P,128,513"), Some(512));
    assert_eq!(most(port("a", 1), "S,128,2049"), Some(2048));
    assert_eq!(most(port("a", 1), "S,2m,8"), Some(1 << 20));
    assert_eq!(most(PortFacts { link: LinkKind::IWarp, ..port("a", 1) }, "S,128,2049"), None);
    assert_eq!(most(with_device(port("a", 1), |device| device.limits.max_srq = 0), "S,128,2049"), None);
    let shallow = with_device(port("b", 2), |device| device.limits.max_srq_wr = 100);
    let kind = layout(&[port("a", 1), shallow], "", &[]).unwrap().queues.lanes[0].kind;
    std::assert_matches!(kind, LaneKind::Shared { depth: 100, .. });
}

#[test]
fn ports_are_chosen_by_name_and_kind() {
    let iwarp = PortFacts { link: LinkKind::IWarp, ..port("w", 3) };
    let ports = [iwarp, port("r", 2), PortFacts { number: 2, ..port("r", 2) }, infiniband("i", 1)];
    for (pairs, expected) in [
        ("", "i:1 r:1 r:2 w:1"),
        ("openib_if_include=w,r:2", "r:2 w:1"),
        ("verbs_if_include=r verbs_if_exclude=r:1", "r:2"),
        ("verbs_device_type=ib", "i:1 r:1 r:2"),
        ("verbs_device_type=roce", "r:1 r:2"),
        ("verbs_device_type=iWARP", "w:1"),
        ("openib_allow_ib=false verbs_max_btls=2", "r:1 r:2"),
        ("verbs_ipaddr_include=10.0.0.3", "w:1"),
        ("verbs_ipaddr_exclude=10.0.0.0/31", "r:1 r:2 w:1"),
    ] {
        assert_eq!(names(&ports, pairs), expected, "{pairs}");
    }
    let unknown = |pairs| {
        let settings = settings(pairs, &[]);
        unknown_names(&choose(ports.to_vec(), 0, &settings, &mut Vec::new()), &settings).len()
    };
    assert_eq!(unknown("verbs_if_include=r:2,r:3,x verbs_if_exclude=y"), 3);
    assert_eq!(unknown("verbs_if_include=x openib_warn_nonexistent_if=0"), 0);
}

#[test]
fn the_nearest_port_comes_first_and_then_the_fastest() {
    let at = |port, distance| with_device(port, |device| device.distance = Some(distance));
    let unknown_speed = PortFacts { rate: Rate::of_link(2, 0), ..port("a", 1) };
    let ports = [at(port("far", 2), 21), at(port("near", 3), 10), at(unknown_speed, 10)];
    assert_eq!(names(&ports, ""), "near:1 a:1 far:1");
    assert_eq!(names(&ports, "openib_ignore_locality=1"), "far:1 near:1 a:1");
    let ports: Vec<_> = ('a'..='q').map(|name| port(&name.to_string(), 1)).collect();
    assert_eq!(names(&ports, ""), ('a'..='p').map(|name| format!("{name}:1")).collect::<Vec<_>>().join(" "));
}

fn create_numa_port(index: u32, network: u32, distance: u32) -> PortFacts {
    let ip_addresses = vec![ip(&format!("10.0.{network}.{index}/24"), 0xffff)];
    let facts = PortFacts { ip_addresses, ..port(&format!("d{index}"), index) };
    with_device(facts, |device| device.distance = Some(distance))
}

fn list_devices(ports: &[PortFacts], node_rank: usize, settings: &Settings) -> Vec<String> {
    let ports = choose(ports.to_vec(), node_rank, settings, &mut Vec::new());
    ports.iter().filter(|port| port.usage.is_ok()).map(|port| port.facts.device.name.clone()).collect()
}

#[test]
fn the_speed_class_comes_before_the_distance() {
    let list_with_near_rate = |width, speed| {
        let near = PortFacts { rate: Rate::of_link(width, speed), ..create_numa_port(0, 0, 10) };
        names(&[near, create_numa_port(1, 1, 21)], "")
    };
    assert_eq!(list_with_near_rate(1, 32), "d1:1 d0:1");
    assert_eq!(list_with_near_rate(2, 16), "d0:1 d1:1");
}

#[test]
fn the_ranks_of_a_socket_start_with_different_near_devices() {
    let ports: Vec<_> =
        (0..8).map(|index| create_numa_port(index, 0, if index < 4 { 10 } else { 21 })).collect();
    let list_first_devices = |node_ranks: [usize; 4], pairs| {
        let mut devices = node_ranks.map(|rank| list_devices(&ports, rank, &settings(pairs, &[])).remove(0));
        devices.sort();
        devices
    };
    for node_ranks in [[0, 1, 2, 3], [4, 5, 6, 7], [0, 2, 4, 6], [1, 3, 5, 7], [0, 4, 8, 12]] {
        assert_eq!(list_first_devices(node_ranks, ""), ["d0", "d1", "d2", "d3"], "{node_ranks:?}");
    }
    assert_eq!(list_first_devices([0, 1, 2, 3], "verbs_max_btls=1"), ["d0"; 4]);
}

#[test]
fn a_device_limit_keeps_each_network_or_else_a_common_one() {
    let settings = Settings { max_devices: Some(4), ..settings("", &[]) };
    let list_kept = |networks: [u32; 8], near_socket| {
        let get_distance = |index| if index / 4 == near_socket { 10 } else { 21 };
        let ports =
            (0..8).map(|index| create_numa_port(index, networks[index as usize], get_distance(index)));
        list_devices(&ports.collect::<Vec<_>>(), 0, &settings).join(" ")
    };
    assert_eq!(list_kept([0, 0, 0, 0, 0, 1, 1, 2], 0), "d0 d1 d5 d7");
    assert_eq!(list_kept([0, 1, 2, 3, 4, 5, 6, 7], 0), "d0 d1 d2 d3");
    assert_eq!(list_kept([0, 1, 2, 3, 4, 5, 6, 7], 1), "d4 d5 d6 d0");
}

#[test]
fn each_partition_is_offered_once_and_full_membership_first() {
    let pkeys = vec![0x7fff, 0x0001, 0x8002, 0x8001];
    let port = PortFacts { pkeys, ip_addresses: Vec::new(), ..infiniband("i", 1) };
    let usage = choose(vec![port], 0, &settings("", &[]), &mut Vec::new()).remove(0).usage;
    let expected = [0x8002, 0x8001, 0x7fff].map(|pkey| RailAddress::from_gid(gid("fe80::7").unwrap(), pkey));
    assert_eq!(usage, Ok(expected.into()));
}

#[test]
fn infiniband_addresses_follow_the_partition_and_end_with_the_gid() {
    let ip_addresses = vec![
        ip("fd00::1/64", 0xffff),
        ip("10.0.0.1/24", 0xffff),
        ip("10.0.1.1/24", 0x8001),
        ip("fd00::2/64", 0xffff),
    ];
    let port = PortFacts { ip_addresses, ..infiniband("i", 1) };
    let member = PortFacts { pkeys: vec![0xffff, 0x8001], ..port.clone() };
    assert_eq!(addresses(&port, "").unwrap(), "10.0.0.1 10.0.1.1 fd00::1 GID fe80::7");
    assert_eq!(addresses(&member, "verbs_pkey=1").unwrap(), "10.0.1.1 GID fe80::7");
    assert_eq!(addresses(&port, "verbs_ipaddr_include=fd00::/8").unwrap(), "fd00::1 fd00::2");
    assert_eq!(addresses(&port, "verbs_gid_index=1").unwrap(), "GID fe80::7");
    assert_eq!(addresses(&member, "openib_pkey=2"), Err(Unused::Parameter("btl_openib_pkey".into())));
    let bare = PortFacts { ip_addresses: Vec::new(), ..port };
    assert_eq!(addresses(&bare, "verbs_ipaddr_exclude=10.0.0.0/8").unwrap(), "GID fe80::7");
    assert_eq!(addresses(&PortFacts { native: false, ..bare }, ""), Err(Unused::NoAddress));
}

#[test]
fn a_roce_gid_picks_its_address() {
    let ip_addresses = vec![ip("10.0.0.1/24", 0), ip("10.0.1.1/24", 0), ip("fd00::1/64", 0)];
    let with = |gid| {
        addresses(&PortFacts { gid, ip_addresses: ip_addresses.clone(), ..port("r", 1) }, "verbs_gid_index=3")
    };
    assert_eq!(with(gid("::ffff:10.0.1.1")).unwrap(), "10.0.1.1");
    assert_eq!(with(gid("fd00::1")).unwrap(), "fd00::1");
    assert_eq!(with(gid("fe80::1")).unwrap(), "10.0.0.1 10.0.1.1 fd00::1");
    assert_eq!(with(None), Err(Unused::Parameter("btl_verbs_gid_index".into())));
}

#[test]
fn the_mtu_is_checked_against_the_port() {
    let mtu = |pairs, sections: &[_]| rail(&port("a", 1), pairs, sections).map(|(rail, _)| 128 << rail.mtu);
    assert_eq!(mtu("", &[]), Ok(2048));
    assert_eq!(mtu("", &[(0, "mtu=512")]), Ok(512));
    assert_eq!(mtu("", &[(1, "mtu=4096"), (0, "mtu=512")]), Ok(2048));
    assert_eq!(mtu("verbs_mtu=<2k", &[(1, "mtu=256")]), Ok(1024));
    assert_eq!(mtu("openib_mtu=5", &[]), Ok(2048));
    let error = mtu("verbs_mtu=4096", &[]).unwrap_err().to_string();
    assert!(
        error
            .starts_with("btl_verbs_mtu asks for exactly 4096 bytes, but a:1 can do 256 bytes to 2048 bytes")
    );
}

#[test]
fn the_rate_follows_the_link() {
    let (mut rail, _) = rail(&port("a", 1), "verbs_static_rate=40", &[]).unwrap();
    assert_eq!((rail.static_rate, rail.megabits), (Some(7), 40_000));
    rail.set_rate(Rate::of_link(1, 32));
    assert_eq!((rail.static_rate, rail.megabits), (Some(0), 25_000));
    rail.set_rate(Rate::of_link(2, 64));
    assert_eq!((rail.static_rate, rail.megabits), (Some(7), 40_000));
}

#[test]
fn iwarp_says_what_it_cannot_apply() {
    let iwarp = PortFacts { link: LinkKind::IWarp, ..port("w", 1) };
    let (rail, notices) =
        rail(&iwarp, "verbs_static_rate=400 verbs_ib_service_level=1", &[(1, "mtu=256\ntos=8")]).unwrap();
    assert_eq!((rail.static_rate, rail.service_level, rail.type_of_service), (None, None, Some(8)));
    assert_eq!(
        notices.iter().map(|notice| notice.only_when_verbose).collect::<Vec<_>>(),
        [true, false, false]
    );
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_order_of_discovery_never_matters(
        parts in proptest::array::uniform5(1..5u32),
        order in Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
        most in 1..6u8,
    ) {
        let outcome = |order: &[usize]| {
            let ports: Vec<_> = order.iter().map(|&index| port(&format!("card{index}"), parts[index])).collect();
            let pairs = format!("verbs_max_btls={most}");
            let layout = layout(&ports, &pairs, &[UNLIKE[0], UNLIKE[1], (3, "receive_queues=P,4k,8")]);
            (names(&ports, &pairs), layout.map(|layout| (layout.queues.text, layout.origin)))
        };
        prop_assert_eq!(outcome(&order), outcome(&[0, 1, 2, 3, 4]));
    }
}
