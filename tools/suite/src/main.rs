//! `suite`: the MPI test cases, and their runner.

mod bench;
mod case;
mod cases;
mod hardware;
mod job;
mod mpich;
mod plan;
mod redaction;
mod runner;
mod session;
mod target;
mod verdict;

use std::os::unix::process::CommandExt;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::case::Tier;
use crate::runner::Choice;
use crate::session::Run;
use crate::target::{Host, Installation, Pml};

/// Run MPI jobs through the plugin. Each job's command and output stay under target/suite.
#[derive(Parser)]
#[command(name = "suite", args_conflicts_with_subcommands = true)]
struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    choice: Choice,
    /// The PMLs to run the MPI cases under, one after the other
    #[arg(long, value_enum, value_delimiter = ',', default_value = "ob1")]
    pml: Vec<Pml>,
    /// Run only the quickest cases
    #[arg(long, conflicts_with = "soak")]
    quick: bool,
    /// Add the slow cases, and do more work in the others
    #[arg(long)]
    soak: bool,
    #[command(flatten)]
    options: session::Options,
}

#[derive(Subcommand)]
enum Action {
    /// Run the cases on every device and under every Open MPI, as `make test` does
    All {
        /// As `make soak` does
        #[arg(long)]
        soak: bool,
        #[command(flatten)]
        options: session::Options,
    },
    /// Measure two ranks on this machine's RDMA device, or else on the soft adapter
    Demo,
    /// Compare the 8-byte message rate with openib's, under Open MPI 4.1
    Compare(bench::Options),
    /// Measure ours beside openib, UCX and libfabric
    Bench(bench::Options),
    /// Run the cases and the benchmark on machines with adapters, and write a report
    Hardware(hardware::Options),
    /// Run a command among the system files of one Open MPI
    Exec {
        #[arg(long, value_enum)]
        host: Host,
        #[arg(required = true, last = true)]
        command: Vec<String>,
    },
}

fn run(arguments: Arguments) -> Result<ExitCode> {
    match arguments.action {
        None => {
            let tier = match (arguments.quick, arguments.soak) {
                (true, _) => Tier::Quick,
                (_, true) => Tier::Soak,
                _ => Tier::Standard,
            };
            let runs = Run::for_each_pml(&arguments.choice, arguments.pml.iter().map(|&pml| (pml, tier)));
            return session::run(&runs, &arguments.options);
        }
        Some(Action::All { soak, options }) => return session::run(&plan::runs(soak), &options),
        Some(Action::Hardware(options)) => return hardware::run(options),
        Some(Action::Demo) => bench::demo()?,
        Some(Action::Compare(options)) => bench::compare(options)?,
        Some(Action::Bench(options)) => bench::bench(options)?,
        Some(Action::Exec { host, command }) => {
            return Err(Installation::of(Some(host))?.command(&command).exec().into());
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn main() -> ExitCode {
    run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("suite: {error:#}");
        ExitCode::from(2)
    })
}
