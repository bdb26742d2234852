//! Runs each part of the benchmark over each transport, in an order that is fair on a machine of changing speed.

use std::process;

use anyhow::{Result, anyhow};

use super::figures::Figures;
use super::judged;
use super::peers::{Peer, Role};
use crate::case::{Case, Program, Tier};
use crate::job::Launch;
use crate::runner::{Choice, Runner};
use crate::verdict::Finished;

pub fn run(
    runner: &mut Runner,
    choice: &Choice,
    peers: &[Peer],
    parts: &[Case],
    rounds: u32,
) -> Result<Figures> {
    let mut figures = Figures {
        place: choice.on.to_string(),
        peers: peers.iter().map(|peer| (peer.name, peer.role)).collect(),
        notes: peers.iter().filter_map(|peer| peer.note).collect(),
        ..Figures::default()
    };
    // Guests cache what they have read, so everything is built before they boot.
    let launch =
        |peer: &Peer| Launch::new(&Choice { host: peer.host.or(choice.host), ..choice.clone() }, Tier::Quick);
    let launches: Vec<_> = peers.iter().map(launch).collect();
    for round in 1..=rounds {
        for part in parts.iter().filter(|part| round == 1 || is_timed(part)) {
            let mut groups = vec![Vec::new()];
            for (peer, launch) in peers.iter().zip(&launches) {
                let Some(case) = peer.adapt(part).filter(|_| !figures.has_failed(peer.name, &part.name))
                else {
                    continue;
                };
                match launch {
                    Ok(launch) if takes_turns(&case) => groups[0].push((peer, launch, case)),
                    Ok(launch) => groups.push(vec![(peer, launch, case)]),
                    Err(error) => figures.add_failure(peer.name, &part.name, error),
                }
            }
            // The job that allocates first gets the most scattered pages, which slows large copies by a tenth or more.
            let shift = groups[0].len() * (round - 1) as usize / rounds as usize;
            groups[0].rotate_right(shift);
            for group in groups.iter().filter(|group| !group.is_empty()) {
                let names: Vec<_> = group.iter().map(|(peer, ..)| peer.name).collect();
                eprintln!("round {round} of {rounds}: {} over {}", part.name, names.join("; "));
                let mut outputs = run_group(runner, group);
                // One crash must not cost a rival its place in the comparison. Ours gets no second chance.
                let failed = |matches: fn(Role) -> bool| {
                    group.iter().zip(&outputs).any(|(job, output)| matches(job.0.role) && output.is_err())
                };
                if failed(|role| role == Role::Rival) && !failed(Role::is_ours) {
                    eprintln!("a rival has failed, so once more");
                    outputs = run_group(runner, group);
                }
                for (peer, output) in names.into_iter().zip(outputs) {
                    match output {
                        Ok(output) => figures.add(peer, &output),
                        Err(error) => figures.add_failure(peer, &part.name, &error),
                    }
                }
            }
        }
    }
    figures.remove_unused_peers();
    Ok(figures)
}

/// Instruction counts and the memory of many ranks are the same in every round.
fn is_timed(part: &Case) -> bool {
    part.analysis.is_none() && part.ranks == 2
}

/// `c-tests/mpi/turns.h` says how.
fn takes_turns(case: &Case) -> bool {
    matches!(case.program, Program::Checks) && case.words[0] == "speed"
}

/// Returns the lines of figures that each job gave.
fn run_group(runner: &mut Runner, group: &[(&Peer, &Launch, Case)]) -> Vec<Result<String>> {
    let mut jobs = Vec::new();
    for (position, (peer, launch, part)) in group.iter().enumerate() {
        let (name, limit) = (format!("bench {} {}", part.name, peer.name), part.limit * group.len() as u32);
        let turns = format!("{position} {} /btl-verbs-turns.{}", group.len(), process::id());
        let mut case = Case { name, limit, ..part.clone() }.env(None, "TURNS", &turns);
        // A software device needs the core on which a rank would spin.
        if !case.ours && launch.target.is_lab() {
            case = case.mca("mpi_yield_when_idle", "1");
        }
        jobs.push((*launch, case));
    }
    let finished = runner
        .run_together(&jobs)
        .unwrap_or_else(|error| jobs.iter().map(|_| Err(anyhow!("{error:#}"))).collect());
    let output = |((_, case), job): (&(_, Case), Result<Finished>)| {
        let job = judged(case, job?)?;
        match case.analysis {
            Some(analyze) => analyze(case, &runner.directory_named(&case.name)),
            None => Ok(with_registered_memory(case, job)),
        }
    };
    jobs.iter().zip(finished).map(output).collect()
}

/// The soft adapter pins nothing, so its count of registered bytes stands in for the kernel's.
fn with_registered_memory(case: &Case, job: Finished) -> String {
    match job.device.most_registered >> 10 {
        kib @ 1.. if case.words[0].ends_with("start_up") => {
            format!("{}\nregistered memory of {} ranks, 8 B: {kib} KiB", job.output, case.ranks)
        }
        _ => job.output,
    }
}
