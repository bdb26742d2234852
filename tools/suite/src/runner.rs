//! Runs jobs on a target, each in a fresh directory that keeps its command and output.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use btl_verbs_lab::command::end_with_parent;
use btl_verbs_lab::{DeadGuest, Lab, Options, Outcome, apt};

use crate::case::{Case, Ending, Program, Tier};
use crate::job::{Launch, SOFT_REPORT, build_drill, checkout};
use crate::target::{Host, Place, Pml};
use crate::verdict::{DeviceReport, Finished};

/// How long a guest may take to end a job whose time is up.
const GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, clap::Args)]
pub struct Choice {
    /// soft:FABRIC, lab:rxe, lab:siw, lab:both, lab:none or hosts:A,B
    #[arg(long, value_name = "PLACE", default_value = "soft:ib")]
    pub on: Place,
    /// The Open MPI to run under [default: the one on the PATH]
    #[arg(long, value_enum)]
    pub host: Option<Host>,
    /// The installed files to test [default: target/stage]
    #[arg(long, value_name = "DIR")]
    pub stage: Option<PathBuf>,
}

pub struct Runner {
    pub launch: Launch,
    results: PathBuf,
    lab: Option<Lab>,
}

impl Runner {
    pub fn new(choice: &Choice, tier: Tier) -> Result<Self> {
        let launch = Launch::new(choice, tier)?;
        let name = format!("{}-{}", choice.on, launch.installation.name).replace([':', '/', ','], "-");
        let results = checkout()?.join("target/suite").join(name);
        Ok(Self { launch, results, lab: None })
    }

    /// For cases that run under `pml` unless they name one.
    pub fn with_pml(mut self, pml: Pml) -> Self {
        self.launch.target.pml = pml;
        self.results.as_mut_os_string().push(format!("-{}", pml.name()));
        self
    }

    /// Another for the same target, which would boot guests of its own.
    pub fn twin(&self) -> Self {
        Self { launch: self.launch.clone(), results: self.results.clone(), lab: None }
    }

    pub fn directory_named(&self, name: &str) -> PathBuf {
        self.results.join(name.replace(['/', ' '], "-"))
    }

    pub fn run(&mut self, case: &Case) -> Result<Finished> {
        match self.in_living_guests(|runner| runner.run_once(case)) {
            // Open MPI 4.1's does so now and then, over TCP too, if a rank ends while one is in MPI_Finalize.
            Ok(job) if self.aborts_under_v4(case) && job.broke_its_launcher() => {
                eprintln!("{}\nmpirun itself hung or crashed. Running {} again.", job.output, case.name);
                self.run_once(case)
            }
            result => result,
        }
    }

    /// A guest's death is the emulator's or the kernel's fault, and says nothing of the job.
    fn in_living_guests<T>(&mut self, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        match work(self) {
            Err(error) if error.is::<DeadGuest>() => {
                eprintln!("{error}\nRunning the job again in new guests.");
                work(self)
            }
            result => result,
        }
    }

    fn aborts_under_v4(&self, case: &Case) -> bool {
        self.launch.target.host.is_version_4()
            && !matches!(case.ending, Ending::Success)
            && matches!(case.program, Program::Checks | Program::Foreign)
    }

    fn run_once(&mut self, case: &Case) -> Result<Finished> {
        let directory = self.directory_named(&case.name);
        let command = prepare(&directory, case, &self.launch)?;
        let (status, elapsed) = self.execute(&command, &directory, case.limit)?;
        self.collect(case, status, elapsed)
    }

    /// Starts all the jobs at once, each under its own Open MPI.
    pub fn run_together(&mut self, jobs: &[(&Launch, Case)]) -> Result<Vec<Result<Finished>>> {
        self.in_living_guests(|runner| runner.run_together_once(jobs))
    }

