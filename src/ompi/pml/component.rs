//! The structure that Open MPI looks for, the selection of the PML, and its life cycle.

use std::{
    ffi::{c_int, c_void},
    ptr::null_mut,
    sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering::*},
};

use super::{
    CURRENT, Pml, communicator::CommunicatorLayout, link, persistent, probe, progress, receive, send,
};
use crate::{
    ompi::{
        abi::{
            component::{Exported, describe_component},
            host::Host,
            layout::{
                ERROR, FLAG_PROGRESS_THREAD, FLAG_SINGLE_ADD_PROCS, NOT_SUPPORTED, SUCCESS, VAR_INT,
                VAR_READ_ONLY,
            },
            libmpi::Libmpi,
            pml_layout::*,
        },
        btl::variables,
        guarded,
    },
    report,
    wire::tagged::Kind,
};

/// Open MPI searches its table of communicators up to this index.
const MAX_CONTEXT: u32 = (1 << 24) - 1;

#[unsafe(export_name = "mca_pml_verbs_component")]
static COMPONENT: Exported<PmlComponent> = Exported::new(PmlComponent {
    open: Some(open),
    register: Some(register),
    init: Some(init),
    progress: Some(finalize),
    ..describe_component("ompi", "pml", [2, 0, 0])
});

/// `pml_verbs_priority`, which Open MPI writes.
static PRIORITY: AtomicI32 = AtomicI32::new(0);
/// Whether the application or a BTL may call from several threads at once.
static HAS_THREADS: AtomicBool = AtomicBool::new(false);
/// Open MPI copies it after `init`.
static MODULE: AtomicPtr<c_void> = AtomicPtr::new(null_mut());

extern "C" fn register() -> c_int {
    const USER_DETAIL: c_int = 1;
    let help = c"Above 0, pml/verbs is a candidate although the pml parameter does not name it. ob1 has 20, and ucx 51";
    guarded(ERROR, || {
        let Ok(host) = Host::get() else { return SUCCESS };
        let (component, name, storage) =
            (COMPONENT.as_ptr().cast(), c"priority".as_ptr(), PRIORITY.as_ptr().cast());
        // SAFETY: Open MPI copies the texts, and the storage is static.
        unsafe {
            let register = host.opal.mca_base_component_var_register;
            register(
                component,
                name,
                help.as_ptr(),
                VAR_INT,
                null_mut(),
                0,
                0,
                USER_DETAIL,
                VAR_READ_ONLY,
                storage,
            );
        }
        SUCCESS
    })
}

/// The error says why the PML cannot serve this job.
fn check_support() -> Result<(&'static Host, &'static Libmpi), &'static str> {
    let host = Host::get()?;
    let libmpi = Libmpi::get(host)?;
    if variables::is_ulfm_enabled(host) {
        return Err("fault tolerance (ULFM) works only with ob1");
    }
    if variables::has_pml_wrapper(host) {
        return Err("pml_monitoring_enable and vprotocol work only with ob1");
    }
    // SAFETY: it is static.
    if unsafe { *libmpi.symbols.ompi_use_sparse_group_storage } {
        return Err("this Open MPI stores sparse groups");
    }
    Ok((host, libmpi))
}

/// Unless the user names a PML, Open MPI considers only those in a list, which it completes after this call.
extern "C" fn open() -> c_int {
    guarded(ERROR, || {
        match (PRIORITY.load(Relaxed) > 0).then(check_support) {
            // SAFETY: the list has been constructed, and frees its names.
            Some(Ok((_, Libmpi { symbols, .. }))) => unsafe {
                (symbols.opal_pointer_array_add)(symbols.mca_pml_base_pml, libc::strdup(c"verbs".as_ptr()));
            },
            Some(Err(reason))
                if Host::get()
                    .is_ok_and(|host| variables::settings(host).is_ok_and(|settings| settings.verbose)) =>
            {
                report::say_once_per_node(reason, &format!("pml/verbs is not used: {reason}"))
            }
            _ => {}
        }
        SUCCESS
    })
}

fn report_refusal(reason: &str) {
    let text = format!("pml/verbs cannot run on {}: {reason}. Use --mca pml ob1.", report::host_name());
    report::say_once_per_node(&text, &text);
}

/// For an offset that cannot be found. Returns Open MPI's status.
pub fn refuse_layout(structures: &str) -> c_int {
    report_refusal(&format!("this build of Open MPI has an unknown layout of {structures}"));
    NOT_SUPPORTED
}

unsafe extern "C" fn init(
    priority: *mut c_int,
    has_progress_threads: bool,
    has_mpi_threads: bool,
) -> *mut c_void {
    guarded(null_mut(), || {
        let Ok((host, libmpi)) = check_support().inspect_err(|reason| report_refusal(reason)) else {
            return null_mut();
        };
        // SAFETY: the BML's framework is open, and `priority` is Open MPI's.
        unsafe {
            if (libmpi.symbols.mca_bml_base_init)(has_progress_threads, has_mpi_threads) != SUCCESS {
                return null_mut();
            }
            *priority = PRIORITY.load(Relaxed).max(0);
        }
        let btl_flags = link::get_all_btl_flags(libmpi);
        HAS_THREADS.store(has_mpi_threads || btl_flags & FLAG_PROGRESS_THREAD != 0, Relaxed);
        let module =
            create_module(host, if btl_flags & FLAG_SINGLE_ADD_PROCS != 0 { REQUIRE_WORLD } else { 0 });
        MODULE.store(module, Relaxed);
        module
    })
}

