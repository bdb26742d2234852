//! An SRQ and its buffers. It grows whenever it runs low while its peers may send more than it holds.

use super::{Command, CommandQueue, CompletedReceive, RecvRing};
use crate::{memory::Buffer, worker::provider::Provider};

#[derive(Clone, Copy)]
pub struct SrqSizes {
    pub depth: u32,
    /// The configured SRQ limit.
    pub limit: u32,
    pub repost_batch: u32,
}

pub struct SharedRing<P: Provider> {
    /// First, so that it is destroyed before its buffers.
    handle: P::Srq,
    ring: RecvRing,
    /// The buffers in received frames.
    taken_count: u32,
    /// It asks to grow when fewer are posted. 0 if it cannot grow or has asked.
    growth_trigger: u32,
    repost_batch: u32,
    /// The sum of its queue pairs' windows.
    promised_count: u32,
    sizes: SrqSizes,
    is_limit_armed: bool,
    has_command: bool,
    device: usize,
    index: usize,
}

impl<P: Provider> SharedRing<P> {
    /// `ring` is posted in full.
    pub fn new(handle: P::Srq, ring: RecvRing, sizes: SrqSizes, device: usize, index: usize) -> Self {
        let repost_batch = sizes.repost_batch.min(ring.buffer_count() / 4);
        Self {
            handle,
            ring,
            taken_count: 0,
            growth_trigger: 0,
            repost_batch,
            promised_count: 0,
            sizes,
            is_limit_armed: false,
            has_command: false,
            device,
            index,
        }
    }

    #[inline]
    fn count_posted(&self) -> u32 {
        self.ring.buffer_count() - self.ring.unposted_count() - self.ring.lent_count() - self.taken_count
    }

    #[inline]
    pub fn take(&mut self, receive: CompletedReceive, commands: &mut CommandQueue<P>) -> Buffer {
        self.taken_count += 1;
        if self.growth_trigger > 0 && self.count_posted() < self.growth_trigger {
            self.request_growth(commands);
        }
        self.ring.take(receive)
    }

    #[inline]
    pub fn recycle(&mut self, buffer: Buffer, commands: &mut CommandQueue<P>) {
        self.taken_count -= 1;
        self.ring.recycle(buffer);
        self.repost_if_overdue(commands);
    }

    /// Whether it can spare the buffer that `lend` keeps.
    pub fn can_lend(&self) -> bool {
        self.repost_batch > 1
    }

    /// For a `DirectMessage`. The application is keeping up, so the queue is not low.
    #[inline(always)]
    pub fn lend(&mut self, receive: CompletedReceive, commands: &mut CommandQueue<P>) {
        self.ring.lend(receive);
        self.repost_if_overdue(commands);
    }

    /// One batch waits for `repost_if_due`, since the application may be about to reply.
    #[inline(always)]
    fn repost_if_overdue(&mut self, commands: &mut CommandQueue<P>) {
        if self.ring.unposted_count() > self.repost_batch {
            self.repost(commands);
        }
    }

    /// For a moment at which the application is idle.
    #[inline]
    pub fn repost_if_due(&mut self, commands: &mut CommandQueue<P>) {
        if self.ring.unposted_count() >= self.repost_batch.max(1) {
            self.repost(commands);
        }
    }

    #[inline(never)]
    fn repost(&mut self, commands: &mut CommandQueue<P>) {
        // SAFETY: it is always this SRQ, whose queue pairs are destroyed before the resources.
        if let Err(error) = unsafe { self.ring.repost(&self.handle) } {
            commands.push(Command::DeviceFailed(self.device, error.into()));
        }
    }

    /// A queue pair's window has grown by `count`.
    pub fn promise(&mut self, count: u32, commands: &mut CommandQueue<P>) {
        self.promised_count += count;
        self.update_trigger(commands);
    }

    pub fn withdraw_promise(&mut self, count: u32) {
        self.promised_count -= count;
    }

    fn get_limit(&self) -> u32 {
        self.sizes.limit.clamp(self.ring.buffer_count() / 4, self.ring.buffer_count() / 2).max(1)
    }

    /// How many more buffers could be of use.
    fn count_missing(&self) -> u32 {
        (self.promised_count + self.repost_batch)
            .min(self.sizes.depth)
            .saturating_sub(self.ring.buffer_count())
    }

    /// The limit event serves while the application is away. It never comes for a queue that is already low.
    fn update_trigger(&mut self, commands: &mut CommandQueue<P>) {
        self.growth_trigger =
            if self.count_missing() > 0 && !self.has_command { self.get_limit() } else { 0 };
        if self.growth_trigger > 0 && (!self.is_limit_armed || self.count_posted() < self.growth_trigger) {
            self.request_growth(commands);
        }
    }

    #[cold]
    fn request_growth(&mut self, commands: &mut CommandQueue<P>) {
        (self.has_command, self.growth_trigger) = (true, 0);
        commands.push(Command::GrowSrq(self.index));
    }

    /// How many buffers to add. The count misses messages that are still arriving, so a limit event overrules it.
    pub fn plan_growth(&mut self, has_limit_event: bool) -> u32 {
        self.is_limit_armed &= !has_limit_event;
        let is_low = has_limit_event || self.count_posted() < self.get_limit();
        if is_low { self.count_missing().min(self.ring.buffer_count()) } else { 0 }
    }

    /// `None` means that locked memory was refused. Returns the limit that the caller must arm before `finish_growth`.
    pub fn add_buffers(&mut self, buffers: Option<Vec<Buffer>>) -> Option<u32> {
        match buffers {
            Some(buffers) => self.ring.extend(buffers),
            // Senders that find it empty retry, so it works at the size that it has.
            None => self.sizes.depth = self.ring.buffer_count(),
        }
        self.repost_batch = self.sizes.repost_batch.min(self.ring.buffer_count() / 4);
        let must_arm = !self.is_limit_armed && self.count_missing() > 0;
        self.is_limit_armed |= must_arm;
        must_arm.then(|| self.get_limit())
    }

    pub fn finish_growth(&mut self, commands: &mut CommandQueue<P>) {
        self.has_command = false;
        self.repost(commands);
        self.update_trigger(commands);
    }

    /// How many buffers are in received frames.
    #[cfg(test)]
    pub fn count_taken(&self) -> u32 {
        self.taken_count
    }
}
