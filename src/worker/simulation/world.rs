//! All state of one schedule. It is thread-local, so the handles that the workers own are plain indexes.

use std::{
    cell::RefCell,
    fmt::Debug,
    hash::{BuildHasher, Hash},
    rc::Rc,
    time::Duration,
};

use fastrand::Rng;
use rustc_hash::FxBuildHasher;

use super::{
    application::Application,
    callbacks::deliver_async,
    checker::Checker,
    clock::{self, Clock, Thread},
    coverage::{Coverage, Reached},
    device::Devices,
    faults::Faults,
    memory::Memory,
    provider::SimProvider,
    rdmacm::CmState,
    scenario::{MAX_WORKERS, Scenario},
};
use crate::worker::{control::EventHandler, core::Core};

pub type SimCore = Core<SimProvider>;

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub struct World {
    pub rng: Rng,
    pub scenario: Scenario,
    pub clock: Clock,
    pub memory: Memory,
    pub devices: Devices,
    pub cm: CmState,
    pub faults: Faults,
    pub checker: Checker,
    pub applications: Vec<Application>,
    /// `None` while a worker is being created, and from the start of its destruction.
    pub cores: [Option<Rc<SimCore>>; MAX_WORKERS],
    /// By worker and `Timer`. Setting a timer cancels the task of its previous generation.
    pub timer_generations: [[u64; 3]; MAX_WORKERS],
    pub coverage: Coverage,
    pub trace_hash: u64,
    is_verbose: bool,
}

impl World {
    pub fn new(seed: u64, is_verbose: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let scenario = Scenario::draw(&mut rng);
        if is_verbose {
            println!("{scenario:?}");
        }
        Self {
            faults: Faults::draw(&mut rng),
            rng,
            scenario,
            clock: Clock::new(),
            memory: Memory::default(),
            devices: Devices::default(),
            cm: CmState::default(),
            checker: Checker::default(),
            applications: Vec::new(),
            cores: Default::default(),
            timer_generations: Default::default(),
            coverage: Coverage::default(),
            trace_hash: 0,
            is_verbose,
        }
    }

    /// `details` must not contain a memory address, which differs between runs.
    pub fn trace(&mut self, worker: usize, event: &str, details: impl Hash + Debug) {
        self.trace_hash =
            FxBuildHasher.hash_one((self.trace_hash, self.clock.elapsed(), worker, event, &details));
        if self.is_verbose {
            println!("{:>12.6} worker {worker}: {event} {details:?}", self.clock.elapsed().as_secs_f64());
        }
    }

    pub fn draw_chance(&mut self, percent: u32) -> bool {
        self.rng.u32(0..100) < percent
    }

    /// Every order of magnitude from 1 µs up is equally likely.
    pub fn draw_delay(&mut self, max_micros: u64) -> Duration {
        let bound = max_micros >> self.rng.u32(0..=max_micros.ilog2());
        Duration::from_micros(self.rng.u64(1..=bound))
    }

    /// Runs `handle` on the worker's event thread, after `delay` and that thread's latency.
    pub fn wake_event_thread(
        &mut self,
        worker: usize,
        delay: Duration,
        handle: impl FnOnce(&mut EventHandler<SimProvider>) + 'static,
    ) {
        self.wake_event_thread_if(worker, delay, |_| true, handle);
    }

    /// The same for an event that may be cancelled until then. As the real thread does, it then delivers if that is due.
    pub fn wake_event_thread_if(
        &mut self,
        worker: usize,
        delay: Duration,
        is_current: impl FnOnce(&mut World) -> bool + 'static,
        handle: impl FnOnce(&mut EventHandler<SimProvider>) + 'static,
    ) {
        let latency = self.draw_delay(self.scenario.max_wake_micros);
        self.clock.schedule_on(Thread::Event(worker), delay + latency, move || {
            let Some(core) = get_core(worker).filter(|_| with_world(is_current)) else { return };
            handle(&mut core.events().lock());
            // The real thread holds no lock here either.
            if with_world(|world| world.applications[worker].async_transfer_count > 0) {
                preempt_thread();
            }
            if core.events().lock().is_async_delivery_due() {
                deliver_async(worker, &core);
            }
            if core.events().lock().arm_for_async_delivery() {
                deliver_async(worker, &core);
            }
        });
    }
}

pub fn replace_world(world: Option<World>) -> Option<World> {
    WORLD.replace(world)
}

/// `access` must not call a worker, which would borrow the world again.
pub fn with_world<T>(access: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| access(world.as_mut().expect("a schedule is running")))
}

pub fn get_core(worker: usize) -> Option<Rc<SimCore>> {
    with_world(|world| world.cores[worker].clone())
}

/// At random, lets the other threads and the devices run for a moment.
pub fn preempt_thread() {
    let duration = with_world(|world| {
        let is_preempted = world.draw_chance(world.scenario.preemption_percent);
        world.coverage.record_if(is_preempted, Reached::Preemption).then(|| world.draw_delay(500))
    });
    duration.into_iter().for_each(clock::sleep);
}

/// For a call that may block: checks that the worker's lock is free, and may let its other thread take it.
pub fn run_blocking_call<T>(worker: usize, name: &str, call: impl FnOnce(&mut World) -> T) -> T {
    if let Some(core) = get_core(worker).filter(|_| !std::thread::panicking()) {
        assert!(!core.is_locked(), "worker {worker} calls {name} under its lock");
        preempt_thread();
    }
    with_world(|world| {
        world.trace(worker, name, ());
        call(world)
    })
}
