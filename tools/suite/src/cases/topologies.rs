//! Nodes with several devices: which rails carry the traffic, and routes that lead nowhere.

use std::path::Path;

use anyhow::ensure;
use btl_verbs_lab::Device;

use super::cards::on_two_hosts_with;
use super::one_sided::EVERY_MODE;
use crate::case::Case;
use crate::job::SOFT_REPORT;
use crate::target::{Place, Target};
use crate::verdict::DeviceReport;

const ROCE: &str = "transport = 'roce'";
/// Longer than `connect_timeout`, as in the kernel.
const SILENT: &str = "wrong_route = 'silent'\ncm_timeout_ms = 60000\n";

pub fn cases(target: &Target) -> Vec<Case> {
    match target.place {
        _ if target.is_default_fabric() => {
            let cases = [list_speed_cases(), list_large_node_cases(), list_dead_route_cases()].concat();
            cases.into_iter().map(|case| case.soak_when(target.is_secondary())).collect()
        }
        Place::Lab(Device::Rxe) => vec![create_crossed_lab_case()],
        _ => Vec::new(),
    }
}

/// Every pair of ranks must come to use exactly `rail_count` rails.
fn create_case(name: &str, rail_count: usize) -> Case {
    Case::checks(&format!("topologies/{name}"), "connections rails").env(
        None,
        "RAILS",
        &rail_count.to_string(),
    )
}

/// Each of `devices` must have a connection.
fn expect_devices(case: Case, devices: &[&str]) -> Case {
    let case = case.mca("btl_verbs_verbose", "1").may_warn();
    devices.iter().fold(case, |case, device| case.expect_output(&format!(" on {device}:1 from ")))
}

fn format_device(name: &str, device_keys: &str, subnet: usize, port_keys: &str) -> String {
    format!(
        "[[host.card]]\nname = '{name}'\n{device_keys}\n[[host.card.port]]\nsubnet = {subnet}\n{port_keys}\n"
    )
}

/// A device on no NUMA node comes last, on a machine with any number of them.
fn format_placement(device_keys: &str, is_near: bool) -> String {
    format!("{device_keys}\nnuma_node = {}", if is_near { 0 } else { -1 })
}

fn format_address(network: usize, host: usize) -> String {
    format!("addresses = ['198.18.{network}.{}/24']", host + 1)
}

/// `list_devices` gets the index of each of the two hosts.
fn on_fabric(case: Case, fabric_keys: &str, list_devices: impl Fn(usize) -> Vec<String>) -> Case {
    on_two_hosts_with(case, fabric_keys, [&list_devices(0), &list_devices(1)])
}

/// The ranks run on NUMA node 0, with a 10 Gb/s NIC. The 100 Gb/s HCA is on the other socket.
fn list_speed_cases() -> Vec<Case> {
    let format_nic = |host| {
        let port_keys = format!("speed = 4\nwidth = 1\n{}", format_address(1, host));
        format_device("onboard", &format!("{ROCE}\nnuma_node = 0"), 1, &port_keys)
    };
    let list_both =
        |host| vec![format_nic(host), format_device("hca", "numa_node = 1", 0, &format_address(0, host))];
    let unused = expect_devices(create_case("onboard-nic", 1), &["hca"]).forbid_output(" on onboard:1 from ");
    let needed =
        expect_devices(create_case("peer-with-only-an-onboard-nic", 1).ranks(3), &["hca", "onboard"]);
    vec![
        on_fabric(unused, "", list_both),
        on_fabric(needed, "", |host| if host == 0 { list_both(host) } else { vec![format_nic(host)] }),
    ]
}

fn list_large_node_cases() -> Vec<Case> {
    // The first host is near the lower half of its devices, and the second near the upper half.
    let list_devices = |count: usize, get_network: fn(usize, usize) -> usize| {
        move |host| {
            let format_one = |index| {
                let (network, keys) =
                    (get_network(host, index), format_placement(ROCE, 2 * index / count == host));
                format_device(
                    &format!("nic{index:02}"),
                    &keys,
                    network,
                    &format_address(network, 16 * host + index),
                )
            };
            (0..count).map(format_one).collect()
        }
    };
    let first_devices = ["nic00", "nic02", "nic09", "nic11"];
    let spread = Case::checks("topologies/ranks-spread-over-16-devices", "connections all-at-once").ranks(4);
    vec![
        on_fabric(create_case("eight-isolated-rails", 4), SILENT, list_devices(8, |_, index| index)),
        on_fabric(create_case("16-devices-on-one-network", 4), SILENT, list_devices(16, |_, _| 0)),
        // One far device of each host is on the common rail.
        on_fabric(
            create_case("16-devices-with-one-common-rail", 1),
            SILENT,
            list_devices(16, |host, index| if index == 15 - 8 * host { 99 } else { 16 * host + index }),
        ),
        on_fabric(expect_devices(spread, &first_devices), "", list_devices(16, |_, _| 0)),
    ]
}

