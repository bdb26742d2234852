//! The application's side of a worker: its calls take the lock, and its progress call runs the callbacks.
//!
//! Every method that takes `&self` may be called from any thread, and from within a callback.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::Relaxed},
};
use std::{hint::cold_path, mem::MaybeUninit};

use parking_lot::Mutex;

use super::{
    config::Config,
    control::{CloseOutcome, EventHandler},
    data_path::DataPath,
    error::{Error, Observer, Unavailable},
    handlers::{Handler, HandlerTable},
    lock::{MutexGuard, WorkerLock},
    operation::EndpointId,
    provider::Provider,
    resources::{Activity, Command, DirectMessage, QpKey, ReceivedFrame, Resources, Upcall},
};
use crate::{
    cm::{AddPeerError, ConnectionError, PeerInfo},
    counters::Counters,
    verbs,
    wire::{connection::Address, frame::Malformed},
};

/// How many frames, and how many completions, one progress call delivers.
const MAX_DELIVERIES: usize = 16;
/// An inactive worker needs only every so many progress calls, to yield. So it does not slow the other transports.
const INACTIVE_POLL_INTERVAL: u32 = 64;

type Guard<'a, P> = MutexGuard<'a, DataPath<P>>;

pub struct Core<P: Provider> {
    /// Locked before the data path, and held while the event thread blocks.
    events: Arc<Mutex<EventHandler<P>>>,
    path: Arc<WorkerLock<DataPath<P>>>,
    activity: Arc<Activity>,
    counters: Arc<Counters>,
    inactive_poll_count: AtomicU32,
    handlers: HandlerTable,
    config: Arc<Config>,
    address: Address,
}

impl<P: Provider> Core<P> {
    /// The third phase of start-up: prepares the first device's CQ, SRQ and send buffer. An error is that device's.
    pub fn new(
        provider: Arc<P>,
        driver: P::Driver,
        config: Config,
        address: Address,
        counters: Arc<Counters>,
        observer: Arc<dyn Observer>,
    ) -> verbs::Result<Self> {
        let (config, activity) = (Arc::new(config), Arc::<Activity>::default());
        let resources = Resources::new(provider, config.clone(), counters.clone(), activity.clone());
        let path = Arc::new(WorkerLock::new(DataPath::new(address.id, resources)));
        let events = Arc::new(Mutex::new(EventHandler::new(path.clone(), driver, &address, observer)?));
        let (inactive_poll_count, handlers) = (AtomicU32::new(0), HandlerTable::new());
        let core = Self { events, path, activity, counters, inactive_poll_count, handlers, config, address };
        // Atomics that peers request by message reach the device by loopback, whether or not the application adds its
        // own address. That endpoint keeps its route after the removal.
        if let Ok(local) = core.add_peer(&core.address.encode()) {
            let _ = core.remove_peer(local);
        }
        Ok(core)
    }

    pub(super) fn events(&self) -> &Arc<Mutex<EventHandler<P>>> {
        &self.events
    }

    /// A message with a tag that has no handler ends its connection.
    pub fn register_handler(&mut self, tag: u8, handler: impl Handler + 'static) {
        self.handlers.register(tag, Box::new(handler));
    }

    /// Messages with this tag are dropped without an error if their peer has closed.
    pub fn set_discardable_tag(&self, tag: u8) {
        self.lock().resources().discardable_tag = Some(tag);
    }

    /// For sends, RMA and atomics. Nothing may call the worker while the guard lives.
    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, P> {
        self.path.lock()
    }

