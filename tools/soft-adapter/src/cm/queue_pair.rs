//! What a connection does to a queue pair: the attributes that it hands out, and the moves that it makes.

use std::ffi::c_int;
use std::sync::Arc;

use btl_verbs_soft_core::fabric::Transport;
use libc::EINVAL;

use super::addressing::gid;
use super::{Connection, Devices, Id, State};
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;
use crate::verbs::{Path, Pd, Qp};

/// About half a second, which is what the kernel chooses for RoCE.
pub const ACK_TIMEOUT: u8 = 17;
const READ_AND_WRITE: u32 = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;

impl Connection {
    /// The queue pair that `rdma_create_qp` made, unless the program has destroyed it.
    pub(super) fn own_queue_pair(&self) -> Option<Arc<Qp>> {
        Handle::of(self.id.public.get().qp).find()
    }

    fn attributes(&self, qp_state: ibv_qp_state) -> Result<(ibv_qp_attr, u32)> {
        let port = self.port.ok_or(EINVAL)?;
        let mut attr = ibv_qp_attr { qp_state, port_num: port.number, ..Default::default() };
        let initial = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT;
        let has_begun = self.state >= State::RequestSent;
        if self.is_iwarp() {
            if has_begun && qp_state == IBV_QPS_RTS {
                return Ok((attr, IBV_QP_PORT));
            }
            attr.qp_access_flags = if has_begun { READ_AND_WRITE } else { 0 };
            return Ok((attr, initial));
        }
        // Until a request has passed, the kernel gives no rights, whichever state is asked for.
        if !has_begun || qp_state == IBV_QPS_INIT {
            attr.pkey_index = port.find_pkey(self.pkey).ok_or(libc::ENOENT)?.0 as u16;
            attr.qp_access_flags = match (has_begun, self.ours.responder_resources) {
                (false, _) => 0,
                (true, 0) => IBV_ACCESS_REMOTE_WRITE,
                (true, _) => READ_AND_WRITE | IBV_ACCESS_REMOTE_ATOMIC,
            };
            valid(self.state <= State::Established)?;
            return Ok((attr, initial | IBV_QP_PKEY_INDEX));
        }
        valid((State::RequestReceived..=State::Established).contains(&self.state))?;
        let (ours, theirs) = (&self.ours, &self.theirs);
        let mask = match qp_state {
            IBV_QPS_RTR => {
                attr.ah_attr = self.address_vector().ok_or(EINVAL)?;
                attr.path_mtu = self.id.path_record.get().mtu.into();
                (attr.dest_qp_num, attr.rq_psn) = (theirs.qp, ours.psn);
                attr.max_dest_rd_atomic = ours.responder_resources;
                let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
                path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER
            }
            IBV_QPS_RTS => {
                (attr.sq_psn, attr.max_rd_atomic) = (theirs.psn, ours.initiator_depth);
                attr.retry_cnt = if self.is_passive { theirs.retry_count } else { ours.retry_count };
                attr.rnr_retry = theirs.rnr_retry_count;
                attr.timeout = self.ack_timeout.unwrap_or(ACK_TIMEOUT);
                IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT
            }
            _ => return Err(EINVAL),
        };
        Ok((attr, IBV_QP_STATE | mask))
    }

    fn address_vector(&self) -> Option<ibv_ah_attr> {
        let (from, to) = (self.port?, self.remote_port()?);
        let ibv_sa_path_rec { sl, rate: static_rate, .. } = self.id.path_record.get();
        let mut vector =
            ibv_ah_attr { dlid: to.lid(), sl, static_rate, port_num: from.number, ..Default::default() };
        if from.transport == Transport::Roce {
            let source = gid(from, self.local?.address);
            vector.is_global = 1;
            vector.grh = ibv_global_route {
                dgid: ibv_gid { raw: gid(to, self.remote?.address) },
                sgid_index: from.gids.iter().position(|own| *own == source)? as u8,
                hop_limit: 64,
                traffic_class: self.tos.unwrap_or(0),
                flow_label: 0,
            };
        }
        Some(vector)
    }

