//! Waiting for requests, in the blocking calls and in place of Open MPI's own `MPI_Wait` functions.
//!
//! Those attach a waiter to each request with atomic operations, and put all threads but one to sleep. These poll
//! first, and leave to them only long waits, failed requests and generalized requests.

use std::{
    ffi::c_int,
    sync::atomic::{AtomicU32, Ordering::*},
};

use super::{Pml, receive::write_status};
use crate::ompi::{
    abi::{layout::SUCCESS, libmpi::Libmpi, pml_layout::*},
    guarded,
};

/// The progress calls after which a wait counts as long.
const MAX_POLLS: u32 = 1 << 14;

pub struct Waiters {
    original: RequestFunctions,
    /// The threads that are polling, in a job that has several.
    polling_count: AtomicU32,
    /// It changes with each wait.
    wait_count: AtomicU32,
}

impl Waiters {
    pub fn new(libmpi: &Libmpi) -> Self {
        // SAFETY: the table is static.
        let original = unsafe { *libmpi.symbols.ompi_request_functions };
        Self { original, polling_count: AtomicU32::new(0), wait_count: AtomicU32::new(0) }
    }

    #[inline(always)]
    pub fn wait_count(&self) -> u32 {
        self.wait_count.load(Relaxed)
    }

    /// Not an atomic addition, since a lost count does no harm.
    #[inline(always)]
    fn record_wait(&self) {
        self.wait_count.store(self.wait_count().wrapping_add(1), Relaxed);
    }

    /// # Safety
    /// No thread is inside MPI, and `restore` follows before the PML ends.
    pub unsafe fn install(&self, libmpi: &Libmpi) {
        let functions = RequestFunctions { wait, wait_any, wait_all, wait_some, ..self.original };
        // SAFETY: the caller's promise. The table is Open MPI's hook for this purpose.
        unsafe { *libmpi.symbols.ompi_request_functions = functions };
    }

    /// # Safety
    /// No thread is inside MPI.
    pub unsafe fn restore(&self, libmpi: &Libmpi) {
        // SAFETY: the caller's promise.
        unsafe { *libmpi.symbols.ompi_request_functions = self.original };
    }
}

/// Calls for progress until `is_done`. Returns `false` instead once the wait is long.
#[inline(always)]
pub fn poll_until(pml: &Pml, mut is_done: impl FnMut() -> bool) -> bool {
    if is_done() {
        return true;
    }
    let (is_concurrent, polling_count) = (pml.is_concurrent(), &pml.waiters.polling_count);
    if is_concurrent {
        polling_count.fetch_add(1, Relaxed);
    }
    let has_succeeded = (0..MAX_POLLS).any(|_| {
        // SAFETY: any thread may call it while Open MPI is initialized.
        unsafe { (pml.libmpi.symbols.opal_progress)() };
        let has_succeeded = is_done();
        // The thread whose message has come may share this core.
        if !has_succeeded && polling_count.load(Relaxed) > 1 {
            std::thread::yield_now();
        }
        has_succeeded
    });
    if is_concurrent {
        polling_count.fetch_sub(1, Relaxed);
    }
    has_succeeded
}

/// # Safety
/// `request` is alive, here and below.
#[inline(always)]
unsafe fn is_complete(request: *mut MpiRequest) -> bool {
    // SAFETY: the caller's promise.
    unsafe { (*request).completion.load(Acquire) == REQUEST_COMPLETED }
}

/// Waits for a request and ends it, unless that is left to Open MPI. The status keeps its error field.
///
/// # Safety
/// `handle` holds a request, and `status` is null or writable.
#[inline(always)]
unsafe fn try_finish(pml: &Pml, handle: *mut *mut MpiRequest, status: *mut MpiStatus) -> Option<c_int> {
    // SAFETY: the caller's promise.
    unsafe {
        let request = *handle;
        // That of a send which has finished at once.
        if request == pml.libmpi.symbols.ompi_request_empty {
            write_status(status, (*request).status);
            *handle = pml.libmpi.null_request;
            return Some(SUCCESS);
        }
        if (*request).state == REQUEST_INACTIVE && is_complete(request) {
            write_status(status, *pml.libmpi.symbols.ompi_status_empty);
            return Some(SUCCESS);
        }
        let is_plain = poll_until(pml, || is_complete(request))
            && (*request).status.error == SUCCESS
            && (*request).kind != REQUEST_TYPE_GENERALIZED;
        is_plain.then(|| {
            write_status(status, (*request).status);
            if !(*request).is_persistent {
                return ((*request).free)(handle);
            }
            (*request).state = REQUEST_INACTIVE;
            SUCCESS
        })
    }
}

