//! What a test case is. The defaults are two ranks over `verbs,self` that exit 0 and print nothing of ours.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use btl_verbs_lab::apt::Release;

use crate::target::Pml;

/// By how much a run at [`Tier::Soak`] extends each timeout.
pub const SOAK_TIMEOUT_FACTOR: u32 = 5;

/// The smallest run that includes a case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// One job for each main path, for places where every job is slow.
    Smoke,
    Quick,
    Standard,
    Soak,
}

#[derive(Clone, Debug)]
pub enum Program {
    /// A program from `c-tests/mpi`, which reads our counters itself.
    Checks,
    /// Any other MPI program, or `c-tests/NAME` for one of ours that reads no counters.
    /// Our statistics must show traffic from each of its ranks.
    Foreign,
    /// A command that is run once, without `mpirun`.
    Tool,
    /// A job of `tools/drill`, which starts its own ranks.
    Drill,
}

/// How a job must end. It must always end by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Success,
    Failure,
    /// With the right result, or else with a message of ours.
    Either,
}

/// Turns a case into its n-th job, counted from 1.
pub type Variation = fn(Case, u32) -> Case;

#[derive(Clone, Copy, Debug)]
pub enum Jobs {
    One,
    Rounds(u32, Variation),
    /// Goes on until a job's fault no longer strikes.
    Sweep(Variation),
}

/// Reads the files that a successful job left in its directory. Returns a report, or an error that fails the job.
pub type Analysis = fn(&Case, &Path) -> anyhow::Result<String>;

pub type Settings = BTreeMap<String, String>;

#[derive(Clone, Debug)]
pub struct Case {
    pub name: String,
    pub program: Program,
    pub words: Vec<String>,
    pub applies: bool,
    pub tier: Tier,
    pub limit: Duration,
    pub ranks: usize,
    pub bound: bool,
    pub on_two_nodes: bool,
    pub has_ulfm: bool,
    /// False if it is no MPI job, or chooses its own PML.
    pub uses_target_pml: bool,
    pub mca: Settings,
    /// The environment of one rank, or of all under `None`.
    pub environment: BTreeMap<Option<usize>, Settings>,
    pub files: Settings,
    pub source: Option<(Release, &'static str)>,
    pub needs_drill: bool,
    pub fabric: Option<String>,
    /// For `btl-verbs soft`.
    pub soft_options: Vec<String>,
    pub must_be_struck: bool,
    /// The command under which each rank runs.
    pub wrapper: Vec<String>,
    /// Shell commands that change the hosts before the job, and put them right after it.
    pub around: Option<(String, String)>,
    pub jobs: Jobs,
    /// How many of them run at a time, on the soft adapter.
    pub at_once: usize,
    /// False for a job over another transport, whose counters and leaks are not looked at.
    pub ours: bool,
    pub needs_device: bool,
    pub ending: Ending,
    pub statistics: bool,
    pub messages: Vec<String>,
    /// Whether there may be messages of ours besides `messages`.
    pub may_warn: bool,
    /// How often the whole job may print each of `messages`, if not once for each rank.
    pub most_repeats: Option<usize>,
    pub output: Vec<String>,
    pub report: Option<String>,
    pub forbidden: Vec<String>,
    pub analysis: Option<Analysis>,
}

impl Case {
    fn new(name: &str, program: Program, command: &str) -> Self {
        let is_mpi_job = matches!(program, Program::Checks | Program::Foreign);
        let case = Self {
            name: name.to_owned(),
            program,
            words: shlex::split(command).expect("a case's command has balanced quotes"),
            applies: true,
            tier: Tier::Standard,
            limit: Duration::from_secs(120),
            ranks: 2,
            bound: false,
            on_two_nodes: false,
            has_ulfm: false,
            uses_target_pml: false,
            mca: Settings::new(),
            environment: BTreeMap::new(),
            files: Settings::new(),
            source: None,
            needs_drill: false,
            fabric: None,
            soft_options: Vec::new(),
            must_be_struck: false,
            wrapper: Vec::new(),
            around: None,
            jobs: Jobs::One,
            at_once: 1,
            ours: true,
            needs_device: true,
            ending: Ending::Success,
            statistics: false,
            messages: Vec::new(),
            may_warn: false,
            most_repeats: None,
            output: Vec::new(),
            report: None,
            forbidden: Vec::new(),
            analysis: None,
        };
        Self { uses_target_pml: is_mpi_job, ..case.mca("pml", "ob1").mca("btl", "verbs,self") }
    }

