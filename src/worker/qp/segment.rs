//! One queue pair's share of a put or a get, or an atomic, and the work requests that it is cut into.

use super::send_queue::Held;
use crate::{
    verbs::{Operation, sys},
    wire::control::AtomicOp,
    worker::{
        operation::RmaKind,
        provider::Provider,
        resources::{BufferPool, CommandQueue},
    },
};

pub enum SegmentKind {
    /// `lkey` is `None` if the bytes are staged through send buffers.
    Rma {
        kind: RmaKind,
        local: u64,
        lkey: Option<u32>,
        length: usize,
    },
    Atomic(AtomicOp),
}

pub struct Segment {
    /// The index of the endpoint's operation.
    pub operation: usize,
    pub kind: SegmentKind,
    pub remote: u64,
    pub rkey: u32,
}

pub struct Step {
    pub operation: Operation,
    pub local: sys::ibv_sge,
    /// The send buffer that it uses.
    pub held: Option<Held>,
    pub is_last: bool,
}

impl Segment {
    /// Takes up to `max_length` bytes off its front. `None` if it must wait for a send buffer.
    ///
    /// # Safety
    /// The local bytes are valid.
    #[inline]
    pub unsafe fn take_step<P: Provider>(
        &mut self,
        max_length: usize,
        pool: &mut BufferPool,
        commands: &mut CommandQueue<P>,
    ) -> Option<Step> {
        let (address, key) = (self.remote, self.rkey);
        let (kind, local, lkey, remaining) = match &mut self.kind {
            SegmentKind::Rma { kind, local, lkey, length } => (*kind, local, *lkey, length),
            SegmentKind::Atomic(op) => {
                let operation = match *op {
                    AtomicOp::Add(addend) => Operation::FetchAdd { address, key, addend },
                    AtomicOp::CompareSwap { expected, new } => {
                        Operation::CompareSwap { address, key, expected, new }
                    }
                };
                let result = pool.take(size_of::<u64>(), commands)?;
                let local = result.get_sge(size_of::<u64>());
                let held = Some(Held::Atomic { operation: self.operation, result });
                return Some(Step { operation, local, held, is_last: true });
            }
        };
        let length = max_length.min(*remaining);
        let (sge, held) = match lkey {
            Some(lkey) => (sys::ibv_sge { addr: *local, length: length as u32, lkey }, None),
            None => {
                let length = length.min(pool.max_buffer_size());
                let mut buffer = pool.take(length, commands)?;
                let sge = buffer.get_sge(length);
                if kind == RmaKind::Get {
                    (sge, Some(Held::StagedGet { buffer, address: *local, length: sge.length }))
                } else {
                    // SAFETY: the caller's promise.
                    let source = unsafe { std::slice::from_raw_parts(*local as *const u8, length) };
                    buffer.bytes_mut()[..length].copy_from_slice(source);
                    (sge, Some(Held::Buffer(buffer)))
                }
            }
        };
        *local += u64::from(sge.length);
        *remaining -= sge.length as usize;
        self.remote = address.wrapping_add(sge.length.into());
        let operation = match kind {
            RmaKind::Put => Operation::Write { address, key },
            RmaKind::Get => Operation::Read { address, key },
        };
        Some(Step { operation, local: sge, held, is_last: *remaining == 0 })
    }
}
