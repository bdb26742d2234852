//! The `btl-verbs` command, used as a newcomer would: with nothing in the environment to find the plugin.

mod pml;
mod selection;

use crate::case::Case;
use crate::target::{Host, Target};

const PREAMBLE: &str = r#"set -eux
PATH=${OMPI_MCA_opal_mca_base_component_path#*:}/../../bin:$PATH
unset OMPI_MCA_opal_mca_base_component_path
export HOME=$PWD/home TMPDIR=/tmp
mkdir -p home/.openmpi
"#;

const BARRIER: &str = "#include <mpi.h>\n\
    int main(void) { MPI_Init(0, 0); MPI_Barrier(MPI_COMM_WORLD); return MPI_Finalize(); }\n";

fn script(name: &str, lines: &[&str]) -> Case {
    Case::tool(&format!("commands/{name}"), "sh script")
        .file("script", &format!("{PREAMBLE}{}\n", lines.join("\n")))
}

/// `$JOB` is the end of a command line whose two ranks must talk over verbs.
fn with_job(case: Case, target: &Target) -> Case {
    let hosts = target.hosts().iter().map(|host| format!("{host}:2")).collect::<Vec<_>>().join(",");
    case.file("barrier.c", BARRIER)
        .env(
            None,
            "JOB",
            &format!("--mca btl_verbs_stats 1 --mca pml_base_verbose 10 --bind-to none --map-by node -H {hosts} -n 2 ./barrier"),
        )
        .with_statistics()
        .expect_output("select: component verbs selected")
}

pub fn cases(target: &Target) -> Vec<Case> {
    let mut cases = if target.is_default_fabric() { selection::cases(target) } else { Vec::new() };
    cases.extend(pml::list_cases(target));
    // These take the Open MPI on the `PATH`.
    if !target.host.is_conda() {
        cases.extend(list_subcommand_cases(target));
    }
    cases
}

/// Their parameter files exclude shared memory, so that two ranks on one host use the plugin.
fn list_subcommand_cases(target: &Target) -> Vec<Case> {
    let compile = "mpicc -o barrier barrier.c";
    let run = script(
        "run",
        &[
            compile,
            "echo 'pml = cm\nbtl = ^verbs,vader' >home/.openmpi/mca-params.conf",
            "btl-verbs run $JOB",
        ],
    );
    let mut cases = vec![
        with_job(run, target).quick(),
        script("doctor", &["btl-verbs doctor"])
            .expect_output("ok    loopback ")
            .expect_output("ok    userfaultfd")
            .quick(),
        script("doctor-without-device", &["btl-verbs doctor"])
            .without_device()
            .expect_failure()
            .expect_output("FAIL  devices: "),
    ];
    if !target.is_default_fabric() {
        return cases;
    }
    let own_file =
        "printf '# mine\\npml = cm\\nbtl = ^verbs,vader\\n' | tee own >home/.openmpi/mca-params.conf";
    let install = [
        compile,
        own_file,
        "btl-verbs install --default",
        "btl-verbs install --default",
        "mpirun $JOB",
        "btl-verbs doctor",
        "btl-verbs install --remove",
        "cmp own home/.openmpi/mca-params.conf",
        "rmdir home/.openmpi/components",
    ];
    // A copy of Open MPI's two directories stands in for the system's.
    let install_for_all = [
        compile,
        "mkdir components etc",
        r#"where() { ompi_info --parsable --path "$1" | cut -d: -f3; }"#,
        r#"ln -s "$(where pkglibdir)"/* components; cp -RL "$(where sysconfdir)"/* etc"#,
        "printf 'pml = cm\\nbtl = ^verbs,vader\\n' >>etc/openmpi-mca-params.conf",
        "cp -R etc etc-before; ls components >components-before",
        "export OPAL_PKGLIBDIR=$PWD/components OPAL_SYSCONFDIR=$PWD/etc",
        r#"test "$(where pkglibdir) $(where sysconfdir)" = "$PWD/components $PWD/etc""#,
        "btl-verbs install --system --default >advice",
        r#"eval "$(grep ^export advice)""#,
        "mpirun $JOB",
        "btl-verbs install --system --remove",
        "diff -r etc etc-before; ls components | diff - components-before",
        "rmdir home/.openmpi",
    ];
    let same_prefix = [
        r#"cp -R "$(dirname "$(command -v btl-verbs)")/.." prefix; mkdir etc"#,
        r#"ln -s "$(ompi_info --parsable --path pkglibdir | cut -d: -f3)"/* prefix/lib/openmpi"#,
        "OPAL_PKGLIBDIR=$PWD/prefix/lib/openmpi OPAL_SYSCONFDIR=$PWD/etc prefix/bin/btl-verbs install --system --remove",
        "test -f prefix/lib/openmpi/mca_btl_verbs.so",
        "test -L prefix/lib/openmpi/mca_pml_verbs.so",
    ];
    let as_openib = |name, btl: &str| {
        let job = format!("for pml in ob1 verbs; do mpirun --mca pml $pml --mca btl {btl} $JOB; done");
        let lines = [
            compile,
            "btl-verbs install --as-openib",
            &job,
            "btl-verbs install --remove",
            "rmdir home/.openmpi/components",
        ];
        with_job(script(name, &lines), target).when(target.host == Host::V5)
    };
    let refuses = |text: &str| {
        format!(
            "printf '{text}' | tee own >home/.openmpi/mca-params.conf\n\
             if btl-verbs install --default; then exit 1; fi\n\
             cmp own home/.openmpi/mca-params.conf"
        )
    };
    let unreadable = [
        &refuses("/* a = 1\\n"),
        &refuses("a\\0=\\0"),
        &refuses("a = 1\\r\\n"),
        "btl-verbs doctor | grep -q 'warn.*carriage'",
    ];
    let conflict = "[a]\nvendor_id=0x2c9\nvendor_part_id=4099\nreceive_queues=P,4096,8\n\
                    [b]\nvendor_id=0x2c9\nvendor_part_id=4115\nreceive_queues=P,8192,8\n";
    let in_conflict = |name, command: &str| {
        let command = format!("btl-verbs {command} --mca btl_verbs_device_param_files site.ini");
        script(name, &[&command])
            .file("site.ini", conflict)
            .fabric("dual")
            .expect_failure()
            .expect_output("P,8192,8 from site.ini:8")
    };
    cases.extend([
        with_job(script("install", &install), target)
            .expect_output("ok    plugin")
            .expect_output("ok    selection")
            .quick(),
        with_job(script("install-for-all", &install_for_all), target).expect_output(" ports=soft0:1 "),
        script("install-into-unreadable-files", &unreadable)
            .expect_output("ends within a comment")
            .expect_output("is UTF-16")
            .expect_output("has carriage returns"),
        as_openib("as-openib", "openib,self").quick(),
        as_openib("as-both-names", "openib,verbs,self"),
        script("as-openib-on-4", &["btl-verbs install --as-openib"])
            .expect_failure()
            .expect_output("has an openib of its own")
            .when(target.host == Host::V4),
        script(
            "info",
            &[
                "echo 'btl_openib_if_exclude = soft0\nbtl_verbs_tso = 1' >home/.openmpi/mca-params.conf",
                "btl-verbs info",
            ],
        )
        .fabric("dual")
        .expect_output("not used: btl_openib_if_exclude leaves it out")
        .expect_output("mca-params.conf:1), read as btl_verbs_if_exclude")
        .expect_output("The nearest is btl_verbs_tos"),
        script("info-as-json", &["btl-verbs info --json --ranks 11 --mca btl_verbs_receive_queues P,4088,8"])
            .expect_output(&format!("\"most_receive_bytes\": {}", 10 * 8 * 4096)),
        script("info-of-a-device-file", &["btl-verbs info --mca btl_verbs_device_param_files site.ini"])
            .file(
                "site.ini",
                "[all]\nvendor_id=0\nvendor_part_id=0\nmax_inline_data=64\nconnect_blocks=yes\n",
            )
            .expect_output("soft0: connect_blocks = true (site.ini:5)")
            .expect_output("soft0: max_coalesced_messages = 32 (default)")
            .expect_output("soft0: max_inline_data = 64 (site.ini:4)"),
        script("doctor-with-settings", &["OMPI_MCA_pml=cm btl-verbs doctor --mca mpi_leave_pinned 0"])
            .expect_output("leaves ob1 out; change or unset OMPI_MCA_pml")
            .expect_output("turns the registration cache off"),
        script("remove-under-open-mpis-prefix", &same_prefix).expect_output("Kept "),
        in_conflict("info-in-conflict", "info"),
        in_conflict("doctor-in-conflict", "doctor --json"),
        script("doctor-on-a-broken-port", &["btl-verbs doctor"])
            .fabric("dual")
            .fault("do='fail', on='ibv_post_send'")
            .expect_failure()
            .may_warn()
            .expect_output("FAIL  loopback soft0:1")
            .expect_output("ok    loopback soft1:1"),
    ]);
    cases
}