fn list_dead_route_cases() -> Vec<Case> {
    // Each host is near another of the two rails, so their first devices do not reach each other.
    let list_crossed = |device_keys: &'static str, format_port: fn(usize, usize) -> String| {
        move |host| {
            let format_one = |rail: usize| {
                let keys = format_placement(device_keys, rail == host);
                format_device(&format!("nic{}", rail ^ host), &keys, rail, &format_port(host, rail))
            };
            vec![format_one(0), format_one(1)]
        }
    };
    let list_limited = |has_ip: bool| {
        move |host| {
            let address = if has_ip { format_address(0, host) } else { String::new() };
            vec![format_device(
                "hca",
                "",
                0,
                &format!("pkey = 0x7fff\npartitions = [{{ pkey = 0x8001 }}]\n{address}"),
            )]
        }
    };
    // Each port has an IP network of its own, and only the last two share a cable.
    let list_routed = |host: usize| {
        let format_one = |index: usize| {
            let network = 8 * host + index;
            format_device(
                &format!("nic{index}"),
                ROCE,
                if index == 7 { 99 } else { network },
                &format_address(network, 0),
            )
        };
        (0..8).map(format_one).collect()
    };
    // The first port cannot connect to itself, so it cannot do the atomics that arrive on the second.
    let list_limited_and_roce = |host| {
        let limited = format!("pkey = 0x7fff\n{}", format_address(0, host));
        vec![format_device("hca", "", 0, &limited), format_device("nic", ROCE, 1, &format_address(1, host))]
    };
    let create_limited_case =
        |name| expect_devices(create_case(name, 1), &["hca"]).expect_output(" pkey_index=1 ");
    let shared_paths =
        Case::checks("topologies/one-path-query-for-each-pair-of-hosts", "connections ring").ranks(8);
    vec![
        on_fabric(
            create_case("crossed-rails", 2),
            SILENT,
            list_crossed(ROCE, |host, rail| format_address(2 * host + rail, 0)),
        ),
        on_fabric(
            create_case("two-fabrics-with-one-prefix", 2),
            SILENT,
            list_crossed("", |_, _| "subnet_prefix = 'fe80::'".to_owned()),
        ),
        on_fabric(create_limited_case("limited-pkey"), SILENT, list_limited(false)),
        on_fabric(create_limited_case("limited-pkey-with-ipoib"), SILENT, list_limited(true)),
        on_fabric(
            Case::checks("topologies/probes-pin-nothing", "connections pinned-after-probes"),
            SILENT,
            list_routed,
        ),
        on_fabric(
            Case::checks("topologies/atomics-beside-a-limited-port", EVERY_MODE),
            SILENT,
            list_limited_and_roce,
        ),
        on_fabric(shared_paths.analyze(check_path_queries), "", |host| {
            vec![format_device("hca", "", 0, &format_address(0, host))]
        }),
    ]
}

fn check_path_queries(_: &Case, directory: &Path) -> anyhow::Result<String> {
    let count = DeviceReport::parse(&std::fs::read_to_string(directory.join(SOFT_REPORT))?)?.path_queries;
    ensure!((1..=4).contains(&count), "{count} path queries for the 4 ordered pairs of hosts");
    Ok(format!("{count} path queries"))
}

/// Each port gets a network of its own, with a route to all others. Renaming a device of h2 reverses its order.
fn create_crossed_lab_case() -> Case {
    let format_commands = |verb: &str, rename: &str| {
        let configure_host = |host| {
            format!(
                "for cable in 0 1; do ip address {verb} 10.13$cable.{host}.1/30 dev eth$cable; \
                 ip route {verb} 10.128.0.0/9 dev eth$cable metric 1$cable; done"
            )
        };
        format!("{}; rsh h2 '{}; rdma dev set {rename}'", configure_host(1), configure_host(2))
    };
    create_case("crossed-rails", 2)
        .mca("btl_verbs_ipaddr_include", "10.128.0.0/9")
        .around(&format_commands("add", "rxe0 name rxe2"), &format_commands("del", "rxe2 name rxe0"))
        .quick()
}
