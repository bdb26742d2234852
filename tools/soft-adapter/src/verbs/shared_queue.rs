//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use btl_verbs_soft_core::shared::{Kind, ReceivePoster, Shape};
use parking_lot::Mutex;

use super::{Context, Pd};
use crate::boundary::*;
use crate::events::Acks;
use crate::memlock::PinnedPages;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;
use crate::transfer::post_receives;

#[repr(C)]
pub struct Srq {
    pub public: Public<ibv_srq>,
    pub context: Arc<Context>,
    pub poster: Mutex<ReceivePoster>,
    pub acks: Arc<Acks>,
    pd: Arc<Pd>,
    raises_limit_events: bool,
    _ring: PinnedPages,
}

impl Object for Srq {
    const KIND: Kind = Kind::Srq;
}

impl Srq {
    pub fn report_limit(&self) {
        let element = ibv_async_event__bindgen_ty_1 { srq: self.public.pointer() };
        if self.raises_limit_events {
            self.context.raise(IBV_EVENT_SRQ_LIMIT_REACHED, element, Some(&self.acks));
        }
    }
}

impl Pd {
    pub fn receive_queue(&self, handle: usize, depth: u32, max_sge: u32) -> Result<ReceivePoster> {
        let adapter = self.context.adapter;
        let shape = Shape { owner: adapter.key, handle, pd: self.number, depth, max_sge };
        ReceivePoster::new(adapter.segment, shape).ok_or(libc::ENOMEM)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_srq(pd: Handle<Pd>, init: &mut ibv_srq_init_attr) -> *mut ibv_srq {
    or_null(|| {
        let pd = pd.get()?;
        let (context, card) = (pd.context.clone(), pd.context.card);
        context.enter("ibv_create_srq")?;
        require(card.srq, libc::EOPNOTSUPP)?;
        valid((1..=card.limits.max_srq_wr).contains(&init.attr.max_wr))?;
        valid(init.attr.max_sge <= card.limits.max_sge)?;
        init.attr.max_sge = init.attr.max_sge.max(1);
        let ring = context.adapter.pin_ring(&card.driver.srq, init.attr.max_wr)?;
        let raises_limit_events = init.attr.srq_limit > 0 || !card.driver.srq_limit_needs_initial;
        let public = Public::new(ibv_srq {
            context: context.public.pointer(),
            srq_context: init.srq_context,
            pd: pd.public.pointer(),
            ..Default::default()
        });
        let srq = pd.context.adapter.create(Some(card), [address_of(&pd)], |address| {
            let poster = Mutex::new(pd.receive_queue(address, init.attr.max_wr, init.attr.max_sge)?);
            Ok(Srq {
                public,
                context,
                poster,
                acks: Arc::default(),
                pd: pd.clone(),
                raises_limit_events,
                _ring: ring,
            })
        })?;
        Ok(srq.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_modify_srq(srq: Handle<Srq>, attr: &ibv_srq_attr, mask: u32) -> c_int {
    or_errno(|| {
        let srq = srq.get()?;
        srq.context.enter("ibv_modify_srq")?;
        // The card does not claim `IBV_DEVICE_SRQ_RESIZE`.
        valid(mask & !IBV_SRQ_LIMIT == 0)?;
        if mask == IBV_SRQ_LIMIT {
            let poster = srq.poster.lock();
            valid(attr.srq_limit <= poster.shape.depth)?;
            *poster.receives().limit() = attr.srq_limit;
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_query_srq(srq: Handle<Srq>, attr: Out<ibv_srq_attr>) -> c_int {
    or_errno(|| {
        let srq = srq.get()?;
        srq.context.enter("ibv_query_srq")?;
        let poster = srq.poster.lock();
        let srq_limit = *poster.receives().limit();
        attr.write(ibv_srq_attr { max_wr: poster.shape.depth, max_sge: poster.shape.max_sge, srq_limit });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_srq(srq: Handle<Srq>) -> c_int {
    or_errno(|| {
        srq.get()?.context.admit("ibv_destroy_srq")?;
        let srq = srq.remove()?;
        srq.context.retire(&srq.acks, "ibv_destroy_srq");
        Ok(())
    })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours, with the manual's arguments.
    unsafe {
        let srq = &*srq.cast::<Srq>();
        let poster = srq.context.admit("ibv_post_srq_recv").map(|()| &srq.poster);
        post_receives(srq.context.adapter, poster, first, bad)
    }
}

/// For a device with `has_post_quirks`.
pub unsafe extern "C" fn post_srq_recv_with_quirks(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours, with the manual's arguments.
    unsafe { (*srq.cast::<Srq>()).pd.run_post(|| post_srq_recv(srq, first, bad)) }
}
