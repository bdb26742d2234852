//! Runs real connection managers and path caches, without workers, on a simulated fabric under a virtual clock.
//!
//! It is light enough for thousands of ranks. `docs/development.md` says how to run the larger sizes.

mod administrator;
mod network;
mod scale;
mod topologies;
