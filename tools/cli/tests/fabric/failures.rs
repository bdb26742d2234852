use std::fs;
use std::process::Command;

use serde_json::json;

use crate::subnet::{BTL_VERBS, Ran, Subnet, columns};
use crate::topologies::two_switches;

const COMMANDS: [&str; 4] = ["check --sl 0", "path H1 H3", "mcast plan", "mcast create"];

#[test]
fn a_missing_subnet_manager_is_named() {
    let mut subnet = Subnet::unmanaged(&two_switches());
    let all_say = |subnet: &Subnet, text| {
        std::thread::scope(|scope| {
            for command in COMMANDS {
                scope.spawn(move || subnet.fabric(command).says(1, text).status);
            }
        });
    };
    all_say(&subnet, "no subnet manager has set up the local port");
    subnet.start_manager("", "");
    subnet.freeze_manager();
    all_say(&subnet, "the subnet manager at LID 1 does not answer");
}

#[test]
fn a_silent_node_is_named_and_fails_only_the_jobs_that_need_it() {
    let subnet = Subnet::managed(&two_switches(), "");
    let faults =
        |arguments| columns(&subnet.json(1, arguments)["findings"], &["at/name", "at/port", "fault"]);
    subnet.write("hosts", "H1\nH3");
    subnet.console(r#"Error "H4" 100"#);
    assert_eq!(faults("check --sl 0"), json!([["S2", 2, "unread_peer"]]));
    subnet.fabric("check --sl 0 --hosts hosts").says(0, "port 2 cannot be read: no answer");
    for command in ["path H1 H4", "sl2vl plan", "sl2vl apply --yes", "mcast plan --rate 2.5"] {
        subnet.fabric(command).says(1, "port 2 cannot be read: no answer");
    }
    subnet.console(r#"Error "S2" 100 25"#);
    assert_eq!(faults("check --sl 0 --hosts hosts"), json!([["S2", 0, "unread_table"]]));
    subnet.fabric("path H1 H3").says(1, "its forwarding table cannot be read: no answer");
}

#[test]
fn a_switch_with_unreadable_tables_does_not_keep_the_others_from_being_restored() {
    let subnet = Subnet::managed(&two_switches(), "");
    let tables_of_s1 = || subnet.stock("smpquery", &format!("sl2vl {} 2", subnet.address("S1").0));
    let before = tables_of_s1();
    subnet.fabric("sl2vl apply --yes --save old --map 1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1").says(0, "Sent ");
    assert_ne!(tables_of_s1(), before);
    subnet.console(r#"Error "S2" 100 23"#);
    subnet.fabric("sl2vl apply --yes --undo old").says(1, "cannot be read, and are not restored");
    assert_eq!(tables_of_s1(), before);
}

#[test]
fn a_host_that_is_cabled_but_not_set_up_fails_the_check() {
    let subnet = Subnet::managed(&two_switches(), "");
    subnet.console(r#"Unlink "H5""#);
    subnet.fabric("check --sl 0").says(0, "between 4 host ports");
    subnet.console(r#"ReLink "H5""#);
    assert_eq!(
        columns(&subnet.json(1, "check --sl 0")["findings"], &["at/name", "fault"]),
        json!([["H5", "not_active"]])
    );
}

#[test]
fn two_nodes_with_one_guid_are_not_taken_for_one() {
    let subnet = Subnet::managed(&two_switches(), "");
    // In ibsim, port 1 has the GUID after its node's.
    subnet.console(&format!(r#"Guid "H5" {:#x}"#, subnet.address("H2").1 - 1));
    subnet.fabric("check --sl 0").says(1, "two nodes share it");
}

#[test]
fn a_description_is_printed_as_plain_text() {
    let mut topology = two_switches();
    topology.host("H6", b"evil \x1b]0;x\x07\t\xc2\x9b2J\xff%n", &[("S1", 3, "1xSDR")]);
    let subnet = Subnet::managed(&topology, "");
    for (status, command) in [(0, "path H1 evil"), (1, "check --sl 9"), (1, "mcast plan"), (0, "sl2vl plan")]
    {
        for form in ["", "--json"] {
            let ran = subnet.fabric(&format!("{command} {form}"));
            ran.says(status, "u{1b}]0;x");
            assert!(!ran.out.contains(|letter: char| letter.is_control() && letter != '\n'), "{}", ran.out);
        }
    }
}

/// Runs `check` with no capabilities, among made-up files for one port whose device nobody may open.
fn check_on_a_made_up_port(link_layer: &str, arguments: &[&str]) -> Ran {
    let class = tempfile::tempdir().unwrap();
    let port = [
        ("lid_mask_count", "0"),
        ("sm_lid", "1"),
        ("sm_sl", "0"),
        ("lid", "1"),
        ("state", "4: ACTIVE"),
        ("phys_state", "5: LinkUp"),
        ("rate", "40"),
        ("cap_mask", "0"),
        ("link_layer", link_layer),
        ("gids/0", "fe80:0:0:0:0:0:0:1"),
        ("pkeys/0", "0xffff"),
    ];
    let port = port.map(|(name, text)| (format!("infiniband/card0/ports/1/{name}"), text));
    let mad = [("abi_version", "5"), ("umad0/ibdev", "card0"), ("umad0/port", "1")];
    for (name, text) in
        port.into_iter().chain(mad.map(|(name, text)| (format!("infiniband_mad/{name}"), text)))
    {
        let path = class.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }
    let mut command = Command::new("timeout");
    command.args(
        "60 bwrap --cap-drop ALL --ro-bind / / --dev /dev --perms 0 --file 0 /dev/infiniband/umad0 --ro-bind"
            .split(' '),
    );
    Ran::of(
        command
            .arg(class.path())
            .args(["/sys/class", BTL_VERBS, "fabric", "check", "--sl", "0"])
            .args(arguments),
    )
}

#[test]
fn missing_permission_and_a_missing_port_are_named() {
    let port = ["--device", "card0", "--port", "1"];
    check_on_a_made_up_port("InfiniBand", &port)
        .says(1, "card0 port 1")
        .says(1, "Permission denied")
        .says(1, "run as root");
    check_on_a_made_up_port("Ethernet", &port).says(1, "card0 port 1 is Ethernet");
    check_on_a_made_up_port("InfiniBand", &["--device", "card1"])
        .says(1, r#"found no InfiniBand port on "card1""#);
}
