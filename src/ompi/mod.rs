//! The Open MPI components. Glue only: they translate calls, and decide nothing.

mod abi;
mod btl;
mod pml;

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Wraps every function that C calls. After a panic the queues may be half updated, so the job is failed.
#[inline(always)]
fn guarded<T>(on_panic: T, work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        fail_after_panic();
        on_panic
    })
}

#[cold]
fn fail_after_panic() {
    crate::report::say(crate::report::INTERNAL_ERROR);
    match btl::Module::current() {
        Some(module) => module.fail(None),
        None => pml::abort_if_running(),
    }
}
