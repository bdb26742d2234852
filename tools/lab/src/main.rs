//! `lab`: runs one command in a freshly booted pair of guests.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, io};

use anyhow::Result;
use btl_verbs_lab::apt::Release;
use btl_verbs_lab::{DeadGuest, Lab, Options, Outcome, root};
use clap::Parser;

const TIMED_OUT: u8 = 124;
const LAB_FAILED: u8 = 125;
const GUEST_DIED: u8 = 123;

/// Boot two QEMU guests, h1 and h2, with a kernel RDMA stack, and run a command on h1.
///
/// eth0 is 10.0.0.N (hN) and eth1 is 10.0.1.N (hN-eth1). `mpirun -H h1,h2` and `rsh h2 COMMAND` work.
/// The guests see this machine's files and the caller's OMPI_MCA_* variables. What they write outside
/// $LAB_SHARED stays in their memory.
///
/// The exit status is the command's, or 123 if a guest died, 124 on a timeout, 125 if the lab cannot start.
#[derive(Parser)]
#[command(name = "lab")]
struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Use this Debian release's programs, from a root in the cache if this machine has the other
    #[arg(long, value_enum, conflicts_with = "root")]
    release: Option<Release>,
    /// Seconds that the command may take
    #[arg(long, value_name = "S", default_value_t = 600)]
    timeout: u64,
    #[arg(required = true, last = true)]
    command: Vec<String>,
}

fn run(mut arguments: Arguments) -> Result<u8> {
    if let Some(release) = arguments.release {
        arguments.options.root = root::of(release)?;
    }
    let limit = Duration::from_secs(arguments.timeout);
    let mut lab = Lab::boot(&arguments.options)?;
    match lab.run(&arguments.command, &env::current_dir()?, limit, &mut io::stdout(), &mut io::stderr())? {
        Outcome::Exited(status) => Ok(status),
        Outcome::TimedOut => {
            eprintln!("lab: the command did not end within {} s", arguments.timeout);
            Ok(TIMED_OUT)
        }
    }
}

fn main() -> ExitCode {
    ExitCode::from(run(Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        if error.is::<DeadGuest>() { GUEST_DIED } else { LAB_FAILED }
    }))
}
