use std::env;
use std::net::Ipv6Addr;
use std::time::Duration;

use btl_verbs::config::{Ladder, Mtu, Rate, Selector};
use btl_verbs_fabric::capacity::Capacity;
use btl_verbs_fabric::mad::sa::{Administrator, Membership, NewGroup, Term};
use btl_verbs_fabric::mad::{Client, Limits, umad::LocalPort};
use btl_verbs_fabric::mcast::selectors::{Coded, term, with_port};
use serde_json::{Value, json};

use crate::subnet::{Ran, Subnet, columns};
use crate::topologies::{HOSTS, two_switches};
use crate::{DROP_5, QOS};

const MEGABITS: [u32; 5] = [40_000, 2_500, 100_000, 10_000, 30_000];
/// OpenSM 3.3.23 knows no rate above 600 Gb/s.
const LAST_RATE_CODE: u8 = 22;

/// The administrator, as a process under ibsim's library sees it.
struct Inside {
    client: Client,
    administrator: Administrator,
    ports: Vec<(Membership, Capacity)>,
}

impl Inside {
    /// Outside the simulator, it runs the calling test once more inside, and gives `None`.
    fn enter() -> Option<Self> {
        let Ok(addresses) = env::var("FABRIC_TEST_ADDRESSES") else {
            let subnet = Subnet::managed(&two_switches(), "");
            let addresses = serde_json::to_string(&HOSTS.map(|host| subnet.address(host))).unwrap();
            let mut test = subnet.client(env::current_exe().unwrap());
            test.args(["--exact", std::thread::current().name().unwrap()])
                .env("FABRIC_TEST_ADDRESSES", addresses);
            Ran::of(&mut test).says(0, "1 passed");
            return None;
        };
        let addresses: Vec<(u16, u64)> = serde_json::from_str(&addresses).unwrap();
        let port = |(&(_, guid), megabits): (&(u16, u64), u32)| {
            let port_gid = Ipv6Addr::from(0xfe80 << 112 | u128::from(guid));
            let capacity =
                Capacity { rate: Rate::from_megabits(megabits).unwrap(), mtu: Mtu::from_code(4).unwrap() };
            (Membership { mgid: "ff12:4d50::1".parse().unwrap(), port_gid }, capacity)
        };
        let limits = Limits { timeout: Duration::from_secs(10), outstanding: 1 };
        Some(Self {
            client: Client::new(Box::new(LocalPort::open(Some("ibsim0"), None).unwrap()), limits, 0),
            administrator: Administrator { lid: addresses[0].0, sl: 0 },
            ports: addresses.iter().zip(MEGABITS).map(port).collect(),
        })
    }

    /// What the group gets, if `member` can create or join it. It then runs `meanwhile`, and leaves.
    fn visit(
        &mut self,
        member: Membership,
        terms: Option<[Term; 2]>,
        meanwhile: impl FnOnce(&mut Self),
    ) -> Option<Capacity> {
        let new = terms.map(|[rate, mtu]| NewGroup { q_key: 0, pkey: 0xffff, sl: 0, rate, mtu });
        let group = self.administrator.join(&mut self.client, member, new).unwrap().ok()?;
        meanwhile(self);
        self.administrator.leave(&mut self.client, member).unwrap().unwrap();
        Some(group.capacity)
    }
}

