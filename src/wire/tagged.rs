//! The messages of tag matching and of the rendezvous, on our own transport and on others.

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::frame::Malformed;

/// The transport carries it beside the message, as its own tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// An `Envelope` and the data.
    Eager,
    /// The same with a 32-bit sequence number between them, for a transport that may reorder.
    SequencedEager,
    /// An `Announcement`, and the data or the description of a region that holds it.
    Announcement,
    Reply,
    /// A `FragmentHeader` and a part of the data.
    Fragment,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Eager, Self::SequencedEager, Self::Announcement, Self::Reply, Self::Fragment];
}

pub const MAX_HEADER_LENGTH: usize = 64;
pub type HeaderBytes = ArrayVec<u8, MAX_HEADER_LENGTH>;

/// A context, which is a communicator's index in one process, and a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ChannelKey(u64);

impl ChannelKey {
    #[inline(always)]
    pub const fn new(context: u32, rank: i32) -> Self {
        Self((context as u64) << 32 | rank as u32 as u64)
    }

    #[inline(always)]
    pub fn context(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn rank(self) -> i32 {
        self.0 as i32
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }
}

/// The receiver's context, the sender's rank, and the tag.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    pub key: ChannelKey,
    pub tag: i32,
}

impl Envelope {
    pub const LENGTH: usize = 12;

    #[inline(always)]
    pub fn encode(self) -> [u8; Self::LENGTH] {
        let mut bytes = [0; _];
        bytes[..8].copy_from_slice(&self.key.0.to_le_bytes());
        bytes[8..].copy_from_slice(&self.tag.to_le_bytes());
        bytes
    }

    #[inline(always)]
    pub fn encode_with_sequence(self, sequence: u32) -> [u8; Self::LENGTH + 4] {
        let mut bytes = [0; _];
        bytes[..Self::LENGTH].copy_from_slice(&self.encode());
        bytes[Self::LENGTH..].copy_from_slice(&sequence.to_le_bytes());
        bytes
    }

    /// With the bytes that follow it.
    #[inline(always)]
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (envelope, rest) = bytes.split_first_chunk::<{ Self::LENGTH }>().ok_or(Malformed)?;
        let (key, tag) = envelope.split_first_chunk().ok_or(Malformed)?;
        let key = ChannelKey(u64::from_le_bytes(*key));
        Ok((Self { key, tag: split_word(tag)?.0.cast_signed() }, rest))
    }
}

/// The envelope, the sequence number and the data of an eager message.
#[inline(always)]
pub fn decode_eager(bytes: &[u8], is_sequenced: bool) -> Result<(Envelope, Option<u32>, &[u8]), Malformed> {
    let (envelope, rest) = Envelope::decode(bytes)?;
    if is_sequenced {
        split_word(rest).map(|(sequence, data)| (envelope, Some(sequence), data))
    } else {
        Ok((envelope, None, rest))
    }
}

/// A little-endian word, and the bytes that follow it.
#[inline(always)]
fn split_word(bytes: &[u8]) -> Result<(u32, &[u8]), Malformed> {
    bytes.split_first_chunk().map(|(word, rest)| (u32::from_le_bytes(*word), rest)).ok_or(Malformed)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    /// The data follows.
    Eager,
    /// The data follows, and the sender waits for `Reply::Done` with this token.
    Synchronous { token: u32 },
    /// The sender keeps the data until a `Reply` with this token. A region's description may follow.
    Rendezvous { token: u32, length: usize },
}

/// The general form of a message that is to be matched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announcement {
    pub envelope: Envelope,
    /// Names the communicator if the sender does not know the receiver's context. The envelope then has the sender's.
    pub global_id: Option<u128>,
    pub sequence: Option<u32>,
    pub protocol: Protocol,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The receiver needs nothing more of the send with this token.
    Done { token: u32 },
    /// It wants the first `length` bytes, as fragments with `receive_token`.
    Accept { token: u32, receive_token: u32, length: usize },
}

/// For an `Announcement` or a `Reply`.
pub fn encode_record(record: &impl Serialize) -> HeaderBytes {
    postcard::to_extend(record, HeaderBytes::new()).expect("the longest record has 57 bytes")
}

/// With the bytes that follow it.
pub fn decode_record<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<(T, &'a [u8]), Malformed> {
    postcard::take_from_bytes(bytes).map_err(|_| Malformed)
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FragmentHeader {
    pub receive_token: u32,
    /// Counts the fragments of one message from 0, and wraps.
    pub index: u32,
}

impl FragmentHeader {
    pub const LENGTH: usize = 8;

    pub fn encode(self) -> [u8; Self::LENGTH] {
        (u64::from(self.index) << 32 | u64::from(self.receive_token)).to_le_bytes()
    }

    /// With the fragment's data.
    pub fn decode(bytes: &[u8]) -> Result<(Self, &[u8]), Malformed> {
        let (receive_token, rest) = split_word(bytes)?;
        split_word(rest).map(|(index, data)| (Self { receive_token, index }, data))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_announcement_fits() {
        let announcement = Announcement {
            envelope: Envelope { key: ChannelKey(u64::MAX), tag: i32::MIN },
            global_id: Some(u128::MAX),
            sequence: Some(u32::MAX),
            protocol: Protocol::Rendezvous { token: u32::MAX, length: usize::MAX },
        };
        let bytes = encode_record(&announcement);
        assert_eq!((bytes.len(), decode_record(&bytes)), (57, Ok((announcement, &[][..]))));
    }

    #[test]
    fn headers_have_the_bytes_of_the_wire_version() {
        let envelope = Envelope { key: ChannelKey::new(0, 1), tag: -2 };
        assert_eq!(envelope.encode(), [1, 0, 0, 0, 0, 0, 0, 0, 0xfe, 0xff, 0xff, 0xff]);
        assert_eq!(Envelope::decode(&envelope.encode()), Ok((envelope, &[][..])));
        let protocol = Protocol::Rendezvous { token: 5, length: 128 };
        let announcement = Announcement { envelope, global_id: None, sequence: Some(4), protocol };
        assert_eq!(*encode_record(&announcement), [1, 3, 0, 1, 4, 2, 5, 0x80, 1]);
        assert_eq!(*encode_record(&Reply::Accept { token: 1, receive_token: 2, length: 3 }), [1, 1, 2, 3]);
        assert_eq!(FragmentHeader { receive_token: 1, index: 2 }.encode(), [1, 0, 0, 0, 2, 0, 0, 0]);
    }

    #[test]
    fn short_headers_are_malformed() {
        assert_eq!(Envelope::decode(&[0; Envelope::LENGTH - 1]), Err(Malformed));
        assert_eq!(FragmentHeader::decode(&[0; FragmentHeader::LENGTH - 1]), Err(Malformed));
        assert_eq!(decode_record::<Reply>(&[1, 1]), Err(Malformed));
    }
}
