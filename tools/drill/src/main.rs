//! `drill`: a job of checked traffic over the library's worker, without MPI.
//!
//! Unlike an MPI job it closes in good order after a fault too, so that what an error path leaks is seen.
//! It prints `FAILED` for anything that no fault excuses.

mod footprint;
mod launcher;
mod rank;
mod stranger;
mod traffic;

use std::net::SocketAddr;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use btl_verbs::verbs::CmAddress;
use clap::Parser;

#[derive(Parser)]
#[command(name = "drill")]
enum Action {
    /// Start ranks that exchange messages, puts, gets and atomics
    Job(Job),
    /// Ask a listener on the soft adapter for connections without its secret
    Stranger { listener: SocketAddr, requests: usize },
}

#[derive(clap::Args)]
struct Job {
    #[arg(long, default_value_t = 2)]
    ranks: usize,
    /// Decides who sends what to whom
    #[arg(long, env = "SEED", default_value_t = 0)]
    seed: u64,
    /// How often each rank starts and closes
    #[arg(long, default_value_t = 1)]
    cycles: u64,
    /// How many bad connection requests the last rank sends to the first, before the traffic and again during it
    #[arg(long, default_value_t = 0)]
    strangers: usize,
    #[arg(long, env = launcher::RANK_VARIABLE, hide = true)]
    rank: Option<usize>,
}

fn run(action: Action) -> Result<bool> {
    let on_soft_adapter = std::env::var_os(btl_verbs_soft_core::MEMORY_VARIABLE).is_some();
    ensure!(on_soft_adapter, "run it under `btl-verbs soft`");
    match action {
        Action::Job(job) => match job.rank {
            Some(rank) => rank::run(&job, rank),
            None => launcher::run(job.ranks),
        },
        Action::Stranger { listener, requests } => {
            stranger::be_rejected(CmAddress::Ip(listener), None, requests).map(|()| true)
        }
    }
}

fn main() -> ExitCode {
    let completed = run(Action::parse()).inspect_err(|error| eprintln!("FAILED: {error:#}"));
    if completed.unwrap_or(false) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
