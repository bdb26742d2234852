//! Installed as `mca_btl_openib.so`, this is the component in `mca_btl_verbs.so` beside it under another name.
//!
//! The plugin itself must not export this symbol: it would capture a real openib's references to its own.

#[allow(dead_code)]
#[path = "../../../src/ompi/abi/layout.rs"]
mod layout;

use std::{
    ffi::{CStr, OsStr, c_int},
    mem::{ManuallyDrop, zeroed},
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::OnceLock,
};

use layout::{Component, NOT_AVAILABLE, SUCCESS};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

const REAL_SYMBOL: &CStr = c"mca_btl_verbs_component";

/// It stays zero if the plugin is missing, and Open MPI then refuses its version.
#[unsafe(export_name = "mca_btl_openib_component")]
// SAFETY: it holds only numbers and optional functions.
static mut COMPONENT: Component = unsafe { zeroed() };

static REAL_REGISTER: OnceLock<extern "C" fn() -> c_int> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = on_load;

extern "C" fn on_load() {
    let Some(mut component) = real_component() else { return };
    component.name.fill(0);
    component.name[.."openib".len()].copy_from_slice(b"openib");
    if let Some(real) = component.register.replace(register) {
        REAL_REGISTER.get_or_init(|| real);
    }
    // SAFETY: nobody can know the symbol before the library has finished loading.
    unsafe { (&raw mut COMPONENT).write(component) };
}

fn real_component() -> Option<Component> {
    // SAFETY: `own` is writable and gets a terminated name; the symbol is a `Component` in a library that
    // is never unloaded.
    unsafe {
        let mut own: libc::Dl_info = zeroed();
        if libc::dladdr(ON_LOAD as *const _, &mut own) == 0 {
            return None;
        }
        let own = Path::new(OsStr::from_bytes(CStr::from_ptr(own.dli_fname).to_bytes()));
        let plugin = own.with_file_name("mca_btl_verbs.so");
        let library = ManuallyDrop::new(Library::open(Some(plugin), RTLD_NOW | RTLD_LOCAL).ok()?);
        Some(library.get::<*const Component>(REAL_SYMBOL).ok()?.read())
    }
}

/// Only one of the two names may run. By now Open MPI has loaded all that it selects, into the global scope.
extern "C" fn register() -> c_int {
    // Not `RTLD_DEFAULT`, which may search more than the global scope.
    // SAFETY: the symbol's address is not used.
    let selected_itself = unsafe { Library::this().get::<*const Component>(REAL_SYMBOL) }.is_ok();
    if selected_itself {
        // Failing here would abort a job that names both. Open MPI passes over a component without `init`.
        // SAFETY: Open MPI registers components from one thread, and reads this only afterwards.
        unsafe { COMPONENT.init = None };
        return SUCCESS;
    }
    REAL_REGISTER.get().map_or(NOT_AVAILABLE, |real| real())
}
