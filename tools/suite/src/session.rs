//! Goes through the chosen cases, and tells how each ended.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;

use crate::case::{Case, Jobs, SOAK_TIMEOUT_FACTOR, Tier};
use crate::runner::{Choice, Runner};
use crate::target::{Pml, Target};
use crate::verdict::{self, Finished};
use crate::{cases, mpich};

/// Of a long output, this many lines are shown from each end.
const LINES_SHOWN: usize = 15;

/// The cases of one target, up to a tier.
pub struct Run {
    choice: Choice,
    pml: Pml,
    tier: Tier,
    /// Leaves out the cases that do not depend on `pml`, which another run has.
    is_repetition: bool,
}

impl Run {
    /// One run for each PML. Only the first has the cases that do not depend on the PML.
    pub fn for_each_pml(choice: &Choice, tiers: impl IntoIterator<Item = (Pml, Tier)>) -> Vec<Self> {
        let create =
            |(index, (pml, tier))| Self { choice: choice.clone(), pml, tier, is_repetition: index > 0 };
        tiers.into_iter().enumerate().map(create).collect()
    }
}

#[derive(clap::Args)]
pub struct Options {
    /// Use this BTL, such as tcp, in the place of ours, to see whether a failure is ours
    #[arg(long, value_name = "BTL")]
    reference: Option<String>,
    /// End a case that repeats its job after this many rounds
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,
    /// End each job after this time, instead of after its case's timeout
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    timeout: Option<u64>,
    /// Show the output of jobs that pass, too
    #[arg(long, short)]
    verbose: bool,
    /// Name the cases without running them
    #[arg(long)]
    list: bool,
    /// Leave out the cases whose names contain this
    #[arg(long, value_name = "TEXT")]
    skip: Vec<String>,
    /// Run only the cases whose names contain one of these
    filter: Vec<String>,
}

impl Options {
    fn selects(&self, case: &Case) -> bool {
        let matches = |texts: &[String]| texts.iter().any(|text| case.name.contains(text));
        (self.filter.is_empty() || matches(&self.filter)) && !matches(&self.skip)
    }

    /// MPICH's tests must be built before they can be listed, so only a filter that starts with their prefix finds them.
    fn selects_mpich(&self, target: &Target) -> bool {
        let is_default = self.filter.is_empty() && target.is_default_fabric() && target.pml == Pml::Verbs;
        (is_default || self.filter.iter().any(|text| text.starts_with(mpich::PREFIX)))
            && !self.skip.iter().any(|text| text.trim_end_matches('/') == mpich::PREFIX)
            && target.release().is_some()
    }
}

/// What a case's jobs came to, with the name and output of the last one or of the one that was wrong.
#[derive(Default)]
struct Outcome {
    jobs: u32,
    struck: u32,
    ended_in_error: u32,
    is_final: bool,
    fault: Option<String>,
    name: String,
    output: String,
}

impl Outcome {
    fn add(&mut self, case: &Case, job: Result<Finished>) {
        if self.fault.is_some() {
            return;
        }
        (self.jobs, self.name) = (self.jobs + 1, case.name.clone());
        (self.fault, self.output) = match job {
            Ok(job) => {
                self.struck += u32::from(job.device.faults > 0);
                self.ended_in_error += u32::from(job.status != 0);
                self.is_final |= matches!(case.jobs, Jobs::Sweep(_)) && job.device.faults == 0;
                (verdict::fault(case, &job), job.output)
            }
            Err(error) => (Some(format!("{error:#}")), String::new()),
        };
        self.is_final |= self.fault.is_some();
    }
}

