//! `btl-verbs soft`: runs a command on the soft adapter.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use btl_verbs_soft_core::{fabric, launch};

const LIBRARY: &str = "libbtl_verbs_soft.so";

/// Run a command on a software RDMA adapter, for trying and testing
#[derive(clap::Args)]
pub struct Arguments {
    /// ib, roce, iwarp, dual, a device profile such as mlx5, or a fabric file
    #[arg(long, default_value = "ib", value_name = "NAME|FILE")]
    fabric: String,
    /// Override a top-level key of the fabric, such as seed=7
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Add a fault, such as 'do="fail", on="ibv_reg_mr", nth=3'
    #[arg(long = "fault", value_name = "KEYS")]
    faults: Vec<String>,
    /// Write each process's counters and leaks to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Fail if a process misuses a verb or leaves anything undestroyed
    #[arg(long)]
    strict: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let text = fabric::read(&arguments.fabric)
        .and_then(|text| fabric::amend(&text, &arguments.settings, &arguments.faults))
        .with_context(|| format!("fabric {:?}", arguments.fabric))?;
    let create = |path| File::create(path).with_context(|| format!("cannot write the report {path:?}"));
    let report = arguments.report.as_ref().map(create).transpose()?;

    let mut command = Command::new(&arguments.command[0]);
    command.args(&arguments.command[1..]);
    let outcome = launch::run(&text, &find_library()?, command)?;

    if let Some(mut file) = report {
        writeln!(file, "{}", launch::to_json(&outcome.reports)?).context("cannot write the report")?;
    }
    let mut code = outcome.status.code().unwrap_or_else(|| 128 + outcome.status.signal().unwrap_or(0));
    if arguments.strict {
        for complaint in outcome.reports.iter().filter_map(launch::ProcessReport::complaint) {
            eprintln!("btl-verbs soft: {complaint}");
            code = code.max(1);
        }
    }
    Ok(ExitCode::from(code as u8))
}

/// Looks where `make install` puts the library, then where Cargo does.
fn find_library() -> Result<PathBuf> {
    let program = std::env::current_exe()?;
    let places = [program.with_file_name("../lib/btl-verbs").join(LIBRARY), program.with_file_name(LIBRARY)];
    places.iter().find_map(|place| place.canonicalize().ok()).with_context(|| {
        format!(
            "{LIBRARY} is at neither of {places:?}; build it with `cargo build -p btl-verbs-soft-adapter`"
        )
    })
}
