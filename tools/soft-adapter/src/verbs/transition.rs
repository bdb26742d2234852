//! `ibv_modify_qp`: which changes of state exist, and what each one takes.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, Release};

use btl_verbs_soft_core::fabric::{DEFAULT_PKEY, Port};
use libc::EINVAL;

use super::{Path, Qp};
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;
use crate::transfer::{Requester, Target};

const PSN_MASK: u32 = 0xff_ffff;

/// The required and the optional attributes. Alternate paths and the drained state are not modelled.
fn attributes(from: u32, to: u32, is_datagram: bool) -> Option<(u32, u32)> {
    let rights = if is_datagram { IBV_QP_QKEY } else { IBV_QP_ACCESS_FLAGS };
    let if_connected = |mask| if is_datagram { 0 } else { mask };
    let initial = IBV_QP_PKEY_INDEX | IBV_QP_PORT | rights;
    let while_sending =
        IBV_QP_CUR_STATE | rights | if_connected(IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE);
    let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    let responder = IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    let requester = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
    Some(match (from, to) {
        (_, IBV_QPS_RESET) | (IBV_QPS_INIT.., IBV_QPS_ERR) => (0, 0),
        (IBV_QPS_RESET, IBV_QPS_INIT) => (initial, 0),
        (IBV_QPS_INIT, IBV_QPS_INIT) => (0, initial),
        (IBV_QPS_INIT, IBV_QPS_RTR) => (if_connected(path | responder), rights | IBV_QP_PKEY_INDEX),
        (IBV_QPS_RTR, IBV_QPS_RTS) => (IBV_QP_SQ_PSN | if_connected(requester), while_sending),
        (IBV_QPS_RTS, IBV_QPS_RTS) => (0, while_sending),
        _ => return None,
    })
}

fn merge(mut merged: ibv_qp_attr, given: &ibv_qp_attr, mask: u32) -> ibv_qp_attr {
    macro_rules! take {
        ($($bit:ident $field:ident),*) => {$(if mask & $bit != 0 { merged.$field = given.$field; })*};
    }
    take!(
        IBV_QP_ACCESS_FLAGS qp_access_flags, IBV_QP_PKEY_INDEX pkey_index, IBV_QP_PORT port_num,
        IBV_QP_QKEY qkey, IBV_QP_AV ah_attr, IBV_QP_PATH_MTU path_mtu, IBV_QP_TIMEOUT timeout,
        IBV_QP_RETRY_CNT retry_cnt, IBV_QP_RNR_RETRY rnr_retry, IBV_QP_RQ_PSN rq_psn, IBV_QP_SQ_PSN sq_psn,
        IBV_QP_MAX_QP_RD_ATOMIC max_rd_atomic, IBV_QP_MAX_DEST_RD_ATOMIC max_dest_rd_atomic,
        IBV_QP_MIN_RNR_TIMER min_rnr_timer, IBV_QP_DEST_QPN dest_qp_num
    );
    merged.rq_psn &= PSN_MASK;
    merged.sq_psn &= PSN_MASK;
    merged
}

impl Qp {
    pub fn modify(&self, given: &ibv_qp_attr, mask: u32) -> Result {
        let mut requester = self.requester.lock();
        let mut target = self.as_target().ok_or(EINVAL)?;
        let from = self.state();
        let to = if mask & IBV_QP_STATE == 0 { from } else { given.qp_state };
        if self.card.is_iwarp() {
            // Only the connection manager makes it ready to send, and attributes are ignored.
            valid(to == from || to == IBV_QPS_ERR || to <= IBV_QPS_RTR && from != IBV_QPS_RTS)?;
        } else {
            let (required, optional) = attributes(from, to, self.is_datagram).ok_or(EINVAL)?;
            valid(mask & required == required && mask & !(required | optional | IBV_QP_STATE) == 0)?;
            valid(mask & IBV_QP_CUR_STATE == 0 || given.cur_qp_state == from)?;
            if to != IBV_QPS_RESET && to != IBV_QPS_ERR {
                let merged = merge(requester.attr, given, mask);
                self.apply(&mut requester, &mut target, merged, mask)?;
            }
        }
        match to {
            IBV_QPS_ERR => target.halt(None),
            _ => self.shared.state.store(to, Release),
        }
        if to == IBV_QPS_RESET {
            target.discard_receives();
            self.shared.has_received.store(false, Relaxed);
            self.shared.retired.0.store(requester.reset(), Release);
        }
        drop(target);
        self.advance(&mut requester);
        self.public.update(|public| public.state = to);
        Ok(())
    }

