//! The event thread's side of a worker: connections, allocation, timeouts and failures. It never calls the application.
//!
//! It may block, so it takes the worker's lock only for a moment at a time.

mod allocator;
mod connections;
mod failures;
mod verdict;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use self::{
    allocator::Allocator,
    connections::{ClosedConnection, Connections},
    failures::FailureHandler,
    verdict::Suspicion,
};
use super::{
    config::Config,
    data_path::DataPath,
    error::{Diagnostic, Error, Observer},
    lock::WorkerLock,
    operation::EndpointId,
    provider::{Provider, Timer},
    qp::{KEEPALIVE_INTERVAL, Qp},
    resources::{Command, QpKey},
};
use crate::{
    cm::{self, Action, ConnId, ConnectionError, ConnectionManager, Driver, DriverEvent, Event, Slot},
    memory::Purpose,
    runtime::TimerQueue,
    verbs::{self, AsyncEvent},
    wire::connection::{Address, Reply, Request, Secret},
};

/// How long the CQs stay unarmed once the application has been seen to poll them.
const REARM_DELAY: Duration = Duration::from_millis(10);

/// How long the removal of an endpoint waits for a handler that has its frame.
const REMOVAL_RETRY_DELAY: Duration = Duration::from_secs(1);

/// Keeps a flood of requests from delaying the timeouts for ever.
const MAX_DRAINED_EVENTS: usize = 4096;

enum Timeout {
    Cm(cm::Timer),
    Verdict(EndpointId),
    CheckEndpoint(EndpointId),
    Keepalive,
    ArmCqs(usize),
}

#[derive(Default)]
pub struct CloseOutcome {
    /// Why messages may not have arrived. The observer has heard of it.
    pub lost_messages: Option<Error>,
    /// Whether an error is left for which a peer may wait for ever.
    pub has_fatal_error: bool,
}

pub struct EventHandler<P: Provider> {
    manager: ConnectionManager,
    connections: Connections<P>,
    allocator: Allocator<P>,
    failures: FailureHandler<P>,
    timeouts: TimerQueue<Timeout>,
    armed_deadline: Option<Instant>,
    is_keepalive_scheduled: bool,
    secret: Secret,
    path: Arc<WorkerLock<DataPath<P>>>,
    provider: Arc<P>,
    config: Arc<Config>,
    observer: Arc<dyn Observer>,
}

impl<P: Provider> EventHandler<P> {
    pub fn new(
        path: Arc<WorkerLock<DataPath<P>>>,
        driver: P::Driver,
        address: &Address,
        observer: Arc<dyn Observer>,
    ) -> verbs::Result<Self> {
        let (provider, config) = {
            let mut path = path.lock();
            let resources = path.resources();
            (resources.provider.clone(), resources.config.clone())
        };
        Ok(Self {
            manager: ConnectionManager::new(
                address.clone(),
                config.find_primary_queue(),
                config.connect_timeout,
                driver.open_path_cache(),
            ),
            connections: Connections::new(driver, path.clone(), config.clone()),
            allocator: Allocator::new(path.clone(), provider.clone(), config.clone())?,
            failures: FailureHandler::new(path.clone(), config.clone(), observer.clone()),
            timeouts: TimerQueue::default(),
            armed_deadline: None,
            is_keepalive_scheduled: false,
            secret: address.secret,
            path,
            provider,
            config,
            observer,
        })
    }

    // Inputs. Each ends by running whatever has become due.

    pub fn handle_timer(&mut self, timer: Timer) {
        match timer {
            Timer::Flush => self.path.lock().handle_flush_timer(),
            Timer::Deadline => self.armed_deadline = None,
            Timer::Commands => {}
        }
        self.run();
    }

    pub fn handle_cq_notification(&mut self, device: usize) {
        if !self.path.lock().handle_cq_notification(device) {
            self.set_timeout(REARM_DELAY, Timeout::ArmCqs(device));
        }
        self.run();
    }

    /// Reads one event from the driver.
    pub fn handle_cm_event(&mut self) -> verbs::Result<()> {
        // What the data path has found came first, and tells more.
        self.run();
        self.read_cm_event()?;
        self.run();
        Ok(())
    }

