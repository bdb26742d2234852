use std::collections::HashSet;

use serde_json::{Value, json};

use crate::subnet::{BTL_VERBS, Ran, Subnet, columns};
use crate::topologies::{Topology, fat_tree, two_switches};
use crate::{DROP_5, QOS};

fn faults(subnet: &Subnet, arguments: &str) -> Value {
    columns(
        &subnet.json(1, &format!("check {arguments}"))["findings"],
        &["at/name", "at/port", "inputs", "fault"],
    )
}

/// The same fault at each turn through a switch that some route takes.
fn on_switches(fault: &str) -> Value {
    json!([
        ["S1", 1, [2, 7], fault],
        ["S1", 2, [1, 7], fault],
        ["S1", 7, [1, 2], fault],
        ["S2", 1, [2, 3, 7], fault],
        ["S2", 2, [1, 3, 7], fault],
        ["S2", 3, [1, 2, 7], fault],
        ["S2", 7, [1, 2, 3], fault],
    ])
}

#[test]
fn a_dropped_level_is_found_on_the_switches_and_not_on_the_hosts() {
    let subnet = Subnet::managed(&two_switches(), &format!("{QOS}qos_swe_sl2vl {DROP_5}"));
    subnet.fabric("check --sl 4").says(0, "SL 4 is carried everywhere: 20 routes between 5 host ports.");
    assert_eq!(faults(&subnet, "--sl 5"), on_switches("dropped"));
    subnet.fabric("check --sl 5").says(1, "dropped: it maps to VL15").says(1, "7 faults");
}

#[test]
fn a_lane_beyond_the_link_is_found() {
    // OpenSM's first sweep sends the switches' tables before it lowers their lanes.
    let subnet = Subnet::managed(&two_switches(), &format!("{QOS}max_op_vls 3"));
    subnet.fabric("check --sl 3").says(0, "carried");
    assert_eq!(faults(&subnet, "--sl 4"), on_switches("beyond_lanes"));
}

#[test]
fn a_lane_without_weight_is_found() {
    let weights =
        "qos_swe_vlarb_low 0:64,1:64,2:0,3:64\nqos_swe_vlarb_high 4:1\nqos_ca_vlarb_low 0:1,1:1,2:1,4:1";
    let subnet = Subnet::managed(&two_switches(), &format!("{QOS}{weights}"));
    subnet.fabric("check --sl 1").says(0, "carried");
    subnet.fabric("check --sl 4").says(0, "carried");
    assert_eq!(faults(&subnet, "--sl 2"), on_switches("no_weight"));
    subnet.write("hosts", "H2\nH4");
    assert_eq!(
        faults(&subnet, "--sl 3 --hosts hosts"),
        json!([["H2", 1, [], "no_weight"], ["H4", 1, [], "no_weight"]])
    );
}

#[test]
fn one_wrong_table_is_found_at_its_hop_and_only_for_the_hosts_that_use_it() {
    let subnet = Subnet::managed(&two_switches(), QOS);
    let (lid, guid) = subnet.address("S2");
    let table = json!({"output": 2, "inputs": [7], "map": "0,15,9,3,4,5,6,7,0,1,2,3,4,5,6,7"});
    let node = json!({"guid": format!("{guid:#x}"), "name": "S2", "tables": [table]});
    subnet.write("one", json!({"format": "btl-verbs sl2vl undo", "version": 1, "nodes": [node]}).to_string());
    subnet.fabric("sl2vl apply --yes --undo one").says(0, "Sent 1 MAD.");
    assert!(subnet.stock("smpquery", &format!("sl2vl {lid} 2")).contains("in  7, out  2: | 0|15| 9|"));

    assert_eq!(faults(&subnet, "--sl 1"), json!([["S2", 2, [7], "dropped"]]));
    assert_eq!(faults(&subnet, "--sl 2"), json!([["S2", 2, [7], "beyond_lanes"]]));
    let findings = &subnet.json(1, "check --sl 1")["findings"];
    assert_eq!(
        columns(findings, &["routes", "example/from/name", "example/to/name"]),
        json!([[2, "H1", "H4"]])
    );
    subnet.write("hosts", "H3\nH4\nH5");
    subnet.fabric("check --sl 1 --hosts hosts").says(0, "6 routes");
    subnet.fabric("path H4 H2 --sl 1").says(1, &format!("at \"S2\" (LID {lid}) port 2, dropped"));
}

