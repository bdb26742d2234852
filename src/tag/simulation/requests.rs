//! The history of each request, and its buffer, which checks every access.

use std::{ops::Range, sync::LazyLock};

use super::{
    coverage::Reached,
    platform::enter_platform,
    scheduler::preempt_thread,
    world::{World, with_world},
};
use crate::tag::{ReceiveBuffer, SendBuffer, Status};

pub const MAX_MESSAGE_LENGTH: usize = 600;

/// Each message is a random range of it.
pub static PATTERN: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut bytes = vec![0; 1 << 16];
    fastrand::Rng::with_seed(0).fill(&mut bytes);
    bytes
});

/// Where a message goes, or what a receive accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Selector {
    /// An index, which is never reused.
    pub communicator: usize,
    /// A process.
    pub receiver: usize,
    /// A rank.
    pub source: i32,
    pub tag: i32,
}

#[derive(Debug)]
pub struct SendRecord {
    pub selector: Selector,
    /// A process.
    pub sender: usize,
    /// In `PATTERN`.
    pub range: Range<usize>,
    pub is_plain: bool,
    pub is_synchronous: bool,
    pub is_rendezvous: bool,
    pub is_exposed: bool,
    pub read_length: usize,
    pub start_time: u64,
    pub end_time: Option<u64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Received(Status),
    Probed(Status),
    Cancelled,
    Unreachable,
}

#[derive(Debug)]
pub struct ReceiveRecord {
    pub selector: Selector,
    pub capacity: usize,
    pub is_plain: bool,
    /// All that has been written.
    pub data: Vec<u8>,
    /// What a probe or a matched probe has announced for it.
    pub expected_status: Option<Status>,
    pub is_claimed: bool,
    pub has_failed_cancel: bool,
    /// When it got its buffer, which after a matched probe is later than its position in the order.
    pub start_time: u64,
    pub end: Option<(u64, Outcome)>,
}

/// Its index in `World::sends`. It is not `Clone`, so only its owner can complete it.
pub struct SimSend(pub usize);

/// Its index in `World::receives`.
pub struct SimReceive(pub usize);

impl World {
    /// Of random data.
    pub fn add_send(&mut self, selector: Selector, length: usize, is_synchronous: bool) -> SimSend {
        let (id, start, is_plain) =
            (self.sends.len(), self.rng.usize(..PATTERN.len() - length), self.draw_chance(70));
        let details = (id, selector, length, is_plain, is_synchronous);
        let start_time = self.trace("send (id, selector, length, is plain, is synchronous)", details);
        self.sends.push(SendRecord {
            selector,
            sender: self.scheduler.current.0,
            range: start..start + length,
            is_plain,
            is_synchronous,
            is_rendezvous: false,
            is_exposed: false,
            read_length: 0,
            start_time,
            end_time: None,
        });
        SimSend(id)
    }

    pub fn add_receive(&mut self, selector: Selector, capacity: usize) -> SimReceive {
        let (id, is_plain) = (self.receives.len(), self.draw_chance(70));
        let start_time =
            self.trace("receive (id, selector, capacity, is plain)", (id, selector, capacity, is_plain));
        self.receives.push(ReceiveRecord {
            selector,
            capacity,
            is_plain,
            data: Vec::new(),
            expected_status: None,
            is_claimed: false,
            has_failed_cancel: false,
            start_time,
            end: None,
        });
        SimReceive(id)
    }

    pub fn read_send(&mut self, id: usize, range: Range<usize>) -> &'static [u8] {
        let send = &mut self.sends[id];
        assert!(send.is_plain || !self.scheduler.is_on_event_thread(), "the event thread reads send {id}");
        assert_eq!(range.start, send.read_length, "send {id} is read out of order");
        send.read_length = range.end;
        &PATTERN[send.range.clone()][range]
    }

    pub fn write_receive(&mut self, id: usize, offset: usize, data: &[u8]) {
        let is_event_thread =
            self.coverage.record_if(self.scheduler.is_on_event_thread(), Reached::WriteOnEventThread);
        let receive = &mut self.receives[id];
        assert!(receive.is_plain || !is_event_thread, "the event thread writes receive {id}");
        assert_eq!(offset, receive.data.len(), "receive {id} is written out of order");
        assert!(offset + data.len() <= receive.capacity, "receive {id} is written beyond its capacity");
        receive.data.extend_from_slice(data);
    }

    pub fn end_send(&mut self, SimSend(id): SimSend) {
        assert!(!self.scheduler.is_on_event_thread(), "the event thread completes send {id}");
        let time = self.trace("complete send", id);
        assert_eq!(self.sends[id].end_time.replace(time), None, "send {id} completes twice");
    }

    pub fn end_receive(&mut self, SimReceive(id): SimReceive, outcome: Outcome) {
        assert!(!self.scheduler.is_on_event_thread(), "the event thread completes receive {id}");
        let time = self.trace("complete receive (id, is cancelled)", (id, outcome == Outcome::Cancelled));
        assert_eq!(self.receives[id].end.replace((time, outcome)), None, "receive {id} completes twice");
    }
}

impl SendBuffer for SimSend {
    fn length(&self) -> usize {
        enter_platform("SendBuffer::length", |world| world.sends[self.0].range.len())
    }

    fn is_plain(&self) -> bool {
        enter_platform("SendBuffer::is_plain", |world| world.sends[self.0].is_plain)
    }

    fn read(&self, offset: usize, target: &mut [u8]) {
        let range = offset..offset + target.len();
        target.copy_from_slice(enter_platform("SendBuffer::read", |world| world.read_send(self.0, range)));
    }
}

impl ReceiveBuffer for SimReceive {
    fn capacity(&self) -> usize {
        with_world(|world| world.receives[self.0].capacity)
    }

    fn is_plain(&self) -> bool {
        with_world(|world| world.receives[self.0].is_plain)
    }

    fn write(&mut self, offset: usize, data: &[u8]) {
        if !with_world(|world| world.scheduler.is_locked) {
            preempt_thread();
        }
        with_world(|world| world.write_receive(self.0, offset, data));
    }
}
