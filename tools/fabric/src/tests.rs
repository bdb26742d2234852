//! `check` and `path` on the switch model.

use serde_json::{Value, json};

use crate::mad::smp;
use crate::model::{Model, Wildcards};
use crate::{check, path};

fn model() -> Model {
    let mut model = Model::uniform(4, Wildcards::NotAdvertised);
    model.tables.values_mut().for_each(|table| *table = [0x01, 0x23, 0x45, 0x67, 0, 0, 0, 0]);
    model
}

/// The node, port, fault and number of routes of each finding.
fn findings(model: &mut Model, sl: u8) -> Value {
    let report = model.serve(|client| check::run(client, &check::Arguments { sl, hosts: None })).unwrap();
    let report = serde_json::to_value(report).unwrap();
    let brief =
        |found: &Value| json!([found["at"]["name"], found["at"]["port"], found["fault"], found["routes"]]);
    report["findings"].as_array().unwrap().iter().map(brief).collect()
}

#[test]
fn only_the_narrow_port_lacks_the_lane() {
    let mut model = model();
    model.lanes[3] = Some(3);
    assert_eq!(findings(&mut model, 3), json!([]));
    assert_eq!(findings(&mut model, 4), json!([["S", 3, "beyond_lanes", 6]]));
}

#[test]
fn a_weight_counts_in_the_last_entry_of_any_block() {
    let mut model = model();
    for block in 0..4 {
        model.arbitration = [[0; 64]; 4];
        model.arbitration[block][60..].copy_from_slice(&[1, 0, 2, 1]);
        assert_eq!(findings(&mut model, 2), json!([]));
        assert_eq!(findings(&mut model, 1)[3], json!(["S", 4, "no_weight", 6]));
    }
}

#[test]
fn the_routes_to_a_second_lid_are_followed_too() {
    for (port, finding) in [
        (0xff, json!(["S", 0, "no_route", 3])),
        (9, json!(["S", 0, "no_route", 3])),
        (2, json!(["S", 2, "wrong_host", 3])),
    ] {
        let mut model = model();
        model.forwarding[7] = port;
        assert_eq!(findings(&mut model, 0), json!([finding]));
    }
}

#[test]
fn a_circle_is_named() {
    let mut model = model();
    model.cable = Some([3, 4]);
    assert_eq!(findings(&mut model, 0), json!([]));
    model.forwarding[4] = 3;
    assert_eq!(findings(&mut model, 0), json!([["S", 3, "loop", 1]]));
}

#[test]
fn a_lost_mad_is_repeated() {
    let mut model = model();
    model.loses = |_, _, number| [1, 30].contains(&number);
    assert_eq!(findings(&mut model, 0), json!([]));
}

#[test]
fn a_silent_switch_costs_its_tries_once() {
    let mut model = Model::uniform(36, Wildcards::NotAdvertised);
    findings(&mut model, 0);
    let others = std::mem::take(&mut model.received) - 36 * 35 - 36;
    model.loses = |_, attribute, _| attribute == 0x17;
    assert_eq!(findings(&mut model, 0)[0], json!(["S", 1, "unread_table", 70]));
    assert!(model.received <= others + 3 * 4, "{} MADs", model.received);
}

#[test]
fn a_fabric_that_stops_answering_is_given_up() {
    let mut model = Model::uniform(60, Wildcards::NotAdvertised);
    model.loses = |route, _, _| route.len() == 2;
    let error =
        model.serve(|client| check::run(client, &check::Arguments { sl: 0, hosts: None })).err().unwrap();
    assert!(error.to_string().starts_with("40 MADs in a row got no answer"), "{error}");
}

#[test]
fn a_path_has_the_least_mtu_of_its_links() {
    let mut model = model();
    model.mtus.insert(3, 3);
    let arguments = path::Arguments { a: "h02".into(), b: "h03".into(), sl: Some(0) };
    let report = serde_json::to_value(model.serve(|client| path::run(client, &arguments)).unwrap()).unwrap();
    assert_eq!(
        (&report["mtu"], &report["there"]["limiting_link"]["to"]["name"]),
        (&json!(1024), &json!("h03"))
    );
}

#[test]
fn a_description_is_plain_text_whatever_its_bytes() {
    for byte in 0..=u8::MAX {
        assert!(!smp::description(&[byte; 64]).contains(char::is_control));
    }
    let mut data = [0; 64];
    let bytes = b"a\x1b[2J\t\n\xc2\x9b\xe2\x80\xae\xff%s\0hidden";
    data[..bytes.len()].copy_from_slice(bytes);
    assert_eq!(smp::description(&data), "a\\u{1b}[2J\\t\\n\\u{9b}\\u{202e}\u{fffd}%s");
}
