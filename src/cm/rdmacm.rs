//! The driver for librdmacm. It modifies each queue pair itself, which is what lets us set the path and the timing.

use std::{sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::{
    ConnectionAttributes, ConnectionError, Driver, DriverEvent, Event, PathCache, Route,
    connect_threads::ConnectThreads,
    listen::{Listener, create_listeners},
    path_file::open_path_cache,
};
use crate::{
    config::Settings,
    discovery::Plan,
    runtime::Alarm,
    verbs::{
        Access, CmAddress, CmChannel, CmEvent, CmEventKind, CmId, ConnectParams, Error, LinkKind, PathKey,
        PathRecord, QueuePair, Result, sys,
    },
    wire::connection::{ConnParams, Port},
};

pub struct Rdmacm {
    connect_threads: ConnectThreads,
    listeners: Vec<Listener>,
    channel: Arc<CmChannel>,
    plan: Arc<RwLock<Plan>>,
    settings: Settings,
}

impl Rdmacm {
    /// Listens on every rail, and returns the addresses. There is an event whenever `channel` or `alarm` is readable.
    pub fn new(
        channel: Arc<CmChannel>,
        alarm: Arc<Alarm>,
        plan: Arc<RwLock<Plan>>,
        settings: &Settings,
    ) -> Result<(Self, Vec<Port>)> {
        let (listeners, ports) =
            create_listeners(&channel, &plan.read().rails, settings.listen_ports.as_ref())?;
        let (connect_threads, settings) = (ConnectThreads::new(alarm), settings.clone());
        Ok((Self { connect_threads, listeners, channel, plan, settings }, ports))
    }
}

impl Driver for Rdmacm {
    type Qp = QueuePair;
    /// Only `ConnectThreads` shares it.
    type Id = Arc<CmId>;

    fn get_key(id: &Self::Id) -> usize {
        id.key()
    }

    fn get_addresses(&self, id: &Self::Id) -> [Option<CmAddress>; 2] {
        [id.local_address(), id.peer_address()]
    }

    fn next_event(&mut self) -> Result<Option<DriverEvent<Self::Id>>> {
        if let Some((key, error)) = self.connect_threads.next_failure() {
            // A call that connects also reports the rejection.
            let event = match error {
                Error { errno: libc::ECONNREFUSED, .. } => Event::Rejected(Vec::new()),
                _ => Event::Failed(error.into()),
            };
            return Ok(Some(DriverEvent::Connection { key, event }));
        }
        let Some(CmEvent { key, kind, private_data }) = self.channel.next_event()? else { return Ok(None) };
        let event = match kind {
            CmEventKind::Request(id) => {
                let listener = self.listeners.iter().find(|listener| listener.id.key() == key);
                return Ok(listener.map(|&Listener { rail, .. }| DriverEvent::Request {
                    rail,
                    id: id.into(),
                    private_data,
                }));
            }
            CmEventKind::AddressResolved => Event::AddressResolved(None),
            CmEventKind::RouteResolved => Event::RouteResolved(None),
            CmEventKind::Response | CmEventKind::Established => Event::Established(private_data),
            CmEventKind::Rejected => Event::Rejected(private_data),
            CmEventKind::Disconnected => Event::Failed(ConnectionError::Disconnected),
            CmEventKind::Failed(name) => Event::Failed(ConnectionError::CmEvent(name)),
            CmEventKind::Other => return Ok(None),
        };
        self.connect_threads.record_outcome(key);
        Ok(Some(DriverEvent::Connection { key, event }))
    }

    fn resolve_address(&mut self, route: &Route, timeout: Duration) -> Result<Self::Id> {
        let id = CmId::new(&self.channel)?;
        if let Some(type_of_service) = self.plan.read().rails[route.rail].type_of_service {
            id.set_type_of_service(type_of_service)?;
        }
        id.resolve_address(route.from, route.to.address, timeout).map(|()| id.into())
    }

    fn resolve_route(&mut self, id: &Self::Id, timeout: Duration, path: Option<PathRecord>) -> Result<()> {
        match path.map(|path| id.set_path(path)) {
            Some(Ok(())) => Ok(()),
            _ => id.resolve_route(timeout),
        }
    }

    fn open_path_cache(&self) -> PathCache {
        open_path_cache(self.plan.read().rails.iter().any(|rail| rail.link == LinkKind::InfiniBand))
    }

    fn get_path_key(&self, id: &Self::Id, rail: usize) -> Option<PathKey> {
        let rail = &self.plan.read().rails[rail];
        let is_ipv4 = matches!(id.local_address(), Some(CmAddress::Ip(address)) if address.is_ipv4());
        let type_of_service = rail.type_of_service.filter(|_| is_ipv4);
        let key = PathKey { gids: id.gids(), pkey: id.pkey(), type_of_service };
        (rail.link == LinkKind::InfiniBand).then_some(key)
    }

    fn get_path(&self, id: &Self::Id) -> Option<PathRecord> {
        id.path()
    }

    fn modify_to_init(&self, id: &Self::Id, qp: &QueuePair, rail: usize) -> Result<(), ConnectionError> {
        let plan = self.plan.read();
        let device = plan.get_device_of(rail);
        if id.port().map(|(context, _)| context) != Some(device.context) {
            return Err(ConnectionError::WrongDevice);
        }
        let (mut attr, mask) = id.attributes_for(sys::IBV_QPS_INIT)?;
        // rdmacm grants no access before it has the peer's reply. Each region's own flags still apply.
        let mut access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        access.set(Access::REMOTE_ATOMIC, device.atomics);
        attr.qp_access_flags |= access.bits();
        Ok(qp.modify(attr, mask)?)
    }

    fn modify_to_rts(
        &self,
        id: &Self::Id,
        qp: &QueuePair,
        rail: usize,
        params: [ConnParams; 2],
    ) -> Result<()> {
        let (plan, settings, [local, remote]) = (self.plan.read(), &self.settings, params);
        // The kernel does it on iWARP.
        if plan.get_device_of(rail).iwarp {
            return Ok(());
        }
        let (rail, max_rd_atomic) = (&plan.rails[rail], local.max_rd_atomic.min(remote.max_rd_atomic));

        let (mut attr, mask) = id.attributes_for(sys::IBV_QPS_RTR)?;
        attr.path_mtu = attr.path_mtu.min(local.mtu.min(remote.mtu).into());
        attr.max_dest_rd_atomic = max_rd_atomic;
        attr.min_rnr_timer = settings.ib_min_rnr_timer;
        attr.ah_attr.sl = rail.service_level.unwrap_or(attr.ah_attr.sl);
        attr.ah_attr.static_rate = rail.static_rate.unwrap_or(attr.ah_attr.static_rate);
        attr.ah_attr.grh.traffic_class = rail.type_of_service.unwrap_or(attr.ah_attr.grh.traffic_class);
        qp.modify(attr, mask)?;

        let (mut attr, mask) = id.attributes_for(sys::IBV_QPS_RTS)?;
        attr.max_rd_atomic = max_rd_atomic;
        (attr.timeout, attr.retry_cnt, attr.rnr_retry) =
            (settings.ib_timeout, settings.ib_retry_count, settings.ib_rnr_retry);
        qp.modify(attr, mask)
    }

    fn connect(&mut self, id: &Self::Id, qp: &QueuePair, rail: usize, private_data: Vec<u8>) -> Result<()> {
        let plan = self.plan.read();
        let device = plan.get_device_of(rail);
        if device.tuning.connect_blocks {
            return self.connect_threads.connect(id, qp, device.max_reads, private_data);
        }
        id.connect(&ConnectParams { queue_pair: qp, reads: device.max_reads, private_data: &private_data })
    }

    fn accept(
        &mut self,
        id: &Self::Id,
        qp: &QueuePair,
        max_rd_atomic: u8,
        private_data: &[u8],
    ) -> Result<()> {
        id.accept(&ConnectParams { queue_pair: qp, reads: max_rd_atomic, private_data })?;
        let (plan, context) = (self.plan.read(), id.port().map(|(context, _)| context));
        if plan.devices.iter().any(|device| Some(device.context) == context && device.tuning.connect_blocks) {
            self.connect_threads.hold_until_outcome(id, qp);
        }
        Ok(())
    }

    fn establish(&mut self, id: &Self::Id) -> Result<()> {
        id.establish()
    }

    fn reject(&mut self, id: &Self::Id, private_data: &[u8]) {
        let _ = id.reject(private_data);
    }

    fn notify_established(&mut self, id: &Self::Id) {
        let _ = id.note_first_packet();
    }

    fn disconnect(&mut self, id: &Self::Id) {
        let _ = id.disconnect();
    }

    fn query_attributes(&self, qp: &QueuePair, rail: usize) -> ConnectionAttributes {
        let listener = self.listeners.iter().find(|listener| listener.rail == rail);
        ConnectionAttributes {
            listen_port: listener
                .and_then(|listener| listener.id.local_address())
                .map_or(0, |address| address.port()),
            path: (!self.plan.read().get_device_of(rail).iwarp).then(|| qp.query()),
            max_inline: qp.max_inline,
            uses_srq: qp.uses_shared_queue(),
        }
    }

    fn refresh_rail(&mut self, rail: usize) -> u32 {
        let Plan { rails, devices, .. } = &mut *self.plan.write();
        let rail = &mut rails[rail];
        rail.refresh(&devices[rail.device]);
        rail.megabits
    }
}
