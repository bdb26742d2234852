//! The simulated devices: their queues, and the execution of work requests.
//!
//! On InfiniBand a request completes after its acknowledgement, and waits while the peer's SRQ is empty. On iWARP a send
//! or a write completes before it arrives, and may complete ahead of an earlier read.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    application::MIN_POLL_INTERVAL, coverage::Reached, memory::DeviceId, scenario::MAX_WORKERS, world::World,
};
use crate::{
    verbs::{AsyncEvent, Operation, SendWr, Status, WorkCompletion, sys},
    wire::{
        control::AtomicOp,
        frame::{self, Header, Kind, Sequence},
    },
    worker::apply_with_cpu,
};

/// How long an InfiniBand device retransmits to a queue pair that does not respond.
const RETRY_TIMEOUT: Duration = Duration::from_millis(500);

pub type Receives = VecDeque<(u64, sys::ibv_sge)>;

#[derive(Default)]
pub struct CqState {
    pub size: usize,
    /// With the index of the queue pair and, for a send, the number of its request.
    pub entries: VecDeque<(WorkCompletion, usize, u64)>,
    /// Whether only for solicited completions.
    pub armed: Option<bool>,
}

#[derive(Default)]
pub struct SrqState {
    pub device: DeviceId,
    pub depth: usize,
    pub limit: usize,
    pub receives: Receives,
    /// The senders that have found it empty.
    pub blocked_qps: Vec<usize>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum QpPhase {
    #[default]
    Reset,
    Init,
    ReadyToSend,
    Error,
    Destroyed,
}

struct Request {
    number: u64,
    wr: SendWr,
    /// `None` if the device reads the bytes only when it transmits them, which exposes a buffer that is reused early.
    payload: Option<Vec<u8>>,
    arrival: Instant,
}

#[derive(Default)]
pub struct QpState {
    pub device: DeviceId,
    pub qp_num: u32,
    pub phase: QpPhase,
    pub cq: usize,
    pub srq: Option<usize>,
    pub send_depth: u64,
    pub max_window: u64,
    pub receives: Receives,
    pub cm_id: Option<usize>,
    pub peer: Option<usize>,
    /// The number of the last request whose completion has been polled. Its WQE and the earlier ones are free.
    pub polled_count: u64,
    posted_count: u64,
    in_flight: VecDeque<Request>,
    incomplete: VecDeque<(u64, SendWr)>,
    last_completion: Option<Instant>,
    /// The credits that have arrived, less the frames that have been posted.
    pub send_credits: u64,
    /// The credits that have been posted, less the frames that have arrived.
    pub granted_credits: u64,
    pub initial_window: u64,
    has_received: bool,
}

#[derive(Default)]
pub struct Devices {
    pub cqs: Vec<CqState>,
    pub srqs: Vec<SrqState>,
    pub qps: Vec<QpState>,
    /// The CQs and SRQs that have not been destroyed.
    pub queue_count: usize,
    /// By sender and receiver.
    highest_sequences: [[Sequence; MAX_WORKERS]; MAX_WORKERS],
}

impl World {
    pub fn post_request(&mut self, index: usize, wr: SendWr) {
        let (is_iwarp, latency) = (self.scenario.is_iwarp, self.draw_delay(self.scenario.max_wire_micros));
        let qp = &mut self.devices.qps[index];
        let (device, number) = (qp.device, qp.posted_count + 1);
        qp.posted_count = number;
        assert!(number - qp.polled_count <= qp.send_depth, "QP {index} overflows its send queue");
        self.coverage.record_if(number - qp.polled_count == qp.send_depth, Reached::FullSendQueue);
        if qp.phase == QpPhase::Error {
            return self.push_completion(index, wr.id, Status::FLUSHED, (number, 0), false);
        }
        assert_eq!(qp.phase, QpPhase::ReadyToSend, "QP {index} sends before it is connected");
        let is_passive = qp.cm_id.is_some_and(|id| !self.cm.ids[id].is_active);
        assert!(!is_iwarp || !is_passive || qp.has_received, "the passive iWARP QP {index} sends first");

        let bytes = if wr.inline {
            assert!(
                wr.local.length <= self.scenario.workers[device.0].max_inline,
                "QP {index} exceeds max_inline"
            );
            match wr.local.length {
                0 => &[],
                // SAFETY: the poster's promise.
                length => unsafe { std::slice::from_raw_parts(wr.local.addr as *const u8, length as usize) },
            }
        } else {
            &*self.memory.get_bytes(device, wr.local)
        };
        let header = matches!(wr.operation, Operation::Send { .. }).then(|| Header::read(bytes)).flatten();
        if let Some(header) = header {
            assert!(qp.send_credits > 0, "QP {index} sends without a credit");
            qp.send_credits -= 1;
            qp.granted_credits += u64::from(header.credits());
            assert!(qp.granted_credits <= qp.max_window, "QP {index} grants more credits than its window");
            self.coverage.record_if(qp.granted_credits > qp.initial_window, Reached::WindowGrowth);
        }
        let completes_locally = is_iwarp && !matches!(wr.operation, Operation::Read { .. });
        let payload = (wr.inline || completes_locally).then(|| bytes.to_vec());
        let arrival = self.clock.now() + latency;
        qp.in_flight.push_back(Request { number, wr, payload, arrival });
        qp.incomplete.push_back((number, wr));
        self.clock.schedule_at(arrival, move |world| world.transmit_requests(index));
        if completes_locally {
            self.schedule_completion(index, number, Duration::from_micros(1), None);
        }
        let (kind, credits) = header.map(|header| (header.kind() as u8, header.credits())).unzip();
        self.trace(device.0, "post (QP, length, kind, credits)", (index, wr.local.length, kind, credits));
    }

