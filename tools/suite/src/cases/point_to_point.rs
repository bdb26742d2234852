//! MPI's point-to-point semantics, on each path that a PML can take to a peer.

use crate::case::{Case, Tier};
use crate::target::Target;

pub fn cases(target: &Target) -> Vec<Case> {
    let mut cases = Vec::new();
    for (suffix, checks) in [("", "all"), ("-threads", "all-threads all")] {
        let create_case = |path: &str, btls| {
            let case =
                Case::checks(&format!("point-to-point/{path}{suffix}"), &format!("point_to_point {checks}"));
            let case = case.mca("btl", btls).limit(240);
            if suffix.is_empty() { case } else { case.mca("mpi_yield_when_idle", "1") }
        };
        cases.extend([
            create_case("verbs", "verbs,self")
                .with_statistics()
                .quick()
                .soak_when(target.is_lab() && !suffix.is_empty()),
            // Open MPI 5 takes vader as another name for sm.
            create_case("shared-memory", "vader,self")
                .not_ours()
                .without_device()
                .when(target.is_default_fabric()),
            create_case("tcp", "tcp,self").not_ours().without_device().when(target.is_default_fabric()),
            create_case("mixed", "verbs,vader,self")
                .ranks(4)
                .on_two_nodes()
                .with_statistics()
                .when(target.can_pose_as_two_nodes() || !target.is_soft()),
        ]);
    }
    cases.push(
        Case::checks("point-to-point/above-4-gib", "point_to_point above-4-gib")
            .when(!target.is_lab())
            .tier(Tier::Soak),
    );
    cases
}
