//! Completion queues and their channels.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

use btl_verbs_soft_core::shared::{
    Armed, Block, Completion, CompletionQueue, CompletionReader, Counter, Kind, Segment,
};
use parking_lot::Mutex;

use super::extended_cq::PollBatch;
use super::{Context, Pd};
use crate::boundary::*;
use crate::events::{Acks, Events};
use crate::memlock::PinnedPages;
use crate::objects::{Handle, Object, address_of};
use crate::sys::*;

#[repr(C)]
struct Channel {
    public: Public<ibv_comp_channel>,
    context: Arc<Context>,
    /// The addresses of the queues that have fired.
    events: Events<usize>,
}

impl Object for Channel {
    const KIND: Kind = Kind::CompChannel;
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_comp_channel(context: Handle<Context>) -> *mut ibv_comp_channel {
    or_null(|| {
        let context = context.get()?;
        context.enter("ibv_create_comp_channel")?;
        let events = Events::new()?;
        let public =
            ibv_comp_channel { context: context.public.pointer(), fd: events.descriptor(), refcnt: 0 };
        let (adapter, parent) = (context.adapter, address_of(&context));
        let channel = Channel { public: Public::new(public), context, events };
        Ok(adapter.create(None, [parent], |_| Ok(channel))?.public.pointer())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_comp_channel(channel: Handle<Channel>) -> c_int {
    or_errno(|| {
        channel.get()?.context.admit("ibv_destroy_comp_channel")?;
        channel.remove().map(|channel| channel.events.close(channel.public.get().fd))
    })
}

#[repr(C)]
pub struct Cq {
    /// It starts with the fields of `ibv_cq`.
    pub public: Public<ibv_cq_ex>,
    pub context: Arc<Context>,
    pub block: Block,
    /// Of both completion events and asynchronous ones.
    pub acks: Arc<Acks>,
    channel: Option<Arc<Channel>>,
    reader: Mutex<CompletionReader>,
    ring: Mutex<PinnedPages>,
    pub(super) batch: PollBatch,
}

impl Object for Cq {
    const KIND: Kind = Kind::Cq;
}

impl Cq {
    /// Reads only those fields of `init` that `ibv_create_cq` has too.
    pub(super) fn create(
        context: Arc<Context>,
        init: &ibv_cq_init_attr_ex,
        parent_domain: Option<Arc<Pd>>,
        batch: PollBatch,
    ) -> Result<Arc<Self>> {
        let (adapter, channel) = (context.adapter, Handle::<Channel>::of(init.channel).get_unless_null()?);
        context.enter("ibv_create_cq")?;
        valid(
            init.comp_vector == 0
                && channel.as_ref().is_none_or(|channel| Arc::ptr_eq(&channel.context, &context)),
        )?;
        let (depth, ring) = allocate_ring(&context, init.cqe)?;
        let public = Public::new(ibv_cq_ex {
            context: context.public.pointer(),
            channel: init.channel,
            cq_context: init.cq_context,
            cqe: depth as c_int,
            ..Default::default()
        });
        let parents =
            [address_of(&context), init.channel as usize, parent_domain.as_ref().map_or(0, address_of)];
        adapter.create(Some(context.card), parents, |address| {
            let reader =
                CompletionReader::new(adapter.segment, adapter.key, address, depth).ok_or(libc::ENOMEM)?;
            let (block, reader, ring) = (reader.block(), Mutex::new(reader), Mutex::new(ring));
            Ok(Self { public, context, block, acks: Arc::default(), channel, reader, ring, batch })
        })
    }

    #[inline]
    pub fn push(&self, completion: Completion) {
        let segment = self.context.adapter.segment;
        // SAFETY: `self` holds the reader.
        unsafe { CompletionQueue::at(segment, self.block) }.push(segment, completion, false);
    }

    pub fn notify(&self) {
        if let Some(channel) = &self.channel {
            channel.events.push(self.public.pointer() as usize, Some(&self.acks));
        }
    }

    pub fn report_overrun(&self) {
        let element = ibv_async_event__bindgen_ty_1 { cq: self.public.pointer().cast() };
        self.context.raise(IBV_EVENT_CQ_ERR, element, Some(&self.acks));
    }
}

/// The depth that the driver grants for `entries`, and the memory of that ring.
fn allocate_ring(context: &Context, entries: u32) -> Result<(u32, PinnedPages)> {
    valid((1..=context.card.limits.max_cqe).contains(&entries))?;
    let ring = &context.card.driver.cq;
    Ok((ring.round_depth(entries), context.adapter.pin_ring(ring, entries)?))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_create_cq(
    context: Handle<Context>,
    cqe: u32,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    comp_vector: u32,
) -> *mut ibv_cq {
    let init = ibv_cq_init_attr_ex { cqe, cq_context, channel, comp_vector, ..Default::default() };
    or_null(|| Ok(Cq::create(context.get()?, &init, None, PollBatch::default())?.public.pointer().cast()))
}

#[unsafe(no_mangle)]
extern "C" fn ibv_resize_cq(cq: Handle<Cq>, entries: u32) -> c_int {
    or_errno(|| {
        let cq = cq.get()?;
        cq.context.enter("ibv_resize_cq")?;
        let (depth, ring) = allocate_ring(&cq.context, entries)?;
        cq.reader.lock().resize(depth)?;
        *cq.ring.lock() = ring;
        cq.public.update(|public| public.cqe = depth as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_destroy_cq(cq: Handle<Cq>) -> c_int {
    or_errno(|| {
        cq.get()?.context.admit("ibv_destroy_cq")?;
        let cq = cq.remove()?;
        cq.channel.as_ref().map(|channel| channel.events.close_for(&cq.acks));
        cq.context.retire(&cq.acks, "ibv_destroy_cq");
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_cq_event(
    channel: Handle<Channel>,
    cq: Out<*mut ibv_cq>,
    tag: Out<*mut c_void>,
) -> c_int {
    or_minus_one(|| {
        let channel = channel.get()?;
        channel.context.admit("ibv_get_cq_event")?;
        let fired = *cq.write(channel.events.take(channel.public.get().fd)? as *mut ibv_cq);
        // SAFETY: the queue's destroy waits until this event is acknowledged.
        tag.write(unsafe { (*fired).cq_context });
        Ok(())
    })
}

/// Not a [`Handle`]: a destroy that waits for this call has already removed the queue.
#[unsafe(no_mangle)]
extern "C" fn ibv_ack_cq_events(cq: *const Cq, events: u32) {
    // SAFETY: the queue lives until its events are acknowledged, and is not touched after that.
    let cq = unsafe { &*cq };
    cq.acks.clone().acknowledge(cq.context.adapter, events);
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours.
    let cq = unsafe { &*cq.cast::<Cq>() };
    or_errno(|| {
        cq.context.admit("ibv_req_notify_cq")?;
        require(solicited_only == 0 || !cq.context.card.driver.refuses_solicited_arming, libc::EOPNOTSUPP)?;
        cq.reader.lock().arm(if solicited_only == 0 { Armed::Any } else { Armed::Solicited });
        Ok(())
    })
}

pub unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the call came through the table of a live queue of ours.
    let cq = unsafe { &*cq.cast::<Cq>() };
    if let Err(errno) = cq.context.admit("ibv_poll_cq") {
        return -errno;
    }
    let adapter = cq.context.adapter;
    let mut reader = cq.reader.lock();
    let mut count = 0;
    while count < room
        && let Some(completion) = reader.pop(|completion, staged| finish(adapter.segment, completion, staged))
    {
        // SAFETY: the caller gave room for this many.
        unsafe { out.add(count as usize).write(to_c(&completion)) };
        count += 1;
    }
    if count > 0 {
        adapter.count(Counter::Completions, count as u64);
    }
    count
}

#[inline]
fn finish(segment: &Segment, completion: &Completion, staged: &[u8]) {
    if completion.is_send {
        // A completion from before a reset must not take the count back.
        if let Some(retired) = segment.queue_pairs.get(completion.qp).map(|qp| &qp.retired.0)
            && completion.posted.wrapping_sub(retired.load(Relaxed)) as i32 > 0
        {
            retired.store(completion.posted, Release);
        }
    } else if segment.regions.get(completion.lkey).is_some() {
        // SAFETY: the sender checked the range against this region, which is still registered.
        unsafe { (completion.buffer as *mut u8).copy_from_nonoverlapping(staged.as_ptr(), staged.len()) };
    }
}

#[inline]
fn to_c(completion: &Completion) -> ibv_wc {
    let (wr_id, status, qp_num) = (completion.wr_id, completion.status.into(), completion.qp);
    if status != IBV_WC_SUCCESS {
        // The manual leaves the other fields undefined, so they hold nothing that a program could use.
        return ibv_wc { wr_id, status, qp_num, opcode: 0x7f, byte_len: u32::MAX, ..Default::default() };
    }
    ibv_wc {
        wr_id,
        status,
        qp_num,
        opcode: completion.opcode.into(),
        byte_len: completion.byte_len,
        __bindgen_anon_1: ibv_wc__bindgen_ty_1 { imm_data: completion.imm_data },
        src_qp: completion.src_qp,
        wc_flags: completion.flags.into(),
        slid: completion.slid,
        sl: completion.sl,
        ..Default::default()
    }
}
