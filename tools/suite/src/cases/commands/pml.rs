//! The PML that `run` and `install` give a job, and what `doctor` and `info` say of it.

use super::selection::create_case;
use crate::case::Case;
use crate::target::{Host, Target};

/// Two ranks on one host then use the plugin.
const WITHOUT_SHARED_MEMORY: &str = "set_parameters 'btl = ^vader,sm'";
/// Makes `btl-verbs` that of a copy of the tree.
const COPY_TREE: &str =
    r#"cp -a "$(dirname "$(command -v btl-verbs)")/.." prefix; PATH=$PWD/prefix/bin:$PATH"#;

pub fn list_cases(target: &Target) -> Vec<Case> {
    let case = |name: &str, lines: &[&str]| {
        create_case(&format!("pml/{name}"), target, lines).when(target.is_default_fabric())
    };
    let has_ulfm = !target.host.is_version_4() && target.host != Host::OldestConda5;
    let link = [
        WITHOUT_SHARED_MEMORY,
        "mkdir home/.openmpi/components; echo stale >home/.openmpi/components/mca_pml_verbs.so",
        "btl-verbs install; btl-verbs install",
        r#"test "$(readlink home/.openmpi/components/mca_pml_verbs.so)" = mca_btl_verbs.so"#,
        "run_job mpirun --mca pml verbs --mca btl verbs,self --mca osc rdma",
        "expect_pml verbs; expect_puts_on_ranks 2",
        "btl-verbs install --remove",
        "rmdir home/.openmpi/components",
    ];
    let named = [
        WITHOUT_SHARED_MEMORY,
        "run_job btl-verbs run --mca pml verbs; expect_pml verbs; expect_puts_on_ranks 2",
        "run_job btl-verbs run --mca pml ob1; expect_pml ob1; expect_puts_on_ranks 2",
        "run_job env OMPI_MCA_pml=ob1 btl-verbs run; expect_pml ob1",
    ];
    let doctor = [
        "btl-verbs doctor --mca pml verbs",
        "OMPI_MCA_pml=ob1 btl-verbs doctor",
        "btl-verbs info --mca pml_verbs_priority 7",
    ];
    let doctor_in_a_job = [
        "mpirun --bind-to none -H localhost:2 -n 2 btl-verbs doctor --mca pml verbs >log || { cat log; exit 1; }",
        "cat log; test $(grep -c 'uses pml/verbs$' log) = 2",
    ];
    let doctor_without_link = [
        COPY_TREE,
        "btl-verbs install; rm prefix/lib/openmpi/mca_pml_verbs.so home/.openmpi/components/mca_pml_verbs.so",
        "btl-verbs doctor --mca pml ^ucx,cm --mca pml_verbs_priority 60",
        "if btl-verbs doctor --mca pml verbs; then exit 1; fi",
    ];
    let doctor_under_ulfm = [
        "btl-verbs doctor --mca mpi_ft_enable 1 --mca pml ^ucx,cm --mca pml_verbs_priority 60",
        "btl-verbs install",
        "if btl-verbs doctor --mca mpi_ft_enable 1 --mca pml verbs; then exit 1; fi",
    ];
    let by_default = [
        "set_parameters 'btl = ^vader,sm' 'pml = ob1'",
        "run_job btl-verbs run; expect_pml verbs; expect_puts_on_ranks 2",
        "run_job btl-verbs run --mca btl tcp,self --mca osc ^ucx; expect_pml ob1",
        "set_parameters 'btl = ^vader,sm' 'pml_verbs_priority = 0'",
        "run_job btl-verbs run; expect_pml ob1; expect_puts_on_ranks 2",
        "btl-verbs doctor",
    ];
    let without_link = [
        WITHOUT_SHARED_MEMORY,
        COPY_TREE,
        "rm prefix/lib/openmpi/mca_pml_verbs.so",
        "run_job btl-verbs run; expect_pml ob1; expect_puts_on_ranks 2",
    ];
    let under_ulfm = [
        WITHOUT_SHARED_MEMORY,
        "run_job btl-verbs run --with-ft ulfm; expect_pml ob1; expect_puts_on_ranks 2",
        "run_job btl-verbs run --mca mpi_ft_enable 1 --mca btl_verbs_verbose 1; expect_pml ob1",
        "grep 'pml/verbs is not used: ' log",
        "btl-verbs install --default",
        "run_job mpirun --with-ft ulfm; expect_pml ob1; expect_puts_on_ranks 2",
    ];
    let with_wrappers = [
        WITHOUT_SHARED_MEMORY,
        "run_job btl-verbs run --mca pml_monitoring_enable 1; expect_pml ob1",
        "btl-verbs doctor --mca vprotocol pessimist",
    ];
    // What `install --default` left before there was a PML.
    let upgrade = [
        WITHOUT_SHARED_MEMORY,
        "cp home/.openmpi/mca-params.conf own; btl-verbs install --default",
        "sed -i '/^pml_verbs_priority/d; s/^pml = .*/pml = ob1/' home/.openmpi/mca-params.conf",
        "rm home/.openmpi/components/mca_pml_verbs.so; cp -a home old-home",
        "run_job mpirun; expect_pml ob1",
        "btl-verbs install",
        r#"test "$(grep ^pml home/.openmpi/mca-params.conf | xargs)" = 'pml = ^ucx,cm,yalla pml_verbs_priority = 60'"#,
        "run_job mpirun; expect_pml verbs; expect_puts_on_ranks 2",
        "btl-verbs doctor",
        "for HOME in $PWD/home $PWD/old-home; do",
        "btl-verbs install --remove; cmp own $HOME/.openmpi/mca-params.conf; rmdir $HOME/.openmpi/components",
        "done",
    ];
    let missing_link = "uses pml/ob1: Open MPI finds no mca_pml_verbs.so beside the plugin; repeat";
    vec![
        case("link", &link),
        case("by-default", &by_default).expect_output("uses pml/ob1: pml_verbs_priority is \"0\" (/"),
        case("without-link", &without_link),
        case("under-ulfm", &under_ulfm).when(has_ulfm),
        case("with-wrappers", &with_wrappers)
            .expect_output("pml/verbs cannot run: pml_monitoring_enable and vprotocol")
            .when(target.host == Host::V4),
        case("upgrade", &upgrade).expect_output("ok    pml: plain mpirun uses pml/verbs\n"),
        case("named", &named).forbid_output("so jobs do not use the plugin"),
        case("doctor", &doctor)
            .expect_output("ok    pml: `btl-verbs run` uses pml/verbs\n")
            .expect_output("ok    pml: `btl-verbs run` uses pml/ob1: pml is \"ob1\" (environment)\n")
            .expect_output("pml_verbs_priority = \"7\" (command line)\n"),
        case("doctor-in-a-job", &doctor_in_a_job),
        case("doctor-without-link", &doctor_without_link)
            .expect_output("FAIL  pml: plain mpirun starts no job: Open MPI finds no mca_pml_verbs.so")
            .expect_output(&format!("warn  pml: `btl-verbs run` {missing_link} `make install`"))
            .expect_output(&format!("warn  pml: plain mpirun {missing_link} `btl-verbs install`")),
        case("doctor-under-ulfm", &doctor_under_ulfm)
            .expect_output("warn  pml: `btl-verbs run` uses pml/ob1: pml/verbs cannot run: fault tolerance")
            .expect_output("FAIL  pml: plain mpirun starts no job: ")
            .expect_output("FAIL  pml: `btl-verbs run` starts no job: pml is \"verbs\" (command line), and ")
            .when(has_ulfm),
    ]
}
