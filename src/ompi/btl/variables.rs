//! The parameters as MCA variables, and the counters as MPI_T performance variables.

use std::{
    collections::BTreeMap,
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr::{null, null_mut},
    sync::{Arc, LazyLock, atomic::AtomicPtr},
};

use crate::{
    config::{self, Given, PARAMETERS, Settings},
    counters::Counters,
    ompi::abi::{
        host::Host,
        layout::{
            Component, PVAR_COUNTER, PVAR_FLAGS, PVAR_LEVEL, SOURCE_DEFAULT, SUCCESS, VAR_INTERNAL,
            VAR_READ_ONLY, VAR_STRING, VAR_UNSIGNED_LONG_LONG,
        },
    },
};

pub static COUNTERS: LazyLock<Arc<Counters>> = LazyLock::new(Arc::default);

/// Where the host keeps each parameter's text. It writes here even after it has closed the component.
static STORAGE: LazyLock<Vec<AtomicPtr<c_char>>> =
    LazyLock::new(|| PARAMETERS.iter().map(|_| AtomicPtr::default()).collect());

fn c_text(text: &str) -> CString {
    CString::new(text).expect("our own names and texts hold no NUL")
}

/// All are strings to the host, so that a value is read by our rules wherever it was set.
pub fn register(host: &Host, component: *const Component) {
    for (parameter, storage) in PARAMETERS.iter().zip(&*STORAGE) {
        let [name, help, default] = [parameter.name, &parameter.help_text(), parameter.default].map(c_text);
        let level = c_int::from(parameter.level) - 1;
        // SAFETY: the host copies the texts, the default too, and the storage is static.
        unsafe {
            storage.as_ptr().write(default.as_ptr().cast_mut());
            let (name, help, storage) = (name.as_ptr(), help.as_ptr(), storage.as_ptr().cast());
            (host.opal.mca_base_component_var_register)(
                component,
                name,
                help,
                VAR_STRING,
                null_mut(),
                0,
                0,
                level,
                VAR_READ_ONLY,
                storage,
            );
        }
    }
    for (name, help, counter) in COUNTERS.all() {
        const TUNER_BASIC: c_int = 3;
        // MPI_T reads a counter as its growth since the handle was made, and a level as it is.
        let is_level = matches!(name, "peers" | "connections" | "pinned_bytes" | "pinned_bytes_peak");
        let class = if is_level { PVAR_LEVEL } else { PVAR_COUNTER };
        let ([name, help], none, value) =
            ([name, help].map(c_text), null_mut(), std::ptr::from_ref(counter).cast_mut().cast());
        // SAFETY: the host copies the texts, and only reads the counter, which is a static 64-bit word.
        unsafe {
            (host.opal.mca_base_component_pvar_register)(
                component,
                name.as_ptr(),
                help.as_ptr(),
                TUNER_BASIC,
                class,
                VAR_UNSIGNED_LONG_LONG,
                none,
                0,
                PVAR_FLAGS,
                none,
                none,
                none,
                value,
            );
        }
    }
}

pub fn settings(host: &Host) -> Result<Settings, config::Error> {
    let mut given = BTreeMap::new();
    for parameter in PARAMETERS {
        let value =
            find(host, [c"btl", c"verbs", &c_text(parameter.name)]).and_then(|index| given_text(host, index));
        given.extend(value.map(|value| (format!("btl_verbs_{}", parameter.name), value)));
    }
    for name in config::old_names() {
        let is_ours = PARAMETERS.iter().any(|parameter| parameter.name == name);
        for component in ["openib", "verbs"].into_iter().take(if is_ours { 1 } else { 2 }) {
            given.extend(
                look_up(host, component, name).map(|value| (format!("btl_{component}_{name}"), value)),
            );
        }
    }
    Settings::read(|name| given.get(name).cloned())
}

