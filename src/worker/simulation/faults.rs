//! Fault injection. A transient fault must cause no error. A fatal one permits errors between the workers that it affects.

use std::time::Duration;

use fastrand::Rng;

use super::{
    coverage::Reached,
    device::QpPhase,
    memory::DeviceId,
    scenario::{CONNECT_TIMEOUT, MAX_WORKERS, choose},
    world::World,
};
use crate::{
    memory::Purpose,
    verbs::{AsyncEvent, Error, Result, Status},
};

#[derive(Default)]
pub struct Faults {
    growth_refusal_percent: u32,
    /// These three are too few to use up `connect_timeout`.
    refusals_left: u32,
    resolve_failures_left: u32,
    cm_losses_left: u32,
    posts_until_refusal: Option<u32>,
    pub has_refused_srq_post: [bool; MAX_WORKERS],
    /// With whether its CQs can still be polled.
    failed_device: Option<(DeviceId, bool)>,
    /// No packet reaches it or leaves it.
    partitioned_worker: Option<usize>,
}

impl Faults {
    pub fn draw(rng: &mut Rng) -> Self {
        Self {
            growth_refusal_percent: choose(rng, &[0, 0, 20, 100]),
            refusals_left: choose(rng, &[0, 0, 3]),
            resolve_failures_left: choose(rng, &[0, 0, 2]),
            cm_losses_left: choose(rng, &[0, 0, 0, 1, 2]),
            posts_until_refusal: (rng.u32(0..10) == 0).then(|| rng.u32(0..300)),
            ..Self::default()
        }
    }

    pub fn is_partitioned(&self, worker: usize, peer: usize) -> bool {
        worker != peer && self.partitioned_worker.is_some_and(|other| other == worker || other == peer)
    }

    pub fn fails_polls(&self, device: DeviceId) -> bool {
        self.failed_device == Some((device, false))
    }

    fn check_device(&self, device: DeviceId) -> Result<()> {
        self.failed_device
            .is_none_or(|(failed, _)| failed != device)
            .ok_or(Error { call: "a verbs call", errno: libc::EIO })
    }
}

fn draw_from_budget(rng: &mut Rng, budget: &mut u32) -> bool {
    let is_drawn = *budget > 0 && rng.u32(0..5) == 0;
    *budget -= u32::from(is_drawn);
    is_drawn
}

impl World {
    pub fn schedule_faults(&mut self) {
        for _ in 0..choose(&mut self.rng, &[0, 0, 0, 0, 1, 1, 2]) {
            let max_micros = choose(&mut self.rng, &[300, 3000, 30_000, 300_000]);
            self.clock.schedule(Duration::from_micros(self.rng.u64(0..max_micros)), Self::inject_fault);
        }
    }

