//! Whether a job's messages and one-sided operations reach the plugin, and shared memory within a node.

use anyhow::Result;
use btl_verbs::config::Settings;

use super::{Check, Status};
use crate::component_list::ComponentList;
use crate::components::Components;
use crate::open_mpi::{OpenMpi, Parameters, on_command_line};
use crate::selection::{
    SHARED_MEMORY_BTL, compute_assignments, describe_remedy, find_exclusion, find_rival_btls,
};

const INTRA_NODE_BTLS: [&str; 4] = ["self", "sm", "vader", "smcuda"];

/// A check's name, its text if it passes, and the function that finds its problems.
type Definition = (&'static str, &'static str, fn(&Job) -> Vec<Problem>);

const CHECKS: [Definition; 3] = [
    ("selection", "plain mpirun takes pml/verbs or ob1, and lets btl/verbs run", |job| {
        job.find_selection_problems()
    }),
    ("rivals", "no other component takes messages or one-sided operations from verbs", |job| {
        job.find_rivals()
    }),
    ("shared memory", "it outranks verbs within a node", |job| job.find_shared_memory_problems()),
];

struct Problem {
    /// Its status if `run` does not solve it.
    status: Status,
    cause: String,
    /// The parameter to change if `run` does not solve it.
    parameter: String,
}

impl Problem {
    fn new(parameter: &str, cause: String) -> Self {
        Self { status: Status::Warning, cause, parameter: parameter.to_owned() }
    }
}

struct Job<'a> {
    host: &'a OpenMpi,
    installed: &'a Components,
    parameters: Parameters,
}

/// Reports on plain `mpirun`, and recommends `run` only for the problems that it solves.
pub fn check_selection(
    host: &OpenMpi,
    installed: &Components,
    parameters: &Parameters,
    fixed: &Parameters,
) -> Result<Vec<Check>> {
    let plain = Job { host, installed, parameters: parameters.clone() };
    let mut under_run = Job { parameters: parameters.clone(), ..plain };
    let assignments = compute_assignments(parameters, fixed, host.is_version_5(), || Ok(installed))?;
    under_run.parameters.extend(assignments.iter().map(|(name, value)| on_command_line(name, value)));

    let mut checks = Vec::new();
    for (name, success, find_problems) in CHECKS {
        let (problems, unsolved) = (find_problems(&plain), find_problems(&under_run));
        if problems.is_empty() {
            checks.push(Check { name: name.into(), status: Status::Ok, detail: success.into() });
        }
        for Problem { status, cause, parameter } in problems {
            let (status, remedy) = if unsolved.iter().any(|problem| problem.cause == cause) {
                (status, describe_remedy(&parameter, parameters))
            } else if fixed.contains_key(&parameter) {
                (
                    Status::Warning,
                    format!("use `btl-verbs run`, or {}", describe_remedy(&parameter, parameters)),
                )
            } else {
                (Status::Warning, "use `btl-verbs run`, or `btl-verbs install --default`".to_owned())
            };
            checks.push(Check { name: name.into(), status, detail: format!("{cause}; {remedy}") });
        }
    }
    Ok(checks)
}

impl Job<'_> {
    fn get_list(&self, framework: &str) -> ComponentList {
        ComponentList::of_framework(framework, &self.parameters)
    }

    fn opens(&self, framework: &str, name: &str) -> bool {
        self.installed.contains(framework, name) && self.get_list(framework).selects(name)
    }

    fn get_value(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(|given| given.text.as_str()).or(self.installed.get_value(name))
    }

    fn get_number(&self, name: &str) -> Option<u32> {
        self.get_value(name)?.parse().ok()
    }

    /// `None` if the settings are invalid, which another check reports.
    fn get_own_exclusivity(&self) -> Option<u32> {
        Settings::read_from(|_| None, &self.parameters).ok().map(|settings| settings.exclusivity)
    }

    fn find_selection_problems(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for framework in ["pml", "btl", "osc"] {
            let list = self.get_list(framework);
            for name in list
                .names
                .iter()
                .filter(|name| !list.is_exclusion && !self.installed.contains(framework, name))
            {
                let cause = format!(
                    "the {framework} parameter names {name:?}, which this Open MPI lacks, so MPI_Init fails"
                );
                problems.push(Problem { status: Status::Failure, ..Problem::new(framework, cause) });
            }
        }
        let pmls: Vec<_> =
            ["ucx", "cm", "yalla"].into_iter().filter(|name| self.opens("pml", name)).collect();
        if let Some((framework, cause)) = find_exclusion(self.host, &self.parameters) {
            problems.push(Problem::new(framework, cause));
        } else if !pmls.is_empty() {
            problems.push(Problem::new("pml", format!("PML {} may outrank ob1", pmls.join(" or "))));
        }
        problems
    }

    fn find_rivals(&self) -> Vec<Problem> {
        let mut problems = Vec::new();
        for name in self.installed.list_names("btl") {
            // btl/ofi ignores its exclusivity parameter, and runs with 1024.
            let is_candidate = name != "ofi" && !INTRA_NODE_BTLS.contains(&name);
            let parameter = format!("btl_{name}_exclusivity");
            if is_candidate
                && self.opens("btl", name)
                && self.installed.has_enabled_btl(name)
                && let Some((theirs, ours)) = self.get_number(&parameter).zip(self.get_own_exclusivity())
                && theirs >= ours
            {
                let cause = format!(
                    "btl/{name} may take messages: {parameter} is {theirs}, and that of verbs is {ours}"
                );
                problems.push(Problem::new(&parameter, cause));
            }
        }

        let btls = find_rival_btls(&self.get_list("btl"), self.installed);
        if !btls.is_empty() && self.get_value("osc_rdma_btls") != Some("verbs") {
            let cause = format!("osc/rdma may prefer BTL {} for one-sided operations", btls.join(" or "));
            problems.push(Problem::new("btl", cause));
        }
        if !self.opens("osc", "rdma") {
            problems.push(Problem::new("osc", "the osc parameter leaves rdma out".to_owned()));
        } else if self.opens("osc", "ucx")
            && self.get_number("osc_ucx_priority") >= self.get_number("osc_rdma_priority")
        {
            let cause =
                "osc/ucx may take one-sided operations: osc_ucx_priority is not below osc_rdma_priority";
            problems.push(Problem::new("osc_ucx_priority", cause.to_owned()));
        }
        problems
    }

    fn find_shared_memory_problems(&self) -> Vec<Problem> {
        let btls = self.get_list("btl");
        let is_listed = btls.contains(SHARED_MEMORY_BTL) || self.host.is_version_5() && btls.contains("sm");
        if is_listed == btls.is_exclusion {
            return vec![Problem::new("btl", "the btl parameter leaves it out".to_owned())];
        }
        let name = if self.host.is_version_5() { "sm" } else { SHARED_MEMORY_BTL };
        match self.get_number(&format!("btl_{name}_exclusivity")).zip(self.get_own_exclusivity()) {
            Some((theirs, ours)) if theirs <= ours => {
                let cause = format!("btl_{name}_exclusivity is {theirs}, and that of verbs is {ours}");
                vec![Problem::new("btl_verbs_exclusivity", cause)]
            }
            _ => Vec::new(),
        }
    }
}
