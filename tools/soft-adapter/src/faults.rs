//! Strikes the fabric's faults.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use btl_verbs_soft_core::fabric::fault::{ANY_CALL, Action, Fault, WORKING_CALLS, is_among};
use btl_verbs_soft_core::fabric::{Card, Fabric, Port};
use btl_verbs_soft_core::shared::{Counter, Message};

use crate::adapter::Adapter;
use crate::boundary::Result;
use crate::sys::*;

struct Armed {
    fault: &'static Fault,
    seed: u64,
    occurrences: AtomicU64,
    strikes: AtomicU64,
}

/// The faults that apply to this process.
pub struct Faults(Vec<Armed>);

impl Faults {
    pub fn new(fabric: &'static Fabric) -> Self {
        let mut seeds = fastrand::Rng::with_seed(fabric.seed);
        let all = fabric.faults.iter().map(|fault| Armed {
            fault,
            seed: seeds.u64(..),
            occurrences: AtomicU64::new(0),
            strikes: AtomicU64::new(0),
        });
        let is_set = |(name, value): (&String, &String)| std::env::var(name).is_ok_and(|set| set == *value);
        Self(all.filter(|armed| armed.fault.env.iter().all(is_set)).collect())
    }
}

impl Armed {
    fn is_due(&self, on: &str, card: Option<&Card>) -> bool {
        let fault = self.fault;
        if fault.on != on && !(fault.on == ANY_CALL && is_among(WORKING_CALLS, on)) {
            return false;
        }
        // For a fault of the fabric, `card` is the victim; for the others, it selects the calls.
        if !hits_fabric(fault) && fault.card.as_ref().is_some_and(|name| card.is_none_or(|c| c.name != *name))
        {
            return false;
        }
        let occurrence = self.occurrences.fetch_add(1, Relaxed) + 1;
        // A function of the occurrence alone, so that the order of threads does not matter.
        let draw =
            || fastrand::Rng::with_seed(self.seed ^ fastrand::Rng::with_seed(occurrence).u64(..)).f64();
        occurrence >= fault.nth
            && fault.probability.is_none_or(|probability| draw() < probability)
            && (fault.times == 0 || self.strikes.fetch_add(1, Relaxed) < fault.times)
    }
}

fn hits_fabric(fault: &Fault) -> bool {
    matches!(fault.action, Action::PortDown | Action::PortUp | Action::DeviceFatal | Action::Event)
}

pub fn duration(fault: &Fault) -> Option<Duration> {
    fault.ms.map(|ms| Duration::from_millis(ms.into()))
}

impl Adapter {
    /// Counts one occurrence of a call or step. Fails if a fault says so, and returns one that the
    /// caller must carry out.
    #[inline]
    pub fn admit(&'static self, on: &str, card: Option<&Card>) -> Result<Option<&'static Fault>> {
        if self.faults.0.is_empty() { Ok(None) } else { self.strike(on, card) }
    }

    #[cold]
    fn strike(&'static self, on: &str, card: Option<&Card>) -> Result<Option<&'static Fault>> {
        let mut for_caller = None;
        for armed in self.faults.0.iter().filter(|armed| armed.is_due(on, card)) {
            self.count(Counter::Faults, 1);
            if hits_fabric(armed.fault) {
                self.hit_fabric(armed.fault, card);
            } else {
                for_caller = for_caller.or(Some(armed.fault));
            }
        }
        match for_caller {
            Some(fault) if fault.action == Action::Fail => Err(fault.errno.map_or(libc::ENOMEM, i32::from)),
            other => Ok(other),
        }
    }

    fn hit_fabric(&'static self, fault: &'static Fault, of_call: Option<&Card>) {
        let cards = &self.view.fabric.cards;
        let card = match &fault.card {
            Some(name) => self.view.cards().chain(cards).find(|card| card.name == *name),
            None => of_call.map(|card| &cards[card.index]).or_else(|| self.view.cards().next()),
        };
        let Some(port) = card.and_then(|card| card.port(fault.port.unwrap_or(1))) else { return };
        match fault.action {
            Action::PortDown | Action::PortUp => {
                let is_up = fault.action == Action::PortUp;
                let keeper = &self.segment.port_keepers[port.index];
                keeper.store(fault.ms.map_or(0, |_| self.process.pid.load(Relaxed)), Relaxed);
                self.segment.set_port(port, is_up);
                if let Some(duration) = duration(fault) {
                    self.later(duration, move || {
                        self.segment.set_port(port, !is_up);
                        keeper.store(0, Relaxed);
                    });
                }
            }
            Action::DeviceFatal => {
                if !self.segment.cards[port.card].is_dead.swap(true, Relaxed) {
                    self.announce(port, IBV_EVENT_DEVICE_FATAL);
                }
            }
            _ => self.announce(port, fault.event.unwrap_or_default()),
        }
    }

    fn announce(&self, port: &Port, event: u32) {
        self.segment.broadcast(Message::CardEvent { card: port.card, port: port.number, event });
    }
}
