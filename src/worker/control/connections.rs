//! Carries out the connection manager's actions: pairs each rdmacm identifier with a queue pair of an endpoint.

use std::{sync::Arc, time::Duration};

use rustc_hash::FxHashMap;

use super::allocator::{Allocator, CqReservation};
use crate::{
    cm::{ConnId, ConnectionAttributes, ConnectionError, Driver, Event, Route, Slot},
    verbs::{CmAddress, PathRecord, Qp as _},
    wire::connection::{ConnParams, Reply, Request},
    worker::{
        config::Config,
        data_path::DataPath,
        lock::WorkerLock,
        operation::EndpointId,
        provider::Provider,
        qp::Qp,
        resources::{Command, QpKey},
    },
};

type Result<T = ()> = std::result::Result<T, ConnectionError>;
type CmId<P> = <<P as Provider>::Driver as Driver>::Id;

struct AttachedQp<P: Provider> {
    handle: P::Qp,
    key: QpKey,
    endpoint: EndpointId,
    params: ConnParams,
}

struct Connection<P: Provider> {
    cm_id: CmId<P>,
    slot: Slot,
    qp: Option<AttachedQp<P>>,
    reservation: Option<CqReservation>,
    /// It belongs to no endpoint, and is destroyed after the identifier.
    probe_qp: Option<(P::Qp, P::Cq)>,
}

/// A connection that has carried traffic, or could have. Its endpoint is suspected until the caller says otherwise.
pub struct ClosedConnection {
    pub endpoint: EndpointId,
    pub rail: usize,
    pub addresses: [Option<CmAddress>; 2],
}

pub struct Connections<P: Provider> {
    connections: FxHashMap<ConnId, Connection<P>>,
    by_key: FxHashMap<usize, ConnId>,
    driver: P::Driver,
    path: Arc<WorkerLock<DataPath<P>>>,
    config: Arc<Config>,
}

impl<P: Provider> Connections<P> {
    pub fn new(driver: P::Driver, path: Arc<WorkerLock<DataPath<P>>>, config: Arc<Config>) -> Self {
        Self { connections: FxHashMap::default(), by_key: FxHashMap::default(), driver, path, config }
    }

