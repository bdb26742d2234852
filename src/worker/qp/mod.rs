//! One queue pair: its state, and the frames that it posts. Its credits and its three queues are types of their own.

mod credits;
mod flush;
mod rdma_queue;
mod receive_queue;
mod segment;
mod send_queue;

use std::collections::VecDeque;

pub use credits::{Credits, Priority};
pub use flush::KEEPALIVE_INTERVAL;
pub use receive_queue::ReceiveBuffers;
pub use segment::{Segment, SegmentKind};

use self::{
    flush::Flush,
    rdma_queue::RdmaQueue,
    receive_queue::ReceiveQueue,
    send_queue::{Held, SendQueue},
};
use super::{
    config::Config,
    provider::Provider,
    resources::{Command, QpKey, Resources},
};
use crate::{
    cm::{ConnId, ConnectionError, Slot},
    memory::Buffer,
    verbs::{self, Operation, Qp as _, SendWr, WorkCompletion, sys},
    wire::{
        connection::ConnParams,
        control::Control,
        frame::{self, Header, Kind, Sequence},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Connecting,
    Ready,
    /// We have posted our `Fin`, and send nothing more.
    Closing,
    /// It has failed, or the peer has closed it. Frames that have arrived are still delivered.
    Stopped,
}

/// What the allocator has made for a connection.
pub struct QpParts<P: Provider> {
    pub handle: P::Qp,
    pub receive_buffers: ReceiveBuffers,
    pub credits: Credits,
    pub send_depth: u32,
    /// On iWARP, a registered byte for flush reads.
    pub flush_target: Option<sys::ibv_sge>,
}

pub struct Qp<P: Provider> {
    /// First, so that it is destroyed before the buffers that it may write to.
    handle: P::Qp,
    key: QpKey,
    state: State,
    /// Messages shorter than this go inline. 0 unless it is ready and carries the primary queue's messages.
    inline_limit: u8,
    credits: Credits,
    send_queue: SendQueue,
    receive_queue: ReceiveQueue,
    rdma_queue: RdmaQueue,
    /// What waits for a WQE, a credit or a buffer.
    controls: VecDeque<Control>,
    unsignaled_bytes: usize,
    max_unsignaled_length: usize,
    remote: ConnParams,
    id: ConnId,
    slot: Slot,
    device: usize,
    is_active_side: bool,
    was_ready: bool,
    has_carried_messages: bool,
    must_return_credits: bool,
}

impl<P: Provider> Qp<P> {
    pub fn new(id: ConnId, slot: Slot, parts: QpParts<P>, config: &Config) -> Self {
        let QpParts { handle, receive_buffers, credits, send_depth, flush_target } = parts;
        let (device, send_queue) = (config.rails[slot.rail].device, SendQueue::new(send_depth));
        Self {
            key: QpKey::new(device, handle.qp_num()),
            handle,
            state: State::Connecting,
            inline_limit: 0,
            credits,
            rdma_queue: RdmaQueue::new(
                Flush::new(flush_target, &send_queue),
                device,
                config.rails[slot.rail].max_rdma_length,
            ),
            send_queue,
            receive_queue: ReceiveQueue::new(receive_buffers, config.queues[slot.queue_index].repost_batch),
            controls: VecDeque::new(),
            unsignaled_bytes: 0,
            max_unsignaled_length: config.devices[device].tuning.max_unsignaled_send_size as usize,
            remote: ConnParams::default(),
            id,
            slot,
            device,
            is_active_side: false,
            was_ready: false,
            has_carried_messages: false,
            must_return_credits: false,
        }
    }

    #[inline]
    pub fn key(&self) -> QpKey {
        self.key
    }

    pub fn id(&self) -> ConnId {
        self.id
    }

    #[inline]
    pub fn slot(&self) -> &Slot {
        &self.slot
    }

    #[inline]
    pub fn device(&self) -> usize {
        self.device
    }

    pub fn remote(&self) -> &ConnParams {
        &self.remote
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.state == State::Ready
    }

    /// Whether it is ready, and leads to this receive queue.
    #[inline]
    pub fn carries(&self, queue_index: usize) -> bool {
        self.is_ready() && self.slot.queue_index == queue_index
    }

    pub fn was_ready(&self) -> bool {
        self.was_ready
    }

    fn is_open(&self) -> bool {
        matches!(self.state, State::Ready | State::Closing)
    }

    pub fn has_posted_fin(&self) -> bool {
        self.state == State::Closing
    }

    /// Whether a graceful close must still wait for the completion of its `Fin`.
    pub fn is_draining(&self) -> bool {
        self.has_posted_fin() && self.send_queue.completed() != self.send_queue.posted()
    }

    pub fn has_unconfirmed_messages(&self) -> bool {
        self.has_carried_messages && !self.rdma_queue.flush().is_confirmed(&self.send_queue)
    }

    // Life cycle.

    /// Makes its window's buffers ready. It has left the reset state.
    pub fn post_first_receives(&mut self, resources: &mut Resources<P>) -> verbs::Result<()> {
        if let Some(srq) = self.receive_queue.srq_index() {
            resources.srqs[srq].promise(self.credits.window(), &mut resources.commands);
        }
        // SAFETY: it is always this pair, which is destroyed first.
        unsafe { self.receive_queue.repost(&self.handle) }.map(drop)
    }

    /// The active side sends first: iWARP demands it, and it proves the connection to the other side.
    ///
    /// On iWARP that side would miss the loss of all our frames, so messages wait until a flush has followed the first.
    pub fn apply_remote_params(&mut self, remote: ConnParams, is_active_side: bool) {
        self.credits.receive(remote.credits);
        (self.remote, self.is_active_side) = (remote, is_active_side);
        if is_active_side && self.rdma_queue.flush().is_needed() {
            self.rdma_queue.flush_mut().request(Some(Held::Credits(self.credits.withhold())));
        }
    }

    /// `false` if it is past that.
    pub fn set_ready(&mut self, resources: &mut Resources<P>) -> bool {
        let is_connecting = self.state == State::Connecting;
        if is_connecting {
            (self.state, self.was_ready) = (State::Ready, true);
            resources.commands.push(Command::QpReady(self.id));
        }
        is_connecting
    }

    /// It carries the messages of the primary queue.
    pub fn enable_fast_paths(&mut self, resources: &Resources<P>) {
        self.receive_queue.enable_direct_receives(resources);
        let max_frame_size =
            resources.config.get_frame_size(self.slot.queue_index).min(self.handle.max_inline() as usize);
        self.inline_limit =
            (max_frame_size + 1).saturating_sub(frame::OVERHEAD).try_into().unwrap_or(u8::MAX);
    }

    fn set_state(&mut self, state: State) {
        (self.state, self.inline_limit) = (state, 0);
        self.receive_queue.disable_direct_receives();
    }

    pub fn stop(&mut self) {
        self.set_state(State::Stopped);
    }

    #[cold]
    pub fn fail(&mut self, resources: &mut Resources<P>, error: ConnectionError) {
        if self.state != State::Stopped {
            self.stop();
            resources.commands.push(Command::QpFailed(self.id, error));
        }
    }

    /// No later completion finishes an operation or writes to the application's memory.
    pub fn ignore_completions(&mut self) {
        self.send_queue.ignore_completions();
    }

    /// Destroys the queue pair and its ring, which may block. The result must be given the resources afterwards.
    pub fn destroy(self) -> impl FnOnce(&mut Resources<P>) {
        let Self { handle, receive_queue, send_queue, credits, device, .. } = self;
        drop(handle);
        let srq = receive_queue.srq_index();
        move |resources| {
            srq.into_iter().for_each(|srq| resources.srqs[srq].withdraw_promise(credits.window()));
            for held in send_queue.into_held() {
                match held {
                    Held::UnsignaledBuffer(buffer) => resources.pools[device].put_unsignaled(buffer),
                    Held::Buffer(buffer)
                    | Held::StagedGet { buffer, .. }
                    | Held::Atomic { result: buffer, .. } => resources.pools[device].put(buffer),
                    Held::Segment(_) | Held::Credits(_) => {}
                }
            }
        }
    }

    // Frames.

    /// The last credit is left to `post_frame`, which tells the peer that it was.
    #[inline(always)]
    pub fn can_send_inline(&self, length: usize) -> bool {
        length < self.inline_limit.into()
            && self.credits.allow(2, Priority::Message)
            && self.send_queue.available_wqes() > 0
    }

    /// The whole path of a single small message. `can_send_inline` must hold.
    #[inline(always)]
    pub fn send_inline(
        &mut self,
        resources: &mut Resources<P>,
        sequence: Sequence,
        tag: u8,
        length: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        self.credits.spend();
        self.send_queue.reserve();
        self.has_carried_messages = true;
        let (serial, is_signaled) = self.send_queue.assign_serial();
        let bytes = resources.inline_send.prepare(serial, frame::OVERHEAD + length, is_signaled);
        Header::new(Kind::Messages, sequence).with_credits(self.credits.take_to_return(), false).write(bytes);
        frame::write_record_header(bytes, frame::OVERHEAD, tag, length);
        fill(&mut bytes[frame::OVERHEAD..]);
        let result = self.handle.post_inline(&mut resources.inline_send);
        self.record_posts(resources, 1, result);
    }

    #[inline]
    pub fn can_reserve(&self, frame_count: u32, priority: Priority) -> bool {
        self.is_ready()
            && self.credits.allow(frame_count, priority)
            && self.send_queue.available_wqes() >= frame_count
    }

    /// Takes the credit, the WQE and the buffer for a frame of up to `size` bytes, or none of them.
    #[inline(always)]
    pub fn reserve_frame(
        &mut self,
        resources: &mut Resources<P>,
        priority: Priority,
        size: usize,
    ) -> Option<Buffer> {
        if !self.can_reserve(1, priority) {
            return None;
        }
        let buffer = resources.pools[self.device].take(size, &mut resources.commands)?;
        self.credits.spend();
        self.send_queue.reserve();
        Some(buffer)
    }

    /// Posts a reserved frame of messages or a fragment.
    #[inline]
    pub fn post_frame(
        &mut self,
        resources: &mut Resources<P>,
        header: Header,
        buffer: Buffer,
        length: usize,
    ) {
        self.has_carried_messages = true;
        self.post_send(resources, header, buffer, length, None);
    }

    #[inline(always)]
    fn post_send(
        &mut self,
        resources: &mut Resources<P>,
        header: Header,
        mut buffer: Buffer,
        length: usize,
        control: Option<&Control>,
    ) {
        let priority = if header.kind() == Kind::Control { Priority::Atomic } else { Priority::Message };
        let header = header.with_credits(self.credits.take_to_return(), !self.credits.allow(1, priority));
        header.write(buffer.bytes_mut());
        let (pool, inline) = (&mut resources.pools[self.device], length <= self.handle.max_inline() as usize);
        let (id, is_signal_due) = self.send_queue.assign_serial();
        let must_signal = is_signal_due || matches!(control, Some(Control::Fin { .. }));
        let holds_unsignaled = !inline
            && !must_signal
            && length <= self.max_unsignaled_length
            && pool.admit_unsignaled(buffer.capacity(), self.unsignaled_bytes, &mut resources.commands);
        // A request for an atomic, or for the reserved credits, wakes the peer's event thread.
        let solicited = matches!(control, Some(Control::AtomicRequest { .. }))
            || (header.kind() == Kind::Control && header.is_starved());
        let operation = Operation::Send { solicited };
        let signalled = must_signal || !(inline || holds_unsignaled);
        // SAFETY: the buffer is registered, and is either copied during the call or held until the completion.
        let result = unsafe {
            self.handle.post([SendWr { id, operation, local: buffer.get_sge(length), signalled, inline }])
        };
        if inline {
            pool.put(buffer);
        } else if holds_unsignaled {
            self.unsignaled_bytes += buffer.capacity();
            self.send_queue.hold(Held::UnsignaledBuffer(buffer));
        } else {
            self.send_queue.hold(Held::Buffer(buffer));
        }
        self.record_posts(resources, 1, result);
    }

    /// `false` if it must wait. Without a `control` it only returns credits.
    fn post_control(
        &mut self,
        resources: &mut Resources<P>,
        priority: Priority,
        control: Option<&Control>,
    ) -> bool {
        let body = control.map(Control::encode).unwrap_or_default();
        let length = frame::HEADER_LENGTH + body.len();
        let Some(mut buffer) = self.reserve_frame(resources, priority, length) else { return false };
        buffer.bytes_mut()[frame::HEADER_LENGTH..length].copy_from_slice(&body);
        self.post_send(resources, Header::new(Kind::Control, Sequence::default()), buffer, length, control);
        true
    }

    #[inline(always)]
    fn record_posts(&mut self, resources: &mut Resources<P>, count: usize, result: verbs::Result<()>) {
        resources.counters.work_requests.add(count);
        if let Err(error) = result {
            self.handle_refused_post(resources, error);
        }
    }

    /// The completion of another request must not stand for the refused one.
    #[cold]
    fn handle_refused_post(&mut self, resources: &mut Resources<P>, error: verbs::Error) {
        self.ignore_completions();
        self.fail(resources, error.into());
    }

    // Work that may wait, and that `post_pending` posts.

    pub fn queue_control(&mut self, control: Control) {
        self.controls.push_back(control);
    }

    /// # Safety
    /// The local bytes are valid, and registered if the segment has a key, until it completes or the pair is stopped.
    #[inline]
    pub unsafe fn queue_segment(&mut self, segment: Segment) {
        // SAFETY: the caller's promise.
        unsafe { self.rdma_queue.push(segment) };
    }

    /// Also those too few to be due, which can be all that a peer with the smallest window has.
    pub fn request_credit_return(&mut self) {
        self.must_return_credits = self.credits.has_any_to_return();
    }

    /// While messages wait for credits nothing is posted, and a dead link would go unnoticed.
    pub fn request_keepalive(&mut self) {
        if self.is_ready() && !self.rdma_queue.flush().is_outstanding(&self.send_queue) {
            self.rdma_queue.flush_mut().request(None);
        }
    }

    pub fn run_keepalive_round(&mut self, resources: &mut Resources<P>) {
        if self.rdma_queue.flush().is_needed()
            && self.is_open()
            && !self.needs_first_frame()
            && let Err(silence) = self.rdma_queue.flush_mut().run_keepalive_round(&self.send_queue)
        {
            self.fail(resources, ConnectionError::TimedOut(silence));
        }
    }

    /// Posts what waits, and returns whether that was all. With `fin` it also closes, once its control frames are out.
    ///
    /// Unless `flushes_now`, a flush waits for the previous one. So a single put is confirmed at once, and the rest of a
    /// burst share the flush of the next progress call.
    pub fn post_pending(
        &mut self,
        resources: &mut Resources<P>,
        fin: Option<Sequence>,
        flushes_now: bool,
    ) -> bool {
        while let Some(&control) = self.controls.front() {
            // The peer may have no credit left but those that this frame brings.
            self.repost_ring(resources);
            if !self.post_control(resources, Priority::Atomic, Some(&control)) {
                break;
            }
            self.controls.pop_front();
        }
        if self.needs_credit_frame() {
            self.post_control(resources, Priority::Essential, None);
        }
        self.must_return_credits &= self.credits.has_any_to_return();
        if let Some(end) = fin.filter(|_| self.controls.is_empty())
            && self.post_control(resources, Priority::Essential, Some(&Control::Fin { end }))
            && self.is_ready()
        {
            self.set_state(State::Closing);
            if self.rdma_queue.flush().is_needed() {
                self.rdma_queue.flush_mut().request(None);
            }
        }
        if self.rdma_queue.has_work() && self.is_open() && !self.needs_first_frame() {
            let (first_serial, queue) = (self.send_queue.posted(), &mut self.send_queue);
            let result = self.rdma_queue.post(&self.handle, queue, resources, &self.remote, flushes_now);
            self.record_posts(resources, (self.send_queue.posted() - first_serial) as usize, result);
        }
        let has_frames = self.needs_credit_frame() || !self.controls.is_empty() || resources.is_closing;
        !self.is_open() || !((self.is_ready() && has_frames) || self.rdma_queue.has_work())
    }

    /// Only a frame, and no RDMA, tells the passive side that it may send.
    fn needs_first_frame(&self) -> bool {
        self.is_active_side && self.send_queue.is_unused()
    }

    #[inline]
    fn needs_credit_frame(&self) -> bool {
        self.credits.are_due()
            || self.needs_first_frame()
            || (self.must_return_credits && self.credits.has_any_to_return())
    }

    // Completions.

    /// Calls `complete` for each segment that has finished, with an atomic's old value.
    pub fn handle_send_completion(
        &mut self,
        resources: &mut Resources<P>,
        serial: u64,
        mut complete: impl FnMut(&mut Resources<P>, usize, Option<u64>),
    ) {
        self.send_queue.complete_up_to(serial);
        while let Some(held) = self.send_queue.pop_completed() {
            let pool = &mut resources.pools[self.device];
            match held {
                Held::Buffer(buffer) => pool.put(buffer),
                Held::UnsignaledBuffer(buffer) => {
                    self.unsignaled_bytes -= buffer.capacity();
                    pool.put_unsignaled(buffer);
                }
                Held::StagedGet { mut buffer, address, length } => {
                    // SAFETY: the promise of the caller of `queue_segment`, whose segment has not completed.
                    let target =
                        unsafe { std::slice::from_raw_parts_mut(address as *mut u8, length as usize) };
                    target.copy_from_slice(&buffer.bytes_mut()[..length as usize]);
                    pool.put(buffer);
                }
                Held::Segment(operation) => complete(resources, operation, None),
                Held::Atomic { operation, mut result } => {
                    let old_value = result.bytes_mut().first_chunk().map(|&bytes| u64::from_ne_bytes(bytes));
                    pool.put(result);
                    complete(resources, operation, old_value);
                }
                Held::Credits(count) if self.credits.receive(count) => {}
                Held::Credits(_) => self.fail(resources, ConnectionError::MalformedFrame),
            }
        }
    }

    /// Takes the tag and data of a single message with the `expected` number, unless that would make credits due.
    #[inline(always)]
    pub fn try_receive_direct(
        &mut self,
        resources: &mut Resources<P>,
        wc: &WorkCompletion,
        expected: Sequence,
    ) -> Option<(u8, *mut [u8])> {
        self.receive_queue.try_take_direct(resources, &mut self.credits, wc, expected)
    }

    /// For a receive that has succeeded.
    #[inline]
    pub fn take_receive_buffer(&mut self, resources: &mut Resources<P>, wc: &WorkCompletion) -> Buffer {
        self.receive_queue.take(resources, wc)
    }

    /// `false` if the header is malformed.
    #[inline]
    pub fn receive_credits(&mut self, header: Header) -> bool {
        self.credits.receive(header.credits())
    }

    /// Takes back the buffer of a received frame, which earns the peer a credit. Returns whether credits are due.
    #[inline(always)]
    pub fn release(&mut self, resources: &mut Resources<P>, buffer: Buffer) -> bool {
        if self.receive_queue.recycle(resources, &mut self.credits, self.key, buffer) {
            self.repost_ring(resources);
        }
        self.credits.are_due()
    }

    /// Unread messages may hold the rest of the window, so its buffer cannot wait for a batch. A peer that has used its
    /// reserve gets it back at once, unless that would use ours.
    pub fn release_control_frame(&mut self, resources: &mut Resources<P>, buffer: Buffer, header: Header) {
        self.release(resources, buffer);
        self.repost_ring(resources);
        self.must_return_credits |= header.is_starved() && self.credits.allow(1, Priority::Message);
    }

    #[inline(never)]
    pub fn repost_ring(&mut self, resources: &mut Resources<P>) {
        if self.is_open() {
            // SAFETY: it is always this pair, which is destroyed first.
            match unsafe { self.receive_queue.repost(&self.handle) } {
                Ok(count) => self.credits.add_to_return(count),
                Err(error) => self.fail(resources, error.into()),
            }
        }
    }

    pub fn uses_srq(&self) -> bool {
        self.receive_queue.srq_index().is_some()
    }

    /// Returns whether it has new credits to return.
    pub fn grow_window_if_small(&mut self, resources: &mut Resources<P>, header: Header) -> bool {
        // In the initial window, the fragments of one message would make credits due.
        let has_fragments =
            header.kind() == Kind::FirstFragment && self.credits.window() <= Credits::INITIAL_WINDOW;
        (header.is_starved() || has_fragments)
            && self.is_ready()
            && self.receive_queue.grow_window(resources, &mut self.credits, self.id)
    }

    /// `buffers` is empty if locked memory was refused.
    pub fn finish_ring_growth(&mut self, resources: &mut Resources<P>, buffers: Vec<Buffer>) {
        self.receive_queue.finish_ring_growth(&mut self.credits, buffers);
        self.repost_ring(resources);
    }
}
