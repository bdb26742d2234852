//! A device as librdmacm has opened it, and what it can do.

use std::{
    ffi::CStr,
    os::fd::{BorrowedFd, RawFd},
    path::PathBuf,
    ptr::NonNull,
};

use nix::sys::stat::{fstat, major, minor};
use serde::{Deserialize, Serialize};

use super::{
    DESCRIPTOR_LOST, Process,
    descriptor::invalidate_field,
    error::{Result, check, created},
    sys,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkKind {
    InfiniBand,
    RoCE,
    IWarp,
}

impl std::fmt::Display for LinkKind {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoCE => "RoCE",
            Self::IWarp => "iWARP",
        })
    }
}

/// An open device, for queries. librdmacm owns it, shares it within the process, and keeps it open until that ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Context(pub(super) NonNull<sys::ibv_context>);

// SAFETY: every libibverbs call is thread-safe.
unsafe impl Send for Context {}
// SAFETY: as for `Send`.
unsafe impl Sync for Context {}

impl Context {
    pub fn all() -> Result<Vec<Self>> {
        let mut count = 0;
        // SAFETY: `count` is writable.
        let list = created("rdma_get_devices", unsafe { sys::rdma_get_devices(&mut count) })?;
        // SAFETY: the list has `count` entries, which outlive it; it is freed once, after its last use.
        let contexts: Vec<_> = unsafe {
            let entries = std::slice::from_raw_parts(list.as_ptr(), count as usize);
            let contexts = entries.iter().filter_map(|&context| NonNull::new(context)).map(Self).collect();
            sys::rdma_free_devices(list.as_ptr());
            contexts
        };
        contexts.iter().try_for_each(Self::check_descriptor).map(|()| contexts)
    }

    fn device(&self) -> &sys::ibv_device {
        // SAFETY: an open context points to its device, which nobody changes.
        unsafe { &*(*self.0.as_ptr()).device }
    }

    pub fn name(&self) -> String {
        // SAFETY: libibverbs terminates the name.
        unsafe { CStr::from_ptr(self.device().name.as_ptr()) }.to_string_lossy().into_owned()
    }

    /// The device's directory in sysfs.
    pub fn sysfs_path(&self) -> PathBuf {
        // SAFETY: libibverbs terminates the path.
        unsafe { CStr::from_ptr(self.device().ibdev_path.as_ptr()) }.to_string_lossy().into_owned().into()
    }

    /// `None` for a device without reliable connections of a kind that we know.
    pub fn link_kind(&self, port: &sys::ibv_port_attr) -> Option<LinkKind> {
        let ethernet = u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET;
        match self.device().transport_type {
            sys::IBV_TRANSPORT_IWARP => Some(LinkKind::IWarp),
            sys::IBV_TRANSPORT_IB if ethernet => Some(LinkKind::RoCE),
            sys::IBV_TRANSPORT_IB => Some(LinkKind::InfiniBand),
            _ => None,
        }
    }

    /// A driver that reports no vendor, as mana does in Linux 6.12, gets the ids of its PCI device.
    pub fn query(&self) -> Result<sys::ibv_device_attr> {
        let mut attr = sys::ibv_device_attr::default();
        // SAFETY: the context is open and `attr` is writable.
        check("ibv_query_device", unsafe { sys::ibv_query_device(self.0.as_ptr(), &mut attr) })?;
        if attr.vendor_id == 0
            && let Some(vendor_id @ 1..) = self.read_pci_id("vendor")
        {
            (attr.vendor_id, attr.vendor_part_id) = (vendor_id, self.read_pci_id("device").unwrap_or(0));
        }
        Ok(attr)
    }

    fn read_pci_id(&self, name: &str) -> Option<u32> {
        let text = std::fs::read_to_string(self.sysfs_path().join("device").join(name)).ok()?;
        u32::from_str_radix(text.trim().strip_prefix("0x")?, 16).ok()
    }

    pub fn query_port(&self, port: u8) -> Result<sys::ibv_port_attr> {
        self.check_descriptor()?;
        let mut attr = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills a prefix of `ibv_port_attr`; the rest stays zero.
        let status = unsafe { sys::ibv_query_port(self.0.as_ptr(), port, (&raw mut attr).cast()) };
        check("ibv_query_port", status).map(|()| attr)
    }

    pub fn query_gid(&self, port: u8, index: i32) -> Result<[u8; 16]> {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: the context is open, `gid` is writable, and any bytes are a valid `raw`.
        unsafe {
            check("ibv_query_gid", sys::ibv_query_gid(self.0.as_ptr(), port, index, &mut gid))
                .map(|()| gid.raw)
        }
    }

    pub fn query_pkey(&self, port: u8, index: i32) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: the context is open and `pkey` is writable.
        check("ibv_query_pkey", unsafe { sys::ibv_query_pkey(self.0.as_ptr(), port, index, &mut pkey) })?;
        Ok(u16::from_be(pkey))
    }

    /// librdmacm never reopens a device, so this descriptor can be lost while the library has no other. After a failed
    /// check, calls on the context fail with `EBADF`.
    pub(super) fn check_descriptor(&self) -> Result<()> {
        // SAFETY: the context is open, and libibverbs terminates the name.
        let (number, name) =
            unsafe { ((*self.0.as_ptr()).cmd_fd, CStr::from_ptr(self.device().dev_name.as_ptr())) };
        if number < 0 || is_character_device(number, name) {
            return Ok(());
        }
        // SAFETY: the context is open, and libibverbs only reads the field.
        unsafe { invalidate_field(&raw mut (*self.0.as_ptr()).cmd_fd) };
        Process::current().descriptors.record_loss();
        Err(DESCRIPTOR_LOST)
    }
}

/// Without sysfs, any character device passes for `name`.
fn is_character_device(number: RawFd, name: &CStr) -> bool {
    // SAFETY: the number is not -1, and `fstat` does no harm to another file.
    fstat(unsafe { BorrowedFd::borrow_raw(number) }).is_ok_and(|stat| {
        let link = format!("/sys/dev/char/{}:{}", major(stat.st_rdev), minor(stat.st_rdev));
        let is_other = |target: PathBuf| !target.ends_with(&*name.to_string_lossy());
        stat.st_mode & libc::S_IFMT == libc::S_IFCHR && !std::fs::read_link(link).is_ok_and(is_other)
    })
}

/// Keeps pinned pages with the parent across `fork`. Kernels from 5.12 do that themselves, and
/// unlike `ibv_fork_init` they leave the pages readable in the child.
pub fn protect_from_fork() -> Result<()> {
    // SAFETY: neither call takes an argument.
    unsafe {
        match sys::ibv_is_fork_initialized() {
            sys::IBV_FORK_DISABLED => check("ibv_fork_init", sys::ibv_fork_init()),
            _ => Ok(()),
        }
    }
}
