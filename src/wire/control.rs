//! The body of a control frame. An empty body only returns credits.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::frame::Sequence;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum AtomicOp {
    Add(u64),
    CompareSwap { expected: u64, new: u64 },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// For a requester that cannot reach the device that does the target's atomics.
    AtomicRequest { id: usize, address: u64, rkey: u32, op: AtomicOp },
    /// Without a value if the target refused.
    AtomicReply { id: usize, old_value: Option<u64> },
    /// The sender is closing gracefully. `end` is the number that its next frame would have had.
    Fin { end: Sequence },
}

impl Control {
    pub fn encode(&self) -> ArrayVec<u8, 48> {
        postcard::to_extend(self, ArrayVec::new()).expect("the longest record has 47 bytes")
    }

    pub fn decode(body: &[u8]) -> Option<Self> {
        postcard::from_bytes(body).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_record_fits() {
        let op = AtomicOp::CompareSwap { expected: u64::MAX, new: u64::MAX };
        let request = Control::AtomicRequest { id: usize::MAX, address: u64::MAX, rkey: u32::MAX, op };
        assert_eq!(Control::decode(&request.encode()), Some(request));
    }

    #[test]
    fn records_have_the_bytes_of_the_wire_version() {
        let op = AtomicOp::CompareSwap { expected: 3, new: 4 };
        let request = Control::AtomicRequest { id: 1, address: 128, rkey: 2, op };
        assert_eq!(*request.encode(), [0, 1, 0x80, 1, 2, 1, 3, 4]);
        assert_eq!(*Control::AtomicReply { id: 1, old_value: Some(5) }.encode(), [1, 1, 1, 5]);
        assert_eq!(*Control::Fin { end: Sequence::default() }.encode(), [2, 0]);
    }
}
