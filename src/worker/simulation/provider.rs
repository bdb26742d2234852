//! `Provider` and the verbs traits, as handles to the simulated devices.

use std::{
    mem::MaybeUninit,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    clock::{Thread, block_thread},
    coverage::Reached,
    device::{CqState, QpPhase, QpState, Receives, SrqState},
    memory::DeviceId,
    rdmacm::SimDriver,
    world::{World, preempt_thread, run_blocking_call, with_world},
};
use crate::{
    memory::{Block, Purpose},
    verbs::{
        Access, Cq, Error, InlineSend, Operation, Qp, ReceiveQueue, Result, SendWr, Srq, Status,
        WorkCompletion, sys,
    },
    wire::control::AtomicOp,
    worker::{
        apply_with_cpu,
        provider::{AtomicTarget, Provider, Timer},
    },
};

/// Destroys its object when it is dropped.
pub struct Handle {
    pub device: DeviceId,
    pub index: usize,
    destroy_call: &'static str,
    destroy: fn(&mut World, usize),
}

impl Handle {
    pub fn new(
        device: DeviceId,
        index: usize,
        destroy_call: &'static str,
        destroy: fn(&mut World, usize),
    ) -> Self {
        Self { device, index, destroy_call, destroy }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            run_blocking_call(self.device.0, self.destroy_call, |world| (self.destroy)(world, self.index));
        }
    }
}

#[derive(Clone)]
pub struct SimCq(Arc<Handle>);
#[derive(Clone)]
pub struct SimSrq(Arc<Handle>);
#[derive(Clone)]
pub struct SimQp(pub Arc<Handle>);

pub struct SimProvider {
    pub worker: usize,
}

impl SimProvider {
    /// `create` returns the index of the object.
    fn create_queue(
        &self,
        device: usize,
        refusal: Reached,
        create: impl FnOnce(&mut World) -> usize,
    ) -> Result<Arc<Handle>> {
        let (device, release) =
            ((self.worker, device), |world: &mut World, _| world.devices.queue_count -= 1);
        let index = run_blocking_call(self.worker, "create a CQ or SRQ", |world| {
            world.admit_allocation(device, refusal, Purpose::Required)?;
            world.devices.queue_count += 1;
            Ok(create(world))
        })?;
        Ok(Arc::new(Handle::new(device, index, "destroy a CQ or SRQ", release)))
    }
}

impl Provider for SimProvider {
    type Cq = SimCq;
    type Srq = SimSrq;
    type Qp = SimQp;
    type Driver = SimDriver;

    fn now(&self) -> Instant {
        with_world(|world| world.clock.now())
    }

    fn yield_now() {}

    fn set_timer(&self, timer: Timer, delay: Option<Duration>) {
        let worker = self.worker;
        with_world(|world| {
            world.timer_generations[worker][timer as usize] += 1;
            let (generation, Some(delay)) = (world.timer_generations[worker][timer as usize], delay) else {
                return;
            };
            let is_current =
                move |world: &mut World| world.timer_generations[worker][timer as usize] == generation;
            world.wake_event_thread_if(worker, delay, is_current, move |events| events.handle_timer(timer));
        });
    }

    fn has_atomic_regions(&self) -> bool {
        true
    }

    fn apply_atomic(&self, address: u64, rkey: u32, op: AtomicOp) -> AtomicTarget {
        with_world(|world| {
            let (counter, keys) = world.applications[self.worker].counter;
            assert_eq!((address, rkey), (counter, keys.first()), "an atomic request names another word");
            if world
                .coverage
                .record_if(world.scenario.workers[self.worker].has_atomics, Reached::RelayedAtomic)
            {
                return AtomicTarget::Device(keys);
            }
            world.coverage.record(Reached::CpuAtomic);
            // SAFETY: the counter is an aligned word.
            AtomicTarget::Applied(unsafe { apply_with_cpu(op, address) })
        })
    }

