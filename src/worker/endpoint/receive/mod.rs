//! The path of a frame from one peer: from its completion, into order, to the queue for the handlers, and back.

mod reorder;

use self::reorder::ReorderBuffer;
use super::qp_set::QpSet;
use crate::{
    cm::ConnectionError,
    memory::Buffer,
    verbs::WorkCompletion,
    wire::{
        control::Control,
        frame::{self, Header, Kind, Sequence},
    },
    worker::{
        operation::EndpointId,
        provider::Provider,
        resources::{Command, DirectMessage, QpKey, ReceivedFrame, Resources},
    },
};

/// What a received frame leaves for the endpoint to do.
pub enum FollowUp {
    None,
    ReturnCredits,
    /// Credits may be due as well.
    Handle(Control),
}

pub struct Receiver {
    reorder: ReorderBuffer,
    /// What handlers are told is the source of its frames.
    source: EndpointId,
}

impl Receiver {
    pub fn new(source: EndpointId) -> Self {
        Self { reorder: ReorderBuffer::default(), source }
    }

    pub fn source(&self) -> EndpointId {
        self.source
    }

    pub fn expected_sequence(&self) -> Sequence {
        self.reorder.expected()
    }

    /// The common case: one message on the primary queue pair that is next in order. It changes nothing otherwise.
    #[inline(always)]
    pub fn try_receive_direct<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        key: QpKey,
        wc: &WorkCompletion,
    ) -> Option<DirectMessage> {
        let primary =
            qps.as_mut_slice().first_mut().filter(|qp| qp.key() == key && self.reorder.is_empty())?;
        let (tag, data) = primary.try_receive_direct(resources, wc, self.reorder.expected())?;
        self.reorder.advance();
        Some(DirectMessage { tag, data, source: self.source })
    }

    /// Queues a frame for delivery, or consumes a control frame.
    #[inline(always)]
    pub fn receive<P: Provider>(
        &mut self,
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        key: QpKey,
        wc: &WorkCompletion,
    ) -> FollowUp {
        let (endpoint, source) = (qps.endpoint(), self.source);
        let qp = qps.find(key).expect("the table lists only attached queue pairs");
        let mut buffer = qp.take_receive_buffer(resources, wc);
        let length = buffer.capacity().min(wc.byte_len as usize);
        let header = Header::read(&buffer.bytes_mut()[..length]).filter(|&header| qp.receive_credits(header));
        let kind = header.map_or(Kind::Control, Header::kind);
        let mut frame = ReceivedFrame { buffer, length, kind, endpoint, source, qp: key };
        let Some(header) = header else {
            Self::release(qps, resources, frame, false);
            return FollowUp::None;
        };
        if kind == Kind::Control {
            let body = &frame.bytes_mut()[frame::HEADER_LENGTH..];
            let control = Control::decode(body);
            if control.is_none() && !body.is_empty() {
                qp.fail(resources, ConnectionError::MalformedFrame);
            }
            // First, so that a reply returns this frame's credit.
            qp.release_control_frame(resources, frame.buffer, header);
            return control.map_or(FollowUp::ReturnCredits, FollowUp::Handle);
        }
        let has_grown = qp.grow_window_if_small(resources, header);
        if header.sequence() == self.reorder.expected() {
            self.reorder.push_expected(frame, &mut resources.deliveries);
        } else {
            // The frame that is missing may need this SRQ's buffer.
            if qp.uses_srq() {
                let copy = Buffer::copy_of(frame.bytes_mut());
                resources.recycle(std::mem::replace(&mut frame.buffer, copy));
            }
            if let Some(duplicate) = self.reorder.defer(header.sequence(), frame) {
                Self::release(qps, resources, duplicate, false);
            }
        }
        if has_grown { FollowUp::ReturnCredits } else { FollowUp::None }
    }

    /// Takes back a frame that has been delivered or dropped. Returns whether credits are due.
    #[inline(always)]
    pub fn release<P: Provider>(
        qps: &mut QpSet<P>,
        resources: &mut Resources<P>,
        frame: ReceivedFrame,
        is_well_formed: bool,
    ) -> bool {
        let Some(qp) = qps.find(frame.qp) else {
            // It may have been all that kept the endpoint.
            resources.commands.push(Command::CheckEndpoint(frame.endpoint));
            resources.recycle(frame.buffer);
            return false;
        };
        if !is_well_formed {
            qp.fail(resources, ConnectionError::MalformedFrame);
        }
        qp.release(resources, frame.buffer)
    }

    pub fn discard_deferred<P: Provider>(&mut self, resources: &mut Resources<P>) {
        while let Some(frame) = self.reorder.pop_deferred() {
            resources.recycle(frame.buffer);
        }
    }
}