    /// Like `lock`, for a caller whose endpoint numbers cannot be trusted.
    #[inline(always)]
    pub fn lock_if_available(&self, id: EndpointId) -> Result<Guard<'_, P>, Unavailable> {
        let mut path = self.lock();
        match path.split().0.get_mut(id).filter(|endpoint| endpoint.is_added()) {
            Some(endpoint) if endpoint.is_active() => Ok(path),
            Some(_) => Err(Unavailable::Gone),
            None => Err(Unavailable::Unknown),
        }
    }

    /// Like `try_send`, but it never opens a frame for later messages to join, and so needs no flush timer.
    pub fn try_send_uncoalesced(&self, id: EndpointId, tag: u8, bytes: &[u8]) -> bool {
        let mut path = self.lock();
        let coalescing_limit = std::mem::take(&mut path.resources().coalescing_limit);
        let is_sent = path.try_send_slices(id, tag, [bytes, &[]]);
        path.resources().coalescing_limit = coalescing_limit;
        is_sent
    }

    /// It connects only when there is something to send.
    pub fn add_peer(&self, address: &[u8]) -> Result<EndpointId, AddPeerError> {
        let info = PeerInfo::decode(&self.address, address, self.config.allow_different_subnets)?;
        let mut path = self.lock();
        let (endpoints, resources) = path.split();
        let id = endpoints.get_or_insert(info.id, &self.config);
        endpoints[id].add(resources, info);
        Ok(id)
    }

    pub fn remove_peer(&self, id: EndpointId) -> Result<(), Unavailable> {
        let mut path = self.lock();
        let (endpoints, resources) = path.split();
        endpoints.get_mut(id).filter(|endpoint| endpoint.is_added()).ok_or(Unavailable::Unknown)?.remove();
        if endpoints.remove_if_unused(resources, id) {
            resources.commands.push(Command::CheckEndpoint(id));
        }
        Ok(())
    }

    /// For a peer that the caller knows to be dead: disconnects, and fails its work without an error.
    pub fn abandon_peer(&self, id: EndpointId) {
        self.events.lock().abandon_peer(id);
    }

    /// Has the next progress call report an error that the front end has found.
    pub fn raise_error(&self, error: Error) {
        self.lock().resources().deliveries.push_error(None, error);
    }

    /// `false` until there is work or a connection.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.activity.is_active()
    }

    /// Whether the caller may skip `progress`. While it is not active that is so, except when it is time to yield.
    #[inline(always)]
    pub fn poll_inactive(&self) -> bool {
        // Not an atomic addition, since a lost count does no harm.
        let count = self.inactive_poll_count.load(Relaxed).wrapping_add(1);
        self.inactive_poll_count.store(count, Relaxed);
        if count.is_multiple_of(INACTIVE_POLL_INTERVAL) {
            cold_path();
            return false;
        }
        !self.is_active()
    }

    /// Runs handlers and completions, and returns their number. `on_error` gets errors that the observer has heard of.
    #[inline(always)]
    pub fn progress(&self, on_error: impl FnMut(Option<EndpointId>, Error)) -> usize {
        let Some(mut path) = self.path.try_lock() else {
            cold_path();
            // The other thread may share our core.
            P::yield_now();
            return 0;
        };
        path.resources().scheduler.record_progress_call();
        let mut batch = [MaybeUninit::uninit(); _];
        if path.get_work_bits() | self.activity.get_delivery_bits() != 0 {
            cold_path();
            return self.progress_queues(path, true, on_error);
        }
        let Some((device, completions)) = path.poll_first(&mut batch) else {
            return self.finish_idle_poll(path);
        };
        // The later CQs do not starve, since returning credits or a send's completion soon takes the other branch.
        if let [wc] = completions
            && let Some(message) = path.try_receive_direct(device, wc)
        {
            return self.deliver_direct(path, message, || QpKey::new(device, wc.qp_num));
        }
        cold_path();
        let must_poll = path.handle_batch(device, completions);
        self.progress_queues(path, must_poll, on_error)
    }

    /// Polls for a single message that `take` consumes under the lock, in place of its handler. It gives up at any other
    /// work, and when it is time to yield. Returns whether `take` has done so.
    #[inline(always)]
    pub fn poll_for_message(&self, take: impl FnOnce(u8, &[u8]) -> bool) -> bool {
        // Giving way, since it keeps the lock while it polls.
        let Some(mut path) = self.path.try_lock() else { return false };
        if path.get_work_bits() | self.activity.get_delivery_bits() != 0 {
            cold_path();
            return false;
        }
        let mut batch = [MaybeUninit::uninit(); _];
        let (device, completions) = loop {
            path.resources().scheduler.record_progress_call();
            if let Some(found) = path.poll_first(&mut batch) {
                break found;
            }
            if path.record_idle_poll() {
                drop(path);
                P::yield_now();
                return false;
            }
        };
        if let [wc] = completions
            && let Some(message) = path.try_receive_direct(device, wc)
        {
            // SAFETY: the SRQ keeps the buffer until the next direct message, which needs the lock.
            if take(message.tag, unsafe { &*message.data }) {
                path.record_busy_poll();
                path.resources().counters.messages_received.add(1);
                return true;
            }
            cold_path();
            self.deliver_direct(path, message, || QpKey::new(device, wc.qp_num));
        } else {
            cold_path();
            path.handle_batch(device, completions);
        }
        false
    }

    #[inline(always)]
    fn deliver_direct(
        &self,
        path: Guard<P>,
        message: DirectMessage,
        get_qp: impl FnOnce() -> QpKey,
    ) -> usize {
        let DirectMessage { tag, data, source } = message;
        self.begin_delivery(path, source);
        // SAFETY: the SRQ keeps the buffer until the next direct message, which waits for this delivery to end.
        let result = self.handlers.dispatch_message(source, tag, unsafe { &mut *data });
        self.counters.messages_received.add(1);
        self.activity.end_delivery();
        result.map_or_else(|Malformed| self.reject_frame(get_qp()), |()| 1)
    }

    /// For the event thread: runs the completions that are safe there, and one frame if its handlers are. Returns
    /// whether it has run anything.
    pub fn deliver_async(&self) -> bool {
        let mut path = self.lock();
        path.progress_async();
        let completions = path.resources().deliveries.take_async_completions();
        let frame = path.resources().deliveries.pop_frame_if(|frame| self.handlers.is_async_safe(frame));
        let has_work = frame.is_some() || !completions.is_empty();
        if let Some(frame) = frame {
            (path, _) = self.deliver_frame(path, frame);
        }
        drop(path);
        completions.into_iter().for_each(|(handler, outcome)| handler.complete(outcome));
        self.lock().flush();
        has_work
    }

    /// Returns the lock again, and the number of messages.
    #[inline(always)]
    fn deliver_frame<'a>(&'a self, path: Guard<'a, P>, mut frame: ReceivedFrame) -> (Guard<'a, P>, usize) {
        self.begin_delivery(path, frame.source);
        let result = self.handlers.dispatch(&mut frame);
        self.counters.messages_received.add(*result.as_ref().unwrap_or(&0));
        let mut path = self.lock();
        self.activity.end_delivery();
        path.release(frame, result.is_ok());
        (path, result.unwrap_or(0))
    }

    #[cold]
    fn reject_frame(&self, qp: QpKey) -> usize {
        self.lock().update_qp(qp, |qp, resources| qp.fail(resources, ConnectionError::MalformedFrame));
        0
    }

    #[inline(always)]
    fn finish_idle_poll(&self, mut path: Guard<P>) -> usize {
        if path.record_idle_poll() {
            drop(path);
            P::yield_now();
        }
        0
    }

    #[inline(never)]
    fn progress_queues<'a>(
        &'a self,
        mut path: Guard<'a, P>,
        must_poll: bool,
        mut on_error: impl FnMut(Option<EndpointId>, Error),
    ) -> usize {
        if must_poll {
            path.flush();
            path.poll_all();
        }
        path.progress_pending(true);
        let mut count = 0;
        // One at a time, since a callback may wait, in a nested progress call, for the next.
        while count < MAX_DELIVERIES
            && let Some(upcall) = path.resources().deliveries.pop_upcall()
        {
            path.record_busy_poll();
            drop(path);
            match upcall {
                Upcall::Complete(handler, outcome) => handler.complete(outcome),
                Upcall::Error(endpoint, error) => on_error(endpoint, *error),
            }
            (path, count) = (self.lock(), count + 1);
        }
        let mut frame_count = 0;
        while frame_count < MAX_DELIVERIES
            && let Some(frame) = path.resources().deliveries.pop_frame()
        {
            let message_count;
            // The handlers of many frames can take longer than the timer's delay.
            if frame_count > 0 {
                path.resources().scheduler.postpone_async_check();
            }
            (path, message_count) = self.deliver_frame(path, frame);
            (count, frame_count) = (count + message_count, frame_count + 1);
        }
        if count + frame_count == 0 {
            return self.finish_idle_poll(path);
        }
        path.flush();
        path.resources().scheduler.postpone_async_check();
        count
    }

    /// Until the caller ends the delivery, it alone runs handlers and counts received messages.
    #[inline(always)]
    fn begin_delivery(&self, mut path: Guard<P>, source: EndpointId) {
        path.record_busy_poll();
        self.activity.begin_delivery(source);
    }

    /// One step of a graceful close, during which the event thread must run. Returns whether every peer has it all.
    pub(super) fn advance_close(&self, sends_keepalives: bool) -> bool {
        let mut path = self.lock();
        if sends_keepalives {
            path.update_all_qps(|qp, _| qp.request_keepalive());
        }
        path.advance_close()
    }

    /// Disconnects every peer. The event thread has stopped.
    pub(super) fn finish_close(&self) -> CloseOutcome {
        self.events.lock().finish_close()
    }

    #[cfg(test)]
    pub(super) fn is_locked(&self) -> bool {
        self.path.try_lock().is_none()
    }
}
