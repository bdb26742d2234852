//! The soft adapter, used from outside through `btl-verbs soft`.

mod behaviour;
mod drivers;
mod faults;
mod harness;
mod launcher;
mod profiles;
mod routes;
mod stock;

use std::process::Command;

use serde_json::Value;

fn program(name: &str) -> String {
    harness::PROGRAMS.join(name).display().to_string()
}

struct Run {
    status: i32,
    output: String,
    errors: String,
    processes: Vec<Value>,
}

impl Run {
    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.status, 0, "{}{}", self.output, self.errors);
        self
    }

    #[track_caller]
    fn prints(self, text: &str) -> Self {
        assert!(self.output.contains(text), "{text:?} is not in:\n{}{}", self.output, self.errors);
        self
    }

    #[track_caller]
    fn fails_with(self, text: &str) -> Self {
        assert!(self.status != 0 && self.errors.contains(text), "{}: {}", self.status, self.errors);
        self
    }

    fn total(&self, counter: &str) -> u64 {
        self.processes.iter().map(|process| process[counter].as_u64().unwrap()).sum()
    }
}

fn soft(options: &[&str], command: &[&str]) -> Run {
    let report = tempfile::NamedTempFile::new().unwrap();
    let mut launcher = Command::new("timeout");
    launcher.args(["--kill-after=5", "120", &program("btl-verbs"), "soft", "--report"]).arg(report.path());
    let ended = launcher.args(options).arg("--").args(command).output().unwrap();
    Run {
        status: ended.status.code().unwrap_or(-1),
        output: String::from_utf8_lossy_owned(ended.stdout),
        errors: String::from_utf8_lossy_owned(ended.stderr),
        processes: serde_json::from_reader(report).unwrap_or_default(),
    }
}

/// Runs `command` under `--strict` on the fabric that `text` describes.
fn run_on_fabric(text: &str, command: &[&str]) -> Run {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    soft(&["--strict", "--fabric", file.path().to_str().unwrap()], command)
}

/// Plays one of `scenarios.c`, which must end well and leave nothing.
#[track_caller]
fn scenario(options: &[&str], variables: &[&str], name: &str) -> Run {
    let scenarios = program("scenarios");
    let command = [&["env"], variables, &[&scenarios, name]].concat();
    soft(&[options, &["--strict"]].concat(), &command).succeeds()
}