    /// `command` is a program in `c-tests/mpi` and the names of its checks.
    pub fn checks(name: &str, command: &str) -> Self {
        Self::new(name, Program::Checks, command)
    }

    pub fn foreign(name: &str, command: &str) -> Self {
        Self::new(name, Program::Foreign, command).with_statistics()
    }

    pub fn tool(name: &str, command: &str) -> Self {
        Self::new(name, Program::Tool, command)
    }

    /// `options` are those of `drill job`, but for the number of ranks.
    pub fn drill(name: &str, options: &str) -> Self {
        Self::new(name, Program::Drill, &format!("job {options}")).with_drill().forbid_output("FAILED")
    }

    /// For a job that runs `drill` itself.
    pub fn with_drill(self) -> Self {
        Self { needs_drill: true, ..self }
    }

    /// Leaves the case out unless `condition` holds.
    pub fn when(self, condition: bool) -> Self {
        Self { applies: self.applies && condition, ..self }
    }

    pub fn tier(self, tier: Tier) -> Self {
        Self { tier, ..self }
    }

    pub fn smoke(self) -> Self {
        self.tier(Tier::Smoke)
    }

    pub fn quick(self) -> Self {
        self.tier(Tier::Quick)
    }

    /// Leaves the case to `make soak` if `condition` holds.
    pub fn soak_when(self, condition: bool) -> Self {
        if condition { self.tier(Tier::Soak) } else { self }
    }

    pub fn limit(self, seconds: u64) -> Self {
        Self { limit: Duration::from_secs(seconds), ..self }
    }

    /// Ranks are dealt to the hosts in turn.
    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Binds each rank, with all its threads, to one hardware thread.
    pub fn bound(self) -> Self {
        Self { bound: true, ..self }
    }

    /// On the soft adapter, lets Open MPI 4.1 take this machine for two nodes, as the other places have.
    pub fn on_two_nodes(self) -> Self {
        Self { on_two_nodes: true, ..self }
    }

    /// Runs with Open MPI 5's fault tolerance, which only ob1 supports.
    pub fn with_ulfm(self) -> Self {
        Self { has_ulfm: true, ..self.mca("pml", "ob1") }
    }

    /// Selects `pml`, unless the case chooses its own.
    pub fn with_target_pml(mut self, pml: Pml) -> Self {
        if self.uses_target_pml {
            self.mca.insert("pml".to_owned(), pml.name().to_owned());
        }
        self
    }

    /// A case that sets `pml` runs under that PML whatever the target's is.
    pub fn mca(mut self, name: &str, value: &str) -> Self {
        self.uses_target_pml &= name != "pml";
        self.mca.insert(name.to_owned(), value.to_owned());
        self
    }

    /// Drops one of the default parameters, `pml` or `btl`.
    pub fn without_mca(mut self, name: &str) -> Self {
        self.uses_target_pml &= name != "pml";
        self.mca.remove(name);
        self
    }

    /// Sets a variable for one rank, or for all with `None`. `OMPI_MCA_*` outranks [`Self::mca`].
    pub fn env(mut self, rank: Option<usize>, name: &str, value: &str) -> Self {
        self.environment.entry(rank).or_default().insert(name.to_owned(), value.to_owned());
        self
    }

