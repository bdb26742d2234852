//! The calls that make and end a connection.

use std::ffi::c_int;

use btl_verbs_soft_core::shared::{Address, IdKey, Offer, Step};
use libc::EINVAL;

use super::addressing::hears;
use super::protocol::REJECTED_BY_PROGRAM;
use super::queue_pair::ACK_TIMEOUT;
use super::{Connection, Id, State};
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;

// The room for private data in InfiniBand's messages, which RoCE shares.
const REQUEST_ROOM: u8 = 92;
const IP_HEADER: u8 = 36;
const REPLY_ROOM: u8 = 196;
const REJECT_ROOM: u8 = 148;

/// # Safety
/// `data` is null, or has `len` bytes.
unsafe fn private_data<'a>(data: *const std::ffi::c_void, len: u8) -> &'a [u8] {
    // SAFETY: by the function's contract.
    if data.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(data.cast(), len.into()) } }
}

impl Connection {
    /// InfiniBand pads the data to its room; iWARP keeps its length.
    fn with_data(&self, mut offer: Offer, data: &[u8], room: u8) -> Result<Offer> {
        offer.private_len = if self.is_iwarp() { data.len() as u8 } else { room };
        valid(data.len() <= offer.private_len.into())?;
        offer.private_data.fill(0);
        offer.private_data[..data.len()].copy_from_slice(data);
        Ok(offer)
    }

    /// `depths` are the responder's and initiator's to take where the program leaves them open.
    fn offer(&self, param: Option<&rdma_conn_param>, room: u8, depths: (u8, u8)) -> Result<Offer> {
        let (own, limits) = (self.own_queue_pair(), &self.card().ok_or(EINVAL)?.limits);
        valid(param.is_some() || own.is_some())?;
        let param = param.copied().unwrap_or(rdma_conn_param {
            responder_resources: RDMA_MAX_RESP_RES as u8,
            initiator_depth: RDMA_MAX_INIT_DEPTH as u8,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Default::default()
        });
        let select_depth = |requested: u8, default: u8, max_depth: u8| match requested {
            u8::MAX => Ok(default.min(max_depth)),
            _ => valid(requested <= max_depth).map(|()| requested),
        };
        let most_retries = if self.is_iwarp() { 0 } else { 7 };
        let offer = Offer {
            qp: own.as_ref().map_or(param.qp_num, |qp| qp.number),
            srq: own.as_ref().map_or(param.srq, |qp| qp.uses_srq().into()),
            responder_resources: select_depth(param.responder_resources, depths.0, limits.max_qp_rd_atom)?,
            initiator_depth: select_depth(param.initiator_depth, depths.1, limits.max_qp_init_rd_atom())?,
            flow_control: param.flow_control,
            retry_count: param.retry_count.min(most_retries),
            rnr_retry_count: param.rnr_retry_count.min(most_retries),
            ..self.ours
        };
        valid(
            !self.is_iwarp() || self.adapter.queue_pair(offer.qp).is_some_and(|qp| qp.state() <= IBV_QPS_RTR),
        )?;
        // SAFETY: the program keeps to the manual.
        self.with_data(offer, unsafe { private_data(param.private_data, param.private_data_len) }, room)
    }

    fn connect(&mut self, param: Option<&rdma_conn_param>) -> Result {
        valid(self.state == State::RouteResolved)?;
        let (source, target) = self.local.zip(self.remote).ok_or(EINVAL)?;
        let is_native = matches!(source.address, Address::Ib { .. });
        self.ours =
            self.offer(param, REQUEST_ROOM - if is_native { 0 } else { IP_HEADER }, (u8::MAX, u8::MAX))?;
        if !self.check_path()? {
            self.state = State::RequestSent;
            self.tell_self_later(self.adapter.view.fabric.cm_timeout(), Step::Timeout);
            return Ok(());
        }
        let mut is_misread = false;
        if is_native {
            // The kernel writes its header's version over the first byte even here, and the other side
            // takes a 4 or 6 in the next four bits for the mark of an IP header.
            self.ours.private_data[0] = 0;
            is_misread = matches!(self.ours.private_data[1] >> 4, 4 | 6);
        }
        let host = self.remote_port().map(|port| self.adapter.view.fabric.cards[port.card].host);
        let bindings = self.adapter.segment.bindings.lock();
        let listener = bindings
            .iter_service(target.service)
            .find(|bound| Some(bound.host) == host && hears(bound, &target));
        self.peer = listener.filter(|_| !is_misread).map_or(IdKey::default(), |listener| listener.id);
        drop(bindings);
        self.state = State::RequestSent;
        let (tos, ack_timeout) = (self.tos.unwrap_or(0), self.ack_timeout.unwrap_or(ACK_TIMEOUT));
        let ibv_sa_path_rec { mtu, sl, .. } = self.id.path_record.get();
        self.tell_peer(Step::Request { source, target, tos, ack_timeout, mtu, sl }, self.ours);
        // The listener makes a new id, whose serial comes with its answer.
        self.peer.serial = 0;
        Ok(())
    }

