//! What must hold for any frame, private data or address: no panic, and nothing read from outside it.

use btl_verbs::wire::{
    connection::{Address, Reply, Request},
    control::Control,
    frame,
    tagged::{self, Announcement, FragmentHeader},
};

/// The fuzzer could never guess a random one.
const SECRET: [u8; 16] = [0; 16];

pub fn check(bytes: &[u8]) {
    if let Ok(address) = Address::decode(bytes) {
        assert_eq!(Address::decode(&address.encode()), Ok(address));
    }
    if let Some(request) = Request::admit(bytes, &SECRET) {
        assert!(request.secret == SECRET && request.params.is_valid());
    }
    if let Some(reply) = Reply::decode(bytes) {
        assert_eq!(Reply::decode(&reply.encode()), Some(reply));
    }
    if let Some(control) = Control::decode(bytes) {
        assert_eq!(Control::decode(&control.encode()), Some(control));
    }

    check_tagged(bytes);

    let mut copy = bytes.to_vec();
    if let Ok((_, _, data)) = frame::read_fragment(&mut copy) {
        assert_eq!(*data, bytes[frame::OVERHEAD..]);
    }
    let mut unread = copy.as_ptr_range();
    let _ = frame::for_each_message(&mut copy, |_, data| {
        let message = data.as_ptr_range();
        assert!(unread.start < message.start && message.end <= unread.end);
        unread.start = message.end;
        Ok(())
    });
}

fn check_tagged(bytes: &[u8]) {
    if let Ok((envelope, sequence, data)) = tagged::decode_eager(bytes, true) {
        assert_eq!([&envelope.encode()[..], &sequence.unwrap().to_le_bytes(), data].concat(), bytes);
    }
    if let Ok((header, data)) = FragmentHeader::decode(bytes) {
        assert_eq!([&header.encode(), data].concat(), bytes);
    }
    if let Ok((record, _)) = tagged::decode_record::<Announcement>(bytes) {
        assert_eq!(tagged::decode_record(&tagged::encode_record(&record)), Ok((record, &[][..])));
    }
    if let Ok((record, _)) = tagged::decode_record::<tagged::Reply>(bytes) {
        assert_eq!(tagged::decode_record(&tagged::encode_record(&record)), Ok((record, &[][..])));
    }
}
