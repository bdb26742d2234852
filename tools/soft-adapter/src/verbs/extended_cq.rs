//! `ibv_create_cq_ex`, and the calls that poll its queues one completion at a time.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use btl_verbs_soft_core::fabric::ExtendedCq;
use btl_verbs_soft_core::shared::Counter;
use libc::EOPNOTSUPP;
use parking_lot::Mutex;

use super::completion::poll_cq;
use super::{Context, Cq, Pd};
use crate::boundary::*;
use crate::objects::Handle;
use crate::sys::*;

/// The state between `ibv_start_poll` and `ibv_end_poll`.
#[derive(Default)]
pub struct PollBatch {
    is_single_threaded: bool,
    is_open: AtomicBool,
    current: Mutex<ibv_wc>,
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    init: *mut ibv_cq_init_attr_ex,
) -> *mut ibv_cq_ex {
    // SAFETY: the caller keeps to the manual.
    let init = unsafe { &*init };
    or_null(|| {
        let context = Handle::<Context>::of(context).get()?;
        let takes_domain = context.card.driver.extended_cq == ExtendedCq::WithParentDomain;
        let supported = IBV_CQ_INIT_ATTR_MASK_FLAGS | if takes_domain { IBV_CQ_INIT_ATTR_MASK_PD } else { 0 };
        let flags = if init.comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS == 0 { 0 } else { init.flags };
        require(
            init.comp_mask & !supported == 0 && flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED == 0,
            EOPNOTSUPP,
        )?;
        require(init.wc_flags & !u64::from(IBV_WC_STANDARD_FLAGS) == 0, EOPNOTSUPP)?;
        let has_domain = init.comp_mask & IBV_CQ_INIT_ATTR_MASK_PD != 0;
        let domain = has_domain.then(|| Handle::<Pd>::of(init.parent_domain).get()).transpose()?;
        valid(domain.as_ref().is_none_or(|domain| domain.is_parent_domain))?;
        let is_single_threaded = flags != 0;
        let cq = Cq::create(context, init, domain, PollBatch { is_single_threaded, ..Default::default() })?;
        cq.public.update(fill_poll_calls);
        cq.context.adapter.count(Counter::SingleThreadedCqs, is_single_threaded.into());
        Ok(cq.public.pointer())
    })
}

fn fill_poll_calls(public: &mut ibv_cq_ex) {
    macro_rules! fill_readers {
        ($($call:ident -> $result:ty = $($field:ident).+;)*) => {$(
            #[allow(clippy::useless_conversion, reason = "only some fields are narrower than their result")]
            unsafe extern "C" fn $call(cq: *mut ibv_cq_ex) -> $result {
                // SAFETY: the call came through the table of a live queue of ours; any bytes are valid in the union.
                unsafe { (*cq.cast::<Cq>()).batch.current.lock().$($field).+.into() }
            }
            public.$call = Some($call);
        )*};
    }
    public.start_poll = Some(start_poll);
    public.next_poll = Some(next_poll);
    public.end_poll = Some(end_poll);
    fill_readers! {
        read_opcode -> u32 = opcode;
        read_vendor_err -> u32 = vendor_err;
        read_byte_len -> u32 = byte_len;
        read_imm_data -> u32 = __bindgen_anon_1.imm_data;
        read_qp_num -> u32 = qp_num;
        read_src_qp -> u32 = src_qp;
        read_wc_flags -> u32 = wc_flags;
        read_slid -> u32 = slid;
        read_sl -> u8 = sl;
        read_dlid_path_bits -> u8 = dlid_path_bits;
    }
}

unsafe extern "C" fn start_poll(public: *mut ibv_cq_ex, _: *mut ibv_poll_cq_attr) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours.
    let cq = unsafe { &*public.cast::<Cq>() };
    while cq.batch.is_open.compare_exchange(false, true, Acquire, Relaxed).is_err() {
        if cq.batch.is_single_threaded {
            cq.context.adapter.misuse(format_args!("two polls overlap on a single-threaded CQ"));
            return libc::EBUSY;
        }
        std::thread::yield_now();
    }
    // SAFETY: as above.
    let status = unsafe { next_poll(public) };
    if status != 0 {
        cq.batch.is_open.store(false, Release);
    }
    status
}

unsafe extern "C" fn next_poll(public: *mut ibv_cq_ex) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours.
    let cq = unsafe { &*public.cast::<Cq>() };
    let mut current = cq.batch.current.lock();
    // SAFETY: as above, and `current` has room for one completion.
    let count = unsafe { poll_cq(public.cast(), 1, &mut *current) };
    cq.public.update(|public| (public.wr_id, public.status) = (current.wr_id, current.status));
    match count {
        1 => 0,
        0 => libc::ENOENT,
        negated_errno => -negated_errno,
    }
}

unsafe extern "C" fn end_poll(public: *mut ibv_cq_ex) {
    // SAFETY: the call came through the table of a live queue of ours.
    unsafe { &*public.cast::<Cq>() }.batch.is_open.store(false, Release);
}
