//! The parameters with which `run` and `install --default` make Open MPI send its traffic through the plugin.

use anyhow::Result;

use crate::component_list::ComponentList;
use crate::components::Components;
use crate::open_mpi::{COMMAND_LINE, OpenMpi, Parameters};

/// osc/rdma prefers these BTLs by name, so no exclusivity keeps one-sided traffic from them.
pub const RIVAL_BTLS: [&str; 4] = ["uct", "openib", "ofi", "ugni"];

/// The shared-memory BTL by the one name that both 4.1 and 5.0 accept: they may share a parameter file.
pub const SHARED_MEMORY_BTL: &str = "vader";

/// These rivals stay usable for a job that asks for them, or that the plugin cannot serve.
const LOWERED_RANKS: [(&str, &str); 3] = [
    // Both default to about the exclusivity of shared memory, which ours must stay below. 1024 is above TCP's.
    ("btl_uct_exclusivity", "1024"),
    ("btl_ugni_exclusivity", "1024"),
    // Below osc/rdma's 20 in Open MPI 5. Excluding osc/ucx would leave windows in GPU memory without a component.
    ("osc_ucx_priority", "15"),
];

/// All PMLs that Open MPI selects from, except ob1. Excluding one that is not installed is no error.
/// A list to include would not do: Open MPI initializes only its first entry, so nothing could replace pml/verbs.
const WITHOUT_RIVAL_PMLS: &str = "^ucx,cm,yalla";
/// Above ob1's 20.
const PML_PRIORITY_VALUE: &str = "60";

/// Above 0, pml/verbs is a candidate where `pml` is not set or is a list to exclude.
pub const PML_PRIORITY: &str = "pml_verbs_priority";

pub type Assignments = Vec<(&'static str, String)>;

/// Whether [`compute_assignments`] can set the parameter `name`.
pub fn is_assignable(name: &str) -> bool {
    ["pml", PML_PRIORITY, "btl", "osc", "osc_rdma_btls"].contains(&name)
        || LOWERED_RANKS.iter().any(|(own, _)| *own == name)
}

/// What to set on top of `from_files`. No parameter in `fixed` is assigned.
/// `query_components` takes up to half a second, so it is called only if the result depends on it.
pub fn compute_assignments<'a>(
    from_files: &Parameters,
    fixed: &Parameters,
    is_version_5: bool,
    query_components: impl Fn() -> Result<&'a Components>,
) -> Result<Assignments> {
    if !admits_pml_over_btls(fixed) {
        return Ok(Vec::new());
    }
    let mut assignments = Vec::new();
    let fixed_btls = ComponentList::of_framework("btl", fixed);
    if selects_plugin(&fixed_btls, is_version_5) {
        assignments.push(("pml", WITHOUT_RIVAL_PMLS.to_owned()));
        // Unlike `pml`, it is in a file only because of the plugin, so that value stands.
        if !from_files.contains_key(PML_PRIORITY) {
            assignments.push((PML_PRIORITY, PML_PRIORITY_VALUE.to_owned()));
        }
        if !fixed.contains_key("btl") {
            assignments.push(("btl", repair_btl_list(from_files, &query_components)?.to_string()));
        } else if RIVAL_BTLS.iter().any(|name| fixed_btls.selects(name))
            && !find_rival_btls(&fixed_btls, query_components()?).is_empty()
        {
            // Only here, because osc/rdma then no longer checks that the plugin reaches every rank of a window.
            assignments.push(("osc_rdma_btls", "verbs".to_owned()));
        }
        let osc = repair_osc_list(from_files, &query_components)?;
        if osc != ComponentList::of_framework("osc", from_files) {
            assignments.push(("osc", osc.to_string()));
        }
        assignments.extend(LOWERED_RANKS.map(|(name, value)| (name, value.to_owned())));
    } else {
        // A job that leaves the BTL out runs without the plugin altogether.
        assignments.push(("pml", "ob1".to_owned()));
    }
    assignments.retain(|(name, _)| !fixed.contains_key(*name));
    Ok(assignments)
}

fn repair_btl_list<'a>(
    parameters: &Parameters,
    query_components: impl Fn() -> Result<&'a Components>,
) -> Result<ComponentList> {
    let mut btls = read_trimmed_list("btl", parameters);
    if !btls.is_exclusion {
        // Only a list that names the plugin omits shared memory on purpose: `btl = self` relies on UCX for it.
        if btls.contains("sm") || !btls.contains("verbs") {
            btls.set_selected("sm", false);
            btls.set_selected(SHARED_MEMORY_BTL, true);
        }
        let installed = query_components()?;
        btls.names.retain(|name| name == "verbs" || installed.contains("btl", name));
    }
    ["verbs", "self"].iter().for_each(|name| btls.set_selected(name, true));
    RIVAL_BTLS.iter().for_each(|name| btls.set_selected(name, false));
    Ok(btls)
}