pub fn run(runs: &[Run], options: &Options) -> Result<ExitCode> {
    let (mut total, mut failed) = (0, Vec::new());
    for Run { choice, pml, tier, is_repetition } in runs {
        let mut runner = Runner::new(choice, *tier)?.with_pml(*pml);
        runner.launch.reference.clone_from(&options.reference);
        let mut cases = cases::for_target(&runner.launch.target);
        if *tier == Tier::Soak && options.selects_mpich(&runner.launch.target) {
            cases.extend(mpich::list_cases(&runner.launch)?);
        }
        cases.retain(|case| case.tier <= *tier && options.selects(case));
        cases.retain(|case| case.uses_target_pml || !is_repetition);
        total += cases.len();
        let place =
            format!("{}, Open MPI {}, pml/{}", choice.on, runner.launch.installation.name, pml.name());
        println!("== {place}: {} cases", cases.len());
        if options.list {
            cases.iter().for_each(|case| println!("{}", case.name));
            continue;
        }
        runner.fetch_for(&cases)?;
        for mut case in cases {
            if options.reference.is_some() {
                case = case.not_ours();
            }
            case.limit *= if *tier == Tier::Soak { SOAK_TIMEOUT_FACTOR } else { 1 };
            case.limit = options.timeout.map_or(case.limit, Duration::from_secs);
            if !passes(&mut runner, &case, options) {
                failed.push(format!("{} on {place}", case.name));
            }
        }
    }
    ensure!(total > 0, "no case matches; --list names them, and --soak adds the slow ones");
    if !options.list {
        failed.iter().for_each(|name| println!("failed: {name}"));
        println!("{} passed, {} failed", total - failed.len(), failed.len());
    }
    Ok(ExitCode::from(u8::from(!failed.is_empty())))
}

fn passes(runner: &mut Runner, case: &Case, options: &Options) -> bool {
    let started = Instant::now();
    let Outcome { jobs, struck, ended_in_error, mut fault, name, mut output, .. } =
        run_jobs(runner, case, options.rounds.unwrap_or(u32::MAX));
    let analysis = case.analysis.filter(|_| fault.is_none());
    if let Some(analyze) = analysis {
        output = analyze(case, &runner.directory_named(&name)).unwrap_or_else(|error| {
            fault = Some("the analysis of the job's files failed".to_owned());
            format!("{error:#}")
        });
    }
    let word = if fault.is_some() { "FAIL" } else { "ok" };
    let jobs = match (jobs, struck) {
        (..=1, _) => String::new(),
        (_, 0) => format!("{jobs} jobs, "),
        _ => format!("{jobs} jobs, {struck} struck, {ended_in_error} ended by their fault, "),
    };
    println!("{word:<4} {} ({jobs}{:.1} s)", case.name, started.elapsed().as_secs_f32());
    if options.verbose || fault.is_some() || analysis.is_some() {
        let mut lines: Vec<_> = output.lines().collect();
        if lines.len() > 2 * LINES_SHOWN {
            lines.splice(LINES_SHOWN..lines.len() - LINES_SHOWN, ["[...]"]);
        }
        lines.iter().for_each(|line| println!("     | {line}"));
    }
    if let Some(fault) = &fault {
        println!("     {fault}\n     see {}", runner.directory_named(&name).display());
    }
    fault.is_none()
}

/// Stops at the first job that is wrong, whose command and output then stay in its directory.
fn run_jobs(runner: &mut Runner, case: &Case, most_rounds: u32) -> Outcome {
    let (rounds, outcome) = (Mutex::new(1..=most_rounds), Mutex::<Outcome>::default());
    let next_round = || rounds.lock().next().filter(|_| !outcome.lock().is_final);
    let work = |runner: &mut Runner, name: String| {
        let case = Case { name, ..case.clone() };
        while let Some(varied) = next_round().and_then(|round| vary(&case, round)) {
            let job = runner.run(&varied);
            outcome.lock().add(&varied, job);
        }
    };
    thread::scope(|scope| {
        for number in 1..case.at_once {
            let mut twin = runner.twin();
            scope.spawn(move || work(&mut twin, format!("{}-{number}", case.name)));
        }
        work(runner, case.name.clone());
    });
    outcome.into_inner()
}

fn vary(case: &Case, round: u32) -> Option<Case> {
    match case.jobs {
        Jobs::One if round == 1 => Some(case.clone()),
        Jobs::Rounds(rounds, vary) if round <= rounds => Some(vary(case.clone(), round)),
        // A sweep's first fault must strike, and its last cannot.
        Jobs::Sweep(vary) => Some(Case { must_be_struck: round == 1, ..vary(case.clone(), round) }),
        _ => None,
    }
}
