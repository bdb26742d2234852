//! Queue pairs: their creation, failure and end.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use btl_verbs_soft_core::fabric::Card;
use btl_verbs_soft_core::shared::{Kind, Message, QueuePair, ReceivePoster, Responder};
use libc::{ENOMEM, EOPNOTSUPP};
use parking_lot::Mutex;

use super::{Context, Cq, Pd, Srq};
use crate::adapter::Adapter;
use crate::boundary::*;
use crate::events::Acks;
use crate::memlock::PinnedPages;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;
use crate::transfer::{Requester, Target};

#[repr(C)]
pub struct Qp {
    pub public: Public<ibv_qp>,
    pub adapter: &'static Adapter,
    pub card: &'static Card,
    pub number: u32,
    /// Another queue pair's once the requester is marked as destroyed.
    pub shared: &'static QueuePair,
    pub is_datagram: bool,
    pub signals_all: bool,
    pub cap: ibv_qp_cap,
    pub pd: Arc<Pd>,
    pub send_cq: Arc<Cq>,
    /// Taken before `poster` and before any lock in shared memory.
    pub requester: Mutex<Requester>,
    /// `None` with a shared receive queue.
    pub poster: Option<Mutex<ReceivePoster>>,
    pub acks: Arc<Acks>,
    recv_cq: Arc<Cq>,
    srq: Option<Arc<Srq>>,
    _rings: [PinnedPages; 2],
}

impl Object for Qp {
    const KIND: Kind = Kind::Qp;
}

fn check(card: &Card, init: &ibv_qp_init_attr) -> Result {
    require(init.qp_type == IBV_QPT_RC || init.qp_type == IBV_QPT_UD && card.ud, EOPNOTSUPP)?;
    let (cap, limits) = (&init.cap, &card.limits);
    valid(cap.max_send_wr <= limits.max_qp_wr && cap.max_send_sge <= limits.max_sge)?;
    valid(cap.max_inline_data <= limits.max_inline_data)?;
    valid(!init.srq.is_null() || cap.max_recv_wr <= limits.max_qp_wr && cap.max_recv_sge <= limits.max_sge)?;
    valid(!init.send_cq.is_null() && !init.recv_cq.is_null())
}

impl Qp {
    /// It gets exactly the depths that were asked for, so that a program cannot lean on rounding.
    pub fn new(pd: Arc<Pd>, init: &mut ibv_qp_init_attr) -> Result<Arc<Self>> {
        let context = pd.context.clone();
        let (adapter, card) = (context.adapter, context.card);
        check(card, init)?;
        let send_cq = Handle::<Cq>::of(init.send_cq).get()?;
        let recv_cq = Handle::<Cq>::of(init.recv_cq).get()?;
        let srq = Handle::<Srq>::of(init.srq).get_unless_null()?;
        let is_ours = |other: &Arc<Context>| Arc::ptr_eq(other, &context);
        valid(is_ours(&send_cq.context) && is_ours(&recv_cq.context))?;
        valid(srq.as_ref().is_none_or(|srq| is_ours(&srq.context)))?;
        if srq.is_some() {
            (init.cap.max_recv_wr, init.cap.max_recv_sge) = (0, 0);
        }
        let (max_inline_data, send_queue) = card.driver.size_send_queue(init.cap.max_inline_data);
        let rings = [
            adapter.pin_ring(&send_queue, init.cap.max_send_wr)?,
            adapter.pin_ring(&card.driver.receive_queue, init.cap.max_recv_wr)?,
        ];
        init.cap.max_inline_data = max_inline_data;

        let parents = [address_of(&pd), address_of(&send_cq), address_of(&recv_cq), init.srq as usize];
        let qp = adapter.create(Some(card), parents, |address| {
            let own_queue = || pd.receive_queue(address, init.cap.max_recv_wr, init.cap.max_recv_sge);
            let poster = srq.is_none().then(own_queue).transpose()?.map(Mutex::new);
            let receives = poster.as_ref().or(srq.as_ref().map(|srq| &srq.poster)).map(|p| p.lock().block());
            let is_datagram = init.qp_type == IBV_QPT_UD;
            let claimed = adapter.segment.queue_pairs.claim(adapter.key, |shared, number| {
                shared.state.store(IBV_QPS_RESET, Release);
                shared.has_received.store(false, Relaxed);
                shared.retired.0.store(0, Relaxed);
                *shared.responder.lock() = Responder {
                    number,
                    owner: adapter.key,
                    pd: pd.number,
                    is_datagram,
                    uses_srq: srq.is_some(),
                    receives: receives.unwrap_or_default(),
                    completions: recv_cq.block,
                    ..Default::default()
                };
            });
            let (number, shared) = claimed.ok_or(ENOMEM)?;
            let public = Public::new(ibv_qp {
                context: context.public.pointer(),
                qp_context: init.qp_context,
                pd: pd.public.pointer(),
                send_cq: init.send_cq,
                recv_cq: init.recv_cq,
                srq: init.srq,
                qp_num: number,
                state: IBV_QPS_RESET,
                qp_type: init.qp_type,
                ..Default::default()
            });
            Ok(Self {
                public,
                adapter,
                card,
                number,
                shared,
                is_datagram,
                signals_all: init.sq_sig_all != 0,
                cap: init.cap,
                pd,
                send_cq,
                requester: Mutex::default(),
                poster,
                acks: Arc::default(),
                recv_cq,
                srq,
                _rings: rings,
            })
        })?;
        adapter.queue_pairs.lock().insert(qp.number, Arc::downgrade(&qp));
        Ok(qp)
    }