#[test]
fn hosts_are_named_as_people_and_batch_systems_name_them() {
    let mut topology = two_switches();
    topology.host("H6", b"node6.site mlx5_0", &[("S1", 3, "4xQDR"), ("S2", 4, "4xQDR")]);
    let subnet = Subnet::managed(&topology, "lmc 1");
    let (lid, guid) = subnet.address("H3");
    let check = |text: &[u8]| {
        subnet.write("hosts", text);
        subnet.fabric("check --sl 0 --hosts hosts")
    };
    check(b"\xef\xbb\xbf# job\r\nh2.site slots=4\r\n\r\nme@NODE6:2\r\nH2\r\n")
        .says(0, "12 routes between 3 host ports");
    check(format!("{guid:#x}\nlid:{}\nnode6.site mlx5_0", lid + 1).as_bytes())
        .says(0, "between 3 host ports");
    check(b"H1\nH9").says(1, r#"line 2: no host on the fabric is called "H9""#);
    check(b"H1 H2").says(1, r#"called "H1 H2""#);
    check(b"H[1-3]").says(1, "scontrol show hostnames");
    check(b"\xff\xfeH\x001\0").says(1, "save it as UTF-8");
    check(b"# none\n").says(1, "names no host");
    subnet.fabric("check --sl 0 --hosts /dev/zero").says(1, "limit of 16 MiB");
    subnet.fabric("path H1 node6").says(1, "has 2 ports; name one by its GUID");
}

#[test]
fn it_needs_no_switch_and_can_run_on_one() {
    let mut cable = Topology::default();
    cable.host("H2", b"H2", &[]);
    cable.host("H1", b"H1", &[("H2", 1, "4xQDR")]);
    let subnet = Subnet::managed(&cable, QOS);
    subnet.fabric("check --sl 1").says(0, "2 routes");
    subnet.fabric("path H1 H2").says(0, "btl_verbs_static_rate 40");

    let subnet = Subnet::managed(&two_switches(), QOS);
    let on_switch =
        |words: &[&str]| Ran::of(subnet.client(BTL_VERBS).env("SIM_HOST", "S2").arg("fabric").args(words));
    on_switch(&["check", "--sl", "1"]).says(0, "20 routes");
    on_switch(&["mcast", "plan"]).says(1, "--from");
}

#[test]
fn a_terminal_shows_progress_and_a_pipe_does_not() {
    let subnet = Subnet::managed(&two_switches(), "");
    assert_eq!(subnet.fabric("check --sl 0").errors, "");
    let line = format!("timeout 60 ibsim-run '{BTL_VERBS}' fabric check --sl 0");
    Ran::of(subnet.command("script").args(["-qec", &line, "/dev/null"]).env("TERM", "xterm"))
        .says(0, "Reading SL-to-VL tables");
}

#[test]
fn a_fat_tree_of_1000_hosts_costs_one_mad_for_each_table() {
    let [half, whole] = [5, 10].map(|pods| {
        let mut subnet = Subnet::managed(&fat_tree(pods), "routing_engine ftree");
        let mut report = Value::Null;
        let smps = subnet.smps_during(|subnet| report = subnet.json(0, "check --sl 1"));
        assert_eq!(report["routes"], 100 * pods * (100 * pods - 1));
        // NodeInfo is asked across each link, to learn where it leads. Attribute 1 greets the administrator.
        let tables: Vec<_> =
            smps.iter().filter(|(attribute, ..)| ![0x01, 0x11].contains(attribute)).collect();
        assert_eq!(tables.iter().collect::<HashSet<_>>().len(), tables.len());
        assert_eq!(report["mads"], smps.len() - 1, "ibsim also delivers the administrator's answer");
        smps.len()
    });
    // Twice the hosts are four times the pairs.
    assert!(whole < half * 5 / 2 && whole < 100_000, "{half} and {whole} MADs");
}
