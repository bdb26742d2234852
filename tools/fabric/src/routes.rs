//! Follows the switches' forwarding tables from host to host.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::mad::smp::{Ask, LIDS_IN_BLOCK, MOST_HOPS, Pair};
use crate::mad::{Client, Failure};
use crate::survey::Fault;
use crate::topology::{End, Fabric, NodeId};

const NO_PORT: u8 = 0xff;

/// A packet's way through a node. It starts on a host with input 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Turn {
    pub exit: End,
    pub input: u8,
}

impl Turn {
    /// Whose SL-to-VL table applies.
    pub fn pair(self, fabric: &Fabric) -> Pair {
        match fabric.nodes[self.exit.node].is_switch() {
            true => Pair { output: self.exit.port, input: self.input },
            false => Pair::default(),
        }
    }
}

/// Where a packet is lost, and why.
pub type DeadEnd = (End, Fault);

pub struct Forwarding<'a> {
    fabric: &'a Fabric,
    /// For each node, the output port by LID.
    tables: Vec<Result<Vec<u8>, Failure>>,
}

impl<'a> Forwarding<'a> {
    /// Reads the blocks that hold the LIDs of `hosts`.
    pub fn read(client: &mut Client, fabric: &'a Fabric, hosts: &[NodeId]) -> Result<Self> {
        let blocks: BTreeSet<_> =
            hosts.iter().flat_map(|&host| fabric.nodes[host].lids()).map(|lid| lid / LIDS_IN_BLOCK).collect();
        let switches = || fabric.nodes.iter().enumerate().filter(|(_, node)| node.is_switch());
        let wanted: Vec<_> = (blocks.iter())
            .flat_map(|&block| {
                switches()
                    .filter(move |(_, node)| block <= node.switch.top_lid / LIDS_IN_BLOCK)
                    .map(move |(id, _)| (id, block))
            })
            .collect();
        let smps: Vec<_> =
            wanted.iter().map(|&(id, block)| fabric.nodes[id].smp(Ask::Forwarding { block })).collect();

        let empty = fabric.nodes.iter().map(|node| Ok(vec![NO_PORT; usize::from(node.switch.top_lid) + 1]));
        let mut tables: Vec<_> = empty.collect();
        for ((id, block), answer) in wanted.into_iter().zip(client.smps("Reading forwarding tables", &smps)?)
        {
            match (&mut tables[id], answer) {
                (Ok(table), Ok(ports)) => {
                    let entries = table[usize::from(block * LIDS_IN_BLOCK)..].iter_mut();
                    entries.zip(ports).for_each(|(entry, port)| *entry = port);
                }
                (table, Err(failure)) => *table = Err(failure),
                (Err(_), Ok(_)) => {}
            }
        }
        Ok(Self { fabric, tables })
    }

    /// Shows `visit` each turn of a packet from `from` to `lid`, which is one of `to`'s.
    pub fn follow(
        &self,
        from: NodeId,
        to: NodeId,
        lid: u16,
        mut visit: impl FnMut(Turn),
    ) -> Result<(), DeadEnd> {
        let fabric = self.fabric;
        let mut turn = Turn { exit: fabric.own_end(from), input: 0 };
        for _ in 0..=MOST_HOPS {
            let port = fabric.port(turn.exit);
            if !port.info.is_active {
                return Err((turn.exit, Fault::NotActive));
            }
            let entry = port.peer.ok_or((turn.exit, Fault::UnreadPeer))?;
            visit(turn);
            let node = &fabric.nodes[entry.node];
            if !node.is_switch() {
                return if entry.node == to { Ok(()) } else { Err((turn.exit, Fault::WrongHost)) };
            }
            let own = End { port: 0, ..entry };
            let table = self.tables[entry.node]
                .as_ref()
                .map_err(|&failure| (own, Fault::unread("forwarding", failure)))?;
            let output = table
                .get(usize::from(lid))
                .filter(|&&port| port != 0 && port != NO_PORT && node.has_port(port));
            turn = Turn {
                exit: End { port: *output.ok_or((own, Fault::NoRoute))?, ..entry },
                input: entry.port,
            };
        }
        Err((turn.exit, Fault::Loop))
    }

    /// The route to the base LID of `to`, as far as it goes.
    pub fn trace(&self, from: NodeId, to: NodeId) -> Trace {
        let mut turns = Vec::new();
        let dead_end = self.follow(from, to, self.fabric.nodes[to].own().lid, |turn| turns.push(turn)).err();
        Trace { turns, dead_end }
    }
}

pub struct Trace {
    pub turns: Vec<Turn>,
    pub dead_end: Option<DeadEnd>,
}
