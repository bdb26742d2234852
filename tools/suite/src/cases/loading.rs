//! Open MPI finds the component, and the component steps aside where it cannot run.

use crate::case::Case;
use crate::target::{Host, Place, Target};

/// Open MPI 4.1's `mca_pml_base_pml_check_selected`, which every PML calls, leaks the key that it looks up.
const VALGRIND_SUPPRESSIONS: &str = "{
    modex-key-of-the-selected-pml
    Memcheck:Leak
    ...
    fun:mca_base_component_to_string
    obj:*/libmpi.so*
}
";

pub fn cases(target: &Target) -> Vec<Case> {
    let no_device = |name| Case::checks(name, "connections without-verbs").without_device().quick();
    let create_debug_case = |name| {
        Case::foreign(name, "c-tests/debug_build")
            .without_statistics()
            .mca("btl", "verbs,tcp,self")
            .expect_message("as with --enable-debug")
            .when(target.is_default_fabric())
    };
    vec![
        Case::tool("loading/parameters", "ompi_info --param btl verbs -l 9")
            .expect_output("btl_verbs_receive_queues")
            .expect_output("btl_verbs_eager_limit")
            .expect_output("btl_verbs_max_send_size")
            .expect_output("btl_verbs_stats")
            .quick()
            .soak_when(target.is_lab()),
        no_device("loading/no-device").without_mca("btl").smoke(),
        no_device("loading/no-device-but-named")
            .mca("btl", "verbs,tcp,self")
            .expect_message("device")
            .smoke(),
        no_device("loading/no-device-for-statistics")
            .without_mca("btl")
            .mca("btl_verbs_stats", "1")
            .expect_message("device"),
        no_device("loading/no-device-and-no-other").expect_message("device").expect_failure(),
        no_device("loading/no-device-on-8-ranks")
            .ranks(8)
            .mca("btl", "verbs,tcp,self")
            .expect_message("device")
            .most_repeats(target.hosts().len()),
        Case::foreign("loading/local-scope", "c-tests/local_scope").smoke().soak_when(target.is_lab()),
        create_debug_case("loading/debug-build").mca("pml", "ob1"),
        create_debug_case("loading/debug-build-falls-back-to-ob1")
            .mca("pml", "^ucx,cm")
            .mca("pml_verbs_priority", "60"),
        create_debug_case("loading/debug-build-under-pml-verbs")
            .mca("pml", "verbs")
            .expect_failure()
            .expect_output("Use --mca pml ob1"),
        Case::checks("loading/unnamed", "messages zero-copy").without_mca("btl").when(target.is_lab()),
        Case::checks("loading/under-another-pml", "connections without-verbs")
            .not_ours()
            .mca("pml", "ucx")
            .mca("pml_ucx_tls", "any")
            .mca("pml_ucx_devices", "any")
            .when(target.is_default_fabric() && target.host == Host::V4),
        Case::checks("loading/beside-openib", "messages alignments zero-copy")
            .mca("btl", "verbs,openib,self")
            .mca("btl_openib_allow_ib", "1")
            // Debian's openib cannot connect on RoCE or iWARP, and then leaves its resources behind.
            .when(!matches!(&target.place, Place::Soft(fabric) if fabric == "roce" || fabric == "iwarp"))
            .when(target.host == Host::V4),
        Case::checks("loading/valgrind", "faults traffic")
            // Valgrind cannot see what other processes write to the adapter's memory, so it takes that as undefined.
            .under(
                "valgrind --leak-check=full --show-leak-kinds=definite --undef-value-errors=no \
                 --fair-sched=yes --read-inline-info=no --num-callers=40 --suppressions=suppressions",
            )
            .file("suppressions", VALGRIND_SUPPRESSIONS)
            .mca("mpi_yield_when_idle", "1")
            .expect_output("ERROR SUMMARY")
            // Open MPI has errors and leaks of its own. Ours have a frame of ours.
            .forbid_output("btl_verbs::")
            .when(target.is_default_fabric() && target.host == Host::V4),
        Case::checks("loading/speed", "speed latency rate bandwidth").quick().soak_when(target.is_lab()),
    ]
}
