//! A completion queue. Any process adds to it under a lock; its owner takes from it without that lock.
//!
//! A small message travels beside its completion, in the stage, and reaches the receive buffer when
//! the completion is polled. That is what spares it a system call.

use std::cell::UnsafeCell;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::valgrind::mark_defined;
use super::{Block, Lock, Message, OwnLine, ProcessKey, Segment};

const STAGE_BYTES: u32 = 512 << 10;
/// Above this, two copies cost more than one system call.
const LARGEST_STAGED: u32 = 16 << 10;
const LINE: u32 = 64;

/// The fields of `ibv_wc`, and what the poller needs to finish the work.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Completion {
    pub wr_id: u64,
    /// Where staged bytes belong.
    pub buffer: u64,
    /// The key of `buffer`; 0 when nothing is staged.
    pub lkey: u32,
    pub byte_len: u32,
    pub imm_data: u32,
    pub qp: u32,
    pub src_qp: u32,
    /// For a send queue, how many requests had been posted up to this one.
    pub posted: u32,
    pub slid: u16,
    pub status: u8,
    pub opcode: u8,
    pub flags: u8,
    pub sl: u8,
    pub is_send: bool,
}

#[repr(C, align(64))]
struct Slot {
    completion: UnsafeCell<Completion>,
    stage_end: UnsafeCell<u32>,
    /// One more than the slot's position in the queue, written last.
    stamp: AtomicU32,
}

const _: () = assert!(size_of::<Slot>() == LINE as usize);

#[derive(Clone, Copy)]
#[repr(C)]
struct Ring {
    block: Block,
    depth: u32,
    mask: u32,
}

impl Ring {
    fn allocate(segment: &Segment, owner: ProcessKey, depth: u32) -> Option<Self> {
        // The spare slot keeps the tail's stamp apart from the head's in a full ring.
        let slots = (depth + 1).next_power_of_two();
        let block = segment.heap.allocate(owner, slots as usize * size_of::<Slot>())?;
        Some(Self { block, depth, mask: slots - 1 })
    }

    #[inline]
    fn slot(self, segment: &Segment, position: u32) -> &Slot {
        // SAFETY: the block holds `mask + 1` slots, for which zeroes are valid.
        unsafe { &*segment.heap.address(self.block).cast::<Slot>().add((position & self.mask) as usize) }
    }
}

impl Slot {
    #[inline]
    fn holds(&self, position: u32) -> bool {
        self.stamp.load(Acquire) == position.wrapping_add(1)
    }

    /// # Safety
    /// The caller holds the writer's lock, and the reader has left this slot.
    #[inline]
    unsafe fn publish(&self, position: u32, completion: Completion, stage_end: u32) {
        // SAFETY: by the function's contract nobody else uses the slot.
        unsafe { (*self.completion.get(), *self.stage_end.get()) = (completion, stage_end) };
        mark_defined(self.completion.get(), 1);
        self.stamp.store(position.wrapping_add(1), Release);
    }

