use serde_json::json;

use crate::QOS;
use crate::subnet::{Subnet, columns};
use crate::topologies::{HOSTS, two_switches};

fn assert_agreement_with_saquery(subnet: &Subnet, hosts: &[&str], own_values: &str) {
    let hosts: Vec<_> = hosts.iter().map(|&host| (host, subnet.address(host).0)).collect();
    for (a, from) in &hosts {
        for (b, to) in hosts.iter().filter(|(b, _)| a != b) {
            let record = subnet.stock("saquery", &format!("-p --src-to-dst {from}:{to}"));
            let field = |name: &str| {
                let line = record.lines().find(|line| line.trim().starts_with(&format!("{name}.."))).unwrap();
                u8::from_str_radix(line.split_once("0x").unwrap().1, 16).unwrap() & 0x3f
            };
            let path = subnet.json(0, &format!("path {a} {b}"));
            let ours = path.pointer(own_values).unwrap();
            assert_eq!(
                json!([path["sl"], ours["rate_code"], ours["mtu_code"]]),
                json!(["sl", "rate", "mtu"].map(field)),
                "{a} to {b}"
            );
        }
    }
}

#[test]
fn the_links_give_what_saquery_gives_for_all_pairs() {
    let mut topology = two_switches();
    topology.host("H6", b"H6", &[("S2", 4, "4xHDR")]);
    topology.host("H7", b"H7", &[("S2", 5, "1xEDR")]);
    topology.host("H8", b"H8", &[("S2", 6, "4xFDR")]);
    assert_agreement_with_saquery(
        &Subnet::managed(&topology, QOS),
        &[&HOSTS[..], &["H6", "H7", "H8"]].concat(),
        "/there",
    );
}

#[test]
fn a_qos_policy_sets_the_level_and_lowers_the_rest() {
    let mut subnet = Subnet::unmanaged(&two_switches());
    subnet.write("qos_policy", "qos-levels\nqos-level\nname: DEFAULT\nsl: 3\nmtu-limit: 3\nrate-limit: 3\nend-qos-level\nend-qos-levels\n");
    subnet.start_manager(QOS, "");
    assert_agreement_with_saquery(&subnet, &HOSTS[..3], "");
    subnet.fabric("path H1 H3").says(
        0,
        "--mca btl_verbs_ib_service_level 3 --mca btl_verbs_mtu 1024 --mca btl_verbs_static_rate 10",
    );
}

#[test]
fn the_limiting_link_and_the_delays_are_named() {
    let subnet = Subnet::managed(&two_switches(), QOS);
    let paths = json!([subnet.json(0, "path H1 H3"), subnet.json(0, "path H1 H2")]);
    let keys = [
        "gigabits",
        "there/limiting_link/from/name",
        "there/limiting_link/from/port",
        "there/inter_packet_delay",
        "back/inter_packet_delay",
    ];
    assert_eq!(columns(&paths, &keys), json!([[20.0, "S1", 7, 1, 4], [2.5, "S1", 2, 15, 0]]));
    subnet.fabric("path H1 h1").says(1, "a path needs two ports");
}
