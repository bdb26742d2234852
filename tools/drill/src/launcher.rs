//! Starts the ranks, and passes lines between them. When one fails, it closes the others' input.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};
use serde::{Serialize, de::DeserializeOwned};

/// Open MPI's, so that a fault picks its rank in one way for both kinds of job.
pub const RANK_VARIABLE: &str = "OMPI_COMM_WORLD_RANK";
/// A rank's last line, when a fault has ended its work.
const ABORT: &str = "abort";

enum Report {
    Line(usize, String),
    Failure,
}

/// Returns whether every rank completed.
pub fn run(ranks: usize) -> Result<bool> {
    let (report, reports) = mpsc::channel();
    let (mut inputs, mut watchers) = (Vec::new(), Vec::new());
    for rank in 0..ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).env(RANK_VARIABLE, rank.to_string());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        inputs.extend(child.stdin.take());
        let (output, report) = (BufReader::new(child.stdout.take().expect("it is piped")), report.clone());
        watchers.push(thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                let _ = report.send(if line == ABORT { Report::Failure } else { Report::Line(rank, line) });
            }
            let status = child.wait().expect("it is our child");
            if !status.success() {
                let _ = report.send(Report::Failure);
            }
            status
        }));
    }
    drop(report);

    let mut lines = vec![String::new(); ranks];
    while let Ok(Report::Line(rank, line)) = reports.recv() {
        lines[rank] = line;
        if lines.iter().all(|line| !line.is_empty()) {
            let all = format!("[{}]\n", lines.join(","));
            // A rank that has gone is reported by its watcher.
            inputs.iter_mut().for_each(|input| drop(input.write_all(all.as_bytes())));
            lines.fill(String::new());
        }
    }
    drop(inputs);
    watchers.into_iter().try_fold(true, |completed, watcher| {
        let status = watcher.join().expect("a watcher does not panic");
        ensure!(matches!(status.code(), Some(0 | 1)), "a rank ended with {status}");
        Ok(completed && status.success())
    })
}

/// The job is ending, because of a fault that some rank has reported.
#[derive(Debug)]
pub struct Aborted;

impl std::fmt::Display for Aborted {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("the job was aborted")
    }
}

impl std::error::Error for Aborted {}

/// A rank's line to the launcher.
pub struct Launcher(Receiver<String>);

impl Launcher {
    pub fn attach() -> Self {
        let (line, lines) = mpsc::sync_channel(1);
        thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|text| line.send(text)));
        Self(lines)
    }

    /// Waits for every rank, and returns the value of each.
    pub fn gather<T: Serialize + DeserializeOwned>(&self, value: &T) -> Result<Vec<T>> {
        println!("{}", serde_json::to_string(value)?);
        serde_json::from_str(&self.0.recv().map_err(|_| Aborted)?).context("the ranks are out of step")
    }

    pub fn meet(&self) -> Result<()> {
        self.gather(&()).map(drop)
    }

    pub fn pause(&self, time: Duration) -> Result<(), Aborted> {
        match self.0.recv_timeout(time) {
            Err(RecvTimeoutError::Timeout) => Ok(()),
            _ => Err(Aborted),
        }
    }

    pub fn abort(&self) -> Aborted {
        println!("{ABORT}");
        Aborted
    }
}
