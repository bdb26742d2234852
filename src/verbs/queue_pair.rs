//! A reliable-connection queue pair.

use std::{
    ffi::c_int,
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::Arc,
};

use super::{
    CompletionQueue, InlineSend, ProtectionDomain, Qp, ReceiveQueue, RingReservation, SharedReceiveQueue,
    error::{Error, Result, check, created},
    sys,
};

#[derive(Clone, Copy)]
pub struct QueuePairShape<'a> {
    pub completions: &'a Arc<CompletionQueue>,
    pub shared: Option<&'a Arc<SharedReceiveQueue>>,
    pub send_depth: u32,
    /// Unused with a shared receive queue.
    pub receive_depth: u32,
    pub inline: u32,
}

#[derive(Debug, Clone, Copy)]
pub enum Operation {
    /// A solicited send wakes the receiver's completion channel.
    Send {
        solicited: bool,
    },
    Write {
        address: u64,
        key: u32,
    },
    Read {
        address: u64,
        key: u32,
    },
    FetchAdd {
        address: u64,
        key: u32,
        addend: u64,
    },
    CompareSwap {
        address: u64,
        key: u32,
        expected: u64,
        new: u64,
    },
}

#[derive(Clone, Copy)]
pub struct SendWr {
    pub id: u64,
    pub operation: Operation,
    pub local: sys::ibv_sge,
    pub signalled: bool,
    /// The bytes are copied during the call, and need no key.
    pub inline: bool,
}

impl SendWr {
    /// The result points into `self`.
    #[inline(always)]
    fn describe(&mut self) -> sys::ibv_send_wr {
        let mut work = sys::ibv_send_wr {
            wr_id: self.id,
            sg_list: &mut self.local,
            // On some devices an entry of length 0 means 2 GiB.
            num_sge: c_int::from(self.local.length != 0),
            send_flags: u32::from(self.signalled) * sys::IBV_SEND_SIGNALED
                + u32::from(self.inline) * sys::IBV_SEND_INLINE,
            ..Default::default()
        };
        let rdma = |remote_addr, rkey| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        let atomic = |remote_addr, rkey, compare_add, swap| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
            remote_addr,
            compare_add,
            swap,
            rkey,
        };
        match self.operation {
            Operation::Send { solicited } => {
                work.opcode = sys::IBV_WR_SEND;
                work.send_flags |= u32::from(solicited) * sys::IBV_SEND_SOLICITED;
            }
            Operation::Write { address, key } => {
                (work.opcode, work.wr.rdma) = (sys::IBV_WR_RDMA_WRITE, rdma(address, key))
            }
            Operation::Read { address, key } => {
                (work.opcode, work.wr.rdma) = (sys::IBV_WR_RDMA_READ, rdma(address, key))
            }
            Operation::FetchAdd { address, key, addend } => {
                (work.opcode, work.wr.atomic) =
                    (sys::IBV_WR_ATOMIC_FETCH_AND_ADD, atomic(address, key, addend, 0));
            }
            Operation::CompareSwap { address, key, expected, new } => {
                (work.opcode, work.wr.atomic) =
                    (sys::IBV_WR_ATOMIC_CMP_AND_SWP, atomic(address, key, expected, new));
            }
        }
        work
    }
}

/// A clone is the same pair, which is destroyed with the last of them.
#[derive(Clone)]
pub struct QueuePair {
    raw: NonNull<sys::ibv_qp>,
    post_send:
        unsafe extern "C" fn(*mut sys::ibv_qp, *mut sys::ibv_send_wr, *mut *mut sys::ibv_send_wr) -> c_int,
    pub number: u32,
    /// The inline size that the device granted, which may exceed the one asked for unless that is 0.
    pub max_inline: u32,
    owner: Arc<Owner>,
}

struct Owner {
    raw: NonNull<sys::ibv_qp>,
    domain: Arc<ProtectionDomain>,
    _completions: Arc<CompletionQueue>,
    shared: Option<Arc<SharedReceiveQueue>>,
    _ring: RingReservation,
}

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for QueuePair {}
// SAFETY: as for `QueuePair`.
unsafe impl Send for Owner {}
// SAFETY: as for `QueuePair`.
unsafe impl Sync for Owner {}