    /// Executes at the peer, in order, the requests that have arrived.
    pub fn transmit_requests(&mut self, index: usize) {
        while let QpState { in_flight, peer: Some(peer), device, .. } = &self.devices.qps[index]
            && let Some(request) = in_flight.front().filter(|request| request.arrival <= self.clock.now())
        {
            let (peer, target) = (*peer, &self.devices.qps[*peer]);
            if target.phase != QpPhase::ReadyToSend || self.faults.is_partitioned(device.0, target.device.0) {
                // TCP retries for longer than any schedule lasts.
                if !self.scenario.is_iwarp {
                    self.clock
                        .schedule(RETRY_TIMEOUT, move |world| world.fail_qp(index, Status::RETRY_EXCEEDED));
                }
                return;
            }
            if let (Operation::Send { .. }, Some(srq)) = (request.wr.operation, target.srq)
                && self.devices.srqs[srq].receives.is_empty()
            {
                self.coverage.record(Reached::ReceiverNotReady);
                let blocked_qps = &mut self.devices.srqs[srq].blocked_qps;
                return blocked_qps.extend((!blocked_qps.contains(&index)).then_some(index));
            }
            let request = self.devices.qps[index].in_flight.pop_front().expect("it has a first request");
            self.execute_request(index, peer, request);
        }
    }

    fn execute_request(&mut self, index: usize, peer: usize, Request { number, wr, payload, .. }: Request) {
        let (source, target) = (self.devices.qps[index].device, self.devices.qps[peer].device);
        if !std::mem::replace(&mut self.devices.qps[peer].has_received, true) {
            self.handle_first_packet(peer);
        }
        let mut payload = payload.unwrap_or_else(|| self.memory.get_bytes(source, wr.local).to_vec());
        let create_sge = |addr, lkey| sys::ibv_sge { addr, length: wr.local.length, lkey };
        let response = match wr.operation {
            Operation::Send { solicited } => {
                self.receive_frame(peer, source.0, &mut payload, solicited);
                None
            }
            Operation::Write { address, key } => {
                self.memory.get_bytes(target, create_sge(address, key)).copy_from_slice(&payload);
                None
            }
            Operation::Read { address, key } => {
                Some(self.memory.get_bytes(target, create_sge(address, key)).to_vec())
            }
            Operation::FetchAdd { address, key, addend } => {
                Some(self.execute_atomic(target, create_sge(address, key), AtomicOp::Add(addend)))
            }
            Operation::CompareSwap { address, key, expected, new } => Some(self.execute_atomic(
                target,
                create_sge(address, key),
                AtomicOp::CompareSwap { expected, new },
            )),
        };
        if !self.scenario.is_iwarp || response.is_some() {
            let latency = self.draw_delay(self.scenario.max_wire_micros);
            self.schedule_completion(index, number, latency, response);
        }
    }

    fn execute_atomic(&mut self, target: DeviceId, word: sys::ibv_sge, op: AtomicOp) -> Vec<u8> {
        let is_atomic_device = self.scenario.workers[target.0].has_atomics && target.1 == 0;
        assert!(is_atomic_device, "device {target:?} updates a word that another device or the CPU updates");
        self.coverage.record(Reached::DeviceAtomic);
        let address = self.memory.get_bytes(target, word).as_mut_ptr() as u64;
        // SAFETY: the workload's only atomic target is an aligned word, and it is registered.
        unsafe { apply_with_cpu(op, address) }.to_ne_bytes().to_vec()
    }

