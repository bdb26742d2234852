//! A receive queue, shared or not. Its owner adds buffers; senders take them under a lock.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::valgrind::mark_defined;
use super::{Block, Guard, Lock, Message, OwnLine, ProcessKey, Segment};

/// Laid out as `ibv_sge`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Sge {
    pub addr: u64,
    pub length: u32,
    pub lkey: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Shape {
    pub owner: ProcessKey,
    /// Names the queue in a message about its limit.
    pub handle: usize,
    pub pd: u32,
    pub depth: u32,
    pub max_sge: u32,
}

impl Shape {
    /// Each request is a leading entry that holds its id and length, then its scatter list.
    #[inline]
    fn offset(&self, position: u32) -> usize {
        let slot = position & (self.depth.next_power_of_two() - 1);
        size_of::<ReceiveQueue>() + slot as usize * (self.max_sge as usize + 1) * size_of::<Sge>()
    }
}

#[repr(C)]
struct Taker {
    head: u32,
    known_tail: u32,
    /// 0 when no limit is armed.
    limit: u32,
}

#[repr(C)]
struct ReceiveQueue {
    shape: Shape,
    taker: Lock<Taker>,
    head: OwnLine<AtomicU32>,
    tail: OwnLine<AtomicU32>,
}

/// Exclusive access to the oldest buffers of a queue.
pub struct Receives<'a> {
    segment: &'a Segment,
    block: Block,
    queue: &'a ReceiveQueue,
    taker: Guard<'a, Taker>,
}

impl<'a> Receives<'a> {
    /// # Safety
    /// The block is that of a [`ReceivePoster`] which is not dropped while the result is used.
    #[inline]
    pub unsafe fn lock(segment: &'a Segment, block: Block) -> Self {
        // SAFETY: by the function's contract.
        let queue: &ReceiveQueue = unsafe { &*segment.heap.address(block).cast() };
        Self { segment, block, queue, taker: queue.taker.lock() }
    }

    pub fn pd(&self) -> u32 {
        self.queue.shape.pd
    }

    /// The id and scatter list of the oldest request.
    #[inline]
    pub fn peek(&mut self) -> Option<(u64, &[Sge])> {
        if self.taker.head == self.taker.known_tail {
            self.taker.known_tail = self.queue.tail.0.load(Acquire);
        }
        let offset = self.queue.shape.offset(self.taker.head);
        // SAFETY: the poster wrote this request before it moved the tail, and leaves it until the head moves.
        (self.taker.head != self.taker.known_tail).then(|| unsafe {
            let lead = self.segment.heap.address(self.block).add(offset).cast::<Sge>();
            ((*lead).addr, std::slice::from_raw_parts(lead.add(1), (*lead).length as usize))
        })
    }

    /// Removes the request that [`Self::peek`] gave.
    #[inline]
    pub fn consume(&mut self) {
        let head = self.taker.head.wrapping_add(1);
        self.taker.head = head;
        self.queue.head.0.store(head, Release);
        if self.taker.limit > 0 && self.queue.tail.0.load(Acquire).wrapping_sub(head) < self.taker.limit {
            self.taker.limit = 0;
            self.segment.send(self.queue.shape.owner, Message::SrqLimit { srq: self.queue.shape.handle });
        }
    }

    pub fn limit(&mut self) -> &mut u32 {
        &mut self.taker.limit
    }
}

/// The owner's end of a queue. Dropping it frees the queue.
pub struct ReceivePoster {
    segment: &'static Segment,
    block: Block,
    pub shape: Shape,
    known_head: u32,
}

impl ReceivePoster {
    pub fn new(segment: &'static Segment, shape: Shape) -> Option<Self> {
        let last = shape.offset(u32::MAX);
        let block =
            segment.heap.allocate(shape.owner, last + (shape.max_sge as usize + 1) * size_of::<Sge>())?;
        // SAFETY: the block is new, large enough and zeroed, which is valid for a queue.
        let queue: &mut ReceiveQueue = unsafe { &mut *segment.heap.address(block).cast() };
        queue.shape = shape;
        mark_defined(&queue.shape, 1);
        queue.taker.prepare();
        Some(Self { segment, block, shape, known_head: 0 })
    }

    pub fn block(&self) -> Block {
        self.block
    }

    pub fn receives(&self) -> Receives<'_> {
        // SAFETY: the result borrows the poster.
        unsafe { Receives::lock(self.segment, self.block) }
    }

    /// Fails with the errno of `ibv_post_recv`.
    #[inline]
    pub fn post(&mut self, wr_id: u64, sges: &[Sge]) -> Result<(), i32> {
        let base = self.segment.heap.address(self.block);
        // SAFETY: `new` put a queue there.
        let queue: &ReceiveQueue = unsafe { &*base.cast() };
        let tail = queue.tail.0.load(Relaxed);
        if tail.wrapping_sub(self.known_head) >= self.shape.depth {
            self.known_head = queue.head.0.load(Acquire);
            if tail.wrapping_sub(self.known_head) >= self.shape.depth {
                return Err(libc::ENOMEM);
            }
        }
        if sges.len() > self.shape.max_sge as usize {
            return Err(libc::EINVAL);
        }
        // SAFETY: the slot is free, and has room for `max_sge` entries behind the leading one.
        unsafe {
            let lead = base.add(self.shape.offset(tail)).cast::<Sge>();
            lead.write(Sge { addr: wr_id, length: sges.len() as u32, lkey: 0 });
            lead.add(1).copy_from_nonoverlapping(sges.as_ptr(), sges.len());
        }
        queue.tail.0.store(tail.wrapping_add(1), Release);
        Ok(())
    }
}

impl Drop for ReceivePoster {
    fn drop(&mut self) {
        self.segment.heap.free(self.block);
    }
}