    #[inline]
    pub fn state(&self) -> ibv_qp_state {
        self.shared.state.load(Acquire)
    }

    pub fn uses_srq(&self) -> bool {
        self.srq.is_some()
    }

    /// `None` once it is destroyed.
    pub fn as_target(&self) -> Option<Target<'static>> {
        Target::lock(self.adapter.segment, self.number)
    }

    pub fn raise(&self, event: u32) {
        let element = ibv_async_event__bindgen_ty_1 { qp: self.public.pointer() };
        self.pd.context.raise(event, element, Some(&self.acks));
    }

    /// Moves it to the error state.
    pub fn halt(&self) {
        self.as_target().inspect(|target| target.halt(None));
        self.flush();
    }

    /// If it is in the error state, completes all that is posted.
    pub fn flush(&self) {
        self.advance(&mut self.requester.lock());
        // Whoever posts a receive after this lock sees the state, and flushes it.
        let _poster = self.poster.as_ref().map(Mutex::lock);
        self.as_target().inspect(Target::flush_if_halted);
    }

    pub fn destroy(handle: Handle<Self>) -> Result {
        let qp = handle.remove()?;
        if qp.card.is_iwarp() && qp.card.driver.destroy_qp_waits_for_id {
            qp.adapter.wait_until_detached(qp.number);
        }
        qp.requester.lock().destroy();
        qp.adapter.queue_pairs.lock().remove(&qp.number);
        qp.adapter.segment.release_queue_pair(qp.number);
        if qp.card.is_iwarp() {
            qp.adapter.tell_self(Message::QpFailed { qp: qp.number });
        }
        qp.pd.context.retire(&qp.acks, "ibv_destroy_qp");
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_qp(pd: Handle<Pd>, init: &mut ibv_qp_init_attr) -> *mut ibv_qp {
    or_null(|| {
        let pd = pd.get()?;
        pd.context.enter("ibv_create_qp")?;
        Ok(Qp::new(pd, init)?.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_qp(qp: Handle<Qp>) -> c_int {
    or_errno(|| {
        qp.get()?.pd.context.admit("ibv_destroy_qp")?;
        Qp::destroy(qp)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp(
    qp: Handle<Qp>,
    attr: Out<ibv_qp_attr>,
    _: c_int,
    init: Out<ibv_qp_init_attr>,
) -> c_int {
    or_errno(|| {
        let qp = qp.get()?;
        qp.pd.context.enter("ibv_query_qp")?;
        let state = qp.state();
        attr.write(ibv_qp_attr {
            qp_state: state,
            cur_qp_state: state,
            cap: qp.cap,
            ..qp.requester.lock().attr
        });
        qp.public.update(|public| public.state = state);
        let ibv_qp { qp_context, srq, qp_type, .. } = qp.public.get();
        init.write(ibv_qp_init_attr {
            qp_context,
            send_cq: qp.send_cq.public.pointer().cast(),
            recv_cq: qp.recv_cq.public.pointer().cast(),
            srq,
            cap: qp.cap,
            qp_type,
            sq_sig_all: qp.signals_all.into(),
        });
        Ok(())
    })
}

/// Only the last byte of a write is ordered, which is less than this call promises.
#[unsafe(no_mangle)]
extern "C" fn ibv_query_qp_data_in_order(_: Handle<Qp>, _: u32, _: u32) -> c_int {
    0
}