fn repair_osc_list<'a>(
    parameters: &Parameters,
    query_components: impl Fn() -> Result<&'a Components>,
) -> Result<ComponentList> {
    let mut osc = read_trimmed_list("osc", parameters);
    if !osc.selects("rdma") {
        // osc/rdma does not serve `MPI_Win_allocate_shared`.
        ["rdma", "sm"].iter().for_each(|name| osc.set_selected(name, true));
    }
    if !osc.is_exclusion {
        let installed = query_components()?;
        osc.names.retain(|name| installed.contains("osc", name));
    }
    Ok(osc)
}

/// Open MPI would take `a, b` for a component named " b".
fn read_trimmed_list(framework: &str, parameters: &Parameters) -> ComponentList {
    let mut list = ComponentList::of_framework(framework, parameters);
    list.names = list.names.iter().map(|name| name.trim().to_owned()).collect();
    list
}

/// Those of [`RIVAL_BTLS`] that a job with the list `btls` would open.
pub fn find_rival_btls(btls: &ComponentList, installed: &Components) -> Vec<&'static str> {
    RIVAL_BTLS.into_iter().filter(|name| btls.selects(name) && installed.has_enabled_btl(name)).collect()
}

/// In Open MPI 5, `openib` can only be the alias that `install --as-openib` writes.
fn selects_plugin(btls: &ComponentList, is_version_5: bool) -> bool {
    btls.selects("verbs") || is_version_5 && !btls.is_exclusion && btls.contains("openib")
}

/// Of a list of PMLs to include, Open MPI initializes only the first.
pub fn names_pml_first(pmls: &ComponentList) -> bool {
    !pmls.is_exclusion && pmls.names[0] == "verbs"
}

pub fn has_pml_priority(parameters: &Parameters) -> bool {
    parameters
        .get(PML_PRIORITY)
        .is_some_and(|given| given.text.trim().parse().is_ok_and(|value: i32| value > 0))
}

/// Whether ob1 or pml/verbs is a candidate. Other PMLs do not use BTLs.
fn admits_pml_over_btls(parameters: &Parameters) -> bool {
    let pmls = ComponentList::of_framework("pml", parameters);
    pmls.selects("ob1")
        || names_pml_first(&pmls)
        || pmls.is_exclusion && pmls.selects("verbs") && has_pml_priority(parameters)
}

/// Why no job with these parameters can use the plugin, as the framework at fault and a description.
pub fn find_exclusion(host: &OpenMpi, parameters: &Parameters) -> Option<(&'static str, String)> {
    let btls = ComponentList::of_framework("btl", parameters);
    let (framework, component) = if !selects_plugin(&btls, host.is_version_5()) {
        ("btl", "verbs")
    } else if !admits_pml_over_btls(parameters) {
        ("pml", "ob1")
    } else {
        return None;
    };
    Some((framework, format!("the {framework} parameter leaves {component} out")))
}

/// How to change the parameter `name`, given where it was set.
pub fn describe_remedy(name: &str, parameters: &Parameters) -> String {
    match parameters.get(name).map(|given| given.source.as_str()) {
        Some("environment") => format!("change or unset OMPI_MCA_{name}"),
        Some(COMMAND_LINE) => format!("change or drop `--mca {name}`"),
        Some(source) => format!("change {name} at {source}"),
        None => format!("set {name}"),
    }
}

