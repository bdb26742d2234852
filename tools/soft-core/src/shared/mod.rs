//! The memory that all processes of one fabric share: the state that a real card would hold.
//!
//! A sender does all the work of a transfer, so its target needs to make no call. Locks are taken in
//! this order: a responder, a region or receive queue, a card or completion queue, a mailbox.

mod bindings;
mod completions;
mod heap;
mod lock;
mod message;
mod process;
mod receives;
mod resources;
mod table;
mod valgrind;

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};

use anyhow::{Result, ensure};

pub use bindings::*;
pub use completions::*;
pub use heap::Block;
use heap::Heap;
pub use lock::*;
pub use message::*;
pub use process::*;
pub use receives::*;
pub use resources::*;
pub use table::*;

use crate::fabric::{Fabric, MAX_PORTS, MAX_TEXT, Port, PortState};

/// For 256 processes with four connections between any two.
const MAX_QUEUE_PAIRS: usize = 1 << 18;

#[repr(C)]
pub struct CardState {
    pub is_dead: AtomicBool,
    /// How much of the pool of `max_res_rd_atom` is in use.
    pub pooled_reads: AtomicU32,
    pub atomics: Lock<()>,
}

/// All zeroes are valid for every field.
#[repr(C)]
pub struct Segment {
    /// First, so that its blocks start on page boundaries.
    heap: Heap,
    pub launcher: u32,
    text_len: usize,
    text: [u8; MAX_TEXT],
    pub port_is_up: [AtomicBool; MAX_PORTS],
    /// The pid of the process whose timer is to change a port back, or 0.
    pub port_keepers: [AtomicI32; MAX_PORTS],
    pub cards: [CardState; MAX_PORTS],
    pub last_pd: AtomicU32,
    pub processes: Table<Process, 4096, 32>,
    pub queue_pairs: Table<QueuePair, MAX_QUEUE_PAIRS, 24>,
    pub regions: Table<Region, { 1 << 20 }, 32>,
    pub bindings: Lock<Bindings>,
}

impl Segment {
    /// The memory has no name in any file system, so it ends with its last user.
    pub fn create(fabric: &Fabric, text: &str) -> Result<(File, &'static Self)> {
        ensure!(text.len() <= MAX_TEXT, "a fabric may hold 1 MiB of text at most");
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"btl-verbs-soft".as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(descriptor >= 0, io::Error::last_os_error());
        // SAFETY: the descriptor is new, and nobody else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
        file.set_len(size_of::<Self>() as u64)?;
        // SAFETY: the mapping is zeroed, is never unmapped, and is not shared yet.
        let segment = unsafe { &mut *Self::map(&file)? };
        segment.launcher = std::process::id();
        segment.text_len = text.len();
        segment.text[..text.len()].copy_from_slice(text.as_bytes());
        segment.heap.prepare();
        segment.processes.prepare();
        segment.queue_pairs.prepare();
        segment.regions.prepare();
        segment.bindings.prepare();
        for card in &fabric.cards {
            segment.cards[card.index].atomics.prepare();
        }
        for port in fabric.ports() {
            segment.port_is_up[port.index].store(port.state == PortState::Active, Relaxed);
        }
        Ok((file, segment))
    }

    pub fn open(path: &Path) -> Result<&'static Self> {
        let file = File::options().read(true).write(true).open(path)?;
        let has_our_layout = file.metadata()?.len() == size_of::<Self>() as u64;
        ensure!(has_our_layout, "the library and the btl-verbs command are of different versions");
        // SAFETY: `create` prepared this memory, and it is never unmapped.
        Ok(unsafe { &*Self::map(&file)? })
    }

    fn map(file: &File) -> Result<*mut Self> {
        let (protection, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_NORESERVE);
        // SAFETY: the kernel chooses an unused address.
        let address = unsafe {
            libc::mmap(std::ptr::null_mut(), size_of::<Self>(), protection, flags, file.as_raw_fd(), 0)
        };
        ensure!(address != libc::MAP_FAILED, "cannot map 9 GiB of addresses: {}", io::Error::last_os_error());
        // SAFETY: this only keeps the new mapping out of core dumps.
        unsafe { libc::madvise(address, size_of::<Self>(), libc::MADV_DONTDUMP) };
        Ok(address.cast())
    }

    pub fn fabric(&self) -> Result<Fabric> {
        Fabric::parse(std::str::from_utf8(&self.text[..self.text_len])?)
    }

    pub fn set_port(&self, port: &Port, is_up: bool) {
        const IBV_EVENT_PORT_ACTIVE: u32 = 9;
        const IBV_EVENT_PORT_ERR: u32 = 10;
        if self.port_is_up[port.index].swap(is_up, Relaxed) != is_up {
            let event = if is_up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR };
            self.broadcast(Message::CardEvent { card: port.card, port: port.number, event });
        }
    }

    /// Changes back the ports that a dead process had changed for a while, since its timers have died with it.
    pub fn restore_ports(&self, fabric: &Fabric, process: &Process) {
        let pid = process.pid.load(Relaxed);
        for port in fabric.ports() {
            if pid != 0 && self.port_keepers[port.index].compare_exchange(pid, 0, Relaxed, Relaxed).is_ok() {
                self.set_port(port, !self.port_is_up[port.index].load(Relaxed));
            }
        }
    }

    /// Frees all that a dead process held, as the kernel would, and tells the others.
    pub fn bury(&self, key: ProcessKey, process: &Process) {
        process.close_mailbox();
        let mut bindings = self.bindings.lock();
        (0..=u16::MAX).for_each(|service| bindings.remove(service, |id| id.process == key));
        drop(bindings);
        self.queue_pairs.keys_of(key).for_each(|number| self.release_queue_pair(number));
        self.regions.keys_of(key).for_each(|region| self.release_region(region));
        self.heap.free_all_of(key);
        self.processes.release(key);
        self.broadcast(Message::Died(key));
    }
}