    pub fn driver(&mut self) -> &mut P::Driver {
        &mut self.driver
    }

    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
    }

    /// Finds the connection of the identifier with `key`, and adds what that identifier has resolved to its `event`.
    pub fn complete_event(&self, key: usize, event: Event) -> Option<(ConnId, Event)> {
        let id = *self.by_key.get(&key)?;
        let Connection { cm_id, slot, .. } = &self.connections[&id];
        let event = match event {
            Event::AddressResolved(_) => Event::AddressResolved(self.driver.get_path_key(cm_id, slot.rail)),
            Event::RouteResolved(_) => Event::RouteResolved(self.driver.get_path(cm_id)),
            event => event,
        };
        Some((id, event))
    }

    pub fn list_on_device(&self, device: usize) -> Vec<ConnId> {
        let is_on_device =
            |connection: &Connection<P>| self.config.rails[connection.slot.rail].device == device;
        self.connections
            .iter()
            .filter(|(_, connection)| is_on_device(connection))
            .map(|(&id, _)| id)
            .collect()
    }

    /// `None` unless it is open and has a queue pair.
    pub fn find_qp(&self, id: ConnId) -> Option<(Slot, EndpointId, QpKey)> {
        let Connection { slot, qp, .. } = self.connections.get(&id)?;
        qp.as_ref().map(|qp| (*slot, qp.endpoint, qp.key))
    }

    pub fn query(&self, id: ConnId) -> Option<([Option<CmAddress>; 2], ConnectionAttributes)> {
        let Connection { cm_id, slot, qp, .. } = self.connections.get(&id)?;
        Some((
            self.driver.get_addresses(cm_id),
            self.driver.query_attributes(&qp.as_ref()?.handle, slot.rail),
        ))
    }

    pub fn insert(&mut self, id: ConnId, cm_id: CmId<P>, slot: Slot) {
        self.by_key.insert(P::Driver::get_key(&cm_id), id);
        self.connections.insert(id, Connection { cm_id, slot, qp: None, reservation: None, probe_qp: None });
    }

    pub fn resolve_address(&mut self, id: ConnId, slot: Slot, route: &Route, timeout: Duration) -> Result {
        let cm_id = self.driver.resolve_address(route, timeout)?;
        self.insert(id, cm_id, slot);
        Ok(())
    }

    pub fn resolve_route(&mut self, id: ConnId, timeout: Duration, path: Option<PathRecord>) -> Result {
        Ok(self.driver.resolve_route(&self.connections[&id].cm_id, timeout, path)?)
    }

    pub fn connect(&mut self, allocator: &mut Allocator<P>, id: ConnId, request: Request) -> Result {
        if request.is_probe() {
            let Connection { cm_id, slot, probe_qp, .. } =
                self.connections.get_mut(&id).expect("it has resolved its route");
            let (handle, _) = probe_qp.insert(allocator.create_probe_qp(slot.rail)?);
            self.driver.modify_to_init(cm_id, handle, slot.rail)?;
            return Ok(self.driver.connect(cm_id, handle, slot.rail, request.encode())?);
        }
        self.attach_qp(allocator, id)?;
        let (Connection { cm_id, slot, .. }, qp) = get_with_qp(&self.connections, id);
        Ok(self.driver.connect(
            cm_id,
            &qp.handle,
            slot.rail,
            Request { params: qp.params, ..request }.encode(),
        )?)
    }

    /// Rejects the request, with the reason, if it fails.
    pub fn accept(&mut self, allocator: &mut Allocator<P>, id: ConnId, remote: ConnParams) -> Result {
        let result = self.attach_qp(allocator, id).and_then(|()| {
            self.apply_remote_params(id, remote, false)?;
            let (Connection { cm_id, .. }, qp) = get_with_qp(&self.connections, id);
            let max_rd_atomic = qp.params.max_rd_atomic.min(remote.max_rd_atomic);
            Ok(self.driver.accept(cm_id, &qp.handle, max_rd_atomic, &Reply::Accepted(qp.params).encode())?)
        });
        result.inspect_err(|error| {
            self.driver.reject(&self.connections[&id].cm_id, &Reply::failed(&error.to_string()).encode())
        })
    }

    pub fn establish(&mut self, id: ConnId, remote: ConnParams) -> Result {
        self.apply_remote_params(id, remote, true)?;
        let Connection { cm_id, slot, .. } = &self.connections[&id];
        if !self.config.get_device_of(slot.rail).is_iwarp {
            self.driver.establish(cm_id)?;
        }
        self.set_ready(id);
        Ok(())
    }

    /// On iWARP the passive side may send only once it has received.
    pub fn confirm(&mut self, id: ConnId) -> Result {
        if !self.config.get_device_of(self.connections[&id].slot.rail).is_iwarp {
            self.set_ready(id);
        }
        Ok(())
    }

    pub fn notify_established(&mut self, id: ConnId) {
        self.driver.notify_established(&self.connections[&id].cm_id);
    }

    fn set_ready(&mut self, id: ConnId) {
        let (_, qp) = get_with_qp(&self.connections, id);
        let mut path = self.path.lock();
        let (endpoints, resources) = path.split();
        endpoints[qp.endpoint].set_qp_ready(resources, qp.key);
    }

    /// Gives the connection a queue pair that is ready to receive.
    fn attach_qp(&mut self, allocator: &mut Allocator<P>, id: ConnId) -> Result {
        let connection = self.connections.get_mut(&id).expect("an action follows its connection's creation");
        let slot = connection.slot;
        let rate_mbps = self.path.lock().resources().rail_rates_mbps[slot.rail];
        let (parts, params, reservation) = allocator.create_qp(slot, rate_mbps)?;
        connection.reservation = Some(reservation);
        self.driver.modify_to_init(&connection.cm_id, &parts.handle, slot.rail)?;

        // Declared before the guard, so that a refused one is destroyed after the lock is released.
        let (handle, mut qp) = (parts.handle.clone(), Qp::new(id, slot, parts, &self.config));
        let mut path = self.path.lock();
        let (endpoints, resources) = path.split();
        let endpoint = endpoints.find_by_process(slot.peer).filter(|&id| endpoints[id].accepts_connections());
        let endpoint = endpoint.ok_or(ConnectionError::PeerUnavailable)?;
        let result = qp.post_first_receives(resources);
        connection.qp = Some(AttachedQp { handle, key: qp.key(), endpoint, params });
        endpoints.attach_qp(endpoint, qp);
        resources.deliveries.activate();
        Ok(result?)
    }

    fn apply_remote_params(&mut self, id: ConnId, remote: ConnParams, is_active_side: bool) -> Result {
        let (Connection { cm_id, slot, .. }, qp) = get_with_qp(&self.connections, id);
        self.path.lock().update_qp(qp.key, |qp, _| qp.apply_remote_params(remote, is_active_side));
        Ok(self.driver.modify_to_rts(cm_id, &qp.handle, slot.rail, [qp.params, remote])?)
    }

    /// The only place where a connection ends.
    pub fn close(&mut self, allocator: &mut Allocator<P>, id: ConnId) -> Option<ClosedConnection> {
        let Connection { cm_id, slot, qp, reservation, probe_qp } = self.connections.remove(&id)?;
        self.by_key.remove(&P::Driver::get_key(&cm_id));
        let closed = qp.and_then(|AttachedQp { handle, key, endpoint, .. }| {
            // If this fails the device has, and the pair is destroyed shortly anyway.
            let _ = handle.modify_to_error();
            drop(handle);
            let qp = {
                let mut path = self.path.lock();
                path.drain();
                let (endpoints, resources) = path.split();
                endpoints.detach_qp(resources, key)?
            };
            let addresses = self.driver.get_addresses(&cm_id);
            let closed = qp.was_ready().then_some(ClosedConnection { endpoint, rail: slot.rail, addresses });
            if closed.is_some() {
                self.driver.disconnect(&cm_id);
            }
            // Soft-iWARP destroys a queue pair only once its identifier has released it.
            drop(cm_id);
            let return_buffers = qp.destroy();
            // Its last completions must not be taken for those of the next pair with its number.
            let mut path = self.path.lock();
            path.drain();
            return_buffers(path.resources());
            closed
        });
        drop(probe_qp);
        reservation.into_iter().for_each(|reservation| allocator.release(reservation));
        let mut path = self.path.lock();
        let (endpoints, resources) = path.split();
        // As a command, since the next action may accept a connection that replaces this one.
        endpoints
            .find_by_process(slot.peer)
            .into_iter()
            .for_each(|id| resources.commands.push(Command::CheckEndpoint(id)));
        closed
    }
}

fn get_with_qp<P: Provider>(
    connections: &FxHashMap<ConnId, Connection<P>>,
    id: ConnId,
) -> (&Connection<P>, &AttachedQp<P>) {
    let connection = &connections[&id];
    (connection, connection.qp.as_ref().expect("the connection has reached its request or reply"))
}