/// A module file or the site's override file can rule the plugin out without the user knowing.
pub fn warn_of_hidden_exclusion(host: &OpenMpi, fixed: &Parameters) {
    if let Some((framework, cause)) = find_exclusion(host, fixed)
        && fixed[framework].source != COMMAND_LINE
    {
        eprintln!("btl-verbs: {cause}, so jobs do not use the plugin; {}", describe_remedy(framework, fixed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::open_mpi::on_command_line;

    const VERSION_4: &str = "btl:self btl:vader btl:tcp btl:openib osc:rdma osc:sm osc:ucx osc:pt2pt";
    const VERSION_5: &str = "btl:self btl:sm btl:tcp btl:uct osc:rdma osc:sm osc:ucx";

    fn compute(installed: &str, from_files: &[(&str, &str)], fixed: &[(&str, &str)]) -> Assignments {
        let lines: String = installed.split(' ').map(|name| format!("mca:{name}:version:1\n")).collect();
        let is_version_5 = installed == VERSION_5;
        let installed = Components::parse(&lines, is_version_5);
        let collect = |pairs: &[(&str, &str)]| -> Parameters {
            pairs.iter().map(|(name, text)| on_command_line(name, text)).collect()
        };
        compute_assignments(&collect(from_files), &collect(fixed), is_version_5, || Ok(&installed)).unwrap()
    }

    fn get_value(assignments: Assignments, name: &str) -> Option<String> {
        assignments.into_iter().find(|(own, _)| *own == name).map(|(_, value)| value)
    }

    #[test]
    fn a_btl_list_from_a_file_is_repaired() {
        for (installed, list, expected) in [
            (VERSION_5, "", "^uct,openib,ofi,ugni"),
            (VERSION_5, "^verbs,sm,ofi", "^sm,ofi,uct,openib,ugni"),
            (VERSION_5, "^tcp, verbs", "^tcp,uct,openib,ofi,ugni"),
            (VERSION_5, "vader,openib,self", "vader,self,verbs"),
            (VERSION_5, "sm, uct, tcp, mx", "tcp,vader,verbs,self"),
            (VERSION_5, "self", "self,vader,verbs"),
            (VERSION_5, "openib", "vader,verbs,self"),
            (VERSION_5, "self,verbs,uct", "self,verbs"),
            (VERSION_4, "vader,openib,self", "vader,self,verbs"),
            (VERSION_4, "sm,openib,self", "self,vader,verbs"),
            (VERSION_4, "sm,verbs,self", "verbs,self,vader"),
            ("btl:self", "self", "self,verbs"),
        ] {
            let repair = |list| get_value(compute(installed, &[("btl", list)], &[]), "btl").unwrap();
            assert_eq!(repair(list), expected, "{list}");
            assert_eq!(repair(expected), expected);
        }
    }

    #[test]
    fn an_osc_list_from_a_file_admits_rdma() {
        let repair = |list| get_value(compute(VERSION_5, &[("osc", list)], &[]), "osc");
        assert_eq!(repair("^ucx,pt2pt"), None);
        assert_eq!(repair("ucx").unwrap(), "ucx,rdma,sm");
        assert_eq!(repair("rdma,pt2pt").unwrap(), "rdma");
        assert_eq!(repair("^rdma").unwrap(), "");
    }

    #[test]
    fn fixed_parameters_are_never_assigned() {
        let fixed = [("pml", "ob1"), ("btl", "^sm"), ("osc", "ucx"), ("btl_uct_exclusivity", "9")];
        let assignments = compute(VERSION_5, &[("btl", "self"), ("osc", "pt2pt")], &fixed);
        let names: Vec<_> = assignments.iter().map(|(name, _)| *name).collect();
        assert_eq!(names, [PML_PRIORITY, "osc_rdma_btls", "btl_ugni_exclusivity", "osc_ucx_priority"]);
        assert!(names.into_iter().all(is_assignable));
        assert_eq!(get_value(compute(VERSION_4, &[], &[("btl", "^openib")]), "osc_rdma_btls"), None);
    }

    #[test]
    fn pml_verbs_outranks_ob1_unless_a_file_sets_its_priority() {
        let assignments = compute(VERSION_4, &[("pml", "ob1")], &[]);
        assert_eq!(assignments[..2], [("pml", "^ucx,cm,yalla".to_owned()), (PML_PRIORITY, "60".to_owned())]);
        assert_eq!(get_value(compute(VERSION_4, &[(PML_PRIORITY, "0")], &[]), PML_PRIORITY), None);
    }

    #[test]
    fn a_job_that_names_pml_verbs_gets_the_btls() {
        let assignments = compute(VERSION_5, &[], &[("pml", "verbs")]);
        assert_eq!(get_value(assignments.clone(), "pml"), None);
        assert_eq!(get_value(assignments, "btl").unwrap(), "^uct,openib,ofi,ugni");
    }

    #[test]
    fn a_job_that_opts_out_keeps_its_other_components() {
        assert_eq!(compute(VERSION_5, &[], &[("pml", "ucx")]), []);
        assert_eq!(compute(VERSION_5, &[], &[("pml", "^ob1")]), []);
        assert_eq!(compute(VERSION_5, &[], &[("btl", "uct,self")]), [("pml", "ob1".to_owned())]);
    }
}
