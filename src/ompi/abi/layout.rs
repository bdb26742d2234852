//! Open MPI's structures and constants, as 4.1 and 5.0 have them on LP64 without `--enable-debug`.
//!
//! `Host::probe` refuses any other build. A test compares `facts.rs` with each host's real headers.

use std::ffi::{c_char, c_int, c_void};

pub const SUCCESS: c_int = 0;
pub const ERROR: c_int = -1;
pub const OUT_OF_RESOURCE: c_int = -2;
pub const RESOURCE_BUSY: c_int = -4;
pub const NOT_SUPPORTED: c_int = -8;
pub const UNREACHABLE: c_int = -12;
#[allow(dead_code, reason = "the component that poses as openib uses it")]
pub const NOT_AVAILABLE: c_int = -16;

pub const FLAG_SEND: u32 = 0x1;
pub const FLAG_PUT: u32 = 0x2;
pub const FLAG_GET: u32 = 0x4;
/// ob1 then leaves an eager message in the application's buffer until the BTL copies it.
pub const FLAG_SEND_INPLACE: u32 = 0x8;
pub const FLAG_ATOMIC_OPS: u32 = 0x8000;
pub const FLAG_ATOMIC_FOPS: u32 = 0x1_0000;
pub const FLAG_SINGLE_ADD_PROCS: u32 = 0x2_0000;
pub const FLAG_PROGRESS_THREAD: u32 = 0x4_0000;
/// From 5.0.
pub const FLAG_REMOTE_COMPLETION: u32 = 0x80_0000;
pub const SUPPORTS_ADD: u32 = 0x1;
pub const SUPPORTS_CSWAP: u32 = 0x1000_0000;
pub const ATOMIC_ADD: c_int = 0x1;
pub const ERROR_IS_FATAL: i32 = 0x1;
pub const PRIORITY: u32 = 0x1;
pub const BTL_OWNERSHIP: u32 = 0x2;
pub const ALWAYS_CALLBACK: u32 = 0x4;
pub const NO_ORDER: u8 = 255;
/// On 5.0, ob1's reply to the first message on a communicator of a session. Its sender may have finalized.
pub const TAG_OB1_CID: u8 = 0x40 + 10;
pub const TAGS: usize = 255;

pub const ACCESS_LOCAL_WRITE: u32 = 0x1;
pub const ACCESS_REMOTE_READ: u32 = 0x2;
pub const ACCESS_REMOTE_WRITE: u32 = 0x4;
pub const ACCESS_REMOTE_ATOMIC: u32 = 0x8;

pub const DATATYPE_CONTIGUOUS: u16 = 0x10;
pub const DATATYPE_NO_GAPS: u16 = 0x20;
pub const CONVERTOR_NO_OP: u32 = 0x10_0000;
/// Accelerator memory, and unified memory.
pub const CONVERTOR_DEVICE: u32 = 0x40_0000 | 0x1000_0000;

pub const VAR_INT: c_int = 0;
pub const VAR_UNSIGNED_LONG_LONG: c_int = 3;
pub const VAR_STRING: c_int = 5;
pub const VAR_INTERNAL: c_int = 0x1;
pub const VAR_READ_ONLY: c_int = 1;
pub const SOURCE_DEFAULT: c_int = 0;
pub const PVAR_LEVEL: c_int = 1;
pub const PVAR_COUNTER: c_int = 6;
/// Read-only, continuous, and invalidated with its component.
pub const PVAR_FLAGS: c_int = 0x80 | 0x100 | 0x40;

pub const SCOPE_GLOBAL: u8 = 3;
pub const OPAL_BYTE_OBJECT: u8 = 20;
pub const PMIX_INT: u16 = 6;
pub const PMIX_BYTE_OBJECT: u16 = 27;
pub const HOOKS_SEE_FREE_AND_MUNMAP: c_int = 0x1 | 0x2;

/// The BTL chooses what an endpoint points to.
pub type Endpoint = *mut c_void;
pub type Handle = *mut c_void;

/// A PML's differs in its last two functions, of which the second finalizes it.
#[repr(C)]
pub struct Component<Init = unsafe extern "C" fn(*mut c_int, bool, bool) -> *mut *mut Btl> {
    pub mca_version: [c_int; 3],
    pub project: [u8; 16],
    pub project_version: [c_int; 3],
    pub framework: [u8; 32],
    pub framework_version: [c_int; 3],
    pub name: [u8; 64],
    pub version: [c_int; 3],
    pub open: Option<extern "C" fn() -> c_int>,
    pub close: Option<extern "C" fn() -> c_int>,
    pub query: usize,
    pub register: Option<extern "C" fn() -> c_int>,
    pub flags_and_metadata: [u32; 18],
    pub init: Option<Init>,
    pub progress: Option<extern "C" fn() -> c_int>,
}

