//! The PML's own progress: in Open MPI's progress calls, and on the event thread while the application is away.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicBool, Ordering::*},
};

use parking_lot::Mutex;

use super::{Pml, request::Transfer};
use crate::{
    ompi::{btl::Module, guarded},
    tag,
    wire::frame::Malformed,
};

pub const MALFORMED_MESSAGE: &str =
    "pml/verbs received a malformed message. Use the same build of btl-verbs on every host.";

static HAS_WORK: AtomicBool = AtomicBool::new(false);
/// Held by the event thread while it uses the PML, and by whoever ends the PML.
static EVENT_THREAD_GATE: Mutex<()> = Mutex::new(());

/// The first call is the application's, since the event thread acts only after `begin_async_transfer`.
pub fn request_progress(pml: &Pml) {
    HAS_WORK.store(true, Release);
    // Until then, Open MPI's progress loop is as short as under ob1.
    if !pml.is_progress_registered.load(Relaxed) && !pml.is_progress_registered.swap(true, Relaxed) {
        // SAFETY: it may be called from within that loop, and `stop_progress` removes the function.
        unsafe { (pml.libmpi.symbols.opal_progress_register)(progress) };
    }
}

pub fn stop_progress(pml: &Pml) {
    // SAFETY: it accepts a function that has not been registered.
    unsafe { (pml.libmpi.symbols.opal_progress_unregister)(progress) };
}

extern "C" fn progress() -> c_int {
    if HAS_WORK.load(Relaxed) { run_requested_work() } else { 0 }
}

#[inline(never)]
extern "C" fn run_requested_work() -> c_int {
    guarded(0, || {
        let Some(pml) = Pml::current().filter(|_| HAS_WORK.swap(false, AcqRel)) else { return 0 };
        let count = tag::progress(pml).unwrap_or_else(|Malformed| {
            pml.abort_job(MALFORMED_MESSAGE);
            0
        });
        let count = count + pml.progress_btl_links();
        pml.disable_lock_if_unused();
        count as c_int
    })
}

/// The worker's callback. The event thread never calls Open MPI: it leaves that to `progress`.
pub fn progress_on_event_thread() {
    let _gate = EVENT_THREAD_GATE.lock();
    let Some((pml, module)) = Pml::current().and_then(|pml| Some((pml, pml.module?))) else { return };
    let Some(mut state) = pml.state.lock_if_enabled() else { return };
    state.set_event_thread_active(true);
    drop(state);
    tag::progress_on_event_thread(pml, || module.worker.deliver_async());
    pml.state.lock().set_event_thread_active(false);
    // So that the lock is disabled if the last transfer has ended meanwhile.
    request_progress(pml);
}

/// Runs `finalize` while the event thread is not using the PML.
pub fn exclude_event_thread<T>(finalize: impl FnOnce() -> T) -> T {
    let _gate = EVENT_THREAD_GATE.lock();
    finalize()
}

#[cold]
fn begin_wait(module: &Module) {
    guarded((), || module.worker.lock().begin_wait());
}

#[cold]
fn end_wait(module: &Module) {
    guarded((), || module.worker.lock().end_wait());
}

impl Pml {
    /// Until `transfer` completes, the event thread serves it whenever the application is away.
    pub(super) fn begin_async_transfer(&self, transfer: &mut Transfer) {
        let Some(module) = self.module else { return };
        transfer.resources_mut().is_async = true;
        if !self.is_progress_registered.load(Relaxed) {
            request_progress(self);
        }
        // SAFETY: only the application starts a transfer, and never under the lock.
        unsafe { self.state.enable() };
        self.async_transfer_count.fetch_add(1, Relaxed);
        module.worker.lock().begin_async_transfer();
    }

    /// On either thread.
    pub(super) fn end_async_transfer(&self, transfer: &mut Transfer) {
        if let Some(module) = self.module.filter(|_| std::mem::take(&mut transfer.resources_mut().is_async)) {
            self.async_transfer_count.fetch_sub(1, Relaxed);
            module.worker.lock().end_async_transfer();
        }
    }

    /// Runs a blocking call, during which the event thread need not watch for the application to leave.
    #[inline(always)]
    pub(super) fn run_wait<T>(&self, wait: impl FnOnce() -> T) -> T {
        let module = self.module.filter(|_| self.async_transfer_count.load(Relaxed) > 0);
        module.into_iter().for_each(begin_wait);
        let result = wait();
        module.into_iter().for_each(end_wait);
        result
    }

    pub(super) fn disable_lock_if_unused(&self) {
        if self.state.is_enabled() && !self.is_concurrent() && self.async_transfer_count.load(Relaxed) == 0 {
            // SAFETY: this is the application's only calling thread, and the event thread marks itself active first.
            unsafe { self.state.disable_if(|state| !state.is_event_thread_active()) };
        }
    }
}
