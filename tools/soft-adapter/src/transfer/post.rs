//! Posting: what is refused at once, before it becomes a request.

use std::ffi::c_int;
use std::time::Duration;

use btl_verbs_soft_core::fabric::fault::{Action, Fault};
use btl_verbs_soft_core::shared::{Counter, ReceivePoster, Sge};
use libc::EINVAL;
use parking_lot::Mutex;

use super::Requester;
use super::request::{Operation, Request};
use crate::adapter::Adapter;
use crate::boundary::{Result, valid};
use crate::faults;
use crate::sys::*;
use crate::verbs::{Ah, Qp};

/// Long enough for a program that relies on the flag to have reused its buffer.
const IGNORED_INLINE_DELAY: Duration = Duration::from_millis(1);

/// # Safety
/// `list` has `len` entries.
#[inline]
unsafe fn scatter_list<'a>(list: *const ibv_sge, len: c_int) -> Result<&'a [Sge]> {
    match usize::try_from(len).map_err(|_| EINVAL)? {
        0 => Ok(&[]),
        // SAFETY: by the function's contract; the two types have one layout.
        len => Ok(unsafe { std::slice::from_raw_parts(list.cast(), len) }),
    }
}

/// # Safety
/// The arguments are those of `ibv_post_recv`.
#[inline]
pub unsafe fn post_receives(
    adapter: &Adapter,
    poster: Result<&Mutex<ReceivePoster>>,
    mut next: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    let mut posted = 0;
    // SAFETY: by the function's contract.
    let result = poster.and_then(|poster| unsafe {
        let mut poster = poster.lock();
        while let Some(work) = next.as_ref() {
            poster.post(work.wr_id, scatter_list(work.sg_list, work.num_sge)?)?;
            (next, posted) = (work.next, posted + 1);
        }
        Ok(())
    });
    adapter.count(Counter::ReceivePosts, 1);
    adapter.count(Counter::ReceiveRequests, posted);
    // SAFETY: by the function's contract.
    result.inspect_err(|_| unsafe { *bad = next }).err().unwrap_or(0)
}

pub unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue pair of ours.
    let qp = unsafe { &*qp.cast::<Qp>() };
    let poster = qp.adapter.admit("ibv_post_recv", Some(qp.card)).and_then(|_| {
        valid(qp.state() != IBV_QPS_RESET || qp.card.is_iwarp())?;
        qp.poster.as_ref().ok_or(EINVAL)
    });
    // SAFETY: the caller keeps to the manual.
    let status = unsafe { post_receives(qp.adapter, poster, first, bad) };
    if qp.state() == IBV_QPS_ERR {
        qp.flush();
    }
    status
}

pub unsafe extern "C" fn post_send<const IGNORES_INLINE: bool>(
    qp: *mut ibv_qp,
    mut next: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue pair of ours.
    let qp = unsafe { &*qp.cast::<Qp>() };
    let (mut posted, mut bytes) = (0, 0);
    // SAFETY: the caller keeps to the manual.
    let result = qp.adapter.admit("ibv_post_send", Some(qp.card)).and_then(|fault| unsafe {
        let mut requester = qp.requester.lock();
        valid(matches!(qp.state(), IBV_QPS_RTS | IBV_QPS_ERR))?;
        fault.inspect(|fault| suffer(qp, &mut requester, fault));
        while let Some(work) = next.as_ref() {
            let sges = scatter_list(work.sg_list, work.num_sge)?;
            let mut request = read_request::<IGNORES_INLINE>(qp, work, sges)?;
            if IGNORES_INLINE && work.send_flags & IBV_SEND_INLINE != 0 {
                qp.hold(&mut requester, IGNORED_INLINE_DELAY);
            }
            qp.submit(&mut requester, &mut request, sges)?;
            match request.operation {
                Operation::Send | Operation::Datagram(_) => bytes += request.len,
                Operation::Write => _ = qp.adapter.count(Counter::RdmaWrites, 1),
                Operation::Read => _ = qp.adapter.count(Counter::RdmaReads, 1),
                Operation::FetchAdd(_) | Operation::CompareSwap(..) => {
                    _ = qp.adapter.count(Counter::Atomics, 1)
                }
            }
            (next, posted) = (work.next, posted + 1);
        }
        Ok(())
    });
    qp.adapter.count(Counter::SendPosts, 1);
    qp.adapter.count(Counter::SendRequests, posted);
    qp.adapter.count(Counter::SentBytes, bytes);
    // SAFETY: the caller keeps to the manual.
    result.inspect_err(|_| unsafe { *bad = next }).err().unwrap_or(0)
}

