//! The simulated rdmacm. The messages of one identifier arrive in order, unless they are lost.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    coverage::Reached,
    device::QpPhase,
    provider::{Handle, SimQp},
    scenario::{MAX_WORKERS, PROBE_PORT, create_cm_address, parse_worker_index},
    world::{World, run_blocking_call, with_world},
};
use crate::{
    cm::{ConnectionAttributes, ConnectionError, Driver, DriverEvent, Event, PathCache, Route},
    verbs::{AsyncEvent, CmAddress, Error, PathKey, PathRecord, Result, Status},
    wire::connection::{ConnParams, Reply},
};

#[derive(Clone, Copy, Default)]
pub struct IdState {
    worker: usize,
    pub peer_worker: usize,
    rail: usize,
    pub is_active: bool,
    is_host_probe: bool,
    peer: Option<usize>,
    qp: Option<usize>,
    is_established: bool,
    /// Whether it has sent or received a rejection or a disconnection.
    is_closed: bool,
    pub is_destroyed: bool,
    last_arrival: Option<Instant>,
}

#[derive(Default)]
pub struct CmState {
    pub ids: Vec<IdState>,
    channels: [VecDeque<DriverEvent<usize>>; MAX_WORKERS],
}

impl World {
    fn push_cm_event(&mut self, worker: usize, event: DriverEvent<usize>) {
        self.cm.channels[worker].push_back(event);
        self.wake_event_thread(worker, Duration::ZERO, |events| {
            events.handle_cm_event().expect("reads never fail")
        });
    }

    fn push_id_event(&mut self, id: usize, event: Event) {
        self.push_cm_event(self.cm.ids[id].worker, DriverEvent::Connection { key: id, event });
    }

    fn send_cm_message(&mut self, id: usize, receive: impl FnOnce(&mut World) + 'static) {
        let time = self.clock.now() + self.draw_delay(self.scenario.max_cm_micros);
        let IdState { worker, peer_worker, ref mut last_arrival, .. } = self.cm.ids[id];
        let time = *last_arrival.insert(last_arrival.map_or(time, |last| last.max(time)));
        self.clock.schedule_at(time, move |world| {
            if !world.faults.is_partitioned(worker, peer_worker) {
                receive(world);
            }
        });
    }

    /// `receive` gets the peer's identifier, if that is still open.
    fn send_to_peer(&mut self, id: usize, receive: impl FnOnce(&mut World, usize) + 'static) {
        self.send_cm_message(id, move |world| {
            if let Some(peer) = world.cm.ids[id].peer.filter(|&peer| !world.cm.ids[peer].is_closed) {
                receive(world, peer);
            }
        });
    }

    fn receive_request(&mut self, id: usize, private_data: Vec<u8>) {
        let IdState { worker: peer_worker, peer_worker: worker, rail, is_host_probe, .. } = self.cm.ids[id];
        let passive = self.cm.ids.len();
        self.cm.ids.push(IdState { worker, peer_worker, rail, peer: Some(id), ..IdState::default() });
        self.cm.ids[id].peer = Some(passive);
        if self.coverage.record_if(is_host_probe, Reached::HostProbe) || self.cores[worker].is_none() {
            return self.destroy_id(passive);
        }
        self.push_cm_event(worker, DriverEvent::Request { rail, id: passive, private_data });
    }

    fn receive_reply(&mut self, id: usize, passive_qp: usize, private_data: Vec<u8>) {
        let qp = &mut self.devices.qps[self.cm.ids[id].qp.expect("it has sent a request")];
        qp.peer = Some(passive_qp);
        if self.scenario.is_iwarp {
            (qp.phase, self.cm.ids[id].is_established) = (QpPhase::ReadyToSend, true);
        }
        self.push_id_event(id, Event::Established(private_data));
    }

    fn confirm_id(&mut self, id: usize) {
        if !self.cm.ids[id].is_closed && !std::mem::replace(&mut self.cm.ids[id].is_established, true) {
            self.push_id_event(id, Event::Established(Vec::new()));
        }
    }

    pub fn handle_first_packet(&mut self, qp: usize) {
        let state = &self.devices.qps[qp];
        let is_unconfirmed = state.cm_id.is_some_and(|id| !self.cm.ids[id].is_established);
        if self.coverage.record_if(is_unconfirmed, Reached::FirstPacketEvent) {
            self.raise_async_event(state.device, Some(qp), AsyncEvent::FirstPacket { qp_num: state.qp_num });
        }
    }

    /// Returns `false` if it was closed already. On iWARP its queue pair fails with it.
    fn mark_closed(&mut self, id: usize) -> bool {
        let was_closed = std::mem::replace(&mut self.cm.ids[id].is_closed, true);
        if let Some(qp) = self.cm.ids[id].qp.filter(|_| self.scenario.is_iwarp) {
            self.fail_qp(qp, Status::FLUSHED);
        }
        !was_closed
    }

