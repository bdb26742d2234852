//! One queue pair's puts, gets and atomics that wait to be posted, and the flush that follows them.

use std::collections::VecDeque;

use super::{
    flush::Flush,
    segment::{Segment, SegmentKind},
    send_queue::{Held, SendQueue},
};
use crate::{
    verbs::{self, Operation, Qp as _, SendWr, sys},
    wire::connection::ConnParams,
    worker::{provider::Provider, resources::Resources},
};

/// Short enough that messages and flushes behind it wait a few milliseconds at most.
const MAX_RDMA_LENGTH: u32 = 8 << 20;

pub struct RdmaQueue {
    /// What waits for a WQE or a buffer.
    segments: VecDeque<Segment>,
    flush: Flush,
    max_length: usize,
    device: usize,
}

impl RdmaQueue {
    pub fn new(flush: Flush, device: usize, max_length: u32) -> Self {
        Self {
            segments: VecDeque::new(),
            flush,
            max_length: max_length.clamp(1, MAX_RDMA_LENGTH) as usize,
            device,
        }
    }

    pub fn flush(&self) -> &Flush {
        &self.flush
    }

    pub fn flush_mut(&mut self) -> &mut Flush {
        &mut self.flush
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.segments.is_empty() || self.flush.is_requested()
    }

    /// # Safety
    /// The local bytes are valid, and registered if the segment has a key, until it completes or the pair is stopped.
    #[inline]
    pub unsafe fn push(&mut self, segment: Segment) {
        self.segments.push_back(segment);
    }

    /// Posts as much as the WQEs and the send buffers allow. Unless `flushes_now`, a flush waits for the previous one.
    pub fn post<P: Provider>(
        &mut self,
        handle: &P::Qp,
        queue: &mut SendQueue,
        resources: &mut Resources<P>,
        remote: &ConnParams,
        flushes_now: bool,
    ) -> verbs::Result<()> {
        let Resources { pools, commands, .. } = resources;
        // A write that only a flush confirms. It shares that flush's doorbell.
        let mut last_write = None;
        while queue.available_wqes() > 0
                && let Some(segment) = self.segments.front_mut()
                // SAFETY: the promise of the caller of `push`.
                && let Some(step) = unsafe { segment.take_step(self.max_length, &mut pools[self.device], commands) }
        {
            let finished = (step.is_last && matches!(segment.kind, SegmentKind::Rma { .. }))
                .then_some(segment.operation);
            let needs_flush = self.flush.is_needed() && matches!(step.operation, Operation::Write { .. });
            let is_signaled = step.held.is_some() || !(step.is_last && needs_flush);
            let request = build_request(queue, step.operation, step.local, is_signaled, handle.max_inline());
            step.held.into_iter().for_each(|held| queue.hold(held));
            match finished.map(Held::Segment) {
                Some(held) if needs_flush => self.flush.request(Some(held)),
                Some(held) => queue.hold(held),
                None => {}
            }
            if step.is_last {
                self.segments.pop_front();
            }
            if needs_flush && self.segments.is_empty() {
                last_write = Some(request);
            } else {
                // SAFETY: its bytes are those of a segment or of a held buffer.
                unsafe { handle.post([request]) }?;
            }
        }
        let is_flush_due = self.flush.is_requested() && (flushes_now || !self.flush.is_outstanding(queue));
        let flush = (is_flush_due && queue.available_wqes() > 0).then(|| {
            let (operation, local) = self.flush.get_operation(remote);
            let request = build_request(queue, operation, local, true, handle.max_inline());
            self.flush.record_post(queue);
            request
        });
        // SAFETY: as above, and the flush target outlives the pair.
        unsafe {
            match (last_write, flush) {
                (Some(write), Some(flush)) => handle.post([write, flush]),
                (Some(only), None) | (None, Some(only)) => handle.post([only]),
                (None, None) => Ok(()),
            }
        }
    }
}

/// Takes a WQE. The request must be the next to be posted.
#[inline]
fn build_request(
    queue: &mut SendQueue,
    operation: Operation,
    local: sys::ibv_sge,
    is_signaled: bool,
    max_inline: u32,
) -> SendWr {
    queue.reserve();
    let (id, is_signal_due) = queue.assign_serial();
    if matches!(operation, Operation::Read { .. }) {
        queue.record_read();
    }
    let inline = matches!(operation, Operation::Write { .. }) && local.length <= max_inline;
    SendWr { id, operation, local, signalled: is_signaled || is_signal_due, inline }
}
