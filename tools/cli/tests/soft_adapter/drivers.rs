//! Each key of a card's `driver` table, beside what the adapter does without it.

use crate::{Run, program, run_on_fabric};

const IWARP: &str = "transport = 'iwarp'";

/// Runs a scenario of `drivers.c` on one device, with these top-level `settings` and card `keys`.
fn run_with_settings(settings: &str, keys: &[&str], scenario: &str) -> Run {
    let port = "port = [{ addresses = ['198.18.0.1/24'] }]";
    let fabric = format!("{settings}\n[[card]]\nname = 'a'\n{port}\n{}", keys.join("\n"));
    run_on_fabric(&fabric, &[&program("drivers"), scenario])
}

#[track_caller]
fn run_scenario(keys: &[&str], scenario: &str) -> Run {
    run_with_settings("", keys, scenario).succeeds()
}

#[test]
fn inline_sizes_and_cq_depths_are_rounded() {
    run_scenario(&[], "sizes").prints("cq 1000 inline EINVAL 220 96 40 ");
    let sizes = "driver.wqe_sizes = [{ inline = 40 }, { inline = 100 }]";
    run_scenario(&[sizes], "sizes").prints("inline EINVAL 220 96 40 ");
    run_scenario(&[sizes, "driver.rounds_inline = true"], "sizes").prints("inline EINVAL 100 100 40 ");
    run_scenario(&["driver.cq = { extra_entries = 1, power_of_two = true }"], "sizes").prints("cq 1023 ");
    run_scenario(&["driver.cq = { entry_multiple = 300 }"], "sizes").prints("cq 1200 ");
}

#[test]
fn rings_count_against_the_registration_limit() {
    assert_eq!(run_scenario(&[], "sizes").total("peak_pinned_bytes"), 0);
    let rings = [
        "driver.cq = { entry_bytes = 64, power_of_two = true }",
        "driver.wqe_sizes = [{ inline = 40, bytes = 1024 }, { inline = 96, bytes = 2048 }, { inline = 512, bytes = 4096 }]",
        "driver.receive_queue = { entry_bytes = 1024 }",
        "driver.srq = { entry_bytes = 512, extra_bytes = 65536 }",
    ];
    assert_eq!(run_scenario(&rings, "sizes").total("peak_pinned_bytes"), (64 + 256 + 64) << 10);
    run_with_settings("registration_limit = 262144", &rings, "sizes")
        .succeeds()
        .prints("ENOMEM 96 40 srq ENOMEM");
    run_with_settings("registration_limit = 32768", &rings, "sizes")
        .prints("FAILED: cq (Cannot allocate memory)");
    run_scenario(&[rings[1], "driver.send_queue.max_bytes = 65536"], "sizes")
        .prints("EINVAL EINVAL 40 srq ok");
}

#[test]
fn registrations_can_be_refused_by_size_or_access() {
    let run =
        run_scenario(&[], "registration").prints("two pages: ok").prints("atomic: ok").prints("relaxed: ok");
    assert_eq!(run.total("relaxed_registrations"), 1);
    run_scenario(&["driver.max_registration_bytes = 4096"], "registration")
        .prints("one page: ok")
        .prints("two pages: EINVAL");
    run_scenario(&["driver.refuses_atomic_access = true"], "registration").prints("atomic: EINVAL");
}

#[test]
fn solicited_arming_can_be_refused() {
    run_scenario(&[], "arming").prints("solicited: ok");
    run_scenario(&["driver.refuses_solicited_arming = true"], "arming")
        .prints("solicited: EOPNOTSUPP")
        .prints("any: ok");
}

#[test]
fn an_ignored_inline_flag_corrupts_a_reused_buffer() {
    run_scenario(&[], "inline_reuse").prints("data: intact").prints("without a key: success");
    run_scenario(&["driver.ignores_inline = true"], "inline_reuse")
        .prints("data: corrupted")
        .prints("without a key: local protection error");
}

#[test]
fn posts_in_the_error_state_can_be_refused() {
    run_scenario(&[], "posts_in_error").prints("send: ok").prints("receive: ok");
    run_scenario(&["driver.refuses_posts_in_error = true"], "posts_in_error")
        .prints("send: EINVAL")
        .prints("receive: EINVAL");
}

#[test]
fn srq_limit_events_can_need_an_initial_limit() {
    run_scenario(&[], "srq_limit").prints("initial limit 0");
    run_scenario(&["driver.srq_limit_needs_initial = true"], "srq_limit").prints("initial limit 1");
}

#[test]
fn pooled_reads_run_out_and_come_back() {
    let limit = "limits.max_res_rd_atom = 11";
    run_scenario(&[IWARP, limit], "read_pool").prints("beside another: ok");
    run_scenario(&[IWARP, limit, "driver.pools_reads = true"], "read_pool")
        .prints("beside another: ENOMEM")
        .prints("alone: ok");
}

#[test]
fn connect_and_destroy_id_can_block() {
    assert_eq!(run_scenario(&[IWARP], "unanswered_connect").total("blocked_calls"), 0);
    for key in ["driver.connect_blocks_ms = 200", "driver.destroy_id_waits_for_connect = true"] {
        let run = run_with_settings("cm_timeout_ms = 200", &[IWARP, key], "unanswered_connect").succeeds();
        assert!(run.output.parse::<u32>().unwrap() >= 200, "{key}: {} ms", run.output);
        assert_eq!(run.total("blocked_calls"), 1, "{key}");
    }
}

#[test]
fn destroy_qp_can_wait_for_its_id() {
    let keys = [IWARP, "driver.destroy_qp_waits_for_id = true"];
    run_scenario(&[IWARP], "destroy_qp_first");
    run_scenario(&keys, "destroy_id_first");
    run_with_settings("cm_timeout_ms = 50", &keys, "destroy_qp_first").fails_with("ibv_destroy_qp hangs");
}

#[test]
fn domains_and_extended_cqs_exist_only_where_enabled() {
    assert_eq!(run_scenario(&[], "domains").output, "\n");
    let parent = "driver.parent_domains = true";
    run_scenario(&[parent, "driver.extended_cq = 'without_parent_domain'"], "domains")
        .prints("parent cq\ndomains: cq in a domain: EOPNOTSUPP");
    let run = run_scenario(
        &[parent, "driver.thread_domains = true", "driver.extended_cq = 'with_parent_domain'"],
        "domains",
    )
    .prints("td parent cq\ndomains: cq in a domain: ok");
    assert_eq!([run.total("thread_domains"), run.total("single_threaded_cqs")], [1, 2]);
}

#[test]
fn overlapping_calls_on_single_threaded_objects_are_misuses() {
    run_with_settings("", &["profile = 'mlx5'"], "extended_poll")
        .prints("empty: ENOENT")
        .prints("id 2, status 0, opcode 128, 5 bytes\nextended_poll: polled: id 1, status 0, opcode 0")
        .fails_with("two polls overlap on a single-threaded CQ");
    run_with_settings("", &["profile = 'mlx5'"], "racing_posts").fails_with("two threads post at once");
}
