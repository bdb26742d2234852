//! What must hold for any input: no panic, messages in plain text, and queues that can run.

use btl_verbs::config::{
    DeviceIds, DeviceParams, Error, Given, Lane, LaneKind, Notice, ReceiveQueues, Settings,
};

/// Reads `bytes` as a device file, and as lines of `name=value`.
pub fn check(bytes: &[u8]) {
    let mut params = DeviceParams::default();
    check_messages(params.add("fuzz.ini", bytes));
    for ids in [DeviceIds::DEFAULT, DeviceIds { vendor: 1, part: 1 }] {
        params.values(ids).receive_queues.inspect(|queues| check_queues(&queues.value));
    }

    let text = String::from_utf8_lossy(bytes);
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    // The fuzzer must not open files of its own choosing.
    let pairs = pairs.filter(|(name, _)| name.starts_with("btl_") && !name.ends_with("_param_files"));
    // Reading the settings is slow beside reading a file, so one line, which the input's length picks, is read.
    let pairs: Vec<_> = pairs.collect();
    let Some(&(name, text)) = pairs.get(bytes.len() % pairs.len().max(1)) else { return };
    let given = [(name.into(), Given { text: text.into(), source: "fuzz".into() })];
    check_messages(Settings::read_from(|_| None, &given.into()).map(|settings| {
        settings.receive_queues.inspect(check_queues);
        settings.notices
    }));
}

fn check_messages(outcome: Result<Vec<Notice>, Error>) {
    let messages = match outcome {
        Ok(notices) => notices.into_iter().map(|notice| notice.text).collect(),
        Err(error) => vec![error.to_string()],
    };
    assert!(messages.iter().all(|text| !text.contains(char::is_control)), "{messages:?}");
}

fn check_queues(queues: &ReceiveQueues) {
    assert!((1..=16).contains(&queues.lanes.len()));
    assert!(queues.lanes.is_sorted_by(|first, second| first.size < second.size));
    for lane in &queues.lanes {
        assert!(lane.size >= 128 && lane.window > 0 && lane.repost_batch > 0);
        if let LaneKind::Shared { depth, initial, limit } = lane.kind {
            assert!([initial, limit, lane.repost_batch].iter().all(|count| (1..=depth).contains(count)));
        }
    }
    let in_full = queues.lanes.iter().map(Lane::to_string).collect::<Vec<_>>().join(":");
    for text in [&queues.text, &in_full] {
        assert_eq!(text.parse().as_ref(), Ok(queues));
    }
}

#[test]
fn the_seeds_pass() {
    check(include_bytes!("../seeds/devices.ini"));
    include_str!("../seeds/parameters").lines().for_each(|line| check(line.as_bytes()));
}