    /// Rejects or disconnects.
    fn close_id(&mut self, id: usize, private_data: Vec<u8>) {
        if self.mark_closed(id) {
            self.send_to_peer(id, |world, peer| {
                world.mark_closed(peer);
                let event = match world.cm.ids[peer].is_established {
                    true => Event::Failed(ConnectionError::Disconnected),
                    false => Event::Rejected(private_data),
                };
                world.push_id_event(peer, event);
            });
        }
    }

    pub fn reset_tcp_connection(&mut self, id: usize) {
        if !self.cm.ids[id].is_closed {
            self.close_id(id, Vec::new());
            self.push_id_event(id, Event::Failed(ConnectionError::Disconnected));
        }
    }

    fn destroy_id(&mut self, id: usize) {
        self.close_id(id, Vec::new());
        self.cm.ids[id].is_destroyed = true;
    }

    fn check_open(&self, id: usize, call: &'static str) -> Result<()> {
        (!self.cm.ids[id].is_closed).ok_or(Error { call, errno: libc::EINVAL })
    }
}

pub struct SimDriver {
    pub worker: usize,
}

impl SimDriver {
    fn create_handle(&self, id: usize) -> Handle {
        Handle::new((self.worker, 0), id, "rdma_destroy_id", World::destroy_id)
    }

    fn resolve(&self, id: usize, call: &str, success: Event) {
        run_blocking_call(self.worker, call, |world| {
            let delay = world.draw_delay(world.scenario.max_cm_micros);
            let failure = world.draw_resolve_failure().then(|| ConnectionError::CmEvent("ADDR_ERROR".into()));
            world.clock.schedule(delay, move |world| {
                world.push_id_event(id, failure.map_or(success, Event::Failed))
            });
        });
    }
}

/// The kernel rejects the requests that a listener has not read.
impl Drop for SimDriver {
    fn drop(&mut self) {
        with_world(|world| {
            for event in std::mem::take(&mut world.cm.channels[self.worker]) {
                if let DriverEvent::Request { id, .. } = event {
                    world.destroy_id(id);
                }
            }
        });
    }
}

impl Driver for SimDriver {
    type Qp = SimQp;
    type Id = Handle;

    fn get_key(id: &Handle) -> usize {
        id.index
    }

    fn get_addresses(&self, id: &Handle) -> [Option<CmAddress>; 2] {
        with_world(|world| {
            let IdState { worker, peer_worker, rail, .. } = world.cm.ids[id.index];
            [worker, peer_worker].map(|worker| Some(create_cm_address(worker, rail)))
        })
    }

    fn next_event(&mut self) -> Result<Option<DriverEvent<Handle>>> {
        Ok(run_blocking_call(self.worker, "rdma_get_cm_event", |world| {
            match world.cm.channels[self.worker].pop_front()? {
                DriverEvent::Request { rail, id, private_data } => {
                    world.trace(self.worker, "request (id, peer)", (id, world.cm.ids[id].peer_worker));
                    Some(DriverEvent::Request { rail, id: self.create_handle(id), private_data })
                }
                DriverEvent::Connection { key, .. } if world.cm.ids[key].is_destroyed => None,
                DriverEvent::Connection { key, event } => {
                    world.trace(self.worker, "event (id, kind)", (key, std::mem::discriminant(&event)));
                    Some(DriverEvent::Connection { key, event })
                }
            }
        }))
    }

    fn resolve_address(&mut self, route: &Route, _: Duration) -> Result<Handle> {
        let (worker, peer_worker) = (self.worker, parse_worker_index(route.to.address));
        let (rail, is_host_probe) = (route.rail, route.to.address.port() == PROBE_PORT);
        let id = with_world(|world| {
            world.cm.ids.push(IdState {
                worker,
                peer_worker,
                rail,
                is_active: true,
                is_host_probe,
                ..IdState::default()
            });
            world.trace(worker, "create (id, peer, rail)", (world.cm.ids.len() - 1, peer_worker, rail));
            world.cm.ids.len() - 1
        });
        self.resolve(id, "rdma_resolve_addr", Event::AddressResolved(None));
        Ok(self.create_handle(id))
    }

    fn resolve_route(&mut self, id: &Handle, _: Duration, path: Option<PathRecord>) -> Result<()> {
        if with_world(|world| world.coverage.record_if(path.is_some(), Reached::CachedPath)) {
            assert_eq!(path, self.get_path(id), "the cache has returned another path");
        }
        self.resolve(id.index, "rdma_resolve_route", Event::RouteResolved(None));
        Ok(())
    }

