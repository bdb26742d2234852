//! `btl-verbs doctor`: checks all that a job on this host needs, and gives the cure for what is wrong.

mod loopback;
mod pml;
mod selection;
mod test_job;

use std::fmt::{self, Display};
use std::io::{IsTerminal, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use btl_verbs::config::{Notice, PortName, Settings};
use btl_verbs::discovery::{Discovered, Plan, Unused, discover};
use btl_verbs::worker::Config;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use serde::Serialize;

use crate::components::Components;
use crate::info::{Kibibytes, print};
use crate::open_mpi::{COMPONENT_PATH, McaOptions, OpenMpi, Parameters};
use crate::run::component_path;

/// Check this host, with a real transfer on each port, and say how to cure what is wrong
#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    mca: McaOptions,
    /// Be the process of a test job, with the libmpi in this directory
    #[arg(long, hide = true, value_name = "DIR")]
    test_job: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Jobs can run, but perhaps not as well as they might.
    Warning,
    Failure,
}

#[derive(Serialize)]
struct Check {
    name: String,
    status: Status,
    detail: String,
}

#[derive(Default, Serialize)]
struct Report {
    checks: Vec<Check>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    if let Some(library_directory) = &arguments.test_job {
        return test_job::run(library_directory);
    }
    let mut report = Report::default();
    let host = report.require("Open MPI", OpenMpi::find());
    let parameters = arguments.mca.parameters(host.as_ref());
    if let Some(host) = host {
        report.check_host(&host, &parameters, &host.add_overrides(arguments.mca.parameters(None)));
    }
    report.check_devices(&parameters);
    print(&report, arguments.json)?;
    let failed = report.checks.iter().any(|check| check.status == Status::Failure);
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Report {
    fn add(&mut self, name: &str, status: Status, detail: impl Display) {
        self.checks.push(Check { name: name.into(), status, detail: format!("{detail:#}") });
    }

    fn require<T>(&mut self, name: &str, outcome: Result<T, impl Display>) -> Option<T> {
        outcome.map_err(|error| self.add(name, Status::Failure, error)).ok()
    }

    fn check_host(&mut self, host: &OpenMpi, parameters: &Parameters, fixed: &Parameters) -> Option<()> {
        self.require("Open MPI", host.require_supported())?;
        self.add("Open MPI", Status::Ok, &host.version);
        host.flaws().for_each(|flaw| self.add("settings", Status::Warning, flaw));

        let own_path = parameters
            .get(COMPONENT_PATH)
            .filter(|given| !Path::new(&given.source).starts_with(&host.configuration));
        let path_holds = !host.needs_explicit_path() || own_path.is_some();
        let mut installed = self.require("plugin", Components::query(host, None))?;
        let is_found_by_mpirun = path_holds && installed.contains("btl", "verbs");
        if is_found_by_mpirun {
            self.add("plugin", Status::Ok, "Open MPI loads it");
        } else {
            let with_plugin = component_path(parameters).and_then(|path| {
                let installed = Components::query(host, Some(&path))?;
                ensure!(
                    installed.contains("btl", "verbs"),
                    "Open MPI cannot load it; `btl-verbs run -n 1 PROGRAM` shows why"
                );
                Ok(installed)
            });
            installed = self.require("plugin", with_plugin)?;
            self.add(
                "plugin",
                Status::Warning,
                "only `btl-verbs run` finds it; for plain mpirun, use `btl-verbs install`",
            );
        }
        let checks =
            self.require("selection", selection::check_selection(host, &installed, parameters, fixed))?;
        self.checks.extend(checks);
        let checks = pml::check_pml(host, is_found_by_mpirun.then_some(&installed), parameters, fixed);
        let checks = self.require("pml", checks)?;
        self.checks.extend(checks);
        Some(())
    }

    fn check_devices(&mut self, parameters: &Parameters) -> Option<()> {
        let mut settings = self.require("settings", Settings::read_from(|_| None, parameters))?;
        self.add_warnings(&std::mem::take(&mut settings.notices));
        let discovered = self.require("devices", discover(&settings))?;
        self.add_ports(&discovered);
        let plan = self.require("plan", discovered.resolve(&settings))?;
        self.add_warnings(&plan.notices);
        self.add(
            "plan",
            Status::Ok,
            format!("receive_queues {} ({})", plan.receive_queues, plan.receive_queues_source),
        );
        self.check_locked_memory(&plan);

        let mut cached = Vec::new();
        for rail in &plan.rails {
            let port = PortName { device: plan.devices[rail.device].name.clone(), port: Some(rail.port) };
            let name = format!("loopback {port}");
            let connect_timeout = loopback::PATIENCE;
            let alone = Settings {
                if_include: vec![port],
                if_exclude: Vec::new(),
                connect_timeout,
                ..settings.clone()
            };
            if let Some(hit) = self.require(&name, loopback::run(&alone)) {
                self.add(&name, Status::Ok, "a message, an RDMA write and an RDMA read arrived intact");
                cached.push(hit);
            }
        }
        let leave_pinned = parameters.get("mpi_leave_pinned").map(|given| given.text.trim());
        let (status, detail) = match cached.first()? {
            _ if matches!(leave_pinned, Some("0" | "false")) => {
                (Status::Ok, "mpi_leave_pinned turns the registration cache off")
            }
            false if matches!(leave_pinned, Some("1" | "true")) => {
                (Status::Ok, "it is not available, and mpi_leave_pinned has Open MPI's hooks stand in")
            }
            true => (Status::Ok, "registrations are cached"),
            false if settings.cache_limit < 1 << 20 => {
                (Status::Ok, "btl_verbs_cache_limit leaves it little to do")
            }
            false => (
                Status::Warning,
                "registrations are not cached, so large messages are copied or registered anew; let the container or kernel allow \
                 userfaultfd, or set mpi_leave_pinned=1",
            ),
        };
        self.add("userfaultfd", status, detail);
        Some(())
    }

    fn add_warnings(&mut self, notices: &[Notice]) {
        for notice in notices.iter().filter(|notice| !notice.only_when_verbose) {
            self.add("settings", Status::Warning, &notice.text);
        }
    }

    fn add_ports(&mut self, discovered: &Discovered) {
        discovered.failures.iter().for_each(|failure| self.add("devices", Status::Warning, failure));
        for port in &discovered.ports {
            let (status, detail) = match &port.usage {
                Ok(addresses) => {
                    (Status::Ok, format!("{}, active, at {}", port.facts.link, addresses[0].address))
                }
                Err(why @ (Unused::Down | Unused::NoAddress)) => (Status::Warning, why.to_string()),
                Err(why) => (Status::Ok, format!("not used: {why}")),
            };
            self.add(&format!("port {}", port.facts.name()), status, detail);
        }
    }

    /// A limit that is too low to start with also fails the loopback, unless this user is exempt.
    fn check_locked_memory(&mut self, plan: &Plan) {
        match getrlimit(Resource::RLIMIT_MEMLOCK).map_or(RLIM_INFINITY, |(limit, _)| limit) {
            RLIM_INFINITY => {
                self.add("locked memory", Status::Ok, "no limit here; a batch system may set another")
            }
            limit => {
                let (limit, least) = (
                    Kibibytes(limit),
                    Kibibytes(Config::new(plan, &Settings::default()).estimate_min_locked_bytes()),
                );
                let detail = format!(
                    "the limit is {limit}; a rank needs {least} to start, and copies what it cannot register. Raise it \
                     with `ulimit -l unlimited`, in /etc/security/limits.conf, and for the batch system's daemon"
                );
                self.add("locked memory", Status::Warning, detail);
            }
        }
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let coloured = stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
        self.checks.iter().try_for_each(|Check { name, status, detail }| {
            let (word, colour) = match status {
                Status::Ok => ("ok  ", 32),
                Status::Warning => ("warn", 33),
                Status::Failure => ("FAIL", 31),
            };
            let word = if coloured { format!("\x1b[{colour}m{word}\x1b[0m") } else { word.to_owned() };
            writeln!(out, "{word}  {name}: {}", detail.replace('\n', "\n      "))
        })
    }
}
