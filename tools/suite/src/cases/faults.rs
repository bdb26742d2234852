//! Ranks that die or stop, and cables of the lab that lose packets or are cut.

use btl_verbs_lab::Device;

use crate::case::{Case, Tier};
use crate::target::{Place, Target};

pub const LOSE: &str = "tc qdisc add dev eth1 root netem loss";
pub const MEND: &str = "tc qdisc del dev eth1 root";
const KNOW_NEIGHBOURS: &str = "ip neighbour replace 10.0.1.2 dev eth1 lladdr $(rsh h2 cat /sys/class/net/eth1/address) \
    && rsh h2 ip neighbour replace 10.0.1.1 dev eth1 lladdr $(cat /sys/class/net/eth1/address)";
const FORGET_NEIGHBOURS: &str =
    "ip neighbour del 10.0.1.2 dev eth1; rsh h2 ip neighbour del 10.0.1.1 dev eth1";

pub fn cases(target: &Target) -> Vec<Case> {
    let stopped = |name, checks, seconds| Case::checks(name, checks).env(None, "STOP_SECONDS", seconds);
    let killed = |name| Case::checks(name, "faults kill").expect_failure().forbid_output("FAILED");
    let leave_apart = |name, rounds| {
        Case::checks(name, "faults leave-apart")
            .ranks(4)
            .rounds(rounds, |case, round| case.env(None, "SEED", &round.to_string()))
    };
    let mut cases = vec![
        // Whether the launcher or the peer notices first is a race, so any message will do.
        killed("faults/killed-rank").may_warn().soak_when(target.is_lab()),
        killed("faults/killed-rank-unseen-by-launcher")
            .env(None, "HIDE_FROM_LAUNCHER", "1")
            .expect_message(""),
        stopped("faults/stopped-rank", "faults brief-traffic stop", "3"),
        stopped("faults/stopped-rank-unconnected", "faults stop", "3").soak_when(target.is_lab()),
        // Longer than any fault may take to end a job.
        stopped("faults/stopped-rank-for-long", "faults brief-traffic stop", "60").tier(Tier::Soak),
        stopped("faults/stopped-rank-unconnected-for-long", "faults stop", "60").tier(Tier::Soak),
        Case::checks("faults/signals-then-idle", "faults interrupted idle")
            .soak_when(target.is_lab() || target.is_secondary()),
        // The levels SINGLE and MULTIPLE are everywhere else.
        Case::checks("threads/funneled-and-serialized", "faults traffic")
            .rounds(2, |case, level| case.env(None, "THREAD_LEVEL", &level.to_string()))
            .when(target.is_soft()),
        Case::checks("threads/window-each", "threads window-each")
            .mca("mpi_yield_when_idle", "1")
            .soak_when(!target.is_soft()),
        leave_apart("faults/leave-apart", if target.is_lab() { 1 } else { 5 }),
        leave_apart("faults/leave-apart-200-times", 200).when(target.is_default_fabric()).tier(Tier::Soak),
    ];
    match target.place {
        Place::Lab(Device::Rxe) => cases.extend(cable_faults(target, "rxe1")),
        Place::Lab(Device::Siw) => cases.extend(cable_faults(target, "siw1")),
        _ => {}
    }
    cases
}

/// The plugin has only the second cable, and the launcher keeps the first.
fn cable_faults(target: &Target, device: &str) -> Vec<Case> {
    let damaged = |name, checks, command: &str| {
        Case::checks(name, &format!("faults damage-link {checks}"))
            .mca("btl_verbs_if_include", device)
            .env(None, "FAULT", command)
            .around("true", &format!("{MEND} 2>/dev/null; ip link set eth1 up"))
    };
    let lasting = |name, command| {
        let case = damaged(name, "until-the-end", command).expect_failure().forbid_output("FAILED");
        case.expect_message("h1").expect_message("h2").expect_message(device)
    };
    vec![
        damaged("faults/packet-loss", "traffic", &format!("{LOSE} 1%")),
        damaged("faults/short-cut", "traffic", &format!("{LOSE} 100% && {{ (sleep 2; {MEND}) & }}")),
        lasting("faults/lasting-cut", &format!("{LOSE} 100%")),
        // With the peer's hardware address known, nothing tells the kernel that the cable is dead.
        Case::checks("faults/unreachable-peer", "faults until-the-end")
            .mca("btl_verbs_if_include", device)
            .mca("btl_verbs_connect_timeout", "6s")
            .around(&format!("{KNOW_NEIGHBOURS} && {LOSE} 100%"), &format!("{MEND}; {FORGET_NEIGHBOURS}"))
            .expect_failure()
            .expect_message("could not connect within 6s")
            .forbid_output("FAILED")
            .tier(if device.starts_with("siw") { Tier::Quick } else { Tier::Soak }),
        lasting("faults/link-down", "ip link set eth1 down").tier(Tier::Soak),
        Case::checks("faults/unreachable-rail", "messages zero-copy alignments zero-copy")
            .around(&format!("{LOSE} 100%"), MEND)
            .may_warn()
            .soak_when(target.is_secondary()),
    ]
}