    pub fn handle_async_event(&mut self, device: usize, event: AsyncEvent) {
        let name = &self.config.devices[device].name;
        match event {
            AsyncEvent::SharedQueueLow { queue } => self
                .allocator
                .find_srq(device, queue)
                .into_iter()
                .for_each(|index| self.allocator.grow_srq(index, true)),
            AsyncEvent::FirstPacket { qp_num } => {
                let key = QpKey::new(device, qp_num);
                let id = self
                    .path
                    .lock()
                    .split()
                    .0
                    .find_by_qp(key)
                    .and_then(|endpoint| Some(endpoint.find_qp(key)?.id()));
                id.into_iter().for_each(|id| self.connections.notify_established(id));
            }
            AsyncEvent::QueuePairFailed { qp_num, what } => {
                let mut path = self.path.lock();
                // A failed completion, if there is one, tells more.
                path.progress_async();
                path.update_qp(QpKey::new(device, qp_num), |qp, resources| {
                    qp.fail(resources, ConnectionError::AsyncEvent(what))
                });
            }
            AsyncEvent::DeviceFailed { what } => {
                return self.handle_device_error(device, ConnectionError::AsyncEvent(what));
            }
            AsyncEvent::PortChanged { port, what } => {
                for (index, _) in self
                    .config
                    .rails
                    .iter()
                    .enumerate()
                    .filter(|(_, rail)| (rail.device, rail.port) == (device, port))
                {
                    let rate_mbps = self.connections.driver().refresh_rail(index);
                    self.path.lock().resources().rail_rates_mbps[index] = rate_mbps;
                    self.failures.record_port_event(index, what);
                }
                self.manager.handle_port_event();
                self.observer.notify(Diagnostic::PortEvent { device: name, port, event: what });
            }
            AsyncEvent::Other { code } => {
                self.observer.notify(Diagnostic::UnknownEvent { device: name, code })
            }
        }
        self.run();
    }

    pub fn handle_device_error(&mut self, device: usize, cause: ConnectionError) {
        self.path.lock().resources().commands.push(Command::DeviceFailed(device, cause));
        self.run();
    }

    pub fn is_async_delivery_due(&self) -> bool {
        self.path.lock().is_async_delivery_due()
    }

    pub fn arm_for_async_delivery(&self) -> bool {
        self.path.lock().arm_for_async_delivery()
    }

    /// After it, all work fails.
    pub fn raise_error(&mut self, error: Error) {
        self.observer.notify(Diagnostic::Error(&error));
        self.path.lock().resources().deliveries.push_error(None, error);
    }

    pub fn abandon_peer(&mut self, id: EndpointId) {
        if self.path.lock().split().0.get_mut(id).map(|endpoint| endpoint.abandon()).is_some() {
            self.disconnect(id);
            self.failures.abandon(id);
        }
        self.run();
    }

    pub fn abandon_all_peers(&mut self) {
        self.list_endpoints().into_iter().for_each(|id| self.abandon_peer(id));
    }

    /// Disconnects every peer.
    pub fn finish_close(&mut self) -> CloseOutcome {
        self.run();
        for id in self.list_endpoints() {
            if self.path.lock().split().0.get_mut(id).is_some() {
                self.disconnect(id);
                self.failures.check_delivery(&self.allocator, id);
            }
        }
        self.failures.take_close_outcome()
    }

    fn list_endpoints(&self) -> Vec<EndpointId> {
        self.path.lock().split().0.iter_mut().map(|(id, _)| id).collect()
    }

    // What follows from them.

    fn run(&mut self) {
        self.run_commands();
        while let Some(timeout) = self.timeouts.pop_expired(self.provider.now()) {
            self.handle_timeout(timeout);
            self.run_commands();
        }
        let deadline = self.timeouts.next_deadline();
        if std::mem::replace(&mut self.armed_deadline, deadline) != deadline {
            let delay = deadline.map(|deadline| deadline.saturating_duration_since(self.provider.now()));
            self.provider.set_timer(Timer::Deadline, delay);
        }
    }

    fn run_commands(&mut self) {
        loop {
            self.run_actions();
            let Some(command) = self.path.lock().resources().commands.pop() else { return };
            self.run_command(command);
        }
    }

    /// Returns whether there was one.
    fn read_cm_event(&mut self) -> verbs::Result<bool> {
        match self.connections.driver().next_event()? {
            Some(DriverEvent::Request { rail, id, private_data }) => {
                self.handle_request(rail, id, &private_data)
            }
            Some(DriverEvent::Connection { key, event }) => {
                if let Some((id, event)) = self.connections.complete_event(key, event) {
                    self.manager.handle_event(self.provider.now(), id, event)
                }
            }
            None => return Ok(false),
        }
        Ok(true)
    }

