//! Publishes our address through PMIx, and fetches the peers'.

use std::{
    ffi::{CStr, CString},
    ptr,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::ompi::abi::{
    host::{Family, Host},
    layout::{
        ERROR, OPAL_BYTE_OBJECT, OpalBytes, OpalValue, PMIX_BYTE_OBJECT, PMIX_INT, PmixInfo, PmixProc,
        PmixValue, ProcessName, SCOPE_GLOBAL, SUCCESS, padded,
    },
    object,
};

/// Without a version, so that a peer with another is noticed and not merely unreachable.
const KEY: &CStr = c"btl.verbs.address";
/// Some PMIx versions wait for a key that is missing, so a process that steps aside publishes this.
pub const NO_ADDRESS: &[u8] = &[0];

/// How long another node may take to send an address.
const FETCH_SECONDS: u64 = 30;

/// How often this process has started Open MPI. With MPI sessions that can be many times.
static STARTS: AtomicU32 = AtomicU32::new(0);

/// PMIx keeps the first value that it has seen for a key, so each later start has a key of its own.
fn key_of_restart() -> Option<CString> {
    let starts = STARTS.load(Relaxed);
    CString::new(format!("{}.{starts}", KEY.to_string_lossy())).ok().filter(|_| starts > 1)
}

/// To be called once for each start. Returns the host's status if it fails.
pub fn publish(host: &Host, bytes: &[u8]) -> Result<(), i32> {
    STARTS.fetch_add(1, Relaxed);
    put(host, KEY, bytes)?;
    key_of_restart().map_or(Ok(()), |key| put(host, &key, bytes))
}

/// `None` if the process has no address.
pub fn fetch(host: &Host, name: ProcessName) -> Option<Vec<u8>> {
    // SAFETY: the host has its own process for as long as it adds peers.
    let same_job = name.job == unsafe { (*(host.opal.opal_proc_local_get)()).name.job };
    // The ranks of a job start together. How often those of another have is not known.
    let key = key_of_restart().filter(|_| same_job);
    get(host, key.as_deref().unwrap_or(KEY), name).filter(|bytes| bytes != NO_ADDRESS)
}

fn put(host: &Host, key: &CStr, bytes: &[u8]) -> Result<(), i32> {
    let (start, size) = (bytes.as_ptr(), bytes.len());
    // SAFETY: both hosts only read the value, and copy its bytes before they return.
    let status = unsafe {
        match &host.family {
            Family::V4(pmix) => {
                let bytes = OpalBytes { size: size as i32, start };
                let mut value =
                    OpalValue { key: key.as_ptr(), kind: OPAL_BYTE_OBJECT, bytes, ..std::mem::zeroed() };
                (**pmix).put.map_or(ERROR, |put| put(SCOPE_GLOBAL.into(), &mut value))
            }
            Family::V5(pmix) => (pmix.PMIx_Put)(
                SCOPE_GLOBAL,
                key.as_ptr(),
                &mut PmixValue { kind: PMIX_BYTE_OBJECT, start, size, rest: 0 },
            ),
        }
    };
    (status == SUCCESS).ok_or(status)
}

fn get(host: &Host, key: &CStr, name: ProcessName) -> Option<Vec<u8>> {
    // SAFETY: on success each host hands us a value to free, whose kind says that it holds these bytes.
    unsafe {
        let copy = |start: *const u8, size| {
            (!start.is_null()).then(|| std::slice::from_raw_parts(start, size).to_vec())
        };
        match &host.family {
            Family::V4(pmix) => {
                let mut found = ptr::null_mut();
                let status = (**pmix).get?(&name, key.as_ptr(), ptr::null_mut(), &mut found);
                let value =
                    found.as_ref().filter(|value| status == SUCCESS && value.kind == OPAL_BYTE_OBJECT)?;
                let bytes = copy(value.bytes.start, value.bytes.size as usize);
                object::destroy(found.cast());
                bytes
            }
            Family::V5(pmix) => {
                let (mut process, mut found) =
                    (PmixProc { namespace: [0; 256], rank: name.rank }, ptr::null_mut());
                (pmix.opal_pmix_convert_jobid)(process.namespace.as_mut_ptr(), name.job);
                // Left to itself, PMIx waits for ever for the key of a remote process without the plugin.
                // To ask only for what it has at hand would miss keys that do exist.
                let patience = PmixInfo {
                    key: padded("pmix.timeout"),
                    flags: 0,
                    kind: PMIX_INT,
                    data: [FETCH_SECONDS, 0, 0],
                };
                let status = (pmix.PMIx_Get)(&process, key.as_ptr(), &patience, 1, &mut found);
                let value =
                    found.as_ref().filter(|value| status == SUCCESS && value.kind == PMIX_BYTE_OBJECT)?;
                let bytes = copy(value.start, value.size);
                libc::free(value.start.cast_mut().cast());
                libc::free(found.cast());
                bytes
            }
        }
    }
}
