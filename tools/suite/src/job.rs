//! The command line of a case.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use anyhow::Result;
use btl_verbs_lab::command::output_of;

use crate::case::{Case, Ending, Program, Tier};
use crate::runner::Choice;
use crate::target::{Installation, Place, Pml, Target};

/// Room on each host for the processes that a case spawns.
const SPARE_SLOTS: usize = 16;
/// Where the soft adapter writes what each process did, in the job's directory.
pub const SOFT_REPORT: &str = "soft-report.json";

pub const LOCAL_SHELL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/local-shell");

/// What all jobs of one run have in common.
#[derive(Clone)]
pub struct Launch {
    pub target: Target,
    pub installation: Installation,
    /// The installed layout that is under test.
    pub stage: PathBuf,
    /// The built `c-tests/mpi`.
    pub programs: PathBuf,
    /// The C programs' `--volume`.
    pub volume: u32,
    /// Another BTL to use in the place of ours, to learn whether a failure is ours.
    pub reference: Option<String>,
}

fn words<const N: usize>(words: [&str; N]) -> Vec<String> {
    words.map(str::to_owned).to_vec()
}

pub fn checkout() -> Result<PathBuf> {
    Ok(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?)
}

/// The path of `tools/drill`'s program, which Cargo puts beside this one.
pub fn drill() -> String {
    env::current_exe().unwrap_or_default().with_file_name("drill").display().to_string()
}

/// Without the directories that `cargo run` adds, whose debug library would outrank the one under test.
fn users_library_path() -> String {
    let built = env::current_exe().unwrap_or_default().with_file_name("");
    let all = env::var("LD_LIBRARY_PATH").unwrap_or_default();
    all.split(':').filter(|path| !Path::new(path).starts_with(&built)).collect::<Vec<_>>().join(":")
}

/// Not a dependency, since then every use of the suite would compile the library a second time.
pub fn build_drill() -> Result<()> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "--package", "btl-verbs-drill"]).current_dir(checkout()?);
    output_of(cargo.args((!cfg!(debug_assertions)).then_some("--release"))).map(drop)
}

impl Launch {
    /// Fetches the Open MPI, and builds the C programs for it.
    pub fn new(choice: &Choice, tier: Tier) -> Result<Self> {
        let checkout = checkout()?;
        let installation = Installation::of(choice.host)?;
        let programs = checkout.join("target/c-tests").join(&installation.name);
        output_of(
            installation
                .command(&["make".to_owned(), "-j2".to_owned()])
                .arg(format!("MPICC={}", installation.program("mpicc")))
                .arg(format!("OUT=../../target/c-tests/{}", installation.name))
                .env("OMPI_CC", "gcc")
                .env_remove("MAKEFLAGS")
                .current_dir(checkout.join("c-tests/mpi")),
        )?;

        let target = Target { place: choice.on.clone(), host: installation.host, pml: Pml::Ob1 };
        let stage =
            std::path::absolute(choice.stage.clone().unwrap_or_else(|| checkout.join("target/stage")))?;
        let (usual, soaking) = if target.is_lab() { (1, 3) } else { (10, 100) };
        let volume = if tier == Tier::Soak { soaking } else { usual };
        Ok(Self { target, installation, stage, programs, volume, reference: None })
    }

