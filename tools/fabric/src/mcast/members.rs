//! Who can take part in a group, by their ports, their partitions and the links between them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::Result;
use serde::Serialize;

use crate::capacity::Capacity;
use crate::mad::Client;
use crate::mad::smp::Ask;
use crate::routes::{Forwarding, Trace, Turn};
use crate::survey::{Fault, PlacedFault, Survey};
use crate::topology::{Fabric, Label, Link, NodeId};

const KEYS_IN_BLOCK: u16 = 32;
const PARTITION: u16 = 0x7fff;

#[derive(Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum Obstacle {
    /// The subnet administrator refuses these two.
    Port(Capacity),
    Partition,
    /// It does not look at these.
    Link(Link),
    Route(PlacedFault),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(capacity) => write!(out, "refused: its port does only {capacity}"),
            Self::Partition => write!(out, "refused: its port is not in the partition"),
            Self::Link(link) => write!(out, "behind a lesser link: {link}"),
            Self::Route(fault) => write!(out, "not reached: {fault}"),
        }
    }
}

#[derive(Serialize)]
pub struct Excluded {
    #[serde(flatten)]
    pub member: Label,
    pub obstacles: Vec<Obstacle>,
}

/// What is known of a member before the group's rate and MTU are.
pub struct Member {
    label: Label,
    port: Capacity,
    pub in_partition: bool,
    /// Those between switches, on its routes to and from the hub.
    links: Vec<Link>,
    fault: Option<PlacedFault>,
}

/// The group's tree is made only when members join, so the unicast routes to and from `hub` stand for it.
pub fn examine(
    client: &mut Client,
    fabric: &Fabric,
    members: &[NodeId],
    hub: NodeId,
    sl: u8,
    pkey: u16,
) -> Result<Vec<Member>> {
    let forwarding = Forwarding::read(client, fabric, members)?;
    let both_ways = |&member: &NodeId| match member == hub {
        true => Vec::new(),
        false => vec![forwarding.trace(member, hub), forwarding.trace(hub, member)],
    };
    let traces: Vec<Vec<Trace>> = members.iter().map(both_ways).collect();
    let turns: Vec<Turn> = traces.iter().flatten().flat_map(|trace| trace.turns.clone()).collect();
    let mut inputs = BTreeMap::<NodeId, BTreeSet<u8>>::new();
    for turn in &turns {
        inputs.entry(turn.exit.node).or_default().insert(turn.input);
    }
    // A packet turns towards a member where it meets the member's route, and not only at the hub.
    let joining = |traces: &[Trace]| -> Vec<Turn> {
        let exits = traces.last().into_iter().flat_map(|from_hub| &from_hub.turns).map(|turn| turn.exit);
        let turns = exits.flat_map(|exit| inputs[&exit.node].iter().map(move |&input| Turn { exit, input }));
        turns.filter(|turn| turn.input != turn.exit.port).collect()
    };
    let all_turns = turns.iter().copied().chain(traces.iter().flat_map(|traces| joining(traces)));
    let survey = Survey::take(client, fabric, sl, all_turns)?;
    let partitions = in_partition(client, fabric, members, pkey)?;

    let examined = members.iter().zip(&traces).zip(partitions).map(|((&member, traces), in_partition)| {
        // A route's first and last links are the hosts' own.
        let inner = traces.iter().flat_map(|trace| trace.turns.iter().skip(1).rev().skip(1).rev());
        let unread =
            in_partition.err().map(|fault| PlacedFault { at: fabric.place(fabric.own_end(member)), fault });
        let on_routes = traces.iter().flat_map(|trace| survey.faults_on(fabric, trace));
        let where_others_join = joining(traces).into_iter().filter_map(|turn| {
            Some(PlacedFault { fault: survey.lane(turn).err()?, at: fabric.place(turn.exit) })
        });
        Member {
            label: fabric.nodes[member].label(),
            port: fabric.nodes[member].own().capacity,
            in_partition: in_partition != Ok(false),
            links: inner.filter_map(|turn| fabric.link(turn.exit)).collect(),
            fault: on_routes.chain(where_others_join).next().or(unread),
        }
    });
    Ok(examined.collect())
}

fn in_partition(
    client: &mut Client,
    fabric: &Fabric,
    members: &[NodeId],
    pkey: u16,
) -> Result<Vec<Result<bool, Fault>>> {
    let mut verdicts = vec![Ok(false); members.len()];
    for block in 0.. {
        let has_block =
            |index: usize| block < fabric.nodes[members[index]].info.partitions.div_ceil(KEYS_IN_BLOCK);
        let open: Vec<_> =
            (0..members.len()).filter(|&index| verdicts[index] == Ok(false) && has_block(index)).collect();
        if open.is_empty() {
            break;
        }
        let smps: Vec<_> = open
            .iter()
            .map(|&index| fabric.nodes[members[index]].smp(Ask::PartitionKeys { block }))
            .collect();
        for (index, answer) in open.into_iter().zip(client.smps("Reading partition tables", &smps)?) {
            let keys = answer.map_err(|failure| Fault::unread("partition", failure));
            verdicts[index] = keys.map(|keys| {
                keys.as_chunks().0.iter().any(|&key| (u16::from_be_bytes(key) ^ pkey) & PARTITION == 0)
            });
        }
    }
    Ok(verdicts)
}

impl Member {
    /// The most that its port and its links carry.
    pub fn capacity(&self) -> Capacity {
        self.links.iter().fold(self.port, |least, link| least.lesser(link.capacity))
    }

    pub fn exclusion(&self, group: Capacity) -> Option<Excluded> {
        let obstacles = [
            (!self.port.carries(group)).then_some(Obstacle::Port(self.port)),
            (!self.in_partition).then_some(Obstacle::Partition),
            self.links.iter().find(|link| !link.capacity.carries(group)).cloned().map(Obstacle::Link),
            self.fault.clone().map(Obstacle::Route),
        ];
        let obstacles: Vec<_> = obstacles.into_iter().flatten().collect();
        (!obstacles.is_empty()).then(|| Excluded { member: self.label.clone(), obstacles })
    }
}
