//! Our requests: their pool, their two owners, and their completion by Open MPI's rules.

use std::{
    ffi::{c_int, c_void},
    hint::cold_path,
    ptr::{NonNull, null_mut},
    sync::{
        Weak,
        atomic::{AtomicI32, AtomicUsize, Ordering::*},
    },
};

use super::{
    Pml,
    data::Data,
    link::Registration,
    persistent::{self, Operation},
    receive,
    send::BufferedCopy,
};
use crate::{
    memory::Region,
    ompi::{
        abi::{
            layout::{ERROR, Object, SUCCESS},
            object::{self, add_to_count},
            pml_layout::*,
        },
        guarded,
    },
    wire::tagged::ChannelKey,
};

const MAX_SPARE_REQUESTS: usize = 4096;

/// What only some transfers hold until they complete.
#[derive(Default)]
pub struct Resources {
    pub registration: Option<Registration>,
    /// The cached registration of a receive's whole buffer, confirmed when the receive was started.
    pub receive_region: Option<Weak<Region>>,
    pub buffered_copy: Option<BufferedCopy>,
    /// Whether the event thread serves it while the application is away.
    pub is_async: bool,
}

#[repr(C)]
pub struct Request {
    /// First, so that Open MPI's pointer to it is one to the request.
    base: MpiRequest,
    /// The application has one until it frees the request, and a `Transfer` one until it completes.
    reference_count: AtomicI32,
    /// Whether the data has a packer, or `resources` may hold anything.
    needs_cleanup: bool,
    /// Whether the application waits for it inside the call that has started it.
    is_blocking: bool,
    /// That of a posted receive, and otherwise `None`.
    posted_key: Option<ChannelKey>,
    data: Data,
    resources: Resources,
    /// Only of a persistent request.
    operation: Option<Operation>,
}

impl Request {
    #[inline(always)]
    fn has_rare_fields(&self) -> bool {
        self.base.is_persistent || self.base.fortran_index != MPI_UNDEFINED
    }
}

/// It keeps as many as its capacity, and never grows.
pub struct RequestPool(
    #[allow(clippy::vec_box, reason = "Open MPI keeps their addresses")] Vec<Box<Request>>,
);

impl Default for RequestPool {
    fn default() -> Self {
        Self(Vec::with_capacity(MAX_SPARE_REQUESTS))
    }
}

impl RequestPool {
    #[inline(always)]
    fn is_full(&self) -> bool {
        self.0.len() == self.0.capacity()
    }

    /// It frees the request if it is full.
    #[inline(always)]
    fn push(&mut self, request: Box<Request>) {
        if let Some(entry) = self.0.spare_capacity_mut().first_mut() {
            entry.write(request);
            // SAFETY: the next entry has just been written.
            unsafe { self.0.set_len(self.0.len() + 1) };
        }
    }
}

#[cold]
fn create_request(pml: &Pml) -> Box<Request> {
    let object = Object { class: pml.libmpi.symbols.ompi_request_t_class, reference_count: 1 };
    Box::new(Request {
        base: MpiRequest {
            item: FreeListItem { object, rest: [0; _] },
            kind: REQUEST_TYPE_PML,
            status: MpiStatus::default(),
            completion: AtomicUsize::new(REQUEST_COMPLETED),
            state: REQUEST_INVALID,
            is_persistent: false,
            fortran_index: MPI_UNDEFINED,
            start: Some(persistent::start),
            free,
            cancel: Some(receive::cancel),
            callback: None,
            callback_data: null_mut(),
            communicator: null_mut(),
        },
        reference_count: AtomicI32::new(0),
        needs_cleanup: false,
        is_blocking: false,
        posted_key: None,
        data: Data::EMPTY,
        resources: Resources::default(),
        operation: None,
    })
}

/// The application's reference to a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(NonNull<Request>);

impl Handle {
    /// It holds a reference to the communicator, which keeps the context from being reused.
    ///
    /// # Safety
    /// `communicator` is alive.
    #[inline(always)]
    unsafe fn new(
        mut request: Box<Request>,
        communicator: *mut Communicator,
        reference_count: i32,
        is_concurrent: bool,
    ) -> Self {
        // SAFETY: the caller's promise.
        unsafe { object::retain(communicator, is_concurrent) };
        (request.base.communicator, request.base.callback) = (communicator, None);
        *request.reference_count.get_mut() = reference_count;
        Self(NonNull::from(Box::leak(request)))
    }

