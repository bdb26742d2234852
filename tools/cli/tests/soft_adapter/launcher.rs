//! `btl-verbs soft` itself.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use crate::{program, soft};

#[test]
fn passes_on_the_status_and_refuses_bad_input() {
    assert_eq!(soft(&[], &["sh", "-c", "exit 7"]).status, 7);
    assert_eq!(soft(&[], &["sh", "-c", "kill -9 $$"]).status, 137);
    soft(&[], &["no-such-program"]).fails_with("cannot run \"no-such-program\"");
    soft(&["--fabric", "omnipath"], &["true"]).fails_with("ib, roce, iwarp and dual");
    soft(&["--fabric", "/dev/zero"], &["true"]).fails_with("1 MiB at most");
    soft(&["--fault", "do='fail', on='ibv_reg'"], &["true"]).fails_with("\"ibv_reg\" is unknown");
}

#[test]
fn two_fabrics_do_not_meet() {
    let client = "rping -c -a 198.18.0.1 -C 1";
    let script = format!(
        "rping -s -P -a 198.18.0.1 & until {client}; do sleep 0.1; done
         env -u LD_PRELOAD \"$0\" soft -- {client}; echo status $?; {client}; kill $!"
    );
    let run = soft(&[], &["sh", "-c", &script, &program("btl-verbs")]).succeeds().prints("status 255");
    assert_eq!(run.total("connections"), 4);
}

#[test]
fn is_private_and_leaves_nothing_when_killed() {
    let scratch = tempfile::tempdir().unwrap();
    let mut launcher = Command::new(program("btl-verbs"));
    launcher.args(["soft", "--", "sh", "-c", "echo $BTL_VERBS_SOFT_MEMORY; exec sleep 120"]);
    let mut launcher = launcher.env("TMPDIR", scratch.path()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
    let memory = lines.next().unwrap().unwrap();
    let left = || Vec::from_iter(fs::read_dir(scratch.path()).unwrap().map(|entry| entry.unwrap().path()));
    for path in [Path::new(&memory), &left()[0]] {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o077, 0, "{path:?}");
    }

    launcher.kill().unwrap();
    launcher.wait().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    assert!(lines.next().is_none());
    while !left().is_empty() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(10));
    }
    assert!(Instant::now() < deadline, "the command or {:?} outlived the launcher", left());
}
