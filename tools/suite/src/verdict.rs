//! Whether a finished job did what its case expects.

use serde_json::Value;

use crate::case::{Case, Ending, Program};

const OURS: &str = "btl_verbs:";
const STATISTICS: &str = "btl_verbs: stats ";
/// What `timeout` exits with after SIGTERM and after SIGKILL.
const TIMED_OUT: [u8; 2] = [124, KILLED];
const KILLED: u8 = 137;
const SEGMENTATION_FAULT: u8 = 139;
/// A job that is expected to fail must not do so in these ways.
const CRASHES: [&str; 4] = ["Segmentation fault", "Bus error", "panicked at", "double free"];

/// The soft adapter's counts, summed over a job's processes.
#[derive(Default)]
pub struct DeviceReport {
    pub faults: u64,
    /// The most bytes that any one process had registered.
    pub most_registered: u64,
    pub path_queries: u64,
    misuses: u64,
    leaks: u64,
}

impl DeviceReport {
    pub fn parse(json: &str) -> serde_json::Result<Self> {
        let processes: Vec<Value> = serde_json::from_str(json)?;
        let counts = |key| processes.iter().filter_map(move |process| process[key].as_u64());
        let most_registered = counts("peak_registered_bytes").max().unwrap_or(0);
        let leaked = processes.iter().filter_map(|process| process["leaked"].as_object());
        let leaks = leaked.flat_map(|kinds| kinds.values()).filter_map(Value::as_u64).sum();
        let [faults, path_queries, misuses] =
            ["faults", "path_queries", "misuses"].map(|key| counts(key).sum());
        Ok(Self { faults, most_registered, path_queries, misuses, leaks })
    }
}

pub struct Finished {
    pub status: u8,
    /// Whether it ran for its whole time limit.
    pub late: bool,
    pub output: String,
    pub device: DeviceReport,
}

impl Finished {
    pub fn timed_out(&self) -> bool {
        self.late && TIMED_OUT.contains(&self.status)
    }

    /// Whether mpirun itself ignored SIGTERM or crashed. Ranks that hang or crash do neither to it.
    pub fn broke_its_launcher(&self) -> bool {
        match self.status {
            KILLED => self.late,
            SEGMENTATION_FAULT => !self.output.contains("exited on signal"),
            _ => false,
        }
    }
}

/// The first thing that is wrong, if any.
pub fn fault(case: &Case, job: &Finished) -> Option<String> {
    wrong_ending(case, job)
        .or_else(|| wrong_output(case, job))
        .or_else(|| wrong_use_of_device(case, job))
        .or_else(|| wrong_messages(case, job))
        .or_else(|| missing_traffic(case, job))
}

fn wrong_ending(case: &Case, job: &Finished) -> Option<String> {
    match (case.ending, job.status) {
        _ if job.timed_out() => Some(format!("no end within {} s", case.limit.as_secs())),
        (Ending::Success, 1..) | (Ending::Failure, 0) => Some(format!("exit status {}", job.status)),
        _ => None,
    }
}

fn wrong_output(case: &Case, job: &Finished) -> Option<String> {
    if let Some(text) = case.output.iter().find(|text| !job.output.contains(*text)) {
        return Some(format!("the output lacks {text:?}"));
    }
    let mut forbidden = case.forbidden.iter().map(String::as_str).chain(CRASHES);
    forbidden.find(|text| job.output.contains(text)).map(|text| format!("the output contains {text:?}"))
}

fn wrong_use_of_device(case: &Case, job: &Finished) -> Option<String> {
    match job.device {
        _ if !case.ours => None,
        DeviceReport { misuses: count @ 1.., .. } => Some(format!("{count} verbs calls were misused")),
        DeviceReport { leaks: count @ 1.., .. }
            if job.status == 0 || matches!(case.program, Program::Drill) =>
        {
            Some(format!("{count} verbs resources were left"))
        }
        DeviceReport { faults: 0, .. } if case.must_be_struck => Some("the fault never struck".to_owned()),
        _ => None,
    }
}

/// A message may go on in further lines, up to an empty one or one that Open MPI begins.
fn messages_in(output: &str) -> Vec<String> {
    let goes_on = |line: &&str| !(line.is_empty() || line.contains(OURS) || line.starts_with(['[', '-']));
    let lines: Vec<_> = output.lines().collect();
    let starts = (0..lines.len()).filter(|&index| lines[index].contains(OURS));
    starts
        .map(|start| {
            lines[start..=start + lines[start + 1..].iter().copied().take_while(goes_on).count()].join("\n")
        })
        .collect()
}

