//! What `sl2vl` prints.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use serde::Serialize;

use super::plan;
use super::program::Change;
use crate::lanes::SlMap;
use crate::output::{Report, counted, ranges};
use crate::topology::Label;

#[derive(PartialEq, Serialize)]
pub struct Plan {
    tables: usize,
    pub differing: usize,
    pub mads: usize,
    /// Those that differ.
    nodes: Vec<NodePlan>,
    pub opensm_conf: Vec<String>,
}

#[derive(PartialEq, Serialize)]
struct NodePlan {
    #[serde(flatten)]
    node: Label,
    optimized: bool,
    differing: usize,
    differences: Vec<Difference>,
    mads: Vec<PlannedSet>,
}

/// Holds for each of the inputs to each of the outputs. On a host, both are empty.
#[derive(PartialEq, Serialize)]
struct Difference {
    outputs: Vec<u8>,
    inputs: Vec<u8>,
    live: Option<SlMap>,
    wanted: SlMap,
}

#[derive(PartialEq, Serialize)]
struct PlannedSet {
    modifier: u32,
    map: SlMap,
}

fn differences(change: &Change) -> Vec<Difference> {
    let mut inputs = BTreeMap::<_, Vec<u8>>::new();
    for (pair, wanted) in plan::differing(&change.wanted, &change.live) {
        inputs.entry((pair.output, change.live.get(&pair).copied(), wanted)).or_default().push(pair.input);
    }
    let mut outputs = BTreeMap::<_, Vec<u8>>::new();
    for ((output, live, wanted), inputs) in inputs {
        outputs.entry((inputs, live, wanted)).or_default().push(output);
    }
    let ports = |ports| if change.node.is_switch() { ports } else { Vec::new() };
    let difference = |((inputs, live, wanted), outputs)| Difference {
        outputs: ports(outputs),
        inputs: ports(inputs),
        live,
        wanted,
    };
    outputs.into_iter().map(difference).collect()
}

impl Plan {
    pub fn of(changes: &[Change]) -> Self {
        let nodes = changes.iter().filter(|change| change.differences() != 0).map(|change| NodePlan {
            node: change.node.label(),
            optimized: change.wildcards,
            differing: change.differences(),
            differences: differences(change),
            mads: change
                .sets()
                .into_iter()
                .map(|(tables, map)| PlannedSet { modifier: tables.modifier(), map })
                .collect(),
        });
        let nodes: Vec<_> = nodes.collect();
        Self {
            tables: changes.iter().map(|change| change.wanted.len()).sum(),
            differing: nodes.iter().map(|node| node.differing).sum(),
            mads: nodes.iter().map(|node| node.mads.len()).sum(),
            nodes,
            opensm_conf: Vec::new(),
        }
    }
}

impl Report for Plan {
    fn is_good(&self) -> bool {
        true
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nodes.is_empty() {
            writeln!(out, "The live tables are as wanted ({} read).", self.tables)?;
        } else {
            writeln!(out, "NODE\tMADS\tPORTS\tFROM PORTS\tLIVE\tWANTED")?;
            for NodePlan { node, optimized, differences, mads, .. } in &self.nodes {
                let mut head =
                    format!("{node}\t{}{}", mads.len(), if *optimized { " (wildcard)" } else { "" });
                for Difference { outputs, inputs, live, wanted } in differences {
                    let live = live.map_or("unread".to_owned(), |map| map.to_string());
                    writeln!(out, "{head}\t{}\t{}\t{live}\t{wanted}", ranges(outputs), ranges(inputs))?;
                    head = "\t".to_owned();
                }
            }
            writeln!(
                out,
                "Tables that differ: {} of {}. MADs needed: {}.",
                self.differing, self.tables, self.mads
            )?;
        }
        if !self.opensm_conf.is_empty() {
            writeln!(out, "\n# For opensm.conf:\n{}", self.opensm_conf.join("\n"))?;
        }
        Ok(())
    }
}

#[derive(PartialEq, Serialize)]
pub struct Applied {
    /// Sets, without `mends`.
    pub mads: usize,
    pub mends: usize,
    pub undo_file: Option<PathBuf>,
    /// What reading back showed.
    pub read_back: Plan,
    pub problems: Vec<String>,
}

impl Report for Applied {
    fn is_good(&self) -> bool {
        self.read_back.differing == 0 && self.problems.is_empty()
    }
}

impl fmt::Display for Applied {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.undo_file {
            Some(file) => writeln!(
                out,
                "Sent {}. To go back, give `sl2vl apply` the option --undo {file:?}",
                counted(self.mads, "MAD")
            )?,
            None => writeln!(out, "Nothing was changed.")?,
        }
        if self.mends != 0 {
            writeln!(out, "Sent {} more, for tables that the wildcards missed.", self.mends)?;
        }
        write!(out, "{}", self.read_back)?;
        self.problems.iter().try_for_each(|problem| writeln!(out, "Error: {problem}."))
    }
}
