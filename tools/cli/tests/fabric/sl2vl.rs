use std::collections::BTreeSet;

use crate::subnet::Subnet;
use crate::topologies::{HOSTS, two_switches};
use crate::{DROP_5, QOS};

const SL_TO_VL: u32 = 0x17;

/// The node, modifier and map of each table of a live output, by `smpquery`.
fn tables(subnet: &Subnet) -> BTreeSet<(String, u32, String)> {
    let outputs = [("S1", &[1, 2, 7][..]), ("S2", &[0, 1, 2, 3, 7])]
        .into_iter()
        .chain(HOSTS.map(|host| (host, &[0][..])));
    let mut tables = BTreeSet::new();
    for (node, outputs) in outputs {
        let (lid, _) = subnet.address(node);
        for output in outputs {
            let text = subnet.stock("smpquery", &format!("sl2vl {lid} {output}"));
            for (input, line) in (0..).zip(text.lines().filter(|line| line.starts_with("ports:"))) {
                let lanes: Vec<_> = line.split('|').skip(1).take(16).map(str::trim).collect();
                tables.insert((node.to_owned(), input << 8 | output, lanes.join(",")));
            }
        }
    }
    tables
}

#[test]
fn the_plain_plan_is_what_opensm_programs() {
    for lanes in ["", "max_op_vls 3"] {
        let mut subnet = Subnet::managed(&two_switches(), lanes);
        subnet.stop_manager();
        let wanted = format!("sl2vl plan --map {DROP_5} --host-map 7,6,5,4,3,2,1,0,15,14,13,12,11,10,9,8");
        let plan = subnet.json(0, &wanted);
        let mut planned = BTreeSet::new();
        for node in plan["nodes"].as_array().unwrap() {
            for mad in node["mads"].as_array().unwrap() {
                let [name, map] = [&node["name"], &mad["map"]].map(|text| text.as_str().unwrap().to_owned());
                planned.insert((name, mad["modifier"].as_u64().unwrap() as u32, map));
            }
        }
        assert_eq!((planned.len(), &plan["mads"]), (77, &77.into()));

        let lines: Vec<_> =
            plan["opensm_conf"].as_array().unwrap().iter().map(|line| line.as_str().unwrap()).collect();
        let smps = subnet
            .smps_during(|subnet| subnet.start_manager(&format!("{}\n{lanes}", lines.join("\n")), "-Q"));
        let sent: BTreeSet<_> =
            smps.iter().filter(|smp| smp.0 == SL_TO_VL).map(|(_, modifier, node)| (node, modifier)).collect();
        assert_eq!(sent, planned.iter().map(|(node, modifier, _)| (node, modifier)).collect());
        assert_eq!(tables(&subnet), planned);
        subnet.fabric(&wanted).says(0, "The live tables are as wanted");
    }
}

#[test]
fn apply_asks_saves_reads_back_and_can_be_undone() {
    let mut subnet = Subnet::managed(&two_switches(), QOS);
    let before = tables(&subnet);
    let apply = format!("sl2vl apply --map {DROP_5}");
    for answer in ["", "n\n", "\n"] {
        subnet
            .fabric_with_input(&format!("{apply} --save old"), answer)
            .says(1, "may overwrite it")
            .says(1, "nothing was changed");
    }
    subnet.fabric(&format!("{apply} --yes --save missing/old")).says(1, "nothing was changed");
    assert!(tables(&subnet) == before && !subnet.path("old").exists());

    subnet.fabric_with_input(&format!("{apply} --save old"), "y\n").says(0, "Sent 77 MADs");
    assert!(tables(&subnet).iter().all(|(.., map)| map == "0,1,2,3,4,15,6,7,0,1,2,3,4,5,6,7"));
    let saved = subnet.read("old");
    subnet.fabric("sl2vl apply --yes --save old").says(1, "exists");
    subnet.fabric(&format!("{apply} --yes")).says(0, "Nothing was changed");
    assert_eq!(subnet.read("old"), saved);

    // ibsim's switches advertise no wildcards. Each table is read, set, and read back.
    let smps =
        subnet.smps_during(|subnet| assert_eq!(subnet.json(0, "sl2vl apply --yes --undo old")["mads"], 77));
    assert_eq!(
        smps.iter().filter(|&&(attribute, modifier, _)| attribute == SL_TO_VL && modifier >> 16 == 0).count(),
        3 * 77
    );
    assert_eq!(tables(&subnet), before);
}
