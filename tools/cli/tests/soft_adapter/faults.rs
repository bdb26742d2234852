//! Each kind of fault, as a program meets it.

use crate::scenario;

#[test]
fn the_nth_call_fails_in_the_chosen_process() {
    let fault = ["--fault", "do='fail', on='ibv_reg_mr', nth=3, times=2, errno=1, env={RANK='1'}"];
    let run = scenario(&fault, &["RANK=1"], "registrations").prints("outcomes: ..xx..").prints("EPERM");
    assert_eq!(run.total("faults"), 2);
    scenario(&fault, &["RANK=0"], "registrations").prints("error: ok");
}

#[test]
fn a_seed_repeats_its_faults() {
    let fault = "do='fail', on='ibv_reg_mr', probability=0.5, times=0";
    let outcomes = |seed| scenario(&["--fault", fault, "--set", seed], &[], "registrations").output;
    assert_eq!(outcomes("seed=1"), outcomes("seed=1"));
    assert_ne!(outcomes("seed=1"), outcomes("seed=2"));
}

#[test]
fn registration_stops_at_the_limit() {
    let limit = ["--set", "registration_limit=12288"];
    scenario(&limit, &[], "registrations").prints("outcomes: ...xxx").prints("ENOMEM");
}

const WRITES_FAIL: &str = "write: success\nwrites: write: transport retry counter exceeded\n\
    writes: write: Work Request Flushed Error";
const WRITES_SUCCEED: &str = "write: success\nwrites: write: success\nwrites: write: success";

#[test]
fn a_short_outage_is_survived() {
    scenario(&["--fault", "do='port_down', on='ibv_post_send', nth=2, ms=50"], &["EVENTS=2"], "writes")
        .prints(WRITES_SUCCEED)
        .prints("event: 10, revents 0x1\nwrites: event: 9, revents 0x1\nwrites: port: active");
}

#[test]
fn a_lasting_outage_exhausts_the_retries() {
    let fault = ["--fault", "do='port_down', on='ibv_post_send', nth=2"];
    scenario(&fault, &["IMPATIENT=1"], "writes").prints(WRITES_FAIL).prints("port: down");
}

#[test]
fn a_send_can_be_failed_or_delayed() {
    scenario(&["--fault", "do='retry_exceeded', on='ibv_post_send', nth=2"], &[], "writes")
        .prints(WRITES_FAIL);
    scenario(&["--fault", "do='delay', on='ibv_post_send', ms=5, times=0"], &[], "writes")
        .prints(WRITES_SUCCEED);
}

#[test]
fn a_dead_card_flushes_and_can_be_cleaned_up() {
    scenario(&["--fault", "do='device_fatal', on='ibv_post_send', nth=2"], &["EVENTS=1"], "writes")
        .prints("write: success\nwrites: write: Work Request Flushed Error")
        .prints("event: 8,")
        .prints("port: EIO");
}

#[test]
fn poll_can_answer_with_rdnorm() {
    for (setting, revents) in [("'POLLIN|POLLRDNORM'", "0x41"), ("'POLLRDNORM'", "0x40")] {
        let setting = format!("async_revents={setting}");
        let options = ["--set", &setting, "--fault", "do='event', event=77, on='ibv_post_send'"];
        scenario(&options, &["EVENTS=1"], "writes").prints(&format!("event: 77, revents {revents}\n"));
    }
}

#[test]
fn connection_steps_can_be_rejected_lost_or_delayed() {
    for (fault, ending) in [
        ("do='reject', on='address'", "ADDR_ERROR(-113)"),
        ("do='lose', on='route', ms=1", "ADDR_RESOLVED(0) ROUTE_ERROR(-110)"),
        ("do='reject', on='request'", "ROUTE_RESOLVED(0) REJECTED(28)"),
        ("do='lose', on='request', ms=1", "ROUTE_RESOLVED(0) UNREACHABLE(-110)"),
        ("do='reject', on='reply'", "123 REJECTED(28)"),
        ("do='lose', on='reply', ms=1", "123 UNREACHABLE(-110)"),
        ("do='lose', on='ready', ms=1", "CONNECT_RESPONSE(0) UNREACHABLE(-110)"),
        ("do='delay', on='reply', ms=20", "CONNECT_RESPONSE(0) ESTABLISHED(0)"),
        ("do='port_down', on='rdma_connect', ms=100", "CONNECT_RESPONSE(0) ESTABLISHED(0)"),
    ] {
        let run = scenario(&["--fault", fault], &[], "handshake").prints(&format!("{ending} \n"));
        assert_eq!(run.total("faults"), 1, "{fault}");
    }
}
