//! The path of a message to one peer: posted at once, coalesced, fragmented, or queued.

mod coalescing;
mod framer;
mod pending;

use std::time::Instant;

pub use framer::{gather, get_length};
pub use pending::PendingSend;

use self::{
    coalescing::Burst,
    framer::{Framer, OpenFrame},
    pending::PendingQueue,
};
use super::qp_set::QpSet;
use crate::{
    wire::frame::Sequence,
    worker::{config::Config, provider::Provider, resources::Resources},
};

/// The frame in which a burst's messages wait. The scheduler lists its endpoint.
struct Batch {
    frame: OpenFrame,
    message_count: u32,
    /// It is posted as soon as it has these.
    target_count: u32,
    opened: Instant,
}

pub struct Sender {
    /// While there is one, nothing is pending.
    batch: Option<Batch>,
    burst: Burst,
    framer: Framer,
    pending: PendingQueue,
}

impl Sender {
    pub fn new(config: &Config) -> Self {
        Self {
            batch: None,
            burst: Burst::default(),
            framer: Framer::new(config),
            pending: PendingQueue::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.batch.is_none() && self.pending.is_empty()
    }

    #[inline]
    pub fn pending_count(&self) -> usize {
        self.pending.len()
    }

    pub fn next_sequence(&self) -> Sequence {
        self.framer.next_sequence()
    }

    pub fn fits_one_frame(&self, length: usize) -> bool {
        self.framer.fits_one_frame(length)
    }

    #[inline]
    pub fn is_fragmented(&self, config: &Config, length: usize) -> bool {
        self.framer.is_fragmented(config, length)
    }

    pub fn get_max_unfragmented_length(&self, config: &Config) -> usize {
        self.framer.get_max_unfragmented_length(config)
    }

    pub fn limit_queue_size(&mut self, size: usize) {
        self.framer.limit_queue_size(size);
    }

    /// The two common cases: a small message joins the open batch, or goes inline on an idle link.
    #[inline(always)]
    pub fn try_send_fast<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if let Some(batch) = &mut self.batch {
            if batch.message_count + 1 == batch.target_count || !batch.frame.has_capacity_for(length) {
                return false;
            }
            batch.message_count += 1;
            batch.frame.append(tag, length, fill);
        } else if let [primary, ..] = qps.as_mut_slice()
            && primary.can_send_inline(length)
            && self.burst.is_idle(resources.scheduler.progress_count())
        {
            debug_assert!(self.pending.is_empty());
            self.burst.start(resources.scheduler.progress_count());
            primary.send_inline(resources, self.framer.take_sequence(), tag, length, fill);
        } else {
            std::hint::cold_path();
            return false;
        }
        true
    }