    fn create_cq(&self, device: usize, size: u32) -> Result<SimCq> {
        let create = |world: &mut World| {
            world.coverage.record_if(world.cores[self.worker].is_some() && size > 2, Reached::AdditionalCq);
            world.devices.cqs.push(CqState { size: size as usize, ..CqState::default() });
            world.devices.cqs.len() - 1
        };
        self.create_queue(device, Reached::RefusedCq, create).map(SimCq)
    }

    fn create_srq(&self, device: usize, depth: u32) -> Result<SimSrq> {
        let create = |world: &mut World| {
            let (device, depth) = ((self.worker, device), depth as usize);
            world.devices.srqs.push(SrqState { device, depth, ..SrqState::default() });
            world.devices.srqs.len() - 1
        };
        self.create_queue(device, Reached::RefusedSrq, create).map(SimSrq)
    }

    fn create_qp(&self, device: usize, cq: &SimCq, srq: Option<&SimSrq>, depths: [u32; 2]) -> Result<SimQp> {
        let device = (self.worker, device);
        let index = run_blocking_call(self.worker, "ibv_create_qp", |world| {
            world.admit_allocation(device, Reached::RefusedQp, Purpose::Required)?;
            let qps = &mut world.devices.qps;
            // Numbers are reused at once, which exposes stale completions.
            let is_used = |number| {
                qps.iter()
                    .any(|qp| (qp.device, qp.qp_num) == (device, number) && qp.phase != QpPhase::Destroyed)
            };
            let qp_num = (1..u32::MAX).find(|&number| !is_used(number)).expect("a number is free");
            let qp = qps.push_mut(QpState::default());
            (qp.device, qp.qp_num, qp.cq, qp.srq) = (device, qp_num, cq.0.index, srq.map(|srq| srq.0.index));
            [qp.send_depth, qp.max_window] = depths.map(u64::from);
            Ok(qps.len() - 1)
        })?;
        Ok(SimQp(Arc::new(Handle::new(device, index, "ibv_destroy_qp", World::destroy_qp))))
    }

    fn allocate_block(&self, device: usize, length: usize, _: Access, purpose: Purpose) -> Result<Block> {
        let (device, mut words) = ((self.worker, device), vec![0u64; length.div_ceil(8)]);
        let address = words.as_mut_ptr() as u64;
        let key = run_blocking_call(self.worker, "ibv_reg_mr", |world| {
            world.admit_allocation(device, Reached::RefusedBlock, purpose)?;
            world.memory.block_count += 1;
            Ok(world.memory.register(device, address, length))
        })?;
        let handle = Handle::new(device, key as usize, "ibv_dereg_mr", |world, key| {
            world.memory.block_count -= 1;
            world.memory.deregister(key as u32);
        });
        // SAFETY: the words cover `length` bytes, and do not move with their vector.
        Ok(unsafe { Block::new(address, length, [key; 2], Box::new((handle, words))) })
    }
}

impl Cq for SimCq {
    fn poll<'a>(&self, batch: &'a mut [MaybeUninit<WorkCompletion>]) -> Result<&'a [WorkCompletion]> {
        with_world(|World { devices, faults, .. }| {
            if faults.fails_polls(self.0.device) {
                return Err(Error { call: "ibv_poll_cq", errno: libc::EIO });
            }
            let entries = &mut devices.cqs[self.0.index].entries;
            let count = entries.len().min(batch.len());
            for (target, (wc, qp, request_number)) in batch.iter_mut().zip(entries.drain(..count)) {
                target.write(wc);
                devices.qps[qp].polled_count = devices.qps[qp].polled_count.max(request_number);
            }
            // SAFETY: the loop has written them.
            Ok(unsafe { batch[..count].assume_init_ref() })
        })
    }

    fn arm(&self, solicited_only: bool) -> Result<()> {
        // A completion may come between the last poll and this call. The caller holds the worker's lock.
        let worker = self.0.device.0;
        block_thread(Thread::Application(worker), || block_thread(Thread::Event(worker), preempt_thread));
        with_world(|world| {
            // A request for every completion stays in force.
            let armed = &mut world.devices.cqs[self.0.index].armed;
            *armed = Some(solicited_only && *armed != Some(false));
        });
        Ok(())
    }
}