/// Runs `post` on the list that starts at `first`, for a device with `has_post_quirks`.
///
/// # Safety
/// The arguments are those of `post`, and `public` is a live queue pair of ours.
unsafe fn post_with_quirks<Work>(
    post: unsafe extern "C" fn(*mut ibv_qp, *mut Work, *mut *mut Work) -> c_int,
    public: *mut ibv_qp,
    first: *mut Work,
    bad: *mut *mut Work,
) -> c_int {
    // SAFETY: by the function's contract.
    unsafe {
        let qp = &*public.cast::<Qp>();
        if qp.card.driver.refuses_posts_in_error && qp.state() == IBV_QPS_ERR {
            *bad = first;
            // The one provider that does so negates the errno.
            return -EINVAL;
        }
        qp.pd.run_post(|| post(public, first, bad))
    }
}

pub unsafe extern "C" fn post_send_with_quirks(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue pair of ours, with the manual's arguments.
    unsafe {
        let ignores_inline = (*qp.cast::<Qp>()).card.driver.ignores_inline;
        post_with_quirks(if ignores_inline { post_send::<true> } else { post_send::<false> }, qp, first, bad)
    }
}

pub unsafe extern "C" fn post_recv_with_quirks(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the call came through the table of a live queue pair of ours, with the manual's arguments.
    unsafe { post_with_quirks(post_recv, qp, first, bad) }
}

#[cold]
fn suffer(qp: &Qp, requester: &mut Requester, fault: &Fault) {
    match (fault.action, faults::duration(fault)) {
        (Action::Delay, Some(delay)) => qp.hold(requester, delay),
        _ => requester.is_doomed = true,
    }
}

/// # Safety
/// The members of `work` that its opcode uses are set.
#[inline]
unsafe fn read_request<const IGNORES_INLINE: bool>(
    qp: &Qp,
    work: &ibv_send_wr,
    sges: &[Sge],
) -> Result<Request> {
    // SAFETY: any bytes are valid for these members; those that the opcode does not use are dropped below.
    let (rdma, atomic, datagram, immediate) =
        unsafe { (work.wr.rdma, work.wr.atomic, work.wr.ud, work.__bindgen_anon_1.imm_data) };
    let (in_region, at_word) = ((rdma.remote_addr, rdma.rkey), (atomic.remote_addr, atomic.rkey));
    let (operation, (address, key)) = match work.opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM if qp.is_datagram => {
            // SAFETY: a handle that is not null is one of ours.
            let path = unsafe { datagram.ah.cast::<Ah>().as_ref() }.ok_or(EINVAL)?.path;
            (Operation::Datagram(Box::new(path)), (datagram.remote_qpn.into(), datagram.remote_qkey))
        }
        _ if qp.is_datagram => return Err(EINVAL),
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => (Operation::Send, (0, 0)),
        IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM => (Operation::Write, in_region),
        IBV_WR_RDMA_READ if sges.len() <= 1 || !qp.card.is_iwarp() => (Operation::Read, in_region),
        IBV_WR_ATOMIC_FETCH_AND_ADD if qp.card.atomics => (Operation::FetchAdd(atomic.compare_add), at_word),
        IBV_WR_ATOMIC_CMP_AND_SWP if qp.card.atomics => {
            (Operation::CompareSwap(atomic.compare_add, atomic.swap), at_word)
        }
        _ => return Err(EINVAL),
    };
    let has_immediate = matches!(work.opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM);
    let request = Request {
        id: work.wr_id,
        operation,
        address,
        key,
        len: sges.iter().map(|sge| u64::from(sge.length)).sum(),
        immediate: has_immediate.then_some(immediate),
        is_signalled: qp.signals_all || work.send_flags & IBV_SEND_SIGNALED != 0,
        is_solicited: work.send_flags & IBV_SEND_SOLICITED != 0,
        is_inline: !IGNORES_INLINE && work.send_flags & IBV_SEND_INLINE != 0,
        position: 0,
    };
    valid(sges.len() <= qp.cap.max_send_sge as usize && !(has_immediate && qp.card.is_iwarp()))?;
    valid(
        !request.is_inline || request.len <= qp.cap.max_inline_data.into() && !request.operation.fetches(),
    )?;
    Ok(request)
}
