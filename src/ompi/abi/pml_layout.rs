//! The structures and constants that a PML needs, for the same builds as `layout.rs`.
//!
//! The offsets that differ between those builds are found at run time.

use std::{
    ffi::{c_int, c_void},
    sync::atomic::{AtomicBool, AtomicI32, AtomicUsize},
};

use super::layout::{Btl, Component, Datatype, Endpoint, ErrorCallback, Object, Proc, ReceiveCallback};

pub const NO_BUFFER_SPACE: c_int = -30;
pub const MPI_ERR_TRUNCATE: c_int = 15;
pub const MPI_ERR_OTHER: c_int = 16;
pub const MPI_ERR_IN_STATUS: c_int = 18;
pub const MPI_ERR_PENDING: c_int = 19;
pub const MPI_UNDEFINED: c_int = -32766;
pub const MPI_PROC_NULL: c_int = -2;
pub const MPI_ANY_SOURCE: c_int = -1;
pub const MPI_ANY_TAG: c_int = -1;

pub const FIRST_PML_TAG: u8 = 0x40;
pub const REQUIRE_WORLD: c_int = 0x1;
/// From 5.0.
pub const SUPPORTS_GLOBAL_IDS: c_int = 0x2;
/// On 5.0, the state from which a transport's errors are only those of peers that have left.
pub const STATE_PAST_FINALIZE_CALLBACKS: i32 = 4;

pub const SEND_SYNCHRONOUS: c_int = 0;
pub const SEND_BUFFERED: c_int = 2;
/// Only the standard mode is above it, and the two are treated alike.
pub const SEND_READY: c_int = 3;

pub const REQUEST_TYPE_PML: c_int = 0;
pub const REQUEST_TYPE_GENERALIZED: c_int = 2;
pub const REQUEST_INVALID: c_int = 0;
pub const REQUEST_INACTIVE: c_int = 1;
pub const REQUEST_ACTIVE: c_int = 2;
/// Any other value of the completion word is the address of a `WaitSync`.
pub const REQUEST_PENDING: usize = 0;
pub const REQUEST_COMPLETED: usize = 1;

/// Of the POSIX mutex in an `opal_mutex_t`.
pub const MUTEX_OFFSET: usize = size_of::<Object>();
pub const MUTEX_SIZE: usize = MUTEX_OFFSET + size_of::<libc::pthread_mutex_t>() + 8;

/// In a communicator. Its context is 4.1's `c_contextid` and 5.0's `c_index`.
pub const RANK_AFTER_CONTEXT: usize = 4;
pub const FLAGS_AFTER_CONTEXT: usize = 8;
pub const REMOTE_GROUP_AFTER_LOCAL: usize = 8;
/// On 5.0.
pub const GLOBAL_ID_BEFORE_CONTEXT: usize = 48;
/// On 5.0, the flag of a communicator whose context is the same on all its ranks.
pub const HAS_GLOBAL_INDEX: u32 = 0x1_0000;

/// On 5.0 with fault tolerance built in, the flags `comm_revoked` and `coll_revoked`, which are its last fields.
pub const REVOKED_BEFORE_END: usize = 7;
pub const COLLECTIVES_REVOKED_BEFORE_END: usize = 6;
pub const IS_INTERCOMMUNICATOR: u32 = 0x1;
pub const LOCAL_COMMUNICATOR_AFTER_REMOTE_GROUP: usize = 8;

/// An `ompi_communicator_t`, of which only the start is the same in every build.
pub type Communicator = Object;

pub type PmlComponent = Component<unsafe extern "C" fn(*mut c_int, bool, bool) -> *mut c_void>;

/// The arguments of a send or a receive differ only at their end.
macro_rules! transfer_function {
    ($($last:ty),+) => {
        unsafe extern "C" fn(*mut u8, usize, *mut Datatype, $($last),+) -> c_int
    };
}