/// Holds the prediction against `ask` for each selector, value and mask, and returns the number of requests.
fn compare<T: Coded + std::fmt::Debug>(
    port: T,
    values: impl Iterator<Item = T>,
    mut ask: impl FnMut(Term) -> Option<T>,
) -> usize {
    let mut requests = 0;
    for value in values {
        for selector in [
            Selector::GreaterThan(value),
            Selector::LessThan(value),
            Selector::Exactly(value),
            Selector::AtMost(value),
            Selector::Largest,
        ] {
            let sent = term(Some(selector), port);
            let whole =
                if selector == Selector::Largest { Term { code: value.code(), ..sent } } else { sent };
            let (given, not_given) = (with_port(Some(selector), port), with_port(None, port));
            // One difference, and the reason that half a term is never sent: OpenSM ignores a selector
            // without its value's bit when it chooses, but then holds its choice against it.
            let lone_selector = not_given.filter(|_| given == not_given);
            let masks = [
                (true, true, given),
                (false, false, not_given),
                (false, true, not_given),
                (true, false, lone_selector),
            ];
            for (selector_bit, value_bit, predicted) in masks {
                assert_eq!(
                    ask(Term { selector_bit, value_bit, ..whole }),
                    predicted,
                    "{selector:?} on {port:?}, bits {selector_bit} {value_bit}"
                );
                requests += 1;
            }
        }
    }
    requests
}

#[test]
fn the_prediction_is_opensms_answer_for_each_port_selector_code_and_mask() {
    let Some(mut inside) = Inside::enter() else { return };
    let (none, mut requests) = (Term::default(), 0);
    for (member, port) in inside.ports.clone() {
        let rates = Rate::steps().filter(|rate| rate.code() <= LAST_RATE_CODE);
        requests +=
            compare(port.rate, rates, |rate| Some(inside.visit(member, Some([rate, none]), |_| ())?.rate));
        requests +=
            compare(port.mtu, Mtu::steps(), |mtu| Some(inside.visit(member, Some([none, mtu]), |_| ())?.mtu));
        // The other difference: the prediction knows rates that this OpenSM refuses to compare with.
        for rate in Rate::steps().filter(|rate| rate.code() > LAST_RATE_CODE) {
            for selector in [Selector::GreaterThan(rate), Selector::LessThan(rate), Selector::Exactly(rate)] {
                let predicted = with_port(Some(selector), port.rate);
                assert_eq!(predicted, (selector == Selector::LessThan(rate)).then_some(port.rate));
                assert_eq!(inside.visit(member, Some([term(Some(selector), port.rate), none]), |_| ()), None);
            }
        }
    }
    assert_eq!(requests, 5 * 5 * (21 + 5) * 4);
}

#[test]
fn opensm_admits_the_ports_that_carry_the_group() {
    let Some(mut inside) = Inside::enter() else { return };
    let (creator, fastest) = inside.ports[2];
    for rate in Rate::steps().take(fastest.rate.rank() + 1) {
        let group = Capacity { rate, ..fastest };
        let terms = [term(Some(Selector::Exactly(rate)), fastest.rate), Term::default()];
        let created = inside.visit(creator, Some(terms), |inside| {
            for (member, port) in inside.ports.clone().into_iter().filter(|&(_, port)| port != fastest) {
                assert_eq!(
                    inside.visit(member, None, |_| ()).is_some(),
                    port.carries(group),
                    "{port} in a group of {group}"
                );
            }
        });
        assert_eq!(created, Some(group));
    }
}

fn excluded(plan: &Value) -> Value {
    columns(&plan["excluded"], &["name", "obstacles/0/reason", "obstacles/1/reason"])
}

#[test]
fn plan_says_who_is_left_out_and_why() {
    let mut subnet = Subnet::unmanaged(&two_switches());
    subnet.write("partition_config", "Default=0x7fff: ALL=full;\nOwn=0x5: SELF=full;\n");
    subnet.start_manager(&format!("{QOS}qos_swe_sl2vl {DROP_5}"), "");
    let plan = subnet.json(1, "mcast plan");
    assert_eq!(json!([plan["group"]["gigabits"], plan["fits_all"]["gigabits"]]), json!([40.0, 2.5]));
    assert_eq!(
        excluded(&plan),
        json!([["H2", "port", null], ["H3", "link", null], ["H4", "port", "link"], ["H5", "port", "link"]])
    );

    subnet.write("hosts", "H3\nH5");
    subnet
        .fabric("mcast plan --hosts hosts --rate <40")
        .says(1, "port 7, at 20 Gb/s")
        .says(1, "--rate 20 --mtu 2048");
    subnet.fabric("mcast plan --hosts hosts --rate 20").says(0, "3 of 3 ports");
    subnet.fabric("mcast plan --hosts hosts --from H5").says(0, "ff12:4d50::1 at 30 Gb/s, MTU 2048");
    subnet.fabric("mcast plan --hosts hosts --rate 20 --sl 5").says(1, "port 7, dropped");
    assert_eq!(
        excluded(&subnet.json(1, "mcast plan --hosts hosts --rate 20 --pkey 0x8005")),
        json!([["H3", "partition", null], ["H5", "partition", null]])
    );
    subnet
        .fabric("mcast create --from H3 --pkey 0x8005")
        .says(1, "not in the partition")
        .says(1, "invalid request");
    subnet
        .fabric("mcast plan --mtu >2048")
        .says(1, "would not form: nothing is more than 2048 bytes on a port of 2048 bytes");
}