    /// # Safety
    /// `communicator` is alive.
    #[inline(always)]
    unsafe fn allocate(pml: &Pml, communicator: *mut Communicator, reference_count: i32) -> Self {
        let spare = pml.requests.lock().0.pop();
        let request = spare.unwrap_or_else(|| create_request(pml));
        // SAFETY: the caller's promise.
        unsafe { Self::new(request, communicator, reference_count, pml.is_concurrent()) }
    }

    /// The common case of `start_new`, which needs no lock and no allocation.
    ///
    /// # Safety
    /// `communicator` is alive.
    #[inline(always)]
    pub unsafe fn try_start_spare(
        pml: &Pml,
        communicator: *mut Communicator,
        address: *mut u8,
        length: usize,
    ) -> Option<(Self, Transfer)> {
        let request = pml.requests.get_if_disabled()?.0.pop()?;
        // SAFETY: the caller's promise. Both references are counted.
        unsafe {
            let handle = Self::new(request, communicator, 2, false);
            Some((handle, handle.activate(Data::from_bytes(address, length), false)))
        }
    }

    /// A new request, and its transfer.
    ///
    /// # Safety
    /// `communicator` is alive.
    #[inline(always)]
    pub unsafe fn start_new(
        pml: &Pml,
        communicator: *mut Communicator,
        data: Data,
        is_blocking: bool,
    ) -> (Self, Transfer) {
        // SAFETY: the caller's promise. Both references are counted.
        unsafe {
            let handle = Self::allocate(pml, communicator, 2);
            (handle, handle.activate(data, is_blocking))
        }
    }

    /// # Safety
    /// The operation's communicator and datatype are alive.
    pub unsafe fn create_persistent(pml: &Pml, operation: Operation) -> Self {
        // SAFETY: the caller's promise, and nobody else has the request yet.
        unsafe {
            object::retain(operation.buffer.datatype.cast(), pml.is_concurrent());
            let mut handle = Self::allocate(pml, operation.communicator, 1);
            let request = handle.0.as_mut();
            (request.base.is_persistent, request.base.state) = (true, REQUEST_INACTIVE);
            (request.base.status, request.posted_key) = (*pml.libmpi.symbols.ompi_status_empty, None);
            (*request.base.completion.get_mut(), request.operation) = (REQUEST_COMPLETED, Some(operation));
            handle
        }
    }

    /// # Safety
    /// `request` is one of ours that the application has not freed.
    #[inline(always)]
    pub unsafe fn from_raw(request: *mut MpiRequest) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { NonNull::new_unchecked(request.cast()) })
    }

    #[inline(always)]
    pub fn as_raw(self) -> *mut MpiRequest {
        self.0.as_ptr().cast()
    }

    pub fn get_operation(self) -> Option<Operation> {
        // SAFETY: the application's reference keeps it alive, and this field does not change meanwhile.
        unsafe { (*self.0.as_ptr()).operation }
    }

    pub fn get_posted_key(self) -> Option<ChannelKey> {
        // SAFETY: as for `get_operation`; only the application's calls on this request change it.
        unsafe { (*self.0.as_ptr()).posted_key }
    }

    /// # Safety
    /// It is persistent, and its previous transfer has completed.
    pub unsafe fn restart(self, pml: &Pml, data: Data) -> Transfer {
        // SAFETY: the caller's promise.
        unsafe {
            add_to_count(&(*self.0.as_ptr()).reference_count, 1, pml.is_concurrent());
            self.activate(data, false)
        }
    }

    /// # Safety
    /// The transfer's reference is counted, and no other transfer uses the request.
    #[inline(always)]
    unsafe fn activate(self, data: Data, is_blocking: bool) -> Transfer {
        let request = self.0.as_ptr();
        // SAFETY: the caller's promise. The previous data needs no drop, since a completion has removed its packer.
        unsafe {
            (*request).base.completion.store(REQUEST_PENDING, Relaxed);
            // After an error, Open MPI frees every request in the array whose status has one, complete or not.
            ((*request).base.state, (*request).base.status.error) = (REQUEST_ACTIVE, SUCCESS);
            ((*request).needs_cleanup, (*request).is_blocking) = (!data.is_plain(), is_blocking);
            (*request).posted_key = None;
            (&raw mut (*request).data).write(data);
        }
        Transfer(self.0)
    }

    /// For a request that Open MPI has not seen.
    pub fn release(self, pml: &Pml) {
        // SAFETY: the application's reference is given up.
        unsafe { release_reference(pml, self.0) };
    }
}

