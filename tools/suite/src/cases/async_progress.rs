//! Under pml/verbs, large messages move while their ranks are outside MPI.

use crate::case::Case;
use crate::target::{Pml, Target};

const EVERY_CHECK: &str = "before-connection sleeping-receiver computing-receiver absent-sender both-absent \
    wildcard persistent unexpected behind-flood beside-strided cancel";

pub fn cases(target: &Target) -> Vec<Case> {
    // Each rank shares one hardware thread with its event thread.
    let create_case = |name: &str, checks: &str| {
        Case::checks(&format!("async-progress/{name}"), &format!("async_progress {checks}"))
            .bound()
            .when(target.pml == Pml::Verbs)
    };
    let create_variant = |name, checks| create_case(name, checks).quick().soak_when(target.is_lab());
    vec![
        create_case("default", EVERY_CHECK).smoke(),
        create_variant("both-absent-before-connection", "both-absent-before-connection"),
        create_variant("few-credits", EVERY_CHECK).mca("btl_verbs_receive_queues", "P,4096,8"),
        create_variant("thread-multiple", EVERY_CHECK).env(None, "THREAD_MULTIPLE", "1"),
        create_variant("without-leave-pinned", EVERY_CHECK).mca("mpi_leave_pinned", "0"),
        create_variant("without-userfaultfd", EVERY_CHECK).env(None, "DENY_USERFAULTFD", "1"),
    ]
}