    fn accept(&mut self, param: Option<&rdma_conn_param>) -> Result {
        if self.state == State::ReplyReceived {
            return self.confirm();
        }
        require(
            self.state == State::RequestReceived,
            if self.is_iwarp() { libc::ECONNRESET } else { EINVAL },
        )?;
        self.ours =
            self.offer(param, REPLY_ROOM, (self.ours.responder_resources, self.ours.initiator_depth))?;
        self.bring_up()?;
        self.state = State::ReplySent;
        self.tell_peer(Step::Reply, Offer { retry_count: 0, ..self.ours });
        if self.is_iwarp() {
            self.establish(Offer::NONE);
        }
        Ok(())
    }

    /// The connecting side's answer to a reply.
    pub(super) fn confirm(&mut self) -> Result {
        valid(self.state == State::ReplyReceived)?;
        self.bring_up().inspect_err(|_| self.halt_queue_pair())?;
        self.enter_established();
        self.tell_peer(Step::Ready, Offer::NONE);
        Ok(())
    }

    fn reject(&mut self, data: &[u8]) -> Result {
        valid((State::RequestReceived..=State::ReplyReceived).contains(&self.state))?;
        let offer = self.with_data(Offer::NONE, data, REJECT_ROOM)?;
        self.state = State::Closed;
        self.tell_peer(Step::Reject { reason: REJECTED_BY_PROGRAM }, offer);
        Ok(())
    }

    fn disconnect(&mut self) -> Result {
        valid(self.state >= State::RequestSent)?;
        self.halt_queue_pair();
        match self.state {
            State::Established if self.is_iwarp() => self.close_stream(),
            State::Established => {
                self.state = State::DisconnectSent;
                self.tell_peer(Step::Disconnect, Offer::NONE);
                self.tell_self_later(self.adapter.view.fabric.cm_timeout(), Step::Timeout);
            }
            State::DisconnectReceived => {
                self.tell_peer(Step::Disconnect, Offer::NONE);
                self.enter_timewait();
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn padded_rejection(&self) -> Offer {
        Offer { private_len: if self.is_iwarp() { 0 } else { REJECT_ROOM }, ..Offer::NONE }
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_connect(id: Handle<Id>, param: Option<&rdma_conn_param>) -> c_int {
    id.block_for_port_mapper();
    id.start("rdma_connect", |connection, _| connection.connect(param))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_accept(id: Handle<Id>, param: Option<&rdma_conn_param>) -> c_int {
    id.start("rdma_accept", |connection, _| connection.accept(param))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_establish(id: Handle<Id>) -> c_int {
    or_minus_one(|| {
        id.with("rdma_establish", |connection, _| {
            valid(connection.id.public.get().qp.is_null())?;
            connection.confirm()
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_reject(id: Handle<Id>, data: *const std::ffi::c_void, len: u8) -> c_int {
    // SAFETY: the caller keeps to the manual.
    let data = unsafe { private_data(data, len) };
    or_minus_one(|| id.with("rdma_reject", |connection, _| connection.reject(data)))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_notify(id: Handle<Id>, event: ibv_event_type) -> c_int {
    or_minus_one(|| {
        id.with("rdma_notify", |connection, _| match connection.state {
            state if state >= State::RequestSent && connection.is_iwarp() => Ok(()),
            State::ReplySent if event == IBV_EVENT_COMM_EST => {
                connection.establish(Offer::NONE);
                Ok(())
            }
            State::Established if event == IBV_EVENT_COMM_EST => Err(libc::EISCONN),
            _ => Err(EINVAL),
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn rdma_disconnect(id: Handle<Id>) -> c_int {
    id.wait_for_connect();
    id.start("rdma_disconnect", |connection, _| connection.disconnect())
}
