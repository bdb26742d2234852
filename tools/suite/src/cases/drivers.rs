//! The quirks of real drivers, on their profiles in the soft adapter, and devices that fail at start-up.

use std::path::Path;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::cards::{card, on_two_hosts};
use super::memory::limit_locked_memory;
use super::schedule::on_rank;
use crate::case::Case;
use crate::job::{LOCAL_SHELL, SOFT_REPORT};
use crate::target::Target;

/// The calls that prepare a device. The last two are those of the first device's buffers and SRQ.
const START_UP_CALLS: [&str; 7] = [
    "ibv_alloc_pd",
    "ibv_create_comp_channel",
    "ibv_create_cq",
    "ibv_req_notify_cq",
    "ibv_create_qp",
    "ibv_reg_mr",
    "ibv_post_srq_recv",
];
const INLINE_SIZES: [(&str, u32); 4] = [("mlx4", 208), ("e810-roce", 101), ("bnxt_re", 96), ("x722", 48)];
/// Enough for a bnxt_re's first buffers, but not for its rings too.
const TOO_FEW_KIB: u32 = 320;
/// The advice for a device without pinned rings, plus the rings of a CQ and a queue pair.
const MIN_ADVISED_KIB: u64 = 402 + 64 + 32;

fn create_case(name: &str, checks: &str) -> Case {
    Case::checks(&format!("drivers/{name}"), checks).limit(60)
}

/// One device with that profile, of which `keys` override a part.
fn on_profile(case: Case, profile: &str, keys: &str) -> Case {
    let fabric =
        format!("[[card]]\nprofile = '{profile}'\n{keys}\nport = [{{ addresses = ['198.18.0.1/24'] }}]\n");
    case.file("fabric.toml", &fabric).fabric("fabric.toml")
}

/// A counter of the soft adapter, for each process.
fn read_counts(directory: &Path, counter: &str) -> Result<Vec<u64>> {
    let processes: Vec<Value> = serde_json::from_str(&fs::read_to_string(directory.join(SOFT_REPORT))?)?;
    ensure!(!processes.is_empty(), "no process used the soft adapter");
    processes
        .iter()
        .map(|process| process[counter].as_u64().with_context(|| format!("no {counter}")))
        .collect()
}

fn require_zero(directory: &Path, counter: &str) -> Result<String> {
    let counts = read_counts(directory, counter)?;
    ensure!(counts.iter().all(|&count| count == 0), "{counter} is {counts:?}, expected 0");
    Ok(String::new())
}

/// The greatest of the numbers that follow `prefix` in the job's output.
fn find_max_after(directory: &Path, prefix: &str) -> Result<u64> {
    let output = fs::read_to_string(directory.join("output"))?;
    let numbers =
        output.split(prefix).skip(1).filter_map(|rest| rest.split_whitespace().next()?.parse().ok());
    numbers.max().with_context(|| format!("the output lacks {prefix:?}"))
}

pub fn cases(target: &Target) -> Vec<Case> {
    if !target.is_default_fabric() || target.is_secondary() {
        return Vec::new();
    }
    let topics = [list_iwarp_cases(), list_quirk_cases(), list_memory_cases(), list_start_up_cases()];
    topics.into_iter().flatten().chain([create_report_case().when(target.is_native())]).collect()
}

fn list_iwarp_cases() -> Vec<Case> {
    let cxgb4 = |connect_ms: u32, host| {
        [card("cxgb4_0", &format!("profile = 'cxgb4'\ndriver.connect_blocks_ms = {connect_ms}"), 0, host)]
    };
    let slow_connects = create_case("blocking-connect", "blocking_calls connect-to-all").ranks(5);
    let lost_request = create_case("blocking-destroy", "blocking_calls outlast-lost-request");
    vec![
        on_two_hosts(slow_connects, &cxgb4(1200, 1), &cxgb4(0, 2)).env(None, "CONNECT_MS", "1200"),
        on_profile(lost_request, "cxgb4", "driver.connect_blocks_ms = 0")
            .fault(&format!("do='lose', on='request', ms=1500, {}", on_rank(1)))
            .env(None, "LOSS_MS", "1500")
            .mca("btl_verbs_connect_timeout", "3s")
            .analyze(|_, directory| require_zero(directory, "blocked_calls")),
        // 30 queue pairs with the device's 21 reads each would need 630.
        on_profile(
            create_case("pooled-reads", "connections all-at-once").ranks(6),
            "cxgb4",
            "limits = { max_qp = 80, max_res_rd_atom = 320 }",
        ),
    ]
}

