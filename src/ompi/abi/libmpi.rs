//! The symbols that only a PML needs, and the check that this build of Open MPI has the layouts of `pml_layout.rs`.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::{OnceLock, atomic::AtomicI32},
};

use super::{
    host::{Host, Library, symbols},
    layout::{Class, Component, Convertor, Datatype, Proc, ProcessName},
    pml_layout::{
        Bml, Communicator, Group, List, MUTEX_SIZE, MpiMessage, MpiRequest, MpiStatus, RequestFunctions,
    },
};

type Object = *mut c_void;
type Prepare = unsafe extern "C" fn(*mut Convertor, *const Datatype, usize, *const u8) -> i32;

symbols! {
    Symbols {
        // Only 5.0 returns a count.
        opal_progress: unsafe extern "C" fn(),
        opal_progress_register: unsafe extern "C" fn(extern "C" fn() -> c_int) -> c_int,
        opal_progress_unregister: unsafe extern "C" fn(extern "C" fn() -> c_int) -> c_int,
        opal_uses_threads: *const bool,
        opal_local_arch: *const u32,
        opal_convertor_create: unsafe extern "C" fn(u32, i32) -> *mut Convertor,
        opal_convertor_prepare_for_send: Prepare,
        opal_convertor_prepare_for_recv: Prepare,
        opal_pointer_array_add: unsafe extern "C" fn(Object, *mut c_char) -> c_int,
        opal_pointer_array_set_item: unsafe extern "C" fn(Object, c_int, Object) -> c_int,
        opal_mutex_t_class: *const Class,
        opal_proc_t_class: *const Class,
        mca_btl_base_modules_initialized: *const List,
        mca_bml: *const Bml,
        mca_bml_lock: Object,
        mca_bml_base_init: unsafe extern "C" fn(bool, bool) -> c_int,
        mca_bml_base_endpoint_t_class: *const Class,
        mca_pml_base_pml: Object,
        mca_pml_base_pml_check_selected: unsafe extern "C" fn(*const c_char, *mut *mut Proc, usize) -> c_int,
        mca_pml_base_bsend_request_alloc_buf: unsafe extern "C" fn(usize) -> *mut u8,
        mca_pml_base_bsend_request_free: unsafe extern "C" fn(*mut u8) -> c_int,
        ompi_communicator_t_class: *const Class,
        ompi_message_t_class: *const Class,
        ompi_message_f_to_c_table: Object,
        ompi_mpi_errors_are_fatal_comm_handler: unsafe extern "C" fn(Object, Object, ...),
        ompi_mpi_state: *const AtomicI32,
        ompi_proc_t_class: *const Class,
        ompi_proc_for_name: unsafe extern "C" fn(ProcessName) -> *mut Proc,
        ompi_request_t_class: *const Class,
        ompi_request_empty: *mut MpiRequest,
        ompi_request_f_to_c_table: Object,
        ompi_request_functions: *mut RequestFunctions,
        ompi_status_empty: *const MpiStatus,
        ompi_use_sparse_group_storage: *const bool,
    }
}

/// Where Open MPI says whether buffers can be in an accelerator's memory.
enum AcceleratorSupport {
    Cuda(*const bool),
    Framework(*const Component),
}

pub struct Libmpi {
    pub symbols: Symbols,
    pub null_communicator: *mut Communicator,
    pub null_group: *mut Group,
    pub null_message: *mut MpiMessage,
    pub null_request: *mut MpiRequest,
    accelerator_support: AcceleratorSupport,
}

// SAFETY: it holds only addresses in libraries that stay loaded.
unsafe impl Send for Libmpi {}
// SAFETY: as for `Send`.
unsafe impl Sync for Libmpi {}

impl Libmpi {
    /// The error says why this build is not supported.
    pub fn get(host: &Host) -> Result<&'static Self, &'static str> {
        static LIBMPI: OnceLock<Result<Libmpi, String>> = OnceLock::new();
        LIBMPI.get_or_init(|| Self::probe(host)).as_ref().map_err(String::as_str)
    }

    fn probe(host: &Host) -> Result<Self, String> {
        // A look-up in it also searches libopen-pal, on which it depends.
        let library = Library::open_loaded("libmpi.so");
        let symbols = Symbols::find(&library)?;
        let expected_sizes = [
            (symbols.ompi_request_t_class, size_of::<MpiRequest>()),
            (symbols.ompi_message_t_class, size_of::<MpiMessage>()),
            (symbols.opal_mutex_t_class, MUTEX_SIZE),
        ];
        // SAFETY: each is a class.
        if expected_sizes.into_iter().any(|(class, size)| unsafe { (*class).size } != size) {
            return Err("this build of Open MPI has requests or locks of other sizes".to_owned());
        }
        // SAFETY: these are the types that the headers declare.
        let accelerator_support = unsafe {
            match host.is_v5() {
                true => {
                    AcceleratorSupport::Framework(library.get("opal_accelerator_base_selected_component")?)
                }
                false => AcceleratorSupport::Cuda(library.get("opal_cuda_support")?),
            }
        };
        Ok(Self {
            symbols,
            null_communicator: library.get_handle("ompi_mpi_comm_null")?,
            null_group: library.get_handle("ompi_mpi_group_null")?,
            null_message: library.get_handle("ompi_message_null")?,
            null_request: library.get_handle("ompi_request_null")?,
            accelerator_support,
        })
    }

    pub fn has_accelerator(&self) -> bool {
        // SAFETY: both are static, and set before a PML starts.
        unsafe {
            match self.accelerator_support {
                AcceleratorSupport::Cuda(is_enabled) => *is_enabled,
                AcceleratorSupport::Framework(selected) => !(*selected).name.starts_with(b"null\0"),
            }
        }
    }
}
