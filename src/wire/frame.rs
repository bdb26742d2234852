//! What one send work request carries: a header, then messages, one fragment or one control record.
//!
//! The header is a little-endian word: 8 bits of credits, 1 for `is_starved`, 2 for the kind and 21 for the sequence
//! number. A message or fragment has a word with 8 bits of tag and 24 of the whole message's length, and its data starts
//! on a multiple of eight.

use serde::{Deserialize, Serialize};

pub const HEADER_LENGTH: usize = 4;
const RECORD_HEADER_LENGTH: usize = 4;
/// What a frame adds to a single message or a fragment.
pub const OVERHEAD: usize = HEADER_LENGTH + RECORD_HEADER_LENGTH;

const STARVED: u32 = 1 << 8;
const KIND_SHIFT: u32 = 9;
const SEQUENCE_STEP: u32 = 1 << 11;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Messages,
    FirstFragment,
    /// The fragments of a message have consecutive sequence numbers.
    NextFragment,
    /// It has no sequence number.
    Control,
}

impl Kind {
    const ALL: [Self; 4] = [Self::Messages, Self::FirstFragment, Self::NextFragment, Self::Control];
}

/// Orders the frames to one peer, which may travel on different queue pairs. It is stored as the header has it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sequence(u32);

impl Sequence {
    /// Increments it, and returns the previous value.
    #[inline]
    pub fn advance(&mut self) -> Self {
        std::mem::replace(self, Self(self.0.wrapping_add(SEQUENCE_STEP)))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Header(u32);

impl Header {
    #[inline]
    pub fn new(kind: Kind, sequence: Sequence) -> Self {
        Self((kind as u32) << KIND_SHIFT | sequence.0)
    }

    /// `is_starved` says that the sender has run out of credits, and would use a larger window. In a control frame
    /// it asks for the return of the credits that are reserved for such frames.
    #[inline]
    pub fn with_credits(self, credits: u8, is_starved: bool) -> Self {
        Self(self.0 | u32::from(credits) | (u32::from(is_starved) * STARVED))
    }

    #[inline]
    pub fn read(frame: &[u8]) -> Option<Self> {
        frame.first_chunk().map(|&bytes| Self(u32::from_le_bytes(bytes)))
    }

    #[inline]
    pub fn write(self, frame: &mut [u8]) {
        frame[..HEADER_LENGTH].copy_from_slice(&self.0.to_le_bytes());
    }

    #[inline]
    pub fn credits(self) -> u8 {
        self.0 as u8
    }

    pub fn is_starved(self) -> bool {
        self.0 & STARVED != 0
    }

    #[inline]
    pub fn kind(self) -> Kind {
        Kind::ALL[(self.0 >> KIND_SHIFT & 3) as usize]
    }

    pub fn sequence(self) -> Sequence {
        Sequence(self.0 & !(SEQUENCE_STEP - 1))
    }

    /// Whether the frame has messages and this number, and its sender is not starved. It is one comparison.
    #[inline]
    pub fn is_plain(self, expected: Sequence) -> bool {
        self.0 ^ expected.0 < STARVED
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Malformed;

/// Where the data of the next message starts, in a frame that has `used` bytes so far.
#[inline]
pub fn get_data_offset(used: usize) -> usize {
    (used + RECORD_HEADER_LENGTH + 7) & !7
}

/// Starts a message of `length` bytes, or a fragment of one, whose data is at `data_offset`.
#[inline]
pub fn write_record_header(frame: &mut [u8], data_offset: usize, tag: u8, length: usize) {
    let word = (length as u32) << 8 | u32::from(tag);
    frame[data_offset - RECORD_HEADER_LENGTH..data_offset].copy_from_slice(&word.to_le_bytes());
}

/// The tag, the length, and the bytes after the record header.
#[inline]
fn split_record(record: &mut [u8]) -> Option<(u8, usize, &mut [u8])> {
    let (header, rest) = record.split_first_chunk_mut()?;
    let word = u32::from_le_bytes(*header);
    Some((word as u8, (word >> 8) as usize, rest))
}

/// Passes the tag and data of each message to `handle`, and returns their number.
#[inline(always)]
pub fn for_each_message(
    frame: &mut [u8],
    mut handle: impl FnMut(u8, &mut [u8]) -> Result<(), Malformed>,
) -> Result<usize, Malformed> {
    let (mut records, mut count) = (frame.get_mut(HEADER_LENGTH..).ok_or(Malformed)?, 0);
    loop {
        let (tag, length, rest) = split_record(records).ok_or(Malformed)?;
        handle(tag, rest.get_mut(..length).ok_or(Malformed)?)?;
        count += 1;
        if length == rest.len() {
            return Ok(count);
        }
        records = rest.get_mut(get_data_offset(length) - RECORD_HEADER_LENGTH..).ok_or(Malformed)?;
    }
}

/// `None` unless the frame's first record fills it.
#[inline(always)]
pub fn read_single_message(frame: &mut [u8]) -> Option<(Header, u8, &mut [u8])> {
    let (headers, data) = frame.split_first_chunk_mut::<OVERHEAD>()?;
    let (header, (tag, length, _)) = (Header::read(headers)?, split_record(&mut headers[HEADER_LENGTH..])?);
    (length == data.len()).then_some((header, tag, data))
}

/// The tag, the length of the whole message, and the fragment's data.
pub fn read_fragment(frame: &mut [u8]) -> Result<(u8, usize, &mut [u8]), Malformed> {
    frame.get_mut(HEADER_LENGTH..).and_then(split_record).ok_or(Malformed)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    #[test]
    fn the_sequence_wraps_within_its_field() {
        let mut sequence = Sequence::default();
        (0..1 << 21).for_each(|_| _ = sequence.advance());
        assert_eq!(sequence, Sequence::default());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn header_fields_round_trip(kind in 0..4usize, number in 0..1u32 << 21, credits: u8, is_starved: bool) {
            let kind = Kind::ALL[kind];
            let (mut sequence, mut bytes) = (Sequence(number * SEQUENCE_STEP), [0; HEADER_LENGTH]);
            Header::new(kind, sequence).with_credits(credits, is_starved).write(&mut bytes);
            let header = Header::read(&bytes).unwrap();
            prop_assert_eq!((header.kind(), header.sequence()), (kind, sequence));
            prop_assert_eq!((header.credits(), header.is_starved()), (credits, is_starved));
            prop_assert_eq!(header.is_plain(sequence.advance()), kind == Kind::Messages && !is_starved);
            prop_assert!(!header.is_plain(sequence));
        }

        #[test]
        fn messages_round_trip_aligned(messages in vec((any::<u8>(), vec(any::<u8>(), 0..40)), 1..20)) {
            let (mut frame, mut used) = ([0; 1024], HEADER_LENGTH);
            for (tag, data) in &messages {
                let offset = get_data_offset(used);
                write_record_header(&mut frame, offset, *tag, data.len());
                used = offset + data.len();
                frame[offset..used].copy_from_slice(data);
            }
            let (start, mut read) = (frame.as_ptr() as usize, Vec::new());
            let count = for_each_message(&mut frame[..used], |tag, data| {
                assert_eq!((data.as_ptr() as usize - start) % 8, 0);
                read.push((tag, data.to_vec()));
                Ok(())
            });
            prop_assert_eq!((count, &read), (Ok(messages.len()), &messages));
        }

        #[test]
        fn any_bytes_yield_no_more_than_they_hold(mut frame in vec(prop_oneof![Just(0), 0..24u8], 0..64)) {
            let mut byte_count = 0;
            let _ = for_each_message(&mut frame, |_, data| {
                byte_count += RECORD_HEADER_LENGTH + data.len();
                Ok(())
            });
            prop_assert!(byte_count <= frame.len());
        }
    }
}