pub type ErrorCallback = unsafe extern "C" fn(*mut Btl, i32, *mut Proc, *const c_char);
pub type SendCallback = unsafe extern "C" fn(*mut Btl, Endpoint, *mut Descriptor, c_int);
pub type RdmaCallback =
    unsafe extern "C" fn(*mut Btl, Endpoint, *mut c_void, Handle, *mut c_void, *mut c_void, c_int);

/// The RDMA functions differ only in their operands.
macro_rules! rdma_function {
    ($($operand:ty),+) => {
        Option<unsafe extern "C" fn(
            *mut Btl, Endpoint, *mut c_void, u64, Handle, Handle, $($operand,)+ c_int, c_int,
            Option<RdmaCallback>, *mut c_void, *mut c_void,
        ) -> c_int>
    };
}

pub type SendiFunction = unsafe extern "C" fn(
    *mut Btl,
    Endpoint,
    *mut Convertor,
    *const u8,
    usize,
    usize,
    u8,
    u32,
    u8,
    *mut *mut Descriptor,
) -> c_int;
type PrepareFunction =
    unsafe extern "C" fn(*mut Btl, Endpoint, *mut Convertor, u8, usize, *mut usize, u32) -> *mut Descriptor;
type AtomicOpFunction = unsafe extern "C" fn(
    *mut Btl,
    Endpoint,
    u64,
    Handle,
    c_int,
    u64,
    c_int,
    c_int,
    Option<RdmaCallback>,
    *mut c_void,
    *mut c_void,
) -> c_int;
type AddProcsFunction =
    unsafe extern "C" fn(*mut Btl, usize, *const *mut Proc, *mut Endpoint, *mut c_void) -> c_int;

