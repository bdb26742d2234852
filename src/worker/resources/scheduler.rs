//! The endpoints that a progress call must visit, and the timer that does it in the application's absence.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use crate::worker::{
    operation::EndpointId,
    provider::{Provider, Timer},
};

/// Without coalescing, the timer still serves messages that wait for a credit.
const DEFAULT_DELAY: Duration = Duration::from_micros(400);
/// The longest that pending work goes unattended.
const MAX_RETRY_DELAY: Duration = Duration::from_millis(16);
/// The same, if the application was moving it when it left. Each wake-up takes that application's core.
const MAX_BUSY_RETRY_DELAY: Duration = Duration::from_millis(3);
/// The event thread takes over an asynchronous transfer after this many times `flush_delay` without a progress call.
const ASYNC_DELAY_FACTOR: u32 = 2;
/// Each holds a whole send buffer.
const MAX_OPEN_FRAMES: usize = 32;

pub enum Backlog {
    MovedByApplication,
    MovedByEventThread,
    Stalled,
}

pub struct Scheduler<P> {
    progress_count: u64,
    open_frames: Vec<EndpointId>,
    pending: Vec<EndpointId>,
    async_transfer_count: usize,
    /// The threads that are inside a blocking call.
    waiter_count: usize,
    deadline: Option<Instant>,
    flush_delay: Duration,
    retry_delay: Duration,
    /// That for new pending work.
    first_retry_delay: Duration,
    last_pending_poll: Option<Instant>,
    provider: Arc<P>,
}

impl<P: Provider> Scheduler<P> {
    pub fn new(provider: Arc<P>, flush_delay: Duration) -> Self {
        let flush_delay = if flush_delay.is_zero() { DEFAULT_DELAY } else { flush_delay };
        Self {
            progress_count: 1,
            open_frames: Vec::new(),
            pending: Vec::new(),
            async_transfer_count: 0,
            waiter_count: 0,
            deadline: None,
            flush_delay,
            retry_delay: Duration::ZERO,
            first_retry_delay: flush_delay,
            last_pending_poll: None,
            provider,
        }
    }

    /// The application's progress calls so far, from 1.
    #[inline]
    pub fn progress_count(&self) -> u64 {
        self.progress_count
    }

    #[inline]
    pub fn record_progress_call(&mut self) {
        self.progress_count += 1;
    }

    /// Zero if no frame is open and nothing is pending.
    #[inline]
    pub fn get_work_bits(&self) -> usize {
        self.open_frames.len() | self.pending.len()
    }

    #[inline]
    pub fn can_open_frame(&self) -> bool {
        self.open_frames.len() < MAX_OPEN_FRAMES
    }

    #[inline]
    pub fn add_open_frame(&mut self, endpoint: EndpointId, now: Instant) {
        self.arm_within(now, self.flush_delay);
        self.open_frames.push(endpoint);
    }

    #[inline]
    pub fn remove_open_frame(&mut self, endpoint: EndpointId) {
        self.open_frames.retain(|&other| other != endpoint);
    }

    #[inline]
    pub fn get_first_open_frame(&self) -> Option<EndpointId> {
        self.open_frames.first().copied()
    }

    pub fn add_pending(&mut self, endpoint: EndpointId) {
        self.arm_within(self.provider.now(), self.first_retry_delay);
        if self.pending.is_empty() {
            self.retry_delay = Duration::ZERO;
        }
        self.pending.push(endpoint);
    }

    #[inline]
    pub fn pending(&self) -> &[EndpointId] {
        &self.pending
    }

    pub fn remove_pending(&mut self, endpoint: EndpointId) {
        self.pending.retain(|&other| other != endpoint);
    }

    /// Moves the last one into its position.
    pub fn remove_pending_at(&mut self, index: usize) {
        self.pending.swap_remove(index);
    }

    pub fn begin_async_transfer(&mut self) {
        self.async_transfer_count += 1;
        self.postpone_async_check();
    }

    pub fn end_async_transfer(&mut self) {
        self.async_transfer_count -= 1;
    }

    pub fn has_async_transfers(&self) -> bool {
        self.async_transfer_count > 0
    }