    fn run_together_once(&mut self, jobs: &[(&Launch, Case)]) -> Result<Vec<Result<Finished>>> {
        const SCRIPT: &str =
            r#"for job; do (cd "$job"; sh command >output 2>&1; echo $? >status) & done; wait"#;
        let mut command = ["sh", "-c", SCRIPT, "sh"].map(String::from).to_vec();
        for (launch, case) in jobs {
            let directory = self.directory_named(&case.name);
            prepare(&directory, case, launch)?;
            command.push(directory.display().to_string());
        }
        let limit = jobs.iter().map(|(_, case)| case.limit).max().unwrap_or_default();
        let (_, elapsed) = self.execute(&command, &self.results.clone(), limit)?;
        let collect = |(_, case): &(_, Case)| {
            let status = fs::read_to_string(self.directory_named(&case.name).join("status"))?;
            self.collect(case, status.trim().parse()?, elapsed)
        };
        Ok(jobs.iter().map(collect).collect())
    }

    /// Returns the status, and how long it ran.
    fn execute(&mut self, command: &[String], directory: &Path, limit: Duration) -> Result<(u8, Duration)> {
        let output = File::options().create(true).append(true).open(directory.join("output"))?;
        self.boot()?;
        let started = Instant::now();
        let status = match self.lab.take() {
            // A lab that fails is not used again.
            Some(mut lab) => {
                let outcome = lab.run(command, directory, limit + GRACE, &mut &output, &mut &output)?;
                let Outcome::Exited(status) = outcome else { bail!("the job outlived SIGKILL") };
                self.lab = Some(lab);
                status
            }
            None => {
                let mut job = self.launch.installation.command(command);
                job.current_dir(directory).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
                let status =
                    end_with_parent(&mut job, libc::SIGTERM).status().context("cannot start the job")?;
                status.code().map_or(128 + libc::SIGKILL as u8, |code| code as u8)
            }
        };
        Ok((status, started.elapsed()))
    }

    fn collect(&mut self, case: &Case, status: u8, elapsed: Duration) -> Result<Finished> {
        let directory = self.directory_named(&case.name);
        let mut output = fs::read(directory.join("output"))?;
        if let Some(report) = case.report.as_ref().filter(|_| status == 0) {
            output.extend(fs::read(directory.join(report)).with_context(|| format!("no {report}"))?);
        }
        let output = String::from_utf8_lossy_owned(output);
        let device = match fs::read_to_string(directory.join(SOFT_REPORT)) {
            Ok(json) if !json.is_empty() => DeviceReport::parse(&json).context(SOFT_REPORT)?,
            _ => DeviceReport::default(),
        };
        let finished = Finished { status, late: elapsed >= case.limit, output, device };
        // A lab that a job has hung in is not used again.
        self.lab.take_if(|_| finished.timed_out());
        Ok(finished)
    }

    /// Fetches what `cases` need. Guests cache what they have read, so this comes before they boot.
    pub fn fetch_for(&self, cases: &[Case]) -> Result<()> {
        if cases.iter().any(|case| case.needs_drill) {
            build_drill()?;
        }
        let mut sources = cases.iter().filter_map(|case| case.source);
        sources.try_for_each(|(release, package)| apt::source(release, package).map(drop))
    }

    fn boot(&mut self) -> Result<()> {
        if let (Place::Lab(device), None) = (&self.launch.target.place, &self.lab) {
            self.lab = Some(Lab::boot(&Options {
                device: *device,
                root: self.launch.installation.root.clone(),
                shared: Some(self.results.clone()),
                memory: Options::MEMORY_MIB,
            })?);
        }
        Ok(())
    }
}

/// Returns the job's command.
fn prepare(directory: &Path, case: &Case, launch: &Launch) -> Result<Vec<String>> {
    let plugin = launch.stage.join("lib/openmpi/mca_btl_verbs.so");
    ensure!(!case.ours || plugin.exists(), "{plugin:?} is missing; run `make build`");
    let command = launch.command(case);
    if directory.exists() {
        fs::remove_dir_all(directory)?;
    }
    fs::create_dir_all(directory)?;
    fs::write(directory.join("command"), shlex::try_join(command.iter().map(String::as_str))? + "\n")?;
    for (name, text) in &case.files {
        fs::write(directory.join(name), text)?;
    }
    if let Some((release, package)) = case.source {
        symlink(apt::source(release, package)?, directory.join("source"))?;
    }
    Ok(command)
}