#[test]
fn a_level_that_is_dropped_between_two_members_is_found() {
    let subnet = Subnet::managed(&two_switches(), QOS);
    let table = json!({"output": 2, "inputs": [1], "map": DROP_5});
    let node = json!({"guid": format!("{:#x}", subnet.address("S2").1), "name": "S2", "tables": [table]});
    subnet.write("one", json!({"format": "btl-verbs sl2vl undo", "version": 1, "nodes": [node]}).to_string());
    subnet.fabric("sl2vl apply --yes --undo one").says(0, "Sent 1 MAD.");
    subnet.fabric("mcast plan --rate 2.5 --sl 4").says(0, "5 of 5 ports");
    assert_eq!(excluded(&subnet.json(1, "mcast plan --rate 2.5 --sl 5")), json!([["H4", "route", null]]));
}

#[test]
fn the_default_counts_only_without_a_port() {
    let subnet = Subnet::managed(&two_switches(), "");
    subnet.fabric("mcast plan --no-port").says(0, "rate=2,mtu=4");
    subnet.fabric("mcast plan --no-port --default-rate 10 --default-mtu 1024").says(1, "rate=3,mtu=3");
    subnet.fabric("mcast plan --default-rate 10").says(2, "--no-port");
    subnet.fabric("mcast plan --rate 0").says(2, "a group needs a real rate");
}

#[test]
fn create_asks_the_administrator() {
    let subnet = Subnet::managed(&two_switches(), "");
    let exists = || subnet.stock("saquery", "MCMR --mgid ff12:4d50::1").contains("ff12:4d50::1");
    subnet.fabric("mcast create").says(1, "give --force");
    subnet.fabric("mcast create --rate 100").says(1, "invalid request (status 0x0200)");
    assert!(!exists());
    subnet.fabric("mcast create --from H3 --rate <5 --mtu 1024 --sl 2").says(0, "2.5 Gb/s, MTU 1024, SL 2");
    assert!(exists());
    subnet.fabric("mcast create --rate 2.5").says(1, "exists already");
    subnet.fabric("mcast leave").says(1, "cannot leave");
    subnet.fabric("mcast leave --from H3").says(0, "has left");
    assert!(!exists());
    assert_eq!(subnet.json(0, "mcast create --force")["answer"]["created"]["gigabits"], 40.0);
}

#[test]
fn opensm_makes_the_group_of_the_partition_line() {
    let mut subnet = Subnet::managed(&two_switches(), "");
    let plan =
        subnet.json(1, "mcast plan --no-port --mgid ff15:4d50::aa --rate >5 --mtu <2048 --sl 1 --qkey 0x77");
    subnet.stop_manager();
    subnet.write(
        "partition_config",
        format!("Default=0x7fff:\n{}\nALL=full;\n", plan["partition_line"].as_str().unwrap()),
    );
    subnet.start_manager("", "");
    let record = subnet.stock("saquery", "MCMR --mgid ff15:4d50::aa").replace('.', "");
    for field in ["rate0x83", "mtu0x83", "SL0x1", "qkey0x77"] {
        assert!(record.contains(field), "no {field} in {record}");
    }
}
