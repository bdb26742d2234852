//! The life cycle of each application: start, workload, barrier and close.

use std::{
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    callbacks::{SimHandler, SimObserver, poll_for_message, run_progress},
    checker::check_buffers_returned,
    clock::{Thread, block_thread},
    coverage::Reached,
    device::Devices,
    provider::SimProvider,
    rdmacm::SimDriver,
    scenario::{MAX_WORKERS, choose},
    workload,
    world::{SimCore, World, get_core, with_world},
};
use crate::{
    counters::Counters,
    memory::Keys,
    worker::{EndpointId, qp::KEEPALIVE_INTERVAL},
};

pub const MIN_POLL_INTERVAL: Duration = Duration::from_micros(5);
/// An idle application backs off to this, which keeps long timeouts cheap to simulate.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Working,
    /// It calls for progress until its work has completed, but at most this many times.
    Waiting(u32),
    /// It makes no call until its messages have been delivered and its peers' atomics served, and, during an
    /// asynchronous transfer, until the event thread has delivered all that it may.
    Away,
    AtBarrier,
    Closing {
        next_keepalive: Instant,
    },
    Closed,
    Killed,
}

pub struct Application {
    pub phase: Phase,
    /// By peer.
    pub endpoints: [Option<EndpointId>; MAX_WORKERS],
    /// The address and the keys of the word that atomics increment.
    pub counter: (u64, Keys),
    pub has_kill_signal: bool,
    pub async_transfer_count: usize,
    pub is_in_async_callback: bool,
    has_passed_barrier: bool,
    /// Between `begin_wait` and `end_wait`.
    is_in_wait: bool,
    actions_left: u32,
    pub poll_interval: Duration,
    counters: Arc<Counters>,
}

pub fn start_workers() {
    for worker in 0..with_world(|world| world.scenario.workers.len()) {
        let counters = Arc::new(Counters::default());
        let (config, address) = with_world(|world| {
            let counter = world.memory.allocate_buffer(8);
            world.applications.push(Application {
                phase: Phase::Working,
                endpoints: [None; _],
                counter: (counter, world.memory.register_on_all_devices(worker, counter, 8)),
                has_kill_signal: false,
                async_transfer_count: 0,
                is_in_async_callback: false,
                has_passed_barrier: false,
                is_in_wait: false,
                actions_left: choose(&mut world.rng, &[0, 2, 8, 20]),
                poll_interval: MIN_POLL_INTERVAL,
                counters: counters.clone(),
            });
            (world.scenario.draw_config(&mut world.rng, worker), world.scenario.create_address(worker))
        });
        let (provider, observer) = (Arc::new(SimProvider { worker }), Arc::new(SimObserver { worker }));
        let mut core = SimCore::new(provider, SimDriver { worker }, config, address, counters, observer)
            .expect("no fault is injected at start-up");
        (0..workload::TAG_COUNT).for_each(|tag| core.register_handler(tag, SimHandler { worker, tag }));
        with_world(|world| {
            world.cores[worker] = Some(Rc::new(core));
            let delay = world.draw_delay(100);
            world.schedule_step(worker, delay);
        });
    }
}

impl World {
    pub fn has_begun_early_close(&self, worker: usize) -> bool {
        self.scenario.workers[worker].closes_early
            && matches!(self.applications[worker].phase, Phase::Closing { .. } | Phase::Closed)
    }

    fn schedule_step(&mut self, worker: usize, delay: Duration) {
        self.clock.schedule_on(Thread::Application(worker), delay, move || run_step(worker));
    }

    fn advance_phase(&mut self, worker: usize) -> Phase {
        let phase = match self.applications[worker].phase {
            Phase::Waiting(poll_count @ 1..)
                if self.checker.channels[worker].iter().any(|channel| channel.incomplete_count > 0) =>
            {
                Phase::Waiting(poll_count - 1)
            }
            Phase::Away if !self.has_async_progress_finished(worker) => Phase::Away,
            Phase::Working | Phase::Waiting(_) | Phase::Away => {
                match self.applications[worker].actions_left {
                    0 => Phase::AtBarrier,
                    _ => Phase::Working,
                }
            }
            Phase::AtBarrier => {
                if self.is_all_work_settled() {
                    self.applications
                        .iter_mut()
                        .for_each(|application| application.has_passed_barrier = true);
                }
                let closes_early =
                    self.coverage.record_if(self.scenario.workers[worker].closes_early, Reached::EarlyClose);
                // A front end also waits for the event thread to leave its callback.
                let Application { has_passed_barrier, async_transfer_count, is_in_async_callback, .. } =
                    self.applications[worker];
                if !(closes_early || has_passed_barrier) || async_transfer_count > 0 || is_in_async_callback {
                    return Phase::AtBarrier;
                }
                self.trace(worker, "begin close", ());
                Phase::Closing { next_keepalive: self.clock.now() + KEEPALIVE_INTERVAL / 4 }
            }
            phase => phase,
        };
        self.applications[worker].phase = phase;
        phase
    }

