//! Walks the subnet outwards from the local port, a hop at a time.

use std::collections::{HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use crate::mad::smp::{self, Ask, Data, Kind, MOST_HOPS, NodeInfo, PortInfo, Smp, SwitchInfo};
use crate::mad::{Client, Failure};
use crate::topology::{End, Fabric, LOCAL, Node, NodeId, Port};

const ACTIVITY: &str = "Discovering nodes";

/// Also makes sure that a subnet manager is running: without one, no job could connect.
pub fn managed_fabric(client: &mut Client) -> Result<Fabric> {
    let fabric = local_node(client)?;
    fabric.administrator().greet(client)?;
    explore(client, fabric)
}

pub fn fabric(client: &mut Client) -> Result<Fabric> {
    let fabric = local_node(client)?;
    explore(client, fabric)
}

fn local_node(client: &mut Client) -> Result<Fabric> {
    const UNREADABLE: &str = "cannot read the local port; a protected subnet needs --m-key";
    let info = client.smps(ACTIVITY, &[Smp { route: &[], ask: Ask::NodeInfo }])?[0].context(UNREADABLE)?;
    let node = read_nodes(client, &[(&[], NodeInfo::decode(&info))])?.remove(0).context(UNREADABLE)?;
    ensure!(
        node.own().is_up,
        "the local port is down; look at its cable, or choose another with --device and --port"
    );
    ensure!(
        node.own().is_active && node.own().manager_lid != 0,
        "no subnet manager has set up the local port; start one, such as opensm"
    );
    Ok(Fabric { nodes: vec![node], unread: Vec::new() })
}

fn explore(client: &mut Client, mut fabric: Fabric) -> Result<Fabric> {
    let mut known = HashMap::from([(fabric.nodes[LOCAL].info.port_guid, LOCAL)]);
    let mut frontier = 0..1;
    while !frontier.is_empty() {
        let exits = open_exits(&fabric, frontier.clone())?;
        let probes: Vec<_> = exits.iter().map(|(_, route)| Smp { route, ask: Ask::NodeInfo }).collect();
        let answers = client.smps(ACTIVITY, &probes)?;
        let infos: Vec<_> =
            answers.into_iter().map(|answer| answer.map(|data| NodeInfo::decode(&data))).collect();

        let mut seen = HashSet::new();
        let new: Vec<_> = (probes.iter().zip(&infos))
            .filter_map(|(probe, info)| Some((probe.route, info.ok()?)))
            .filter(|(_, info)| !known.contains_key(&info.port_guid) && seen.insert(info.port_guid))
            .collect();
        let mut failed = HashMap::new();
        for (node, (_, info)) in read_nodes(client, &new)?.into_iter().zip(&new) {
            match node {
                Ok(node) => {
                    known.insert(info.port_guid, fabric.nodes.len());
                    fabric.nodes.push(node);
                }
                Err(failure) => drop(failed.insert(info.port_guid, failure)),
            }
        }

        for (&(exit, _), info) in exits.iter().zip(infos) {
            let peer = info.and_then(|info| match known.get(&info.port_guid) {
                Some(&node) => Ok(End { node, port: info.arrival }),
                None => Err(failed[&info.port_guid]),
            });
            match peer {
                Ok(peer) => join(&mut fabric, exit, peer)?,
                Err(failure) => fabric.unread.push((exit, failure)),
            }
        }
        frontier = frontier.end..fabric.nodes.len();
    }
    // A link that failed from one end may have been found from the other.
    let unread = std::mem::take(&mut fabric.unread);
    fabric.unread = unread.into_iter().filter(|&(end, _)| fabric.port(end).peer.is_none()).collect();
    Ok(fabric)
}

/// The ports of `nodes` that lead somewhere unknown, each with the route through it.
fn open_exits(fabric: &Fabric, nodes: impl Iterator<Item = NodeId>) -> Result<Vec<(End, Vec<u8>)>> {
    let mut exits = Vec::new();
    for id in nodes {
        let node = &fabric.nodes[id];
        for (port, _) in node
            .numbered_ports()
            .filter(|&(number, port)| number != 0 && port.info.is_up && port.peer.is_none())
        {
            ensure!(
                node.route.len() < MOST_HOPS,
                "the fabric goes on beyond {}, {MOST_HOPS} hops away, where no MAD can follow",
                node.label()
            );
            exits.push((End { node: id, port }, [&node.route[..], &[port]].concat()));
        }
    }
    Ok(exits)
}

fn join(fabric: &mut Fabric, exit: End, peer: End) -> Result<()> {
    let node = &fabric.nodes[peer.node];
    ensure!(
        peer.port != 0
            && node.has_port(peer.port)
            && fabric.port(peer).peer.is_none_or(|other| other == exit),
        "the node behind {} has the GUID {} of {}; two nodes share it, or cables were moved just now",
        fabric.place(exit),
        node.guid(),
        node.label()
    );
    fabric.port_mut(exit).peer = Some(peer);
    fabric.port_mut(peer).peer = Some(exit);
    Ok(())
}

fn questions(info: &NodeInfo) -> Vec<Ask> {
    let mut asks = vec![Ask::NodeDescription];
    match info.kind {
        Kind::Switch => asks.extend([Ask::SwitchInfo].into_iter().chain((0..=info.ports).map(Ask::PortInfo))),
        Kind::Host | Kind::Router => asks.push(Ask::PortInfo(info.arrival)),
    }
    asks
}

fn read_nodes(client: &mut Client, nodes: &[(&[u8], NodeInfo)]) -> Result<Vec<Result<Node, Failure>>> {
    let smps: Vec<_> = (nodes.iter())
        .flat_map(|(route, info)| questions(info).into_iter().map(|ask| Smp { route, ask }))
        .collect();
    let answers = client.smps(ACTIVITY, &smps)?;
    let mut rest = &answers[..];
    let nodes = nodes.iter().map(|&(route, info)| {
        let own;
        (own, rest) = rest.split_at(questions(&info).len());
        let own: Vec<Data> = own.iter().copied().collect::<Result<_, _>>()?;
        let (switch, ports) = match info.kind {
            Kind::Switch => (SwitchInfo::decode(&own[1]), &own[2..]),
            Kind::Host | Kind::Router => (SwitchInfo::default(), &own[1..]),
        };
        let ports =
            ports.iter().map(|data| Port { info: PortInfo::decode(data, &ports[0]), peer: None }).collect();
        Ok(Node { name: smp::description(&own[0]), route: route.to_vec(), info, switch, ports })
    });
    Ok(nodes.collect())
}
