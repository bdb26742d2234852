//! An RDMA transport for MPI: the Open MPI BTL `verbs`. `docs/architecture.md` is the map.

mod capi;
pub mod cm;
pub mod config;
pub mod counters;
pub mod discovery;
pub mod memory;
pub mod ompi;
pub mod report;
mod runtime;
pub mod tag;
pub mod verbs;
pub mod wire;
pub mod worker;

/// Property tests draw the same cases on every run.
#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[cfg(test)]
fn read_simulation_variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a number, not {text:?}")))
}
