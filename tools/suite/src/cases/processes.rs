//! Dynamic processes and sessions.

use crate::case::Case;
use crate::target::{Host, Target};

pub fn cases(target: &Target) -> Vec<Case> {
    vec![
        // The children crowd their parents' cores.
        Case::checks("processes/spawn", "processes spawn").mca("mpi_yield_when_idle", "1"),
        Case::checks("processes/spawn-after-session", "processes spawn-after-session")
            .mca("mpi_yield_when_idle", "1")
            .when(!target.host.is_version_4()),
        // Between hosts, Open MPI 5.0.7's mpirun now and then corrupts its own heap over this.
        Case::checks("processes/connect", "processes connect")
            .quick()
            .soak_when(target.is_lab() && !target.host.is_version_4()),
        Case::checks("processes/sessions", "processes sessions")
            .with_statistics()
            // Its second MPI_Session_init crashes, over TCP too.
            .when(target.host != Host::OldestConda5)
            .when(!target.host.is_version_4())
            .quick(),
        Case::checks("processes/session-without-barrier", "processes session-without-barrier")
            .ranks(4)
            .limit(60)
            .when(!target.host.is_version_4()),
    ]
}
