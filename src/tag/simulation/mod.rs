//! Runs the real matching and protocols of several ranks on one thread, over a simulated `Platform`.
//!
//! A seed determines the whole schedule. `docs/development.md` says how to rerun one.

mod application;
mod checker;
mod coverage;
mod edge_cases;
mod network;
mod platform;
mod requests;
mod scheduler;
mod world;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    thread,
};

use self::{
    coverage::Coverage,
    world::{World, replace_world, with_world},
};

const DEFAULT_SCHEDULE_COUNT: u64 = 3_000;

/// Calls `run` with the seed's world installed, and returns that world.
fn run_in_world(seed: u64, is_verbose: bool, run: impl FnOnce()) -> World {
    replace_world(Some(World::new(seed, is_verbose)));
    let result = catch_unwind(AssertUnwindSafe(run));
    assert!(
        result.is_ok(),
        "seed {seed} failed: rerun it with SIMULATION_SEED={seed} cargo test --lib tag::simulation"
    );
    replace_world(None).expect("it has been installed above")
}

fn run_schedule(seed: u64, is_verbose: bool) -> World {
    run_in_world(seed, is_verbose, || {
        scheduler::run_to_end();
        with_world(World::check_history);
    })
}

fn run_schedules(schedule_count: u64) -> Coverage {
    let thread_count = thread::available_parallelism().map_or(1, usize::from);
    let run_partition = |first_seed| {
        let seeds = (first_seed as u64..schedule_count).step_by(thread_count);
        seeds.map(|seed| run_schedule(seed, false).coverage).fold(Coverage::default(), Coverage::merge)
    };
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..thread_count).map(|index| scope.spawn(move || run_partition(index))).collect();
        let results = threads.into_iter().map(|thread| thread.join().expect("a schedule has failed"));
        results.fold(Coverage::default(), Coverage::merge)
    })
}

#[test]
fn random_schedules_keep_the_invariants() {
    if let Some(seed) = crate::read_simulation_variable("SIMULATION_SEED") {
        run_schedule(seed, true);
        return;
    }
    let schedule_count =
        crate::read_simulation_variable("SIMULATION_SCHEDULES").unwrap_or(DEFAULT_SCHEDULE_COUNT);
    let coverage = run_schedules(schedule_count);
    println!("{:#?}", coverage.list_counts());
    if schedule_count >= DEFAULT_SCHEDULE_COUNT {
        assert_eq!(coverage.list_unreached(), [], "no schedule has reached these states");
    }
}

#[test]
fn a_seed_determines_its_trace() {
    let compute_hashes = || (0..100).map(|seed| run_schedule(seed, false).trace_hash).collect::<Vec<_>>();
    let mut hashes = compute_hashes();
    assert_eq!(hashes, compute_hashes());
    hashes.dedup();
    assert_eq!(hashes.len(), 100, "different seeds have the same trace");
}