/// The reference of a request that is under way. Its holder alone uses the data, the resources and the status.
pub struct Transfer(NonNull<Request>);

// SAFETY: `tag::Platform` says what the event thread may do with it.
unsafe impl Send for Transfer {}

impl Transfer {
    #[inline(always)]
    pub fn data(&self) -> &Data {
        // SAFETY: the type's invariant.
        unsafe { &(*self.0.as_ptr()).data }
    }

    #[inline(always)]
    pub fn data_mut(&mut self) -> &mut Data {
        // SAFETY: the type's invariant.
        unsafe { &mut (*self.0.as_ptr()).data }
    }

    #[inline(always)]
    pub fn status_mut(&mut self) -> &mut MpiStatus {
        // SAFETY: the type's invariant.
        unsafe { &mut (*self.0.as_ptr()).base.status }
    }

    pub fn resources_mut(&mut self) -> &mut Resources {
        // SAFETY: the type's invariant.
        unsafe {
            (*self.0.as_ptr()).needs_cleanup = true;
            &mut (*self.0.as_ptr()).resources
        }
    }

    pub fn communicator(&self) -> *mut Communicator {
        // SAFETY: it does not change while the request has a reference.
        unsafe { (*self.0.as_ptr()).base.communicator }
    }

    pub fn is_blocking(&self) -> bool {
        // SAFETY: the type's invariant.
        unsafe { (*self.0.as_ptr()).is_blocking }
    }

    /// Before it is posted.
    #[inline(always)]
    pub fn set_posted_key(&mut self, key: ChannelKey) {
        // SAFETY: the call that starts the request has not returned, so nothing can cancel it.
        unsafe { (*self.0.as_ptr()).posted_key = Some(key) };
    }

    /// For a BTL to give back.
    pub fn into_raw(self) -> *mut c_void {
        self.0.as_ptr().cast()
    }

    /// # Safety
    /// `pointer` is null, or came from `into_raw` and is used once.
    pub unsafe fn from_raw(pointer: *mut c_void) -> Option<Self> {
        NonNull::new(pointer.cast()).map(Self)
    }

    pub fn belongs_to(&self, handle: Handle) -> bool {
        self.0 == handle.0
    }

    /// Whether `complete_simply` may follow, for a message of `length` bytes, while no other thread uses the PML.
    #[inline(always)]
    pub fn is_simple(&self, length: usize) -> bool {
        // SAFETY: our reference keeps the request alive.
        let request = unsafe { self.0.as_ref() };
        !request.needs_cleanup
            && length <= request.data.length
            && request.base.callback.is_none()
            && request.base.completion.load(Relaxed) == REQUEST_PENDING
            && request.reference_count.load(Relaxed) == 2
    }

    /// The common case of `complete`, with nothing to call or to free. Returns the address for the data, which the
    /// application cannot look at before the caller returns.
    ///
    /// # Safety
    /// `is_simple` holds.
    #[inline(always)]
    pub unsafe fn complete_simply(mut self, status: MpiStatus) -> *mut u8 {
        // SAFETY: the caller's promise.
        let request = unsafe { self.0.as_mut() };
        request.base.status = status;
        (*request.base.completion.get_mut(), *request.reference_count.get_mut()) = (REQUEST_COMPLETED, 1);
        request.data.address
    }

    #[inline(never)]
    fn clean_up(&mut self, pml: &Pml) {
        *self.data_mut() = Data::EMPTY;
        pml.end_async_transfer(self);
        *self.resources_mut() = Resources::default();
        pml.disable_lock_if_unused();
    }

