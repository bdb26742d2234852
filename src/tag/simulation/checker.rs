//! Holds the history of a finished schedule to MPI's rules, and to the promise of asynchronous progress.
//!
//! It needs no model of the matcher. Messages with equal envelopes must go to their receives in order, so the statuses
//! alone determine which receive has got which message.

use super::{
    coverage::Reached,
    requests::{Outcome, PATTERN, Selector},
    scheduler::Absence,
    world::World,
};
use crate::tag::{ANY_SOURCE, ANY_TAG, Link, Status};

fn is_match(pattern: Selector, message: Selector) -> bool {
    (pattern.communicator, pattern.receiver) == (message.communicator, message.receiver)
        && [ANY_SOURCE, message.source].contains(&pattern.source)
        && if pattern.tag == ANY_TAG { message.tag >= 0 } else { pattern.tag == message.tag }
}

impl World {
    pub fn check_history(&mut self) {
        self.check_nothing_remains();
        // By send and by receive.
        let (mut is_received, mut matched_sends) = (vec![false; self.sends.len()], Vec::new());
        for id in 0..self.receives.len() {
            let send = match self.receives[id].end.expect("it has completed").1 {
                Outcome::Cancelled => {
                    self.coverage.record(Reached::CancelledReceive);
                    assert_eq!(self.receives[id].data, [], "receive {id} is cancelled but has data");
                    None
                }
                Outcome::Probed(status) => {
                    let send = self.identify_message(id, status, &is_received);
                    self.coverage.record_if(self.sends[send].is_rendezvous, Reached::ProbedRendezvous);
                    None
                }
                Outcome::Received(status) => {
                    let send = self.identify_message(id, status, &is_received);
                    is_received[send] = true;
                    self.check_transfer(send, id);
                    self.check_earlier_receives(send, id, &matched_sends);
                    self.check_async_progress(send, id);
                    self.record_transfer(send, id);
                    Some(send)
                }
                Outcome::Unreachable => panic!("receive {id} has no link, although every peer has one"),
            };
            matched_sends.push(send);
        }
        assert_eq!(is_received.iter().position(|is_received| !is_received), None, "this send is lost");
    }

    fn check_nothing_remains(&self) {
        let sends: Vec<_> =
            self.sends.iter().enumerate().filter(|(_, send)| send.end_time.is_none()).collect();
        let receives: Vec<_> =
            (0..self.receives.len()).filter(|&id| self.receives[id].end.is_none()).collect();
        let is_freed = self.communicators.iter().flat_map(|used| &used.members).all(|member| member.is_freed);
        assert!(
            is_freed && sends.is_empty() && receives.is_empty(),
            "stuck with receives {receives:?} and {sends:?}"
        );
        for incoming in &self.network.incoming {
            assert!(incoming.reads.is_empty() && incoming.packets.iter().all(|queue| queue.is_empty()));
        }
    }

    /// The send that `status` describes. It must be its source's first match that no earlier receive has got.
    fn identify_message(&self, id: usize, status: Status, is_received: &[bool]) -> usize {
        let (receive, Status { envelope, length }) = (&self.receives[id], status);
        let Selector { communicator, receiver, .. } = receive.selector;
        let is_candidate = |&send: &usize| {
            let selector = self.sends[send].selector;
            !is_received[send]
                && selector.source == envelope.key.rank()
                && is_match(receive.selector, selector)
        };
        let send = (0..self.sends.len()).find(is_candidate);
        let context = self.communicators[communicator].members[receiver].context;
        assert_eq!(
            Some((Some(envelope.key.context()), envelope.tag, length)),
            send.map(|send| (context, self.sends[send].selector.tag, self.sends[send].range.len())),
            "the context, tag and length of receive {id}, which must match send {send:?}"
        );
        assert!(
            receive.expected_status.is_none_or(|probed| probed == status),
            "receive {id} differs from its probe"
        );
        send.expect("it equals a status")
    }