    fn inject_fault(&mut self) {
        use Reached::{DeviceFailure, KilledProcess, Partition, QpError, StoppedProcess};

        let worker = self.rng.usize(..self.applications.len());
        let fault = choose(
            &mut self.rng,
            &[
                QpError,
                QpError,
                QpError,
                StoppedProcess,
                StoppedProcess,
                DeviceFailure,
                KilledProcess,
                Partition,
            ],
        );
        let device = (worker, self.rng.usize(..self.scenario.workers[worker].device_count));
        let qps: Vec<_> = (0..self.devices.qps.len())
            .filter(|&qp| {
                self.devices.qps[qp].device == device && self.devices.qps[qp].phase != QpPhase::Destroyed
            })
            .collect();
        match fault {
            QpError if let Some(qp) = self.rng.choice(qps.iter().copied()) => {
                self.permit_errors(worker, Some(qp));
                self.fail_qp(qp, Status::FLUSHED);
                let event =
                    AsyncEvent::QueuePairFailed { qp_num: self.devices.qps[qp].qp_num, what: "QP_FATAL" };
                self.raise_async_event(device, Some(qp), event);
            }
            StoppedProcess => {
                // Only probes that get through can tell a stopped peer from an unreachable one.
                self.faults =
                    Faults { refusals_left: 0, resolve_failures_left: 0, cm_losses_left: 0, ..self.faults };
                self.clock.stop_process(worker, CONNECT_TIMEOUT.mul_f64(1.5 * self.rng.f64()));
            }
            DeviceFailure if self.faults.failed_device.is_none() => {
                self.permit_errors(worker, None);
                self.faults.failed_device = Some((device, self.rng.bool()));
                qps.into_iter().for_each(|qp| self.fail_qp(qp, Status::FLUSHED));
                self.raise_async_event(device, None, AsyncEvent::DeviceFailed { what: "DEVICE_FATAL" });
            }
            KilledProcess => self.applications[worker].has_kill_signal = true,
            Partition if self.faults.partitioned_worker.is_none() => {
                self.permit_errors(worker, None);
                self.faults.partitioned_worker = Some(worker);
                // On iWARP, reads from it may hold the whole of a small pool for longer than connect_timeout, and so
                // delay the first frame to any other peer.
                for other in 0..self.applications.len() {
                    let is_pool_limited = self.faults.growth_refusal_percent > 0
                        || self.scenario.workers[other].max_pool_buffers < usize::MAX;
                    if self.scenario.is_iwarp && is_pool_limited {
                        self.permit_errors(other, None);
                    }
                }
            }
            _ => return,
        }
        self.coverage.record(fault);
        self.trace(worker, "inject", format!("{fault:?}"));
    }

    /// With the peer of `qp`, or else with every peer.
    pub fn permit_errors(&mut self, worker: usize, qp: Option<usize>) {
        let peer = qp.map(|qp| self.devices.qps[qp].cm_id.map(|id| self.cm.ids[id].peer_worker));
        for other in 0..self.applications.len() {
            // The loopback connection serves the atomics of every peer.
            if peer.is_none_or(|peer| peer == Some(other) || peer == Some(worker)) {
                self.checker.permit_errors(worker, other);
            }
        }
    }

    pub fn admit_allocation(&mut self, device: DeviceId, refusal: Reached, purpose: Purpose) -> Result<()> {
        self.faults.check_device(device)?;
        let is_refused = match purpose {
            _ if self.cores[device.0].is_none() => false,
            Purpose::Growth => self.draw_chance(self.faults.growth_refusal_percent),
            _ => draw_from_budget(&mut self.rng, &mut self.faults.refusals_left),
        };
        (!self.coverage.record_if(is_refused, refusal))
            .ok_or(Error { call: "an allocation", errno: libc::ENOMEM })
    }

    /// `qp` is `None` for an SRQ.
    pub fn admit_post(&mut self, device: DeviceId, qp: Option<usize>) -> Result<()> {
        let result = self.faults.check_device(device).and_then(|()| self.count_post(device, qp));
        self.faults.has_refused_srq_post[device.0] |= result.is_err() && qp.is_none();
        result
    }

    fn count_post(&mut self, device: DeviceId, qp: Option<usize>) -> Result<()> {
        let Some(count) = self.faults.posts_until_refusal.filter(|_| self.cores[device.0].is_some()) else {
            return Ok(());
        };
        self.faults.posts_until_refusal = count.checked_sub(1);
        if self.coverage.record_if(count == 0, Reached::RefusedPost) {
            self.trace(device.0, "refuse a post on QP", qp);
            self.permit_errors(device.0, qp);
        }
        (count > 0).ok_or(Error { call: "a post", errno: libc::EIO })
    }

    pub fn draw_cm_loss(&mut self, loss: Reached) -> bool {
        self.coverage.record_if(draw_from_budget(&mut self.rng, &mut self.faults.cm_losses_left), loss)
    }

    pub fn draw_resolve_failure(&mut self) -> bool {
        draw_from_budget(&mut self.rng, &mut self.faults.resolve_failures_left)
    }
}
