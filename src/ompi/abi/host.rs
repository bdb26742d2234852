//! The Open MPI that has loaded us: which one it is, and its functions.
//!
//! They are looked up, not linked, since the library that has them is named differently in each version.

use std::{
    ffi::{CStr, OsStr, OsString, c_char, c_int, c_void},
    mem::ManuallyDrop,
    os::unix::ffi::OsStrExt,
    sync::OnceLock,
};

use libloading::os::unix;

use super::layout::{
    Accelerator, Class, Component, Convertor, PmixInfo, PmixModule, PmixProc, PmixValue, Proc, TAGS, Trigger,
};

pub type ReleaseHook = unsafe extern "C" fn(*mut c_void, usize, *mut c_void, bool);
type Text = *const c_char;
type Object = *mut c_void;

/// Declares a table of symbols, and its `find`.
macro_rules! symbols {
    ($table:ident { $($name:ident: $type:ty,)* }) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: $type,)*
        }

        impl $table {
            fn find(library: &$crate::ompi::abi::host::Library) -> Result<Self, String> {
                // SAFETY: each type is the one that the host's headers declare for the symbol.
                unsafe { Ok(Self { $($name: library.get::<$type>(stringify!($name))?,)* }) }
            }
        }
    };
}

pub(super) use symbols;

symbols! {
    Opal {
        mca_base_component_var_register: unsafe extern "C" fn(
            *const Component, Text, Text, c_int, Object, c_int, c_int, c_int, c_int, Object,
        ) -> c_int,
        mca_base_var_register: unsafe extern "C" fn(
            Text, Text, Text, Text, Text, c_int, Object, c_int, c_int, c_int, c_int, Object,
        ) -> c_int,
        mca_base_var_deregister: unsafe extern "C" fn(c_int) -> c_int,
        mca_base_var_find: unsafe extern "C" fn(Text, Text, Text, Text) -> c_int,
        mca_base_var_get_value: unsafe extern "C" fn(c_int, *mut *const c_void, *mut c_int, *mut Text) -> c_int,
        mca_base_component_pvar_register: unsafe extern "C" fn(
            *const Component, Text, Text, c_int, c_int, c_int, Object, c_int, c_int,
            Object, Object, Object, Object,
        ) -> c_int,
        mca_base_framework_open: unsafe extern "C" fn(Object, c_int) -> c_int,
        mca_base_framework_close: unsafe extern "C" fn(Object) -> c_int,
        opal_memory_base_framework: Object,
        opal_mem_hooks_support_level: unsafe extern "C" fn() -> c_int,
        opal_mem_hooks_register_release: unsafe extern "C" fn(ReleaseHook, Object) -> c_int,
        opal_mem_hooks_unregister_release: unsafe extern "C" fn(ReleaseHook) -> c_int,
        opal_convertor_pack: unsafe extern "C" fn(*mut Convertor, *mut libc::iovec, *mut u32, *mut usize) -> i32,
        opal_convertor_unpack: unsafe extern "C" fn(*mut Convertor, *mut libc::iovec, *mut u32, *mut usize) -> i32,
        opal_proc_local_get: unsafe extern "C" fn() -> *const Proc,
        opal_bitmap_set_bit: unsafe extern "C" fn(Object, c_int) -> c_int,
        mca_btl_base_active_message_trigger: *const [Trigger; TAGS],
    }
}

symbols! {
    OnlyV5 {
        PMIx_Abort: unsafe extern "C" fn(c_int, Text, Object, usize) -> c_int,
        PMIx_Init: unsafe extern "C" fn(Object, Object, usize) -> c_int,
        PMIx_Put: unsafe extern "C" fn(u8, Text, *mut PmixValue) -> c_int,
        PMIx_Get: unsafe extern "C" fn(*const PmixProc, Text, *const PmixInfo, usize, *mut *mut PmixValue) -> c_int,
        opal_pmix_convert_jobid: unsafe extern "C" fn(*mut c_char, u32) -> c_int,
        opal_accelerator: *const Accelerator,
        opal_proc_t_class: *const Class,
    }
}

pub enum Family {
    V4(*const PmixModule),
    V5(OnlyV5),
}

pub struct Host {
    pub opal: Opal,
    pub family: Family,
    version: [c_int; 3],
}

// SAFETY: it holds only addresses in libraries that stay loaded.
unsafe impl Send for Host {}
// SAFETY: as for `Send`.
unsafe impl Sync for Host {}

impl Host {
    /// The error says why this Open MPI is not supported.
    pub fn get() -> Result<&'static Self, &'static str> {
        static HOST: OnceLock<Result<Host, String>> = OnceLock::new();
        HOST.get_or_init(Self::probe).as_ref().map_err(String::as_str)
    }

    fn probe() -> Result<Self, String> {
        let library = Library::open_loaded("open-pal");
        // SAFETY: these symbols, and the parts of them that are read, are the same in every version.
        let (version, sizes) = unsafe {
            // The version string can be replaced by a packager; that of the component which loaded us cannot.
            let loader = library.get::<*const *const Component>("opal_dl_base_selected_component")?.read();
            let size_of = |class| library.get::<*const Class>(class).map(|class| (*class).size);
            let sizes = [size_of("opal_free_list_item_t_class")?, size_of("opal_convertor_t_class")?];
            (loader.as_ref().map_or([0; 3], |loader| loader.project_version), sizes)
        };
        check_build(version, sizes)?;
        let family = match version[0] {
            // SAFETY: on 4.1 this is the table of PMIx functions.
            4 => Family::V4(unsafe { library.get("opal_pmix") }?),
            _ => Family::V5(OnlyV5::find(&library)?),
        };
        Ok(Self { opal: Opal::find(&library)?, family, version })
    }