    fn check_transfer(&self, send_id: usize, id: usize) {
        let (send, receive) = (&self.sends[send_id], &self.receives[id]);
        let expected = &PATTERN[send.range.clone()][..send.range.len().min(receive.capacity)];
        assert!(receive.data == expected, "receive {id} does not have the bytes of send {send_id}");
        assert!(
            !send.is_synchronous || send.end_time > Some(receive.start_time),
            "synchronous send {send_id} completes before receive {id} starts"
        );
    }

    /// An earlier receive that accepts the message must have been cancelled or matched by then.
    fn check_earlier_receives(&mut self, send_id: usize, id: usize, matched_sends: &[Option<usize>]) {
        let (send, (end_time, _)) = (&self.sends[send_id], self.receives[id].end.expect("it has completed"));
        for (earlier_id, earlier) in self.receives[..id].iter().enumerate() {
            let is_unavailable = match (earlier.end, matched_sends[earlier_id]) {
                _ if !is_match(earlier.selector, send.selector) => true,
                (Some((time, Outcome::Cancelled)), _) => {
                    let has_raced = send.is_rendezvous && send.start_time < time;
                    self.coverage.record_if(has_raced, Reached::RendezvousAfterCancel);
                    time < end_time
                }
                (_, Some(other)) if self.sends[other].sender == send.sender => other < send_id,
                (_, Some(other)) => self.sends[other].start_time < end_time,
                (_, None) => true,
            };
            assert!(
                is_unavailable,
                "send {send_id} goes to receive {id} while receive {earlier_id} is posted"
            );
        }
    }

    /// On a native link, a plain buffer needs no call of its application for the other side to complete.
    fn check_async_progress(&mut self, send_id: usize, id: usize) {
        let (send, receive) = (&self.sends[send_id], &self.receives[id]);
        let receiver = send.selector.receiver;
        if receiver == send.sender || !self.network.get_link(send.sender, receiver).is_native() {
            return;
        }
        for Absence { process, period } in &self.scheduler.absences {
            let (end_time, state) = match *process {
                _ if send.start_time.max(receive.start_time) > period.end => continue,
                absent if absent == receiver && receive.is_plain => {
                    (send.end_time, Reached::SendFinishedWhileReceiverAway)
                }
                absent if absent == send.sender && send.is_plain => {
                    (receive.end.map(|(time, _)| time), Reached::ReceiveFinishedWhileSenderAway)
                }
                _ => continue,
            };
            assert!(
                end_time < Some(period.end),
                "send {send_id} to receive {id} waits for process {process}"
            );
            self.coverage.record_if(send.is_rendezvous && end_time > Some(period.start), state);
        }
    }

    fn record_transfer(&mut self, send_id: usize, id: usize) {
        let (send, receive) = (&self.sends[send_id], &self.receives[id]);
        let (is_rendezvous, is_truncated) = (send.is_rendezvous, receive.capacity < send.range.len());
        for (condition, state) in [
            (is_truncated && !is_rendezvous, Reached::TruncatedEager),
            (is_truncated && is_rendezvous, Reached::TruncatedRendezvous),
            (send.range.is_empty(), Reached::EmptyMessage),
            (is_rendezvous && receive.capacity == 0, Reached::EmptyRendezvousReceive),
            (is_rendezvous && !send.is_plain && !receive.is_plain, Reached::NonPlainRendezvous),
            (is_rendezvous && receive.is_claimed, Reached::ClaimedRendezvous),
            (
                is_rendezvous && receive.has_failed_cancel && !receive.is_claimed,
                Reached::CancelAfterRendezvousMatch,
            ),
            (receive.selector.source == ANY_SOURCE, Reached::WildcardSource),
            (receive.selector.tag == ANY_TAG, Reached::WildcardTag),
            (send.selector.tag < 0, Reached::NegativeTag),
        ] {
            self.coverage.record_if(condition, state);
        }
    }
}
