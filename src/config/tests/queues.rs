use proptest::{collection::vec, option, prelude::*};

use crate::config::{Lane, LaneKind, ReceiveQueues};

fn queues(text: &str) -> ReceiveQueues {
    text.parse().unwrap()
}

fn in_full(text: &str) -> String {
    queues(text).lanes.iter().map(Lane::to_string).collect::<Vec<_>>().join(":")
}

#[test]
fn omitted_and_empty_fields_get_openibs_defaults() {
    assert_eq!(in_full("P,65536,64"), "P,65536,64,48");
    assert_eq!(in_full("P,128,32,"), "P,128,32,24");
    assert_eq!(in_full("P,128,256,,16"), "P,128,256,192");
    assert_eq!(in_full("P,,,,"), "P,128,256,192");
    assert_eq!(in_full("S,4096,1024"), "S,4096,1024,768,192,256,48");
    assert_eq!(in_full("S,4096,1024,,,64"), "S,4096,1024,768,192,64,12");
    assert_eq!(in_full("S,4096,2"), "S,4096,2,1,1,1,1");
    assert_eq!(in_full(" s , 64k , 0100 "), "S,65536,100,75,18,25,4");
}

#[test]
fn the_fields_mean_what_they_say() {
    let kind = LaneKind::Shared { depth: 100, initial: 20, limit: 5 };
    assert_eq!(
        queues("S,512,100,90,30,20,5").lanes,
        [Lane { size: 512, window: 30, repost_batch: 10, kind }]
    );
    let kind = LaneKind::PerPeer;
    assert_eq!(queues("P,512,100,90,30,20").lanes, [Lane { size: 512, window: 100, repost_batch: 10, kind }]);
}

#[test]
fn strings_in_public_use_work() {
    let tail = "S,128,256,192,128:S,2048,1024,1008,64:S,12288,1024,1008,64";
    for (text, sizes) in [
        (format!("P,65536,256,192,128:{tail}:S,65536,1024,1008,64"), &[128, 2048, 12288, 65536][..]),
        (format!("P,256,256::{tail}:S,131072,1024,1008,64"), &[128, 256, 2048, 12288, 131072]),
        (format!("P,128,256,192,128:{tail}:S,65536,1024,1008,64"), &[128, 2048, 12288, 65536]),
        ("P,128,32:P,2048,32:P,12288,32:P,65536,32".into(), &[128, 2048, 12288, 65536]),
        ("P,65536,32,8,8,4".into(), &[65536]),
        ("S,4096,1024:S,12288,512:S,65536,512".into(), &[4096, 12288, 65536]),
    ] {
        assert_eq!(queues(&text).lanes.iter().map(|lane| lane.size).collect::<Vec<_>>(), sizes, "{text}");
    }
}

#[test]
fn values_are_compared_by_meaning() {
    assert_eq!(queues("P,65536,64"), queues("P,65536,64,48,32,4"));
    assert_eq!(queues("X,4096,1024:X,65536,512"), queues("S,65536,512::S,4096,1024"));
    assert_eq!(queues("P,4096,8:S,4096,16"), queues("P,4096,8"));
    assert_ne!(queues("P,65536,64"), queues("P,65536,128"));
    assert_ne!(queues("P,65536,64"), queues("S,65536,64"));
}

#[test]
fn a_mistake_is_named() {
    for (text, complaint) in [
        ("::", "names no queue"),
        ("Q,128,8", "P, S or X"),
        ("P,128", "2 to 5 numbers, not 1"),
        ("P,1,2,1,4,5,6", "2 to 5 numbers, not 6"),
        ("S,1,9,3,4,5,6,7", "2 to 6 numbers, not 7"),
        ("P,128,8:P,4096,8,8", "in \"P,4096,8,8\", num (8) must be above low (8)"),
        ("P,128,0", "num (0)"),
        ("P,128,8,4,0", "window must be above 0"),
        ("S,128,8,4,4,9", "initial (9)"),
        ("S,128,8,4,4,8,9", "limit (9)"),
        ("P,-128,8", "\"-128\" is not a number"),
        ("P,128,4294967296", "is not a number"),
        ("P,8388609,8", "at most 8388608"),
        (&"P,128,8:".repeat(17), "17 queues"),
    ] {
        let error = text.parse::<ReceiveQueues>().unwrap_err();
        assert!(error.contains(complaint), "{text}: {error}");
    }
    assert_eq!(queues(&"P,128,8:".repeat(16)).lanes.len(), 1);
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn the_order_of_distinct_sizes_does_not_matter(
        shuffled in proptest::sample::subsequence((128..200).collect::<Vec<u32>>(), 1..=16).prop_shuffle()
    ) {
        let text = |sizes: &[u32]| sizes.iter().map(|size| format!("S,{size},{size}:")).collect::<String>();
        let mut sorted = shuffled.clone();
        sorted.sort_unstable();
        prop_assert_eq!(queues(&text(&shuffled)), queues(&text(&sorted)));
        prop_assert!(queues(&text(&shuffled)).lanes.iter().map(|lane| lane.size).eq(sorted));
    }

    #[test]
    fn what_is_accepted_can_run_and_be_written_back(
        kind in "[PSX]",
        fields in vec(option::of(prop_oneof![0..40u32, 0..5000u32, Just(u32::MAX)]), 2..=6),
    ) {
        let fields: Vec<_> = fields.iter().map(|field| field.map_or(String::new(), |n| n.to_string())).collect();
        if let Ok(parsed) = format!("{kind},{}", fields.join(",")).parse::<ReceiveQueues>() {
            let lane = parsed.lanes[0];
            prop_assert!(lane.size >= 128 && lane.window > 0 && lane.repost_batch > 0);
            if let LaneKind::Shared { depth, initial, limit } = lane.kind {
                prop_assert!([initial, limit, lane.repost_batch].iter().all(|n| (1..=depth).contains(n)));
            }
            prop_assert_eq!(queues(&lane.to_string()), parsed);
        }
    }

    #[test]
    fn the_built_in_text_is_what_runs(largest in 0..=1u32 << 23, deepest in 0..2000u32) {
        let built_in = ReceiveQueues::built_in(largest, deepest);
        prop_assert!(built_in.largest_size() >= largest as usize);
        for built_in in [built_in, ReceiveQueues::roomy(deepest)] {
            prop_assert_eq!(queues(&built_in.text), built_in);
        }
    }
}
