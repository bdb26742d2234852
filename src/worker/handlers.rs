//! The active-message handlers, by tag, and the reassembly of fragmented messages for them.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{operation::EndpointId, resources::ReceivedFrame};
use crate::wire::frame::{self, Kind, Malformed};

const MAX_SPARE_BUFFERS: usize = 8;

/// One call runs at a time in a worker, from the application's progress call, with no lock held.
pub trait Handler: Send + Sync {
    /// `data` is aligned to 8 bytes, and valid only during the call. An error ends the connection.
    fn handle_message(&self, source: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed>;

    /// Offers a fragmented message of `length` bytes, by its first fragment. A sink gets that and all later ones
    /// straight from the receive buffers. Without one, they are joined for `handle_message`.
    fn open_sink(
        &self,
        _source: EndpointId,
        _tag: u8,
        _length: usize,
        _first: &[u8],
    ) -> Option<Box<dyn FragmentSink>> {
        None
    }

    /// Whether `Core::deliver_async` may call it and its sinks too, on the event thread.
    fn is_async_safe(&self) -> bool {
        false
    }
}

/// It is dropped unfinished if its peer fails.
pub trait FragmentSink: Send {
    fn write(&mut self, offset: usize, data: &[u8]);
    fn finish(self: Box<Self>);
}

struct Unregistered;

impl Handler for Unregistered {
    fn handle_message(&self, _: EndpointId, _: u8, _: &mut [u8]) -> Result<(), Malformed> {
        Err(Malformed)
    }
}

enum Destination {
    Sink(Box<dyn FragmentSink>),
    /// Words, for their alignment.
    Heap(Vec<u64>),
}

struct PartialMessage {
    destination: Destination,
    /// The tag and the length, which every fragment repeats.
    record: (u8, usize),
    offset: usize,
}

#[derive(Default)]
struct Reassembly {
    partial_messages: FxHashMap<EndpointId, PartialMessage>,
    spare_buffers: Vec<Vec<u64>>,
}

pub struct HandlerTable {
    handlers: [Box<dyn Handler>; 256],
    /// Never contended, since one frame is delivered at a time.
    reassembly: Mutex<Reassembly>,
}

impl HandlerTable {
    pub fn new() -> Self {
        Self { handlers: std::array::from_fn(|_| Box::new(Unregistered) as _), reassembly: Mutex::default() }
    }

    pub fn register(&mut self, tag: u8, handler: Box<dyn Handler>) {
        self.handlers[usize::from(tag)] = handler;
    }

    /// Whether every message in the frame has a handler that may run on the event thread.
    pub fn is_async_safe(&self, frame: &mut ReceivedFrame) -> bool {
        let check_tag = |tag: u8| self.handlers[usize::from(tag)].is_async_safe().ok_or(Malformed);
        match frame.kind {
            Kind::Messages => frame::for_each_message(frame.bytes_mut(), |tag, _| check_tag(tag)).is_ok(),
            _ => frame::read_fragment(frame.bytes_mut()).and_then(|(tag, ..)| check_tag(tag)).is_ok(),
        }
    }

    /// Returns the number of messages that it has delivered.
    #[inline(always)]
    pub fn dispatch(&self, frame: &mut ReceivedFrame) -> Result<usize, Malformed> {
        let ReceivedFrame { kind, source, endpoint, .. } = *frame;
        if kind != Kind::Messages {
            return self.dispatch_fragment(endpoint, source, kind, frame.bytes_mut());
        }
        frame::for_each_message(
            frame.bytes_mut(),
            #[inline(always)]
            |tag, data| self.dispatch_message(source, tag, data),
        )
    }

    #[inline(always)]
    pub fn dispatch_message(&self, source: EndpointId, tag: u8, data: &mut [u8]) -> Result<(), Malformed> {
        self.handlers[usize::from(tag)].handle_message(source, tag, data)
    }

    #[inline(never)]
    fn dispatch_fragment(
        &self,
        endpoint: EndpointId,
        source: EndpointId,
        kind: Kind,
        bytes: &mut [u8],
    ) -> Result<usize, Malformed> {
        let (tag, length, data) = frame::read_fragment(bytes)?;
        let (handler, reassembly) = (&self.handlers[usize::from(tag)], &mut *self.reassembly.lock());
        let partial = reassembly.partial_messages.remove(&endpoint);
        let mut message = match kind {
            Kind::FirstFragment => {
                let destination = handler
                    .open_sink(source, tag, length, data)
                    .map(Destination::Sink)
                    .unwrap_or_else(|| {
                        let mut words = reassembly.spare_buffers.pop().unwrap_or_default();
                        words.resize(words.len().max(length.div_ceil(8)), 0);
                        Destination::Heap(words)
                    });
                PartialMessage { destination, record: (tag, length), offset: 0 }
            }
            _ => partial.ok_or(Malformed)?,
        };
        let range = message.offset..message.offset + data.len();
        (message.record == (tag, length) && range.end <= length).ok_or(Malformed)?;
        message.offset = range.end;
        match &mut message.destination {
            Destination::Sink(sink) => sink.write(range.start, data),
            Destination::Heap(words) => as_bytes(words)[range].copy_from_slice(data),
        }
        if message.offset < length {
            reassembly.partial_messages.insert(endpoint, message);
            return Ok(0);
        }
        match message.destination {
            Destination::Sink(sink) => sink.finish(),
            Destination::Heap(mut words) => {
                handler.handle_message(source, tag, &mut as_bytes(&mut words)[..length])?;
                reassembly.spare_buffers.truncate(MAX_SPARE_BUFFERS - 1);
                reassembly.spare_buffers.push(words);
            }
        }
        Ok(1)
    }
}

fn as_bytes(words: &mut [u64]) -> &mut [u8] {
    // SAFETY: the words cover that length, and any bytes are valid in them.
    unsafe { std::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(words)) }
}