    /// With the status that it has. Only on an application's thread, and with no lock held, since a callback may start
    /// and free requests.
    #[inline(always)]
    pub fn complete(mut self, pml: &Pml) {
        let request = self.0.as_ptr();
        // SAFETY: our reference keeps the request alive. A value of the completion word other than the two constants is a
        // waiter, which stays until it is signaled.
        unsafe {
            if (*request).needs_cleanup {
                cold_path();
                self.clean_up(pml);
            }
            let error = (*request).base.status.error;
            // A callback that returns other than 0 has freed or restarted the request.
            if (*request).base.callback.is_none() || run_callback(request.cast()) == 0 {
                let completion = &(*request).base.completion;
                let waiter = if pml.is_concurrent() {
                    cold_path();
                    completion.swap(REQUEST_COMPLETED, AcqRel)
                } else {
                    let waiter = completion.load(Relaxed);
                    completion.store(REQUEST_COMPLETED, Release);
                    waiter
                };
                if waiter > REQUEST_COMPLETED {
                    notify_waiter(pml, std::ptr::with_exposed_provenance_mut(waiter), error);
                }
            }
            release_reference(pml, self.0);
        }
    }
}

/// # Safety
/// `request` is alive.
#[cold]
unsafe fn run_callback(request: *mut MpiRequest) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { (*request).callback.take().map_or(0, |callback| callback(request)) }
}

/// # Safety
/// `waiter` has been taken from a request's completion word.
#[cold]
unsafe fn notify_waiter(pml: &Pml, waiter: *mut WaitSync, error: c_int) {
    // SAFETY: the caller's promise. With threads, the waiter stays until `is_signaling` is cleared.
    unsafe {
        if error != SUCCESS {
            (*waiter).status.store(error, Relaxed);
            (*waiter).count.store(0, Release);
        } else if (*waiter).count.fetch_sub(1, AcqRel) != 1 {
            return;
        }
        if *pml.libmpi.symbols.opal_uses_threads {
            libc::pthread_mutex_lock(&raw mut (*waiter).lock);
            libc::pthread_cond_signal(&raw mut (*waiter).condition);
            libc::pthread_mutex_unlock(&raw mut (*waiter).lock);
            (*waiter).is_signaling.store(false, Release);
        }
    }
}

/// # Safety
/// The caller gives up a reference.
#[inline(always)]
unsafe fn release_reference(pml: &Pml, request: NonNull<Request>) {
    // SAFETY: the caller's promise. After the last reference it is ours alone, and it came from a box.
    unsafe {
        if add_to_count(&(*request.as_ptr()).reference_count, -1, pml.is_concurrent()) == 0 {
            recycle(pml, Box::from_raw(request.as_ptr()));
        }
    }
}

#[inline(never)]
fn recycle(pml: &Pml, mut request: Box<Request>) {
    let communicator = request.base.communicator;
    if request.has_rare_fields() {
        reset_rare_fields(pml, &mut request);
    }
    pml.requests.lock().push(request);
    // SAFETY: the request has held this reference.
    unsafe { object::release(communicator, pml.is_concurrent()) };
}

#[cold]
fn reset_rare_fields(pml: &Pml, request: &mut Request) {
    let symbols = &pml.libmpi.symbols;
    request.base.is_persistent = false;
    // SAFETY: the request has held the reference to the datatype, and the entry in the table.
    unsafe {
        if let Some(operation) = request.operation.take() {
            object::release(operation.buffer.datatype.cast(), pml.is_concurrent());
        }
        if let index @ 0.. = std::mem::replace(&mut request.base.fortran_index, MPI_UNDEFINED) {
            (symbols.opal_pointer_array_set_item)(symbols.ompi_request_f_to_c_table, index, null_mut());
        }
    }
}

unsafe extern "C" fn free(handle: *mut *mut MpiRequest) -> c_int {
    // SAFETY: Open MPI passes one of our requests, whose reference it gives up. With one reference it is ours alone.
    unsafe {
        let (pml, request) = (Pml::get(), (*handle).cast::<Request>());
        if let Some(mut pool) = pml.requests.get_if_disabled()
            && (*request).reference_count.load(Relaxed) == 1
            && !(*request).has_rare_fields()
            && let communicator = (*request).base.communicator
            && (*communicator).reference_count > 1
            && !pool.is_full()
        {
            pool.push(Box::from_raw(request));
            (*communicator).reference_count -= 1;
            *handle = pml.libmpi.null_request;
            return SUCCESS;
        }
        free_general(handle)
    }
}

#[inline(never)]
unsafe extern "C" fn free_general(handle: *mut *mut MpiRequest) -> c_int {
    // SAFETY: Open MPI passes one of our requests, whose reference it gives up.
    guarded(ERROR, || unsafe {
        let pml = Pml::get();
        Handle::from_raw(handle.replace(pml.libmpi.null_request)).release(pml);
        SUCCESS
    })
}
