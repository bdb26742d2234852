//! `apply`, from discovery to reading back, on the switch model.

use std::fs;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use tempfile::tempdir;

use super::*;
use crate::model::{Model, Wildcards};
use crate::output::Report;

const MAP: SlMap = SlMap([0x01, 0x23, 0x4f, 0x67, 0x89, 0xab, 0xcd, 0xe7]);

fn arguments(map: SlMap, plain: bool, save: PathBuf) -> Apply {
    Apply { wanted: Wanted { map, host_map: None, plain }, undo: None, save: Some(save), yes: true }
}

fn applied(model: &mut Model, map: SlMap, plain: bool) -> Applied {
    let directory = tempdir().unwrap();
    model.serve(|client| apply(client, &arguments(map, plain, directory.path().join("undo")))).unwrap()
}

fn undo_with(model: &mut Model, text: &str) -> Result<Applied> {
    let directory = tempdir().unwrap();
    let file = directory.path().join("undo");
    fs::write(&file, text).unwrap();
    let arguments = Apply { undo: Some(file), ..arguments(MAP, false, directory.path().join("redo")) };
    model.serve(|client| apply(client, &arguments))
}

#[test]
fn a_uniform_36_port_switch_takes_1_mad_against_1332() {
    let mut optimized = Model::uniform(36, Wildcards::Honoured);
    let mut plain = Model::uniform(36, Wildcards::NotAdvertised);
    assert!(applied(&mut optimized, MAP, false).is_good() && applied(&mut plain, MAP, false).is_good());
    assert_eq!(optimized.sets, [0x30000]);
    assert_eq!(plain.sets.len(), 1332);
    assert_eq!(optimized.tables, plain.tables);
    assert_eq!(applied(&mut optimized, MAP, false).mads, 0);
}

#[test]
fn each_port_with_other_lanes_takes_one_more() {
    let lanes = vec![Some(1), Some(4), None, Some(4), Some(4), Some(3)];
    let mut model = Model::new(lanes, true, Wildcards::Honoured);
    assert!(applied(&mut model, MAP, false).is_good());
    assert_eq!(model.sets[0], 0x30000);
    model.sets.sort_unstable();
    assert_eq!(model.sets, [0x20000, 0x20005, 0x30000]);
    assert_eq!(model.tables[&(0, 5)], [0x00, 0x00, 0x0f, 0x00, 0x00, 0x00, 0x00, 0x00]);
    assert_eq!(model.tables[&(4, 0)], [0x01, 0x23, 0x4f, 0x67, 0x01, 0x23, 0x45, 0x67]);
    assert_eq!(model.tables[&(5, 2)], [0x01, 0x23, 0x0f, 0x23, 0x01, 0x23, 0x01, 0x23]);

    model.sets.clear();
    model.tables.insert((3, 4), [0xff; 8]);
    assert!(applied(&mut model, MAP, false).is_good());
    assert_eq!(model.sets, [0x20003]);
}

#[test]
fn plan_sets_nothing_and_offers_opensm_wildcards_only_if_a_switch_takes_them() {
    for (wildcards, mads) in [(Wildcards::Honoured, 1), (Wildcards::NotAdvertised, 20)] {
        let mut model = Model::uniform(4, wildcards);
        let plan = model
            .serve(|client| compare(client, &Wanted { map: MAP, host_map: None, plain: false }))
            .unwrap();
        assert_eq!((plan.mads, model.sets.len()), (mads, 0));
        assert_eq!(plan.to_string().contains("use_optimized_slvl TRUE"), mads == 1);
    }
}

#[test]
fn what_a_wildcard_misses_is_mended() {
    for (wildcards, mends) in [(Wildcards::SkipBasePort0, 36), (Wildcards::Ignored, 1332)] {
        let report = applied(&mut Model::uniform(36, wildcards), MAP, false);
        assert!(report.is_good());
        assert_eq!((report.mads, report.mends), (1, mends));
    }
}

#[test]
fn a_switch_that_falls_silent_is_reported_and_can_be_undone() {
    let directory = tempdir().unwrap();
    let arguments = arguments(MAP, false, directory.path().join("undo"));
    let mut model = Model::uniform(8, Wildcards::NotAdvertised);
    let before = model.tables.clone();
    model.loses = |_, _, number| number > 150;
    let report = model.serve(|client| apply(client, &arguments)).unwrap();
    assert!(!report.is_good() && report.problems[0].contains(r#"cannot set a table of "S""#), "{report}");
    assert_ne!(model.tables, before);

    model.loses = |_, _, _| false;
    assert!(
        undo_with(&mut model, &fs::read_to_string(directory.path().join("undo")).unwrap()).unwrap().is_good()
    );
    assert_eq!(model.tables, before);
}

/// Files that users have saved must stay readable.
const VERSION_1: &str = r#"{"format":"btl-verbs sl2vl undo","version":1,"nodes":[{"guid":"0x00000000000000ff",
    "name":"S","tables":[{"output":2,"inputs":[0,3],"map":"0,1,2,3,4,15,6,7,8,9,10,11,12,13,14,7"}]}]}"#;