impl QueuePair {
    pub fn new(
        domain: &Arc<ProtectionDomain>,
        shape: QueuePairShape,
        _ring: RingReservation,
    ) -> Result<Self> {
        let post_send = domain.context.operations().post_send;
        let post_send = post_send.ok_or(Error { call: "ibv_post_send", errno: libc::EOPNOTSUPP })?;
        let own_receives = u32::from(shape.shared.is_none());
        let mut init = sys::ibv_qp_init_attr {
            send_cq: shape.completions.raw.as_ptr(),
            recv_cq: shape.completions.raw.as_ptr(),
            srq: shape.shared.map_or(ptr::null_mut(), |shared| shared.raw.as_ptr()),
            cap: sys::ibv_qp_cap {
                max_send_wr: shape.send_depth,
                max_recv_wr: own_receives * shape.receive_depth,
                max_send_sge: 1,
                max_recv_sge: own_receives,
                max_inline_data: shape.inline,
            },
            qp_type: sys::IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain and queues are alive, and we keep them so.
        let raw = created("ibv_create_qp", unsafe { sys::ibv_create_qp(domain.checked_ptr(), &mut init) })?;
        Ok(Self {
            raw,
            post_send,
            // SAFETY: it has just been created.
            number: unsafe { raw.as_ref() }.qp_num,
            max_inline: if shape.inline == 0 { 0 } else { init.cap.max_inline_data },
            owner: Arc::new(Owner {
                raw,
                domain: domain.clone(),
                _completions: shape.completions.clone(),
                shared: shape.shared.cloned(),
                _ring,
            }),
        })
    }

    pub fn uses_shared_queue(&self) -> bool {
        self.owner.shared.is_some()
    }

    pub fn modify(&self, mut attr: sys::ibv_qp_attr, mask: c_int) -> Result<()> {
        // SAFETY: the pair is alive and `attr` is writable.
        check("ibv_modify_qp", unsafe { sys::ibv_modify_qp(self.owner.checked_ptr(), &mut attr, mask) })
    }

    /// The path and timing attributes that are in force.
    pub fn query(&self) -> Result<sys::ibv_qp_attr> {
        let (mut attr, mut init) = Default::default();
        let mask = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_PKEY_INDEX
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MIN_RNR_TIMER;
        // SAFETY: the pair is alive and both results are writable.
        check("ibv_query_qp", unsafe {
            sys::ibv_query_qp(self.owner.checked_ptr(), &mut attr, mask as _, &mut init)
        })?;
        Ok(attr)
    }
}

/// Soft-RoCE and Soft-iWARP ring the doorbell through the command descriptor, which the posts do not check: that would
/// add a system call to each message.
impl Qp for QueuePair {
    fn qp_num(&self) -> u32 {
        self.number
    }

    fn max_inline(&self) -> u32 {
        self.max_inline
    }

    #[inline(always)]
    unsafe fn post<const N: usize>(&self, mut requests: [SendWr; N]) -> Result<()> {
        let mut chain = [sys::ibv_send_wr::default(); N];
        for index in 0..N {
            chain[index] = requests[index].describe();
        }
        let first = chain.as_mut_ptr();
        // SAFETY: the links stay within the chain. The pair is alive and the requests outlive the call; the
        // rest is the caller's promise.
        check("ibv_post_send", unsafe {
            (1..N).for_each(|index| (*first.add(index - 1)).next = first.add(index));
            (self.post_send)(self.raw.as_ptr(), first, &mut ptr::null_mut())
        })
    }

    #[inline(always)]
    fn post_inline(&self, send: &mut InlineSend) -> Result<()> {
        // SAFETY: the pair is alive, and the request points to its own bytes, which are copied during the call.
        check("ibv_post_send", unsafe {
            (self.post_send)(self.raw.as_ptr(), send.as_mut_ptr(), MaybeUninit::uninit().as_mut_ptr())
        })
    }

    fn modify_to_error(&self) -> Result<()> {
        let attr = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
        self.modify(attr, sys::IBV_QP_STATE as _)
    }
}

impl ReceiveQueue for QueuePair {
    unsafe fn post_receives(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        const CALL: &str = "ibv_post_recv";
        let post = self.owner.domain.context.operations().post_recv;
        let post = post.ok_or(Error { call: CALL, errno: libc::EOPNOTSUPP })?;
        // SAFETY: the function is this pair's provider's; the rest is the caller's promise.
        check(CALL, unsafe { post(self.raw.as_ptr(), first, &mut ptr::null_mut()) })
    }
}

impl Owner {
    fn checked_ptr(&self) -> *mut sys::ibv_qp {
        self.domain.context.check_for(self.raw)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: we own it.
        unsafe { sys::ibv_destroy_qp(self.checked_ptr()) };
    }
}
