//! `btl-verbs fabric`: asks an InfiniBand subnet's switches and administrator what a job would meet.
//! `docs/fabric.md` is the manual.

pub mod capacity;
mod check;
mod discover;
mod hosts;
mod lanes;
pub mod mad;
pub mod mcast;
#[cfg(test)]
mod model;
mod output;
mod path;
mod routes;
mod sl2vl;
mod survey;
#[cfg(test)]
mod tests;
mod text;
mod topology;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::value_parser;

use crate::mad::{Client, Limits, umad::LocalPort};

/// Examine an InfiniBand fabric: service levels, paths and multicast groups
#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print JSON
    #[arg(long, global = true, help_heading = COMMON)]
    json: bool,
    /// The local device [default: the first with an active port]
    #[arg(long, global = true, help_heading = COMMON, value_name = "NAME")]
    device: Option<String>,
    /// The local device's port [default: the first active one]
    #[arg(long, global = true, help_heading = COMMON, value_name = "N", value_parser = value_parser!(u8).range(1..255))]
    port: Option<u8>,
    /// How long to wait for each of the three tries of a MAD
    #[arg(long, global = true, help_heading = COMMON, value_name = "MS", default_value_t = 1000,
        value_parser = value_parser!(u64).range(1..=60_000))]
    timeout: u64,
    /// How many MADs may await an answer at once
    #[arg(long, global = true, help_heading = COMMON, value_name = "N", default_value_t = 4,
        value_parser = value_parser!(u8).range(1..=64))]
    outstanding: u8,
    /// The M_Key of a protected subnet. Other users can see a command line, so prefer the variable
    #[arg(long, global = true, help_heading = COMMON, value_name = "KEY", env = "BTL_VERBS_M_KEY",
        hide_env_values = true, value_parser = text::number::<u64>)]
    m_key: Option<u64>,
}

const COMMON: &str = "Options of all fabric commands";

#[derive(clap::Subcommand)]
enum Command {
    Check(check::Arguments),
    Path(path::Arguments),
    #[command(subcommand)]
    Sl2vl(sl2vl::Command),
    #[command(subcommand)]
    Mcast(mcast::Command),
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let Arguments { command, json, device, port, timeout, outstanding, m_key } = arguments;
    let limits = Limits { timeout: Duration::from_millis(timeout), outstanding: outstanding.into() };
    let wire = LocalPort::open(device.as_deref(), port)?;
    let client = &mut Client::new(Box::new(wire), limits, m_key.unwrap_or(0));
    match command {
        Command::Check(arguments) => output::print(&check::run(client, &arguments)?, json),
        Command::Path(arguments) => output::print(&path::run(client, &arguments)?, json),
        Command::Sl2vl(command) => sl2vl::run(client, command, json),
        Command::Mcast(command) => mcast::run(client, command, json),
    }
}
