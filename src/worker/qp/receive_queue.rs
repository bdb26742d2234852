//! The receive buffers behind one queue pair's window: a ring of its own, or a share of an SRQ.

use super::credits::Credits;
use crate::{
    cm::ConnId,
    memory::Buffer,
    verbs::{self, WorkCompletion},
    wire::frame::{self, Sequence},
    worker::{
        provider::Provider,
        resources::{Command, CompletedReceive, QpKey, RecvRing, Resources, is_receive},
    },
};

pub enum ReceiveBuffers {
    Own(RecvRing),
    /// The index of the SRQ.
    Shared(usize),
}

pub struct ReceiveQueue {
    /// The index of its SRQ, while that may lend buffers to handlers. Otherwise no valid index.
    direct_srq: usize,
    buffers: ReceiveBuffers,
    repost_batch: u32,
    is_ring_growing: bool,
}

impl ReceiveQueue {
    pub fn new(buffers: ReceiveBuffers, repost_batch: u32) -> Self {
        Self { direct_srq: usize::MAX, buffers, repost_batch, is_ring_growing: false }
    }

    pub fn srq_index(&self) -> Option<usize> {
        if let ReceiveBuffers::Shared(srq) = self.buffers { Some(srq) } else { None }
    }

    pub fn enable_direct_receives<P: Provider>(&mut self, resources: &Resources<P>) {
        self.direct_srq =
            self.srq_index().filter(|&srq| resources.srqs[srq].can_lend()).unwrap_or(usize::MAX);
    }

    pub fn disable_direct_receives(&mut self) {
        self.direct_srq = usize::MAX;
    }

    /// Takes the tag and data of a single message with the `expected` number, unless that would make credits due.
    #[inline(always)]
    pub fn try_take_direct<P: Provider>(
        &self,
        resources: &mut Resources<P>,
        credits: &mut Credits,
        wc: &WorkCompletion,
        expected: Sequence,
    ) -> Option<(u8, *mut [u8])> {
        let srq = resources.srqs.get_mut(self.direct_srq)?;
        if !is_receive(wc.wr_id) {
            std::hint::cold_path();
            return None;
        }
        // SAFETY: it has just completed on this queue, whose SRQ is never removed.
        let receive = unsafe { CompletedReceive::new(wc.wr_id) };
        // SAFETY: the device has finished with the buffer.
        let (header, tag, data) =
            frame::read_single_message(unsafe { &mut *receive.get_bytes(wc.byte_len)? })?;
        if !header.is_plain(expected) || !credits.try_exchange(header.credits()) {
            return None;
        }
        srq.lend(receive, &mut resources.commands);
        Some((tag, data))
    }

    /// For a receive that has succeeded.
    #[inline]
    pub fn take<P: Provider>(&mut self, resources: &mut Resources<P>, wc: &WorkCompletion) -> Buffer {
        // SAFETY: it has just completed on this queue, whose ring lives at least as long.
        let receive = unsafe { CompletedReceive::new(wc.wr_id) };
        match &mut self.buffers {
            ReceiveBuffers::Own(ring) => ring.take(receive),
            ReceiveBuffers::Shared(srq) => resources.srqs[*srq].take(receive, &mut resources.commands),
        }
    }

    /// Takes back a buffer, which earns the peer a credit once it is posted. Returns whether `repost` is due.
    #[inline(always)]
    pub fn recycle<P: Provider>(
        &mut self,
        resources: &mut Resources<P>,
        credits: &mut Credits,
        key: QpKey,
        buffer: Buffer,
    ) -> bool {
        let ReceiveBuffers::Own(ring) = &mut self.buffers else {
            resources.recycle(buffer);
            credits.add_to_return(1);
            return false;
        };
        ring.recycle(buffer);
        // More than a quarter of the window could stall the peer.
        let batch = self.repost_batch.min(credits.window() / 4);
        if ring.unposted_count() + 1 == batch {
            // The next would fill the batch, just when the application is about to reply.
            resources.ring_to_repost = Some(key);
        }
        ring.unposted_count() >= batch
    }

    /// Posts the buffers of its own ring that wait, and returns their number.
    ///
    /// # Safety
    /// `queue` is always the same, and is destroyed before this.
    pub unsafe fn repost(&mut self, queue: &impl verbs::ReceiveQueue) -> verbs::Result<u32> {
        match &mut self.buffers {
            // SAFETY: the caller's promise.
            ReceiveBuffers::Own(ring) => unsafe { ring.repost(queue) },
            ReceiveBuffers::Shared(_) => Ok(0),
        }
    }

    /// Returns whether the window has grown at once. A ring of its own must wait for `finish_ring_growth`.
    pub fn grow_window<P: Provider>(
        &mut self,
        resources: &mut Resources<P>,
        credits: &mut Credits,
        id: ConnId,
    ) -> bool {
        let count = credits.get_growth();
        if count == 0 || self.is_ring_growing {
            return false;
        }
        if let Some(srq) = self.srq_index() {
            resources.srqs[srq].promise(count, &mut resources.commands);
            credits.grow_window(count);
            credits.add_to_return(count);
        } else {
            self.is_ring_growing = true;
            resources.commands.push(Command::GrowRing(id, count));
        }
        !self.is_ring_growing
    }

    pub fn finish_ring_growth(&mut self, credits: &mut Credits, buffers: Vec<Buffer>) {
        self.is_ring_growing = false;
        credits.grow_window(buffers.len() as u32);
        if let ReceiveBuffers::Own(ring) = &mut self.buffers {
            ring.extend(buffers);
        }
    }
}
