//! Path records: queried from the subnet administrator (SA), or set by the program.

use std::ffi::c_int;

use btl_verbs_soft_core::fabric::Transport;
use btl_verbs_soft_core::shared::{Counter, Step};
use libc::EINVAL;

use super::{Connection, Id, State};
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;

/// The only flags with which the kernel takes a record.
const PRIMARY_PATH_FLAGS: u32 =
    IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_OUTBOUND | IBV_PATH_FLAG_INBOUND_REVERSE;
const SELECTOR_EXACTLY: u8 = 2;
/// OpenSM's default `subnet_timeout`.
const PACKET_LIFE_TIME: u8 = 18;

/// The fields that librdmacm gives the same value in every record.
fn create_blank_record() -> ibv_sa_path_rec {
    ibv_sa_path_rec {
        numb_path: 1,
        mtu_selector: SELECTOR_EXACTLY,
        rate_selector: SELECTOR_EXACTLY,
        packet_life_time_selector: SELECTOR_EXACTLY,
        preference: PRIMARY_PATH_FLAGS as u8,
        ..Default::default()
    }
}

fn unpack_record(packed: &ibv_path_record) -> ibv_sa_path_rec {
    let flow_and_hops = u32::from_be(packed.flowlabel_hoplimit);
    ibv_sa_path_rec {
        dgid: packed.dgid,
        sgid: packed.sgid,
        dlid: packed.dlid,
        slid: packed.slid,
        flow_label: (flow_and_hops >> 8).to_be(),
        hop_limit: flow_and_hops as u8,
        traffic_class: packed.tclass,
        reversible: (packed.reversible_numpath >> 7).into(),
        pkey: packed.pkey,
        sl: u16::from_be(packed.qosclass_sl) as u8 & 0xf,
        mtu: packed.mtu & 0x1f,
        rate: packed.rate & 0x1f,
        packet_life_time: packed.packetlifetime & 0x1f,
        ..create_blank_record()
    }
}

impl Connection {
    /// The record for the two ends' addresses.
    pub(super) fn compute_path(&self) -> ibv_sa_path_rec {
        // SAFETY: the union has this one member.
        let rdma_ib_addr { sgid, dgid, pkey } = unsafe { self.id.public.get().route.addr.addr.ibaddr };
        let ports = [self.port, self.remote_port()];
        let [slid, dlid] = ports.map(|port| port.map_or(0, |port| port.lid().to_be()));
        ibv_sa_path_rec {
            sgid,
            dgid,
            pkey,
            slid,
            dlid,
            traffic_class: self.tos.unwrap_or(0),
            reversible: 1,
            mtu: ports.iter().flatten().map(|port| port.mtu_code() as u8).min().unwrap_or(0),
            packet_life_time: PACKET_LIFE_TIME,
            ..create_blank_record()
        }
    }

    /// Makes `record` the connection's path. librdmacm shows none on iWARP.
    pub(super) fn store_path(&self, record: ibv_sa_path_rec) {
        if !self.is_iwarp() {
            self.id.path_record.update(|stored| *stored = record);
            let pointer = self.id.path_record.pointer();
            self.id.public.update(|public| (public.route.path_rec, public.route.num_paths) = (pointer, 1));
        }
    }

    pub(super) fn enter_route_resolved(&mut self, record: ibv_sa_path_rec) {
        self.store_path(record);
        self.enter(State::RouteResolved, RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
    }

    /// `RDMA_OPTION_IB_PATH`. The record is not checked until the connection uses it.
    pub(super) fn set_path(&mut self, mut paths: impl Iterator<Item = ibv_path_data>) -> Result {
        let primary = paths.find(|data| data.flags == PRIMARY_PATH_FLAGS).ok_or(EINVAL)?;
        valid(self.state == State::AddressResolved)?;
        self.enter_route_resolved(unpack_record(&primary.path));
        Ok(())
    }

    fn can_reach_remote(&self, pkey: u16) -> bool {
        self.port.zip(self.remote_port()).is_some_and(|(from, to)| from.can_reach(to, pkey))
    }

    /// Whether a request on the stored path arrives. Fails if the path does not start at the local port.
    pub(super) fn check_path(&self) -> Result<bool> {
        if self.is_iwarp() {
            return Ok(self.can_reach_remote(self.pkey));
        }
        let (stored, expected) = (self.id.path_record.get(), self.compute_path());
        // SAFETY: any bytes are a valid GID.
        let get_gids = |record: &ibv_sa_path_rec| unsafe { (record.sgid.raw, record.dgid.raw) };
        let ((sgid, dgid), (expected_sgid, expected_dgid)) = (get_gids(&stored), get_gids(&expected));
        valid(sgid == expected_sgid)?;
        let pkey = u16::from_be(stored.pkey);
        self.port.and_then(|port| port.find_pkey(pkey)).ok_or(libc::ENOENT)?;
        let has_addresses = (dgid, stored.dlid, stored.slid) == (expected_dgid, expected.dlid, expected.slid);
        Ok(has_addresses && self.can_reach_remote(pkey))
    }

    fn resolve_route(&mut self) -> Result {
        valid(self.state == State::AddressResolved)?;
        self.state = State::ResolvingRoute;
        let queries_sa = self.port.is_some_and(|port| port.transport == Transport::Ib);
        self.adapter.count(Counter::PathQueries, queries_sa.into());
        // The kernel reports every error status of the SA, here "no records", as EINVAL.
        let error = if queries_sa && !self.can_reach_remote(self.pkey) { EINVAL } else { 0 };
        self.tell_self(Step::Route { error });
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_resolve_route(id: Handle<Id>, _timeout_ms: c_int) -> c_int {
    id.start("rdma_resolve_route", |connection, _| connection.resolve_route())
}
