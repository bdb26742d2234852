use std::{collections::BTreeMap, fs};

use proptest::{collection::vec, prelude::*, sample::select};

use crate::config::{
    DeviceIds, DeviceParams, DeviceTuning, DeviceValues, Error, Ladder, Mtu, QueueTuning, Selector,
};

const CARD: DeviceIds = DeviceIds { vendor: 0x2c9, part: 4119 };
const RXE: DeviceIds = DeviceIds { vendor: 0xffffff, part: 0 };
const SIW: DeviceIds = DeviceIds { vendor: 0x626d74, part: 1 };
const HEAD: &str = "[card]\nvendor_id = 0x2c9\nvendor_part_id = 4119\n";

fn parse(text: &str) -> Result<(DeviceParams, Vec<String>), Error> {
    let mut params = DeviceParams::default();
    let notices = params.add("site.ini", text.as_bytes())?;
    Ok((params, notices.into_iter().map(|notice| notice.text).collect()))
}

/// By key, as text, and without the places.
fn summary(values: DeviceValues) -> BTreeMap<&'static str, String> {
    let largest = Mtu::steps().last().unwrap();
    let all = [
        ("receive_queues", values.receive_queues.map(|queues| queues.value.text)),
        ("mtu", values.mtu.map(|mtu| mtu.value.choose(largest).unwrap().bytes().to_string())),
        (
            "max_inline_data",
            values.max_inline_data.map(|inline| inline.value.map_or(-1, i64::from).to_string()),
        ),
        ("tos", values.tos.map(|tos| tos.value.to_string())),
        ("ignore_device", values.ignore_device.map(|ignore| u8::from(ignore.value).to_string())),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
}

/// Reads `site_file` after the built-in file.
fn resolve_tuning(site_file: &str, ids: DeviceIds, is_iwarp: bool) -> (DeviceTuning, QueueTuning) {
    let mut params = DeviceParams::load(&[], &mut Vec::new()).unwrap();
    assert_eq!(params.add("site.ini", site_file.as_bytes()).unwrap(), []);
    let tuning = params.resolve_tuning(ids, is_iwarp);
    (tuning.device, tuning.queues)
}

#[test]
fn built_in_tuning_depends_on_vendor_and_link_layer() {
    let hardware = DeviceTuning {
        connect_blocks: false,
        solicited_events: true,
        solicited_arming: true,
        inline_sends: true,
        pinned_rings: true,
        pooled_read_resources: true,
        srq_limit_at_creation: false,
        max_registration_size: usize::MAX,
        relaxed_ordering: true,
        max_uncached_copy_size: 32 << 20,
        max_unsignaled_send_size: u32::MAX,
        idle_polls_before_yield: 512,
        max_coalesced_messages: 32,
    };
    assert_eq!(resolve_tuning("", CARD, false), (hardware, QueueTuning::default()));
    let on_iwarp = |tuning| DeviceTuning {
        connect_blocks: true,
        solicited_events: false,
        relaxed_ordering: false,
        ..tuning
    };
    assert_eq!(resolve_tuning("", CARD, true).0, on_iwarp(hardware));
    let software = DeviceTuning {
        pinned_rings: false,
        idle_polls_before_yield: 2,
        max_coalesced_messages: 1024,
        ..hardware
    };
    assert_eq!(
        resolve_tuning("", RXE, false).0,
        DeviceTuning {
            pooled_read_resources: false,
            relaxed_ordering: false,
            max_uncached_copy_size: 0,
            ..software
        }
    );
    let siw = DeviceTuning { max_unsignaled_send_size: 4095, ..on_iwarp(software) };
    for part in [0, 1, 2, 1000] {
        assert_eq!(resolve_tuning("", DeviceIds { part, ..SIW }, true).0, siw);
    }
}

#[test]
fn part_ranges_include_both_ends() {
    let is_limited = |part| {
        resolve_tuning("", DeviceIds { vendor: 0x1425, part }, true).0.max_registration_size == (8 << 30) - 1
    };
    assert_eq!([0x3fff, 0x4000, 0x5401, 0x5fff, 0x6000].map(is_limited), [false, true, true, true, false]);
    assert!(DeviceParams::default().add("site.ini", b"[reversed]\nvendor_part_id = 2-1\n").is_err());
}

