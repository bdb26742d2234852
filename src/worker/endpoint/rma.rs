//! The puts, gets and atomics to one peer: which queue pairs carry them, and when they are complete.
//!
//! A device's atomics and a CPU's are not atomic towards each other, so each process has all of those on its memory
//! done in one way. If its first device has atomics, that device does them, and the process relays to it the requests of
//! peers that cannot reach it. Otherwise its CPU does.

use std::{collections::VecDeque, ops::Range};

use arrayvec::ArrayVec;
use slab::Slab;

use super::qp_set::QpSet;
use crate::{
    cm::MAX_STRIPE_RAILS,
    memory::{DeviceSet, Keys},
    wire::control::Control,
    worker::{
        operation::{Atomic, CompletionHandler, Outcome, RmaOp},
        provider::Provider,
        qp::{Qp, Segment, SegmentKind},
        resources::{Relay, Requester, Resources},
    },
};

/// Rails meet on a page boundary of the operation.
const STRIPE_UNIT: usize = 4096;

pub enum Work {
    Rma(RmaOp),
    Atomic(Atomic),
}

pub enum Initiator {
    Application(Box<dyn CompletionHandler>),
    Peer(Requester),
}

impl Initiator {
    #[inline]
    pub fn complete<P: Provider>(self, resources: &mut Resources<P>, outcome: Outcome) {
        match (self, outcome) {
            (Self::Application(handler), _) => resources.deliveries.push_completion(handler, outcome),
            (Self::Peer(requester), Outcome::Fetched(value)) => {
                resources.relays.push_back(Relay::Reply(requester, Some(value)))
            }
            (Self::Peer(requester), _) => resources.relays.push_back(Relay::Reply(requester, None)),
        }
    }
}

struct Operation {
    initiator: Initiator,
    segment_count: usize,
    /// Whether a control frame has asked the peer for it.
    awaits_reply: bool,
}

#[derive(Default)]
pub struct RmaOperations {
    outstanding: Slab<Operation>,
    /// Those that wait for a connection.
    waiting: VecDeque<(usize, Work)>,
    relayed_count: usize,
    /// Devices on which the peer's keys have required a transfer, although the local buffer had none.
    further_devices: DeviceSet,
}

impl RmaOperations {
    pub fn is_idle(&self) -> bool {
        self.outstanding.is_empty()
    }

    /// The event thread must see the completion of an atomic that it relays.
    pub fn needs_progress(&self) -> bool {
        !self.waiting.is_empty() || self.relayed_count > 0
    }

    /// The devices that a transfer of `length` bytes would use now. All of them, if there is no connection yet.
    pub fn get_devices<P: Provider>(
        &self,
        qps: &QpSet<P>,
        resources: &Resources<P>,
        length: usize,
    ) -> DeviceSet {
        let carriers = qps.as_slice().iter().filter(|qp| qp.carries(resources.primary_queue));
        let mut devices = carriers.take(get_max_stripes(resources, length)).map(Qp::device).peekable();
        if devices.peek().is_none() {
            DeviceSet::ALL
        } else {
            devices.fold(self.further_devices, DeviceSet::with)
        }
    }

