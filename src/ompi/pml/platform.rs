//! What `tag/` gets from Open MPI and from the two kinds of link.

use std::ops::{DerefMut, Range};

use super::{
    Pml,
    data::Data,
    link::{PeerLink, worker},
    progress::request_progress,
    request::Transfer,
};
use crate::{
    ompi::abi::pml_layout::{MPI_ERR_OTHER, MPI_ERR_TRUNCATE, MpiStatus},
    tag::{Platform, Read, ReceiveBuffer, SendBuffer, State, Status},
    wire::tagged::{FragmentHeader, Kind},
};

impl SendBuffer for Transfer {
    fn length(&self) -> usize {
        self.data().length
    }

    fn is_plain(&self) -> bool {
        self.data().is_plain()
    }

    fn read(&self, offset: usize, target: &mut [u8]) {
        self.data().read(offset, target);
    }
}

impl ReceiveBuffer for Transfer {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.data().length
    }

    fn is_plain(&self) -> bool {
        self.data().is_plain()
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, data: &[u8]) {
        self.data_mut().write(offset, data);
    }
}

impl Pml {
    /// Sends `header` and the data if that needs no waiting, so that the send is complete.
    #[inline(always)]
    pub(super) fn try_send(&self, link: PeerLink, kind: Kind, header: &[u8], data: &Data) -> bool {
        match link {
            PeerLink::Worker(peer) => worker::try_send(self, peer, kind, header, data),
            PeerLink::Btl(link) => link.try_send(self, kind, header, data),
        }
    }
}

impl Platform for Pml {
    type Link = PeerLink;
    type Send = Transfer;
    type Receive = Transfer;

    #[inline(always)]
    fn lock(&self) -> impl DerefMut<Target = State<Self>> {
        self.state.lock()
    }

    fn request_progress(&self) {
        request_progress(self);
    }

    fn find_link(&self, receive: &Transfer, source: i32) -> Option<PeerLink> {
        // SAFETY: the request holds a reference to its communicator.
        unsafe { self.find_peer_link(receive.communicator(), source) }
    }

    #[inline(always)]
    fn get_eager_limit(&self, link: PeerLink) -> usize {
        match link {
            PeerLink::Worker(_) => worker::get_eager_limit(self),
            PeerLink::Btl(link) => link.eager_limit(),
        }
    }

    fn get_inline_limit(&self, link: PeerLink) -> usize {
        match link {
            PeerLink::Worker(_) => worker::get_eager_limit(self),
            PeerLink::Btl(link) => link.max_message_length(),
        }
    }

    fn send_bytes(&self, link: PeerLink, kind: Kind, bytes: &[u8]) {
        match link {
            _ if self.try_send(link, kind, bytes, &Data::EMPTY) => {}
            PeerLink::Worker(peer) => worker::queue_message(self, peer, kind, bytes, None),
            PeerLink::Btl(link) => link.queue_message(self, kind, bytes, None),
        }
    }

    fn send_urgent_bytes(&self, link: PeerLink, kind: Kind, bytes: &[u8]) {
        match link {
            PeerLink::Worker(peer) if worker::try_send_uncoalesced(self, peer, kind, bytes) => {}
            _ => self.send_bytes(link, kind, bytes),
        }
    }

    fn send_eager(&self, link: PeerLink, kind: Kind, header: &[u8], send: Transfer) {
        match link {
            PeerLink::Worker(peer) => worker::queue_message(self, peer, kind, header, Some(send)),
            PeerLink::Btl(link) => link.queue_message(self, kind, header, Some(send)),
        }
    }

    fn expose(&self, link: PeerLink, send: &mut Transfer, bytes: &mut Vec<u8>) {
        match link {
            PeerLink::Worker(peer) => worker::expose(self, peer, send, bytes),
            PeerLink::Btl(link) => link.expose(send, bytes),
        }
    }

    fn try_send_fragment(
        &self,
        link: PeerLink,
        header: FragmentHeader,
        send: &Transfer,
        range: Range<usize>,
    ) -> usize {
        let fill = |target: &mut [u8]| {
            let (header_target, data_target) = target.split_at_mut(FragmentHeader::LENGTH);
            header_target.copy_from_slice(&header.encode());
            send.data().read(range.start, data_target);
        };
        let length = FragmentHeader::LENGTH + range.len();
        let sent_length = match link {
            PeerLink::Worker(peer) => worker::try_send_fragment(self, peer, length, fill),
            PeerLink::Btl(link) => link.try_send_fragment(self, length, fill),
        };
        sent_length.saturating_sub(FragmentHeader::LENGTH)
    }

    fn start_read(&self, read: Read<Self>, region: &[u8]) {
        match read.link {
            PeerLink::Worker(peer) => worker::start_read(self, peer, read, region),
            PeerLink::Btl(link) => link.start_read(self, read, region),
        }
    }

    fn handle_finished_send(&self, send: &mut Transfer) {
        self.end_async_transfer(send);
    }

    fn handle_finished_receive(&self, receive: &mut Transfer) {
        self.end_async_transfer(receive);
    }

    fn complete_send(&self, send: Transfer, last_link: Option<PeerLink>) {
        match last_link {
            Some(PeerLink::Btl(link)) => link.complete_when_sent(self, send),
            _ => send.complete(self),
        }
    }

    #[inline(always)]
    fn complete_receive(&self, mut receive: Transfer, status: Option<Status>) {
        *receive.status_mut() = match status {
            Some(status) if status.length <= receive.capacity() => status.into(),
            Some(status) => MpiStatus { error: MPI_ERR_TRUNCATE, ..status.into() },
            None => MpiStatus { error: MPI_ERR_OTHER, ..MpiStatus::default() },
        };
        receive.complete(self);
    }
}
