//! `btl-verbs run`: `mpirun`, with the plugin found and selected.

use std::cell::OnceCell;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use btl_verbs::config::Settings;

use crate::components::Components;
use crate::installed;
use crate::open_mpi::{
    COMPONENT_PATH, DEFAULT_PATH, OpenMpi, Parameters, given_path, on_command_line, read_file,
    split_file_list,
};
use crate::selection::{compute_assignments, is_assignable, warn_of_hidden_exclusion};

/// Run mpirun with the plugin found and selected; your own --mca settings win
#[derive(clap::Args)]
pub struct Arguments {
    /// The arguments of mpirun
    #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let host = OpenMpi::find()?;
    let (mut indirect, direct) = parse_mpirun_arguments(&arguments.arguments);
    let mut explicit = Settings::given_in_environment();
    explicit.extend(direct);
    indirect.retain(|name, _| !explicit.contains_key(name));
    explicit.extend(indirect.clone());
    let (current, fixed) = (host.parameters(explicit.clone()), host.add_overrides(explicit));
    warn_of_hidden_exclusion(&host, &fixed);
    let (path, cache) = (component_path(&current)?, OnceCell::new());
    let assignments = compute_assignments(&current, &fixed, host.is_version_5(), || {
        Components::query_once(&cache, &host, Some(&path))
    })?;

    let mut mpirun = Command::new("mpirun");
    // mpirun hands its `OMPI_MCA_` variables to every host, and its command line outranks them.
    for (name, value) in assignments.into_iter().chain([(COMPONENT_PATH, path)]) {
        mpirun.env(format!("OMPI_MCA_{name}"), value);
    }
    // Open MPI 5 lets the parameter files outrank `--tune` and `-x`, and the files' values were not repaired.
    for (name, given) in indirect.iter().filter(|(name, _)| is_assignable(name)) {
        mpirun.env(format!("OMPI_MCA_{name}"), &given.text);
    }
    Err(mpirun.args(arguments.arguments).exec()).context("cannot run mpirun")
}

/// The plugin's directory, before those that Open MPI would search anyway.
pub fn component_path(current: &Parameters) -> Result<String> {
    let others = given_path(current).unwrap_or(DEFAULT_PATH);
    Ok(format!("{}:{others}", installed::plugin_directory()?))
}

/// The parameters from `--tune` files and `-x`, and those from `--mca`.
fn parse_mpirun_arguments(arguments: &[OsString]) -> (Parameters, Parameters) {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy()).collect();
    let (mut indirect, mut direct) = (Parameters::new(), Parameters::new());
    for (index, word) in words.iter().enumerate() {
        let Some(option) = word.strip_prefix('-').map(|option| option.trim_prefix('-')) else { continue };
        match (option, &words[index + 1..]) {
            ("mca" | "gmca" | "omca" | "gomca", [name, text, ..]) => {
                direct.extend([on_command_line(name, text)]);
            }
            ("x", [variable, ..]) => {
                let assignment = variable.strip_prefix("OMPI_MCA_").and_then(|rest| rest.split_once('='));
                indirect.extend(assignment.map(|(name, text)| on_command_line(name, text)));
            }
            ("tune" | "am", [files, ..]) => {
                indirect.extend(split_file_list(files).iter().rev().flat_map(|file| read_file(file)));
            }
            _ => {}
        }
    }
    (indirect, direct)
}