    fn open_path_cache(&self) -> PathCache {
        PathCache::with_capacity(4)
    }

    fn get_path_key(&self, id: &Handle, rail: usize) -> Option<PathKey> {
        with_world(|world| {
            let gids = [[rail as u8; 16], [world.cm.ids[id.index].peer_worker as u8; 16]];
            (!world.scenario.is_iwarp).then_some(PathKey { gids, pkey: 0xffff, type_of_service: None })
        })
    }

    fn get_path(&self, id: &Handle) -> Option<PathRecord> {
        let IdState { peer_worker, rail, .. } = with_world(|world| world.cm.ids[id.index]);
        Some(PathRecord([(rail * MAX_WORKERS + peer_worker) as u64; 8]))
    }

    fn modify_to_init(&self, id: &Handle, qp: &SimQp, _: usize) -> Result<(), ConnectionError> {
        run_blocking_call(self.worker, "modify to init", |world| {
            world.trace(self.worker, "attach (id, QP)", (id.index, qp.0.index));
            let state = &mut world.devices.qps[qp.0.index];
            (state.phase == QpPhase::Reset).ok_or(Error { call: "ibv_modify_qp", errno: libc::EINVAL })?;
            (state.phase, state.cm_id) = (QpPhase::Init, Some(id.index));
            world.cm.ids[id.index].qp = Some(qp.0.index);
            Ok(())
        })
    }

    fn modify_to_rts(
        &self,
        _: &Handle,
        qp: &SimQp,
        _: usize,
        [local, remote]: [ConnParams; 2],
    ) -> Result<()> {
        run_blocking_call(self.worker, "modify to RTS", |world| {
            let qp = &mut world.devices.qps[qp.0.index];
            (qp.send_credits, qp.granted_credits) = (remote.credits.into(), local.credits.into());
            qp.initial_window = qp.granted_credits;
            if !world.scenario.is_iwarp {
                (qp.phase == QpPhase::Init).ok_or(Error { call: "ibv_modify_qp", errno: libc::EINVAL })?;
                qp.phase = QpPhase::ReadyToSend;
            }
            Ok(())
        })
    }

    fn connect(&mut self, id: &Handle, _: &SimQp, _: usize, private_data: Vec<u8>) -> Result<()> {
        let id = id.index;
        run_blocking_call(self.worker, "rdma_connect", |world| {
            world.check_open(id, "rdma_connect")?;
            if !world.draw_cm_loss(Reached::LostRequest) {
                world.send_cm_message(id, move |world| world.receive_request(id, private_data));
            }
            Ok(())
        })
    }

    fn accept(&mut self, id: &Handle, qp: &SimQp, _: u8, private_data: &[u8]) -> Result<()> {
        let (id, qp, private_data) = (id.index, qp.0.index, private_data.to_vec());
        run_blocking_call(self.worker, "rdma_accept", |world| {
            world.check_open(id, "rdma_accept")?;
            world.devices.qps[qp].peer = world.cm.ids[id].peer.and_then(|peer| world.cm.ids[peer].qp);
            if world.scenario.is_iwarp {
                world.devices.qps[qp].phase = QpPhase::ReadyToSend;
                world.confirm_id(id);
            }
            if !world.draw_cm_loss(Reached::LostReply) {
                world.send_to_peer(id, move |world, peer| world.receive_reply(peer, qp, private_data));
            }
            Ok(())
        })
    }

    fn establish(&mut self, id: &Handle) -> Result<()> {
        run_blocking_call(self.worker, "rdma_establish", |world| {
            world.check_open(id.index, "rdma_establish")?;
            world.cm.ids[id.index].is_established = true;
            if !world.draw_cm_loss(Reached::LostConfirmation) {
                world.send_to_peer(id.index, World::confirm_id);
            }
            Ok(())
        })
    }

    fn reject(&mut self, id: &Handle, private_data: &[u8]) {
        run_blocking_call(self.worker, "rdma_reject", |world| {
            world
                .coverage
                .record_if(Reply::decode(private_data) == Some(Reply::Duplicate), Reached::CrossedRequest);
            world.close_id(id.index, private_data.to_vec());
        });
    }

    fn notify_established(&mut self, id: &Handle) {
        run_blocking_call(self.worker, "rdma_notify", |world| world.confirm_id(id.index));
    }

    fn disconnect(&mut self, id: &Handle) {
        run_blocking_call(self.worker, "rdma_disconnect", |world| world.close_id(id.index, Vec::new()));
    }

    fn query_attributes(&self, _: &SimQp, _: usize) -> ConnectionAttributes {
        unreachable!("the observer is not verbose")
    }

    fn refresh_rail(&mut self, _: usize) -> u32 {
        unreachable!("no port event is simulated")
    }
}
