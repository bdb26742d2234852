//! All state of one peer: a reliable, ordered channel above its queue pairs.

mod qp_set;
mod receive;
mod rma;
mod send;
mod table;

use std::sync::Arc;

pub use rma::{Initiator, Work};
pub use send::{gather, get_length};
pub use table::EndpointTable;

use self::{
    qp_set::QpSet,
    receive::{FollowUp, Receiver},
    rma::RmaOperations,
    send::{PendingSend, Sender},
};
use super::{
    config::Config,
    operation::{Atomic, EndpointId, Outcome, SendRequest},
    provider::{AtomicTarget, Provider},
    qp::Qp,
    resources::{Command, DirectMessage, QpKey, ReceivedFrame, Relay, Requester, Resources},
};
use crate::{
    cm::{ConnectionError, Demand, PeerInfo},
    memory::DeviceSet,
    verbs::{Status, WorkCompletion},
    wire::{connection::ProcessId, control::Control, frame::Sequence},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum PeerState {
    Active,
    /// It has sent its `Fin`. All its frames have come once `end` is the expected number.
    Closed {
        end: Sequence,
    },
    /// Work for it fails at once.
    Failed,
}

/// What decides whether the end of a peer's connections is an error.
#[derive(Debug, Clone, Copy, Default)]
pub struct EndpointStatus {
    pub is_active: bool,
    /// It has closed one connection, while frames that it sent on another are missing.
    pub lacks_frames: bool,
    /// All work for it has been posted or has completed.
    pub is_idle: bool,
    pub has_unsent_messages: bool,
    /// A connection has ended before all its messages were known to have arrived.
    pub has_unconfirmed_messages: bool,
    pub has_posted_fin: bool,
}

pub struct Endpoint<P: Provider> {
    sender: Sender,
    qps: QpSet<P>,
    receiver: Receiver,
    operations: RmaOperations,
    state: PeerState,
    /// Whether the scheduler lists it as pending.
    is_scheduled: bool,
    /// Whether a failure is waiting for its verdict.
    is_suspected: bool,
    /// Whether the application holds its number.
    is_added: bool,
    has_connected: bool,
    has_posted_fin: bool,
    has_unconfirmed_messages: bool,
    process: ProcessId,
    /// `None` until it is added.
    info: Option<Arc<PeerInfo>>,
}

impl<P: Provider> Endpoint<P> {
    fn new(id: EndpointId, source: EndpointId, process: ProcessId, config: &Config) -> Self {
        Self {
            sender: Sender::new(config),
            qps: QpSet::new(id),
            receiver: Receiver::new(source),
            operations: RmaOperations::default(),
            state: PeerState::Active,
            is_scheduled: false,
            is_suspected: false,
            is_added: false,
            has_connected: false,
            has_posted_fin: false,
            has_unconfirmed_messages: false,
            process,
            info: None,
        }
    }

    pub fn process(&self) -> ProcessId {
        self.process
    }

    /// The number by which the application knows its peer.
    pub fn source(&self) -> EndpointId {
        self.receiver.source()
    }

    pub fn info(&self) -> Option<&Arc<PeerInfo>> {
        self.info.as_ref()
    }

    #[inline]
    pub fn is_added(&self) -> bool {
        self.is_added
    }

    /// Whether the peer has neither closed nor failed.
    #[inline]
    pub fn is_active(&self) -> bool {
        matches!(self.state, PeerState::Active)
    }

    pub fn is_connected(&self) -> bool {
        self.is_active() && self.qps.as_slice().iter().any(Qp::was_ready)
    }

    pub fn accepts_connections(&self) -> bool {
        self.is_active() && !self.is_suspected
    }

    fn is_idle(&self) -> bool {
        self.sender.is_idle() && self.operations.is_idle()
    }

    fn is_unused(&self) -> bool {
        !self.is_added && !self.is_suspected && self.qps.as_slice().is_empty() && self.is_idle()
    }

    pub fn get_demand(&self) -> Demand {
        if self.accepts_connections() { self.qps.demand() } else { Demand::default() }
    }

    pub fn get_status(&self) -> EndpointStatus {
        EndpointStatus {
            is_active: self.is_active(),
            lacks_frames: matches!(self.state, PeerState::Closed { end } if end != self.receiver.expected_sequence()),
            is_idle: self.is_idle(),
            has_unsent_messages: self.sender.pending_count() > 0,
            has_unconfirmed_messages: self.has_unconfirmed_messages,
            has_posted_fin: self.has_posted_fin,
        }
    }

    // Sending.

    #[inline(always)]
    pub fn try_send_fast(
        &mut self,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.sender.try_send_fast(&mut self.qps, resources, tag, length, fill)
    }

    #[inline(always)]
    pub fn try_send(
        &mut self,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        self.sender.try_send(&mut self.qps, resources, tag, length, fill)
    }

    pub fn try_send_fragments(
        &mut self,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl Fn(usize, &mut [u8]),
    ) -> bool {
        self.sender.try_send_fragments(&mut self.qps, resources, tag, length, fill)
    }

    pub fn get_max_unfragmented_length(&self, config: &Config) -> usize {
        self.sender.get_max_unfragmented_length(config)
    }

    #[inline]
    pub fn is_fragmented(&self, config: &Config, length: usize) -> bool {
        self.sender.is_fragmented(config, length)
    }

    #[inline]
    pub fn pending_count(&self) -> usize {
        self.sender.pending_count()
    }

    /// Whether the message is next in line, but can go only as fragments. Asks for the connection.
    pub fn must_fragment_now(&mut self, resources: &mut Resources<P>, length: usize) -> bool {
        !self.sender.fits_one_frame(length)
            && self.pending_count() == 0
            && self.qps.find_or_connect(resources, resources.primary_queue).is_some()
    }

    /// For a request that cannot be posted whole now.
    pub fn queue_request(&mut self, resources: &mut Resources<P>, request: Box<dyn SendRequest>) {
        match self.state {
            PeerState::Failed => resources.deliveries.push_completion(request, Outcome::Failed),
            PeerState::Closed { .. } if Some(request.tag()) == resources.discardable_tag => {
                resources.deliveries.push_completion(request, Outcome::Done)
            }
            _ => self.enqueue(resources, PendingSend::Request(request)),
        }
    }

    /// Whatever the send buffer's budget.
    pub fn queue_copy(
        &mut self,
        resources: &mut Resources<P>,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let message = resources.send_buffer.copy_message(tag, length, fill);
        resources.counters.messages_buffered.add(1);
        resources.record_sent(length);
        self.enqueue(resources, PendingSend::Buffered(message));
    }

    fn enqueue(&mut self, resources: &mut Resources<P>, send: PendingSend) {
        self.sender.enqueue(&mut self.qps, resources, send);
        self.sender.post_pending(&mut self.qps, resources);
        if self.pending_count() > 0 {
            self.schedule(resources);
        }
    }

    #[inline]
    pub fn end_burst(&mut self, resources: &mut Resources<P>) {
        self.sender.end_burst(&mut self.qps, resources);
    }

    pub fn flush_left_behind(&mut self, resources: &mut Resources<P>) {
        self.sender.flush_left_behind(&mut self.qps, resources);
    }

    pub fn get_rma_devices(&self, resources: &Resources<P>, length: usize) -> DeviceSet {
        self.operations.get_devices(&self.qps, resources, length)
    }

    /// # Safety
    /// The local bytes are valid, and registered with the keys if there are any, until the completion.
    #[inline]
    pub unsafe fn post_operation(&mut self, resources: &mut Resources<P>, work: Work, initiator: Initiator) {
        match (self.state, &work) {
            (PeerState::Failed, _) => return initiator.complete(resources, Outcome::Failed),
            (_, Work::Rma(op)) if op.length == 0 => return initiator.complete(resources, Outcome::Done),
            // SAFETY: the caller's promise.
            _ => unsafe { self.operations.add(&mut self.qps, resources, work, initiator) },
        }
        if !self.post_on_qps(resources, false) || self.operations.needs_progress() {
            self.schedule(resources);
        }
    }

    // Pending work.

    fn schedule(&mut self, resources: &mut Resources<P>) {
        // Nothing will ever serve the work, so the event thread must report it.
        if matches!(self.state, PeerState::Closed { .. }) && !self.is_suspected {
            resources.commands.push(Command::CheckEndpoint(self.qps.endpoint()));
        }
        if !std::mem::replace(&mut self.is_scheduled, true) {
            resources.scheduler.add_pending(self.qps.endpoint());
        }
    }

    /// Returns whether nothing is left waiting on any queue pair.
    #[inline]
    fn post_on_qps(&mut self, resources: &mut Resources<P>, flushes_now: bool) -> bool {
        let fin = (resources.is_closing && self.is_idle()).then(|| self.sender.next_sequence());
        let mut is_done = true;
        for qp in self.qps.as_mut_slice() {
            is_done &= qp.post_pending(resources, fin, flushes_now);
            self.has_posted_fin |= qp.has_posted_fin();
        }
        is_done
    }

    /// Returns whether nothing is left waiting.
    fn post_pending(&mut self, resources: &mut Resources<P>) -> bool {
        self.sender.post_pending(&mut self.qps, resources);
        self.operations.start_waiting(&mut self.qps, resources);
        self.post_on_qps(resources, true) && self.pending_count() == 0 && !self.operations.needs_progress()
    }

    /// Posts what it can, and leaves the rest to progress calls and the timer. Returns whether nothing is left.
    pub fn resume(&mut self, resources: &mut Resources<P>) -> bool {
        let is_done = self.post_pending(resources);
        if !is_done {
            self.schedule(resources);
        }
        is_done
    }

    /// For the scheduler's list, from which the caller removes it if this returns `true`.
    pub fn run_scheduled(&mut self, resources: &mut Resources<P>, is_application: bool) -> bool {
        self.is_scheduled = !self.post_pending(resources);
        // To wait for the connection keeps a message from being reported as sent to a peer that cannot be reached.
        if is_application && self.pending_count() > 0 && self.is_connected() {
            self.sender.pending_mut().buffer_requests(resources);
        }
        !self.is_scheduled
    }

    #[inline(never)]
    fn post_control_frames(&mut self, resources: &mut Resources<P>) {
        if !self.post_on_qps(resources, false) {
            self.schedule(resources);
        }
    }

    /// Gives the queue pair to `update`, and posts what that has made due.
    pub fn update_qp(
        &mut self,
        resources: &mut Resources<P>,
        key: QpKey,
        update: impl FnOnce(&mut Qp<P>, &mut Resources<P>),
    ) {
        if let Some(qp) = self.qps.find(key) {
            update(qp, resources);
            self.post_control_frames(resources);
        }
    }

    pub fn update_all_qps(
        &mut self,
        resources: &mut Resources<P>,
        update: impl Fn(&mut Qp<P>, &mut Resources<P>),
    ) {
        self.qps.as_mut_slice().iter_mut().for_each(|qp| update(qp, resources));
        self.post_control_frames(resources);
    }

    // Completions.

    /// The common case: one message on the primary queue pair that is next in order. It changes nothing otherwise.
    #[inline(always)]
    pub fn try_receive_direct(
        &mut self,
        resources: &mut Resources<P>,
        key: QpKey,
        wc: &WorkCompletion,
    ) -> Option<DirectMessage> {
        self.receiver.try_receive_direct(&mut self.qps, resources, key, wc)
    }

    /// Queues a frame for delivery, or consumes a control frame.
    pub fn handle_receive(&mut self, resources: &mut Resources<P>, key: QpKey, wc: &WorkCompletion) {
        // On iWARP the passive side may send only once it has received.
        if !self.qps.find(key).is_some_and(|qp| qp.was_ready()) {
            self.set_qp_ready(resources, key);
        }
        match self.receiver.receive(&mut self.qps, resources, key, wc) {
            FollowUp::None => return,
            FollowUp::ReturnCredits => {}
            FollowUp::Handle(control) => self.handle_control(resources, key, control),
        }
        self.post_control_frames(resources);
    }

    fn handle_control(&mut self, resources: &mut Resources<P>, key: QpKey, control: Control) {
        let qp = self.qps.find(key).expect("the caller has found it");
        match control {
            Control::AtomicRequest { id, address, rkey, op } => {
                match resources.provider.apply_atomic(address, rkey, op) {
                    AtomicTarget::Applied(value) => {
                        qp.queue_control(Control::AtomicReply { id, old_value: Some(value) })
                    }
                    AtomicTarget::Refused => qp.queue_control(Control::AtomicReply { id, old_value: None }),
                    AtomicTarget::Device(remote_keys) => {
                        let atomic = Atomic { op, remote: address, remote_keys };
                        resources.relays.push_back(Relay::Request(
                            Requester { qp: key, connection: qp.id(), id },
                            atomic,
                        ));
                    }
                }
            }
            Control::AtomicReply { id, old_value } if self.operations.awaits_reply(id) => {
                match old_value {
                    Some(_) => self.operations.complete_segment(resources, id, old_value),
                    // As a device would: the application may ignore the outcome, and would retry for ever.
                    None => qp.fail(resources, ConnectionError::Completion(Status::REMOTE_ACCESS)),
                }
            }
            Control::Fin { end } => {
                qp.stop();
                if self.is_active() {
                    self.state = PeerState::Closed { end };
                    self.sender.pending_mut().complete_discardable(resources);
                    resources.commands.push(Command::CheckEndpoint(self.qps.endpoint()));
                }
            }
            Control::AtomicReply { .. } => qp.fail(resources, ConnectionError::MalformedFrame),
        }
    }

    /// For a send's completion, or any that has failed.
    #[inline(never)]
    pub fn handle_other_completion(&mut self, resources: &mut Resources<P>, key: QpKey, wc: &WorkCompletion) {
        let qp = self.qps.find(key).expect("the table lists only attached queue pairs");
        match Status(wc.status) {
            Status::SUCCESS => {
                qp.handle_send_completion(resources, wc.wr_id, |resources, index, old_value| {
                    self.operations.complete_segment(resources, index, old_value)
                })
            }
            status => qp.fail(resources, ConnectionError::Completion(status)),
        }
    }

    /// Takes back a frame that has been delivered or dropped.
    #[inline(always)]
    pub fn release(&mut self, resources: &mut Resources<P>, frame: ReceivedFrame, is_well_formed: bool) {
        if Receiver::release(&mut self.qps, resources, frame, is_well_formed) {
            self.post_control_frames(resources);
        }
    }

    // Life cycle.

    pub fn add(&mut self, resources: &mut Resources<P>, info: PeerInfo) {
        if resources.config.has_large_message_queue && !info.has_large_message_queue {
            self.disable_queues_from(resources, resources.config.queues.len() - 1);
        }
        self.is_added = true;
        self.info.get_or_insert_with(|| Arc::new(info));
        if self.qps.demand() != Demand::default() {
            resources.commands.push(Command::CheckEndpoint(self.qps.endpoint()));
        }
    }

    /// Its connections stay until either side closes, since the peer may still use them.
    pub fn remove(&mut self) {
        self.is_added = false;
    }

    /// Messages for this receive queue and the larger ones are fragmented from now on. It must not be the primary one.
    pub fn disable_queues_from(&mut self, resources: &mut Resources<P>, queue_index: usize) {
        self.sender.limit_queue_size(resources.config.queues[queue_index - 1].size as usize);
        self.qps.disable_queues_from(queue_index);
        self.resume(resources);
    }

    pub fn find_qp(&mut self, key: QpKey) -> Option<&mut Qp<P>> {
        self.qps.find(key)
    }

    pub fn set_qp_ready(&mut self, resources: &mut Resources<P>, key: QpKey) {
        if self.qps.find(key).is_some_and(|qp| qp.set_ready(resources)) {
            self.qps.choose_primary(resources);
            if self.source() == self.qps.endpoint() {
                resources.counters.peers.add(usize::from(!std::mem::replace(&mut self.has_connected, true)));
                resources.counters.connections.add(1);
            }
            self.resume(resources);
        }
    }

    /// If the queue pair was ready, the peer is suspected until the caller says otherwise.
    fn detach_qp(&mut self, resources: &mut Resources<P>, key: QpKey) -> Option<Qp<P>> {
        self.end_burst(resources);
        self.qps.remove(key).inspect(|qp| {
            self.has_unconfirmed_messages |= qp.has_unconfirmed_messages();
            self.is_suspected |= qp.was_ready();
        })
    }

    pub fn set_suspected(&mut self, is_suspected: bool) {
        self.is_suspected = is_suspected;
    }

    /// Makes sure that no completion finishes an operation or writes to the application's memory.
    pub fn abandon(&mut self) {
        self.is_suspected = true;
        for qp in self.qps.as_mut_slice() {
            qp.stop();
            qp.ignore_completions();
        }
    }

    /// Fails all its work. It has no queue pair left.
    pub fn fail(&mut self, resources: &mut Resources<P>, is_reported: bool) {
        // Later work for a peer that has closed must still be reported.
        if is_reported || self.is_active() || !self.is_idle() {
            self.state = PeerState::Failed;
        }
        self.is_suspected = false;
        self.sender.pending_mut().fail_all(resources);
        self.operations.fail_all(resources);
        self.receiver.discard_deferred(resources);
    }

    /// One step of a graceful close. Returns whether the peer has all that it will get.
    pub fn advance_close(&mut self, resources: &mut Resources<P>) -> bool {
        let is_sent = self.post_pending(resources) || !self.is_active();
        is_sent
            && self.qps.as_slice().iter().all(|qp| !qp.is_draining() && !(qp.is_ready() && self.is_active()))
    }
}
