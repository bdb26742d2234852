//! Open MPI 5's fault tolerance: the survivors of killed ranks carry on.

use super::memory::limit_locked_memory;
use crate::case::{Case, Tier};
use crate::target::{Host, Target};

pub fn cases(target: &Target) -> Vec<Case> {
    // The killed ranks leave their resources to the kernel, so leaks are not looked at.
    let killed = |name: &str, check: &str| {
        Case::checks(&format!("ulfm/{name}"), &format!("ulfm {check}"))
            .ranks(4)
            .limit(if target.is_lab() { 180 } else { 40 })
            .with_ulfm()
            // After a failure the fence in 5.0.7's MPI_Finalize hangs in about one job of twenty, over TCP too.
            .mca("async_mpi_finalize", "1")
            .not_ours()
            .may_warn()
            .expect_output("rank 0 survived")
            .expect_output("rank 1 survived")
            .forbid_output("FAILED")
            // Under 5.0.0 a survivor is lost now and then, over TCP too.
            .when(!target.host.is_version_4() && target.host != Host::OldestConda5)
    };
    vec![
        killed("messages", "messages").mca("btl_verbs_send_buffer_limit", "256k").quick(),
        killed("puts", "messages").mca("btl_verbs_flags", "send,put"),
        killed("window", "window"),
        limit_locked_memory(killed("staged-gets", "messages"), Some(0), 1 << 10).tier(Tier::Soak),
    ]
}