    /// The application will poll until `end_wait`, so until then the timer need not be set again once it has fired.
    pub fn begin_wait(&mut self) {
        self.waiter_count += 1;
    }

    pub fn end_wait(&mut self) {
        self.waiter_count -= 1;
        self.postpone_async_check();
    }

    pub fn has_waiters(&self) -> bool {
        self.waiter_count > 0
    }

    /// The application is present. For as long as it keeps saying so, the timer does not fire.
    #[inline]
    pub fn postpone_async_check(&mut self) {
        if self.has_async_transfers() {
            self.postpone_timer();
        }
    }

    /// During a blocking call a deadline that is near is cancelled instead, since `end_wait` sets a new one.
    fn postpone_timer(&mut self) {
        let delay = self.flush_delay * ASYNC_DELAY_FACTOR;
        match self.deadline {
            Some(_) if self.get_work_bits() != 0 => {}
            _ if !self.has_waiters() => self.arm_within(self.provider.now(), delay),
            Some(deadline) if deadline < self.provider.now() + delay / 2 => self.cancel_timer(),
            _ => {}
        }
    }

    /// While the application is away, completions wake the event thread. The timer then serves only for frames that a
    /// single progress call has left in the queue.
    pub fn schedule_async_check(&mut self, now: Instant, is_away: bool) {
        let delay = if is_away { MAX_RETRY_DELAY } else { self.flush_delay * ASYNC_DELAY_FACTOR };
        if self.has_async_transfers()
            && !self.has_waiters()
            && self.deadline.is_none_or(|deadline| deadline > now + delay)
        {
            self.arm(now, delay);
        }
    }

    /// If nothing older waits, a deadline that is near is postponed, so that steady bursts never wake the thread.
    #[inline]
    fn arm_within(&mut self, now: Instant, delay: Duration) {
        let is_usable = self.deadline.is_some_and(|deadline| {
            let remaining = deadline.saturating_duration_since(now);
            remaining <= delay && (self.get_work_bits() != 0 || remaining >= delay / 2)
        });
        if !is_usable {
            self.arm(now, delay);
        }
    }

    fn arm(&mut self, now: Instant, delay: Duration) {
        self.deadline = Some(now + delay);
        self.provider.set_timer(Timer::Flush, Some(delay));
    }

    /// So that the event thread does not wake for nothing.
    pub fn cancel_timer_if_idle(&mut self) {
        if self.get_work_bits() | self.async_transfer_count == 0 {
            self.cancel_timer();
        }
    }

    fn cancel_timer(&mut self) {
        if self.deadline.take().is_some() {
            self.provider.set_timer(Timer::Flush, None);
        }
    }

    /// `false` if the timer has been set again or cancelled since it fired.
    pub fn expire_timer(&mut self, now: Instant) -> bool {
        self.deadline.take_if(|deadline| *deadline <= now).is_some()
    }

    /// The application's progress call is about to serve the pending endpoints.
    pub fn record_pending_poll(&mut self) {
        self.last_pending_poll = Some(self.provider.now());
    }

    /// Whether the application is serving the pending endpoints itself.
    pub fn is_application_polling(&self, now: Instant) -> bool {
        self.last_pending_poll.is_some_and(|time| now.saturating_duration_since(time) < self.flush_delay / 2)
    }

    /// After the timer has fired. It backs off unless it is what moves the pending work.
    pub fn rearm_timer(&mut self, now: Instant, backlog: Backlog) {
        let double = |delay: Duration, max: Duration| (delay * 2).clamp(self.flush_delay.min(max), max);
        (self.retry_delay, self.first_retry_delay) = match backlog {
            Backlog::MovedByApplication => {
                let delay = double(self.first_retry_delay, MAX_BUSY_RETRY_DELAY);
                (delay, delay)
            }
            Backlog::MovedByEventThread => (self.flush_delay / 4, self.flush_delay),
            Backlog::Stalled => (double(self.retry_delay, MAX_RETRY_DELAY), self.flush_delay),
        };
        if !self.pending.is_empty() {
            self.arm(now, self.retry_delay);
        }
    }
}
