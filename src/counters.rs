//! What the transport has done, readable at any time from any thread.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
#[repr(transparent)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    /// Not an atomic addition, which would cost every message: each counter's writers share a lock.
    #[inline]
    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.get() + amount as u64, Relaxed);
    }
}

macro_rules! counters {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Default)]
        pub struct Counters {
            $(#[doc = $help] pub $name: Counter,)*
        }

        impl Counters {
            /// Each counter with its name and description.
            pub fn all(&self) -> impl Iterator<Item = (&'static str, &'static str, &Counter)> {
                [$((stringify!($name), $help, &self.$name),)*].into_iter()
            }
        }
    };
}

counters! {
    peers: "Peers that were connected to",
    connections: "Connections that were established",
    messages_sent: "Messages sent, those of MPI's own protocols included",
    messages_buffered: "Messages that were copied to the send buffer because their receiver had no room",
    messages_received: "Messages received",
    bytes_sent: "Bytes sent in messages",
    work_requests: "Work requests posted to send queues",
    timer_flushes: "Frames that the event thread posted because the program had left them behind",
    puts: "RDMA writes",
    put_bytes: "Bytes moved by RDMA writes",
    gets: "RDMA reads",
    get_bytes: "Bytes moved by RDMA reads",
    atomics: "Atomic operations started",
    striped_bytes: "Bytes of transfers that were spread over several rails",
    staged_bytes: "Bytes of transfers that were copied because their local buffer was not registered",
    cache_hits: "Registrations found in the cache",
    cache_misses: "Registrations made anew",
    pinned_bytes: "Bytes pinned now: registrations, and an estimate for the queues of a device with pinned_rings",
    pinned_bytes_peak: "The most bytes that were pinned at once",
}

impl Counters {
    pub(crate) fn note_pinned(&self, bytes: usize) {
        let now = self.pinned_bytes.0.fetch_add(bytes as u64, Relaxed) + bytes as u64;
        self.pinned_bytes_peak.0.fetch_max(now, Relaxed);
    }

    pub(crate) fn note_unpinned(&self, bytes: usize) {
        self.pinned_bytes.0.fetch_sub(bytes as u64, Relaxed);
    }
}
