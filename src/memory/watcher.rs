//! Learns from the kernel, through userfaultfd, of every call that takes pages from a mapping.
//!
//! Mappings are registered for write protection, and nothing is ever protected: no fault is
//! intercepted, and only the events remain.

use std::{
    ops::Range,
    os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    thread::JoinHandle,
};

use memmap2::MmapMut;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};

use super::{Releases, mappings::mappings, whole_pages};
use crate::{
    runtime::{self, CheckedDescriptor, DESCRIPTOR_CHECK_INTERVAL},
    verbs::{Error, Result},
};

/// From `linux/userfaultfd.h`, whose structures are all rows of 64-bit words.
mod uffd {
    pub const USER_MODE_ONLY: i32 = 1;
    pub const API: u64 = 0xAA;
    pub const FEATURES_REMAP_REMOVE_UNMAP: u64 = 1 << 2 | 1 << 3 | 1 << 6;
    pub const MODE_WRITE_PROTECT: u64 = 1 << 1;
    pub const EVENT_REMAP: u8 = 0x14;
    pub const EVENT_REMOVE: u8 = 0x15;
    pub const EVENT_UNMAP: u8 = 0x16;

    nix::ioctl_readwrite!(api, API, 0x3F, [u64; 3]);
    nix::ioctl_readwrite!(register, API, 0x00, [u64; 4]);
    nix::ioctl_read!(unregister, API, 0x01, [u64; 2]);
    nix::ioctl_readwrite!(resume, API, 0x07, [u64; 4]);
}

#[derive(Debug, PartialEq)]
pub enum Probe {
    /// One watched mapping holds the whole range, and every earlier release has been recorded.
    Watched,
    /// Some release is under way.
    Unsettled,
    Unwatched,
}

struct Descriptors {
    events: CheckedDescriptor<OwnedFd>,
    /// Wakes the thread to look at `is_stopping`.
    stop: CheckedDescriptor<EventFd>,
    is_stopping: AtomicBool,
}

pub struct Watcher {
    descriptors: Arc<Descriptors>,
    thread: Option<JoinHandle<()>>,
}

