//! The responder's side of a request, done by whichever process holds its lock.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use btl_verbs_soft_core::fabric::Port;
use btl_verbs_soft_core::shared::{
    Completion, CompletionQueue, Guard, Message, QueuePair, Receives, Responder, Segment,
};
use libc::iovec;

use super::copy::{CopyError, Direction, Pieces, copy, gather, piece, translate};
use super::request::{Obstacle, Operation, Outcome, Request};
use crate::adapter::Adapter;
use crate::sys::*;

/// A queue pair of any process, which cannot be destroyed or change its state meanwhile.
pub struct Target<'a> {
    segment: &'a Segment,
    shared: &'a QueuePair,
    pub responder: Guard<'a, Responder>,
}

impl<'a> Target<'a> {
    #[inline]
    pub fn lock(segment: &'a Segment, number: u32) -> Option<Self> {
        let shared = segment.queue_pairs.get(number)?;
        let responder = shared.responder.lock();
        (responder.number == number).then_some(Self { segment, shared, responder })
    }

    #[inline]
    fn state(&self) -> ibv_qp_state {
        self.shared.state.load(Acquire)
    }

    #[inline]
    fn receives(&self) -> Receives<'_> {
        // SAFETY: the queue exists while the responder is locked and has its number.
        unsafe { Receives::lock(self.segment, self.responder.receives) }
    }

    #[inline]
    fn completions(&self) -> &CompletionQueue {
        // SAFETY: the queue exists while the responder is locked and has its number.
        unsafe { CompletionQueue::at(self.segment, self.responder.completions) }
    }

    fn raise(&self, event: u32) {
        self.segment.send(self.responder.owner, Message::QpEvent { qp: self.responder.number, event });
    }

    #[inline]
    pub(super) fn is_listening(&self) -> bool {
        matches!(self.state(), IBV_QPS_RTR | IBV_QPS_RTS)
            && self.segment.processes.get(self.responder.owner).is_some_and(|owner| !owner.is_dead())
    }

    #[inline]
    pub(super) fn note_arrival(&self) {
        if !self.shared.has_received.load(Relaxed) {
            self.shared.has_received.store(true, Relaxed);
            if self.state() == IBV_QPS_RTR {
                self.raise(IBV_EVENT_COMM_EST);
            }
        }
    }

    /// Enters the error state. The owner is told, and flushes the send queue.
    pub fn halt(&self, event: Option<u32>) {
        self.halt_after(event, || {});
    }

    /// `report` runs in the error state, before anything is flushed.
    #[cold]
    pub(super) fn halt_after(&self, event: Option<u32>, report: impl FnOnce()) {
        let was_running = self.shared.state.swap(IBV_QPS_ERR, Release) != IBV_QPS_ERR;
        report();
        if was_running {
            event.inspect(|&event| self.raise(event));
            self.flush_if_halted();
            if self.responder.uses_srq {
                self.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
            }
            self.segment.send(self.responder.owner, Message::QpFailed { qp: self.responder.number });
        }
    }

    pub fn flush_if_halted(&self) {
        if self.state() == IBV_QPS_ERR {
            self.drain(|id| self.fail_receive(id, IBV_WC_WR_FLUSH_ERR));
        }
    }

    pub fn discard_receives(&self) {
        self.drain(drop);
    }

    /// The buffers of a shared queue are not this queue pair's, and stay.
    fn drain(&self, mut each: impl FnMut(u64)) {
        let mut receives = self.receives();
        while !self.responder.uses_srq
            && let Some((id, _)) = receives.peek()
        {
            receives.consume();
            each(id);
        }
    }

    fn fail_receive(&self, wr_id: u64, status: u32) {
        let completion =
            Completion { wr_id, status: status as u8, qp: self.responder.number, ..Default::default() };
        self.completions().push(self.segment, completion, false);
    }

    /// Fails both sides, for a request that used no receive.
    #[cold]
    pub(super) fn refuse(&self, status: u32) -> Obstacle {
        self.halt(Some(if status == IBV_WC_REM_ACCESS_ERR {
            IBV_EVENT_QP_ACCESS_ERR
        } else {
            IBV_EVENT_QP_REQ_ERR
        }));
        Obstacle::Failed(status)
    }

    /// Fails both sides, for a receive that cannot take its message.
    #[cold]
    fn refuse_receive(&self, id: u64, status: u32) -> Obstacle {
        self.halt_after(None, || self.fail_receive(id, status));
        Obstacle::Failed(if status == IBV_WC_LOC_LEN_ERR {
            IBV_WC_REM_INV_REQ_ERR
        } else {
            IBV_WC_REM_OP_ERR
        })
    }

    fn not_ready(&self) -> Obstacle {
        Obstacle::NotReady { timer: self.responder.min_rnr_timer }
    }

    #[inline]
    pub(super) fn serve(
        &self,
        adapter: &Adapter,
        port: &Port,
        request: &Request,
        local: &[iovec],
        arrival: Completion,
    ) -> Outcome {
        match request.operation {
            Operation::Send | Operation::Datagram(_) => {
                self.deliver(adapter, local, arrival, request.is_solicited)
            }
            Operation::Write => self.write(adapter, request, local, arrival),
            Operation::Read => self.access(request, IBV_ACCESS_REMOTE_READ, |address| {
                self.copy(adapter, Direction::Read, local, &[piece(address, request.len)])
            }),
            Operation::FetchAdd(addend) => {
                self.update(adapter, port, request, local, |old| old.wrapping_add(addend))
            }
            Operation::CompareSwap(expected, new) => {
                self.update(adapter, port, request, local, |old| if old == expected { new } else { old })
            }
        }
    }

    /// Puts a message into the oldest receive.
    #[inline]
    pub(super) fn deliver(
        &self,
        adapter: &Adapter,
        local: &[iovec],
        mut arrival: Completion,
        solicited: bool,
    ) -> Outcome {
        let (mut remote, mut key) = (Pieces::new(), 0);
        let (mut left, mut status) = (u64::from(arrival.byte_len), IBV_WC_LOC_LEN_ERR);
        let mut receives = self.receives();
        let pd = receives.pd();
        let (id, sges) = receives.peek().ok_or_else(|| self.not_ready())?;
        for sge in sges.iter().filter(|sge| sge.length > 0) {
            let len = left.min(sge.length.into());
            if len == 0 {
                break;
            }
            let Some(piece) = translate(self.segment, pd, IBV_ACCESS_LOCAL_WRITE, sge, len) else {
                status = IBV_WC_LOC_PROT_ERR;
                break;
            };
            remote.push(piece);
            (left, key) = (left - len, sge.lkey);
        }
        receives.consume();
        drop(receives);
        if left > 0 {
            return Err(self.refuse_receive(id, status));
        }

        (arrival.wr_id, arrival.qp) = (id, self.responder.number);
        if let [only] = remote[..] {
            let staged = Completion { buffer: only.iov_base as u64, lkey: key, ..arrival };
            // SAFETY: the pieces were checked against their regions, and `byte_len` is their sum.
            let fill = |to| unsafe { gather(local, to) };
            if self.completions().push_staged(self.segment, staged, solicited, fill) {
                return Ok(());
            }
        }
        if !remote.is_empty() {
            let copied = self.copy(adapter, Direction::Write, local, &remote);
            copied.inspect_err(|_| _ = self.refuse_receive(id, IBV_WC_LOC_PROT_ERR))?;
        }
        self.completions().push(self.segment, arrival, solicited);
        Ok(())
    }

    fn write(&self, adapter: &Adapter, request: &Request, local: &[iovec], arrival: Completion) -> Outcome {
        let place = || {
            self.access(request, IBV_ACCESS_REMOTE_WRITE, |address| {
                // Programs poll on the last byte, so it is written last.
                let last = request.len - 1;
                self.copy(adapter, Direction::Write, local, &[piece(address, last), piece(address + last, 1)])
            })
        };
        if request.immediate.is_none() {
            return place();
        }
        self.receives().peek().ok_or_else(|| self.not_ready())?;
        place()?;
        // Another queue pair may have emptied a shared queue meanwhile; the write is then repeated.
        let mut receives = self.receives();
        let (wr_id, _) = receives.peek().ok_or_else(|| self.not_ready())?;
        receives.consume();
        let (qp, opcode) = (self.responder.number, IBV_WC_RECV_RDMA_WITH_IMM as u8);
        self.completions().push(
            self.segment,
            Completion { wr_id, qp, opcode, ..arrival },
            request.is_solicited,
        );
        Ok(())
    }

    /// Atomic against others on the same card, but not against a CPU or another card.
    fn update(
        &self,
        adapter: &Adapter,
        port: &Port,
        request: &Request,
        local: &[iovec],
        change: impl FnOnce(u64) -> u64,
    ) -> Outcome {
        if !request.address.is_multiple_of(8) || !adapter.view.fabric.cards[port.card].atomics {
            return Err(self.refuse(IBV_WC_REM_INV_REQ_ERR));
        }
        self.access(request, IBV_ACCESS_REMOTE_ATOMIC, |address| {
            let (remote, mut old) = ([piece(address, 8)], 0u64);
            let card = self.segment.cards[port.card].atomics.lock();
            self.copy(adapter, Direction::Read, &[piece(&raw mut old as u64, 8)], &remote)?;
            let new = change(old);
            if new != old {
                self.copy(adapter, Direction::Write, &[piece(&raw const new as u64, 8)], &remote)?;
            }
            drop(card);
            let places =
                local.iter().flat_map(|p| (0..p.iov_len).map(|at| p.iov_base.cast::<u8>().wrapping_add(at)));
            // SAFETY: the pieces were checked against regions that allow writing.
            places.zip(old.to_ne_bytes()).for_each(|(place, byte)| unsafe { place.write(byte) });
            Ok(())
        })
    }

    /// Gives `work` the owner's address of the request's range, if both the pair and the key allow it.
    fn access(&self, request: &Request, right: u32, work: impl FnOnce(u64) -> Outcome) -> Outcome {
        if self.responder.access & right == 0 || request.operation.fetches() && self.responder.max_reads == 0
        {
            return Err(self.refuse(IBV_WC_REM_INV_REQ_ERR));
        }
        if request.len == 0 {
            return Ok(());
        }
        let regions = &self.segment.regions;
        let _in_use = regions.get(request.key).map(|region| region.in_use.lock());
        let region = regions.get(request.key);
        let address =
            region.and_then(|r| r.translate(self.responder.pd, right, request.address, request.len));
        work(address.ok_or_else(|| self.refuse(IBV_WC_REM_ACCESS_ERR))?)
    }

    fn copy(&self, adapter: &Adapter, direction: Direction, local: &[iovec], remote: &[iovec]) -> Outcome {
        let owner = self.segment.processes.get(self.responder.owner).ok_or(Obstacle::Silence)?;
        let pid = owner.pid.load(Relaxed);
        copy(direction, pid, local, remote).map_err(|error| match error {
            CopyError::ProcessGone => Obstacle::Silence,
            CopyError::Unmapped => {
                adapter.misuse(format_args!(
                    "a transfer with pid {pid} used registered memory that is unmapped"
                ));
                Obstacle::Failed(IBV_WC_REM_OP_ERR)
            }
        })
    }
}
