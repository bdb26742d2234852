//! A queue of events behind a descriptor, and the acknowledgements that a destroy waits for.

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use crate::adapter::Adapter;
use crate::boundary::{Result, last_errno, require};

/// Another thread may be about to acknowledge. After this long, it is a hang.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Tally {
    unacknowledged: u32,
    is_closed: bool,
}

/// The events of one object that the program has taken.
#[derive(Default)]
pub struct Acks {
    tally: Mutex<Tally>,
    changed: Condvar,
}

impl Acks {
    pub fn acknowledge(&self, adapter: &Adapter, events: u32) {
        let mut tally = self.tally.lock();
        if events > tally.unacknowledged {
            adapter.misuse(format_args!("more events were acknowledged than were taken"));
        }
        tally.unacknowledged = tally.unacknowledged.saturating_sub(events);
        self.changed.notify_all();
    }

    /// Blocks as the real libraries do, but says why.
    pub fn wait(&self, adapter: &Adapter, call: &str) {
        let mut tally = self.tally.lock();
        let is_open = |tally: &mut Tally| tally.unacknowledged > 0;
        if self.changed.wait_while_for(&mut tally, is_open, PATIENCE).timed_out() {
            adapter.misuse(format_args!("{call} hangs on an event that was taken but not acknowledged"));
            self.changed.wait_while(&mut tally, is_open);
        }
    }
}

/// If the program closes the descriptor and reuses its number, the calls that rdma-core makes by number reach the
/// program's file here too. What the kernel does, such as queueing an event, does not.
pub struct Events<T> {
    /// A semaphore with one token for each event, or -1 after `close`. The program may make it non-blocking.
    tokens: AtomicI32,
    queue: Mutex<VecDeque<(T, Option<Arc<Acks>>)>>,
}

impl<T> Events<T> {
    pub fn new() -> Result<Self> {
        // SAFETY: the call takes no pointer.
        let descriptor = unsafe { libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_SEMAPHORE) };
        require(descriptor >= 0, last_errno())?;
        // SAFETY: the call takes no pointer. Without `O_ASYNC`, the owner only marks the file for `is_open`.
        unsafe { libc::fcntl(descriptor, libc::F_SETOWN, libc::getpid()) };
        Ok(Self { tokens: descriptor.into(), queue: Mutex::default() })
    }

    pub fn descriptor(&self) -> RawFd {
        self.tokens.load(Relaxed)
    }

    fn is_open(&self) -> bool {
        // SAFETY: the call takes no pointer.
        unsafe { libc::fcntl(self.descriptor(), libc::F_GETOWN) > 0 }
    }

    /// `descriptor` is the number in the public structure.
    pub fn close(&self, descriptor: RawFd) {
        let _queue = self.queue.lock();
        self.tokens.store(-1, Relaxed);
        // SAFETY: the program has asked for it, by destroying the object.
        unsafe { libc::close(descriptor) };
    }

    /// `owner` is that of the object which must outlive the event.
    pub fn push(&self, event: T, owner: Option<&Arc<Acks>>) {
        let mut queue = self.queue.lock();
        if owner.is_none_or(|owner| !owner.tally.lock().is_closed) && self.is_open() {
            queue.push_back((event, owner.cloned()));
            // SAFETY: the descriptor is open.
            unsafe { libc::eventfd_write(self.descriptor(), 1) };
        }
    }

    /// `descriptor` is the number in the public structure.
    pub fn take(&self, descriptor: RawFd) -> Result<T> {
        loop {
            // SAFETY: the buffer for the token is writable.
            if unsafe { libc::eventfd_read(descriptor, &mut 0) } != 0 {
                return Err(last_errno());
            }
            let mut queue = self.queue.lock();
            if let Some((event, owner)) = queue.pop_front() {
                owner.inspect(|owner| owner.tally.lock().unacknowledged += 1);
                return Ok(event);
            }
        }
    }

    /// Removes the waiting events of an object that is being destroyed, and refuses further ones.
    pub fn close_for(&self, owner: &Arc<Acks>) -> Vec<T> {
        owner.tally.lock().is_closed = true;
        self.withdraw(owner)
    }

    pub fn withdraw(&self, owner: &Arc<Acks>) -> Vec<T> {
        let mut queue = self.queue.lock();
        let (withdrawn, kept): (VecDeque<_>, _) =
            queue.drain(..).partition(|(_, of)| of.as_ref().is_some_and(|of| Arc::ptr_eq(of, owner)));
        *queue = kept;
        for _ in withdrawn.iter().take_while(|_| self.is_open()) {
            let mut token = 0u64;
            let place = libc::iovec { iov_base: (&raw mut token).cast(), iov_len: size_of::<u64>() };
            // If a reader was faster, it finds the queue short and reads again.
            // SAFETY: the descriptor is open, and the vector describes `token`.
            unsafe { libc::preadv2(self.descriptor(), &place, 1, -1, libc::RWF_NOWAIT) };
        }
        withdrawn.into_iter().map(|(event, _)| event).collect()
    }
}

/// For an object whose creation has failed.
impl<T> Drop for Events<T> {
    fn drop(&mut self) {
        if self.is_open() {
            self.close(self.descriptor());
        }
    }
}
