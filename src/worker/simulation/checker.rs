//! What each application has been promised, and the checks that it gets that. The devices check the wire.

use std::{collections::VecDeque, ops::Range, time::Duration};

use super::{
    application::{Application, Phase},
    coverage::Reached,
    device::QpPhase,
    memory::PATTERN,
    scenario::{MAX_WORKERS, parse_worker_index},
    workload::IS_ASYNC_SAFE,
    world::{SimCore, World, with_world},
};
use crate::{
    cm::ConnectionError,
    worker::{Error, Outcome},
};

/// Work that waits for a credit from a partitioned peer fails only in the close. This outlasts the iWARP keepalive.
const PARTITION_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Debug, Clone, PartialEq, Hash)]
pub struct Message {
    pub tag: u8,
    /// In `PATTERN`.
    pub range: Range<usize>,
}

/// One direction between two workers.
#[derive(Debug, Default)]
pub struct Channel {
    undelivered: VecDeque<Message>,
    submitted_count: usize,
    /// How many messages have been reported as sent, counted to the last such one.
    reported_count: usize,
    pub incomplete_count: usize,
    /// Those of them that the event thread may complete.
    pub incomplete_async_count: usize,
    pub incomplete_atomic_count: usize,
    has_had_work: bool,
    has_had_atomics: bool,
    may_fail: bool,
    /// Whether the sender's observer has been told of an error with the receiver, or the sender has abandoned it.
    pub has_error: bool,
    /// Whether the sender's application knows of that.
    pub is_failure_known: bool,
}

#[derive(Default)]
pub struct Checker {
    /// By sender and receiver.
    pub channels: [[Channel; MAX_WORKERS]; MAX_WORKERS],
    /// By target: the values that successful increments have found, and how many increments were started.
    fetched_values: [Vec<u64>; MAX_WORKERS],
    atomic_counts: [u64; MAX_WORKERS],
}

impl Channel {
    fn delivered_count(&self) -> usize {
        self.submitted_count - self.undelivered.len()
    }

    pub fn next_message_number(&self) -> usize {
        self.submitted_count + 1
    }

    pub fn record_message(&mut self, message: Message) {
        self.undelivered.push_back(message);
        self.submitted_count += 1;
    }

    pub fn record_sent(&mut self, message_number: usize) {
        self.reported_count = self.reported_count.max(message_number);
    }

    /// Even a send that is refused starts a connection.
    pub fn record_work(&mut self) {
        self.has_had_work = true;
    }

    pub fn record_abandonment(&mut self) {
        (self.has_error, self.is_failure_known) = (true, true);
    }
}

impl Checker {
    pub fn permit_errors(&mut self, worker: usize, peer: usize) {
        self.channels[worker][peer].may_fail = true;
        self.channels[peer][worker].may_fail = true;
    }

    pub fn record_atomic(&mut self, worker: usize, target: usize) {
        self.atomic_counts[target] += 1;
        self.channels[worker][target].has_had_atomics = true;
        self.channels[worker][target].incomplete_atomic_count += 1;
    }

    pub fn check_increment(&mut self, target: usize, old_value: u64) {
        let is_new =
            old_value < self.atomic_counts[target] && !self.fetched_values[target].contains(&old_value);
        assert!(is_new, "an increment at worker {target} has found {old_value}");
        self.fetched_values[target].push(old_value);
    }
}

/// The index of the worker that `error` names.
pub fn get_failed_peer(error: &Error) -> usize {
    match error {
        Error::ConnectionLost(failure) | Error::ConnectTimedOut(failure) => {
            parse_worker_index(failure.path.addresses[1].expect("every identifier has addresses"))
        }
        Error::PeerClosed { peer_host: Some(host) } | Error::CloseTimedOut { peer_host: Some(host) } => {
            host.parse().expect("a host name is a worker's index")
        }
        _ => panic!("the error names no peer"),
    }
}

/// For a worker that has closed.
pub fn check_buffers_returned(worker: usize, core: &SimCore) {
    // It releases the frames that have arrived during the disconnection.
    core.advance_close(false);
    let mut path = core.lock();
    let resources = path.resources();
    assert!(resources.pools.iter().all(|pool| pool.count_taken() == 0), "a pool has lost a buffer");
    // The buffers of a refused post stay in the ring, and are neither posted nor waiting to be.
    let has_refused_srq_post = with_world(|world| world.faults.has_refused_srq_post[worker]);
    assert!(
        has_refused_srq_post || resources.srqs.iter().all(|srq| srq.count_taken() == 0),
        "an SRQ has lost a buffer"
    );
    assert_eq!(resources.send_buffer.used_bytes(), 0, "the send buffer is not empty");
}

