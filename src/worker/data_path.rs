//! All that is under the worker's lock. It routes work and completions to the endpoints, and never blocks.

use std::{hint::cold_path, mem::MaybeUninit, time::Instant};

use super::{
    endpoint::{Endpoint, EndpointTable, Initiator, Work, gather, get_length},
    operation::{Atomic, CompletionHandler, EndpointId, Outcome, RmaKind, RmaOp, SendRequest, Slices},
    provider::Provider,
    qp::Qp,
    resources::{Backlog, Command, DirectMessage, QpKey, ReceivedFrame, Relay, Resources, is_receive},
};
use crate::{
    memory::DeviceSet,
    verbs::{self, Cq, Status, WorkCompletion},
    wire::{connection::ProcessId, control::Control},
};

pub(super) type Batch = [MaybeUninit<WorkCompletion>; 16];

pub struct DataPath<P: Provider> {
    /// First, so that the queue pairs are destroyed before the buffers that they use.
    endpoints: EndpointTable<P>,
    resources: Resources<P>,
    /// Those that have had a queue pair, each with its device.
    cqs: Vec<(P::Cq, usize)>,
    /// Progress calls that may find nothing before `handle_idleness`.
    idle_polls_left: u32,
    idle_polls_before_yield: u32,
    /// What the progress count will be if all of those find nothing.
    progress_count_at_yield: u64,
    /// The application is away for as long as the progress count stays at this.
    progress_count_at_check: u64,
    post_count_at_timer: u64,
}

impl<P: Provider> DataPath<P> {
    pub(super) fn new(own_process: ProcessId, resources: Resources<P>) -> Self {
        Self {
            endpoints: EndpointTable::new(own_process),
            idle_polls_before_yield: resources.config.get_idle_polls_before_yield(),
            resources,
            cqs: Vec::new(),
            idle_polls_left: 1,
            progress_count_at_yield: 0,
            progress_count_at_check: 0,
            post_count_at_timer: 0,
        }
    }

    #[inline(always)]
    pub(super) fn split(&mut self) -> (&mut EndpointTable<P>, &mut Resources<P>) {
        (&mut self.endpoints, &mut self.resources)
    }

    #[inline(always)]
    pub(super) fn resources(&mut self) -> &mut Resources<P> {
        &mut self.resources
    }

    // Work from the application.