    /// An answer that waits behind other events must not time out. A failed read recurs in `handle_cm_event`.
    fn drain_cm_events(&mut self) {
        for _ in 0..MAX_DRAINED_EVENTS {
            if self.read_cm_event() != Ok(true) {
                return;
            }
            self.run_commands();
        }
    }

    fn set_timeout(&mut self, delay: Duration, timeout: Timeout) {
        self.timeouts.insert(self.provider.now() + delay, timeout);
    }

    fn handle_timeout(&mut self, timeout: Timeout) {
        match timeout {
            Timeout::Cm(timer) => {
                if self.manager.is_awaiting_event(timer) {
                    self.drain_cm_events();
                }
                self.manager.handle_timer(self.provider.now(), timer)
            }
            Timeout::CheckEndpoint(id) => self.check_endpoint(id),
            Timeout::Verdict(id) if self.failures.is_suspected(id) => {
                self.disconnect(id);
                self.failures.conclude(&self.allocator, id);
            }
            Timeout::Verdict(_) => {}
            Timeout::ArmCqs(device) => self.path.lock().arm_cqs(device),
            Timeout::Keepalive if self.connections.is_empty() => self.is_keepalive_scheduled = false,
            Timeout::Keepalive => {
                self.set_timeout(KEEPALIVE_INTERVAL, Timeout::Keepalive);
                let mut path = self.path.lock();
                path.drain();
                path.update_all_qps(Qp::run_keepalive_round);
            }
        }
    }

    fn run_command(&mut self, command: Command) {
        let now = self.provider.now();
        match command {
            Command::CheckEndpoint(id) => self.check_endpoint(id),
            Command::ForgetPeer(process) => {
                // It may have connected or been added again since.
                if self.path.lock().split().0.find_by_process(process).is_none() {
                    self.manager.remove_peer(process);
                }
            }
            Command::QpReady(id) => self.handle_qp_ready(id),
            Command::QpFailed(id, error) => self.manager.handle_event(now, id, Event::Failed(error)),
            Command::DeviceFailed(device, cause) => {
                let error = self.allocator.record_device_error(device, cause);
                for id in self.connections.list_on_device(device) {
                    self.manager.handle_event(now, id, Event::Failed(error.clone()));
                }
            }
            Command::GrowPool { device, class } => {
                // Short of locked memory, a larger buffer serves, or the sender waits.
                let _ = self.allocator.grow_pool(device, class, Purpose::Growth);
                self.path.lock().progress_pending(false);
            }
            Command::GrowSrq(index) => self.allocator.grow_srq(index, false),
            Command::GrowRing(id, count) => {
                let Some((slot, _, key)) = self.connections.find_qp(id) else { return };
                let device = self.config.rails[slot.rail].device;
                let buffers =
                    self.allocator.allocate_receive_buffers(device, slot.queue_index, count, Purpose::Growth);
                self.path.lock().update_qp(key, |qp, resources| {
                    qp.finish_ring_growth(resources, buffers.unwrap_or_default())
                });
            }
            Command::Free(buffer) => drop(buffer),
        }
    }

    fn run_actions(&mut self) {
        while let Some(action) = self.manager.poll_action(self.provider.now()) {
            let Self { connections, allocator, .. } = self;
            let (id, result) = match action {
                Action::ResolveAddress { id, slot, route, timeout } => {
                    (id, connections.resolve_address(id, slot, &route, timeout))
                }
                Action::ResolveRoute { id, timeout, path } => {
                    (id, connections.resolve_route(id, timeout, path))
                }
                Action::Connect { id, request } => (id, connections.connect(allocator, id, request)),
                Action::Accept { id, remote } => (id, connections.accept(allocator, id, remote)),
                Action::Establish { id, remote } => (id, connections.establish(id, remote)),
                Action::Confirm { id } => (id, connections.confirm(id)),
                Action::Close { id, error } => {
                    if let (Some(closed), Some(error)) = (connections.close(allocator, id), error) {
                        self.handle_lost_connection(closed, error);
                    }
                    continue;
                }
                Action::DisableQueue { peer, queue_index } => {
                    let mut path = self.path.lock();
                    let (endpoints, resources) = path.split();
                    if let Some(id) = endpoints.find_by_process(peer) {
                        endpoints[id].disable_queues_from(resources, queue_index);
                        resources.commands.push(Command::CheckEndpoint(id));
                    }
                    continue;
                }
                Action::ReportFailure { peer, route, error, is_final } => {
                    let id = self.path.lock().split().0.find_by_process(peer);
                    let addresses = [Some(route.from), Some(route.to.address)];
                    let path = self.failures.describe_path(id, route.rail, addresses);
                    let failure = self.failures.describe_failure(&self.allocator, path, error);
                    match id.filter(|_| is_final) {
                        Some(id) => self.suspect(id, Suspicion::ConnectTimedOut(failure)),
                        None => self.observer.notify(Diagnostic::AttemptFailed(&failure)),
                    }
                    continue;
                }
                Action::SetTimer { delay, timer } => {
                    self.set_timeout(delay, Timeout::Cm(timer));
                    continue;
                }
            };
            if let Err(error) = result {
                self.manager.handle_event(self.provider.now(), id, Event::Failed(error));
            }
        }
    }

