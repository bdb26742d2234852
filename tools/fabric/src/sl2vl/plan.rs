//! The tables that a node should have, and the fewest Sets that give it them. Nothing here sends a MAD.

use std::collections::BTreeMap;

use crate::lanes::SlMap;
use crate::mad::smp::{Pair, Tables};
use crate::topology::Node;

pub type Maps = BTreeMap<Pair, SlMap>;
pub type Set = (Tables, SlMap);

/// As OpenSM programs a node: every input, down or not, to every output that is up.
pub fn wanted(node: &Node, map: SlMap) -> Maps {
    if !node.own().maps_levels {
        return Maps::new();
    }
    if !node.is_switch() {
        return Maps::from([(Pair::default(), map.fitted(node.own().lanes))]);
    }
    let live = node.numbered_ports().filter(|&(number, port)| is_output(node, number) && port.info.is_up);
    live.flat_map(|(output, port)| {
        covered(node, Tables::Into(output)).map(|pair| (pair, map.fitted(port.info.lanes)))
    })
    .collect()
}

/// Port 0 is always an input, but an output only if it is enhanced.
fn is_output(node: &Node, port: u8) -> bool {
    node.has_port(port) && (port != 0 || node.switch.enhanced_port_0)
}

pub fn has_table(node: &Node, pair: Pair) -> bool {
    node.own().maps_levels
        && if node.is_switch() {
            node.has_port(pair.input) && is_output(node, pair.output)
        } else {
            pair == Pair::default()
        }
}

/// Each table that a Set may change.
pub fn covered(node: &Node, tables: Tables) -> impl Iterator<Item = Pair> {
    let every = 0..=node.info.ports;
    let (outputs, inputs) = match tables {
        Tables::One(Pair { output, input }) => (output..=output, input..=input),
        Tables::Into(output) => (output..=output, every),
        Tables::All => (every.clone(), every),
    };
    outputs
        .flat_map(move |output| inputs.clone().map(move |input| Pair { output, input }))
        .filter(|&pair| has_table(node, pair))
}

pub fn differing<'a>(wanted: &'a Maps, live: &'a Maps) -> impl Iterator<Item = (Pair, SlMap)> + 'a {
    wanted.iter().filter(|(pair, map)| live.get(pair) != Some(map)).map(|(&pair, &map)| (pair, map))
}

pub fn plain(wanted: &Maps, live: &Maps) -> Vec<Set> {
    differing(wanted, live).map(|(pair, map)| (Tables::One(pair), map)).collect()
}

/// `wanted` must give all inputs of an output the same map. A Set of all tables comes first.
pub fn optimized(wanted: &Maps, live: &Maps) -> Vec<Set> {
    let by_output = |(pair, map): (Pair, SlMap)| (Tables::Into(pair.output), map);
    let outputs: BTreeMap<_, _> = differing(wanted, &Maps::new()).map(by_output).collect();
    let stale: BTreeMap<_, _> = differing(wanted, live).map(by_output).collect();

    let mut votes = BTreeMap::<SlMap, usize>::new();
    outputs.values().for_each(|&map| *votes.entry(map).or_default() += 1);
    let Some((commonest, _)) = votes.into_iter().max_by_key(|&(_, votes)| votes) else { return Vec::new() };
    let exceptions = outputs.into_iter().filter(|&(_, map)| map != commonest);
    let whole: Vec<_> = [(Tables::All, commonest)].into_iter().chain(exceptions).collect();
    // Setting all tables leaves the exceptions wrong for a moment, so it must be worth it.
    if whole.len() < stale.len() { whole } else { stale.into_iter().collect() }
}
