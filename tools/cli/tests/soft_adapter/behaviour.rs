//! What the adapter answers when no fault is set.

use crate::harness::{assert_answers, source};
use crate::{program, scenario, soft};

#[test]
fn answers_as_soft_roce_did() {
    for address in ["198.18.0.1", "2001:2::1"] {
        let run = soft(&["--fabric", &source("roce.toml")], &[&program("conformance"), address]).succeeds();
        assert_answers("soft-roce.txt", &run.output);
        assert_eq!(run.processes[0]["leaked"].to_string(), "{}");
    }
}

#[test]
fn answers_as_soft_iwarp_did() {
    let run = soft(&["--fabric", "iwarp"], &[&program("conformance"), "198.18.0.1"]).succeeds();
    assert_answers("soft-iwarp.txt", &run.output);
}

#[test]
fn keeps_to_the_manual_where_soft_roce_does_not() {
    soft(&[], &[&program("conformance"), "198.18.0.1", "--exact"])
        .succeeds()
        .prints("send with a wrong key: requester: id 1, local protection error")
        .prints("send past its region: requester: id 1, local protection error")
        .prints("short receive: requester: id 1, remote invalid request error")
        .prints("short receive: receiver: id 2, local length error")
        .prints("receive with a wrong key: requester: id 1, remote operation error")
        .prints("receive with a wrong key: receiver: id 2, local protection error");
}

#[test]
fn small_sends_make_no_system_call_and_are_counted() {
    let run = scenario(&[], &[], "without_system_calls").prints("rounds: 20000");
    let counts = ["send_posts", "send_requests", "receive_requests", "completions", "sent_bytes"];
    assert_eq!(counts.map(|counter| run.total(counter)), [20_000, 20_000, 20_000, 40_000, 20_000 * 64]);
    assert_eq!([run.total("registered_bytes"), run.total("peak_registered_bytes")], [0, 2 << 17]);
}

#[test]
fn only_inline_sends_are_copied_when_posted() {
    scenario(&[], &[], "early_reuse").prints("inline 1, other 99");
}

#[test]
fn racing_atomics_lose_no_update() {
    scenario(&[], &[], "racing_atomics").prints("sum: 20000");
}

#[test]
fn a_stopped_peer_is_served_and_a_dead_one_is_noticed() {
    let run = soft(&[], &[&program("scenarios"), "stopped_then_killed"])
        .succeeds()
        .prints("read from the stopped peer: 11")
        .prints("send to the dead peer: id 1, transport retry counter exceeded");
    assert_eq!(run.total("connections"), 2);
}

#[test]
fn a_native_request_loses_its_first_byte() {
    scenario(&[], &[], "handshake").prints("CONNECT_REQUEST(0) 123 CONNECT_RESPONSE(0) ESTABLISHED(0)");
    scenario(&[], &[], "native_handshake")
        .prints("CONNECT_REQUEST(0) 023 CONNECT_RESPONSE(0) ESTABLISHED(0)");
}

#[test]
fn more_than_256_processes_connect_all_to_all() {
    let run = soft(&[], &[&program("scenarios"), "all_to_all"]).succeeds();
    assert_eq!(run.total("connections"), 258 * 257);
}

#[test]
fn misuse_and_leaks_are_loud() {
    soft(&["--strict"], &[&program("scenarios"), "destroy_twice"])
        .fails_with("is not a live rdma_cm_id")
        .fails_with("misused 1 calls")
        .prints("again: EINVAL")
        .prints("a newer id: ok");
    soft(&["--strict"], &[&program("scenarios"), "leak"]).fails_with("left 1 ibv_cq");
    soft(&[], &[&program("scenarios"), "leak"]).succeeds();
}

#[test]
fn each_host_sees_its_own_cards_and_addresses() {
    let fabric = ["--fabric", &source("hosts.toml")];
    let on_host = |host: &str, command: &[&str]| {
        soft(&fabric, &[&["env", &format!("BTL_VERBS_SOFT_HOST={host}")], command].concat())
    };
    let run = on_host("b", &[&program("scenarios"), "interfaces", "198.18.0.2"]).succeeds();
    assert_eq!(
        run.output,
        "interfaces: softbp1: 198.18.0.2 on softb, P_Key 0xffff, a socket gets ENETUNREACH\n\
         interfaces: softbp1.8001: 198.18.1.2 on softb, P_Key 0x8001, a socket gets ENETUNREACH\n"
    );
    on_host("", &["ibv_devinfo", "-l"]).prints("1 HCA found:\n\tsofta");
    on_host("none", &["ibv_devinfo", "-l"]).prints("0 HCAs found");
    on_host("c", &["ibv_devinfo"]).fails_with("the fabric has no host \"c\"");
}