#[test]
fn site_sections_override_tuning_key_by_key() {
    let site_file = "[default]\nvendor_id=0\nvendor_part_id=0\nidle_polls_before_yield=64\nsolicited_events=yes\n\
                     [second siw]\nvendor_id=0x626d74\nvendor_part_id=2\nmax_coalesced_messages=1\n";
    let get_values = |ids| {
        let (tuning, _) = resolve_tuning(site_file, ids, true);
        (tuning.idle_polls_before_yield, tuning.solicited_events, tuning.max_coalesced_messages)
    };
    assert_eq!(get_values(CARD), (64, true, 32));
    assert_eq!(get_values(SIW), (2, false, 1024));
    assert_eq!(get_values(DeviceIds { part: 2, ..SIW }), (2, false, 1));
}

#[test]
fn every_tuning_key_is_documented() {
    let page = include_str!("../../../docs/configuration.md");
    for entry in DeviceParams::default().resolve_tuning(CARD, false).entries {
        assert!(page.contains(&format!("| `{}` |", entry.key)), "{}", entry.key);
    }
}

#[test]
fn the_built_in_file_cannot_cause_a_conflict() {
    let mut notices = Vec::new();
    let params = DeviceParams::load(&[], &mut notices).unwrap();
    assert_eq!(notices, []);
    assert!(!format!("{params:?}").contains("receive_queues: Some"));
    assert!(params.values(DeviceIds { vendor: 0x8086, part: 0 }).ignore_device.unwrap().value);
    assert_eq!(params.values(CARD).ignore_device, None);
}

/// The file is tidy, so splitting it at `[` and `=` is a second reading to compare with.
#[test]
fn debians_openib_file_reads_with_every_value_right() {
    let Ok(text) = fs::read_to_string("/usr/share/openmpi/mca-btl-openib-device-params.ini") else {
        // Past the test harness's capture.
        let warning = b"NOT TESTED: openib's device file, which comes with Open MPI 4 only\n";
        return std::io::Write::write_all(&mut std::io::stderr(), warning).unwrap();
    };
    let numbers = |list: &str| -> Vec<u32> {
        let number =
            |id: &str| id.strip_prefix("0x").map_or_else(|| id.parse(), |hex| u32::from_str_radix(hex, 16));
        list.split(',').map(|id| number(id).unwrap()).collect()
    };
    let mut expected = BTreeMap::<_, BTreeMap<_, _>>::new();
    for section in text.split("\n[").skip(1) {
        let entries =
            section.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
        let mut keys: BTreeMap<_, _> =
            entries.map(|(key, value)| (key.trim(), value.trim().to_owned())).collect();
        let (vendors, parts) = (keys.remove("vendor_id").unwrap(), keys.remove("vendor_part_id").unwrap());
        keys.remove("use_eager_rdma");
        for vendor in numbers(&vendors) {
            for part in numbers(&parts) {
                expected.entry((vendor, part)).or_default().extend(keys.clone());
            }
        }
    }
    let (params, warnings) = parse(&text).unwrap();
    assert_eq!(warnings, [""; 0]);
    assert!(expected.len() > 200);
    for ids in [CARD, RXE, SIW, DeviceIds { part: 0, ..SIW }] {
        assert_eq!(resolve_tuning(&text, ids, false), resolve_tuning("", ids, false), "{ids}");
    }
    for ((vendor, part), keys) in expected {
        assert_eq!(summary(params.own_values(DeviceIds { vendor, part })), keys, "{vendor:#x} {part}");
    }
}

#[test]
fn later_files_override_key_by_key_and_the_last_is_read() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name).display().to_string();
    let default = "[d]\nvendor_id=0\nvendor_part_id=0\nmtu=256\nmax_inline_data=9\nignore_device=no\n";
    fs::write(path("a"), format!("{HEAD}mtu = 1024\ntos = 1\n")).unwrap();
    fs::write(path("b"), format!("{HEAD}tos = 2\ntos = 3\nmtu =\n{default}")).unwrap();
    let mut notices = Vec::new();
    let params = DeviceParams::load(&["a", "missing", "b"].map(path), &mut notices).unwrap();
    let expected = [("mtu", "1024"), ("tos", "3"), ("max_inline_data", "9")];
    assert_eq!(summary(params.values(CARD)), expected.map(|(key, value)| (key, value.to_owned())).into());
    assert_eq!(params.values(CARD).tos.unwrap().place.to_string(), format!("{}:5", path("b")));
    std::assert_matches!(&notices[..], [only] if only.text.contains("missing") && !only.only_when_verbose);
}

#[test]
fn a_plain_mtu_is_a_ceiling() {
    let mtu = |text| parse(&format!("{HEAD}mtu = {text}")).unwrap().0.values(CARD).mtu.unwrap().value;
    assert_eq!(mtu("1024"), Selector::AtMost(Mtu::SAFE));
    assert_eq!(mtu("=1024"), Selector::Exactly(Mtu::SAFE));
}