type Comm = *mut Communicator;
type StartFunction = unsafe extern "C" fn(usize, *mut *mut MpiRequest) -> c_int;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct PmlSetup {
    pub add_procs: unsafe extern "C" fn(*mut *mut Proc, usize) -> c_int,
    pub del_procs: unsafe extern "C" fn(*mut *mut Proc, usize) -> c_int,
    pub enable: unsafe extern "C" fn(bool) -> c_int,
    pub progress: Option<extern "C" fn() -> c_int>,
    pub add_comm: unsafe extern "C" fn(Comm) -> c_int,
    pub del_comm: unsafe extern "C" fn(Comm) -> c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct PmlCalls {
    pub irecv_init: transfer_function!(c_int, c_int, Comm, *mut *mut MpiRequest),
    pub irecv: transfer_function!(c_int, c_int, Comm, *mut *mut MpiRequest),
    pub recv: transfer_function!(c_int, c_int, Comm, *mut MpiStatus),
    pub isend_init: transfer_function!(c_int, c_int, c_int, Comm, *mut *mut MpiRequest),
    pub isend: transfer_function!(c_int, c_int, c_int, Comm, *mut *mut MpiRequest),
    pub send: transfer_function!(c_int, c_int, c_int, Comm),
    pub iprobe: unsafe extern "C" fn(c_int, c_int, Comm, *mut c_int, *mut MpiStatus) -> c_int,
    pub probe: unsafe extern "C" fn(c_int, c_int, Comm, *mut MpiStatus) -> c_int,
    pub start: StartFunction,
    pub improbe:
        unsafe extern "C" fn(c_int, c_int, Comm, *mut c_int, *mut *mut MpiMessage, *mut MpiStatus) -> c_int,
    pub mprobe: unsafe extern "C" fn(c_int, c_int, Comm, *mut *mut MpiMessage, *mut MpiStatus) -> c_int,
    pub imrecv: transfer_function!(*mut *mut MpiMessage, *mut *mut MpiRequest),
    pub mrecv: transfer_function!(*mut *mut MpiMessage, *mut MpiStatus),
    pub dump: extern "C" fn(Comm, c_int) -> c_int,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct PmlLimits {
    pub max_context: u32,
    pub max_tag: c_int,
    pub flags: c_int,
}

#[repr(C)]
pub struct PmlModuleV4 {
    pub setup: PmlSetup,
    pub calls: PmlCalls,
    pub ft_event: usize,
    pub limits: PmlLimits,
}

#[repr(C)]
pub struct PmlModuleV5 {
    pub setup: PmlSetup,
    pub revoke_comm: unsafe extern "C" fn(Comm, bool) -> c_int,
    pub calls: PmlCalls,
    pub limits: PmlLimits,
    pub get_transports: usize,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct MpiStatus {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub is_cancelled: c_int,
    pub length: usize,
}

/// An `opal_free_list_item_t`, of which nothing but the object is used.
#[repr(C)]
pub struct FreeListItem {
    pub object: Object,
    pub rest: [usize; 5],
}

#[repr(C)]
pub struct MpiRequest {
    pub item: FreeListItem,
    pub kind: c_int,
    pub status: MpiStatus,
    pub completion: AtomicUsize,
    pub state: c_int,
    pub is_persistent: bool,
    pub fortran_index: c_int,
    pub start: Option<StartFunction>,
    pub free: unsafe extern "C" fn(*mut *mut MpiRequest) -> c_int,
    pub cancel: Option<unsafe extern "C" fn(*mut MpiRequest, c_int) -> c_int>,
    pub callback: Option<unsafe extern "C" fn(*mut MpiRequest) -> c_int>,
    pub callback_data: *mut c_void,
    pub communicator: Comm,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct RequestFunctions {
    pub tests: [usize; 4],
    pub wait: unsafe extern "C" fn(*mut *mut MpiRequest, *mut MpiStatus) -> c_int,
    pub wait_any: unsafe extern "C" fn(usize, *mut *mut MpiRequest, *mut c_int, *mut MpiStatus) -> c_int,
    pub wait_all: unsafe extern "C" fn(usize, *mut *mut MpiRequest, *mut MpiStatus) -> c_int,
    pub wait_some:
        unsafe extern "C" fn(usize, *mut *mut MpiRequest, *mut c_int, *mut c_int, *mut MpiStatus) -> c_int,
}

/// A thread that waits for `count` requests.
#[repr(C)]
pub struct WaitSync {
    pub count: AtomicI32,
    pub status: AtomicI32,
    pub condition: libc::pthread_cond_t,
    pub lock: libc::pthread_mutex_t,
    links: [usize; 2],
    pub is_signaling: AtomicBool,
}

#[repr(C)]
pub struct MpiMessage {
    pub item: FreeListItem,
    pub fortran_index: c_int,
    pub communicator: Comm,
    pub unused: usize,
    pub source: c_int,
    pub length: usize,
}

/// The start of an `ompi_group_t`.
#[repr(C)]
pub struct Group {
    object: Object,
    pub size: c_int,
    rank_and_fortran_index: [c_int; 2],
    /// Each is the address of a process, or with its lowest bit set the name of one.
    pub processes: *const AtomicUsize,
}

#[repr(C)]
pub struct Bml {
    component: usize,
    pub add_proc: Option<unsafe extern "C" fn(*mut Proc) -> c_int>,
    pub add_procs: Option<unsafe extern "C" fn(usize, *mut *mut Proc, *mut Bitmap) -> c_int>,
    pub del_procs: Option<unsafe extern "C" fn(usize, *mut *mut Proc) -> c_int>,
    btl_functions: [usize; 3],
    pub register: Option<unsafe extern "C" fn(u8, ReceiveCallback, *mut c_void) -> c_int>,
    pub register_error: Option<unsafe extern "C" fn(ErrorCallback) -> c_int>,
    pub finalize: Option<unsafe extern "C" fn() -> c_int>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct BmlBtl {
    pub flags: u32,
    weight: f32,
    pub btl: *mut Btl,
    pub endpoint: Endpoint,
}

#[repr(C)]
pub struct BmlBtlArray {
    object: Object,
    pub count: usize,
    capacity_and_index: [usize; 2],
    pub entries: *const BmlBtl,
}

/// The start of an `mca_bml_base_endpoint_t`.
#[repr(C)]
pub struct BmlEndpoint {
    pub object: Object,
    links_and_limits: [usize; 7],
    pub eager: BmlBtlArray,
    pub send: BmlBtlArray,
}

#[repr(C)]
pub struct Bitmap {
    pub object: Object,
    pub words: *mut u64,
    pub word_count: c_int,
    pub max_word_count: c_int,
}

/// The start of an `opal_list_item_t`.
#[repr(C)]
pub struct ListItem {
    object: Object,
    pub next: *const ListItem,
}

/// The start of an `opal_list_t`.
#[repr(C)]
pub struct List {
    object: Object,
    pub sentinel: ListItem,
}

#[repr(C)]
pub struct SelectedBtl {
    list_item_and_component: [usize; 6],
    pub btl: *mut Btl,
}