/// Reads `btl_COMPONENT_NAME` from the host's files and environment, without claiming that name, which a
/// loaded openib may own: `btl` poses as the project, whose name the host puts in front as well.
fn look_up(host: &Host, component: &str, name: &str) -> Option<Given> {
    let [component, name] = [component, name].map(c_text);
    let mut storage: *mut c_char = null_mut();
    // SAFETY: the host copies the texts, and lets go of the storage when the variable is deregistered.
    unsafe {
        let index = (host.opal.mca_base_var_register)(
            c"btl".as_ptr(),
            component.as_ptr(),
            null(),
            name.as_ptr(),
            null(),
            VAR_STRING,
            null_mut(),
            0,
            VAR_INTERNAL,
            8,
            VAR_READ_ONLY,
            (&raw mut storage).cast(),
        );
        let given = given_text(host, (index >= 0).then_some(index)?);
        (host.opal.mca_base_var_deregister)(index);
        given
    }
}

/// By framework, component and name, of which the last two may be empty.
fn find(host: &Host, names: [&CStr; 3]) -> Option<c_int> {
    let [framework, component, name] = names.map(|name| if name.is_empty() { null() } else { name.as_ptr() });
    // SAFETY: each name is null or terminated.
    let index = unsafe { (host.opal.mca_base_var_find)(null(), framework, component, name) };
    (index >= 0).then_some(index)
}

/// The variable's storage and its source, if the user has set it.
fn given_value(host: &Host, index: c_int) -> Option<(*const c_void, String)> {
    let (mut storage, mut source, mut file) = (null(), SOURCE_DEFAULT, null());
    // SAFETY: the results are writable, and a file name is terminated.
    unsafe {
        let status = (host.opal.mca_base_var_get_value)(index, &mut storage, &mut source, &mut file);
        let origin = || text_at(file).unwrap_or_else(|| "the command line or the environment".to_owned());
        (status == SUCCESS && source != SOURCE_DEFAULT).then(|| (storage, origin()))
    }
}

/// `index` is that of a string variable.
fn given_text(host: &Host, index: c_int) -> Option<Given> {
    let (storage, source) = given_value(host, index)?;
    // SAFETY: a string variable's storage holds a terminated text, or null for an empty one.
    Some(Given { text: unsafe { text_at(*storage.cast()) }.unwrap_or_default(), source })
}

/// # Safety
/// `text` is null or terminated.
unsafe fn text_at(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Whether the user asked for this component by name, in the `btl` parameter. On 5.0 only we answer to openib's.
pub fn is_requested(host: &Host) -> bool {
    let list = find(host, [c"btl", c"", c""]).and_then(|index| given_text(host, index));
    list.is_some_and(|Given { text, .. }| {
        !text.starts_with('^')
            && text.split(',').any(|name| name == "verbs" || (name == "openib" && host.is_v5()))
    })
}

/// `mpi_leave_pinned`, if the user has set it to yes or no.
pub fn leave_pinned(host: &Host) -> Option<bool> {
    let (storage, _) = given_value(host, find(host, [c"mpi", c"", c"leave_pinned"])?)?;
    // SAFETY: it is an int on both hosts.
    let value = unsafe { *storage.cast::<c_int>() };
    (value >= 0).then_some(value > 0)
}

/// Whether the job runs with fault tolerance, as after `mpirun --with-ft ulfm`.
pub fn is_ulfm_enabled(host: &Host) -> bool {
    let value = find(host, [c"mpi", c"ft", c"enable"]).and_then(|index| given_value(host, index));
    // SAFETY: it is a bool.
    value.is_some_and(|(storage, _)| unsafe { *storage.cast::<bool>() })
}

/// Whether pml/monitoring or pml/v is to wrap the selected PML. Both take its requests for ob1's.
pub fn has_pml_wrapper(host: &Host) -> bool {
    let monitoring =
        find(host, [c"pml", c"monitoring", c"enable"]).and_then(|index| given_value(host, index));
    let protocol = find(host, [c"pml", c"v", c"vprotocol"]).and_then(|index| given_text(host, index));
    // SAFETY: it is an int.
    monitoring.is_some_and(|(storage, _)| unsafe { *storage.cast::<c_int>() } != 0)
        || protocol.is_some_and(|given| !given.text.is_empty())
}
