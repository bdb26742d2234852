//! The send queue: order, depth, retries and completions.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};

use btl_verbs_soft_core::shared::{Completion, Counter, Sge};

use super::copy::{gather, piece};
use super::request::{Obstacle, Request};
use crate::boundary::{Result, require};
use crate::sys::*;
use crate::verbs::{Path, Qp};

/// Retries come sooner than a card's, at growing intervals, but give up when a card's would.
const RETRY_INTERVALS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(10));
/// iWARP has no retry count. This stands for TCP giving up.
const STREAM_PATIENCE: Duration = Duration::from_secs(8);
const RNR_FOR_EVER: u8 = 7;

struct Waiting {
    request: Request,
    sges: Vec<Sge>,
    /// What `sges` points to, if the request is inline.
    _bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Requester {
    pub attr: ibv_qp_attr,
    pub path: Option<Path>,
    pub pkey: u16,
    /// The accepting side of an iWARP connection may not send before it has received.
    pub speaks_second: bool,
    /// A fault fails the next request.
    pub is_doomed: bool,
    is_destroyed: bool,
    posted: u32,
    waiting: VecDeque<Waiting>,
    /// What has kept back the oldest request, and since when.
    stall: Option<(Obstacle, Instant)>,
    /// How many timers are set. Requests go on when the last one fires.
    holds: u32,
}

impl Requester {
    /// Forgets the attributes and requests, and returns how many were ever posted.
    pub fn reset(&mut self) -> u32 {
        *self = Self { posted: self.posted, holds: self.holds, ..Self::default() };
        self.posted
    }

    pub fn destroy(&mut self) {
        self.reset();
        self.is_destroyed = true;
    }
}

/// The table of `min_rnr_timer` in `ibv_modify_qp(3)`: steps of 10 us, growing by a half and a third in turn.
fn rnr_delay(code: u8) -> Duration {
    let tens = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens)
}

impl Qp {
    #[inline]
    pub(super) fn submit(&self, requester: &mut Requester, request: &mut Request, sges: &[Sge]) -> Result {
        let outstanding = requester.posted.wrapping_sub(self.shared.retired.0.load(Acquire));
        require(outstanding < self.cap.max_send_wr, libc::ENOMEM)?;
        requester.posted = requester.posted.wrapping_add(1);
        request.position = requester.posted;
        if requester.holds > 0 || !requester.waiting.is_empty() || !self.attempt(requester, request, sges) {
            Self::enqueue(requester, request, sges);
            self.advance(requester);
        }
        Ok(())
    }

    #[cold]
    fn enqueue(requester: &mut Requester, request: &Request, sges: &[Sge]) {
        let (mut sges, mut bytes) = (sges.to_vec(), Vec::new());
        if request.is_inline {
            bytes.resize(request.len as usize, 0);
            let pieces =
                sges.iter().filter(|sge| sge.length > 0).map(|sge| piece(sge.addr, sge.length.into()));
            // SAFETY: the program lent these bytes for the call, and `len` is their sum.
            unsafe { gather(&Vec::from_iter(pieces), bytes.as_mut_ptr()) };
            sges = vec![Sge { addr: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: 0 }];
        }
        requester.waiting.push_back(Waiting { request: request.clone(), sges, _bytes: bytes });
    }

    /// Carries out waiting requests, or flushes them, as far as that is possible now.
    pub fn advance(&self, requester: &mut Requester) {
        while !requester.is_destroyed
            && (requester.holds == 0 || self.state() == IBV_QPS_ERR)
            && let Some(oldest) = requester.waiting.pop_front()
        {
            if !self.attempt(requester, &oldest.request, &oldest.sges) {
                return requester.waiting.push_front(oldest);
            }
        }
    }

    pub(super) fn hold(&self, requester: &mut Requester, delay: Duration) {
        requester.holds += 1;
        let (adapter, number) = (self.adapter, self.number);
        adapter.later(delay, move || {
            if let Some(qp) = adapter.queue_pair(number) {
                let mut requester = qp.requester.lock();
                requester.holds = requester.holds.saturating_sub(1);
                qp.advance(&mut requester);
            }
        });
    }

    /// Returns false if the request must wait, for which a timer is then set.
    #[inline]
    fn attempt(&self, requester: &mut Requester, request: &Request, sges: &[Sge]) -> bool {
        let status = match self.execute(requester, request, sges) {
            Ok(()) => IBV_WC_SUCCESS,
            Err(obstacle) => match self.face(requester, obstacle) {
                Some(status) => status,
                None => return false,
            },
        };
        requester.stall = None;
        if status != IBV_WC_SUCCESS {
            self.fail(request, status);
        } else if request.is_signalled {
            self.complete(request, status);
        }
        true
    }

    #[inline]
    fn complete(&self, request: &Request, status: u32) {
        self.send_cq.push(Completion {
            wr_id: request.id,
            byte_len: request.len as u32,
            qp: self.number,
            posted: request.position,
            status: status as u8,
            opcode: request.operation.completion_opcode() as u8,
            is_send: true,
            ..Default::default()
        });
    }

    /// Whoever polls the failure must find the error state, and the flushed receives only behind it.
    #[cold]
    fn fail(&self, request: &Request, status: u32) {
        if let Some(target) = self.as_target() {
            target.halt_after(None, || self.complete(request, status));
        }
    }

    /// The status with which the request ends, or `None` if it is to be tried again.
    #[cold]
    fn face(&self, requester: &mut Requester, obstacle: Obstacle) -> Option<u32> {
        let attr = &requester.attr;
        let (patience, status) = match obstacle {
            Obstacle::Failed(status) => return Some(status),
            Obstacle::NotSpokenTo => (None, IBV_WC_RETRY_EXC_ERR),
            Obstacle::Silence if self.card.is_iwarp() => (Some(STREAM_PATIENCE), IBV_WC_RETRY_EXC_ERR),
            Obstacle::Silence => {
                let each = Duration::from_nanos(4096 << attr.timeout);
                ((attr.timeout != 0).then(|| each * (u32::from(attr.retry_cnt) + 1)), IBV_WC_RETRY_EXC_ERR)
            }
            Obstacle::NotReady { timer } => {
                let patience =
                    (attr.rnr_retry != RNR_FOR_EVER).then(|| rnr_delay(timer) * attr.rnr_retry.into());
                (patience, IBV_WC_RNR_RETRY_EXC_ERR)
            }
        };
        let since = match requester.stall {
            Some((earlier, since)) if earlier == obstacle => since,
            _ => {
                let is_not_ready = matches!(obstacle, Obstacle::NotReady { .. });
                self.adapter.count(Counter::ReceiverNotReady, is_not_ready.into());
                requester.stall.insert((obstacle, Instant::now())).1
            }
        };
        let waited = since.elapsed();
        if patience.is_some_and(|patience| waited >= patience) {
            return Some(status);
        }
        self.hold(requester, waited.clamp(RETRY_INTERVALS.0, RETRY_INTERVALS.1));
        None
    }
}
