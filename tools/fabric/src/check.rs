//! `fabric check`: is a service level carried between all hosts?

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use serde::Serialize;

use crate::hosts::{self, HostsFile};
use crate::mad::Client;
use crate::output::{self, counted, ranges};
use crate::routes::{DeadEnd, Forwarding, Turn};
use crate::survey::{Fault, PlacedFault, Survey};
use crate::topology::{End, Fabric, Label, NodeId};
use crate::{discover, text};

/// Follow the switches' tables between all hosts, and name each port that does not carry a service level
///
/// The exit status is 0 only if the level is carried everywhere.
#[derive(clap::Args)]
pub struct Arguments {
    /// The service level
    #[arg(long, value_name = "N", value_parser = text::service_level())]
    pub sl: u8,
    /// Only the hosts in this file, one on each line, as in Open MPI's hostfile
    #[arg(long, value_name = "FILE")]
    pub hosts: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Report {
    sl: u8,
    pub carried: bool,
    host_ports: usize,
    routes: usize,
    mads: u32,
    pub findings: Vec<Finding>,
    /// Nodes that could not be read, on no route between the chosen hosts.
    warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    #[serde(flatten)]
    pub fault: PlacedFault,
    /// The switch's input ports for which it holds, if it depends on them.
    pub inputs: Vec<u8>,
    pub routes: usize,
    example: Option<Example>,
}

#[derive(Debug, Serialize)]
struct Example {
    from: Label,
    to: Label,
}

/// How many routes do a thing, and the hosts of the first.
#[derive(Clone, Copy, Default)]
struct Tally {
    routes: usize,
    first: Option<[NodeId; 2]>,
}

impl Tally {
    fn add(&mut self, other: Self) {
        self.routes += other.routes;
        self.first = self.first.or(other.first);
    }
}

struct Traffic {
    routes: usize,
    turns: BTreeMap<Turn, Tally>,
    dead_ends: BTreeMap<DeadEnd, Tally>,
}

impl Traffic {
    fn between(fabric: &Fabric, forwarding: &Forwarding, hosts: &[NodeId]) -> Self {
        // There are millions of steps, so they are counted in a square for each node, by output and input.
        let sides: Vec<_> =
            fabric.nodes.iter().map(|node| usize::from(node.info.ports.max(node.own_number())) + 1).collect();
        let mut squares: Vec<_> = sides.iter().map(|side| vec![Tally::default(); side * side]).collect();
        let (mut routes, mut dead_ends) = (0, BTreeMap::<_, Tally>::new());
        for &to in hosts {
            for lid in fabric.nodes[to].lids() {
                for &from in hosts.iter().filter(|&&from| from != to) {
                    let one = Tally { routes: 1, first: Some([from, to]) };
                    routes += 1;
                    let count = |Turn { exit: End { node, port }, input }| {
                        squares[node][usize::from(port) * sides[node] + usize::from(input)].add(one);
                    };
                    if let Err(dead_end) = forwarding.follow(from, to, lid, count) {
                        dead_ends.entry(dead_end).or_default().add(one);
                    }
                }
            }
        }
        let mut turns = BTreeMap::new();
        for (node, (square, side)) in squares.into_iter().zip(sides).enumerate() {
            let taken = square.into_iter().enumerate().filter(|(_, tally)| tally.routes != 0);
            let turn = |cell: usize| Turn {
                exit: End { node, port: (cell / side) as u8 },
                input: (cell % side) as u8,
            };
            turns.extend(taken.map(|(cell, tally)| (turn(cell), tally)));
        }
        Self { routes, turns, dead_ends }
    }
}

pub fn run(client: &mut Client, &Arguments { sl, ref hosts }: &Arguments) -> Result<Report> {
    let file = hosts.as_deref().map(HostsFile::read).transpose()?;
    let fabric = &discover::managed_fabric(client)?;
    let hosts = hosts::chosen(fabric, file.as_ref())?;
    let (active, idle): (Vec<_>, Vec<_>) =
        hosts.iter().partition(|&&host| fabric.nodes[host].own().is_active);
    let traffic = Traffic::between(fabric, &Forwarding::read(client, fabric, &active)?, &active);
    let survey = Survey::take(client, fabric, sl, traffic.turns.keys().copied())?;

    let mut found: BTreeMap<(End, Fault), (Tally, Vec<u8>)> =
        traffic.dead_ends.into_iter().map(|(dead_end, tally)| (dead_end, (tally, Vec::new()))).collect();
    for (turn, fault) in survey.faults() {
        let (tally, inputs) = found.entry((turn.exit, fault)).or_default();
        tally.add(traffic.turns[&turn]);
        inputs.extend(fabric.nodes[turn.exit.node].is_switch().then_some(turn.input));
    }
    for host in idle {
        found.entry((fabric.own_end(host), Fault::NotActive)).or_default();
    }
    // What cannot be read may be a host, so "all hosts" is not shown. A port of each of a job's hosts has been found.
    let mut warnings = Vec::new();
    for (&(end, _), gap) in fabric.unread.iter().zip(fabric.gaps()) {
        if file.is_none() {
            found.entry((end, Fault::UnreadPeer)).or_default();
        } else if !found.contains_key(&(end, Fault::UnreadPeer)) {
            warnings.push(format!("{gap}; it may hide another port of a listed host"));
        }
    }

    let findings = found.into_iter().map(|((end, fault), (tally, inputs))| Finding {
        fault: PlacedFault { at: fabric.place(end), fault },
        inputs,
        routes: tally.routes,
        example: tally
            .first
            .map(|[from, to]| Example { from: fabric.nodes[from].label(), to: fabric.nodes[to].label() }),
    });
    let findings: Vec<_> = findings.collect();
    Ok(Report {
        sl,
        carried: findings.is_empty(),
        host_ports: hosts.len(),
        routes: traffic.routes,
        mads: client.sent(),
        findings,
        warnings,
    })
}

impl output::Report for Report {
    fn is_good(&self) -> bool {
        self.carried
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.carried {
            writeln!(out, "NODE\tPORT\tFROM PORTS\tROUTES\tFOR EXAMPLE\tFAULT")?;
        }
        for Finding { fault: PlacedFault { at, fault }, inputs, routes, example } in &self.findings {
            let inputs = ranges(inputs);
            let example = example.as_ref().map_or("-".to_owned(), |Example { from, to }| {
                format!("\"{}\" to \"{}\"", from.name, to.name)
            });
            writeln!(out, "{}\t{}\t{inputs}\t{routes}\t{example}\t{fault}", at.node, at.port)?;
        }
        for warning in &self.warnings {
            writeln!(out, "Warning: {warning}.")?;
        }
        let scope =
            format!("{} between {}", counted(self.routes, "route"), counted(self.host_ports, "host port"));
        match self.findings.len() {
            0 => writeln!(out, "SL {} is carried everywhere: {scope}.", self.sl),
            faults => {
                writeln!(out, "SL {} fails the check: {} in {scope}.", self.sl, counted(faults, "fault"))
            }
        }
    }
}