fn list_quirk_cases() -> Vec<Case> {
    let short_regions = "limits = { max_mr_size = 1048576 }";
    let window = create_case("window-beyond-max-region", "locked_memory large-window");
    vec![
        // The parameter must not turn inline sends on.
        create_case("mana", "faults traffic").fabric("mana").mca("btl_verbs_max_inline_data", "128"),
        // Without its ids it gets neither quirk, and must not start with only one of the two.
        on_profile(create_case("mana-without-ids", "faults traffic"), "mana", "pci_vendor_id = 0")
            .expect_failure()
            .expect_message("ibv_req_notify_cq failed"),
        create_case("inline-sizes", "faults brief-traffic").mca("btl_verbs_verbose", "1").may_warn().rounds(
            INLINE_SIZES.len() as u32,
            |case, round| {
                let (profile, size) = INLINE_SIZES[round as usize - 1];
                case.fabric(profile).expect_output(&format!("inline={size} "))
            },
        ),
        create_case("srq-limit", "faults low-shared-queue")
            .fabric("bnxt_re")
            .ranks(5)
            .mca("btl_verbs_receive_queues", "S,16512,256,252,24,16,4"),
        on_two_hosts(
            create_case("message-beyond-max-region", "locked_memory 8-mib").with_statistics(),
            &[card("soft0", "", 0, 1)],
            &[card("soft0", short_regions, 0, 2)],
        )
        .expect_output("staged_bytes=8388608"),
        limit_locked_memory(on_profile(window, "mlx5", short_regions), None, 8 << 10)
            .expect_failure()
            .expect_message("registers at most 1048576 bytes"),
        create_case("relaxed-transfers", "messages zero-copy").fabric("mlx5").analyze(|_, directory| {
            let counts = read_counts(directory, "relaxed_registrations")?;
            ensure!(!counts.contains(&0), "relaxed_registrations is {counts:?}");
            Ok(String::new())
        }),
        create_case("ordered-windows", "one_sided fetch-and-op")
            .fabric("mlx5")
            .analyze(|_, directory| require_zero(directory, "relaxed_registrations")),
    ]
}

fn list_memory_cases() -> Vec<Case> {
    let devices: Vec<_> =
        (0..16).map(|index| card(&format!("soft{index}"), "profile = 'mlx5'", index, 1)).collect();
    let idle_devices = create_case("idle-devices", "locked_memory footprint");
    vec![
        create_case("rings", "connections computing-peer").fabric("bnxt_re").with_statistics().analyze(
            |_, directory| {
                let find_max =
                    |counter| read_counts(directory, counter).map(|counts| counts.into_iter().max());
                let pinned_bytes = find_max("peak_pinned_bytes")?.unwrap_or(0);
                let counted_bytes = find_max_after(directory, "pinned_bytes_peak=")?;
                ensure!(
                    counted_bytes == pinned_bytes,
                    "{counted_bytes} of {pinned_bytes} bytes were counted"
                );
                // A CQ and an SRQ of 1024 slots, a queue pair, and the unused ends of registered pages.
                let ring_bytes = pinned_bytes - find_max("peak_registered_bytes")?.unwrap_or(0);
                ensure!(ring_bytes <= (64 + 128 + 32 + 16) << 10, "the rings took {ring_bytes} bytes");
                Ok(String::new())
            },
        ),
        limit_locked_memory(create_case("memlock-advice", "locked_memory every-size"), None, TOO_FEW_KIB)
            .fabric("bnxt_re")
            .expect_failure()
            .expect_message("ulimit -l")
            .analyze(|_, directory| {
                let advised_kib = find_max_after(directory, "needs at least ")?;
                ensure!(advised_kib >= MIN_ADVISED_KIB, "only {advised_kib} KiB are advised");
                Ok(String::new())
            }),
        on_profile(
            create_case("refused-cq", "connections all-at-once").ranks(4),
            "mlx5",
            "driver.cq.max_bytes = 16384",
        ),
        idle_devices.file("fabric.toml", &devices.concat().replace("host.", "")).fabric("fabric.toml"),
    ]
}

fn list_start_up_cases() -> Vec<Case> {
    let failing = |name| {
        create_case(name, "faults brief-traffic").fabric("dual").expect_message("runs without a device")
    };
    vec![
        failing("first-device-fails").at_once(4).rounds(START_UP_CALLS.len() as u32, |case, round| {
            let call = START_UP_CALLS[round as usize - 1];
            case.fault(&format!("do='fail', on='{call}', errno=5, times=0, card='soft0'"))
                .expect_output(&format!("{call} failed"))
        }),
        // The second device takes the place of the first.
        failing("only-rail-fails")
            .mca("btl_verbs_max_btls", "1")
            .fault("do='fail', on='ibv_alloc_pd', errno=5, times=0, card='soft0'"),
    ]
}

/// `make hardware` on this machine posing as two, with a case that passes and one that rank 1's device fails
/// under both PMLs.
fn create_report_case() -> Case {
    let script = "$SUITE hardware --hosts node-a,node-b --report report.md --no-benchmark \
                  loading/parameters connections/computing-peer >log 2>&1\ntest $? = 1\n";
    let expected = [
        "## HOST2",
        "vendor_id",
        "loopback soft0:1: a message",
        "ok   loading/parameters",
        "pml/verbs: 2 cases",
        "pml/ob1: 1 cases",
        "1 passed, 2 failed",
    ];
    let case = Case::tool("drivers/hardware-report", "sh script")
        .file("script", script)
        .env(None, "SUITE", &env::current_exe().unwrap_or_default().display().to_string())
        .env(None, "OMPI_MCA_plm_rsh_agent", LOCAL_SHELL)
        .env(None, "ACCESS_TOKEN", "not-for-the-report")
        .fault(&format!("do='fail', on='ibv_alloc_pd', errno=5, times=0, {}", on_rank(1)))
        .report("report.md")
        .not_ours()
        .may_warn();
    let case = expected.into_iter().fold(case, Case::expect_output);
    ["node-a", "198.18.", "2001:2:", "not-for-the-report"].into_iter().fold(case, Case::forbid_output)
}
