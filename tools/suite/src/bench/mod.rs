//! Jobs that are run for their figures: the demonstration and the benchmark.

mod callgrind;
mod figures;
pub mod instructions;
mod openib;
mod peers;
mod perftest;
mod plot;
mod rounds;

use std::fs;

use anyhow::{Result, bail, ensure};

use self::figures::Figures;
use crate::case::{Case, Tier};
use crate::runner::{Choice, Runner};
use crate::target::{Host, Place, Target, machine_has_device};
use crate::verdict::{self, Finished};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// How often each transport is measured
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Measure ours and only these peers, such as `openib,ucx`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    peers: Vec<String>,
    /// Measure only these of each check's message sizes, in bytes
    #[arg(long, value_name = "SIZES", value_delimiter = ',')]
    sizes: Vec<u64>,
    /// Print one row for each measure, instead of one for each size
    #[arg(long)]
    summary: bool,
    /// Only these parts, such as `start-up instructions`, or checks of speed.c, such as `rate latency`
    checks: Vec<String>,
}

fn judged(case: &Case, job: Finished) -> Result<Finished> {
    match verdict::fault(case, &job) {
        Some(fault) => bail!("{fault}\n{}", job.output),
        None => Ok(job),
    }
}

pub fn demo() -> Result<()> {
    let on = if machine_has_device() {
        println!("Two MPI ranks over btl/verbs, on this machine's RDMA device:");
        Place::Hosts(vec!["localhost".to_owned()])
    } else {
        println!("This machine has no active RDMA port, so the soft adapter stands in for one.");
        println!("Its figures say nothing of hardware. Two MPI ranks over btl/verbs:");
        Place::Soft("ib".to_owned())
    };
    let mut runner = Runner::new(&Choice { on, host: None, stage: None }, Tier::Quick)?;
    let case =
        Case::checks("demo", "speed latency rate bandwidth").env(None, "OMPI_MCA_pml", "verbs").bound();
    let job = judged(&case, runner.run(&case)?)?;
    job.output.lines().filter(|line| !line.starts_with("ok ")).for_each(|line| println!("  {line}"));
    println!("The payloads were right, and the plugin's counters show that it carried them.");
    Ok(())
}

/// The 8-byte message rate, beside openib's.
pub fn compare(options: Options) -> Result<()> {
    let choice = Choice { host: Some(Host::V4), ..options.choice };
    let mut runner = Runner::new(&choice, Tier::Quick)?;
    let mut peers = peers::list_ours();
    peers.extend(peers::openibs(&runner.launch)?);
    let peers = peers::select_peers(peers, &options.peers)?;
    let parts = [Case::checks("rate", "speed rate").bound()];
    show(&rounds::run(&mut runner, &choice, &peers, &parts, options.rounds)?, options.summary)
}

fn create_speed_part(target: &Target, name: &str, checks: &str) -> Case {
    let case = Case::checks(name, &format!("speed {checks}")).env(None, "EVERY_SIZE", "1").bound();
    if target.is_lab() { case } else { case.env(None, "EXTRA_SIZES", "1") }
}

/// A part whose `applies` is false runs only if it is named.
fn list_parts(target: &Target) -> Vec<Case> {
    let speed = |name| create_speed_part(target, name, name);
    // Two nodes that are one machine would each bind their rank to the same core.
    let one_sided = |name| Case { bound: !target.is_soft(), ..speed(name).on_two_nodes().limit(40) };
    let start_up = |name| Case::foreign(name, "c-tests/start_up");
    let message_checks =
        "rate two-way-rate blocking-rate latency bandwidth streaming fresh-buffers strided computing";
    let mut parts = vec![
        create_speed_part(target, "messages", message_checks).limit(120),
        create_speed_part(target, "windows", "rate-16 rate-256 two-way-rate-16 two-way-rate-256")
            .when(!target.is_lab()),
        create_speed_part(target, "collectives", "allreduce alltoall bcast"),
        create_speed_part(target, "overlap", "computing-receiver halo"),
        speed("matching").when(!target.is_lab()),
        speed("two-way-bandwidth").when(!target.is_lab()),
        speed(peers::NO_CACHE_PART),
        one_sided("one-sided"),
        one_sided("streaming-put-get").when(!target.is_lab()),
        speed("threads").mca("mpi_yield_when_idle", "1").limit(40),
        start_up("start-up").bound(),
    ];
    if target.is_soft() {
        parts.push(start_up("64-ranks").ranks(64));
        parts.push(speed(peers::SHARED_MEMORY_PART).mca("btl", "vader,verbs,self").limit(40));
        parts.push(speed(peers::TCP_PART).mca("btl", "tcp,self").not_ours().limit(40));
        // The other release's root has no Valgrind.
        if target.is_native() {
            parts.push(instructions::create_pair_case("instructions"));
            parts.push(instructions::create_connected_case(peers::CONNECTIONS_PART));
        }
    }
    parts
}

/// Each of `names` that is not a part is a check of `speed.c`.
fn select_parts(target: &Target, names: &[String]) -> Vec<Case> {
    let mut parts = list_parts(target);
    parts.retain(|part| if names.is_empty() { part.applies } else { names.contains(&part.name) });
    let is_check = |name: &&str| parts.iter().all(|part| part.name != *name);
    let checks: Vec<_> = names.iter().map(String::as_str).filter(is_check).collect();
    if !checks.is_empty() {
        parts.insert(0, create_speed_part(target, "chosen", &checks.join(" ")));
    }
    parts
}

pub fn bench(options: Options) -> Result<()> {
    let mut runner = Runner::new(&options.choice, Tier::Quick)?;
    let peers = peers::select_peers(peers::all(&runner.launch)?, &options.peers)?;
    let mut parts = select_parts(&runner.launch.target, &options.checks);
    if !options.sizes.is_empty() {
        let sizes = Vec::from_iter(options.sizes.iter().map(u64::to_string)).join(",");
        parts = parts.into_iter().map(|part| part.env(None, "ONLY_SIZES", &sizes)).collect();
    }
    let figures = rounds::run(&mut runner, &options.choice, &peers, &parts, options.rounds)?;

    let directory = runner.directory_named("bench");
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("table.md"), figures.table() + "\n")?;
    fs::write(directory.join("summary.md"), figures.format_summary() + "\n")?;
    fs::write(directory.join("figures.json"), serde_json::to_string_pretty(&figures)?)?;
    for measure in figures.measures.iter().filter(|measure| measure.sizes.len() > 2) {
        plot::draw(&figures, measure, &directory.join(measure.name.replace(' ', "-") + ".svg"))?;
    }
    println!("The table, its summary, the figures as JSON and the plots are in {}\n", directory.display());
    show(&figures, options.summary)
}

fn show(figures: &Figures, as_summary: bool) -> Result<()> {
    println!("{}", if as_summary { figures.format_summary() } else { figures.table() });
    for (name, _) in figures.peers.iter().filter(|(_, role)| role.is_ours()) {
        ensure!(
            !figures.failures.contains_key(name),
            "{name} failed; the jobs' output is under target/suite"
        );
    }
    ensure!(!figures.measures.is_empty(), "nothing was measured; no selected check has a size of --sizes");
    Ok(())
}