    /// Writes a file into the directory in which the job starts.
    pub fn file(mut self, name: &str, text: &str) -> Self {
        self.files.insert(name.to_owned(), text.to_owned());
        self
    }

    /// Links a Debian package's source tree into that directory, as `source`.
    pub fn source(self, release: Release, package: &'static str) -> Self {
        Self { source: Some((release, package)), ..self }
    }

    /// Runs on this soft-adapter fabric instead of the target's: a built-in one, or a [`Self::file`].
    pub fn fabric(self, fabric: &str) -> Self {
        Self { fabric: Some(fabric.to_owned()), ..self }
    }

    /// Overrides a top-level key of the soft adapter's fabric, as in `seed=7`.
    pub fn setting(mut self, setting: &str) -> Self {
        self.soft_options.push(format!("--set={setting}"));
        self
    }

    /// Adds a soft-adapter fault that need not strike.
    pub fn possible_fault(mut self, keys: &str) -> Self {
        self.soft_options.push(format!("--fault={keys}"));
        self
    }

    /// Adds a soft-adapter fault, as in `do='fail', on='ibv_reg_mr'`. The case fails if none strikes.
    pub fn fault(self, keys: &str) -> Self {
        Self { must_be_struck: true, ..self.possible_fault(keys) }
    }

    pub fn under(self, wrapper: &str) -> Self {
        Self { wrapper: wrapper.split_whitespace().map(str::to_owned).collect(), ..self }
    }

    pub fn around(self, before: &str, after: &str) -> Self {
        Self { around: Some((before.to_owned(), after.to_owned())), ..self }
    }

    pub fn rounds(self, rounds: u32, variation: Variation) -> Self {
        Self { jobs: Jobs::Rounds(rounds, variation), ..self }
    }

    pub fn sweep(self, variation: Variation) -> Self {
        Self { jobs: Jobs::Sweep(variation), ..self }
    }

    /// For jobs that sleep while they wait.
    pub fn at_once(self, at_once: usize) -> Self {
        Self { at_once, ..self }
    }

    pub fn not_ours(self) -> Self {
        Self { ours: false, ..self.without_statistics() }
    }

    pub fn without_statistics(self) -> Self {
        Self { statistics: false, ..self }.without_mca("btl_verbs_stats")
    }

    /// Runs where there is no RDMA device.
    pub fn without_device(self) -> Self {
        Self { needs_device: false, ..self }
    }

    /// Requires our statistics from every rank, showing that it sent and received.
    pub fn with_statistics(self) -> Self {
        Self { statistics: true, ..self }.mca("btl_verbs_stats", "1")
    }

    /// The job must end by itself, with a status other than 0.
    pub fn expect_failure(self) -> Self {
        Self { ending: Ending::Failure, ..self }
    }

    /// The job may fail, if a message of ours says why. Only then are [`Self::expect_message`]s required.
    pub fn may_fail(self) -> Self {
        Self { ending: Ending::Either, ..self }.forbid_output("FAILED")
    }

    /// Requires a message of ours that contains `text`. No rank may print it twice.
    pub fn expect_message(mut self, text: &str) -> Self {
        self.messages.push(text.to_owned());
        self
    }

    pub fn may_warn(self) -> Self {
        Self { may_warn: true, ..self }
    }

    pub fn most_repeats(self, count: usize) -> Self {
        Self { most_repeats: Some(count), ..self }
    }

    pub fn expect_output(mut self, text: &str) -> Self {
        self.output.push(text.to_owned());
        self
    }

    pub fn forbid_output(mut self, text: &str) -> Self {
        self.forbidden.push(text.to_owned());
        self
    }

    pub fn analyze(self, analysis: Analysis) -> Self {
        Self { analysis: Some(analysis), ..self }
    }

    /// Counts a file that the job writes as part of its output.
    pub fn report(self, file: &str) -> Self {
        Self { report: Some(file.to_owned()), ..self }
    }
}