impl World {
    /// For a handler or a completion that is running.
    fn check_thread(&mut self, worker: usize, is_async_safe: bool, state: Reached) {
        if self.coverage.record_if(self.clock.is_on_event_thread(), state) {
            let Application { phase, is_in_async_callback, .. } = self.applications[worker];
            assert!(
                is_async_safe && is_in_async_callback,
                "the event thread of worker {worker} runs a callback"
            );
            self.coverage.record_if(phase == Phase::Away, Reached::AsyncDeliveryWhileAway);
        }
    }

    pub fn check_delivery(&mut self, sender: usize, receiver: usize, tag: u8, data: &[u8]) {
        self.trace(receiver, "deliver (sender, length)", (sender, data.len()));
        self.coverage.record(Reached::DeliveredMessage);
        self.check_thread(receiver, tag & IS_ASYNC_SAFE != 0, Reached::AsyncMessage);
        self.coverage.record_if(self.applications[sender].phase == Phase::Away, Reached::DeliveryWhileAway);
        let expected = self.checker.channels[sender][receiver].undelivered.pop_front();
        assert!(
            expected
                .as_ref()
                .is_some_and(|message| message.tag == tag && PATTERN[message.range.clone()] == *data),
            "worker {receiver} got {} bytes with tag {tag} from worker {sender}, expected {expected:?}",
            data.len()
        );
    }

    pub fn check_completion(&mut self, worker: usize, peer: usize, outcome: Outcome, is_async_safe: bool) {
        self.check_thread(worker, is_async_safe, Reached::AsyncCompletion);
        let has_failed = self.coverage.record_if(outcome == Outcome::Failed, Reached::FailedCompletion);
        self.trace(worker, "complete (peer, has failed)", (peer, has_failed));
        let channel = &mut self.checker.channels[worker][peer];
        channel.incomplete_count -= 1;
        channel.incomplete_async_count -= usize::from(is_async_safe);
        // The error callback waits for the application, so on the event thread only the observer has been told.
        let is_explained = channel.is_failure_known || (self.clock.is_on_event_thread() && channel.has_error);
        assert!(!has_failed || is_explained, "work of {worker} for {peer} fails without an error");
    }

    pub fn check_error(&mut self, worker: usize, error: &Error) {
        let peer = get_failed_peer(error);
        let (state, cause) = match error {
            Error::ConnectionLost(failure) if matches!(failure.cause, ConnectionError::TimedOut(_)) => {
                (Reached::KeepaliveTimedOut, Some(&failure.cause))
            }
            Error::ConnectionLost(failure) => (Reached::ConnectionLost, Some(&failure.cause)),
            Error::ConnectTimedOut(failure) => (Reached::ConnectTimedOut, Some(&failure.cause)),
            Error::PeerClosed { .. } => (Reached::PeerClosed, None),
            _ => {
                panic!("the close of worker {worker} has ended before its messages to {peer} were confirmed")
            }
        };
        self.coverage.record(state);
        self.trace(worker, "error", format!("with {peer}: {state:?}, {cause:?}"));
        let channels = &self.checker.channels;
        // A worker that closes refuses the atomics that it would relay, and the requester then disconnects.
        let may_refuse_atomic = self.has_begun_early_close(worker) && channels[peer][worker].has_had_atomics;
        let is_permitted = channels[worker][peer].may_fail
            || may_refuse_atomic
            || (self.has_begun_early_close(peer) && channels[worker][peer].has_had_work);
        assert!(
            is_permitted,
            "worker {worker} reports {state:?} ({cause:?}) for {peer} without a fatal fault"
        );
        assert!(
            !matches!(cause, Some(ConnectionError::MalformedFrame)),
            "worker {worker} got a malformed frame"
        );
        self.checker.channels[worker][peer].has_error = true;
    }

    /// Whether an error or the end of a process explains the loss of messages.
    fn is_loss_explained(&self, sender: usize, receiver: usize) -> bool {
        let (channels, applications) = (&self.checker.channels, &self.applications);
        channels[sender][receiver].has_error
            || channels[receiver][sender].has_error
            || [sender, receiver].iter().any(|&worker| applications[worker].phase == Phase::Killed)
            || self.has_begun_early_close(receiver)
    }

