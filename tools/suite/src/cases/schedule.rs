//! The faults of a numbered job, for MPI jobs and drills alike.

use fastrand::Rng;

use crate::case::Case;

pub const FABRICS: [&str; 5] = ["ib", "roce", "iwarp", "dual", "soft-iwarp"];
/// `IBV_EVENT_LID_CHANGE`, `PKEY_CHANGE`, `SM_CHANGE`, `CLIENT_REREGISTER`, `GID_CHANGE`, and an unknown one.
pub const HARMLESS_EVENTS: [u32; 6] = [11, 12, 13, 17, 18, 99];
const STEPS: [&str; 5] = ["address", "route", "request", "reply", "ready"];
const QUEUES: [&str; 4] = ["auto", "P,4096,8", "S,4096,16", "P,128,8:S,2048,32:P,12288,4"];

/// Takes a built-in fabric, or `soft-iwarp`: two cards with that driver's ids, for which the plugin dials otherwise.
pub fn on_fabric(case: Case, fabric: &str) -> Case {
    let card = |number| {
        format!(
            "[[card]]\nname = 'soft{number}'\ntransport = 'iwarp'\nvendor_id = 0x626d74\npart_id = 1\n\
             [[card.port]]\nsubnet = {number}\naddresses = ['198.18.{number}.1/24']\n"
        )
    };
    match fabric {
        "soft-iwarp" => case.file("fabric.toml", &[0, 1].map(card).concat()).fabric("fabric.toml"),
        _ => case.fabric(fabric),
    }
}

pub fn on_rank(rank: u32) -> String {
    format!("env={{OMPI_COMM_WORLD_RANK='{rank}'}}")
}

pub fn fail_call<const RANK: u32>(case: Case, nth: u32) -> Case {
    case.fault(&format!("do='fail', on='*', nth={nth}, {}", on_rank(RANK)))
}

pub fn lose_send<const RANK: u32>(case: Case, nth: u32) -> Case {
    case.fault(&format!("do='retry_exceeded', on='ibv_post_send', nth={nth}, {}", on_rank(RANK)))
}

fn one_of<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

/// Up to four faults that must be survived, and in every third schedule one that need not be.
pub fn schedule(case: Case, seed: u32) -> Case {
    let random = &mut Rng::with_seed(seed.into());
    let mut case = on_fabric(case, one_of(random, &FABRICS))
        .setting(&format!("seed={seed}"))
        .env(None, "SEED", &seed.to_string())
        .env(None, "OMPI_MCA_btl_verbs_receive_queues", one_of(random, &QUEUES))
        .ranks(random.usize(2..=3))
        .may_warn();
    for _ in 0..random.u32(1..=4) {
        let (step, event) = (one_of(random, &STEPS), one_of(random, &HARMLESS_EVENTS));
        let (ms, nth) = (random.u32(1..=50), random.u32(1..=40));
        let fault = match random.u32(..6) {
            0 => format!("do='delay', on='{step}', ms={ms}"),
            1 => format!("do='lose', on='{}', ms={ms}", one_of(random, &STEPS[..3])),
            2 => "do='delay', on='ibv_post_send', ms=1, probability=0.05, times=0".to_owned(),
            3 => format!("do='port_down', on='ibv_post_send', nth={nth}, ms={ms}"),
            4 => format!("do='reject', on='{}'", one_of(random, &STEPS[..3])),
            _ => format!("do='event', event={event}, on='ibv_post_send', nth={nth}"),
        };
        case = case.possible_fault(&format!("{fault}, {}", on_rank(random.u32(..2))));
    }
    if !seed.is_multiple_of(3) {
        return case;
    }
    let (nth, step) = (random.u32(1..=150), one_of(random, &STEPS[3..]));
    let fault = match random.u32(..6) {
        0 | 1 => format!("do='fail', on='*', nth={nth}"),
        2 => format!("do='device_fatal', on='*', nth={nth}"),
        3 => format!("do='retry_exceeded', on='ibv_post_send', nth={}", nth / 3 + 1),
        4 => format!("do='port_down', on='*', nth={nth}"),
        _ => format!("do='{}', on='{step}', ms=20", one_of(random, &["reject", "lose"])),
    };
    case.possible_fault(&format!("{fault}, {}", on_rank(random.u32(..2)))).may_fail()
}
