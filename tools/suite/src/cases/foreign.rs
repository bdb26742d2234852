//! MPI programs that others wrote, as Debian ships them.

use crate::case::{Case, Tier};
use crate::target::{Host, Pml, Target};

/// hpcc reads the first word of each line. A matrix of order 256 on a 2 x 2 grid sizes all its tests.
const HPCC_INPUT: &str = "\n\nHPL.out\n8\n1\n256\n1\n32\n0\n1\n2\n2\n16.0\n1\n2\n1\n4\n1\n2\n1\n1\n1\n1\n1\n1\n\
    2\n64\n0\n0\n1\n8\n\n0\n0\n0\n0\n";

pub fn cases(target: &Target) -> Vec<Case> {
    let Some(release) = target.release() else { return Vec::new() };
    let mpi4py = |name: &str, selection: &str| {
        let command = format!("/usr/bin/python3 -B source/test/runtests.py --no-builddir {selection}");
        Case::foreign(&format!("mpi4py/{name}"), &command)
            .source(release, "mpi4py")
            .expect_output("OK")
            .limit(600)
    };
    let in_lab =
        |name, files| mpi4py(name, &format!("--no-numpy -i {files}")).when(target.is_lab()).tier(Tier::Soak);
    let largest = if target.is_lab() { 1 << 18 } else { 1 << 23 };
    // The spawn tests crash Open MPI 5.0.7's mpirun over TCP as well.
    let spawn = if target.host == Host::V5 { "-e test_spawn" } else { "" };
    // They take it that all ranks share a host.
    let shared_windows = if target.hosts().len() > 1 { "-e test_win" } else { "" };
    vec![
        Case::foreign("netpipe/integrity", &format!("NPopenmpi -i -n 5 -u {largest}"))
            .expect_output("Integrity check passed")
            .forbid_output("Integrity check failed")
            .quick(),
        Case::foreign("hpcc/4-ranks", "hpcc")
            .ranks(4)
            .file("hpccinf.txt", HPCC_INPUT)
            .report("hpccoutf.txt")
            .expect_output("Success=1")
            .expect_output("MPIRandomAccess_Errors=0\n")
            .forbid_output("FAILED")
            .tier(if target.is_lab() { Tier::Soak } else { Tier::Standard }),
        mpi4py("all", &[spawn, shared_windows].join(" "))
            .when(!target.is_lab())
            .soak_when(target.is_soft() && (target.host != Host::V5 || target.pml == Pml::Ob1)),
        in_lab("point-to-point", "test_p2p_").tier(Tier::Standard).soak_when(target.is_secondary()),
        in_lab("collective", "test_cco_"),
        in_lab("one-sided", "test_rma"),
    ]
}