    fn has_partition_timed_out(&self, worker: usize, peer: usize) -> bool {
        self.faults.is_partitioned(worker, peer) && self.clock.elapsed() > PARTITION_TIMEOUT
    }

    fn are_messages_settled(&self, sender: usize, receiver: usize) -> bool {
        self.checker.channels[sender][receiver].undelivered.is_empty()
            || self.is_loss_explained(sender, receiver)
    }

    /// Whether the event thread has run every callback that is safe there. Frames keep their order, also between
    /// senders, so a message that is not safe holds the others back, and their credits.
    fn has_async_delivery_finished(&self, worker: usize) -> bool {
        let (channels, mut peers) = (&self.checker.channels, 0..self.applications.len());
        let mut messages = channels.iter().flat_map(|outgoing| &outgoing[worker].undelivered);
        self.applications[worker].async_transfer_count == 0
            || messages.any(|message| message.tag & IS_ASYNC_SAFE == 0)
            || peers.all(|peer| {
                (self.are_messages_settled(peer, worker)
                    && channels[worker][peer].incomplete_async_count == 0)
                    || self.has_partition_timed_out(worker, peer)
            })
    }

    /// Whether the event thread of `worker` has done all that it must do without its application.
    pub fn has_async_progress_finished(&self, worker: usize) -> bool {
        // Unread messages may fill an SRQ that cannot grow, and then keep credits out.
        let has_full_srq =
            self.devices.srqs.iter().any(|srq| srq.device.0 == worker && !srq.blocked_qps.is_empty());
        let is_served = |peer: usize| {
            let incoming = &self.checker.channels[peer][worker];
            let are_atomics_served = incoming.incomplete_atomic_count == 0
                || self.cores[peer].is_none()
                || self.has_begun_early_close(peer);
            (self.are_messages_settled(worker, peer) && are_atomics_served)
                || self.has_partition_timed_out(worker, peer)
        };
        let mut peers = (0..self.applications.len()).filter(|&peer| peer != worker);
        (has_full_srq || peers.all(is_served)) && self.has_async_delivery_finished(worker)
    }

    /// The barrier before the close: every message and operation has finished or failed.
    pub fn is_all_work_settled(&self) -> bool {
        self.applications.iter().enumerate().all(|(worker, application)| {
            let has_exited = self.cores[worker].is_none();
            let is_settled = |peer: usize| {
                let is_complete = has_exited || self.checker.channels[worker][peer].incomplete_count == 0;
                (is_complete && self.are_messages_settled(worker, peer))
                    || self.has_partition_timed_out(worker, peer)
            };
            let is_waiting =
                application.phase == Phase::AtBarrier && !self.scenario.workers[worker].closes_early;
            (has_exited || is_waiting) && (0..self.applications.len()).all(is_settled)
        })
    }

    pub fn check_final_state(&mut self) {
        let phases: Vec<_> = self.applications.iter().map(|application| application.phase).collect();
        let pairs =
            || (0..phases.len()).flat_map(|sender| (0..phases.len()).map(move |receiver| (sender, receiver)));
        let unfinished: Vec<_> = pairs()
            .map(|(sender, receiver)| (sender, receiver, &self.checker.channels[sender][receiver]))
            .map(|(sender, receiver, channel)| {
                (sender, receiver, channel.undelivered.len(), channel.incomplete_count)
            })
            .filter(|&(.., message_count, completion_count)| message_count + completion_count > 0)
            .collect();
        assert!(
            self.cores.iter().all(Option::is_none),
            "stuck in {phases:?}, with (sender, receiver, undelivered, incomplete) {unfinished:?}"
        );
        for (sender, receiver) in pairs() {
            let channel = &self.checker.channels[sender][receiver];
            let is_delivered = channel.delivered_count() >= channel.reported_count;
            assert!(
                is_delivered || self.is_loss_explained(sender, receiver),
                "a message from {sender} to {receiver} is lost without an error"
            );
        }
        assert!(self.devices.qps.iter().all(|qp| qp.phase == QpPhase::Destroyed), "a QP has leaked");
        assert!(self.cm.ids.iter().all(|id| id.is_destroyed), "an rdmacm identifier has leaked");
        assert_eq!(
            (self.devices.queue_count, self.memory.block_count),
            (0, 0),
            "queues or blocks have leaked"
        );
    }
}
