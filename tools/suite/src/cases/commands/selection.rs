//! `run` and `install --default` select the plugin whatever the site has set, and `doctor` names what does not.

use super::script;
use crate::case::{Case, Tier};
use crate::target::{Host, Installation, Target};

/// Open MPI 5 gives a device of this name to btl/uct.
const MLX5_FABRIC: &str = "[[card]]\nname = 'mlx5_0'\n[[card.port]]\naddresses = ['198.18.0.1/24']\n";

const PUT_PROGRAM: &str = r#"#include <mpi.h>
int main(void)
{
    static int source[1024] = {7}, memory[1024];
    int rank, size;
    MPI_Win window;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Win_create(memory, sizeof memory, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Put(source, 1024, MPI_INT, (rank + size / 2) % size, 0, 1024, MPI_INT, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    return MPI_Finalize() || memory[0] != 7;
}
"#;

/// `run_job LAUNCHER...` writes `log`, and the `expect_` functions read it.
const FUNCTIONS: &str = r#"OMPI_CC=gcc mpicc -o put put.c
unset OMPI_MCA_osc
RANKS='-H localhost:2 -n 2'
set_parameters() { printf '%s\n' "$@" >home/.openmpi/mca-params.conf; }
run_job() {
    "$@" --mca btl_verbs_stats 1 --mca btl_base_verbose 1 --mca pml_base_verbose 10 --bind-to none $RANKS ./put \
        >log 2>&1 || { cat log; exit 1; }
    cat log
}
expect_btls() {
    test "$(sed -n 's/.*Using \(.*\) btl for send.*/\1/p' log | sed s/vader/sm/ | sort -u | xargs)" = "$1"
}
expect_pml() { test "$(sed -n 's/.*select: component \(.*\) selected$/\1/p' log | sort -u)" = "$1"; }
expect_puts_on_ranks() { test "$(grep -c ' stats .* put_bytes=[1-9]' log)" = "$1"; }
"#;

pub fn create_case(name: &str, target: &Target, lines: &[&str]) -> Case {
    let mut all_lines = Vec::new();
    let conda = target.host.is_conda().then(|| Installation::of(Some(target.host)));
    let bin = conda.and_then(|installation| installation.expect("the run has fetched it").bin);
    let set_path = bin.map(|bin| format!("PATH='{}':$PATH", bin.display()));
    all_lines.extend(set_path.as_deref());
    all_lines.push(FUNCTIONS);
    all_lines.extend(lines);
    // The scripts read the counters themselves. Rival components leave verbs resources behind.
    script(&format!("selection/{name}"), &all_lines).file("put.c", PUT_PROGRAM).not_ours().may_warn()
}

pub fn cases(target: &Target) -> Vec<Case> {
    let case = |name, lines: &[&str]| create_case(name, target, lines);
    let on_mlx5 = |case: Case| case.file("mlx5.toml", MLX5_FABRIC).fabric("mlx5.toml");
    let over_verbs = "expect_btls 'self verbs'; expect_puts_on_ranks 2";
    let (is_conda, is_version_4) = (target.host == Host::Conda, target.host.is_version_4());

    // Only Open MPI 4.1 can take this machine for two nodes.
    let (set_ranks, expect_transports) = if target.can_pose_as_two_nodes() {
        let shell = concat!(env!("CARGO_MANIFEST_DIR"), "/local-shell");
        let ranks =
            format!("RANKS='--mca plm_rsh_agent {shell} --mca mpi_yield_when_idle 1 -H a:2,b:2 -n 4'");
        (ranks, "expect_btls 'self sm verbs'; expect_puts_on_ranks 4")
    } else {
        (String::new(), "expect_btls 'self sm'; expect_puts_on_ranks 2")
    };
    let site_list = |name, parameters: &str, install: &str, launcher: &str| {
        let (parameters, job) = (format!("set_parameters {parameters}"), format!("run_job {launcher}"));
        case(name, &[&set_ranks, &parameters, install, &job, expect_transports]).forbid_output("OpenFabrics")
    };
    let (openib_site, ucx_site) = ("'btl = vader,openib,self'", "'pml = ucx' 'osc = ucx' 'btl = self'");
    let install = "btl-verbs install --default";

    let explicit = [
        "set_parameters 'btl = vader,openib,self'",
        "run_job btl-verbs run --mca btl tcp,self --mca osc ^ucx; expect_btls 'self tcp'",
        "echo '--mca osc ^ucx --mca btl tcp,self' >job.conf",
        "run_job btl-verbs run --tune job.conf; expect_btls 'self tcp'",
        "run_job btl-verbs run -x OMPI_MCA_btl=tcp,self --mca osc ^ucx; expect_btls 'self tcp'",
        "run_job env OMPI_MCA_btl=tcp,self btl-verbs run --mca osc ^ucx; expect_btls 'self tcp'",
    ];
    let overridden = [
        r#"cp -RL "$(ompi_info --parsable --path sysconfdir | cut -d: -f3)" etc; export OPAL_SYSCONFDIR=$PWD/etc"#,
        "sed -i /^btl/d etc/openmpi-mca-params.conf",
        "echo 'btl = vader,self' >etc/openmpi-mca-params-override.conf",
        "run_job btl-verbs run --mca osc ^ucx; expect_btls 'self sm'",
    ];
    let doctor = [
        "set_parameters 'btl = mx,tcp,self' 'osc = sm' 'btl_tcp_exclusivity = 4096'",
        "btl-verbs doctor",
        "if btl-verbs doctor --mca btl mx,verbs,vader,self --mca btl_verbs_exclusivity 65536; then exit 1; fi",
    ];
    let doctor_beside_uct = [
        "btl-verbs doctor",
        install,
        "btl-verbs doctor | grep 'ok    rivals'",
        "btl-verbs install --remove",
        "test ! -e home/.openmpi/mca-params.conf",
    ];
    vec![
        on_mlx5(case("beside-uct", &["run_job btl-verbs run --mca btl ^sm", over_verbs]))
            .smoke()
            .when(is_conda),
        on_mlx5(case(
            "beside-uct-in-a-file",
            &["set_parameters 'btl = ^sm'", "run_job btl-verbs run", over_verbs],
        ))
        .when(is_conda),
        on_mlx5(case(
            "installed-beside-uct",
            &[
                "set_parameters 'btl = ^sm'",
                install,
                "run_job mpirun",
                over_verbs,
                "run_job mpirun --mca btl ^sm; expect_btls 'self verbs'",
                "run_job mpirun --mca btl uct,tcp,self; expect_btls 'self uct'",
            ],
        ))
        .when(is_conda),
        case(
            "beside-openib",
            &["run_job btl-verbs run --mca btl ^vader,ofi --mca btl_openib_allow_ib 1", over_verbs],
        )
        .when(is_version_4),
        // Where a device is not supported, osc/ucx lowers its own priority.
        case(
            "beside-osc-ucx",
            &[
                "set_parameters 'btl = ^sm' 'opal_common_ucx_devices = any' 'opal_common_ucx_tls = any'",
                "run_job btl-verbs run",
                over_verbs,
            ],
        )
        .when(is_conda),
        site_list("openib-site", openib_site, "", "btl-verbs run"),
        site_list("openib-site-installed", openib_site, install, "mpirun").soak_when(is_version_4),
        site_list("ucx-site", ucx_site, "", "btl-verbs run").soak_when(is_version_4),
        site_list("ucx-site-installed", ucx_site, install, "mpirun").tier(Tier::Soak),
        case("explicit", &explicit)
            .expect_output("leaves verbs out, so jobs do not use the plugin; change or unset OMPI_MCA_btl")
            .soak_when(!is_version_4),
        case("override-file", &overridden)
            .expect_output("so jobs do not use the plugin; change btl at ")
            .forbid_output("in the override variable file")
            .tier(Tier::Soak),
        case("doctor", &doctor)
            .expect_output("warn  selection: the btl parameter names \"mx\", which this Open MPI lacks")
            .expect_output("FAIL  selection: the btl parameter names \"mx\"")
            .expect_output("is 4096, and that of verbs is 2048; change btl_tcp_exclusivity at ")
            .expect_output("the osc parameter leaves rdma out; use `btl-verbs run`")
            .expect_output("warn  shared memory: the btl parameter leaves it out; use `btl-verbs run`")
            .expect_output("that of verbs is 65536; change or drop `--mca btl_verbs_exclusivity`")
            .soak_when(!is_version_4),
        case("doctor-beside-uct", &doctor_beside_uct)
            .expect_output("warn  rivals: btl/uct may take messages")
            .expect_output("warn  rivals: osc/rdma may prefer BTL uct or ofi")
            .expect_output("warn  rivals: osc/ucx may take one-sided operations")
            .when(is_conda),
    ]
}
