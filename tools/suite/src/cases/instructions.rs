//! Upper limits on the instructions that the library runs on its fast paths. Counts do not depend on machine load.

use std::path::Path;

use anyhow::{Result, ensure};

use crate::bench::instructions::{self, Workload};
use crate::case::Case;
use crate::target::{Host, Target};

/// Instructions below the MPI entry points for one blocking send of 8 bytes and its receive, under pml/verbs.
const PML_LIMIT: u32 = 410;

/// Instructions in the library for each operation, under ob1 on x86-64.
const fn get_limit(workload: Workload) -> u32 {
    match workload {
        Workload::Single => 340,
        Workload::Burst => 266,
        Workload::Idle => 20,
        Workload::IdleConnected => 80,
    }
}

pub fn cases(target: &Target) -> Vec<Case> {
    let applies = target.is_default_fabric() && target.host == Host::V4 && cfg!(target_arch = "x86_64");
    [
        instructions::create_pair_case("instructions/2-ranks").mca("pml", "ob1").analyze(check_limits),
        instructions::create_connected_case("instructions/64-connections")
            .mca("pml", "ob1")
            .analyze(check_limits),
        instructions::create_pair_case("instructions/pml-verbs").mca("pml", "verbs").analyze(check_pml_limit),
    ]
    .map(|case| case.when(applies))
    .to_vec()
}

fn check_pml_limit(case: &Case, directory: &Path) -> Result<String> {
    let count =
        instructions::collect_counts(case, directory)?[&Workload::Single].below_entry_points.round() as u32;
    let report = format!("single message: {count} instructions below the MPI entry points");
    ensure!(count <= PML_LIMIT, "{report}, EXCEEDS the limit of {PML_LIMIT}");
    Ok(format!("{report}, limit {PML_LIMIT}"))
}

fn check_limits(case: &Case, directory: &Path) -> Result<String> {
    let (mut lines, mut is_within_limits) = (Vec::new(), true);
    for (workload, counts) in instructions::collect_counts(case, directory)? {
        let (count, limit) = (counts.transport.round() as u32, get_limit(workload));
        is_within_limits &= count <= limit;
        let relation = if count <= limit { "limit" } else { "EXCEEDS the limit of" };
        let mut line = format!("{}: {count} instructions, {relation} {limit}", workload.description());
        if workload == Workload::Single {
            line += &format!(" ({:.2} progress calls for each message)", counts.progress_calls);
        }
        lines.push(line);
    }
    let report = lines.join("\n");
    ensure!(is_within_limits, "{report}");
    Ok(report)
}
