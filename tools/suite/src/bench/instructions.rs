//! Instruction counts of the workloads in `c-tests/mpi/instructions.c`, from Callgrind.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::callgrind::{self, Costs};
use crate::case::Case;

/// Runs the command under Callgrind if its rank is below `$0`. The other ranks poll during `MPI_Init`, and would
/// starve it at equal priority.
const WRAPPER: &str = r#"[ "$OMPI_COMM_WORLD_RANK" -lt "$0" ] || exec nice -n 10 "$@"
exec valgrind --quiet --tool=callgrind --instr-atstart=no --fair-sched=yes --compress-strings=no \
    --callgrind-out-file="dump.$OMPI_COMM_WORLD_RANK" "$@""#;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Workload {
    Single,
    Burst,
    Idle,
    IdleConnected,
}

impl Workload {
    const ALL: [Self; 4] = [Self::Single, Self::Burst, Self::Idle, Self::IdleConnected];

    /// Its name in `instructions.c`.
    fn argument(self) -> &'static str {
        match self {
            Self::Single => "single",
            Self::Burst => "burst",
            Self::Idle => "idle",
            Self::IdleConnected => "idle-connected",
        }
    }

    pub fn description(self) -> &'static str {
        match self {
            Self::Single => "single message",
            Self::Burst => "message of a burst",
            Self::Idle => "idle progress call with no connection",
            Self::IdleConnected => "idle progress call with 64 connections",
        }
    }

    pub fn sends_messages(self) -> bool {
        matches!(self, Self::Single | Self::Burst)
    }
}

/// Means for one operation, summed over the profiled ranks. [`Costs`] defines them.
pub struct Counts {
    pub transport: f64,
    pub whole_call: f64,
    pub below_entry_points: f64,
    pub progress_calls: f64,
}

fn create_case(name: &str, workloads: &[Workload], profiled_rank_count: usize) -> Case {
    let mut case = Case::foreign(name, "c-tests/instructions");
    case.words.extend(workloads.iter().map(|workload| workload.argument().to_owned()));
    case.wrapper = ["sh", "-c", WRAPPER, &profiled_rank_count.to_string()].map(String::from).to_vec();
    case.analyze(format_figures)
}

pub fn create_pair_case(name: &str) -> Case {
    // `Idle` comes before the first message, which connects.
    create_case(name, &[Workload::Idle, Workload::Burst, Workload::Single], 2)
}

pub fn create_connected_case(name: &str) -> Case {
    // Loading the other components in 65 ranks takes seconds.
    create_case(name, &[Workload::IdleConnected], 1)
        .ranks(65)
        .mca("osc", "rdma")
        .mca("coll", "basic,libnbc,self")
}

/// Reads the dumps of `case` in `directory`, and renames each to `callgrind.WORKLOAD.RANK`.
pub fn collect_counts(case: &Case, directory: &Path) -> Result<BTreeMap<Workload, Counts>> {
    let mut totals = BTreeMap::<_, (Costs, f64)>::new();
    for entry in fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()? {
        let file_name = entry.file_name().to_string_lossy().into_owned();
        let ["dump", rank, ..] = file_name.split('.').collect::<Vec<_>>()[..] else { continue };
        let profile = fs::read_to_string(entry.path())?;
        fs::remove_file(entry.path())?;
        let Some(trigger) = callgrind::find_trigger(&profile) else { continue };
        let (workload, operation_count) = parse_trigger(trigger)
            .with_context(|| format!("{file_name} has the unknown trigger {trigger:?}"))?;
        totals.entry(workload).or_insert((Costs::default(), operation_count)).0 +=
            callgrind::sum_costs(&profile);
        let output_path = directory.join(format!("callgrind.{}.{rank}", workload.argument()));
        fs::write(output_path, callgrind::remove_summary(&profile))?;
    }
    let expected_count = case.words.len() - 1;
    ensure!(
        totals.len() == expected_count,
        "Callgrind dumped {} of {expected_count} workloads",
        totals.len()
    );
    let compute_means = |(workload, (costs, operation_count)): (Workload, (Costs, f64))| {
        ensure!(
            costs.whole_call > 0 && (costs.transport > 0 || !workload.sends_messages()),
            "the profile of `{}` has no instruction in a known transport library",
            workload.argument()
        );
        let counts = Counts {
            transport: costs.transport as f64 / operation_count,
            whole_call: costs.whole_call as f64 / operation_count,
            below_entry_points: costs.below_entry_points as f64 / operation_count,
            progress_calls: costs.progress_call_count as f64 / operation_count,
        };
        Ok((workload, counts))
    };
    totals.into_iter().map(compute_means).collect()
}

fn parse_trigger(trigger: &str) -> Option<(Workload, f64)> {
    let (argument, operation_count) = trigger.split_once(' ')?;
    let workload = Workload::ALL.into_iter().find(|workload| workload.argument() == argument)?;
    Some((workload, operation_count.parse().ok()?))
}

/// Returns lines for [`super::figures::Figures::add`].
fn format_figures(case: &Case, directory: &Path) -> Result<String> {
    // Under pml/verbs the library also matches messages, which no other transport's count includes.
    let pml = case.environment.get(&None).and_then(|variables| variables.get("OMPI_MCA_pml"));
    let has_separate_transport = pml.is_none_or(|pml| pml != "verbs");
    let mut text = String::new();
    for (workload, counts) in collect_counts(case, directory)? {
        let (name, size) = (workload.description(), if workload.sends_messages() { 8 } else { 0 });
        if has_separate_transport || !workload.sends_messages() {
            writeln!(text, "{name}: transport, {size} B: {} instructions", counts.transport)?;
        }
        if workload.sends_messages() {
            let count = counts.below_entry_points;
            writeln!(text, "{name}: below the MPI entry points, {size} B: {count} instructions")?;
            writeln!(text, "{name}: whole MPI calls, {size} B: {} instructions", counts.whole_call)?;
        }
    }
    Ok(text)
}