#[test]
fn true_and_yes_are_not_zero() {
    for (text, value) in [("true", true), ("YES", true), ("2", true), ("no", false), ("0", false)] {
        let (params, _) = parse(&format!("{HEAD}ignore_device = {text}")).unwrap();
        assert_eq!(params.values(CARD).ignore_device.unwrap().value, value, "{text}");
    }
}

#[test]
fn a_bad_line_is_an_error_with_its_place_text_and_cure() {
    for (line, allowed) in [
        ("mtu = 1500", "256, 512, 1024, 2048, 4096"),
        ("max_inline_data = -2", "from 0 to 65536"),
        ("max_inline_data = 12 8", "from 0 to 65536"),
        ("tos = 256", "from 0 to 255"),
        ("use_eager_rdma = maybe", "true or yes"),
        ("vendor_id = 0x2c9,mellanox", "numbers"),
        ("vendor_part_id = 089", "numbers"),
        ("vendor_part_id = 41*", "* or numbers"),
        ("vendor_id = *", "must be numbers"),
        ("connect_blocks = maybe", "true or yes"),
        ("idle_polls_before_yield = 0", "from 1 to 4294967295"),
        ("max_coalesced_messages = 0", "from 1 to 4294967295"),
        ("max_unsignaled_send_size = 4g", "from 0 to 4294967295"),
        ("max_unfragmented_size = 1023", "from 1k to 8m"),
        ("receive_queues = P,128", "2 to 5 numbers"),
        ("mtu 2048", "key = value"),
        ("= 3", "key = value"),
        ("[unclosed", "end with ]"),
        ("/*", "closing */"),
    ] {
        let error = parse(&format!("{HEAD}{line}\n")).unwrap_err().to_string();
        assert!(error.starts_with(&format!("site.ini:4: \"{line}\"")) && error.contains(allowed), "{error}");
    }
    assert!(parse("#\0 \0a\0").unwrap_err().to_string().contains("UTF-16"));
    assert!(parse("mtu = 2048").unwrap_err().to_string().contains("after a [section]"));
}

#[test]
fn an_unknown_key_and_a_section_without_ids_warn_once() {
    let (_, warnings) =
        parse(&format!("{HEAD}colour = red\n{HEAD}COLOUR = blue\n[x]\nmtu = 256\n[empty]")).unwrap();
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].starts_with("site.ini:4: the key \"colour\""));
    assert!(warnings[1].starts_with("site.ini:9: the section is skipped"));
}

#[test]
fn files_that_never_end_or_never_start_do_not_hang() {
    let load = |path: &str| DeviceParams::load(&[path.into()], &mut Vec::new());
    assert_eq!(load("/dev/zero").unwrap_err(), Error::FileTooLarge { path: "/dev/zero".into() });
    assert!(parse(&"#".repeat(1 << 20)).is_ok());
    let directory = tempfile::tempdir().unwrap();
    let pipe = directory.path().join("pipe");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert!(load(pipe.to_str().unwrap()).is_ok());
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_way_a_file_is_written_does_not_change_it(
        mark in select(&["", "\u{feff}"][..]),
        end in select(&["\n", "\r\n", "\r"][..]),
        styles in vec((
            select(&["", "\t", "  ", "/* [x] = # */", "# mtu = 256\n", "; a\n\n", "// /*\n", "/*\nmtu = 256\n*/ "][..]),
            any::<bool>(),
            select(&["", " ", " # a", ";b", " // c", "/* d */", " /* e\n*/"][..]),
        ), 9),
    ) {
        let lines = [
            "[Card #1 (old; a//b)]", "vendor_id = 0x5ad, 0x2c9", "vendor_part_id=4119,", "mtu = 2048",
            "receive_queues = \"P,128,8:S,4096,16\"", "[Card #1 (old; a//b)]", "vendor_id = 1", "vendor_part_id = 4119",
            "mtu = 512",
        ];
        let styled = lines.iter().zip(styles).map(|(line, (before, upper, after))| {
            format!("{before}{}{after}\n", if upper { line.to_uppercase() } else { line.to_string() })
        });
        let (params, warnings) = parse(&format!("{mark}{}", styled.collect::<String>().replace('\n', end))).unwrap();
        prop_assert!(warnings.is_empty());
        let expected = [("mtu", "2048".to_owned()), ("receive_queues", "P,128,8:S,4096,16".to_owned())];
        prop_assert_eq!(summary(params.values(CARD)), BTreeMap::from(expected));
    }
}
