//! All state of one schedule. It is thread-local, so the buffers and links that `tag/` owns are plain indexes.

use std::{
    cell::RefCell,
    fmt::Debug,
    hash::{BuildHasher, Hash},
    rc::Rc,
};

use fastrand::Rng;
use rustc_hash::FxBuildHasher;

use super::{
    application::Communicator,
    coverage::Coverage,
    network::Network,
    platform::SimPlatform,
    requests::{ReceiveRecord, SendRecord},
    scheduler::Scheduler,
};

pub const MAX_PROCESSES: usize = 4;

thread_local! {
    static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
}

pub struct World {
    pub rng: Rng,
    /// By process, which is not its rank in a communicator.
    pub platforms: Vec<Rc<SimPlatform>>,
    pub scheduler: Scheduler,
    pub network: Network,
    pub communicators: Vec<Communicator>,
    /// In the order of their start.
    pub sends: Vec<SendRecord>,
    /// In the order of their start. Probes are among them.
    pub receives: Vec<ReceiveRecord>,
    pub coverage: Coverage,
    /// The number of traced events. It orders them, and stands still when no thread has work.
    pub time: u64,
    pub trace_hash: u64,
    is_verbose: bool,
}

impl World {
    pub fn new(seed: u64, is_verbose: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let process_count = rng.usize(2..=MAX_PROCESSES);
        Self {
            platforms: (0..process_count).map(|process| Rc::new(SimPlatform::new(process))).collect(),
            scheduler: Scheduler::draw(&mut rng),
            network: Network::draw(&mut rng),
            communicators: (0..rng.usize(1..=4))
                .map(|_| Communicator::draw(&mut rng, process_count))
                .collect(),
            rng,
            sends: Vec::new(),
            receives: Vec::new(),
            coverage: Coverage::default(),
            time: 0,
            trace_hash: 0,
            is_verbose,
        }
    }

    /// Returns the time of the event.
    pub fn trace(&mut self, event: &str, details: impl Hash + Debug) -> u64 {
        let (process, thread) = self.scheduler.current;
        self.time += 1;
        self.trace_hash = FxBuildHasher.hash_one((self.trace_hash, process, thread, event, &details));
        if self.is_verbose {
            println!("{:>6} process {process} {thread:?}: {event} {details:?}", self.time);
        }
        self.time
    }

    pub fn draw_chance(&mut self, percent: u32) -> bool {
        self.rng.u32(0..100) < percent
    }
}

pub fn choose<T: Copy>(rng: &mut Rng, values: &[T]) -> T {
    values[rng.usize(..values.len())]
}

pub fn replace_world(world: Option<World>) -> Option<World> {
    WORLD.replace(world)
}

/// `access` must not call `tag/`, which would borrow the world again.
pub fn with_world<T>(access: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| access(world.as_mut().expect("a schedule is running")))
}

pub fn get_platform(process: usize) -> Rc<SimPlatform> {
    with_world(|world| world.platforms[process].clone())
}
