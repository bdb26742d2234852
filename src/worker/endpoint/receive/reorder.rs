//! Puts a peer's frames in order, since they may travel on different queue pairs.

use std::collections::BTreeMap;

use crate::{
    wire::frame::Sequence,
    worker::resources::{DeliveryQueue, ReceivedFrame},
};

#[derive(Default)]
pub struct ReorderBuffer {
    expected: Sequence,
    /// Each holds a credit, which bounds their number.
    out_of_order: BTreeMap<Sequence, ReceivedFrame>,
}

impl ReorderBuffer {
    #[inline]
    pub fn expected(&self) -> Sequence {
        self.expected
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.out_of_order.is_empty()
    }

    /// The caller has the expected frame.
    #[inline]
    pub fn advance(&mut self) {
        self.expected.advance();
    }

    /// Queues the expected frame, and those that have waited for it.
    #[inline]
    pub fn push_expected(&mut self, frame: ReceivedFrame, deliveries: &mut DeliveryQueue) {
        deliveries.push_frame(frame);
        self.advance();
        while !self.is_empty()
            && let Some(frame) = self.out_of_order.remove(&self.expected)
        {
            deliveries.push_frame(frame);
            self.advance();
        }
    }

    /// Returns an earlier frame with the same number.
    pub fn defer(&mut self, sequence: Sequence, frame: ReceivedFrame) -> Option<ReceivedFrame> {
        self.out_of_order.insert(sequence, frame)
    }

    pub fn pop_deferred(&mut self) -> Option<ReceivedFrame> {
        self.out_of_order.pop_first().map(|(_, frame)| frame)
    }
}