#[test]
fn a_version_1_file_is_restored_however_it_was_saved() {
    for text in [VERSION_1, &format!("\u{feff}{}\r\n", VERSION_1.replace('\n', "\r\n"))] {
        let mut model = Model::uniform(4, Wildcards::Honoured);
        assert!(undo_with(&mut model, text).unwrap().is_good());
        assert_eq!((model.sets.len(), model.tables[&(2, 0)], model.tables[&(2, 3)]), (2, MAP.0, MAP.0));
    }
}

#[test]
fn a_wrong_undo_file_changes_nothing() {
    let cases = [
        (r#""version":1"#, r#""version":2,"new":0"#, "format version 2"),
        ("sl2vl undo", "other", "did not write it"),
        ("]}]}", "", "damaged"),
        ("[0,3]", "[0,5]", "no table from port 5 to port 2"),
        (r#""output":2"#, r#""output":0"#, "no table from port 0 to port 0"),
        ("[0,3]", "[3,3]", "given twice"),
        ("14,7", "14", "16 lanes"),
        (r#""name""#, r#""\u001b[2J""#, r"\u{1b}[2J"),
    ];
    let mut model = Model::uniform(4, Wildcards::Honoured);
    for (right, wrong, message) in cases {
        let error = format!("{:#}", undo_with(&mut model, &VERSION_1.replace(right, wrong)).err().unwrap());
        assert!(error.contains(message), "{error}");
    }
    let elsewhere = undo_with(&mut model, &VERSION_1.replace("00ff", "00fe")).unwrap();
    assert!(!elsewhere.is_good() && elsewhere.problems[0].contains("not found on the fabric"));
    assert!(model.sets.is_empty());
}

fn switches() -> impl Strategy<Value = Model> {
    let lanes = (1..=5u8, 1..=5u8, prop::collection::vec(prop::option::weighted(0.8, 1..=5u8), 0..24));
    let wildcards = prop::sample::select(&[Wildcards::Honoured, Wildcards::SkipBasePort0][..]);
    (lanes, any::<bool>(), wildcards, any::<[[u8; 8]; 5]>()).prop_map(
        |((port_0, port_1, rest), enhanced, wildcards, old)| {
            let mut model = Model::new(
                [Some(port_0), Some(port_1)].into_iter().chain(rest).collect(),
                enhanced,
                wildcards,
            );
            model.tables.values_mut().zip(old.iter().cycle()).for_each(|(table, old)| *table = *old);
            model
        },
    )
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn wildcards_end_with_the_same_tables_as_the_plain_way(before in switches(), map in any::<[u8; 8]>().prop_map(SlMap)) {
        let directory = tempdir().unwrap();
        let (mut optimized, mut plain) = (before.clone(), before.clone());
        let report = optimized.serve(|client| apply(client, &arguments(map, false, directory.path().join("undo")))).unwrap();
        prop_assert!(report.is_good() && applied(&mut plain, map, true).is_good());
        prop_assert!(plain.sets.iter().all(|modifier| modifier >> 16 == 0));

        for (pair, table) in &plain.tables {
            match before.lanes[usize::from(pair.0)] {
                Some(_) => prop_assert_eq!(&optimized.tables[pair], table),
                None => prop_assert_eq!(&before.tables[pair], table),
            }
        }
        let live: Vec<_> = before.lanes.iter().skip((!before.enhanced_port_0).into()).flatten().collect();
        let commonest = (1..=5).map(|code| live.iter().filter(|lanes| ***lanes == code).count()).max().unwrap();
        prop_assert!(report.mads <= 1 + live.len() - commonest);
        prop_assert!(report.mends <= live.len() * usize::from(before.wildcards == Wildcards::SkipBasePort0));
        prop_assert_eq!(optimized.sets.len(), report.mads + report.mends);

        // That includes the ports that are down, which the wildcard has reached too.
        let saved = fs::read_to_string(directory.path().join("undo")).unwrap();
        prop_assert!(undo_with(&mut optimized, &saved).unwrap().is_good());
        prop_assert_eq!(optimized.tables, before.tables);
    }
}
