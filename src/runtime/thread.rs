//! Starting a thread that the application does not notice.

use std::thread::JoinHandle;

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::verbs::{Error, Result};

/// The thread takes none of the application's signals, and gets the CPU promptly on a busy core.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
    // A thread inherits its creator's mask, which leaves no moment at which it could take a signal.
    let mask =
        SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK).map_err(Error::of("pthread_sigmask"))?;
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(|| {
        ask_for_short_turns();
        work();
    });
    mask.thread_set_mask().map_err(Error::of("pthread_sigmask"))?;
    thread.map_err(|error| Error { call: "pthread_create", errno: error.raw_os_error().unwrap_or(0) })
}

/// From Linux 6.12, a waking thread with a shorter slice preempts a computing one at once. Earlier
/// kernels ignore the request.
fn ask_for_short_turns() {
    const SHORTEST_SLICE_NS: u64 = 100_000;
    // SAFETY: all zeroes is a valid `sched_attr`, and both calls get its true size.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let known = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size_of_val(&attr), 0) == 0;
        if known && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = SHORTEST_SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal;

    use super::*;

    #[test]
    fn only_the_new_thread_blocks_signals() {
        let blocked = || SigSet::thread_get_mask().unwrap().contains(Signal::SIGALRM);
        spawn("test", move || assert!(blocked())).unwrap().join().unwrap();
        assert!(!blocked());
    }
}
