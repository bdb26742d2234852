//! The soft adapter beside the kernel's devices, and under a kernel that restricts ptrace. One boot.

#[path = "soft_adapter/harness.rs"]
mod harness;

use std::sync::LazyLock;
use std::time::Duration;

use btl_verbs_lab::{Device, Lab, Options, Outcome};
use harness::{PROGRAMS, assert_answers, source};

const AS_NOBODY: &str = "setpriv --reuid=65534 --regid=65534 --clear-groups";

/// The status, the output and the errors of a shell command on h1.
fn run(lab: &mut Lab, script: &str) -> (u8, String, String) {
    let (mut output, mut errors) = (Vec::new(), Vec::new());
    let command = ["sh", "-c", script].map(str::to_owned);
    let outcome = lab.run(&command, &PROGRAMS, Duration::from_secs(300), &mut output, &mut errors).unwrap();
    let [output, errors] = [output, errors].map(String::from_utf8_lossy_owned);
    let Outcome::Exited(status) = outcome else { panic!("{script} did not end:\n{output}{errors}") };
    (status, output, errors)
}

fn output_of(lab: &mut Lab, script: &str) -> String {
    let (status, output, errors) = run(lab, script);
    assert_eq!(status, 0, "{script}:\n{output}{errors}");
    output
}

#[test]
fn soft_adapter_in_the_lab() {
    // Guests cache what they have read, so the programs are built first.
    LazyLock::force(&PROGRAMS);
    let options = Options { device: Device::Both, root: None, shared: None, memory: Options::MEMORY_MIB };
    let lab = &mut Lab::boot(&options).unwrap();
    answers_are_the_same(lab);
    ptrace_scope_is_respected(lab);
    fault_address_is_reported_once(lab);
}

fn fault_address_is_reported_once(lab: &mut Lab) {
    let (_, _, errors) = run(lab, "rsh h2 \"/usr/bin/python3 -S -c 'import ctypes; ctypes.string_at(8)'\"");
    let is_report = |line: &str| line.starts_with("h2: ") && line.contains("segfault at 8 ip ");
    assert!(errors.lines().any(is_report), "{errors}");
    assert_eq!(run(lab, "true"), (0, String::new(), String::new()));
}

fn answers_are_the_same(lab: &mut Lab) {
    for (answers, address, fabric) in
        [("soft-roce.txt", "10.0.0.1", source("roce.toml")), ("soft-iwarp.txt", "10.0.1.1", "iwarp".into())]
    {
        assert_answers(answers, &output_of(lab, &format!("./conformance {address}")));
        let on_soft = format!("./btl-verbs soft --fabric '{fabric}' -- ./conformance 198.18.0.1");
        assert_answers(answers, &output_of(lab, &on_soft));
    }
}

fn ptrace_scope_is_respected(lab: &mut Lab) {
    // The checkout may lie where only its owner can go.
    output_of(lab, "mkdir -m 1777 /dev/shm/soft && cp btl-verbs *.so /dev/shm/soft");
    let under_scope = |scope: u8, script: &str| {
        format!(
            "echo {scope} >/proc/sys/kernel/yama/ptrace_scope && cd /dev/shm/soft && \
             TMPDIR=$PWD {AS_NOBODY} ./btl-verbs soft -- sh -c '{script}'"
        )
    };
    // Neither is the other's ancestor, so only `PR_SET_PTRACER` lets the server read and write the client.
    let siblings = "rping -s -C 3 -a 198.18.0.1 & until rping -c -C 3 -V -v -a 198.18.0.1; \
        do kill -0 $! || exit; done; wait $!";
    assert!(output_of(lab, &under_scope(1, siblings)).contains("rdma-ping-2"));

    // Several tries, because the check races with the start of the process that it probes.
    let tries =
        format!("for try in $(seq 30); do ({}) && exit; done; exit 1", under_scope(2, "echo started"));
    let (status, output, errors) = run(lab, &tries);
    assert!(
        status != 0 && output.is_empty() && errors.contains("ptrace_scope to 0 or 1"),
        "{output}{errors}"
    );
}
