//! The structure that Open MPI looks for, and the start of a module.

use std::{ffi::c_int, ptr::null_mut, sync::Arc};

use super::{modex, module::Module, receive, variables};
use crate::{
    ompi::{
        abi::{
            component::{Exported, describe_component},
            host::Host,
            layout::{Btl, Component, ERROR, SUCCESS},
        },
        guarded,
    },
    report,
    worker::Worker,
};

#[unsafe(export_name = "mca_btl_verbs_component")]
pub static COMPONENT: Exported<Component> = Exported::new(Component {
    register: Some(register),
    init: Some(init),
    progress: Some(receive::progress),
    ..describe_component("opal", "btl", [3, 1, 0])
});

/// Succeeds on an unknown host too: a failure here would end a job that names other transports as well.
extern "C" fn register() -> c_int {
    guarded(ERROR, || {
        Host::get().into_iter().for_each(|host| variables::register(host, COMPONENT.as_ptr()));
        SUCCESS
    })
}

/// Returns an array for the host to free, or null to step aside.
unsafe extern "C" fn init(count: *mut c_int, _progress_threads: bool, _mpi_threads: bool) -> *mut *mut Btl {
    guarded(null_mut(), || {
        let unknown = |why: &_| withdraw(&format!("{why}. Use an ordinary build of Open MPI 4.1 or 5.0."));
        let Ok(host) = Host::get().inspect_err(unknown) else { return null_mut() };
        let module = start(host);
        let address = module.as_ref().map_or(modex::NO_ADDRESS, |module| module.worker.address());
        let module = match (modex::publish(host, address), module) {
            (_, None) => return null_mut(),
            (Err(status), _) => {
                withdraw(&format!("Open MPI could not publish this rank's address (status {status})."));
                return null_mut();
            }
            (Ok(()), Some(module)) => module,
        };
        // SAFETY: `count` is the host's, and the array is new and has room for one pointer.
        unsafe {
            let array = libc::malloc(size_of::<*mut Btl>()).cast::<*mut Btl>();
            if !array.is_null() {
                (*array, *count) = (module.install(), 1);
            }
            array
        }
    })
}

fn start(host: &'static Host) -> Option<Box<Module>> {
    let mut settings = variables::settings(host).inspect_err(|error| withdraw(&error.to_string())).ok()?;
    let leave_pinned = variables::leave_pinned(host);
    if leave_pinned == Some(false) {
        settings.cache_limit = 0;
    }
    let printer = Arc::new(report::Printer { is_verbose: settings.verbose });
    let worker = match Worker::start(&settings, variables::COUNTERS.clone(), printer) {
        Ok(worker) => worker,
        Err(error) => {
            if !error.is_absence() || settings.verbose || settings.stats || variables::is_requested(host) {
                withdraw(&error.to_string());
            }
            return None;
        }
    };
    Some(Module::new(host, worker, settings, leave_pinned == Some(true)))
}

fn withdraw(why: &str) {
    report::say_once_per_node(why, &format!("cannot run on {}: {why}", report::host_name()));
}
