//! One-sided communication through osc/rdma.

use crate::case::{Case, Tier};
use crate::target::Target;

pub const EVERY_MODE: &str = "one_sided fence post-start lock lock-all own-rank allocated dynamic \
    fetch-and-op compare-and-swap every-operation sleeping-target";

pub fn cases(target: &Target) -> Vec<Case> {
    let shared_hosts =
        if target.is_lab() { "one_sided lock dynamic fetch-and-op sleeping-target" } else { EVERY_MODE };
    vec![
        Case::checks("one-sided/2-ranks", EVERY_MODE).smoke(),
        Case::checks("one-sided/4-ranks", shared_hosts).ranks(4).quick().soak_when(target.is_lab()),
        // On one node osc/rdma takes its locks with the CPU, and its longer ways stay untried.
        Case::checks("one-sided/2-nodes", EVERY_MODE)
            .ranks(3)
            .on_two_nodes()
            .when(target.can_pose_as_two_nodes())
            .quick(),
        Case::checks("one-sided/like-a-lock", "one_sided dynamic like-a-lock").on_two_nodes(),
        Case::checks("one-sided/many-accumulates", "one_sided many-accumulates")
            .on_two_nodes()
            .limit(900)
            .soak_when(target.is_lab()),
        // Where shared memory carries the messages, the window's operations still take one module.
        Case::checks(
            "one-sided/beside-shared-memory",
            "one_sided lock allocated fetch-and-op sleeping-target",
        )
        .ranks(4)
        .mca("btl", "verbs,vader,self")
        .when(target.is_lab()),
        Case::checks("one-sided/above-4-gib", "one_sided above-4-gib")
            .when(!target.is_lab())
            .tier(Tier::Soak),
    ]
}