    /// Takes any message that fits one frame, unless it would have to wait.
    #[inline(always)]
    pub fn try_send<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        if let Some(batch) = self.batch.as_mut().filter(|batch| batch.frame.has_capacity_for(length)) {
            batch.message_count += 1;
            batch.frame.append(tag, length, fill);
            if batch.message_count == batch.target_count {
                self.flush(qps, resources);
            }
            return true;
        }
        if !self.pending.is_empty() {
            return false;
        }
        self.flush(qps, resources);
        let Resources { config, scheduler, provider, .. } = &*resources;
        let coalesces = length < resources.coalescing_limit;
        let plan = qps.as_slice().first().filter(|_| coalesces).and_then(|qp| {
            let max_batch = config.devices[qp.device()].tuning.max_coalesced_messages;
            let plan =
                self.burst.plan_batch(scheduler.progress_count(), config.flush_delay / 4, max_batch, || {
                    provider.now()
                });
            plan.filter(|_| scheduler.can_open_frame())
        });
        let target_count = plan.map_or(1, |(count, _)| count);
        let Some(mut frame) = self.framer.open_frame(qps, resources, length, target_count as usize) else {
            return false;
        };
        frame.append(tag, length, fill);
        if let Some((_, now)) = plan {
            resources.scheduler.add_open_frame(qps.endpoint(), now);
            self.batch = Some(Batch { frame, message_count: 1, target_count, opened: now });
        } else {
            self.framer.post(qps, resources, frame);
            if coalesces {
                self.burst.record_post(1, || resources.provider.now());
            }
        }
        true
    }

    /// Posts all the fragments or none, so that a message that is reported as sent needs nothing more of the peer.
    pub fn try_send_fragments<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl Fn(usize, &mut [u8]),
    ) -> bool {
        self.flush(qps, resources);
        if !self.pending.is_empty() || !self.framer.can_post_fragments(qps, resources, length) {
            return false;
        }
        // Only a refused post stops it, after which the peer fails. The rest must not go on another queue pair.
        self.framer.post_fragments(qps, resources, (tag, length), fill, 0) == length
    }

    /// Posts the open batch in the middle of its burst.
    #[inline]
    fn flush<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) {
        if self.batch.is_some() {
            let message_count = self.post_batch(qps, resources);
            self.burst.record_post(message_count, || resources.provider.now());
        }
    }

    /// Posts the open batch for a progress call, which ends its burst.
    pub fn end_burst<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) {
        if let Some(Batch { opened, .. }) = self.batch {
            let (start, message_count) = (resources.provider.now(), self.post_batch(qps, resources));
            self.burst.record_progress_flush(message_count, [opened, start, resources.provider.now()]);
        }
    }

    /// Posts the open batch for the timer.
    pub fn flush_left_behind<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) {
        let message_count = self.post_batch(qps, resources);
        self.burst.record_left_behind(message_count, resources.provider.now());
        resources.counters.timer_flushes.add(1);
    }

    /// Returns the number of its messages.
    #[inline(never)]
    fn post_batch<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) -> u32 {
        let Batch { frame, message_count, .. } = self.batch.take().expect("the caller knows of the batch");
        resources.scheduler.remove_open_frame(qps.endpoint());
        self.framer.post(qps, resources, frame);
        message_count
    }

    pub fn enqueue<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        send: PendingSend,
    ) {
        self.flush(qps, resources);
        self.pending.push(send);
    }

    /// Posts as many of the pending messages as it can. The small ones share frames.
    pub fn post_pending<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>) {
        if self.pending.is_empty() {
            return;
        }
        // Every progress call comes here while messages are pending, so none overtakes them on a link that seems idle.
        self.burst.start(resources.scheduler.progress_count());
        let mut open_frame: Option<OpenFrame> = None;
        while let Some((send, posted_length)) = self.pending.peek() {
            let (tag, slices) = send.get_message();
            let length = get_length(slices);
            let is_fragmented = self.framer.is_fragmented(&resources.config, length);
            if let Some(frame) = open_frame.take_if(|frame| is_fragmented || !frame.has_capacity_for(length))
            {
                self.framer.post(qps, resources, frame);
            }
            if is_fragmented {
                let fill = |offset, target: &mut [u8]| gather(slices, offset, target);
                let posted_length =
                    self.framer.post_fragments(qps, resources, (tag, length), fill, posted_length);
                if posted_length < length {
                    return self.pending.set_posted_length(posted_length);
                }
            } else {
                let coalesces = length < resources.coalescing_limit;
                let message_count = if coalesces { self.pending.len() } else { 1 };
                let frame = open_frame
                    .take()
                    .or_else(|| self.framer.open_frame(qps, resources, length, message_count));
                let Some(mut frame) = frame else { return };
                frame.append(tag, length, |data| gather(slices, 0, data));
                match coalesces {
                    true => open_frame = Some(frame),
                    false => self.framer.post(qps, resources, frame),
                }
            }
            self.pending.complete_first(resources);
        }
        open_frame.into_iter().for_each(|frame| self.framer.post(qps, resources, frame));
    }

    pub fn pending_mut(&mut self) -> &mut PendingQueue {
        &mut self.pending
    }
}
