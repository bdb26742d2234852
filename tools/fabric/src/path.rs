//! `fabric path`: what a connection between two hosts can use.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail, ensure};
use btl_verbs::config::Ladder;
use serde::Serialize;

use crate::capacity::Capacity;
use crate::mad::Client;
use crate::mad::sa::PathRecord;
use crate::routes::{Forwarding, Trace};
use crate::survey::{PlacedFault, Survey};
use crate::topology::{Fabric, Link};
use crate::{discover, hosts, output, text};

/// Show the service level, MTU, rate and limiting link between two hosts, and the settings that fit
///
/// The exit status is 0 only if the service level is carried both ways.
#[derive(clap::Args)]
pub struct Arguments {
    /// A host: its name, its node description, a port GUID with 0x, or lid:N
    pub a: String,
    /// The other host
    pub b: String,
    /// The service level [default: the one that the subnet administrator gives]
    #[arg(long, value_name = "N", value_parser = text::service_level())]
    pub sl: Option<u8>,
}

#[derive(Serialize)]
pub struct Report {
    sl: u8,
    /// What both directions and the subnet administrator allow.
    #[serde(flatten)]
    pub capacity: Capacity,
    there: Direction,
    back: Direction,
    /// `None` if it offers no path.
    administrator: Option<PathRecord>,
    /// Empty if there is a fault.
    settings: BTreeMap<&'static str, String>,
    faults: Vec<PlacedFault>,
}

#[derive(Serialize)]
struct Direction {
    hops: Vec<Hop>,
    #[serde(flatten)]
    capacity: Capacity,
    /// Of the slowest links, the first with the smallest MTU.
    limiting_link: Link,
    /// The packet times that the sender must idle after each packet, to keep to the connection's rate.
    inter_packet_delay: u32,
}

#[derive(Serialize)]
struct Hop {
    #[serde(flatten)]
    link: Link,
    lane: Option<u8>,
}

fn hops(fabric: &Fabric, trace: &Trace, survey: &Survey) -> Vec<Hop> {
    let hop = |&turn| Some(Hop { lane: survey.lane(turn).ok(), link: fabric.link(turn.exit)? });
    trace.turns.iter().filter_map(hop).collect()
}

fn least(hops: &[Hop]) -> Capacity {
    hops.iter().fold(hops[0].link.capacity, |least, hop| least.lesser(hop.link.capacity))
}

impl Direction {
    fn new(hops: Vec<Hop>, connection: Capacity) -> Self {
        let links = hops.iter().map(|hop| &hop.link);
        let limiting = links.min_by_key(|link| (link.capacity.rate.rank(), link.capacity.mtu.rank()));
        Self {
            capacity: least(&hops),
            limiting_link: limiting.expect("a whole route has a link").clone(),
            inter_packet_delay: connection.rate.inter_packet_delay(hops[0].link.capacity.rate),
            hops,
        }
    }
}

pub fn run(client: &mut Client, arguments: &Arguments) -> Result<Report> {
    let fabric = &discover::managed_fabric(client)?;
    let (a, b) = (hosts::one(fabric, &arguments.a)?, hosts::one(fabric, &arguments.b)?);
    ensure!(a != b, "both names mean {}; a path needs two ports", fabric.nodes[a].label());
    let forwarding = Forwarding::read(client, fabric, &[a, b])?;
    let traces = [forwarding.trace(a, b), forwarding.trace(b, a)];
    if let Some((end, fault)) = traces.iter().find_map(|trace| trace.dead_end) {
        bail!("the route is broken {}", PlacedFault { at: fabric.place(end), fault });
    }

    let record = fabric.administrator().path(client, fabric.nodes[a].own().lid, fabric.nodes[b].own().lid)?;
    let sl = match (arguments.sl, record) {
        (Some(sl), _) | (None, Ok(PathRecord { sl, .. })) => sl,
        (None, Err(refusal)) => bail!(
            "the subnet administrator offers no path: {refusal}; the hosts may share no partition, or their \
             service level is dropped, which --sl N shows"
        ),
    };
    let survey = Survey::take(client, fabric, sl, traces.iter().flat_map(|trace| trace.turns.clone()))?;
    let faults: Vec<_> = traces.iter().flat_map(|trace| survey.faults_on(fabric, trace)).collect();

    let [there, back] = traces.each_ref().map(|trace| hops(fabric, trace, &survey));
    let links = least(&there).lesser(least(&back));
    // A QoS policy may allow less than the links do.
    let capacity = record.map_or(links, |record| links.lesser(record.capacity));
    let settings = [
        ("btl_verbs_ib_service_level", sl.to_string()),
        ("btl_verbs_mtu", capacity.mtu.bytes().to_string()),
        ("btl_verbs_static_rate", capacity.rate.gigabits().unwrap_or(0.0).to_string()),
    ];
    Ok(Report {
        sl,
        capacity,
        there: Direction::new(there, capacity),
        back: Direction::new(back, capacity),
        administrator: record.ok(),
        settings: if faults.is_empty() && record.is_ok() { settings.into() } else { BTreeMap::new() },
        faults,
    })
}

impl output::Report for Report {
    fn is_good(&self) -> bool {
        self.faults.is_empty() && self.administrator.is_some()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sl, capacity, there, back, .. } = self;
        writeln!(out, "WAY\tFROM\tTO\tLANE\tLINK")?;
        for (way, direction) in [("there", there), ("back", back)] {
            for Hop { link, lane } in &direction.hops {
                let lane = lane.map_or("-".to_owned(), |lane| format!("VL{lane}"));
                writeln!(out, "{way}\t{}\t{}\t{lane}\t{}", link.from, link.to, link.capacity)?;
            }
        }
        writeln!(
            out,
            "\nService level\t{sl}\nMTU\t{}\nStatic rate\t{} (code {})",
            capacity.mtu,
            capacity.rate,
            capacity.rate.code()
        )?;
        writeln!(
            out,
            "Inter-packet delay\t{} there, {} back",
            there.inter_packet_delay, back.inter_packet_delay
        )?;
        writeln!(out, "Limiting link\t{}", there.limiting_link)?;
        if back.capacity != there.capacity {
            writeln!(out, "Limiting link back\t{}", back.limiting_link)?;
        }
        match self.administrator {
            Some(PathRecord { sl, pkey, capacity }) => {
                writeln!(out, "Administrator\tSL {sl}, {capacity}, P_Key {pkey:#06x}")?
            }
            None => writeln!(out, "Administrator\toffers no path, so no connection can be made")?,
        }
        for fault in &self.faults {
            writeln!(out, "Fault\t{fault}")?;
        }
        if !self.settings.is_empty() {
            let options: Vec<_> =
                self.settings.iter().map(|(name, value)| format!("--mca {name} {value}")).collect();
            writeln!(out, "Settings\t{}", options.join(" "))?;
        }
        Ok(())
    }
}
