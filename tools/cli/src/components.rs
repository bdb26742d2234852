//! The components that the Open MPI on the `PATH` can load, and the values of their parameters.

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::open_mpi::{COMPONENT_PATH, OpenMpi, run_ompi_info};

pub struct Components {
    /// Pairs of framework and component.
    names: BTreeSet<(String, String)>,
    values: BTreeMap<String, String>,
    is_version_5: bool,
}

impl Components {
    /// All that load, selected or not, from `path` or else from Open MPI's own.
    pub fn query(host: &OpenMpi, path: Option<&str>) -> Result<Self> {
        let mut parameters = vec![("btl", ""), ("osc", ""), ("pml", "")];
        parameters.extend(path.map(|path| (COMPONENT_PATH, path)));
        Ok(Self::parse(&run_ompi_info("--all", &parameters)?, host.is_version_5()))
    }

    /// [`Self::query`], unless `cache` holds its result.
    pub fn query_once<'a>(cache: &'a OnceCell<Self>, host: &OpenMpi, path: Option<&str>) -> Result<&'a Self> {
        match cache.get() {
            Some(components) => Ok(components),
            None => Self::query(host, path).map(|components| cache.get_or_init(|| components)),
        }
    }

    pub fn parse(ompi_info_output: &str, is_version_5: bool) -> Self {
        let mut components = Self { names: BTreeSet::new(), values: BTreeMap::new(), is_version_5 };
        for line in ompi_info_output.lines() {
            match line.splitn(7, ':').collect::<Vec<_>>()[..] {
                ["mca", framework, name, "version", ..] => {
                    components.names.insert((framework.to_owned(), name.to_owned()));
                }
                ["mca", _, _, "param", name, "value", value] => {
                    components.values.insert(name.to_owned(), value.to_owned());
                }
                _ => {}
            }
        }
        components
    }

    pub fn list_names(&self, framework: &str) -> impl Iterator<Item = &str> {
        self.names.iter().filter(move |(own, _)| own == framework).map(|(_, name)| name.as_str())
    }

    /// Whether Open MPI accepts `name` in a list of components to include.
    pub fn contains(&self, framework: &str, name: &str) -> bool {
        let is_alias = self.is_version_5 && (framework, name) == ("btl", "vader");
        self.list_names(framework).any(|own| own == if is_alias { "sm" } else { name })
    }

    /// Whether the BTL `name` is installed, is not the plugin, and is not switched off.
    pub fn has_enabled_btl(&self, name: &str) -> bool {
        self.contains("btl", name)
            && match name {
                "verbs" => false,
                // In Open MPI 5 it is the alias that `install --as-openib` writes.
                "openib" => !self.is_version_5,
                // The default of 4.1.
                "uct" => self.get_value("btl_uct_memory_domains") != Some("none"),
                _ => true,
            }
    }

    /// A parameter's default, or its value from the files or the environment.
    pub fn get_value(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str)
    }
}
