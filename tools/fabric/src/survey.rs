//! What becomes of a service level at each turn, by the nodes' own SL-to-VL and arbitration tables.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::Serialize;

use crate::lanes::DROP;
use crate::mad::smp::{self, Ask};
use crate::mad::{Client, Failure};
use crate::routes::{Trace, Turn};
use crate::topology::{End, Fabric, Place};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, thiserror::Error)]
#[serde(tag = "fault", rename_all = "snake_case")]
pub enum Fault {
    #[error("dropped: it maps to VL15")]
    Dropped,
    #[error("maps to VL{lane}, but the link's last lane is VL{}", lanes - 1)]
    BeyondLanes { lane: u8, lanes: u8 },
    #[error("maps to VL{lane}, which has no arbitration weight")]
    NoWeight { lane: u8 },
    #[error("the port is not active")]
    NotActive,
    #[error("the forwarding table has no port for the destination")]
    NoRoute,
    #[error("the route ends at another host")]
    WrongHost,
    #[error("the route runs in a circle")]
    Loop,
    #[error("the node behind this port cannot be read")]
    UnreadPeer,
    #[error("its {table} table cannot be read: {failure}")]
    UnreadTable {
        table: &'static str,
        #[serde(skip)]
        failure: Failure,
    },
}

impl Fault {
    pub fn unread(table: &'static str, failure: Failure) -> Self {
        Self::UnreadTable { table, failure }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct PlacedFault {
    pub at: Place,
    #[serde(flatten)]
    pub fault: Fault,
}

impl std::fmt::Display for PlacedFault {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "at {}, {}", self.at, self.fault)
    }
}

/// The lane that the level takes at each turn, or what stops it.
pub struct Survey(BTreeMap<Turn, Result<u8, Fault>>);

impl Survey {
    /// Reads each table once, however often its turn is given.
    pub fn take(
        client: &mut Client,
        fabric: &Fabric,
        sl: u8,
        turns: impl IntoIterator<Item = Turn>,
    ) -> Result<Self> {
        // A node that maps no levels has only lane 0.
        let mut survey = Self(turns.into_iter().map(|turn| (turn, Ok(0))).collect());
        survey.read_lanes(client, fabric, sl)?;
        survey.read_weights(client, fabric)?;
        Ok(survey)
    }

    fn read_lanes(&mut self, client: &mut Client, fabric: &Fabric, sl: u8) -> Result<()> {
        let mapped: Vec<_> =
            self.0.iter_mut().filter(|(turn, _)| fabric.port(turn.exit).info.maps_levels).collect();
        let smps: Vec<_> = mapped
            .iter()
            .map(|(turn, _)| fabric.nodes[turn.exit.node].smp(Ask::SlMap(turn.pair(fabric))))
            .collect();
        for ((turn, verdict), answer) in
            mapped.into_iter().zip(client.smps("Reading SL-to-VL tables", &smps)?)
        {
            let lanes = fabric.port(turn.exit).info.lanes.count();
            *verdict = match answer.map(|data| smp::sl_map(data).lane(sl)) {
                Ok(DROP) => Err(Fault::Dropped),
                Ok(lane) if lane >= lanes => Err(Fault::BeyondLanes { lane, lanes }),
                Ok(lane) => Ok(lane),
                Err(failure) => Err(Fault::unread("SL-to-VL", failure)),
            };
        }
        Ok(())
    }

    fn read_weights(&mut self, client: &mut Client, fabric: &Fabric) -> Result<()> {
        let entries =
            |exit: End, block: u8| fabric.port(exit).info.arbitration_entries[usize::from(block - 1)];
        // For each port that arbitrates, a bit for each lane in use whose weight has not been seen yet.
        let mut unweighted = BTreeMap::<End, u16>::new();
        for (turn, verdict) in &self.0 {
            if let Ok(lane) = verdict
                && fabric.port(turn.exit).info.arbitration_entries != [0; 4]
            {
                *unweighted.entry(turn.exit).or_default() |= 1 << lane;
            }
        }
        let mut failures = BTreeMap::new();
        for block in [1, 3, 2, 4] {
            let open: Vec<_> = unweighted
                .iter_mut()
                .filter(|(exit, lanes)| **lanes != 0 && entries(**exit, block) != 0)
                .collect();
            let smp = |exit: &End| {
                let node = &fabric.nodes[exit.node];
                node.smp(Ask::Arbitration { port: if node.is_switch() { exit.port } else { 0 }, block })
            };
            let smps: Vec<_> = open.iter().map(|(exit, _)| smp(exit)).collect();
            for ((&exit, lanes), answer) in
                open.into_iter().zip(client.smps("Reading arbitration tables", &smps)?)
            {
                match answer {
                    Ok(data) => *lanes &= !smp::weighted_lanes(&data, entries(exit, block)),
                    Err(failure) => drop(failures.insert(exit, Fault::unread("arbitration", failure))),
                }
            }
        }
        for (turn, verdict) in &mut self.0 {
            if let Ok(lane) = *verdict
                && unweighted.get(&turn.exit).is_some_and(|lanes| lanes & 1 << lane != 0)
            {
                *verdict = Err(failures.get(&turn.exit).copied().unwrap_or(Fault::NoWeight { lane }));
            }
        }
        Ok(())
    }

    /// `turn` must be one that was surveyed.
    pub fn lane(&self, turn: Turn) -> Result<u8, Fault> {
        self.0[&turn]
    }

    pub fn faults(&self) -> impl Iterator<Item = (Turn, Fault)> {
        self.0.iter().filter_map(|(&turn, verdict)| Some((turn, verdict.err()?)))
    }

    /// In the order in which a packet meets them.
    pub fn faults_on(&self, fabric: &Fabric, trace: &Trace) -> impl Iterator<Item = PlacedFault> {
        let faults = trace.turns.iter().filter_map(|&turn| Some((turn.exit, self.lane(turn).err()?)));
        faults.chain(trace.dead_end).map(|(end, fault)| PlacedFault { at: fabric.place(end), fault })
    }
}
