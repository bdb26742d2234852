//! An MPI job of one process, which shows the PML that Open MPI selects. The process is this program once more.

use std::ffi::{c_int, c_void};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::{env, ptr};

use anyhow::{Context, Result, ensure};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::open_mpi::OpenMpi;

/// The soname in both 4.1 and 5.0.
const LIBMPI: &str = "libmpi.so.40";
const TIMEOUT_SECONDS: u32 = 30;

const FIXED_PARAMETERS: [(&str, &str); 5] = [
    ("pml_base_verbose", "10"),
    ("btl_verbs_verbose", "1"),
    // Other BTLs and osc/ucx open devices, and have no part in the selection.
    ("btl", "verbs,self"),
    ("osc", "^ucx"),
    // Open MPI 4.1 otherwise starts a daemon.
    ("ess_singleton_isolated", "1"),
];

/// With these prefixes, a launcher's variables would make the process join the job in which `doctor` runs.
const LAUNCHER_PREFIXES: [&str; 8] =
    ["PMIX_", "PMI_", "PRTE_", "SLURM_", "FLUX_", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix"];

pub struct Outcome {
    /// `None` if the job failed.
    pub pml: Option<String>,
    pub output: String,
}

impl Outcome {
    /// The reason that pml/verbs printed for leaving the job to ob1, or for ending it.
    pub fn find_disqualification(&self) -> Option<&str> {
        self.output.lines().find_map(|line| {
            let (_, message) = line.split_once("btl_verbs: pml/verbs ")?;
            let has_reason = message.starts_with("is not used: ") || message.starts_with("cannot run on ");
            Some(message.split_once(": ").filter(|_| has_reason)?.1)
        })
    }
}

fn is_launcher_variable(name: &str) -> bool {
    LAUNCHER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) && name != "PMIX_INSTALL_PREFIX"
}

fn find_selected_pml(output: &str) -> Option<&str> {
    output.lines().find_map(|line| line.split_once("select: component ")?.1.strip_suffix(" selected"))
}

/// `parameters` come on top of the environment and the parameter files.
pub fn launch(host: &OpenMpi, parameters: &[(&str, &str)]) -> Result<Outcome> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["doctor", "--test-job"]).arg(&host.library_directory).stdin(Stdio::null());
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_launcher_variable)) {
        command.env_remove(name);
    }
    // This program loads libibverbs first, and an Open MPI that brings its own, as conda-forge's does, needs that one.
    let mut library_path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    library_path.push(if library_path.is_empty() { "" } else { ":" });
    library_path.push(&host.library_directory);
    command.env("LD_LIBRARY_PATH", library_path);
    let parameters = parameters.iter().chain(&FIXED_PARAMETERS);
    command.envs(parameters.map(|(name, value)| (format!("OMPI_MCA_{name}"), value)));
    let finished = command.output().context("cannot start the test job")?;
    let mut output = String::from_utf8_lossy_owned([finished.stderr, finished.stdout].concat());
    let pml = find_selected_pml(&output).filter(|_| finished.status.success()).map(str::to_owned);
    output += &format!("{}\n", finished.status);
    Ok(Outcome { pml, output })
}

/// The job's process.
pub fn run(library_directory: &Path) -> Result<ExitCode> {
    nix::unistd::alarm::set(TIMEOUT_SECONDS);
    // Debian has the library on the dynamic linker's own path instead.
    let path = Some(library_directory.join(LIBMPI)).filter(|path| path.exists()).unwrap_or(LIBMPI.into());
    // SAFETY: these are MPI's signatures, `MPI_Init` accepts null arguments, and the library is never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL)?));
        let initialize =
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_void) -> c_int>(c"MPI_Init")?;
        let finalize = library.get::<unsafe extern "C" fn() -> c_int>(c"MPI_Finalize")?;
        ensure!(initialize(ptr::null_mut(), ptr::null_mut()) == 0, "MPI_Init failed");
        ensure!(finalize() == 0, "MPI_Finalize failed");
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_finalized_component_is_not_the_selected_one() {
        let output =
            "[h:1] select: component cm not selected / finalized\n[h:1] select: component ob1 selected\n";
        assert_eq!(find_selected_pml(output), Some("ob1"));
    }
}
