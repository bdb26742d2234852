//! Registered memory, and the checks that keep an operation within it.

use std::{
    ffi::{c_int, c_void},
    mem::MaybeUninit,
    ptr::{NonNull, null_mut},
    sync::{Arc, Weak},
};

use super::{
    error::*,
    instance::{Instance, require_owner, with_instance},
};
use crate::{
    discovery::locked_memory_advice,
    memory::{self, MemoryDomain, Purpose},
    verbs::{Access, Process},
};

/// A get may write to the region. Being the source of a put takes no right.
pub const BTL_VERBS_LOCAL_WRITE: u32 = 1;
/// Peers may put to the region.
pub const BTL_VERBS_REMOTE_WRITE: u32 = 2;
/// Peers may get from the region.
pub const BTL_VERBS_REMOTE_READ: u32 = 4;
/// Peers may do atomics on the region.
pub const BTL_VERBS_REMOTE_ATOMIC: u32 = 8;

const _: () = assert!(
    BTL_VERBS_LOCAL_WRITE == Access::LOCAL_WRITE.bits()
        && BTL_VERBS_REMOTE_WRITE == Access::REMOTE_WRITE.bits()
        && BTL_VERBS_REMOTE_READ == Access::REMOTE_READ.bits()
        && BTL_VERBS_REMOTE_ATOMIC == Access::REMOTE_ATOMIC.bits()
);

/// Registered memory of this process.
pub struct Region {
    /// From the cache, it may cover more than was asked for.
    pub(super) registration: Arc<memory::Region>,
    pub(super) extent: Remote,
    pub(super) domain: Weak<MemoryDomain>,
    owner: &'static Process,
}

/// What a peer needs to reach a region. Copy it to the peer as it is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Remote {
    pub address: u64,
    pub length: u64,
    pub keys: [u32; 4],
    pub rights: u32,
    /// 0.
    pub reserved: u32,
}

impl Remote {
    pub(super) const KEY_COUNT: usize = 4;

    /// The address of the `length` bytes at `offset`, if they lie within and have the `right`.
    pub(super) fn locate(&self, side: &str, offset: u64, length: usize, right: Access) -> Result<u64> {
        let missing = right.difference(Access::from_bits_truncate(self.rights));
        if let Some((name, _)) = missing.iter_names().next() {
            return Err(invalid(format_args!("the {side} region was registered without BTL_VERBS_{name}")));
        }
        let end = offset.checked_add(length as u64);
        if end.is_none_or(|end| end > self.length || self.address.checked_add(end).is_none()) {
            return Err(invalid(format_args!(
                "{length} bytes at offset {offset} do not lie in the {side} region, which has {}",
                self.length
            )));
        }
        Ok(self.address + offset)
    }
}

/// Registers `length` bytes at `start` with every device. `rights` is a sum of BTL_VERBS_LOCAL_WRITE and
/// BTL_VERBS_REMOTE_*, or 0.
///
/// The memory stays yours, and must stay mapped until the region is deregistered and its operations have completed.
/// `*region` is yours until btl_verbs_deregister, and null on failure. Any thread may call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_register(
    instance: Option<&Instance>,
    start: *mut c_void,
    length: usize,
    rights: u32,
    region: Option<&mut MaybeUninit<*mut Region>>,
) -> c_int {
    let region = region.map(|region| region.write(null_mut()));
    with_instance(instance, |Instance { worker, counters, owner, .. }| {
        let region = required(region, "region")?;
        let start = required(NonNull::new(start), "start")?.as_ptr() as usize;
        let access = Access::from_bits(rights)
            .ok_or_else(|| invalid(format_args!("`rights` is {rights:#x}, which has an unknown bit")))?;
        let end = start.checked_add(length).filter(|&end| length > 0 && isize::try_from(end).is_ok());
        let end = end.ok_or_else(|| invalid(format_args!("a region cannot have {length} bytes")))?;
        // SAFETY: the caller asks for these rights.
        let registration =
            unsafe { worker.register(start..end, access, Purpose::Region, None) }.map_err(|error| {
                let advice = if error.is_shortage() {
                    locked_memory_advice(counters.pinned_bytes.get() + length as u64)
                } else if error.is_region_too_long() {
                    crate::report::get_region_length_remedy(worker.domain())
                } else {
                    "Check that the memory is mapped, and writable if the rights let anyone write.".to_owned()
                };
                fail(BTL_VERBS_FAILED, format_args!("cannot register {length} bytes: {error}.\n{advice}"))
            })?;
        let keys: [_; Remote::KEY_COUNT] =
            std::array::from_fn(|device| registration.remote_keys.get(device).unwrap_or(0));
        let extent = Remote { address: start as u64, length: length as u64, keys, rights, reserved: 0 };
        *region = Box::into_raw(Box::new(Region {
            registration,
            extent,
            domain: Arc::downgrade(worker.domain()),
            owner,
        }));
        Ok(BTL_VERBS_OK)
    })
}

/// Stores what a peer needs to reach the region. The copy is yours. Any thread may call it.
#[unsafe(no_mangle)]
pub extern "C" fn btl_verbs_share(
    region: Option<&Region>,
    remote: Option<&mut MaybeUninit<Remote>>,
) -> c_int {
    guarded(|| {
        let region = required(region, "region")?;
        require_owner(region.owner, "region")?;
        required(remote, "remote")?.write(region.extent);
        Ok(BTL_VERBS_OK)
    })
}

/// Frees the region. Your own operations on it go on; the peers' must be over.
///
/// Unless it had BTL_VERBS_REMOTE_ATOMIC, the registration may stay in the cache, with its rights, until the memory
/// is unmapped; btl_verbs_cache_limit = 0 prevents that. Any thread may call it, also after btl_verbs_close, but no
/// other call on the region may overlap or follow it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn btl_verbs_deregister(region: *mut Region) -> c_int {
    guarded(|| {
        let region = required(NonNull::new(region), "region")?;
        // SAFETY: it came from `btl_verbs_register`, and has not been deregistered.
        require_owner(unsafe { region.as_ref() }.owner, "region")?;
        // SAFETY: it came from `btl_verbs_register`, and the caller gives it up.
        drop(unsafe { Box::from_raw(region.as_ptr()) });
        Ok(BTL_VERBS_OK)
    })
}
