//! The rendezvous that copies: the sender streams fragments as fast as its link takes them.

use std::collections::VecDeque;

use super::{
    deferred::{Deferred, defer},
    delivery::{Read, complete_receive},
    platform::{Link, Platform, ReceiveBuffer, SendBuffer, Status},
    reorder::Reorder,
    send::complete_send,
    state::Thread,
};
use crate::wire::{
    frame::Malformed,
    tagged::{FragmentHeader, Kind, Reply, encode_record},
};

/// For one link in one call, so that a link that never refuses does not keep the caller from its other work.
const MAX_FRAGMENTS_PER_CALL: usize = 32;

pub(super) struct IncomingStream<P: Platform> {
    receive: P::Receive,
    status: Status,
    /// The bytes that are still to come.
    remaining: std::ops::Range<usize>,
    reorder: Reorder<Vec<u8>>,
}

impl<P: Platform> IncomingStream<P> {
    fn append(&mut self, data: &[u8]) -> Result<(), Malformed> {
        (1..=self.remaining.len()).contains(&data.len()).ok_or(Malformed)?;
        self.receive.write(self.remaining.start, data);
        self.remaining.start += data.len();
        Ok(())
    }
}

pub(super) struct OutgoingStream<P: Platform> {
    send: P::Send,
    header: FragmentHeader,
    remaining: std::ops::Range<usize>,
}

pub(super) fn accept_stream<P: Platform>(platform: &P, read: Read<P>) {
    let (length, Read { link, receive, token, status }) = (read.get_length(), read);
    let stream = IncomingStream { receive, status, remaining: 0..length, reorder: Reorder::default() };
    let receive_token = platform.lock().incoming_streams.insert(stream) as u32;
    platform.send_bytes(link, Kind::Reply, &encode_record(&Reply::Accept { token, receive_token, length }));
}

/// `thread` is `None` in a handler.
pub(super) fn handle_fragment<P: Platform>(
    platform: &P,
    thread: Option<Thread>,
    bytes: &[u8],
) -> Result<(), Malformed> {
    let (FragmentHeader { receive_token, index }, data) = FragmentHeader::decode(bytes)?;
    let mut state = platform.lock();
    let thread = thread.unwrap_or(state.handler_thread);
    let stream = state.incoming_streams.get_mut(receive_token as usize).ok_or(Malformed)?;
    if thread == Thread::Event && !stream.receive.is_plain() {
        let copy = state.store_bytes(bytes.into());
        drop(state);
        defer(platform, Deferred::Fragment(copy));
        return Ok(());
    }
    if !stream.reorder.try_advance(index) {
        return stream.reorder.defer(index, data.to_vec());
    }
    stream.append(data)?;
    while let Some(data) = stream.reorder.pop_expected() {
        stream.append(&data)?;
    }
    if stream.remaining.is_empty() {
        let IncomingStream { receive, status, .. } = state.incoming_streams.remove(receive_token as usize);
        drop(state);
        complete_receive(platform, thread, receive, status);
    }
    Ok(())
}

pub(super) fn start_stream<P: Platform>(
    platform: &P,
    thread: Thread,
    link: P::Link,
    send: P::Send,
    receive_token: u32,
    length: usize,
) {
    let stream =
        OutgoingStream { send, header: FragmentHeader { receive_token, index: 0 }, remaining: 0..length };
    platform.lock().outgoing_streams.entry(link).or_default().push_back(stream);
    advance_link(platform, thread, link);
}

/// Returns the number of fragments that it has sent.
pub(super) fn advance_streams<P: Platform>(platform: &P, thread: Thread) -> usize {
    let links: Vec<_> = platform.lock().outgoing_streams.keys().copied().collect();
    links.into_iter().map(|link| advance_link(platform, thread, link)).sum()
}

/// The link's streams leave the table meanwhile, so that no other call sends their fragments.
fn advance_link<P: Platform>(platform: &P, thread: Thread, link: P::Link) -> usize {
    let Some(mut streams) = platform.lock().outgoing_streams.remove(&link) else { return 0 };
    let may_send = |stream: &OutgoingStream<P>| {
        thread == Thread::Application || (link.is_native() && stream.send.is_plain())
    };
    let (mut fragment_count, mut finished) = (0, Vec::new());
    while fragment_count < MAX_FRAGMENTS_PER_CALL
        && let Some(index) = streams.iter().position(may_send)
        && let OutgoingStream { send, header, remaining } = &mut streams[index]
        && let length @ 1.. = platform.try_send_fragment(link, *header, send, remaining.clone())
    {
        (remaining.start, header.index) = (remaining.start + length, header.index.wrapping_add(1));
        fragment_count += 1;
        if remaining.start == remaining.end {
            finished.extend(streams.remove(index));
        }
    }
    if !streams.is_empty() {
        restore_streams(platform, link, streams);
    }
    // Last, since a completion's callback may wait for the other streams.
    finished.into_iter().for_each(|stream| complete_send(platform, thread, stream.send, Some(link)));
    fragment_count
}

fn restore_streams<P: Platform>(platform: &P, link: P::Link, mut streams: VecDeque<OutgoingStream<P>>) {
    let mut state = platform.lock();
    let newer_streams = state.outgoing_streams.entry(link).or_default();
    streams.append(newer_streams);
    *newer_streams = streams;
    drop(state);
    platform.request_progress();
}