    pub fn command(&self, case: &Case) -> Vec<String> {
        let mut command = Vec::new();
        if let Some((before, after)) = &case.around {
            let script = format!("({before}) && \"$@\"; status=$?; {after}; exit $status");
            command.extend(words(["sh", "-c", &script, "sh"]));
        }
        command.extend(words(["timeout", "--kill-after=10", &case.limit.as_secs().to_string()]));
        if self.installation.root.is_some() && !self.target.is_lab() {
            // When the suite is interrupted, bubblewrap kills `timeout` outright.
            command.extend(words(["setpriv", "--pdeathsig=TERM"]));
        }
        command.push("env".to_owned());
        command.push(format!("LD_LIBRARY_PATH={}", users_library_path()));
        command.extend(words(["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]));
        let plugins = self.stage.join("lib/openmpi");
        command.push(format!("OMPI_MCA_opal_mca_base_component_path=SYSTEM_DEFAULT:{}", plugins.display()));
        if self.target.host.is_conda() {
            // As Debian has it. osc/ucx opens the device and never closes it, which would count as our leak.
            command.push("OMPI_MCA_osc=^ucx".to_owned());
        }
        if self.target.is_soft() {
            // By default btl/tcp avoids the loopback interface, and this machine may have no other.
            command.push("OMPI_MCA_btl_tcp_if_include=lo".to_owned());
        }
        if let Place::Soft(fabric) = &self.target.place
            && case.needs_device
            && self.reference.is_none()
        {
            command.push(self.stage.join("bin/btl-verbs").display().to_string());
            let fabric = case.fabric.as_ref().unwrap_or(fabric);
            command.extend(words(["soft", "--fabric", fabric, "--report", SOFT_REPORT]));
            command.extend(case.soft_options.iter().cloned());
            // A job that aborts leaves its resources to the kernel, and `Either` is judged by the report.
            if case.ours && case.ending == Ending::Success {
                command.push("--strict".to_owned());
            }
            command.push("--".to_owned());
        }
        command.extend(match case.program {
            Program::Tool | Program::Drill => self.process(case),
            Program::Checks | Program::Foreign => self.mpirun(case),
        });
        command
    }

    fn mpirun(&self, case: &Case) -> Vec<String> {
        let mut command = vec![self.installation.program("mpirun")];
        command.extend(words(["--bind-to", if case.bound { "hwthread" } else { "none" }]));
        if self.target.host.is_version_4() {
            // Otherwise mpirun sleeps for a second or two whenever a job fails.
            command.extend(words(["--mca", "odls_base_sigkill_timeout", "0"]));
            if self.reference.is_some() {
                // Debian switches off osc/pt2pt, which Open MPI's own BTLs need.
                command.extend(words(["--mca", "osc", "^ucx"]));
            }
        } else {
            // Otherwise spawned processes are bound, and find too few cores.
            command.extend(words(["--prtemca", "rmaps_default_inherit", "1"]));
        }
        if case.has_ulfm {
            command.extend(words(["--with-ft", "ulfm"]));
        }
        if self.is_crowded(case) && !case.mca.contains_key("mpi_yield_when_idle") {
            command.extend(words(["--mca", "mpi_yield_when_idle", "1"]));
        }
        for (name, value) in &case.mca {
            let value = match &self.reference {
                Some(btl) if name == "btl" => value.replace("verbs", btl),
                _ => value.clone(),
            };
            command.extend(words(["--mca", name, &value]));
        }

        let slots = |host: &String| format!("{host}:{}", case.ranks + SPARE_SLOTS);
        let mut hosts = self.target.hosts();
        if case.on_two_nodes && self.target.can_pose_as_two_nodes() {
            hosts = words(["node-a", "node-b"]);
            command.extend(words(["--mca", "plm_rsh_agent", LOCAL_SHELL]));
        }
        let hosts: Vec<_> = hosts.iter().map(slots).collect();
        command.extend(words(["--map-by", "node", "-H", &hosts.join(","), "-n", &case.ranks.to_string()]));
        command.extend(self.process(case));
        command
    }

    fn is_crowded(&self, case: &Case) -> bool {
        match self.target.place {
            Place::Soft(_) => case.ranks > thread::available_parallelism().map_or(1, usize::from),
            Place::Lab(_) => case.ranks > 2,
            Place::Hosts(_) => false,
        }
    }

    fn process(&self, case: &Case) -> Vec<String> {
        let mut command = environment(case);
        command.extend_from_slice(&case.wrapper);
        let (program, arguments) = case.words.split_first().expect("a case has a command");
        match case.program {
            Program::Checks => {
                command.push(self.programs.join(program).display().to_string());
                command.push(format!("--volume={}", self.volume));
                command.extend((!case.ours).then(|| "--reference".to_owned()));
            }
            Program::Foreign => command.push(match program.strip_prefix("c-tests/") {
                Some(ours) => self.programs.join(ours).display().to_string(),
                None => program.clone(),
            }),
            Program::Tool => command.push(self.installation.program(program)),
            Program::Drill => command.extend(words([&drill(), program, "--ranks", &case.ranks.to_string()])),
        }
        command.extend_from_slice(arguments);
        command
    }
}

/// The words that set a rank's variables. Open MPI 5.0.7's mpirun crashes if each rank has its own command.
fn environment(case: &Case) -> Vec<String> {
    let mut command = Vec::new();
    for (rank, settings) in &case.environment {
        let pairs = settings.iter().map(|(name, value)| format!("{name}={value}"));
        match rank {
            None => command.push("env".to_owned()),
            Some(rank) => {
                let count = settings.len();
                let script = format!("[ $OMPI_COMM_WORLD_RANK = {rank} ] || shift {count}; exec env \"$@\"");
                command.extend(words(["sh", "-c", &script, "sh"]));
            }
        }
        command.extend(pairs);
    }
    command
}