/// `mca_btl_base_module_t`.
#[repr(C)]
pub struct Btl {
    pub component: *const Component,
    pub eager_limit: usize,
    pub rndv_eager_limit: usize,
    pub max_send_size: usize,
    pub rdma_pipeline_send_length: usize,
    pub rdma_pipeline_frag_size: usize,
    pub min_rdma_pipeline_size: usize,
    pub exclusivity: u32,
    pub latency: u32,
    pub bandwidth: u32,
    pub flags: u32,
    pub atomic_flags: u32,
    pub registration_handle_size: usize,
    pub get_limit: usize,
    pub get_alignment: usize,
    pub put_limit: usize,
    pub put_alignment: usize,
    pub get_local_registration_threshold: usize,
    pub put_local_registration_threshold: usize,
    pub add_procs: Option<AddProcsFunction>,
    pub del_procs: Option<unsafe extern "C" fn(*mut Btl, usize, *const *mut Proc, *const Endpoint) -> c_int>,
    pub register: usize,
    pub finalize: Option<unsafe extern "C" fn(*mut Btl) -> c_int>,
    pub alloc: Option<unsafe extern "C" fn(*mut Btl, Endpoint, u8, usize, u32) -> *mut Descriptor>,
    pub free: Option<unsafe extern "C" fn(*mut Btl, *mut Descriptor) -> c_int>,
    pub prepare_src: Option<PrepareFunction>,
    pub send: Option<unsafe extern "C" fn(*mut Btl, Endpoint, *mut Descriptor, u8) -> c_int>,
    pub sendi: Option<SendiFunction>,
    pub put: rdma_function!(usize),
    pub get: rdma_function!(usize),
    pub dump: Option<unsafe extern "C" fn(*mut Btl, Endpoint, c_int)>,
    pub atomic_op: Option<AtomicOpFunction>,
    pub atomic_fop: rdma_function!(c_int, u64),
    pub atomic_cswap: rdma_function!(u64, u64),
    pub register_mem: Option<unsafe extern "C" fn(*mut Btl, Endpoint, *mut c_void, usize, u32) -> Handle>,
    pub deregister_mem: Option<unsafe extern "C" fn(*mut Btl, Handle) -> c_int>,
    pub mpool: usize,
    pub register_error: Option<unsafe extern "C" fn(*mut Btl, Option<ErrorCallback>) -> c_int>,
    /// Its layout depends on how the host was configured, and the host writes to it. Zeroes suit them all.
    pub tail: [usize; 92],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Segment {
    pub address: *mut u8,
    pub length: u64,
}

#[repr(C)]
pub struct Descriptor {
    /// An `opal_free_list_item_t`, which only a BTL's own free list uses.
    pub list_item: [usize; 7],
    pub segments: *mut Segment,
    pub segment_count: usize,
    pub callback: Option<SendCallback>,
    pub callback_data: *mut c_void,
    pub context: *mut c_void,
    pub flags: u32,
    pub order: u8,
}

/// What a receive callback gets from 5.0.
#[repr(C)]
pub struct ReceiveDescriptor {
    pub endpoint: Endpoint,
    pub segments: *const Segment,
    pub segment_count: usize,
    pub tag: u8,
    pub callback_data: *mut c_void,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub union ReceiveCallback {
    pub v4: Option<unsafe extern "C" fn(*mut Btl, u8, *mut Descriptor, *mut c_void)>,
    pub v5: Option<unsafe extern "C" fn(*mut Btl, *const ReceiveDescriptor)>,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Trigger {
    pub callback: ReceiveCallback,
    pub data: *mut c_void,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct ProcessName {
    pub job: u32,
    pub rank: u32,
}

/// From the end of the `opal_proc_t` in an `ompi_proc_t` to its `proc_active`, on 5.0.
pub const PROC_ACTIVE_AFTER_BASE: usize = 0;

/// The start of an `opal_proc_t`.
#[repr(C)]
pub struct Proc {
    list_item: [usize; 5],
    pub name: ProcessName,
}

/// The start of an `opal_convertor_t`.
#[repr(C)]
pub struct Convertor {
    object_and_architecture: [u32; 5],
    pub flags: u32,
    sizes: [usize; 2],
    pub datatype: *const Datatype,
    description: [usize; 3],
    pub base: *mut u8,
    stack: [usize; 5],
    pub converted: usize,
}

/// The start of an `opal_datatype_t`.
#[repr(C)]
pub struct Datatype {
    object: [usize; 2],
    pub flags: u16,
    pub size: usize,
    pub true_lower_bound: isize,
}

/// The start of every reference-counted structure.
#[repr(C)]
pub struct Object {
    pub class: *const Class,
    pub reference_count: i32,
}

#[repr(C)]
pub struct Class {
    construction: [usize; 6],
    /// Ends with a null.
    pub destructors: *const Option<unsafe extern "C" fn(*mut c_void)>,
    pub size: usize,
}

/// An `opal_value_t` of 4.1 that holds bytes.
#[repr(C)]
pub struct OpalValue {
    pub class: *const Class,
    pub references_and_links: [usize; 4],
    pub key: *const c_char,
    pub kind: u8,
    pub bytes: OpalBytes,
    pub rest: [usize; 8],
}

#[repr(C)]
pub struct OpalBytes {
    pub size: i32,
    pub start: *const u8,
}

/// The start of 4.1's `opal_pmix`.
#[repr(C)]
pub struct PmixModule {
    start_and_end: [usize; 4],
    pub abort: Option<unsafe extern "C" fn(c_int, *const c_char, *mut c_void) -> c_int>,
    commit_and_fences: [usize; 3],
    pub put: Option<unsafe extern "C" fn(c_int, *mut OpalValue) -> c_int>,
    pub get: Option<
        unsafe extern "C" fn(*const ProcessName, *const c_char, *mut c_void, *mut *mut OpalValue) -> c_int,
    >,
}

/// The start of 5.0's `opal_accelerator`.
#[repr(C)]
pub struct Accelerator {
    pub check_address: Option<unsafe extern "C" fn(*const c_void, *mut c_int, *mut u64) -> c_int>,
}

/// A `pmix_value_t` that holds bytes.
#[repr(C)]
pub struct PmixValue {
    pub kind: u16,
    pub start: *const u8,
    pub size: usize,
    pub rest: usize,
}

#[repr(C)]
pub struct PmixProc {
    pub namespace: [c_char; 256],
    pub rank: u32,
}

/// A `pmix_info_t` that holds an int.
#[repr(C)]
pub struct PmixInfo {
    pub key: [u8; 512],
    pub flags: u64,
    pub kind: u16,
    pub data: [u64; 3],
}

/// A text in a fixed field.
pub const fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.split_at_mut(text.len()).0.copy_from_slice(text.as_bytes());
    bytes
}
