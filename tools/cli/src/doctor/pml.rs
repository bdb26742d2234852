//! Which PML a job uses, as a test job shows, and why if that is not pml/verbs.

use anyhow::Result;
use btl_verbs::config::Given;

use super::test_job::{self, Outcome};
use super::{Check, Status};
use crate::component_list::ComponentList;
use crate::components::Components;
use crate::installed::PML_LINK;
use crate::open_mpi::{COMMAND_LINE, COMPONENT_PATH, OpenMpi, Parameters};
use crate::run::component_path;
use crate::selection::{
    PML_PRIORITY, compute_assignments, find_exclusion, has_pml_priority, names_pml_first,
};

/// The `source` of the parameters that `run` assigns.
const SET_BY_RUN: &str = "set by `btl-verbs run`";

struct Job<'a> {
    host: &'a OpenMpi,
    launcher: &'static str,
    /// The command that restores [`PML_LINK`] on the job's component path.
    installer: &'static str,
    installed: &'a Components,
    parameters: Parameters,
}

/// `installed` is what plain `mpirun` finds, or `None` if it does not find the plugin.
pub fn check_pml(
    host: &OpenMpi,
    installed: Option<&Components>,
    parameters: &Parameters,
    fixed: &Parameters,
) -> Result<Vec<Check>> {
    let mut checks = Vec::new();
    // Without the plugin beside this program, `run` starts no job.
    if let Ok(path) = component_path(parameters) {
        let installed = &Components::query(host, Some(&path))?;
        let assignments = compute_assignments(parameters, fixed, host.is_version_5(), || Ok(installed))?;
        let mut parameters = parameters.clone();
        for (name, text) in assignments.into_iter().chain([(COMPONENT_PATH, path)]) {
            parameters.insert(name.into(), Given { text, source: SET_BY_RUN.into() });
        }
        let (launcher, installer) = ("`btl-verbs run`", "make install");
        checks.push(Job { host, launcher, installer, installed, parameters }.check()?);
    }
    if let Some(installed) = installed {
        let (launcher, installer) = ("plain mpirun", "btl-verbs install");
        checks.push(Job { host, launcher, installer, installed, parameters: parameters.clone() }.check()?);
    }
    Ok(checks)
}

impl Job<'_> {
    fn check(&self) -> Result<Check> {
        let (status, detail) = self.find_pml()?;
        Ok(Check { name: "pml".into(), status, detail: format!("{} {detail}", self.launcher) })
    }

    fn find_pml(&self) -> Result<(Status, String)> {
        // The check `selection` has warned of it, and another PML may need hardware that this host lacks.
        if let Some(("pml", _)) = find_exclusion(self.host, &self.parameters) {
            return Ok((
                Status::Ok,
                format!("uses neither verbs nor ob1: {}", self.describe_parameter("pml")),
            ));
        }
        let pmls = ComponentList::of_framework("pml", &self.parameters);
        if names_pml_first(&pmls) && !self.installed.contains("pml", "verbs") {
            return Ok((Status::Failure, format!("starts no job: {}", self.describe_missing_link())));
        }
        let explicit =
            self.parameters.iter().filter(|(_, given)| [COMMAND_LINE, SET_BY_RUN].contains(&&*given.source));
        let explicit: Vec<_> = explicit.map(|(name, given)| (name.as_str(), given.text.as_str())).collect();
        let outcome = test_job::launch(self.host, &explicit)?;
        Ok(match (outcome.pml.as_deref(), outcome.find_disqualification()) {
            (Some("verbs"), _) => (Status::Ok, "uses pml/verbs".to_owned()),
            (Some(pml), _) => {
                let (status, cause) = self.explain_other_pml(&pmls, &outcome);
                (status, format!("uses pml/{pml}: {cause}"))
            }
            (None, Some(reason)) => {
                let cause = self.describe_parameter("pml");
                (Status::Failure, format!("starts no job: {cause}, and pml/verbs cannot run: {reason}"))
            }
            (None, None) => {
                let is_relevant = |line: &&str| {
                    line.contains(char::is_alphabetic)
                        && !line.contains("] mca: base: ")
                        && !line.contains("] select: ")
                };
                let lines: Vec<_> = outcome.output.lines().filter(is_relevant).collect();
                (
                    Status::Warning,
                    format!("uses an unknown PML, since a test job failed:\n{}", lines.join("\n")),
                )
            }
        })
    }

    /// A choice that the user has made is no warning.
    fn explain_other_pml(&self, pmls: &ComponentList, outcome: &Outcome) -> (Status, String) {
        if !pmls.is_exclusion || !pmls.selects("verbs") {
            (Status::Ok, self.describe_parameter("pml"))
        } else if !self.installed.contains("pml", "verbs") {
            (Status::Warning, self.describe_missing_link())
        } else if let Some(reason) =
            outcome.find_disqualification().filter(|_| has_pml_priority(&self.parameters))
        {
            (Status::Warning, format!("pml/verbs cannot run: {reason}"))
        } else {
            (Status::Ok, self.describe_parameter(PML_PRIORITY))
        }
    }

    fn describe_missing_link(&self) -> String {
        format!("Open MPI finds no {PML_LINK} beside the plugin; repeat `{}`", self.installer)
    }

    fn describe_parameter(&self, name: &str) -> String {
        match self.parameters.get(name) {
            Some(given) => format!("{name} is {:?} ({})", given.text, given.source),
            None => format!("{name} is not set"),
        }
    }
}
