//! Reads and sets the SL-to-VL tables of many nodes.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};

use super::plan::{self, Maps, Set};
use super::undo::SavedNode;
use crate::mad::Client;
use crate::mad::smp::{self, Ask, Pair, Tables};
use crate::topology::Node;

/// What one node should have, and what it had when it was last read.
pub struct Change<'a> {
    pub node: &'a Node,
    pub wanted: Maps,
    pub live: Maps,
    pub wildcards: bool,
}

impl<'a> Change<'a> {
    /// A node gets wildcards only if it advertises them, whatever `allow_wildcards` says.
    pub fn new(node: &'a Node, wanted: Maps, allow_wildcards: bool) -> Self {
        Self { node, wanted, live: Maps::new(), wildcards: allow_wildcards && node.switch.takes_wildcards }
    }

    pub fn sets(&self) -> Vec<Set> {
        if self.wildcards {
            plan::optimized(&self.wanted, &self.live)
        } else {
            plan::plain(&self.wanted, &self.live)
        }
    }

    pub fn differences(&self) -> usize {
        plan::differing(&self.wanted, &self.live).count()
    }

    /// A wildcard also reaches ports that are down, whose tables are not among the wanted ones.
    fn at_stake(&self) -> BTreeSet<Pair> {
        self.sets().into_iter().flat_map(|(tables, _)| plan::covered(self.node, tables)).collect()
    }
}

/// Reads `pairs` of each change into its `live`. A table that cannot be read is taken out, and the first such is returned.
fn read(
    client: &mut Client,
    changes: &mut [Change],
    pairs: impl Fn(&Change) -> Vec<Pair>,
) -> Result<Option<anyhow::Error>> {
    let wanted: Vec<_> = (changes.iter().enumerate())
        .flat_map(|(index, change)| pairs(change).into_iter().map(move |pair| (index, pair)))
        .collect();
    let smps: Vec<_> =
        wanted.iter().map(|&(index, pair)| changes[index].node.smp(Ask::SlMap(pair))).collect();
    let mut problem = None;
    for ((index, pair), answer) in wanted.into_iter().zip(client.smps("Reading SL-to-VL tables", &smps)?) {
        let Change { node, live, .. } = &mut changes[index];
        match answer {
            Ok(data) => drop(live.insert(pair, smp::sl_map(data))),
            Err(failure) => {
                live.remove(&pair);
                problem.get_or_insert_with(|| {
                    anyhow!("cannot read the SL-to-VL tables of {}: {failure}", node.label())
                });
            }
        }
    }
    Ok(problem)
}

fn all_wanted(change: &Change) -> Vec<Pair> {
    change.wanted.keys().copied().collect()
}

pub fn read_live(client: &mut Client, changes: &mut [Change]) -> Result<()> {
    read(client, changes, all_wanted)?.map_or(Ok(()), Err)
}

/// Like `read_live`, but gives up only the tables that cannot be read, and says whose they are.
pub fn keep_readable(client: &mut Client, changes: &mut [Change]) -> Result<Vec<String>> {
    read(client, changes, all_wanted)?;
    let problems = changes.iter_mut().filter_map(|Change { node, wanted, live, .. }| {
        let unread = wanted.extract_if(.., |pair, _| !live.contains_key(pair)).count();
        (unread > 0).then(|| {
            format!("{unread} of the tables of {} cannot be read, and are not restored", node.label())
        })
    });
    Ok(problems.collect())
}

/// Every table that `program` may change, as last read.
pub fn old_tables(client: &mut Client, changes: &mut [Change]) -> Result<Vec<SavedNode>> {
    let unread = |change: &Change| {
        change.at_stake().into_iter().filter(|pair| !change.live.contains_key(pair)).collect()
    };
    read(client, changes, unread)?.map_or(Ok(()), Err)?;
    let saved = changes.iter().map(|change| {
        let old = change.at_stake().into_iter().map(|pair| (pair, change.live[&pair])).collect();
        SavedNode::new(change.node.guid(), change.node.name.clone(), &old)
    });
    Ok(saved.collect())
}

pub struct Outcome {
    /// The plain Sets for tables that a wildcard missed.
    pub mends: usize,
    /// The first Set or reading that failed.
    pub problem: Option<anyhow::Error>,
}

/// Sends the Sets, and reads every wanted table back into `live`.
pub fn program(client: &mut Client, changes: &mut [Change]) -> Result<Outcome> {
    let mut problem = send(client, changes, |change| change.sets())?;
    problem = problem.or(read(client, changes, all_wanted)?);

    // OpenSM takes a wildcard to leave out a base port 0, and a switch may honour less than it advertises.
    let missed = |change: &Change| {
        if change.wildcards { plan::plain(&change.wanted, &change.live) } else { Vec::new() }
    };
    let mends = changes.iter().map(|change| missed(change).len()).sum();
    problem = problem.or(send(client, changes, missed)?);
    let mended = |change: &Change| {
        missed(change).into_iter().flat_map(|(tables, _)| plan::covered(change.node, tables)).collect()
    };
    problem = problem.or(read(client, changes, mended)?);
    Ok(Outcome { mends, problem })
}

fn send(
    client: &mut Client,
    changes: &[Change],
    sets: impl Fn(&Change) -> Vec<Set>,
) -> Result<Option<anyhow::Error>> {
    let sets = changes.iter().flat_map(|change| sets(change).into_iter().map(|set| (change.node, set)));
    // A MAD may be overtaken or repeated, so the exceptions wait until each Set of all tables is answered.
    let (whole, parts): (Vec<_>, Vec<_>) = sets.partition(|(_, (tables, _))| *tables == Tables::All);
    let mut problem = None;
    for round in [whole, parts] {
        let smps: Vec<_> =
            round.iter().map(|&(node, (tables, map))| node.smp(Ask::SetSlMap(tables, map))).collect();
        for ((node, _), answer) in round.iter().zip(client.smps("Setting SL-to-VL tables", &smps)?) {
            if let Err(failure) = answer {
                problem.get_or_insert_with(|| {
                    anyhow!(
                        "cannot set a table of {}: {failure}; a protected subnet needs --m-key",
                        node.label()
                    )
                });
            }
        }
    }
    Ok(problem)
}
