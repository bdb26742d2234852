//! Prints a command's result, for people or for scripts.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;
use tabwriter::TabWriter;

/// Tabs in its text separate columns.
pub trait Report: Display + Serialize {
    fn is_good(&self) -> bool;
}

pub fn print(report: &impl Report, json: bool) -> Result<ExitCode> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { aligned(report)? };
    let mut out = io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(if report.is_good() { ExitCode::SUCCESS } else { ExitCode::FAILURE }),
    }
}

pub fn aligned(text: &impl Display) -> Result<String> {
    let mut table = TabWriter::new(Vec::new());
    write!(table, "{text}")?;
    Ok(String::from_utf8(table.into_inner()?)?)
}

/// Ascending port numbers, with runs shortened: `1-4,7`.
pub fn ranges(ports: &[u8]) -> String {
    if ports.is_empty() {
        return "-".to_owned();
    }
    let runs = ports.chunk_by(|before, after| before.checked_add(1) == Some(*after)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