/// # Safety
/// `wr` starts a valid list.
unsafe fn append_receives(receives: &mut Receives, mut wr: *mut sys::ibv_recv_wr) {
    // SAFETY: the caller's promise.
    while let Some(request) = unsafe { wr.as_ref() } {
        // SAFETY: as above.
        receives.push_back((request.wr_id, unsafe { *request.sg_list }));
        wr = request.next;
    }
}

impl ReceiveQueue for SimSrq {
    unsafe fn post_receives(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        with_world(|world| {
            world.admit_post(self.0.device, None)?;
            let srq = &mut world.devices.srqs[self.0.index];
            // SAFETY: the caller's promise.
            unsafe { append_receives(&mut srq.receives, first) };
            assert!(srq.receives.len() <= srq.depth, "SRQ {} overflows", self.0.index);
            for qp in std::mem::take(&mut srq.blocked_qps) {
                let rnr_delay = world.draw_delay(500);
                world.clock.schedule(rnr_delay, move |world| world.transmit_requests(qp));
            }
            Ok(())
        })
    }
}

impl Srq for SimSrq {
    fn id(&self) -> usize {
        self.0.index
    }

    fn arm_limit(&self, limit: u32) -> Result<()> {
        run_blocking_call(self.0.device.0, "ibv_modify_srq", |world| {
            world.devices.srqs[self.0.index].limit = limit as usize
        });
        Ok(())
    }
}

impl ReceiveQueue for SimQp {
    unsafe fn post_receives(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let index = self.0.index;
        with_world(|world| {
            world.admit_post(self.0.device, Some(index))?;
            let qp = &mut world.devices.qps[index];
            assert_ne!(qp.phase, QpPhase::Reset, "QP {index} posts a receive in the reset state");
            // SAFETY: the caller's promise.
            unsafe { append_receives(&mut qp.receives, first) };
            assert!(qp.receives.len() as u64 <= qp.max_window, "QP {index} overflows its receive queue");
            if qp.phase == QpPhase::Error {
                for (wr_id, _) in std::mem::take(&mut qp.receives) {
                    world.push_completion(index, wr_id, Status::FLUSHED, (0, 0), false);
                }
            }
            Ok(())
        })
    }
}

impl Qp for SimQp {
    fn qp_num(&self) -> u32 {
        with_world(|world| world.devices.qps[self.0.index].qp_num)
    }

    fn max_inline(&self) -> u32 {
        with_world(|world| world.scenario.workers[self.0.device.0].max_inline)
    }

    unsafe fn post<const N: usize>(&self, requests: [SendWr; N]) -> Result<()> {
        with_world(|world| {
            requests.into_iter().try_for_each(|wr| {
                world
                    .admit_post(self.0.device, Some(self.0.index))
                    .map(|()| world.post_request(self.0.index, wr))
            })
        })
    }

    fn post_inline(&self, send: &mut InlineSend) -> Result<()> {
        // SAFETY: the request and its bytes are inside `send`.
        unsafe {
            let sys::ibv_send_wr { wr_id: id, sg_list, send_flags, .. } = *send.as_mut_ptr();
            let (operation, signalled) =
                (Operation::Send { solicited: false }, send_flags & sys::IBV_SEND_SIGNALED != 0);
            self.post([SendWr { id, operation, local: *sg_list, signalled, inline: true }])
        }
    }

    fn modify_to_error(&self) -> Result<()> {
        run_blocking_call(self.0.device.0, "modify to error", |world| {
            world.fail_qp(self.0.index, Status::FLUSHED)
        });
        Ok(())
    }
}