    fn apply(&self, requester: &mut Requester, target: &mut Target, attr: ibv_qp_attr, mask: u32) -> Result {
        let port = self.card.port(attr.port_num).ok_or(EINVAL)?;
        let pkey = port.pkeys().nth(attr.pkey_index.into()).ok_or(EINVAL)?;
        let limits = &self.card.limits;
        valid(
            attr.max_rd_atomic <= limits.max_qp_init_rd_atom()
                && attr.max_dest_rd_atomic <= limits.max_qp_rd_atom,
        )?;
        valid(attr.timeout.max(attr.min_rnr_timer) < 32 && attr.retry_cnt.max(attr.rnr_retry) < 8)?;
        if mask & IBV_QP_AV != 0 {
            valid(attr.ah_attr.port_num == attr.port_num && attr.dest_qp_num <= PSN_MASK)?;
            valid((IBV_MTU_256..=port.mtu_code()).contains(&attr.path_mtu))?;
            let path = Path::new(&self.pd.context, &attr.ah_attr)?;
            self.reserve_reads(target, attr.max_dest_rd_atomic)?;
            requester.path = Some(path);
        }
        (requester.attr, requester.pkey) = (attr, pkey);
        Self::publish(requester, target, port);
        Ok(())
    }

    fn reserve_reads(&self, target: &mut Target, count: u8) -> Result {
        let mut reserve =
            || self.adapter.segment.reserve_pooled_reads(&mut target.responder, self.card, count);
        require(!self.card.driver.pools_reads || reserve(), libc::ENOMEM)
    }

    fn publish(requester: &Requester, target: &mut Target, port: &Port) {
        let (attr, responder) = (&requester.attr, &mut *target.responder);
        responder.port = port.index;
        responder.pkey = requester.pkey;
        responder.qkey = attr.qkey;
        responder.access = attr.qp_access_flags;
        responder.peer = attr.dest_qp_num;
        responder.peer_port = requester.path.and_then(|path| path.to).map_or(usize::MAX, |port| port.index);
        responder.psn = attr.rq_psn;
        responder.mtu = attr.path_mtu;
        responder.min_rnr_timer = attr.min_rnr_timer;
        responder.max_reads = attr.max_dest_rd_atomic;
    }

    /// Makes an iWARP queue pair ready to send, with the peer and depths in `attr`.
    pub fn attach_stream(&self, path: Path, attr: ibv_qp_attr, is_passive: bool) -> Result {
        let mut requester = self.requester.lock();
        let mut target = self.as_target().ok_or(EINVAL)?;
        valid(self.state() <= IBV_QPS_RTR)?;
        self.reserve_reads(&mut target, attr.max_dest_rd_atomic)?;
        (requester.attr, requester.path, requester.pkey) = (attr, Some(path), DEFAULT_PKEY);
        requester.speaks_second = is_passive;
        Self::publish(&requester, &mut target, path.from);
        self.shared.state.store(IBV_QPS_RTS, Release);
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_qp(qp: Handle<Qp>, attr: &ibv_qp_attr, mask: u32) -> c_int {
    or_errno(|| {
        let qp = qp.get()?;
        let context = &qp.pd.context;
        // A dead card can still be stopped.
        let stops = mask & IBV_QP_STATE != 0 && attr.qp_state == IBV_QPS_ERR;
        if stops { context.admit("ibv_modify_qp") } else { context.enter("ibv_modify_qp") }?;
        qp.modify(attr, mask)
    })
}
