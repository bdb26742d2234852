//! The C API, from programs without Open MPI that find the installed files through pkg-config.

use crate::case::{Case, Tier};
use crate::target::Target;

const PREAMBLE: &str = concat!(
    "set -eu\nsources='",
    env!("CARGO_MANIFEST_DIR"),
    r#"/../../c-tests/api'
export TMPDIR=/tmp PKG_CONFIG_PATH=${OMPI_MCA_opal_mca_base_component_path#*:}/../pkgconfig
lib=$(pkg-config --variable=libdir btl-verbs)
flags="-Wall -Wextra -Werror -pthread $(pkg-config --cflags btl-verbs)"
"#
);

/// Every function in the header is exported, and besides them only what Open MPI looks for.
const EXPORTS: &str = r#"nm -D --defined-only --format=just-symbols "$lib/libbtl_verbs.so" | sort >exported
{ grep -o '\bbtl_verbs_[a-z_]*(' "$lib/../include/btl_verbs.h" | tr -d '('; printf 'mca_%s_verbs_component\n' btl pml; } |
    sort | diff - exported"#;

/// A tree that has been moved still finds its files, and `make uninstall` takes them all and nothing else.
const TREE: &str = r#"cp -R "$lib/.." moved
PKG_CONFIG_PATH=$PWD/moved/lib/pkgconfig pkg-config --libs btl-verbs | grep -F "$PWD/moved/"
grep -q doctor moved/share/man/man1/btl-verbs.1
bash -c '. moved/share/bash-completion/completions/btl-verbs && complete -p btl-verbs'
touch moved/lib/openmpi/other.so
make -s -C "$sources/../.." uninstall DESTDIR="$PWD" PREFIX=/moved
test "$(find moved ! -type d)" = moved/lib/openmpi/other.so"#;

const UNREACHABLE: &str = "status -5: ";
const FATAL: &str = "status -7: ";

fn script(name: &str, text: &str) -> Case {
    Case::tool(&format!("c-api/{name}"), "sh script").file("script", &format!("{PREAMBLE}{text}\n")).limit(60)
}

fn linked(name: &str) -> Case {
    linked_and_run(name, name, "./a.out")
}

pub(super) fn linked_and_run(name: &str, source: &str, command: &str) -> Case {
    let libraries = r#"$(pkg-config --libs btl-verbs) -Wl,-rpath,"$lib""#;
    script(name, &format!("gcc $flags \"$sources/{source}.c\" {libraries}\n{command}"))
}

fn loaded(name: &str, compiler: &str) -> Case {
    script(
        name,
        &format!("{compiler} -pedantic $flags \"$sources/load.c\" -ldl\n./a.out \"$lib/libbtl_verbs.so\""),
    )
}

/// Whatever happens, the parent gets an error return, and closes.
fn ending(name: &str, command: &str) -> Case {
    linked_and_run(name, "endings", command)
        .env(None, "OMPI_MCA_btl_verbs_connect_timeout", "2s")
        .expect_output("closed in good order")
        .may_warn()
}

/// The killed child leaves its resources to the kernel, so leaks are not looked at.
fn killed(when: &str) -> Case {
    ending(&format!("killed-peer-{when}"), &format!("./a.out {when}")).not_ours().expect_output(UNREACHABLE)
}

fn replies(name: &str, send_buffer_limit: &str) -> Case {
    linked_and_run(name, "replies", "./a.out").env(
        None,
        "OMPI_MCA_btl_verbs_send_buffer_limit",
        send_buffer_limit,
    )
}

fn strike_parent(case: Case, fault: &str) -> Case {
    case.fault(&format!("{fault}, env={{ROLE='parent'}}"))
}

pub fn cases(target: &Target) -> Vec<Case> {
    // The other release's root has no C++ compiler or pkg-config, and Open MPI plays no part.
    let is_native = target.is_native();
    let once = |case: Case| case.when(is_native && target.is_default_fabric());
    let effects =
        if target.is_default_fabric() { "1 ports, first soft0:1 InfiniBand" } else { "ports, first" };
    let speed = "UNTIMED=1 EVERY_SIZE=1 mpirun --oversubscribe -n 2 ./a.out latency rate two-way-rate bandwidth one-sided";
    let struck = |name, fault| once(strike_parent(ending(name, "./a.out"), fault));
    let each_call = ending("each-call", "ROUNDS=3 ./a.out")
        .sweep(|case, nth| strike_parent(case, &format!("do='fail', on='*', nth={nth}")));
    vec![
        killed("busy").when(is_native).soak_when(!target.is_default_fabric()),
        killed("idle").when(is_native).soak_when(!target.is_default_fabric()),
        once(killed("unconnected")),
        struck("dead-device", "do='device_fatal', on='ibv_post_send', nth=10").expect_output(UNREACHABLE),
        struck("fatal-error", "do='fail', on='rdma_get_cm_event', times=0").expect_output(FATAL),
        each_call.when(is_native && target.is_soft()).tier(Tier::Soak),
        once(linked_and_run("speed", "speed", speed).expect_output("ok one-sided")),
        once(script("exports", EXPORTS)),
        once(script("installed-tree", TREE)),
        once(loaded("dlopen-from-c", "gcc -std=c99").expect_output("loaded")),
        once(loaded("dlopen-from-c++", "g++ -std=c++11 -x c++").expect_output("loaded")),
        once(loaded("no-device", "gcc").without_device().expect_output("no device: ")),
        once(linked("arguments")),
        once(linked("peer_cost").expect_output("for a connection: ")),
        once(
            linked("losses")
                .expect_message("could not connect")
                .expect_message("had taken all its messages")
                .may_warn(),
        ),
        replies("replies", "16777216").when(is_native).soak_when(!target.is_default_fabric()),
        replies("replies-beyond-limit", "65536").when(is_native).quick().soak_when(target.is_lab()),
        once(replies("replies-on-4-credits", "262144").env(
            None,
            "OMPI_MCA_btl_verbs_receive_queues",
            "P,4096,4",
        ))
        .tier(Tier::Soak),
        once(
            linked("first_frame").fabric("iwarp").fault("do='delay', on='ibv_post_send', ms=300").may_warn(),
        ),
        once(linked("example").expect_output("tag 7: hello, child").expect_output("tag 7: hello, parent")),
        linked("effects").expect_output(effects).when(is_native).quick().soak_when(target.is_lab()),
    ]
}
