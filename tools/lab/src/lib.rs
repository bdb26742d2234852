//! The kernel lab, and the Debian material that it and the test suite keep in the cache.

pub mod apt;
pub mod cache;
pub mod command;
mod guest;
mod kernel;
mod lab;
pub mod root;

pub use guest::DeadGuest;
pub use lab::{Device, Lab, Options, Outcome};
