//! What each process did, and what it left undestroyed.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::Serialize;

use crate::shared::{Counter, Kind, Process};

#[derive(Debug, Serialize)]
pub struct ProcessReport {
    pub pid: i32,
    pub name: String,
    #[serde(flatten)]
    pub counters: BTreeMap<&'static str, u64>,
    pub leaked: BTreeMap<&'static str, u64>,
}

impl ProcessReport {
    pub(super) fn of(process: &Process) -> Self {
        let read = |names: &'static [&'static str], counts: &[AtomicU64]| -> BTreeMap<_, _> {
            names.iter().zip(counts).map(|(&name, count)| (name, count.load(Relaxed))).collect()
        };
        let mut leaked = read(Kind::NAMES, &process.live);
        leaked.retain(|_, count| *count > 0);
        Self {
            pid: process.pid.load(Relaxed),
            name: String::from_utf8_lossy(&*process.name.lock()).trim_end_matches('\0').to_owned(),
            counters: read(Counter::NAMES, &process.counters.0),
            leaked,
        }
    }

    /// One line on the process's leaks and misuses, if it has any.
    pub fn complaint(&self) -> Option<String> {
        let mut faults: Vec<_> =
            self.leaked.iter().map(|(kind, count)| format!("left {count} {kind}")).collect();
        match self.counters[Counter::Misuses.name()] {
            0 => {}
            count => faults.push(format!("misused {count} calls")),
        }
        (!faults.is_empty()).then(|| format!("{:?} (pid {}) {}", self.name, self.pid, faults.join(", ")))
    }
}

pub fn to_json(reports: &[ProcessReport]) -> serde_json::Result<String> {
    serde_json::to_string_pretty(reports)
}
