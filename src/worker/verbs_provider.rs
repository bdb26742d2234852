//! The provider for libibverbs and the system's clock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::{
    open_device::OpenDevice,
    provider::{AtomicTarget, Provider, Timer},
};
use crate::{
    cm::Rdmacm,
    discovery::Ring,
    memory::{Block, MemoryDomain, Purpose},
    runtime::{Alarm, memlock::Reservation},
    verbs::{
        Access, CompletionQueue, Error, QueuePair, QueuePairShape, Result, RingReservation,
        SharedReceiveQueue,
    },
    wire::control::AtomicOp,
};

pub struct VerbsProvider {
    domain: Arc<MemoryDomain>,
    devices: Vec<OpenDevice>,
    /// For each device but the first, until it has a queue pair.
    standby_reservations: Mutex<Vec<Option<Reservation>>>,
    alarms: [Arc<Alarm>; 3],
}

impl VerbsProvider {
    /// `device_bytes` is the locked memory that a device needs for its first connection.
    pub fn new(devices: Vec<OpenDevice>, domain: Arc<MemoryDomain>, device_bytes: u64) -> Result<Self> {
        let reserve = |index| (index > 0).then(|| Reservation::for_standby(device_bytes));
        let standby_reservations = Mutex::new((0..devices.len()).map(reserve).collect());
        Ok(Self {
            domain,
            devices,
            standby_reservations,
            alarms: [Alarm::new()?, Alarm::new()?, Alarm::new()?],
        })
    }

    pub fn domain(&self) -> &MemoryDomain {
        &self.domain
    }

    pub fn devices(&self) -> &[OpenDevice] {
        &self.devices
    }

    pub fn get_alarm(&self, timer: Timer) -> &Arc<Alarm> {
        &self.alarms[timer as usize]
    }

    /// Takes the queue's ring from the memlock budget, if the device pins it. A refusal is reported as one of `call`.
    fn create_queue<T>(
        &self,
        call: &'static str,
        device: usize,
        ring: Ring,
        create: impl Fn(&OpenDevice, RingReservation) -> Result<T>,
    ) -> Result<T> {
        let device = &self.devices[device];
        let reservation = match device.tuning.pinned_rings {
            true => {
                self.domain.reserve_ring(ring.estimate_bytes()).map_err(|error| Error { call, ..error })?
            }
            false => None,
        };
        self.domain.retry_with_eviction(|| create(device, reservation.clone()))
    }
}

impl Provider for VerbsProvider {
    type Cq = Arc<CompletionQueue>;
    type Srq = Arc<SharedReceiveQueue>;
    type Qp = QueuePair;
    type Driver = Rdmacm;

    #[inline]
    fn now(&self) -> Instant {
        Instant::now()
    }

    fn yield_now() {
        std::thread::yield_now();
    }

    fn set_timer(&self, timer: Timer, delay: Option<Duration>) {
        match delay {
            Some(delay) => self.get_alarm(timer).ring_in(delay),
            None => self.get_alarm(timer).cancel(),
        }
    }

    fn has_atomic_regions(&self) -> bool {
        self.domain.has_windows()
    }

    fn apply_atomic(&self, address: u64, rkey: u32, op: AtomicOp) -> AtomicTarget {
        match self.domain.atomic_region(address, rkey) {
            Some(region) if self.domain.atomic_device.is_some() => AtomicTarget::Device(region.remote_keys),
            // SAFETY: the word is aligned, and lies in a living region that was opened to atomics.
            Some(_region) => AtomicTarget::Applied(unsafe { apply_with_cpu(op, address) }),
            None => AtomicTarget::Refused,
        }
    }

    fn create_cq(&self, device: usize, size: u32) -> Result<Self::Cq> {
        self.create_queue("ibv_create_cq", device, Ring::Cq { size }, |device, ring| {
            CompletionQueue::new(&device.channel, size, ring)
        })
    }

    fn create_srq(&self, device: usize, depth: u32) -> Result<Self::Srq> {
        self.create_queue("ibv_create_srq", device, Ring::Srq { depth }, |device, ring| {
            SharedReceiveQueue::new(&device.domain, depth, device.tuning.srq_limit_at_creation.into(), ring)
        })
    }

    fn create_qp(
        &self,
        device: usize,
        cq: &Self::Cq,
        srq: Option<&Self::Srq>,
        depths: [u32; 2],
    ) -> Result<QueuePair> {
        let (send_depth, receive_depth) = (depths[0], if srq.is_some() { 0 } else { depths[1] });
        self.create_queue("ibv_create_qp", device, Ring::Qp { send_depth, receive_depth }, |device, ring| {
            let inline = device.inline_size;
            let shape = QueuePairShape { completions: cq, shared: srq, send_depth, receive_depth, inline };
            QueuePair::new(&device.domain, shape, ring)
        })
        // A probe's queue pair has one WQE, and leaves the device without buffers.
        .inspect(|_| drop(self.standby_reservations.lock()[device].take_if(|_| send_depth > 1)))
    }

    fn allocate_block(
        &self,
        device: usize,
        length: usize,
        access: Access,
        purpose: Purpose,
    ) -> Result<Block> {
        self.domain.allocate_block(device, length, access, purpose)
    }
}

/// Returns the old value.
///
/// # Safety
/// `address` is that of an aligned, writable word.
pub unsafe fn apply_with_cpu(op: AtomicOp, address: u64) -> u64 {
    // SAFETY: the caller's promise.
    let word = unsafe { AtomicU64::from_ptr(address as *mut u64) };
    match op {
        AtomicOp::Add(addend) => word.fetch_add(addend, SeqCst),
        AtomicOp::CompareSwap { expected, new } => {
            word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
        }
    }
}