    fn take_through(&self, qp: &Qp, states: &[ibv_qp_state]) -> Result {
        states
            .iter()
            .try_for_each(|&state| self.attributes(state).and_then(|(attr, mask)| qp.modify(&attr, mask)))
    }

    /// On iWARP that is the queue pair named to the peer; otherwise only one of `rdma_create_qp`.
    pub(super) fn bring_up(&self) -> Result {
        if !self.is_iwarp() {
            let states = [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS];
            return self.own_queue_pair().map_or(Ok(()), |qp| self.take_through(&qp, &states));
        }
        let from = self.port.ok_or(EINVAL)?;
        let attr = ibv_qp_attr {
            qp_access_flags: READ_AND_WRITE,
            port_num: from.number,
            dest_qp_num: self.theirs.qp,
            max_rd_atomic: self.ours.initiator_depth,
            max_dest_rd_atomic: self.ours.responder_resources,
            ..Default::default()
        };
        let path = Path { from, to: self.remote_port(), service_level: 0, gids: None };
        self.adapter.queue_pair(self.ours.qp).ok_or(EINVAL)?.attach_stream(path, attr, self.is_passive)
    }

    /// Halts the queue pair that [`Self::bring_up`] moves.
    pub(super) fn halt_queue_pair(&self) {
        let qp = if self.is_iwarp() { self.adapter.queue_pair(self.ours.qp) } else { self.own_queue_pair() };
        qp.inspect(|qp| qp.halt());
    }

    fn create_queue_pair(
        &self,
        devices: &mut Devices,
        pd: Handle<Pd>,
        init: &mut ibv_qp_init_attr,
    ) -> Result {
        let (public, card) = (self.id.public.get(), self.port.ok_or(EINVAL)?.card);
        let pd = pd.get_unless_null()?.map_or_else(|| devices.default_pd(self.adapter, card), Ok)?;
        valid(
            public.qp.is_null() && pd.context.public.pointer() == public.verbs && init.qp_type == IBV_QPT_RC,
        )?;
        require(!self.adapter.view.is_dead(card), libc::EIO)?;
        let qp = Qp::new(pd, init)?;
        self.take_through(&qp, &[IBV_QPS_INIT])
            .inspect_err(|_| _ = Qp::destroy(Handle::of(qp.public.pointer())))?;
        self.id
            .public
            .update(|public| (public.qp, public.pd) = (qp.public.pointer(), qp.pd.public.pointer()));
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_init_qp_attr(id: Handle<Id>, attr: &mut ibv_qp_attr, mask: Out<u32>) -> c_int {
    or_minus_one(|| {
        let found = id.with("rdma_init_qp_attr", |connection, _| connection.attributes(attr.qp_state))?;
        *attr = found.0;
        mask.write(found.1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp(id: Handle<Id>, pd: Handle<Pd>, init: &mut ibv_qp_init_attr) -> c_int {
    or_minus_one(|| {
        id.with("rdma_create_qp", |connection, devices| connection.create_queue_pair(devices, pd, init))
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_create_qp_ex(id: Handle<Id>, init: &mut ibv_qp_init_attr_ex) -> c_int {
    if init.comp_mask & !IBV_QP_INIT_ATTR_PD != 0 {
        return or_minus_one(|| Err(libc::EOPNOTSUPP));
    }
    let pd = if init.comp_mask == 0 { Handle::at(0) } else { Handle::of(init.pd) };
    // SAFETY: the extended structure starts with the plain one.
    rdma_create_qp(id, pd, unsafe { &mut *std::ptr::from_mut(init).cast() })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_destroy_qp(id: Handle<Id>) {
    or_errno(|| {
        let mut qp = std::ptr::null_mut();
        id.with("rdma_destroy_qp", |connection, _| {
            connection.id.public.update(|public| std::mem::swap(&mut public.qp, &mut qp));
            Ok(())
        })?;
        Qp::destroy(Handle::of(qp))
    });
}
