//! Open MPI's BML, which knows the BTLs that reach each process.

use std::{
    ffi::{c_char, c_int},
    ptr::{null, null_mut},
    sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*},
};

use super::btl::register_callbacks;
use crate::ompi::{
    abi::{
        layout::{Btl, ERROR, ERROR_IS_FATAL, Object, Proc, SUCCESS, UNREACHABLE},
        libmpi::Libmpi,
        pml_layout::*,
    },
    guarded,
    pml::Pml,
};

/// Where a process has its BML endpoint, which `configure` decides.
#[derive(Default)]
pub struct EndpointSlot {
    /// 0 until the first processes have been added.
    offset: AtomicUsize,
}

/// The words that follow the `opal_proc_t` in a process, with their offsets.
///
/// # Safety
/// `process` is alive.
unsafe fn read_slots(libmpi: &Libmpi, process: *mut Proc) -> Vec<(usize, *const Object)> {
    // SAFETY: the caller's promise, and the classes give the sizes. Some words are padding, so the reads are volatile.
    unsafe {
        let offsets = (*libmpi.symbols.opal_proc_t_class).size..(*libmpi.symbols.ompi_proc_t_class).size;
        offsets
            .step_by(size_of::<usize>())
            .map(|offset| (offset, process.byte_add(offset).cast::<*const Object>().read_volatile()))
            .collect()
    }
}

impl EndpointSlot {
    /// The BTL that ob1 would use for a first small message, and all that it would use for a large one.
    ///
    /// # Safety
    /// `process` is alive, and processes have been added.
    pub unsafe fn find_btls(&self, libmpi: &Libmpi, process: *mut Proc) -> Option<(BmlBtl, &[BmlBtl])> {
        // SAFETY: the caller's promise. The BML's lock is a POSIX mutex, and excludes Open MPI's own additions.
        unsafe {
            let slot = AtomicPtr::<BmlEndpoint>::from_ptr(process.byte_add(self.offset.load(Relaxed)).cast());
            if slot.load(Acquire).is_null() {
                let mutex = libmpi.symbols.mca_bml_lock.byte_add(MUTEX_OFFSET).cast();
                libc::pthread_mutex_lock(mutex);
                if let Some(add_proc) =
                    (*libmpi.symbols.mca_bml).add_proc.filter(|_| slot.load(Acquire).is_null())
                {
                    add_proc(process);
                }
                libc::pthread_mutex_unlock(mutex);
            }
            let BmlEndpoint { eager, send, .. } = slot.load(Acquire).as_ref()?;
            (eager.count > 0).then(|| (*eager.entries, std::slice::from_raw_parts(send.entries, send.count)))
        }
    }
}

/// The flags that any of the BTLs has.
pub fn get_all_btl_flags(libmpi: &Libmpi) -> u32 {
    // SAFETY: the list is circular, holds selected modules, and changes only while Open MPI starts or ends.
    unsafe {
        let sentinel = &raw const (*libmpi.symbols.mca_btl_base_modules_initialized).sentinel;
        let items = std::iter::successors(Some((*sentinel).next), |item| Some((**item).next));
        items
            .take_while(|&item| item != sentinel)
            .fold(0, |flags, item| flags | (*(*item.cast::<SelectedBtl>()).btl).flags)
    }
}

pub unsafe extern "C" fn add_procs(processes: *mut *mut Proc, count: usize) -> c_int {
    // SAFETY: Open MPI passes `count` processes, after it has enabled the PML.
    guarded(ERROR, || unsafe {
        let pml = Pml::get();
        let (symbols, bml) = (&pml.libmpi.symbols, &*pml.libmpi.symbols.mca_bml);
        if count == 0 {
            return SUCCESS;
        }
        let status = (symbols.mca_pml_base_pml_check_selected)(c"verbs".as_ptr(), processes, count);
        let (SUCCESS, Some(add_procs), Some(register_error)) = (status, bml.add_procs, bml.register_error)
        else {
            return if status == SUCCESS { UNREACHABLE } else { status };
        };
        let mut words = vec![0; count.div_ceil(64)];
        let word_count = words.len() as c_int;
        let object = Object { class: null(), reference_count: 1 };
        let mut reachable =
            Bitmap { object, words: words.as_mut_ptr(), word_count, max_word_count: c_int::MAX };
        let slots_before = read_slots(pml.libmpi, *processes);
        let status = add_procs(count, processes, &mut reachable);
        if status != SUCCESS {
            return status;
        }
        let offset = &pml.links.endpoint_slot.offset;
        if offset.load(Relaxed) == 0 {
            let is_endpoint = |slot: &&(usize, *const Object)| {
                !slots_before.contains(slot)
                    && !slot.1.is_null()
                    && (*slot.1).class == symbols.mca_bml_base_endpoint_t_class
            };
            let Some(&(found, _)) = read_slots(pml.libmpi, *processes).iter().find(is_endpoint) else {
                return crate::ompi::pml::component::refuse_layout("processes");
            };
            offset.store(found, Relaxed);
        }
        match register_callbacks(pml) {
            SUCCESS => register_error(handle_btl_error),
            status => status,
        }
    })
}

pub unsafe extern "C" fn del_procs(processes: *mut *mut Proc, count: usize) -> c_int {
    // SAFETY: Open MPI passes `count` processes.
    guarded(ERROR, || unsafe {
        let del_procs = Pml::current().and_then(|pml| (*pml.libmpi.symbols.mca_bml).del_procs);
        del_procs.map_or(SUCCESS, |del_procs| del_procs(count, processes))
    })
}

/// Has Open MPI end the job.
unsafe extern "C" fn handle_btl_error(_: *mut Btl, flags: i32, _: *mut Proc, source: *const c_char) {
    let Some(Pml { libmpi, host, .. }) = Pml::current().filter(|_| flags & ERROR_IS_FATAL != 0) else {
        return;
    };
    // SAFETY: the state is static, and the handler takes no communicator, no code and the name of the source.
    unsafe {
        if !host.is_v5() || (*libmpi.symbols.ompi_mpi_state).load(Relaxed) < STATE_PAST_FINALIZE_CALLBACKS {
            let source = if source.is_null() { c"pml/verbs".as_ptr() } else { source };
            (libmpi.symbols.ompi_mpi_errors_are_fatal_comm_handler)(
                null_mut(),
                null_mut(),
                source,
                null::<c_char>(),
            );
        }
    }
}
