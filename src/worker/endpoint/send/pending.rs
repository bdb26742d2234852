//! One peer's messages that wait for a connection, a credit or a buffer, in order.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::framer::{gather, get_length};
use crate::worker::{
    operation::{Outcome, SendRequest, Slices},
    provider::Provider,
    resources::{BufferedMessage, Resources},
};

/// A receiver that returns no credit for this long is computing. Until then, to copy a request would only cost time.
/// The more requests wait, the more a wrong guess costs, and the less likely it is that one send blocks on each.
const STALL_TIMEOUT_PER_REQUEST: Duration = Duration::from_micros(25);
const MAX_STALL_TIMEOUT: Duration = Duration::from_millis(1);
/// So that one progress call does not copy a long queue whose receiver is about to return.
const MAX_COPIED_BYTES_PER_CALL: usize = 64 << 10;
/// A flood to each peer in turn must not leave a long queue allocated for each.
const RETAINED_CAPACITY: usize = 256;

pub enum PendingSend {
    /// Its sender waits for the completion.
    Request(Box<dyn SendRequest>),
    Buffered(BufferedMessage),
}

impl PendingSend {
    #[inline]
    pub fn get_message(&self) -> (u8, Slices<'_>) {
        match self {
            Self::Request(request) => (request.tag(), request.slices()),
            Self::Buffered(message) => (message.tag(), [&[], message.bytes()]),
        }
    }

    #[inline]
    fn finish<P: Provider>(self, resources: &mut Resources<P>, outcome: Outcome) {
        match self {
            Self::Request(request) => {
                if outcome == Outcome::Done {
                    resources.record_sent(get_length(request.slices()));
                }
                resources.deliveries.push_completion(request, outcome);
            }
            Self::Buffered(message) => resources.send_buffer.release(message),
        }
    }
}

#[derive(Default)]
pub struct PendingQueue {
    sends: VecDeque<PendingSend>,
    /// The bytes of the first message that have been posted, as fragments.
    posted_length: usize,
    /// The entries at the end that `buffer_requests` has yet to look at.
    unexamined_count: usize,
    /// When `buffer_requests` first found that nothing could be posted.
    stall_start: Option<Instant>,
}

impl PendingQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.sends.is_empty()
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.sends.len()
    }

    pub fn push(&mut self, send: PendingSend) {
        self.unexamined_count +=
            usize::from(self.unexamined_count > 0 || matches!(send, PendingSend::Request(_)));
        self.sends.push_back(send);
    }

    /// The first message, and how much of it has been posted.
    #[inline]
    pub fn peek(&self) -> Option<(&PendingSend, usize)> {
        Some((self.sends.front()?, self.posted_length))
    }

    pub fn set_posted_length(&mut self, length: usize) {
        if std::mem::replace(&mut self.posted_length, length) != length {
            self.stall_start = None;
        }
    }

    /// The first message is in frames now.
    #[inline]
    pub fn complete_first<P: Provider>(&mut self, resources: &mut Resources<P>) {
        self.sends.pop_front().expect("the caller has peeked").finish(resources, Outcome::Done);
        (self.posted_length, self.stall_start) = (0, None);
        self.unexamined_count = self.unexamined_count.min(self.sends.len());
        if self.sends.is_empty() {
            self.sends.shrink_to(RETAINED_CAPACITY);
        }
    }

    /// If the receiver has stalled, completes requests from copies, as far as the send buffer's budget allows.
    pub fn buffer_requests<P: Provider>(&mut self, resources: &mut Resources<P>) {
        let Some(now) = (self.unexamined_count > 0).then(|| resources.provider.now()) else { return };
        let timeout =
            STALL_TIMEOUT_PER_REQUEST.saturating_mul(self.unexamined_count as u32).min(MAX_STALL_TIMEOUT);
        if now - *self.stall_start.get_or_insert(now) < timeout {
            return;
        }
        let mut copied_bytes = 0;
        while self.unexamined_count > 0 && copied_bytes < MAX_COPIED_BYTES_PER_CALL {
            let index = self.sends.len() - self.unexamined_count;
            if let PendingSend::Request(request) = &self.sends[index]
                && request.is_eager()
            {
                let (slices, length) = (request.slices(), get_length(request.slices()));
                if !resources.send_buffer.has_capacity_for(length) {
                    return;
                }
                let copy =
                    resources.send_buffer.copy_message(request.tag(), length, |data| gather(slices, 0, data));
                resources.counters.messages_buffered.add(1);
                std::mem::replace(&mut self.sends[index], PendingSend::Buffered(copy))
                    .finish(resources, Outcome::Done);
                copied_bytes += length;
            }
            self.unexamined_count -= 1;
        }
    }

    /// For a peer that has closed: completes the messages that it does not need.
    pub fn complete_discardable<P: Provider>(&mut self, resources: &mut Resources<P>) {
        let mut kept = Self { posted_length: self.posted_length, ..Self::default() };
        for (index, send) in std::mem::take(&mut self.sends).into_iter().enumerate() {
            let is_started = index == 0 && kept.posted_length > 0;
            match Some(send.get_message().0) == resources.discardable_tag && !is_started {
                true => send.finish(resources, Outcome::Done),
                false => kept.push(send),
            }
        }
        *self = kept;
    }

    pub fn fail_all<P: Provider>(&mut self, resources: &mut Resources<P>) {
        std::mem::take(self).sends.into_iter().for_each(|send| send.finish(resources, Outcome::Failed));
    }
}