    /// Takes a message that fits one frame, and whose data `fill` writes, unless it would have to wait.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        id: EndpointId,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]) + Copy,
    ) -> bool {
        self.try_send_fast(id, tag, length, fill)
            || self.try_with_credits(id, length, move |endpoint, resources| {
                endpoint.try_send(resources, tag, length, fill)
            })
    }

    /// The part of `try_send` that is worth inlining. It takes only small messages, and not all of those.
    #[inline(always)]
    pub fn try_send_fast(
        &mut self,
        id: EndpointId,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let is_sent = self.endpoints[id].try_send_fast(&mut self.resources, tag, length, fill);
        if is_sent {
            self.resources.record_sent(length);
        }
        is_sent
    }

    /// Like `try_send`, and also for a message that must be fragmented. `fill` gets each part with its offset, in order.
    #[inline]
    pub fn try_send_parts(
        &mut self,
        id: EndpointId,
        tag: u8,
        length: usize,
        fill: impl Fn(usize, &mut [u8]) + Copy,
    ) -> bool {
        if !self.endpoints[id].is_fragmented(&self.resources.config, length) {
            return self.try_send(id, tag, length, move |data| fill(0, data));
        }
        self.try_with_credits(id, length, |endpoint, resources| {
            endpoint.try_send_fragments(resources, tag, length, fill)
        })
    }

    #[inline]
    pub fn try_send_slices(&mut self, id: EndpointId, tag: u8, slices: Slices) -> bool {
        self.try_send_parts(id, tag, get_length(slices), move |offset, data| gather(slices, offset, data))
    }

    /// A longer message to this peer needs several credits at once, which its window may never have.
    pub fn get_max_unfragmented_length(&self, id: EndpointId) -> usize {
        self.endpoints[id].get_max_unfragmented_length(&self.resources.config)
    }

    /// If `send` fails it polls and tries again, since credits may have come since the last progress call.
    #[inline(never)]
    fn try_with_credits(
        &mut self,
        id: EndpointId,
        length: usize,
        send: impl Fn(&mut Endpoint<P>, &mut Resources<P>) -> bool,
    ) -> bool {
        let mut has_polled = false;
        while !send(&mut self.endpoints[id], &mut self.resources) {
            self.resources.deliveries.activate();
            if std::mem::replace(&mut has_polled, true) || self.endpoints[id].pending_count() > 0 {
                return false;
            }
            self.poll_all();
        }
        self.resources.record_sent(length);
        true
    }

    pub fn send(&mut self, id: EndpointId, request: Box<dyn SendRequest>) {
        self.resources.deliveries.activate();
        if get_length(request.slices()) > self.resources.config.max_message_length {
            self.resources.deliveries.push_completion(request, Outcome::Failed);
        } else if self.try_send_slices(id, request.tag(), request.slices()) {
            self.resources.deliveries.push_completion(request, Outcome::Done);
        } else {
            self.endpoints[id].queue_request(&mut self.resources, request);
        }
    }

    /// Takes a copy of a message that cannot go now, unless the send buffer is full or the peer is not connected.
    pub fn try_buffer(
        &mut self,
        id: EndpointId,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let is_accepted = self.endpoints[id].is_connected()
            && length <= self.resources.config.max_message_length
            && self.resources.send_buffer.has_capacity_for(length);
        if is_accepted {
            self.buffer_beyond_budget(id, tag, length, fill);
        }
        is_accepted
    }

    pub(super) fn buffer_beyond_budget(
        &mut self,
        id: EndpointId,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        // An application whose sends all complete never calls for progress.
        if self.endpoints[id].pending_count() > 0 {
            self.poll_all();
        }
        self.endpoints[id].queue_copy(&mut self.resources, tag, length, fill);
    }

    pub(super) fn get_rma_devices(&self, id: EndpointId, length: usize) -> DeviceSet {
        // The two ends of a loopback connection may be on different devices.
        let is_local = self.endpoints.find_local() == Some(id);
        if is_local { DeviceSet::ALL } else { self.endpoints[id].get_rma_devices(&self.resources, length) }
    }

    /// A put completes when its bytes are in the peer's memory.
    ///
    /// # Safety
    /// The local bytes are valid, and registered with the keys if there are any, until the completion.
    pub unsafe fn post_rma(&mut self, id: EndpointId, op: RmaOp, handler: Box<dyn CompletionHandler>) {
        let counters = &self.resources.counters;
        let (count, bytes) = match op.kind {
            RmaKind::Put => (&counters.puts, &counters.put_bytes),
            RmaKind::Get => (&counters.gets, &counters.get_bytes),
        };
        count.add(1);
        bytes.add(op.length);
        if op.local_keys.is_none() && op.length > RmaOp::MAX_CHEAPLY_STAGED_LENGTH {
            counters.staged_bytes.add(op.length);
        }
        self.resources.deliveries.activate();
        // SAFETY: the caller's promise.
        unsafe {
            self.endpoints[id].post_operation(
                &mut self.resources,
                Work::Rma(op),
                Initiator::Application(handler),
            )
        };
    }

    pub fn post_atomic(&mut self, id: EndpointId, atomic: Atomic, handler: Box<dyn CompletionHandler>) {
        self.resources.counters.atomics.add(1);
        self.resources.deliveries.activate();
        self.post_atomic_for(id, atomic, Initiator::Application(handler));
    }

    fn post_atomic_for(&mut self, id: EndpointId, atomic: Atomic, initiator: Initiator) {
        // SAFETY: it has no local bytes.
        unsafe { self.endpoints[id].post_operation(&mut self.resources, Work::Atomic(atomic), initiator) };
    }

    /// Until the matching `end_async_transfer`, the event thread delivers whenever the application is away.
    pub fn begin_async_transfer(&mut self) {
        self.progress_count_at_check = self.resources.scheduler.progress_count();
        self.resources.scheduler.begin_async_transfer();
    }

    pub fn end_async_transfer(&mut self) {
        self.resources.scheduler.end_async_transfer();
    }

    /// For a blocking call that polls, until `end_wait`.
    pub fn begin_wait(&mut self) {
        self.resources.scheduler.begin_wait();
    }

    pub fn end_wait(&mut self) {
        self.progress_count_at_check = self.resources.scheduler.progress_count();
        self.resources.scheduler.end_wait();
    }

    // Progress.

    /// Zero unless a progress call has more to do than to poll.
    #[inline(always)]
    pub(super) fn get_work_bits(&self) -> usize {
        self.resources.scheduler.get_work_bits() | self.resources.deliveries.get_work_bits()
    }

    /// The first batch that is not empty, with its device. A CQ that fails counts as one with an empty batch.
    #[inline(always)]
    pub(super) fn poll_first<'a>(&self, batch: &'a mut Batch) -> Option<(usize, &'a [WorkCompletion])> {
        // The first is apart, which spares the loop to a process that has only that one.
        let (first, others) = self.cqs.split_first()?;
        let mut poll = |&(ref cq, device): &(P::Cq, usize)| match cq.poll(batch).map(<[_]>::len) {
            Ok(0) => None,
            result => Some((device, result.unwrap_or(0))),
        };
        let (device, count) = poll(first).or_else(|| others.iter().find_map(poll))?;
        // SAFETY: the CQ has filled that many.
        Some((device, unsafe { batch.get_unchecked(..count).assume_init_ref() }))
    }

    /// For a batch from `poll_first`. Returns whether other CQs are still to be polled.
    #[inline(never)]
    pub(super) fn handle_batch(&mut self, device: usize, completions: &[WorkCompletion]) -> bool {
        if completions.is_empty() {
            self.cqs.retain(|&(_, other)| other != device);
            let error = verbs::Error { call: "ibv_poll_cq", errno: libc::EIO };
            self.resources.commands.push(Command::DeviceFailed(device, error.into()));
        }
        completions.iter().for_each(|wc| self.handle_completion(QpKey::new(device, wc.qp_num), wc));
        if !self.resources.relays.is_empty() {
            self.run_relays();
        }
        self.cqs.len() > 1
    }

    /// The common case: one message that is next in order. It changes nothing otherwise. There must be no other work.
    #[inline(always)]
    pub(super) fn try_receive_direct(&mut self, device: usize, wc: &WorkCompletion) -> Option<DirectMessage> {
        let key = QpKey::new(device, wc.qp_num);
        if Status(wc.status) != Status::SUCCESS {
            cold_path();
            return None;
        }
        self.endpoints.find_by_qp(key)?.try_receive_direct(&mut self.resources, key, wc)
    }

    /// Handles one batch from each CQ, and returns whether there was any.
    #[inline(never)]
    pub(super) fn poll_all(&mut self) -> bool {
        let (mut batch, mut has_found): (Batch, _) = ([MaybeUninit::uninit(); _], false);
        for index in 0.. {
            let Some(&(ref cq, device)) = self.cqs.get(index) else { break };
            match cq.poll(&mut batch) {
                Ok([]) => continue,
                result => self.handle_batch(device, result.unwrap_or_default()),
            };
            has_found = true;
        }
        has_found
    }

    /// It ends, since no credit for a message returns until the application has taken it.
    pub(super) fn drain(&mut self) {
        while self.poll_all() {}
    }

    #[inline(always)]
    fn handle_completion(&mut self, key: QpKey, wc: &WorkCompletion) {
        match self.endpoints.find_by_qp(key) {
            Some(endpoint) if Status(wc.status) == Status::SUCCESS && is_receive(wc.wr_id) => {
                endpoint.handle_receive(&mut self.resources, key, wc)
            }
            endpoint => {
                self.resources.discard_receive(wc);
                endpoint
                    .into_iter()
                    .for_each(|endpoint| endpoint.handle_other_completion(&mut self.resources, key, wc));
            }
        }
    }

    #[cold]
    pub(super) fn run_relays(&mut self) {
        while let Some(relay) = self.resources.relays.pop_front() {
            // A closing loopback connection takes no more work, and the close would wait for that work for ever.
            match (relay, self.endpoints.find_local().filter(|_| !self.resources.is_closing)) {
                (Relay::Request(requester, atomic), Some(local)) => {
                    self.post_atomic_for(local, atomic, Initiator::Peer(requester))
                }
                // Without a loopback route it is refused: the CPU must not update a word that the device updates.
                (Relay::Request(requester, _), None) => {
                    self.resources.relays.push_back(Relay::Reply(requester, None))
                }
                (Relay::Reply(requester, old_value), _) => self.update_qp(requester.qp, |qp, _| {
                    if qp.id() == requester.connection {
                        qp.queue_control(Control::AtomicReply { id: requester.id, old_value });
                    }
                }),
            }
        }
    }

    #[inline(always)]
    pub(super) fn release(&mut self, frame: ReceivedFrame, is_well_formed: bool) {
        self.endpoints[frame.endpoint].release(&mut self.resources, frame, is_well_formed);
    }

    /// Posts the frames in which messages wait for others.
    #[inline]
    pub fn flush(&mut self) {
        while let Some(id) = self.resources.scheduler.get_first_open_frame() {
            self.endpoints[id].end_burst(&mut self.resources);
        }
    }

    #[inline]
    pub(super) fn progress_pending(&mut self, is_application: bool) {
        if is_application && !self.resources.scheduler.pending().is_empty() {
            self.resources.scheduler.record_pending_poll();
        }
        let mut index = 0;
        while let Some(&id) = self.resources.scheduler.pending().get(index) {
            match self.endpoints[id].run_scheduled(&mut self.resources, is_application) {
                true => self.resources.scheduler.remove_pending_at(index),
                false => index += 1,
            }
        }
    }

    /// The event thread's progress, which delivers nothing. Returns whether it has posted anything.
    pub(super) fn progress_async(&mut self) -> bool {
        let posted_count = self.resources.counters.work_requests.get();
        self.drain();
        self.progress_pending(false);
        self.resources.counters.work_requests.get() != posted_count
    }

    #[inline(always)]
    pub(super) fn record_busy_poll(&mut self) {
        self.idle_polls_left = 1;
    }

    /// Returns whether the caller should yield its core. The kernel sets connections up on worker threads, which may
    /// wait a whole time slice behind a rank that spins.
    #[inline(always)]
    pub(super) fn record_idle_poll(&mut self) -> bool {
        self.idle_polls_left -= 1;
        self.idle_polls_left == 0 && self.handle_idleness()
    }

    /// At the first idle poll after a busy one, and then at every `idle_polls_before_yield`.
    #[cold]
    fn handle_idleness(&mut self) -> bool {
        self.resources.srqs.iter_mut().for_each(|srq| srq.repost_if_due(&mut self.resources.commands));
        if let Some(key) = self.resources.ring_to_repost.take() {
            self.update_qp(key, Qp::repost_ring);
        }
        self.resources.scheduler.postpone_async_check();
        let progress_count = self.resources.scheduler.progress_count();
        let should_yield = progress_count == self.progress_count_at_yield;
        self.idle_polls_left = self.idle_polls_before_yield;
        self.progress_count_at_yield = progress_count + u64::from(self.idle_polls_left);
        if should_yield {
            self.resources.scheduler.cancel_timer_if_idle();
        }
        should_yield
    }

    // Events.

    pub(super) fn update_qp(&mut self, key: QpKey, update: impl FnOnce(&mut Qp<P>, &mut Resources<P>)) {
        if let Some(endpoint) = self.endpoints.find_by_qp(key) {
            endpoint.update_qp(&mut self.resources, key, update);
        }
    }

    pub(super) fn update_all_qps(&mut self, update: impl Fn(&mut Qp<P>, &mut Resources<P>) + Copy) {
        self.endpoints
            .iter_mut()
            .for_each(|(_, endpoint)| endpoint.update_all_qps(&mut self.resources, update));
    }

    pub(super) fn add_cq(&mut self, cq: P::Cq, device: usize) {
        self.cqs.push((cq, device));
        self.arm_cqs(device);
    }

    /// Returned credits are not solicited, so while work is pending every completion wakes the event thread. So it
    /// does on a device without solicited events, if a peer may request an atomic.
    pub(super) fn arm_cqs(&mut self, device: usize) {
        let Resources { scheduler, config, provider, .. } = &self.resources;
        let solicited_only = scheduler.pending().is_empty()
            && (config.devices[device].tuning.solicited_events || !provider.has_atomic_regions());
        self.request_notification(device, solicited_only);
    }

    fn request_notification(&mut self, device: usize, solicited_only: bool) {
        let mut cqs = self.cqs.iter().filter(|&&(_, other)| other == device);
        if let Err(error) = cqs.try_for_each(|(cq, _)| cq.arm(solicited_only)) {
            self.resources.commands.push(Command::DeviceFailed(device, error.into()));
        }
        self.progress_async();
    }

    /// To be called when memory has been opened to atomics.
    pub(super) fn expect_atomic_requests(&mut self) {
        for device in 0..self.resources.config.devices.len() {
            if !self.resources.config.devices[device].tuning.solicited_events {
                self.arm_cqs(device);
            }
        }
    }

    /// Returns whether the CQs are armed again. They are not while the application is polling them.
    pub(super) fn handle_cq_notification(&mut self, device: usize) -> bool {
        let has_posted = self.progress_async();
        if self.check_absence() {
            self.arm_cqs(device);
            return true;
        }
        if has_posted {
            // The application may have just left. To arm again would keep this thread competing with it if it has not.
            self.resources.scheduler.rearm_timer(self.resources.provider.now(), Backlog::MovedByEventThread);
        }
        self.resources.scheduler.postpone_async_check();
        false
    }

    /// Whether the application has made no progress call since the last check.
    fn check_absence(&mut self) -> bool {
        let progress_count = self.resources.scheduler.progress_count();
        std::mem::replace(&mut self.progress_count_at_check, progress_count) == progress_count
    }

    /// Whether the event thread should deliver now.
    pub(super) fn is_async_delivery_due(&self) -> bool {
        let scheduler = &self.resources.scheduler;
        scheduler.has_async_transfers()
            && !scheduler.has_waiters()
            && scheduler.progress_count() == self.progress_count_at_check
    }

    /// After each event and its delivery, so that one which has finished every transfer causes no further wake-up. Returns whether it
    /// has armed the CQs, after which another delivery is due for what has come meanwhile.
    pub(super) fn arm_for_async_delivery(&mut self) -> bool {
        let is_due = self.is_async_delivery_due();
        if is_due {
            (0..self.resources.config.devices.len())
                .for_each(|device| self.request_notification(device, false));
        }
        self.resources.scheduler.schedule_async_check(self.resources.provider.now(), is_due);
        is_due
    }

    pub(super) fn handle_flush_timer(&mut self) {
        let now = self.resources.provider.now();
        if !self.resources.scheduler.expire_timer(now) {
            return;
        }
        self.post_left_behind(now);
        if self.resources.scheduler.has_async_transfers() && !self.check_absence() {
            self.resources.scheduler.schedule_async_check(now, false);
        }
    }

    fn post_left_behind(&mut self, now: Instant) {
        while let Some(id) = self.resources.scheduler.get_first_open_frame() {
            self.endpoints[id].flush_left_behind(&mut self.resources);
        }
        if self.resources.scheduler.pending().is_empty() {
            return;
        }
        let post_count = self.resources.counters.work_requests.get();
        let has_moved = std::mem::replace(&mut self.post_count_at_timer, post_count) != post_count;
        let backlog = if has_moved && self.resources.scheduler.is_application_polling(now) {
            Backlog::MovedByApplication
        } else if self.progress_async() {
            Backlog::MovedByEventThread
        } else {
            // The receiver is away. Its first credits must not wait for the timer, in case the sender leaves too.
            (0..self.resources.config.devices.len()).for_each(|device| self.arm_cqs(device));
            Backlog::Stalled
        };
        self.resources.scheduler.rearm_timer(now, backlog);
    }

    /// One step of a graceful close: sends what is left and then a `Fin`, and drops what arrives. Returns whether every
    /// peer has it all.
    pub(super) fn advance_close(&mut self) -> bool {
        self.resources.is_closing = true;
        self.flush();
        self.drain();
        while let Some(frame) = self.resources.deliveries.pop_frame() {
            self.release(frame, true);
        }
        self.endpoints
            .iter_mut()
            .fold(true, |is_done, (_, endpoint)| is_done & endpoint.advance_close(&mut self.resources))
    }
}
