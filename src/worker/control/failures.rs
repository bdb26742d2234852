//! Holds each suspicion of a peer until its verdict, and reports the errors that follow.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    CloseOutcome,
    allocator::Allocator,
    verdict::{Suspicion, Verdict},
};
use crate::{
    cm::ConnectionError,
    counters::Counters,
    verbs::CmAddress,
    worker::{
        config::Config,
        data_path::DataPath,
        error::{ConnectionFailure, Diagnostic, Error, Observer, Path},
        lock::WorkerLock,
        operation::EndpointId,
        provider::Provider,
        resources::Command,
    },
};

pub struct FailureHandler<P: Provider> {
    suspicions: FxHashMap<EndpointId, Suspicion>,
    /// By rail.
    last_port_events: Vec<Option<&'static str>>,
    lost_messages: Option<Error>,
    path: Arc<WorkerLock<DataPath<P>>>,
    config: Arc<Config>,
    counters: Arc<Counters>,
    observer: Arc<dyn Observer>,
}

impl<P: Provider> FailureHandler<P> {
    pub fn new(path: Arc<WorkerLock<DataPath<P>>>, config: Arc<Config>, observer: Arc<dyn Observer>) -> Self {
        let (last_port_events, counters) =
            (vec![None; config.rails.len()], path.lock().resources().counters.clone());
        Self {
            suspicions: FxHashMap::default(),
            last_port_events,
            lost_messages: None,
            path,
            config,
            counters,
            observer,
        }
    }

    pub fn record_port_event(&mut self, rail: usize, event: &'static str) {
        self.last_port_events[rail] = Some(event);
    }

    fn get_peer_host(&self, id: EndpointId) -> Option<Box<str>> {
        let mut path = self.path.lock();
        let (endpoints, _) = path.split();
        let source = endpoints.get_mut(id)?.source();
        Some(endpoints[source].info()?.host.clone())
    }

    pub fn describe_path(
        &self,
        endpoint: Option<EndpointId>,
        rail: usize,
        addresses: [Option<CmAddress>; 2],
    ) -> Path {
        Path {
            config: self.config.clone(),
            rail,
            peer_host: endpoint.and_then(|id| self.get_peer_host(id)),
            addresses,
        }
    }

    pub fn describe_failure(
        &self,
        allocator: &Allocator<P>,
        path: Path,
        cause: ConnectionError,
    ) -> ConnectionFailure {
        let pinned_bytes = self.counters.pinned_bytes.get();
        let mut failure = ConnectionFailure { path, cause, last_port_event: None, pinned_bytes };
        self.add_device_state(allocator, &mut failure);
        failure
    }

    /// The device's and the port's events may come after the failure that they explain.
    fn add_device_state(&self, allocator: &Allocator<P>, failure: &mut ConnectionFailure) {
        failure.last_port_event = self.last_port_events[failure.path.rail];
        if let Some(error) = allocator.get_device_error(self.config.rails[failure.path.rail].device) {
            failure.cause = error.clone();
        }
    }

    pub fn is_suspected(&self, id: EndpointId) -> bool {
        self.suspicions.contains_key(&id)
    }

    /// The first suspicion stands, and no connection is made until its verdict. Returns the delay of a new one's.
    pub fn suspect(&mut self, id: EndpointId, suspicion: Suspicion) -> Option<Duration> {
        let mut path = self.path.lock();
        let (endpoints, resources) = path.split();
        endpoints.get_mut(id).filter(|_| !self.is_suspected(id))?.set_suspected(true);
        resources.commands.push(Command::CheckEndpoint(id));
        let delay = if resources.is_closing { Duration::ZERO } else { suspicion.get_grace_period() };
        self.suspicions.insert(id, suspicion);
        Some(delay)
    }

    // The endpoint has been disconnected before each of the next three.

    /// Fails its work without an error.
    pub fn abandon(&mut self, id: EndpointId) {
        self.suspicions.remove(&id);
        fail_endpoint(&mut self.path.lock(), id, None);
    }

    /// Gives the verdict on its suspicion.
    pub fn conclude(&mut self, allocator: &Allocator<P>, id: EndpointId) {
        let mut suspicion = self.suspicions.remove(&id).unwrap_or(Suspicion::PeerClosed);
        if let Suspicion::ConnectionLost(failure) = &mut suspicion {
            self.add_device_state(allocator, failure);
        }
        let peer_host = self.get_peer_host(id);
        let mut path = self.path.lock();
        let (status, is_closing) = (path.split().0[id].get_status(), path.resources().is_closing);
        // Without an error it keeps the lock, so that no new work fails unreported.
        let Some(Verdict { error, is_fatal }) = suspicion.decide(status, is_closing, peer_host) else {
            return fail_endpoint(&mut path, id, None);
        };
        drop(path);
        self.observer.notify(Diagnostic::Error(&error));
        if is_closing && (status.has_unsent_messages || status.has_unconfirmed_messages) {
            self.lost_messages = Some(error.clone());
        }
        fail_endpoint(&mut self.path.lock(), id, is_fatal.then_some(error));
    }

    /// At the end of a close: reports any message that may not have arrived.
    pub fn check_delivery(&mut self, allocator: &Allocator<P>, id: EndpointId) {
        let status = self.path.lock().split().0[id].get_status();
        if self.is_suspected(id) || !status.is_active {
            self.conclude(allocator, id);
        } else if status.has_unsent_messages || status.has_unconfirmed_messages {
            let error = Error::CloseTimedOut { peer_host: self.get_peer_host(id) };
            self.observer.notify(Diagnostic::Error(&error));
            self.lost_messages = Some(error);
        }
    }

    pub fn take_close_outcome(&mut self) -> CloseOutcome {
        let has_fatal_error = self.path.lock().resources().deliveries.has_error();
        CloseOutcome { lost_messages: self.lost_messages.take(), has_fatal_error }
    }
}

/// The application hears of the error before its work fails.
fn fail_endpoint<P: Provider>(path: &mut DataPath<P>, id: EndpointId, error: Option<Error>) {
    let (endpoints, resources) = path.split();
    let is_reported =
        error.map(|error| resources.deliveries.push_error(Some(endpoints[id].source()), error)).is_some();
    endpoints[id].fail(resources, is_reported);
    if endpoints.remove_if_unused(resources, id) {
        resources.commands.push(Command::CheckEndpoint(id));
    }
    path.run_relays();
}