    fn receive_frame(&mut self, index: usize, sender: usize, bytes: &mut [u8], is_solicited: bool) {
        let Devices { qps, srqs, highest_sequences, .. } = &mut self.devices;
        let (qp, header) = (&mut qps[index], Header::read(bytes).expect("a frame has a header"));
        let (device, srq) = (qp.device, qp.srq);
        qp.send_credits += u64::from(header.credits());
        qp.granted_credits -= 1;
        let receives = srq.map_or(&mut qp.receives, |srq| &mut srqs[srq].receives);
        let (wr_id, sge) = receives.pop_front().unwrap_or_else(|| panic!("QP {index} has no posted receive"));
        self.memory.get_bytes(device, sge)[..bytes.len()].copy_from_slice(bytes);

        self.applications[device.0].poll_interval = MIN_POLL_INTERVAL;
        if header.kind() != Kind::Control {
            let highest = &mut highest_sequences[sender][device.0];
            self.coverage.record_if(header.sequence() < *highest, Reached::ReorderedFrame);
            *highest = header.sequence().max(*highest);
        }
        self.coverage.record_if(header.kind() == Kind::NextFragment, Reached::Fragment);
        let is_coalesced =
            header.kind() == Kind::Messages && frame::for_each_message(bytes, |_, _| Ok(())) != Ok(1);
        self.coverage.record_if(is_coalesced, Reached::CoalescedFrame);

        if let Some(queue) = srq.filter(|&srq| srqs[srq].receives.len() < srqs[srq].limit) {
            srqs[queue].limit = 0;
            self.coverage.record(Reached::SrqLimitEvent);
            self.raise_async_event(device, None, AsyncEvent::SharedQueueLow { queue });
        }
        self.push_completion(index, wr_id, Status::SUCCESS, (0, bytes.len()), is_solicited);
    }

    fn schedule_completion(&mut self, index: usize, number: u64, delay: Duration, response: Option<Vec<u8>>) {
        let (qp, mut time) = (&mut self.devices.qps[index], self.clock.now() + delay);
        if !self.scenario.is_iwarp || response.is_some() {
            time = *qp.last_completion.insert(qp.last_completion.map_or(time, |last| last.max(time)));
        }
        self.clock.schedule_at(time, move |world| {
            let qp = &mut world.devices.qps[index];
            let position = qp.incomplete.iter().position(|&(other, _)| other == number);
            let Some((_, wr)) = position.and_then(|position| qp.incomplete.remove(position)) else { return };
            if let Some(response) = response {
                world.memory.get_bytes(qp.device, wr.local).copy_from_slice(&response);
            }
            if wr.signalled {
                world.push_completion(index, wr.id, Status::SUCCESS, (number, 0), false);
            }
        });
    }

    pub fn push_completion(
        &mut self,
        index: usize,
        wr_id: u64,
        status: Status,
        (request_number, length): (u64, usize),
        is_solicited: bool,
    ) {
        let QpState { device: (worker, device), qp_num, cq, .. } = self.devices.qps[index];
        self.trace(worker, "completion (QP, request, status)", (index, request_number, status.0));
        let cq = &mut self.devices.cqs[cq];
        assert!(cq.entries.len() < cq.size, "QP {index} overflows its CQ of {} entries", cq.size);
        let wc =
            WorkCompletion { wr_id, status: status.0, qp_num, byte_len: length as u32, ..Default::default() };
        cq.entries.push_back((wc, index, request_number));
        let is_solicited = is_solicited && self.scenario.workers[worker].has_solicited_events;
        if cq
            .armed
            .take_if(|solicited_only| !*solicited_only || is_solicited || status != Status::SUCCESS)
            .is_some()
        {
            self.wake_event_thread(worker, Duration::ZERO, move |events| {
                events.handle_cq_notification(device)
            });
        }
    }

    /// Moves it to the error state. Its oldest request completes with `status`, and the others as flushed.
    pub fn fail_qp(&mut self, index: usize, mut status: Status) {
        let qp = &mut self.devices.qps[index];
        if matches!(qp.phase, QpPhase::Error | QpPhase::Destroyed) {
            return;
        }
        qp.phase = QpPhase::Error;
        qp.in_flight.clear();
        let (requests, receives) = (std::mem::take(&mut qp.incomplete), std::mem::take(&mut qp.receives));
        let cm_id = qp.cm_id.filter(|_| self.scenario.is_iwarp);
        for (number, wr) in requests {
            self.push_completion(
                index,
                wr.id,
                std::mem::replace(&mut status, Status::FLUSHED),
                (number, 0),
                false,
            );
        }
        receives
            .into_iter()
            .for_each(|(id, _)| self.push_completion(index, id, Status::FLUSHED, (0, 0), false));
        cm_id.into_iter().for_each(|id| self.reset_tcp_connection(id));
    }

    pub fn destroy_qp(&mut self, index: usize) {
        let qp = &mut self.devices.qps[index];
        qp.phase = QpPhase::Destroyed;
        qp.in_flight.clear();
        qp.incomplete.clear();
    }

    /// The event is dropped if `qp` is destroyed before it is read.
    pub fn raise_async_event(&mut self, (worker, device): DeviceId, qp: Option<usize>, event: AsyncEvent) {
        self.wake_event_thread(worker, Duration::ZERO, move |events| {
            let is_destroyed =
                |qp: usize| super::with_world(|world| world.devices.qps[qp].phase) == QpPhase::Destroyed;
            if !qp.is_some_and(is_destroyed) {
                events.handle_async_event(device, event);
            }
        });
    }
}