/// In memory from `malloc`.
fn create_module(host: &Host, flags: c_int) -> *mut c_void {
    fn allocate<T>(module: T) -> *mut c_void {
        // SAFETY: the memory is new, and has that size.
        unsafe {
            Some(libc::malloc(size_of::<T>()))
                .filter(|memory| !memory.is_null())
                .inspect(|memory| memory.cast::<T>().write(module))
                .unwrap_or_default()
        }
    }
    let setup = PmlSetup {
        add_procs: link::add_procs,
        del_procs: link::del_procs,
        enable,
        progress: None,
        add_comm,
        del_comm,
    };
    let calls = PmlCalls {
        irecv_init: persistent::irecv_init,
        irecv: receive::irecv,
        recv: receive::recv,
        isend_init: persistent::isend_init,
        isend: send::isend,
        send: send::send,
        iprobe: probe::iprobe,
        probe: probe::probe,
        start: persistent::start,
        improbe: probe::improbe,
        mprobe: probe::mprobe,
        imrecv: probe::imrecv,
        mrecv: probe::mrecv,
        dump,
    };
    let limits = PmlLimits { max_context: MAX_CONTEXT, max_tag: c_int::MAX, flags };
    if !host.is_v5() {
        return allocate(PmlModuleV4 { setup, calls, ft_event: 0, limits });
    }
    let limits = PmlLimits { flags: flags | SUPPORTS_GLOBAL_IDS, ..limits };
    allocate(PmlModuleV5 { setup, revoke_comm, calls, limits, get_transports: 0 })
}

unsafe extern "C" fn enable(is_enabled: bool) -> c_int {
    guarded(ERROR, || {
        let (true, None, Ok((host, libmpi))) = (is_enabled, Pml::current(), check_support()) else {
            return SUCCESS;
        };
        // SAFETY: Open MPI has initialized its communicators by now.
        let Some(communicators) = (unsafe { CommunicatorLayout::probe(libmpi, host.is_v5()) }) else {
            return refuse_layout("communicators");
        };
        let pml = Box::new(Pml::new(host, libmpi, communicators));
        pml.update_modes(HAS_THREADS.load(Relaxed));
        // Its sender may have freed the request and finalized.
        pml.module
            .into_iter()
            .for_each(|module| module.worker.set_discardable_tag(link::get_worker_tag(Kind::Reply)));
        // SAFETY: Open MPI is starting, and `finalize` restores the functions.
        unsafe { pml.waiters.install(libmpi) };
        CURRENT.store(Box::into_raw(pml), Release);
        SUCCESS
    })
}

/// Also for a PML that has not been selected.
extern "C" fn finalize() -> c_int {
    guarded(ERROR, || {
        let pml = progress::exclude_event_thread(|| CURRENT.swap(null_mut(), AcqRel));
        // SAFETY: these came from `create_module` and `enable`, and Open MPI uses them no more.
        unsafe {
            libc::free(MODULE.swap(null_mut(), Relaxed));
            let Some(pml) = (!pml.is_null()).then(|| Box::from_raw(pml)) else { return SUCCESS };
            pml.waiters.restore(pml.libmpi);
            progress::stop_progress(&pml);
            (*pml.libmpi.symbols.mca_bml).finalize.map_or(SUCCESS, |finalize| finalize())
        }
    })
}

unsafe extern "C" fn add_comm(communicator: *mut Communicator) -> c_int {
    // SAFETY: Open MPI passes a communicator, after it has enabled the PML.
    guarded(ERROR, || unsafe {
        let pml = Pml::get();
        pml.update_modes(false);
        pml.state.lock().add_communicator(pml.communicators.get_identity(communicator));
        SUCCESS
    })
}

unsafe extern "C" fn del_comm(communicator: *mut Communicator) -> c_int {
    guarded(ERROR, || {
        if let Some(pml) = Pml::current() {
            // SAFETY: Open MPI passes a communicator that it is about to free.
            pml.state.lock().remove_communicator(unsafe { pml.communicators.get_identity(communicator) });
        }
        SUCCESS
    })
}

/// Without ULFM, `MPIX_Comm_revoke` acts only on the calling process.
unsafe extern "C" fn revoke_comm(communicator: *mut Communicator, only_collectives: bool) -> c_int {
    // SAFETY: only a build with fault tolerance calls it, and passes a communicator.
    guarded(ERROR, || unsafe {
        let Pml { communicators, libmpi, .. } = Pml::get();
        if communicators.mark_revoked(libmpi, communicator, only_collectives) {
            SUCCESS
        } else {
            NOT_SUPPORTED
        }
    })
}

extern "C" fn dump(_: *mut Communicator, _verbose: c_int) -> c_int {
    NOT_SUPPORTED
}
