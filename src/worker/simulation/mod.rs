//! Runs real workers on one thread against simulated devices, a simulated rdmacm and a virtual clock.
//!
//! A seed determines the whole schedule. `docs/development.md` says how to rerun one.

mod application;
mod callbacks;
mod checker;
mod clock;
mod coverage;
mod device;
mod faults;
mod memory;
mod provider;
mod rdmacm;
mod scenario;
mod workload;
mod world;

use std::{ops::Range, panic::catch_unwind, thread, time::Duration};

pub use self::scenario::create_config;
use self::{
    coverage::Coverage,
    world::{World, with_world},
};

const DEFAULT_SCHEDULE_COUNT: u64 = 10_000;
/// A schedule that needs more virtual time is stuck.
const SCHEDULE_TIMEOUT: Duration = Duration::from_secs(300);

/// Returns the hash of the trace.
fn run_schedule(seed: u64, is_verbose: bool, coverage: &mut Coverage) -> u64 {
    let result = catch_unwind(|| {
        world::replace_world(Some(World::new(seed, is_verbose)));
        application::start_workers();
        let deadline = with_world(|world| {
            world.schedule_faults();
            world.clock.now() + SCHEDULE_TIMEOUT
        });
        while clock::run_next_task(deadline) {}
        with_world(|world| world.check_final_state());
    });
    let world = world::replace_world(None).expect("the schedule has created it");
    if result.is_err() {
        // The destructors of its workers would access it.
        std::mem::forget(world);
        panic!("seed {seed} failed: rerun it with SIMULATION_SEED={seed} cargo test --lib simulation");
    }
    coverage.merge(&world.coverage);
    world.trace_hash
}

fn run_schedules(seeds: Range<u64>) -> Coverage {
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let run_partition = |index| {
        let mut coverage = Coverage::default();
        for seed in seeds.clone().skip(index).step_by(thread_count) {
            run_schedule(seed, false, &mut coverage);
        }
        coverage
    };
    let mut total = Coverage::default();
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..thread_count).map(|index| scope.spawn(move || run_partition(index))).collect();
        threads.into_iter().for_each(|thread| total.merge(&thread.join().expect("a schedule has failed")));
    });
    total
}

#[test]
fn random_schedules_keep_the_invariants() {
    if let Some(seed) = crate::read_simulation_variable("SIMULATION_SEED") {
        run_schedule(seed, true, &mut Coverage::default());
        return;
    }
    let schedule_count =
        crate::read_simulation_variable("SIMULATION_SCHEDULES").unwrap_or(DEFAULT_SCHEDULE_COUNT);
    let coverage = run_schedules(0..schedule_count);
    println!("{coverage:#?}");
    if schedule_count >= DEFAULT_SCHEDULE_COUNT {
        assert_eq!(coverage.list_unreached(), [], "no schedule has reached these states");
    }
}

#[test]
fn a_seed_determines_its_trace() {
    let compute_hashes =
        || (0..100).map(|seed| run_schedule(seed, false, &mut Coverage::default())).collect::<Vec<_>>();
    let mut hashes = compute_hashes();
    assert_eq!(hashes, compute_hashes());
    hashes.dedup();
    assert_eq!(hashes.len(), 100, "different seeds have the same trace");
}