fn wrong_messages(case: &Case, job: &Finished) -> Option<String> {
    let mut messages = messages_in(&job.output);
    messages.retain(|message| !(case.statistics && message.contains(STATISTICS)));
    match case.ending {
        // A fault that is survived may be worth a warning.
        Ending::Either if job.status == 0 => return None,
        Ending::Either if messages.is_empty() => return Some("it failed with no message of ours".to_owned()),
        Ending::Either if case.messages.is_empty() => return None,
        _ => {}
    }
    for text in &case.messages {
        let count = messages.iter().filter(|line| line.contains(text)).count();
        if !(1..=case.most_repeats.unwrap_or(case.ranks)).contains(&count) {
            return Some(format!("{count} messages of ours contain {text:?}"));
        }
    }
    let unexpected = messages.iter().find(|line| !case.messages.iter().any(|text| line.contains(text)));
    unexpected.filter(|_| !case.may_warn).map(|line| format!("an unexpected message: {line}"))
}

fn missing_traffic(case: &Case, job: &Finished) -> Option<String> {
    let busy = |line: &&str| counter(line, "messages_sent") > 0 && counter(line, "messages_received") > 0;
    let busy_ranks = job.output.lines().filter(|line| line.contains(STATISTICS)).filter(busy).count();
    (case.statistics && busy_ranks < case.ranks)
        .then(|| format!("only {busy_ranks} of {} ranks report traffic over verbs", case.ranks))
}

fn counter(line: &str, name: &str) -> u64 {
    let mut pairs = line.split_whitespace().filter_map(|pair| pair.split_once('='));
    pairs.find(|(key, _)| *key == name).and_then(|(_, value)| value.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(case: &Case, status: u8, output: &str) -> bool {
        passes_on(case, status, output, "[]")
    }

    fn passes_on(case: &Case, status: u8, output: &str, report: &str) -> bool {
        let device = DeviceReport::parse(report).unwrap();
        fault(case, &Finished { status, late: status == 124, output: output.to_owned(), device }).is_none()
    }

    #[test]
    fn ranks_that_hang_or_crash_are_not_blamed_on_the_launcher() {
        let broke = |status, late, output: &str| {
            Finished { status, late, output: output.to_owned(), device: DeviceReport::default() }
                .broke_its_launcher()
        };
        assert!(broke(137, true, "") && broke(139, false, "btl_verbs: lost the connection"));
        assert!(
            !broke(124, true, "")
                && !broke(137, false, "")
                && !broke(139, false, "rank 1 exited on signal 11")
        );
    }

    #[test]
    fn a_job_that_may_fail_must_say_why_and_keep_its_bytes_right() {
        let case = Case::checks("name", "program").may_fail();
        assert!(passes(&case, 0, ""));
        assert!(passes(&case, 1, "btl_verbs: the port is down\n"));
        assert!(!passes(&case, 1, ""));
        assert!(!passes(&case, 1, "btl_verbs: the port is down\nFAILED traffic on rank 0: wrong word\n"));
        assert!(!passes(&case, 139, "btl_verbs: the port is down\nSignal: Segmentation fault (11)\n"));
    }

    #[test]
    fn a_fault_must_strike_and_leave_nothing() {
        let case = Case::checks("name", "program").fault("keys");
        assert!(passes_on(&case, 0, "", r#"[{"faults": 0}, {"faults": 1, "leaked": {}}]"#));
        assert!(!passes_on(&case, 0, "", r#"[{"faults": 0}]"#));
        assert!(!passes_on(&case, 0, "", r#"[{"faults": 1, "leaked": {"qp": 1}}]"#));
        assert!(!passes_on(&case, 0, "", r#"[{"faults": 1, "misuses": 1}]"#));
    }

    #[test]
    fn a_plain_case_must_exit_0_in_silence() {
        let case = Case::checks("name", "program");
        assert!(passes(&case, 0, "ok\n"));
        assert!(!passes(&case, 1, "ok\n"));
        assert!(!passes(&case, 0, "[h1:7] btl_verbs: a warning\n"));
    }

    #[test]
    fn a_hang_is_not_the_expected_failure() {
        let case = Case::checks("name", "program").expect_failure();
        assert!(passes(&case, 1, ""));
        assert!(!passes(&case, 124, ""));
        assert!(!passes(&case, 0, ""));
    }

    #[test]
    fn an_expected_message_comes_at_most_once_a_rank_and_alone() {
        let case = Case::checks("name", "program").expect_message("no device");
        let message = "btl_verbs: no device\n";
        assert!(passes(&case, 0, message));
        assert!(!passes(&case, 0, ""));
        assert!(passes(&case, 0, "btl_verbs: cannot run.\nThere is no device.\n"));
        assert!(!passes(&case, 0, "btl_verbs: cannot run.\n[h1:7] no device\n"));
        assert!(!passes(&case, 0, &message.repeat(3)));
        assert!(!passes(&case, 0, &format!("{message}btl_verbs: more\n")));
    }

    #[test]
    fn every_rank_of_a_foreign_program_must_report_traffic() {
        let case = Case::foreign("name", "program");
        let busy = "btl_verbs: stats host=h messages_sent=3 messages_received=4\n";
        let idle = "btl_verbs: stats host=h messages_sent=0 messages_received=0\n";
        assert!(passes(&case, 0, &busy.repeat(2)));
        assert!(!passes(&case, 0, &format!("{busy}{idle}")));
    }
}
