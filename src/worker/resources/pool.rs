//! Registered buffers for outgoing frames, in a few size classes. The event thread grows a class that runs out.

use super::{Command, CommandQueue};
use crate::{
    memory::{Buffer, CACHE_LINE},
    worker::{config::Config, provider::Provider},
};

const SMALL_SIZES: [usize; 2] = [256, 2048];
const MIN_BLOCK_LENGTH: usize = 8 << 10;
const MAX_BLOCK_LENGTH: usize = 1 << 20;
/// What all queue pairs together may hold in unsignaled sends.
const MAX_UNSIGNALED_BYTES: usize = 128 << 10;
/// What each may hold of the smaller buffers regardless.
const MAX_UNSIGNALED_BYTES_PER_QP: usize = 8 << 10;
/// How often a class runs out, after it was refused locked memory, before it wakes the event thread again.
const MISSES_AFTER_REFUSAL: u32 = 4096;

struct SizeClass {
    size: usize,
    count: usize,
    /// Last in, first out, which keeps the few that are in use in the CPU's cache.
    free: Vec<Buffer>,
    /// `u32::MAX` while it is being grown.
    misses_until_growth: u32,
}

/// It must be given a buffer of the largest class at once, so that a send can always go on.
pub struct BufferPool {
    classes: Vec<SizeClass>,
    max_class_count: usize,
    unsignaled_bytes: usize,
    device: usize,
}

impl BufferPool {
    pub fn new(device: usize, config: &Config) -> Self {
        let primary = config.find_primary_queue();
        let small = SMALL_SIZES.into_iter().filter(|&size| size < config.get_frame_size(primary));
        let frames = (primary..config.queues.len()).map(|index| config.get_frame_size(index));
        let mut sizes: Vec<_> = small.chain(frames).map(|size| size.next_multiple_of(CACHE_LINE)).collect();
        sizes.dedup();
        let create_class = |size| SizeClass { size, count: 0, free: Vec::new(), misses_until_growth: 0 };
        let classes = sizes.into_iter().map(create_class).collect();
        Self { classes, max_class_count: config.max_pool_buffers, unsignaled_bytes: 0, device }
    }

    pub fn largest_class(&self) -> usize {
        self.classes.len() - 1
    }

    pub fn max_buffer_size(&self) -> usize {
        self.classes[self.largest_class()].size
    }

    #[inline]
    fn find_class(&self, length: usize) -> usize {
        self.classes
            .iter()
            .position(|class| class.size >= length)
            .expect("no frame exceeds the largest class")
    }

    /// `None` until a buffer of the largest class comes back.
    #[inline]
    pub fn take<P: Provider>(&mut self, length: usize, commands: &mut CommandQueue<P>) -> Option<Buffer> {
        let class = self.find_class(length);
        self.classes[class].free.pop().or_else(|| {
            self.request_growth(class, commands);
            self.classes[class..].iter_mut().find_map(|larger| larger.free.pop())
        })
    }

    /// Whether `take` will succeed `count` times without a larger class.
    #[inline]
    pub fn has_free<P: Provider>(
        &mut self,
        count: usize,
        length: usize,
        commands: &mut CommandQueue<P>,
    ) -> bool {
        let class = self.find_class(length);
        let has_enough = self.classes[class].free.len() >= count;
        if !has_enough {
            self.request_growth(class, commands);
        }
        has_enough
    }

    #[inline]
    pub fn put(&mut self, buffer: Buffer) {
        self.classes[buffer.id() as usize].free.push(buffer);
    }

    /// Whether a queue pair that has `held_bytes` in unsignaled sends may hold a buffer of `size` bytes in one more.
    #[inline]
    pub fn admit_unsignaled<P: Provider>(
        &mut self,
        size: usize,
        held_bytes: usize,
        commands: &mut CommandQueue<P>,
    ) -> bool {
        let is_in_budget = self.unsignaled_bytes + size <= MAX_UNSIGNALED_BYTES;
        let is_admitted = match size == self.max_buffer_size() {
            // `take` relies on one of the largest being free, or coming back promptly.
            true => is_in_budget && self.has_free(1, size, commands),
            false => is_in_budget || held_bytes + size < MAX_UNSIGNALED_BYTES_PER_QP,
        };
        self.unsignaled_bytes += if is_admitted { size } else { 0 };
        is_admitted
    }

    #[inline]
    pub fn put_unsignaled(&mut self, buffer: Buffer) {
        self.unsignaled_bytes -= buffer.capacity();
        self.put(buffer);
    }

    #[cold]
    fn request_growth<P: Provider>(&mut self, index: usize, commands: &mut CommandQueue<P>) {
        let class = &mut self.classes[index];
        if class.misses_until_growth == 0 && class.count < self.max_class_count {
            class.misses_until_growth = u32::MAX;
            commands.push(Command::GrowPool { device: self.device, class: index });
        } else {
            class.misses_until_growth = class.misses_until_growth.saturating_sub(1);
        }
    }

    /// The number and the size of the buffers that the class should get next.
    pub fn plan_growth(&self, class: usize) -> (usize, usize) {
        let SizeClass { size, count, .. } = self.classes[class];
        let added_count = ((count * size).clamp(MIN_BLOCK_LENGTH, MAX_BLOCK_LENGTH) / size).max(1);
        (added_count.min(self.max_class_count - count), size)
    }

    /// `buffers` is empty if locked memory was refused.
    pub fn finish_growth(&mut self, index: usize, mut buffers: Vec<Buffer>) {
        let class = &mut self.classes[index];
        class.misses_until_growth = if buffers.is_empty() { MISSES_AFTER_REFUSAL } else { 0 };
        class.count += buffers.len();
        buffers.iter_mut().for_each(|buffer| buffer.set_id(index as u64));
        class.free.reserve(class.count);
        class.free.extend(buffers.into_iter().rev());
    }

    /// How many buffers are in frames or with the device.
    #[cfg(test)]
    pub fn count_taken(&self) -> usize {
        self.classes.iter().map(|class| class.count - class.free.len()).sum()
    }
}
