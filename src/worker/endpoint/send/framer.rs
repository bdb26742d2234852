//! Puts messages into numbered frames: several in one, or one in several.

use crate::{
    memory::Buffer,
    wire::frame::{self, Header, Kind, Sequence},
    worker::{
        config::Config,
        endpoint::qp_set::QpSet,
        operation::Slices,
        provider::Provider,
        qp::Priority,
        resources::{QpKey, Resources},
    },
};

#[inline]
pub fn get_length([header, payload]: Slices) -> usize {
    header.len() + payload.len()
}

/// Fills `target` with what follows the first `offset` bytes of the message.
#[inline]
pub fn gather([header, payload]: Slices, offset: usize, target: &mut [u8]) {
    let header_rest = header.get(offset..).unwrap_or_default();
    let (header_target, payload_target) = target.split_at_mut(header_rest.len().min(target.len()));
    header_target.copy_from_slice(&header_rest[..header_target.len()]);
    payload_target.copy_from_slice(&payload[offset.saturating_sub(header.len())..][..payload_target.len()]);
}

/// A frame that is being filled. Its credit and its WQE are reserved, so nothing can keep it from being posted.
pub struct OpenFrame {
    buffer: Buffer,
    used: usize,
    capacity: usize,
    qp: QpKey,
}

impl OpenFrame {
    #[inline(always)]
    pub fn has_capacity_for(&self, length: usize) -> bool {
        frame::get_data_offset(self.used) + length <= self.capacity
    }

    #[inline(always)]
    pub fn append(&mut self, tag: u8, length: usize, fill: impl FnOnce(&mut [u8])) {
        let offset = frame::get_data_offset(self.used);
        self.used = offset + length;
        let bytes = &mut self.buffer.bytes_mut()[..offset + length];
        frame::write_record_header(bytes, offset, tag, length);
        fill(&mut bytes[offset..]);
    }
}

pub struct Framer {
    next_sequence: Sequence,
    /// A longer message is fragmented, because the peer lacks the larger receive queues or cannot connect them.
    max_queue_size: usize,
}

impl Framer {
    pub fn new(config: &Config) -> Self {
        Self {
            next_sequence: Sequence::default(),
            max_queue_size: config.queues[config.queues.len() - 1].size as usize,
        }
    }

    pub fn next_sequence(&self) -> Sequence {
        self.next_sequence
    }

    #[inline(always)]
    pub fn take_sequence(&mut self) -> Sequence {
        self.next_sequence.advance()
    }

    pub fn limit_queue_size(&mut self, size: usize) {
        self.max_queue_size = self.max_queue_size.min(size);
    }

    #[inline]
    pub fn fits_one_frame(&self, length: usize) -> bool {
        length <= self.max_queue_size
    }

    pub fn get_max_unfragmented_length(&self, config: &Config) -> usize {
        config.max_unfragmented_length.min(self.max_queue_size)
    }

    /// Whether a message that is given as slices is fragmented. That also pipelines its copies with its transfer.
    #[inline]
    pub fn is_fragmented(&self, config: &Config, length: usize) -> bool {
        length > config.max_unfragmented_length || !self.fits_one_frame(length)
    }

    /// For up to `message_count` messages of about `length` bytes. `None` if it must wait.
    #[inline(always)]
    pub fn open_frame<P: Provider>(
        &self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        length: usize,
        message_count: usize,
    ) -> Option<OpenFrame> {
        let queues = &resources.config.queues;
        let queue_index =
            (resources.primary_queue..queues.len()).find(|&index| queues[index].size as usize >= length);
        let queue_index = queue_index.filter(|_| self.fits_one_frame(length))?;
        let frame_size = length.max(resources.max_fragment_length) + frame::OVERHEAD;
        let size = (length + frame::OVERHEAD).saturating_mul(message_count).min(frame_size);
        let qp = qps.find_or_connect(resources, queue_index)?;
        let buffer = qp.reserve_frame(resources, Priority::Message, size)?;
        Some(OpenFrame {
            capacity: buffer.capacity().min(frame_size),
            buffer,
            used: frame::HEADER_LENGTH,
            qp: qp.key(),
        })
    }

    #[inline]
    pub fn post<P: Provider>(&mut self, qps: &mut QpSet<P>, resources: &mut Resources<P>, frame: OpenFrame) {
        let qp = qps.find(frame.qp).expect("a queue pair is removed only after its open frame is posted");
        qp.post_frame(resources, Header::new(Kind::Messages, self.take_sequence()), frame.buffer, frame.used);
    }

    /// Whether `post_fragments` would post the whole message now.
    pub fn can_post_fragments<P: Provider>(
        &self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        length: usize,
    ) -> bool {
        let (count, size) = divide(length, resources.max_fragment_length);
        qps.find_or_connect(resources, resources.primary_queue).is_some_and(|qp| {
            qp.can_reserve(count as u32, Priority::Message)
                && resources.pools[qp.device()].has_free(
                    count,
                    frame::OVERHEAD + size,
                    &mut resources.commands,
                )
        })
    }

    /// Posts as much as it can from `offset` on, and returns the new offset. No other frame may come in between.
    pub fn post_fragments<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        (tag, length): (u8, usize),
        fill: impl Fn(usize, &mut [u8]),
        mut offset: usize,
    ) -> usize {
        let (_, size) = divide(length, resources.max_fragment_length);
        while offset < length
            && let Some(qp) = qps.find_or_connect(resources, resources.primary_queue)
            && let Some(mut buffer) = qp.reserve_frame(resources, Priority::Message, frame::OVERHEAD + size)
        {
            let used = frame::OVERHEAD + size.min(length - offset);
            frame::write_record_header(buffer.bytes_mut(), frame::OVERHEAD, tag, length);
            fill(offset, &mut buffer.bytes_mut()[frame::OVERHEAD..used]);
            let kind = if offset == 0 { Kind::FirstFragment } else { Kind::NextFragment };
            qp.post_frame(resources, Header::new(kind, self.take_sequence()), buffer, used);
            offset += used - frame::OVERHEAD;
        }
        offset
    }
}

/// How many fragments a message takes, and the length of each. Equal ones keep the pipeline fullest.
fn divide(length: usize, max_fragment_length: usize) -> (usize, usize) {
    let count = length.div_ceil(max_fragment_length);
    (count, length.div_ceil(count))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn fragments_join_to_the_message(header_length in 0..40usize, payload_length in 1..200usize, max in 1..90usize) {
            let message: Vec<_> = (0..header_length + payload_length).map(|index| index as u8).collect();
            let ((count, size), mut joined) = (divide(message.len(), max), vec![0; message.len()]);
            prop_assert!(size <= max && message.len().div_ceil(size) <= count);
            for (index, fragment) in joined.chunks_mut(size).enumerate() {
                gather(message.split_at(header_length).into(), index * size, fragment);
            }
            prop_assert_eq!(joined, message);
        }
    }
}