unsafe extern "C" fn wait(handle: *mut *mut MpiRequest, status: *mut MpiStatus) -> c_int {
    // SAFETY: these are Open MPI's arguments, and the function is installed only while the PML is enabled.
    unsafe {
        let pml = Pml::get();
        pml.waiters.record_wait();
        pml.run_wait(
            #[inline(always)]
            || try_finish(pml, handle, status).unwrap_or_else(|| (pml.waiters.original.wait)(handle, status)),
        )
    }
}

/// For the request of a blocking call. Returns its error.
///
/// # Safety
/// The caller gives up `request`, and `status` is null or writable.
#[inline(always)]
pub unsafe fn wait_and_free(mut request: *mut MpiRequest, status: *mut MpiStatus) -> c_int {
    // SAFETY: the caller's promise. Open MPI does not free a request that has failed.
    unsafe {
        let result = wait(&mut request, status);
        if result != SUCCESS {
            ((*request).free)(&mut request);
        }
        result
    }
}

unsafe extern "C" fn wait_all(
    count: usize,
    handles: *mut *mut MpiRequest,
    statuses: *mut MpiStatus,
) -> c_int {
    // SAFETY: as for `wait`. `statuses` is null or has `count` entries.
    unsafe {
        let pml = Pml::get();
        pml.waiters.record_wait();
        // The burst has ended, and if its sends are complete no progress call will post their frame.
        if let Some(module) = pml.module.filter(|module| count > 1 && module.worker.is_active()) {
            guarded((), || module.worker.lock().flush());
        }
        pml.run_wait(|| finish_all(pml, count, handles, statuses))
    }
}

/// # Safety
/// `handles` has `count` requests, and `statuses` is null or has as many entries.
#[inline(always)]
unsafe fn finish_all(
    pml: &Pml,
    count: usize,
    handles: *mut *mut MpiRequest,
    statuses: *mut MpiStatus,
) -> c_int {
    let mut result = SUCCESS;
    // SAFETY: the caller's promise.
    unsafe {
        for index in 0..count {
            let status = if statuses.is_null() { statuses } else { statuses.add(index) };
            match try_finish(pml, handles.add(index), status) {
                Some(SUCCESS) => {}
                Some(error) => result = error,
                None => {
                    let error = wait_for_rest(pml, count - index, handles.add(index), status);
                    return if error == SUCCESS { result } else { error };
                }
            }
            if !status.is_null() {
                (*status).error = SUCCESS;
            }
        }
        result
    }
}

/// With threads, 4.1's own function never returns if a request has failed before it is called.
///
/// # Safety
/// `handles` has `count` requests, and `statuses` is null or has as many entries.
#[cold]
unsafe fn wait_for_rest(
    pml: &Pml,
    count: usize,
    handles: *mut *mut MpiRequest,
    statuses: *mut MpiStatus,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        let has_failed = |request: *mut MpiRequest| {
            (*request).state != REQUEST_INACTIVE && is_complete(request) && (*request).status.error != SUCCESS
        };
        if !(0..count).any(|index| has_failed(*handles.add(index))) {
            return (pml.waiters.original.wait_all)(count, handles, statuses);
        }
        for index in 0..count {
            let (handle, status) =
                (handles.add(index), if statuses.is_null() { statuses } else { statuses.add(index) });
            let error = if is_complete(*handle) {
                (pml.waiters.original.wait)(handle, status)
            } else {
                MPI_ERR_PENDING
            };
            if !status.is_null() {
                (*status).error = error;
            }
        }
        MPI_ERR_IN_STATUS
    }
}

/// With one thread Open MPI polls too, and looks at each request less often.
///
/// # Safety
/// `handles` has `count` requests.
unsafe fn poll_for_any(pml: &Pml, count: usize, handles: *mut *mut MpiRequest) {
    // SAFETY: the caller's promise.
    unsafe {
        let get_active = || {
            (0..count)
                .map(|index| *handles.add(index))
                .filter(|&request| (*request).state != REQUEST_INACTIVE)
        };
        if pml.is_concurrent() && get_active().next().is_some() {
            poll_until(pml, || get_active().any(|request| is_complete(request)));
        }
    }
}

unsafe extern "C" fn wait_any(
    count: usize,
    handles: *mut *mut MpiRequest,
    index: *mut c_int,
    status: *mut MpiStatus,
) -> c_int {
    // SAFETY: as for `wait`.
    unsafe {
        poll_for_any(Pml::get(), count, handles);
        (Pml::get().waiters.original.wait_any)(count, handles, index, status)
    }
}

unsafe extern "C" fn wait_some(
    count: usize,
    handles: *mut *mut MpiRequest,
    completed_count: *mut c_int,
    indexes: *mut c_int,
    statuses: *mut MpiStatus,
) -> c_int {
    // SAFETY: as for `wait`.
    unsafe {
        poll_for_any(Pml::get(), count, handles);
        (Pml::get().waiters.original.wait_some)(count, handles, completed_count, indexes, statuses)
    }
}
