//! What others know of a process: whether it lives, its mailbox and its counters.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};
use std::time::Duration;

use super::valgrind::mark_defined;
use super::{Block, Entry, Lock, Message, OwnLine, Segment};

pub type ProcessKey = u32;

/// Only a process that has been stopped lets this many pile up.
const MAILBOX_MESSAGES: usize = 1 << 14;

macro_rules! named_indices {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $text:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($variant,)* }

        impl $name {
            pub const NAMES: &[&str] = &[$($text,)*];

            pub fn name(self) -> &'static str {
                Self::NAMES[self as usize]
            }
        }
    };
}

named_indices! {
    /// What is counted for each process.
    Counter {
        SendPosts = "send_posts",
        SendRequests = "send_requests",
        SentBytes = "sent_bytes",
        RdmaWrites = "rdma_writes",
        RdmaReads = "rdma_reads",
        Atomics = "atomics",
        ReceivePosts = "receive_posts",
        ReceiveRequests = "receive_requests",
        Completions = "completions",
        ReceiverNotReady = "receiver_not_ready",
        Connections = "connections",
        PathQueries = "path_queries",
        Registrations = "registrations",
        RegisteredBytes = "registered_bytes",
        PeakRegisteredBytes = "peak_registered_bytes",
        PeakPinnedBytes = "peak_pinned_bytes",
        RelaxedRegistrations = "relaxed_registrations",
        ThreadDomains = "thread_domains",
        SingleThreadedCqs = "single_threaded_cqs",
        BlockedCalls = "blocked_calls",
        Faults = "faults",
        Misuses = "misuses",
    }
}

named_indices! {
    /// What a program can create, and must destroy.
    Kind {
        DeviceList = "device list",
        Context = "ibv_context",
        Pd = "ibv_pd",
        Td = "ibv_td",
        Mr = "ibv_mr",
        CompChannel = "ibv_comp_channel",
        Cq = "ibv_cq",
        Srq = "ibv_srq",
        Qp = "ibv_qp",
        Ah = "ibv_ah",
        AsyncEvent = "ibv_async_event",
        CmChannel = "rdma_event_channel",
        CmId = "rdma_cm_id",
        CmEvent = "rdma_cm_event",
    }
}

#[repr(C)]
struct Mailbox {
    /// Who may be written to; 0 once the process has gone.
    addressee: ProcessKey,
    block: Block,
    len: usize,
}

#[repr(C)]
pub struct Process {
    /// Held for life by a thread of the process.
    life: Lock<()>,
    pub pid: AtomicI32,
    /// The start of the process's name, padded with zeroes.
    pub name: Lock<[u8; 64]>,
    mailbox: Lock<Mailbox>,
    doorbell: AtomicU32,
    pub counters: OwnLine<[AtomicU64; Counter::NAMES.len()]>,
    pub live: [AtomicU64; Kind::NAMES.len()],
}

impl Entry for Process {
    fn prepare(&self) {
        self.name.prepare();
        self.mailbox.prepare();
    }
}

impl Process {
    #[inline]
    pub fn is_dead(&self) -> bool {
        self.life.is_abandoned()
    }

    #[inline]
    pub fn counter(&self, counter: Counter) -> &AtomicU64 {
        &self.counters.0[counter as usize]
    }

    /// To be read before looking for work, and given to [`Self::sleep`].
    pub fn rings(&self) -> u32 {
        self.doorbell.load(SeqCst)
    }

    pub fn ring(&self) {
        self.doorbell.fetch_add(1, SeqCst);
        // SAFETY: the word is a valid futex.
        unsafe { libc::syscall(libc::SYS_futex, self.doorbell.as_ptr(), libc::FUTEX_WAKE, 1) };
    }

    /// Sleeps until the doorbell has rung more than `rings` times, or for `limit`.
    pub fn sleep(&self, rings: u32, limit: Option<Duration>) {
        let limit =
            limit.map(|d| libc::timespec { tv_sec: d.as_secs() as _, tv_nsec: d.subsec_nanos().into() });
        let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word is a valid futex, and the limit is null or outlives the call.
        unsafe { libc::syscall(libc::SYS_futex, self.doorbell.as_ptr(), libc::FUTEX_WAIT, rings, limit) };
    }

    pub(super) fn close_mailbox(&self) {
        self.mailbox.lock().addressee = 0;
    }
}

impl Segment {
    /// Enters this process, which counts as dead once the calling thread has ended.
    pub fn join(&self, name: &str) -> Option<(ProcessKey, &Process)> {
        let mut has_mailbox = false;
        let joined = self.processes.claim(0, |process, key| {
            process.life.prepare();
            std::mem::forget(process.life.lock());
            process.pid.store(std::process::id() as i32, Relaxed);
            *process.name.lock() = std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0));
            process.counters.0.iter().chain(&process.live).for_each(|count| count.store(0, Relaxed));
            if let Some(block) = self.heap.allocate(key, MAILBOX_MESSAGES * size_of::<Message>()) {
                *process.mailbox.lock() = Mailbox { addressee: key, block, len: 0 };
                has_mailbox = true;
            }
        });
        joined.filter(|_| has_mailbox)
    }

    /// Returns false if the process has gone, or its mailbox is full.
    pub fn send(&self, to: ProcessKey, message: Message) -> bool {
        let Some(process) = self.processes.get(to) else { return false };
        let mut mailbox = process.mailbox.lock();
        if mailbox.addressee != to || mailbox.len == MAILBOX_MESSAGES {
            return false;
        }
        let place = self.heap.address(mailbox.block).cast::<Message>().wrapping_add(mailbox.len);
        // SAFETY: the block holds `MAILBOX_MESSAGES` messages, and the lock is held.
        unsafe { place.write(message) };
        mark_defined(place, 1);
        mailbox.len += 1;
        drop(mailbox);
        process.ring();
        true
    }

    pub fn broadcast(&self, message: Message) {
        for (key, ..) in self.processes.iter() {
            self.send(key, message);
        }
    }

    pub fn collect_mail(&self, process: &Process) -> Vec<Message> {
        let mut mailbox = process.mailbox.lock();
        let len = std::mem::take(&mut mailbox.len);
        // SAFETY: `len` messages have been written, and the lock is held.
        unsafe { std::slice::from_raw_parts(self.heap.address(mailbox.block).cast::<Message>(), len) }
            .to_vec()
    }
}