    /// Mostly if a CQ has an entry, since a poll that finds nothing spins until it is time to yield.
    fn draw_direct_poll(&mut self, worker: usize) -> bool {
        let Devices { qps, cqs, .. } = &self.devices;
        let has_entry = qps.iter().any(|qp| qp.device.0 == worker && !cqs[qp.cq].entries.is_empty());
        self.draw_chance(if has_entry { 50 } else { 1 })
    }

    /// After an action: the application computes for a while, and may then wait for its work or stay away.
    fn draw_compute_time(&mut self, worker: usize) -> Duration {
        self.applications[worker].actions_left -= 1;
        if worker == self.scenario.absent_worker && self.draw_chance(15) {
            self.trace(worker, "leave", ());
            self.applications[worker].phase = Phase::Away;
        } else if self.draw_chance(40) {
            self.applications[worker].phase = Phase::Waiting(30);
        }
        let max_micros = choose(&mut self.rng, &[10, 10, 1000, 1000, 100_000]);
        self.draw_delay(max_micros)
    }
}

fn run_step(worker: usize) {
    let core = get_core(worker).expect("only its last step destroys it");
    let (phase, is_killed, is_event_thread_busy) = with_world(|world| {
        let is_busy = world.clock.is_blocked(Thread::Event(worker));
        (world.advance_phase(worker), world.applications[worker].has_kill_signal, is_busy)
    });
    if is_killed && !is_event_thread_busy {
        with_world(|world| world.permit_errors(worker, None));
        return exit_process(worker, core, Phase::Killed);
    }
    let is_waiting = matches!(phase, Phase::Waiting(_));
    match with_world(|world| std::mem::replace(&mut world.applications[worker].is_in_wait, is_waiting)) {
        false if is_waiting => core.lock().begin_wait(),
        true if !is_waiting => core.lock().end_wait(),
        _ => {}
    }
    let mut event_count = 0;
    match phase {
        Phase::Working => {
            workload::run_action(worker, &core, !is_event_thread_busy);
            return with_world(|world| {
                world.applications[worker].poll_interval = MIN_POLL_INTERVAL;
                let delay = world.draw_compute_time(worker);
                world.schedule_step(worker, delay)
            });
        }
        Phase::Waiting(_) | Phase::AtBarrier => {
            if with_world(|world| world.draw_direct_poll(worker)) {
                poll_for_message(worker, &core);
            }
            event_count = run_progress(worker, &core);
            if phase == Phase::AtBarrier {
                workload::end_async_transfer(worker, &core);
            }
        }
        Phase::Closing { next_keepalive } => {
            let now = with_world(|world| world.clock.now());
            if now >= next_keepalive {
                let phase = Phase::Closing { next_keepalive: now + KEEPALIVE_INTERVAL };
                with_world(|world| world.applications[worker].phase = phase);
            }
            if core.advance_close(now >= next_keepalive) && !is_event_thread_busy {
                return block_thread(Thread::Event(worker), || {
                    core.finish_close();
                    check_buffers_returned(worker, &core);
                    exit_process(worker, core, Phase::Closed);
                });
            }
        }
        _ => {}
    }
    with_world(|world| {
        let interval = &mut world.applications[worker].poll_interval;
        *interval = if event_count > 0 { MIN_POLL_INTERVAL } else { MAX_POLL_INTERVAL.min(*interval * 2) };
        let delay = *interval;
        world.schedule_step(worker, delay);
    });
}

/// To drop a worker does what the kernel does for a dead process: it destroys the identifiers and the queues.
fn exit_process(worker: usize, core: Rc<SimCore>, phase: Phase) {
    with_world(|world| {
        world.trace(worker, "exit (is killed)", phase == Phase::Killed);
        world.cores[worker] = None;
        world.applications[worker].phase = phase;
        let counters = &world.applications[worker].counters;
        world.coverage.record_if(counters.messages_buffered.get() > 0, Reached::BufferedMessage);
        world.coverage.record_if(counters.timer_flushes.get() > 0, Reached::TimerFlush);
        world.coverage.record_if(counters.striped_bytes.get() > 0, Reached::StripedRma);
        world.coverage.record_if(counters.staged_bytes.get() > 0, Reached::StagedRma);
    });
    drop(Rc::into_inner(core).expect("no other thread is running it"));
}