    #[inline]
    fn read(&self, position: u32) -> Option<(Completion, u32)> {
        // SAFETY: a stamped slot is not written until the head has passed it.
        self.holds(position).then(|| unsafe { (*self.completion.get(), *self.stage_end.get()) })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Armed {
    No,
    Solicited,
    Any,
}

#[repr(C)]
struct Writer {
    tail: u32,
    stage_tail: u32,
    /// Old copies of the reader's positions, which spare reading its cache line.
    known_head: u32,
    known_stage_head: u32,
    armed: Armed,
    overrun: bool,
    ring: Ring,
    owner: ProcessKey,
    handle: usize,
}

#[repr(C)]
pub struct CompletionQueue {
    writer: Lock<Writer>,
    /// The reader's positions in the ring and in the stage.
    heads: OwnLine<[AtomicU32; 2]>,
    stage: UnsafeCell<[u8; STAGE_BYTES as usize]>,
}

impl CompletionQueue {
    /// # Safety
    /// The block is that of a [`CompletionReader`] which is not dropped while the result is used.
    #[inline]
    pub unsafe fn at(segment: &Segment, block: Block) -> &Self {
        // SAFETY: by the function's contract.
        unsafe { &*segment.heap.address(block).cast() }
    }

    #[inline]
    pub fn push(&self, segment: &Segment, completion: Completion, solicited: bool) {
        self.append(segment, &mut self.writer.lock(), completion, solicited);
    }

    /// Lets `fill` write `byte_len` bytes to the stage, then adds the completion.
    /// Returns false, having done nothing, if they do not fit.
    #[inline]
    pub fn push_staged(
        &self,
        segment: &Segment,
        completion: Completion,
        solicited: bool,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        if completion.byte_len > LARGEST_STAGED {
            return false;
        }
        let len = completion.byte_len.next_multiple_of(LINE);
        let mut writer = self.writer.lock();
        let before_wrap = STAGE_BYTES - writer.stage_tail % STAGE_BYTES;
        let start = writer.stage_tail.wrapping_add(if len > before_wrap { before_wrap } else { 0 });
        let end = start.wrapping_add(len);
        if end.wrapping_sub(writer.known_stage_head) > STAGE_BYTES {
            writer.known_stage_head = self.heads.0[1].load(Acquire);
            if end.wrapping_sub(writer.known_stage_head) > STAGE_BYTES {
                return false;
            }
        }
        fill(self.staged_at(start));
        mark_defined(self.staged_at(start), len as usize);
        writer.stage_tail = end;
        self.append(segment, &mut writer, completion, solicited);
        true
    }

    #[inline]
    fn staged_at(&self, position: u32) -> *mut u8 {
        self.stage.get().cast::<u8>().wrapping_add((position % STAGE_BYTES) as usize)
    }

    #[inline]
    fn append(&self, segment: &Segment, writer: &mut Writer, completion: Completion, solicited: bool) {
        if writer.tail.wrapping_sub(writer.known_head) >= writer.ring.depth {
            writer.known_head = self.heads.0[0].load(Acquire);
            if writer.tail.wrapping_sub(writer.known_head) >= writer.ring.depth && !writer.overrun {
                writer.overrun = true;
                segment.send(writer.owner, Message::CqOverrun { cq: writer.handle });
            }
        }
        if writer.overrun {
            return;
        }
        // A writer may have died between its stamp and its count.
        if writer.ring.slot(segment, writer.tail).holds(writer.tail) && writer.tail != u32::MAX {
            writer.tail += 1;
            return self.append(segment, writer, completion, solicited);
        }
        // SAFETY: the lock is held, and the ring is not full.
        unsafe { writer.ring.slot(segment, writer.tail).publish(writer.tail, completion, writer.stage_tail) };
        writer.tail = writer.tail.wrapping_add(1);
        if writer.armed >= if solicited || completion.status != 0 { Armed::Solicited } else { Armed::Any } {
            writer.armed = Armed::No;
            segment.send(writer.owner, Message::Completion { cq: writer.handle });
        }
    }
}

/// The owner's end of a queue. Dropping it frees the queue.
pub struct CompletionReader {
    segment: &'static Segment,
    block: Block,
    ring: Ring,
    head: u32,
}

impl CompletionReader {
    /// Messages about the queue will name it by `handle`.
    pub fn new(segment: &'static Segment, owner: ProcessKey, handle: usize, depth: u32) -> Option<Self> {
        let ring = Ring::allocate(segment, owner, depth)?;
        let Some(block) = segment.heap.allocate(owner, size_of::<CompletionQueue>()) else {
            segment.heap.free(ring.block);
            return None;
        };
        let reader = Self { segment, block, ring, head: 0 };
        reader.queue().writer.prepare();
        let mut writer = reader.queue().writer.lock();
        (writer.ring, writer.owner, writer.handle) = (ring, owner, handle);
        drop(writer);
        Some(reader)
    }

    pub fn block(&self) -> Block {
        self.block
    }

    #[inline]
    fn queue(&self) -> &CompletionQueue {
        // SAFETY: the result borrows the reader.
        unsafe { CompletionQueue::at(self.segment, self.block) }
    }

    pub fn arm(&self, armed: Armed) {
        let mut writer = self.queue().writer.lock();
        writer.armed = writer.armed.max(armed);
    }

    /// Takes the oldest completion, after showing it and its staged bytes to `finish`.
    #[inline]
    pub fn pop(&mut self, finish: impl FnOnce(&Completion, &[u8])) -> Option<Completion> {
        let (completion, stage_end) = self.ring.slot(self.segment, self.head).read(self.head)?;
        self.head = self.head.wrapping_add(1);
        let queue = self.queue();
        let len = if completion.lkey == 0 { 0 } else { completion.byte_len };
        let start = queue.staged_at(stage_end.wrapping_sub(len.next_multiple_of(LINE)));
        // SAFETY: the writer put `len` bytes there, and leaves them until the stage's head has passed.
        finish(&completion, unsafe { std::slice::from_raw_parts(start, len as usize) });
        queue.heads.0[1].store(stage_end, Release);
        queue.heads.0[0].store(self.head, Release);
        Some(completion)
    }

    /// Fails with an errno if the completions in the queue would not fit.
    pub fn resize(&mut self, depth: u32) -> Result<(), i32> {
        let mut writer = self.queue().writer.lock();
        let waiting = writer.tail.wrapping_sub(self.head);
        if waiting > depth {
            return Err(libc::EINVAL);
        }
        let ring = Ring::allocate(self.segment, writer.owner, depth).ok_or(libc::ENOMEM)?;
        for position in (0..waiting).map(|offset| self.head.wrapping_add(offset)) {
            if let Some((completion, stage_end)) = self.ring.slot(self.segment, position).read(position) {
                // SAFETY: the lock is held, and nobody reads the new ring yet.
                unsafe { ring.slot(self.segment, position).publish(position, completion, stage_end) };
            }
        }
        writer.ring = ring;
        drop(writer);
        self.segment.heap.free(std::mem::replace(&mut self.ring, ring).block);
        Ok(())
    }
}

impl Drop for CompletionReader {
    fn drop(&mut self) {
        self.segment.heap.free(self.ring.block);
        self.segment.heap.free(self.block);
    }
}
