//! The receive buffers of one queue pair or SRQ.
//!
//! A receive's `wr_id` is the address of its prebuilt work request, plus 1 on an SRQ. A send's has the top bit set.

use std::ptr::{NonNull, null_mut, with_exposed_provenance_mut};

use crate::{
    memory::Buffer,
    verbs::{ReceiveQueue, Result, sys},
};

/// A buffer's id has its slot in the low half. The high half is 1 more than the SRQ's index, or this.
const NO_SRQ: u64 = u32::MAX as u64;
const SHARED: u64 = 1;

#[inline]
pub fn is_receive(wr_id: u64) -> bool {
    wr_id as i64 > 0
}

/// Beyond any valid index, unless `buffer_id` is that of an SRQ's buffer.
#[inline]
pub fn get_srq_index(buffer_id: u64) -> usize {
    ((buffer_id >> 32) as usize).wrapping_sub(1)
}

/// A receive that has completed, and whose buffer is still in its ring.
#[derive(Clone, Copy)]
pub struct CompletedReceive(NonNull<sys::ibv_recv_wr>);

impl CompletedReceive {
    /// # Safety
    /// `wr_id` is that of a receive that has just completed, and whose ring outlives the result.
    #[inline]
    pub unsafe fn new(wr_id: u64) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(with_exposed_provenance_mut((wr_id & !SHARED) as usize)) })
    }

    pub fn is_on_srq(wr_id: u64) -> bool {
        is_receive(wr_id) && wr_id & SHARED != 0
    }

    #[inline]
    pub fn buffer_id(self) -> u64 {
        // SAFETY: the ring keeps the buffer alive.
        unsafe { Buffer::read_receive(self.0) }.0
    }

    /// `None` if the buffer is shorter.
    #[inline]
    pub fn get_bytes(self, length: u32) -> Option<*mut [u8]> {
        // SAFETY: the ring keeps the buffer alive.
        let (_, sge) = unsafe { Buffer::read_receive(self.0) };
        (length <= sge.length)
            .then_some(std::ptr::slice_from_raw_parts_mut(sge.addr as *mut u8, length as usize))
    }
}

pub struct RecvRing {
    /// The buffers in received frames are `None`.
    slots: Vec<Option<Buffer>>,
    /// A list of the work requests that wait to be posted.
    unposted: *mut sys::ibv_recv_wr,
    unposted_count: u32,
    /// That of the latest `lend`.
    lent: Option<CompletedReceive>,
    srq_index: Option<usize>,
}

// SAFETY: its pointers lead to buffers that it owns.
unsafe impl Send for RecvRing {}

impl RecvRing {
    pub fn new(srq_index: Option<usize>, buffers: Vec<Buffer>) -> Self {
        let mut ring =
            Self { slots: Vec::new(), unposted: null_mut(), unposted_count: 0, lent: None, srq_index };
        ring.extend(buffers);
        ring
    }

    /// The new buffers wait to be posted.
    pub fn extend(&mut self, buffers: Vec<Buffer>) {
        for mut buffer in buffers.into_iter().rev() {
            buffer.set_id(
                self.srq_index.map_or(NO_SRQ, |index| index as u64 + 1) << 32 | self.slots.len() as u64,
            );
            let wr = buffer.receive_wr();
            // SAFETY: we own the buffer.
            unsafe {
                (*wr.as_ptr()).wr_id =
                    wr.expose_provenance().get() as u64 + self.srq_index.map_or(0, |_| SHARED)
            };
            self.slots.push(None);
            self.recycle(buffer);
        }
    }

    #[inline]
    pub fn buffer_count(&self) -> u32 {
        self.slots.len() as u32
    }

    #[inline]
    pub fn unposted_count(&self) -> u32 {
        self.unposted_count
    }

    #[inline]
    pub fn take(&mut self, receive: CompletedReceive) -> Buffer {
        self.slots[receive.buffer_id() as u32 as usize].take().expect("a receive completes once")
    }

    #[inline]
    pub fn recycle(&mut self, buffer: Buffer) {
        let (index, wr) = (buffer.id() as u32 as usize, buffer.receive_wr());
        assert!(self.slots[index].replace(buffer).is_none(), "a buffer is recycled once");
        self.link(wr);
    }

    /// Stands for `take` and `recycle`: the buffer stays in its slot, and is not posted again before the next `lend`.
    #[inline(always)]
    pub fn lend(&mut self, receive: CompletedReceive) {
        if let Some(CompletedReceive(previous)) = self.lent.replace(receive) {
            self.link(previous);
        }
    }

    pub fn lent_count(&self) -> u32 {
        self.lent.is_some().into()
    }

    #[inline(always)]
    fn link(&mut self, wr: NonNull<sys::ibv_recv_wr>) {
        // SAFETY: its buffer is in a slot, and is not posted.
        unsafe { (*wr.as_ptr()).next = self.unposted };
        self.unposted = wr.as_ptr();
        self.unposted_count += 1;
    }

    /// Posts the buffers that wait with one doorbell, and returns their number.
    ///
    /// # Safety
    /// `queue` is always the same, and is stopped or destroyed before the ring is dropped.
    #[inline]
    pub unsafe fn repost(&mut self, queue: &impl ReceiveQueue) -> Result<u32> {
        if self.unposted_count > 0 {
            let (first, count) =
                (std::mem::take(&mut self.unposted), std::mem::take(&mut self.unposted_count));
            // SAFETY: the buffers are registered, and stay in their slots until they complete.
            return unsafe { queue.post_receives(first) }.map(|()| count);
        }
        Ok(0)
    }
}