    /// # Safety
    /// The local bytes are valid, and registered with the keys if there are any, until the completion.
    #[inline]
    pub unsafe fn add<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        work: Work,
        initiator: Initiator,
    ) {
        self.relayed_count += usize::from(matches!(initiator, Initiator::Peer(_)));
        let index = self.outstanding.insert(Operation { initiator, segment_count: 1, awaits_reply: false });
        if !self.waiting.is_empty() || !self.try_start(qps, resources, index, &work) {
            self.waiting.push_back((index, work));
        }
    }

    pub fn start_waiting<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) {
        while let Some((index, work)) = self.waiting.pop_front() {
            if !self.try_start(qps, resources, index, &work) {
                return self.waiting.push_front((index, work));
            }
        }
    }

    /// Queues it on queue pairs, unless there is none yet.
    #[inline]
    fn try_start<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        index: usize,
        work: &Work,
    ) -> bool {
        let Some(primary) = qps.find_or_connect(resources, resources.primary_queue) else { return false };
        match *work {
            Work::Rma(ref op)
                if op.length < resources.config.stripe_threshold
                    && let Some(rkey) = get_rkey(primary, &op.remote_keys) =>
            {
                self.queue_rma(primary, index, op, rkey, 0..op.length)
            }
            Work::Rma(ref op) => return self.try_stripe(qps, resources, index, op),
            Work::Atomic(Atomic { op, remote, remote_keys }) => {
                let primary = primary.key();
                let reaches_atomic_device = |qp: &&mut Qp<P>| {
                    qp.is_ready()
                        && qp.remote().does_atomics
                        && resources.config.devices[qp.device()].has_atomics
                };
                if let Some(qp) = qps.as_mut_slice().iter_mut().find(reaches_atomic_device)
                    && let Some(rkey) = get_rkey(qp, &remote_keys)
                {
                    // SAFETY: it has no local bytes.
                    unsafe {
                        qp.queue_segment(Segment {
                            operation: index,
                            kind: SegmentKind::Atomic(op),
                            remote,
                            rkey,
                        })
                    };
                } else if matches!(self.outstanding[index].initiator, Initiator::Peer(_)) {
                    // A request would only come back to be relayed again. Without a value it counts as refused.
                    self.complete_segment(resources, index, None);
                } else if let Some(qp) = qps.find(primary) {
                    self.outstanding[index].awaits_reply = true;
                    qp.queue_control(Control::AtomicRequest {
                        id: index,
                        address: remote,
                        rkey: remote_keys.first(),
                        op,
                    });
                }
            }
        }
        true
    }

    /// Spreads it over the rails that are ready and that the peer has keys for. The others serve later operations.
    ///
    /// `false` if there is none. The peer's keys are those of a connection that is about to become ready here too.
    fn try_stripe<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        index: usize,
        op: &RmaOp,
    ) -> bool {
        let max_stripes = get_max_stripes(resources, op.length);
        if max_stripes > 1 {
            qps.request_all_rails(resources);
        }
        let carriers = qps.as_mut_slice().iter_mut().filter(|qp| qp.carries(resources.primary_queue));
        let rails: ArrayVec<_, MAX_STRIPE_RAILS> =
            carriers.filter_map(|qp| Some((get_rkey(qp, &op.remote_keys)?, qp))).take(max_stripes).collect();
        let get_rate = |(_, qp): &(u32, &mut Qp<P>)| {
            resources.rail_rates_mbps[qp.slot().rail].min(u32::from(qp.remote().rate_100_mbps) * 100)
        };
        let rates: ArrayVec<_, MAX_STRIPE_RAILS> = rails.iter().map(get_rate).collect();
        if rails.len() > 1 {
            resources.counters.striped_bytes.add(op.length);
        }
        let (mut offset, mut segment_count) = (0, 0);
        for ((rkey, qp), length) in
            rails.into_iter().zip(divide_by_rates(op.length, &rates)).filter(|&(_, length)| length > 0)
        {
            self.queue_rma(qp, index, op, rkey, offset..offset + length);
            (offset, segment_count) = (offset + length, segment_count + 1);
        }
        self.outstanding[index].segment_count = segment_count.max(1);
        segment_count > 0
    }

    /// Without a local key on this device the bytes are staged.
    #[inline]
    fn queue_rma<P: Provider>(
        &mut self,
        qp: &mut Qp<P>,
        operation: usize,
        op: &RmaOp,
        rkey: u32,
        part: Range<usize>,
    ) {
        let lkey = op.local_keys.as_ref().and_then(|keys| keys.get(qp.device()));
        if lkey.is_none() && op.local_keys.is_some() {
            self.further_devices = self.further_devices.with(qp.device());
        }
        let (local, remote) = (op.local + part.start as u64, op.remote.wrapping_add(part.start as u64));
        let kind = SegmentKind::Rma { kind: op.kind, local, lkey, length: part.len() };
        // SAFETY: the promise of the caller of `add`.
        unsafe { qp.queue_segment(Segment { operation, kind, remote, rkey }) };
    }

    pub fn awaits_reply(&self, index: usize) -> bool {
        self.outstanding.get(index).is_some_and(|operation| operation.awaits_reply)
    }

    /// An atomic has one segment, with its `old_value`.
    #[inline]
    pub fn complete_segment<P: Provider>(
        &mut self,
        resources: &mut Resources<P>,
        index: usize,
        old_value: Option<u64>,
    ) {
        self.outstanding[index].segment_count -= 1;
        if self.outstanding[index].segment_count == 0 {
            let Operation { initiator, .. } = self.outstanding.remove(index);
            self.relayed_count -= usize::from(matches!(initiator, Initiator::Peer(_)));
            initiator.complete(resources, old_value.map_or(Outcome::Done, Outcome::Fetched));
        }
    }

    /// No queue pair may have segments of them any more.
    pub fn fail_all<P: Provider>(&mut self, resources: &mut Resources<P>) {
        for (_, operation) in std::mem::take(self).outstanding {
            operation.initiator.complete(resources, Outcome::Failed);
        }
    }
}

#[inline]
fn get_rkey<P: Provider>(qp: &Qp<P>, remote_keys: &Keys) -> Option<u32> {
    remote_keys.get(qp.remote().device.into())
}

fn get_max_stripes<P: Provider>(resources: &Resources<P>, length: usize) -> usize {
    if length < resources.config.stripe_threshold { 1 } else { MAX_STRIPE_RAILS }
}

/// Divides `length` in proportion to `rates`, none of which is 0.
fn divide_by_rates(mut length: usize, rates: &[u32]) -> impl Iterator<Item = usize> {
    let mut total_rate: u128 = rates.iter().copied().map(u128::from).sum();
    rates.iter().copied().map(u128::from).map(move |rate| {
        let share = ((length as u128 * rate / total_rate) as usize).next_multiple_of(STRIPE_UNIT).min(length);
        (total_rate, length) = (total_rate - rate, length - share);
        share
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stripes_follow_the_rates_and_add_up() {
        let divide = |length, rates: &[u32]| divide_by_rates(length, rates).collect::<Vec<_>>();
        assert_eq!(divide(4 << 20, &[100_000, 300_000]), [1 << 20, 3 << 20]);
        assert_eq!(divide(8193, &[1, 1, 1]), [4096, 4096, 1]);
        assert_eq!(divide(5, &[7, 7]), [5, 0]);
        assert_eq!(divide((5 << 30) + 1, &[1]), [(5 << 30) + 1]);
    }
}
