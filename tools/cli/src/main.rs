//! The `btl-verbs` command. Each subcommand has a file of its own.

mod component_list;
mod components;
mod doctor;
mod info;
mod install;
mod installed;
mod manuals;
mod open_mpi;
mod run;
mod selection;
mod soft;

use std::process::ExitCode;

use clap::{CommandFactory, Parser};

/// Tools for btl-verbs, an RDMA transport for MPI
#[derive(Parser)]
#[command(name = "btl-verbs", version)]
enum Subcommand {
    Run(run::Arguments),
    Info(info::Arguments),
    Doctor(doctor::Arguments),
    Install(install::Arguments),
    Soft(soft::Arguments),
    Fabric(btl_verbs_fabric::Arguments),
    Manuals(manuals::Arguments),
}

fn main() -> ExitCode {
    let result = match Subcommand::parse() {
        Subcommand::Run(arguments) => run::run(arguments),
        Subcommand::Info(arguments) => info::run(arguments),
        Subcommand::Doctor(arguments) => doctor::run(arguments),
        Subcommand::Install(arguments) => install::run(arguments),
        Subcommand::Soft(arguments) => soft::run(arguments),
        Subcommand::Fabric(arguments) => btl_verbs_fabric::run(arguments),
        Subcommand::Manuals(arguments) => manuals::run(arguments, Subcommand::command()),
    };
    result.unwrap_or_else(|error| {
        eprintln!("btl-verbs: {error:#}");
        ExitCode::FAILURE
    })
}
