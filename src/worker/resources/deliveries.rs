//! What waits for the application's next progress call: received frames, completions and errors.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::*},
    },
};

use crate::{
    memory::Buffer,
    wire::frame::Kind,
    worker::{
        error::Error,
        operation::{CompletionHandler, EndpointId, Outcome},
    },
};

/// A device and a `qp_num`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct QpKey(u64);

impl QpKey {
    pub const NONE: Self = Self(u64::MAX);

    #[inline]
    pub fn new(device: usize, qp_num: u32) -> Self {
        Self((device as u64) << 32 | u64::from(qp_num))
    }
}

/// It owns its buffer, and holds one of the peer's credits until it is released to its endpoint.
pub struct ReceivedFrame {
    pub buffer: Buffer,
    pub length: usize,
    pub kind: Kind,
    pub endpoint: EndpointId,
    /// What the handler is told. It differs from `endpoint` on the passive side of the loopback connection.
    pub source: EndpointId,
    pub qp: QpKey,
}

impl ReceivedFrame {
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.buffer.bytes_mut()[..self.length]
    }
}

/// A message that is delivered straight from its completion. Its credit is already counted, and its SRQ keeps its
/// buffer until the next such message.
pub struct DirectMessage {
    pub tag: u8,
    pub data: *mut [u8],
    pub source: EndpointId,
}

pub enum Upcall {
    Complete(Box<dyn CompletionHandler>, Outcome),
    /// Without an endpoint, all work fails.
    Error(Option<EndpointId>, Box<Error>),
}

/// What a progress call reads or writes without the worker's lock.
#[derive(Default)]
pub struct Activity {
    is_active: AtomicBool,
    /// One more than the source whose frame is with a handler, or 0. One at a time keeps the frames in order.
    in_delivery: AtomicUsize,
}

impl Activity {
    /// `false` until there is work or a connection.
    #[inline]
    pub fn is_active(&self) -> bool {
        self.is_active.load(Relaxed)
    }

    /// Under the lock, while no frame is with a handler.
    #[inline]
    pub fn begin_delivery(&self, source: EndpointId) {
        self.in_delivery.store(source + 1, Relaxed);
    }

    #[inline]
    pub fn end_delivery(&self) {
        self.in_delivery.store(0, Release);
    }

    /// Zero unless a frame is with a handler.
    #[inline]
    pub fn get_delivery_bits(&self) -> usize {
        self.in_delivery.load(Acquire)
    }
}

pub struct DeliveryQueue {
    frames: VecDeque<ReceivedFrame>,
    upcalls: VecDeque<Upcall>,
    activity: Arc<Activity>,
}

impl DeliveryQueue {
    pub fn new(activity: Arc<Activity>) -> Self {
        Self { frames: VecDeque::with_capacity(64), upcalls: VecDeque::with_capacity(64), activity }
    }

    /// From now on, progress calls take the lock.
    pub fn activate(&self) {
        self.activity.is_active.store(true, Relaxed);
    }

    /// Zero if nothing waits. A number combines with others without a branch.
    #[inline]
    pub fn get_work_bits(&self) -> usize {
        self.frames.len() | self.upcalls.len()
    }

    #[inline]
    pub fn push_frame(&mut self, frame: ReceivedFrame) {
        self.frames.push_back(frame);
    }

    /// `None` also while a frame is with a handler.
    #[inline]
    pub fn pop_frame(&mut self) -> Option<ReceivedFrame> {
        if self.is_delivering() { None } else { self.frames.pop_front() }
    }

    pub fn pop_frame_if(&mut self, accept: impl FnOnce(&mut ReceivedFrame) -> bool) -> Option<ReceivedFrame> {
        if self.is_delivering() { None } else { self.frames.pop_front_if(accept) }
    }

    pub fn has_frames(&self) -> bool {
        !self.frames.is_empty()
    }

    pub fn has_frames_of(&self, endpoint: EndpointId) -> bool {
        self.activity.in_delivery.load(Relaxed) == endpoint + 1
            || self.frames.iter().any(|frame| frame.endpoint == endpoint)
    }

    #[inline]
    pub fn is_delivering(&self) -> bool {
        self.activity.get_delivery_bits() != 0
    }

    #[inline]
    pub fn push_completion(&mut self, handler: Box<dyn CompletionHandler>, outcome: Outcome) {
        self.upcalls.push_back(Upcall::Complete(handler, outcome));
    }

    pub fn push_error(&mut self, endpoint: Option<EndpointId>, error: Error) {
        self.activate();
        self.upcalls.push_back(Upcall::Error(endpoint, Box::new(error)));
    }

    #[inline]
    pub fn pop_upcall(&mut self) -> Option<Upcall> {
        self.upcalls.pop_front()
    }

    /// Takes the completions whose handlers may run on the event thread.
    pub fn take_async_completions(&mut self) -> Vec<(Box<dyn CompletionHandler>, Outcome)> {
        let mut completions = Vec::new();
        for _ in 0..self.upcalls.len() {
            match self.upcalls.pop_front() {
                Some(Upcall::Complete(handler, outcome)) if handler.is_async_safe() => {
                    completions.push((handler, outcome))
                }
                other => self.upcalls.extend(other),
            }
        }
        completions
    }

    pub fn has_error(&self) -> bool {
        self.upcalls.iter().any(|upcall| matches!(upcall, Upcall::Error(..)))
    }
}