impl Watcher {
    pub fn start(releases: Arc<Releases>) -> Result<Self> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK | uffd::USER_MODE_ONLY;
        // SAFETY: the call takes no pointer, and its result is a new descriptor that nobody else owns.
        let events = unsafe {
            match libc::syscall(libc::SYS_userfaultfd, flags) {
                -1 => return Err(Error::last("userfaultfd")),
                fd => OwnedFd::from_raw_fd(fd as _),
            }
        };
        // SAFETY: the argument has the request's layout.
        unsafe { uffd::api(events.as_raw_fd(), &mut [uffd::API, uffd::FEATURES_REMAP_REMOVE_UNMAP, 0]) }
            .map_err(Error::of("UFFDIO_API"))?;
        let stop = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).map_err(Error::of("eventfd"))?;
        let descriptors = Arc::new(Descriptors {
            events: CheckedDescriptor::new(events),
            stop: CheckedDescriptor::new(stop),
            is_stopping: AtomicBool::new(false),
        });

        // A thread allocates as it starts, which it must not do once anything is watched.
        let (own, running) = (descriptors.clone(), Arc::new(std::sync::Barrier::new(2)));
        let own_running = running.clone();
        let thread = runtime::spawn("btl-verbs-pages", move || {
            own_running.wait();
            read_events(&own, &releases);
        })?;
        running.wait();
        let watcher = Self { descriptors, thread: Some(thread) };
        watcher.check_probe().map(|()| watcher)
    }

    /// The probe rests on how the kernel orders two errors, so it is tried before it is trusted.
    fn check_probe(&self) -> Result<()> {
        let page = MmapMut::map_anon(1).map_err(|_| Error::last("mmap"))?;
        let range = whole_pages(&(page.as_ptr() as usize..page.as_ptr() as usize + 1));
        let before = self.probe(&range);
        self.watch(&range)?;
        let after = self.probe(&range);
        self.unwatch(&range);
        let as_expected = (before, after) == (Probe::Unwatched, Probe::Watched);
        as_expected.ok_or(Error { call: "UFFDIO_CONTINUE", errno: libc::ENOTSUP })
    }

    /// Fails if the application has closed the userfaultfd.
    fn get_checked_fd(&self) -> Result<RawFd> {
        self.descriptors.events.get().map(AsRawFd::as_raw_fd)
    }

    /// Fails if another userfaultfd has the range. To watch part of a mapping would split it, and make
    /// the application's `mremap` fail; a part of one that is already watched is left as it is.
    pub fn watch(&self, pages: &Range<usize>) -> Result<()> {
        let mut request = [pages.start as u64, pages.len() as u64, uffd::MODE_WRITE_PROTECT, 0];
        // SAFETY: the argument has the request's layout, and the pages keep their contents and rights.
        let outcome = unsafe { uffd::register(self.get_checked_fd()?, &mut request) };
        outcome.map(drop).map_err(Error::of("UFFDIO_REGISTER"))
    }

    fn unwatch(&self, pages: &Range<usize>) {
        let Ok(fd) = self.get_checked_fd() else { return };
        let mut request = [pages.start as u64, pages.len() as u64];
        // SAFETY: as in `watch`. It fails only if the mapping has gone.
        let _ = unsafe { uffd::unregister(fd, &mut request) };
    }

    /// Unregisters each mapping of ours whose range `is_unused` accepts.
    pub fn unwatch_mappings(&self, is_unused: impl Fn(&Range<usize>) -> bool) {
        for mapping in mappings().filter(|mapping| mapping.private_anonymous && is_unused(&mapping.range)) {
            // Only `watch` tells our mappings from those of another userfaultfd.
            if self.probe(&mapping.range) != Probe::Unwatched && self.watch(&mapping.range).is_ok() {
                self.unwatch(&mapping.range);
            }
        }
    }

    /// An unmapping is reported only after its addresses are free again, and `shmat` can replace a mapping
    /// unreported, so events alone are not enough. `UFFDIO_CONTINUE` looks the mapping up and then refuses
    /// it for being anonymous, without touching a page table.
    pub fn probe(&self, pages: &Range<usize>) -> Probe {
        // Unchecked, which spares each cache hit a system call: any other kind of file refuses this request.
        let fd = self.descriptors.events.as_fd().as_raw_fd();
        let mut request = [pages.start as u64, pages.len() as u64, 0, 0];
        // SAFETY: as in `watch`.
        match unsafe { uffd::resume(fd, &mut request) } {
            Err(nix::Error::EINVAL) if request[3] as i64 == -i64::from(libc::EINVAL) => Probe::Watched,
            Err(nix::Error::EAGAIN) => Probe::Unsettled,
            _ => Probe::Unwatched,
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        // A forked child may keep the descriptor open, and a release would then wait for ever for its reader.
        self.unwatch_mappings(|_| true);
        self.descriptors.is_stopping.store(true, SeqCst);
        // If `stop` is lost, the thread's timeout wakes it.
        let _ = self.descriptors.stop.get().map(|stop| stop.write(1));
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// A releasing thread waits for this one, perhaps inside the allocator, so it must never allocate.
///
/// It ends if the userfaultfd is lost. `poll` holds that file open, so the timeout bounds how long a release then waits.
fn read_events(descriptors: &Descriptors, releases: &Releases) {
    let timeout = PollTimeout::try_from(DESCRIPTOR_CHECK_INTERVAL).unwrap_or(PollTimeout::MAX);
    loop {
        let mut polled = [descriptors.events.as_fd(), descriptors.stop.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        // Releases must still be read if only `stop` is lost, and another file under its number may always be ready.
        let polled_count = if descriptors.stop.get().is_ok() { 2 } else { 1 };
        let _ = poll(&mut polled[..polled_count], timeout);
        let Ok(events) = descriptors.events.get() else { return };
        if polled[0].any() != Some(false) {
            releases.record(|| next_release(events).into_iter().flatten());
        } else if descriptors.is_stopping.load(SeqCst) {
            return;
        }
    }
}

fn next_release(events: &OwnedFd) -> [Option<Range<usize>>; 2] {
    let mut message = [[0; 8]; 4];
    let _ = nix::unistd::read(events, message.as_flattened_mut());
    let [_, first, second, length] = message.map(|word| u64::from_ne_bytes(word) as usize);
    match message[0][0] {
        uffd::EVENT_REMOVE | uffd::EVENT_UNMAP => [Some(first..second), None],
        uffd::EVENT_REMAP => [Some(first..first + length), Some(second..second + length)],
        _ => [None, None],
    }
}