    /// Asks the launcher to end the job.
    pub fn abort_job(&self) {
        let (status, text, all) = (1, c"btl/verbs".as_ptr(), std::ptr::null_mut());
        // SAFETY: the text is static, the other arguments are optional, and no list of processes means all of the job's.
        unsafe {
            match &self.family {
                Family::V4(pmix) => (**pmix).abort.map(|abort| abort(status, text, all)),
                Family::V5(pmix) => {
                    // 5.0 finalizes PMIx before it finalizes a BTL. If PMIx is still open, this only counts a reference.
                    (pmix.PMIx_Init)(std::ptr::null_mut(), std::ptr::null_mut(), 0);
                    Some((pmix.PMIx_Abort)(status, text, all, 0))
                }
            };
        }
    }

    /// 4.1 has no way to ask, and its osc/rdma does not take such memory.
    pub fn is_accelerator_memory(&self, address: *const c_void) -> bool {
        let Family::V5(v5) = &self.family else { return false };
        // SAFETY: the host has chosen its accelerator before any transport starts, and the results are writable.
        unsafe {
            (*v5.opal_accelerator).check_address.is_some_and(|check| check(address, &mut 0, &mut 0) > 0)
        }
    }

    /// Whether it has the fault that `dynamic_window.rs` describes.
    pub fn locks_itself_out(&self) -> bool {
        matches!(self.version, [4, 1, 1..=4])
    }

    #[inline]
    pub fn is_v5(&self) -> bool {
        matches!(self.family, Family::V5(_))
    }
}

/// `sizes` are those of a free-list item and of a convertor, which is longer with CUDA.
fn check_build([major, minor, patch]: [c_int; 3], sizes: [usize; 2]) -> Result<(), String> {
    match ([major, minor], sizes) {
        ([4, 1], [56, 264 | 280]) | ([5, 0], [56, 280]) => Ok(()),
        ([4, 1] | [5, 0], _) => Err(format!(
            "this build of Open MPI {major}.{minor}.{patch} has structures of other sizes, as with --enable-debug"
        )),
        _ => Err(format!("this is Open MPI {major}.{minor}.{patch}")),
    }
}

/// A handle for `dlsym`. It is never closed, so the library cannot go while we hold its addresses.
pub struct Library(ManuallyDrop<unix::Library>);

impl Library {
    /// The first whose file name contains `name`. A program that opened libmpi with `RTLD_LOCAL` keeps its symbols out of
    /// the global scope.
    pub fn open_loaded(name: &str) -> Self {
        unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
            // SAFETY: the loader passes a valid object with a name, and `search` is the pair below.
            unsafe {
                let path = CStr::from_ptr((*object).dlpi_name).to_bytes();
                let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                let (name, result) = &mut *search.cast::<(&str, Option<OsString>)>();
                let is_it = file.windows(name.len()).any(|part| part == name.as_bytes());
                *result = is_it.then(|| OsStr::from_bytes(path).to_owned());
                is_it.into()
            }
        }
        let mut search: (&str, Option<OsString>) = (name, None);
        // SAFETY: `visit` gets the argument that it expects, and `RTLD_NOLOAD` runs no code.
        let library = unsafe {
            libc::dl_iterate_phdr(Some(visit), (&raw mut search).cast());
            unix::Library::open(search.1, unix::RTLD_LAZY | libc::RTLD_NOLOAD)
        };
        Self(ManuallyDrop::new(library.unwrap_or_else(|_| unix::Library::this())))
    }

    /// # Safety
    /// `T` is a pointer to what the symbol is.
    pub unsafe fn get<T: Copy>(&self, name: &str) -> Result<T, String> {
        // SAFETY: the caller guarantees the type.
        let symbol = unsafe { self.0.get::<T>(name) };
        symbol.map(|symbol| *symbol).map_err(|_| format!("this Open MPI lacks the symbol {name}"))
    }

    /// For a predefined handle. A program that names one has its own copy, which Open MPI then uses too.
    pub fn get_handle<T>(&self, name: &str) -> Result<*mut T, String> {
        // SAFETY: any symbol is an address.
        unsafe { Self(ManuallyDrop::new(unix::Library::this())).get(name).or_else(|_| self.get(name)) }
    }
}

#[cfg(test)]
mod tests {
    use super::check_build;

    #[test]
    fn only_known_builds_pass() {
        assert_eq!(check_build([4, 1, 4], [56, 264]), Ok(()));
        assert_eq!(check_build([5, 0, 7], [56, 280]), Ok(()));
        assert!(check_build([5, 0, 7], [88, 304]).unwrap_err().contains("--enable-debug"));
        assert!(check_build([6, 0, 0], [56, 272]).unwrap_err().contains("6.0.0"));
        assert!(check_build([4, 0, 7], [56, 264]).unwrap_err().contains("4.0.7"));
    }
}
