//! One try at a request: the requester's checks, and the way to its target.

use std::sync::atomic::Ordering::Relaxed;

use btl_verbs_soft_core::fabric::{Port, pkeys_match};
use btl_verbs_soft_core::shared::{Completion, Sge};

use super::copy::{Pieces, piece, translate};
use super::{Requester, Target};
use crate::sys::*;
use crate::verbs::{GRH_BYTES, Path, Qp};

/// In a request's Q_Key, this bit asks for the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

#[derive(Clone)]
pub enum Operation {
    Send,
    /// The request's `address` is the queue pair that it is for, and its `key` the Q_Key.
    Datagram(Box<Path>),
    Write,
    Read,
    FetchAdd(u64),
    CompareSwap(u64, u64),
}

impl Operation {
    #[inline]
    pub fn fetches(&self) -> bool {
        matches!(self, Self::Read | Self::FetchAdd(_) | Self::CompareSwap(..))
    }

    #[inline]
    pub fn completion_opcode(&self) -> u32 {
        match self {
            Self::Send | Self::Datagram(_) => IBV_WC_SEND,
            Self::Write => IBV_WC_RDMA_WRITE,
            Self::Read => IBV_WC_RDMA_READ,
            Self::FetchAdd(_) => IBV_WC_FETCH_ADD,
            Self::CompareSwap(..) => IBV_WC_COMP_SWAP,
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub id: u64,
    pub operation: Operation,
    pub address: u64,
    pub key: u32,
    pub len: u64,
    pub immediate: Option<u32>,
    pub is_signalled: bool,
    pub is_solicited: bool,
    pub is_inline: bool,
    /// How many requests the queue pair had taken, with this one.
    pub position: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Obstacle {
    /// Nobody answers.
    Silence,
    NotReady {
        timer: u8,
    },
    NotSpokenTo,
    Failed(ibv_wc_status),
}

pub type Outcome<T = ()> = Result<T, Obstacle>;

#[inline]
pub fn check(condition: bool, status: ibv_wc_status) -> Outcome {
    condition.ok_or(Obstacle::Failed(status))
}

impl Qp {
    #[inline]
    pub(super) fn execute(&self, requester: &mut Requester, request: &Request, sges: &[Sge]) -> Outcome {
        check(
            self.state() == IBV_QPS_RTS && !self.adapter.view.is_dead(self.card.index),
            IBV_WC_WR_FLUSH_ERR,
        )?;
        check(!std::mem::take(&mut requester.is_doomed), IBV_WC_RETRY_EXC_ERR)?;
        let mut local = Pieces::new();
        self.check_locally(requester, request, sges, &mut local)?;
        if let Operation::Datagram(path) = &request.operation {
            return self.send_datagram(requester, request, path, &mut local);
        }
        if requester.speaks_second && !self.shared.has_received.load(Relaxed) {
            return Err(Obstacle::NotSpokenTo);
        }
        let (attr, path) = (&requester.attr, requester.path.as_ref().ok_or(Obstacle::Silence)?);
        let (target, port) = self.reach(requester, path, attr.dest_qp_num).ok_or(Obstacle::Silence)?;
        let responder = &*target.responder;
        if (responder.peer, responder.peer_port, responder.psn) != (self.number, path.from.index, attr.sq_psn)
        {
            return Err(Obstacle::Silence);
        }
        target.note_arrival();
        let outcome =
            if responder.mtu != attr.path_mtu && request.len > 128 << responder.mtu.min(attr.path_mtu) {
                Err(target.refuse(IBV_WC_REM_INV_REQ_ERR))
            } else {
                target.serve(self.adapter, port, request, &local, self.arrival(request, path))
            };
        match outcome {
            Err(obstacle) if self.card.is_iwarp() => Self::end_stream(&target, request, obstacle),
            outcome => outcome,
        }
    }

    #[inline]
    fn check_locally(
        &self,
        requester: &Requester,
        request: &Request,
        sges: &[Sge],
        local: &mut Pieces,
    ) -> Outcome {
        check(request.len <= self.card.max_message_bytes.into(), IBV_WC_LOC_LEN_ERR)?;
        let mut access = 0;
        if request.operation.fetches() {
            check(requester.attr.max_rd_atomic > 0, IBV_WC_LOC_QP_OP_ERR)?;
            check(request.len == 8 || matches!(request.operation, Operation::Read), IBV_WC_LOC_LEN_ERR)?;
            // On iWARP the answer to a read arrives as a write.
            access = if self.card.is_iwarp() { IBV_ACCESS_REMOTE_WRITE } else { IBV_ACCESS_LOCAL_WRITE };
        }
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            local.push(match request.is_inline {
                true => piece(sge.addr, sge.length.into()),
                false => translate(self.adapter.segment, self.pd.number, access, sge, sge.length.into())
                    .ok_or(Obstacle::Failed(IBV_WC_LOC_PROT_ERR))?,
            });
        }
        Ok(())
    }

    /// The queue pair with this number and its port, if a packet on `path` gets there and is taken.
    #[inline]
    fn reach(
        &self,
        requester: &Requester,
        path: &Path,
        number: u32,
    ) -> Option<(Target<'static>, &'static Port)> {
        let view = self.adapter.view;
        let port = path.to.filter(|to| view.is_up(to) && view.is_up(path.from))?;
        let target = Target::lock(view.segment, number)?;
        let responder = &*target.responder;
        let shares_partition = pkeys_match(requester.pkey, responder.pkey);
        let is_addressed = responder.port == port.index && responder.is_datagram == self.is_datagram;
        (is_addressed && shares_partition && target.is_listening()).then_some((target, port))
    }

    /// What the receiver's completion says of the sender.
    #[inline]
    fn arrival(&self, request: &Request, path: &Path) -> Completion {
        Completion {
            byte_len: request.len as u32,
            imm_data: request.immediate.unwrap_or(0),
            flags: if request.immediate.is_some() { IBV_WC_WITH_IMM as u8 } else { 0 },
            opcode: IBV_WC_RECV as u8,
            src_qp: self.number,
            slid: path.from.lid(),
            sl: path.service_level,
            ..Default::default()
        }
    }

    /// A datagram that cannot be delivered is dropped, and its sender is not told.
    fn send_datagram(
        &self,
        requester: &Requester,
        request: &Request,
        path: &Path,
        local: &mut Pieces,
    ) -> Outcome {
        check(request.len <= path.from.mtu.into(), IBV_WC_LOC_LEN_ERR)?;
        let qkey = if request.key & OWN_QKEY == 0 { request.key } else { requester.attr.qkey };
        if let Some((target, _)) = self.reach(requester, path, request.address as u32)
            && target.responder.qkey == qkey
        {
            let header = path.routing_header();
            local.insert(0, piece(header.as_ptr() as u64, GRH_BYTES as u64));
            let mut arrival = self.arrival(request, path);
            arrival.byte_len += GRH_BYTES as u32;
            arrival.flags |= if path.gids.is_some() { IBV_WC_GRH as u8 } else { 0 };
            let _ = target.deliver(self.adapter, local, arrival, request.is_solicited);
        }
        Ok(())
    }

    /// iWARP cannot retry or answer: the target closes the connection, by when a send or write has completed.
    #[cold]
    fn end_stream(target: &Target, request: &Request, obstacle: Obstacle) -> Outcome {
        match obstacle {
            Obstacle::NotReady { .. } => target.halt(Some(IBV_EVENT_QP_FATAL)),
            Obstacle::Failed(_) if !request.operation.fetches() => {}
            _ => return Err(obstacle),
        }
        Ok(())
    }
}
