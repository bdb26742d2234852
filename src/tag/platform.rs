//! All that matching and the rendezvous take from their surroundings.

use std::{hash::Hash, ops::DerefMut};

use super::{delivery::Read, state::State};
use crate::wire::tagged::{Envelope, FragmentHeader, Kind};

/// What a receive or a probe has matched.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Status {
    pub envelope: Envelope,
    /// That of the message. The receive is truncated if its capacity is less.
    pub length: usize,
}

/// The way to one peer.
pub trait Link: Copy + Eq + Hash {
    /// Whether it is our own transport, which keeps messages in order and which the event thread may use.
    fn is_native(self) -> bool;
}

pub trait SendBuffer {
    fn length(&self) -> usize;
    /// Whether it is contiguous host memory, which the event thread may access.
    fn is_plain(&self) -> bool;
    /// Each call continues where the previous one has ended.
    fn read(&self, offset: usize, target: &mut [u8]);
}

pub trait ReceiveBuffer {
    fn capacity(&self) -> usize;
    /// Whether it is contiguous host memory, which the event thread may access.
    fn is_plain(&self) -> bool;
    /// Each call continues where the previous one has ended, and stays within the capacity. It may be called under
    /// the lock.
    fn write(&mut self, offset: usize, data: &[u8]);
}

/// The event thread calls only the methods that say so, and those only with native links and plain buffers.
pub trait Platform: Sized {
    type Link: Link;
    type Send: SendBuffer;
    type Receive: ReceiveBuffer;

    /// Also on the event thread.
    fn lock(&self) -> impl DerefMut<Target = State<Self>>;

    /// Asks for a call of `progress`. Also on the event thread.
    fn request_progress(&self);

    /// The link to a source in the communicator of `receive`.
    fn find_link(&self, receive: &Self::Receive, source: i32) -> Option<Self::Link>;

    /// The longest message, with its header, that should not wait for its receive.
    fn get_eager_limit(&self, link: Self::Link) -> usize;

    /// The longest message that `send_bytes` may be given.
    fn get_inline_limit(&self, link: Self::Link) -> usize {
        self.get_eager_limit(link)
    }

    /// Sends a copy of `bytes`, after the earlier messages. Also on the event thread.
    fn send_bytes(&self, link: Self::Link, kind: Kind, bytes: &[u8]);

    /// Like `send_bytes`, for a message that starts or ends a large transfer, and so should not wait for later ones.
    fn send_urgent_bytes(&self, link: Self::Link, kind: Kind, bytes: &[u8]) {
        self.send_bytes(link, kind, bytes);
    }

    /// Sends `header` and the data after the earlier messages, and completes `send`.
    fn send_eager(&self, link: Self::Link, kind: Kind, header: &[u8], send: Self::Send);

    /// Lets the peer read the data until `send` completes, if it can. The region's description is added to `bytes`.
    fn expose(&self, link: Self::Link, send: &mut Self::Send, bytes: &mut Vec<u8>);

    /// Sends some of the bytes in `range`, and returns their number, or 0 if it must wait. Also on the event thread.
    fn try_send_fragment(
        &self,
        link: Self::Link,
        header: FragmentHeader,
        send: &Self::Send,
        range: std::ops::Range<usize>,
    ) -> usize;

    /// Reads from a peer's region into a plain buffer, and passes the outcome to `finish_read`. Also on the event thread.
    fn start_read(&self, read: Read<Self>, region: &[u8]);

    /// On the event thread: a send needs nothing more but its completion.
    fn handle_finished_send(&self, _send: &mut Self::Send) {}

    /// The same for a receive.
    fn handle_finished_receive(&self, _receive: &mut Self::Receive) {}

    /// `last_link` has carried fragments of it, which its transport may not have sent yet.
    fn complete_send(&self, send: Self::Send, last_link: Option<Self::Link>);

    /// Without a status, the source cannot be reached.
    fn complete_receive(&self, receive: Self::Receive, status: Option<Status>);
}