    fn handle_request(&mut self, rail: usize, cm_id: <P::Driver as Driver>::Id, private_data: &[u8]) {
        let queues = self.config.find_primary_queue()..self.config.queues.len();
        let request = Request::admit(private_data, &self.secret)
            .filter(|request| queues.contains(&request.queue_index.into()));
        let Some(request) = request else { return self.connections.driver().reject(&cm_id, &[]) };
        let (peer, is_accepted) = {
            let mut path = self.path.lock();
            let (endpoints, _) = path.split();
            let id = endpoints.get_or_insert_passive(request.from, &self.config);
            (endpoints[id].process(), endpoints[id].accepts_connections())
        };
        let slot = Slot { peer, rail, queue_index: request.queue_index.into() };
        let reply =
            match is_accepted.then(|| self.manager.handle_request(self.provider.now(), slot, &request)) {
                Some(Some(id)) => return self.connections.insert(id, cm_id, slot),
                Some(None) => Reply::Duplicate,
                None => Reply::failed(&ConnectionError::PeerUnavailable.to_string()),
            };
        self.connections.driver().reject(&cm_id, &reply.encode());
    }

    fn handle_qp_ready(&mut self, id: ConnId) {
        let Some((Slot { rail, queue_index, .. }, endpoint, _)) = self.connections.find_qp(id) else {
            return;
        };
        self.manager.handle_event(self.provider.now(), id, Event::QpReady);
        if self.config.get_device_of(rail).is_iwarp
            && !std::mem::replace(&mut self.is_keepalive_scheduled, true)
        {
            self.set_timeout(KEEPALIVE_INTERVAL, Timeout::Keepalive);
        }
        if let Some((addresses, attributes)) =
            self.observer.is_verbose().then(|| self.connections.query(id)).flatten()
        {
            let path = self.failures.describe_path(Some(endpoint), rail, addresses);
            self.observer.notify(Diagnostic::Connected { path, queue_index, attributes: &attributes });
        }
    }

    fn check_endpoint(&mut self, id: EndpointId) {
        let mut path = self.path.lock();
        let (endpoints, resources) = path.split();
        if endpoints.remove_if_unused(resources, id) {
            drop(path);
            return self.set_timeout(REMOVAL_RETRY_DELAY, Timeout::CheckEndpoint(id));
        }
        let Some(endpoint) = endpoints.get_mut(id) else { return };
        let (info, demand, status) = (endpoint.info().cloned(), endpoint.get_demand(), endpoint.get_status());
        drop(path);
        info.into_iter().for_each(|info| self.manager.set_demand(self.provider.now(), &info, demand));
        if !status.is_active && !status.is_idle {
            self.suspect(id, Suspicion::PeerClosed);
        }
    }

    // Failures.

    fn handle_lost_connection(
        &mut self,
        ClosedConnection { endpoint, rail, addresses }: ClosedConnection,
        cause: ConnectionError,
    ) {
        if self.path.lock().split().0[endpoint].get_status().is_awaited() {
            let path = self.failures.describe_path(Some(endpoint), rail, addresses);
            let failure = self.failures.describe_failure(&self.allocator, path, cause);
            return self.suspect(endpoint, Suspicion::ConnectionLost(failure));
        }
        self.path.lock().split().0[endpoint].set_suspected(self.failures.is_suspected(endpoint));
        self.check_endpoint(endpoint);
    }

    fn suspect(&mut self, id: EndpointId, suspicion: Suspicion) {
        if let Some(delay) = self.failures.suspect(id, suspicion) {
            self.set_timeout(delay, Timeout::Verdict(id));
        }
    }

    /// Closes the endpoint's connections, and keeps it from being removed.
    fn disconnect(&mut self, id: EndpointId) {
        let process = {
            let mut path = self.path.lock();
            let endpoint = &mut path.split().0[id];
            endpoint.set_suspected(true);
            endpoint.process()
        };
        self.manager.remove_peer(process);
        self.run_actions();
    }
}
