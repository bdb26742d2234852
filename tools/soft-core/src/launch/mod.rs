//! Runs a command on a fabric, and stands in for the kernel when its processes die.

mod report;
mod sysfs;

use std::ffi::OsString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, ensure};

pub use report::{ProcessReport, to_json};
use sysfs::Sysfs;

use crate::fabric::Fabric;
use crate::shared::Segment;
use crate::{MEMORY_ACCESS_CURE, MEMORY_VARIABLE, SYSFS_VARIABLE};

/// How soon the peers of a dead process are told.
const WATCH_INTERVAL: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 20_000_000 };
const FORWARDED_SIGNALS: [i32; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

pub struct Outcome {
    pub status: ExitStatus,
    /// One for each process that used the adapter.
    pub reports: Vec<ProcessReport>,
}

/// Runs `command` with `library` preloaded. The calling thread must be the process's only one.
pub fn run(fabric_text: &str, library: &Path, mut command: Command) -> Result<Outcome> {
    let fabric = Fabric::parse(fabric_text)?;
    let (memory, segment) = Segment::create(&fabric, fabric_text).context("cannot make the shared memory")?;
    let sysfs = Sysfs::create(&fabric)?;
    check_memory_access(&sysfs.janitor)?;

    // A path, since launchers such as mpirun close inherited descriptors. Only this user can open it.
    command.env(MEMORY_VARIABLE, format!("/proc/{}/fd/{}", std::process::id(), memory.as_raw_fd()));
    command.env(SYSFS_VARIABLE, &sysfs.root).env("LD_PRELOAD", preload_list(library)?);
    let signals = hold_signals(&mut command);
    let mut child = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;

    let mut reports = Vec::new();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        forward_signal(&signals, &child);
        for (key, _, process) in segment.processes.iter().filter(|(.., process)| process.is_dead()) {
            reports.push(ProcessReport::of(process));
            segment.restore_ports(&fabric, process);
            segment.bury(key, process);
        }
    };
    reports.extend(segment.processes.iter().map(|(.., process)| ProcessReport::of(process)));
    reports.sort_by_key(|report| report.pid);
    Ok(Outcome { status, reports })
}

fn preload_list(library: &Path) -> Result<OsString> {
    let is_separator = |byte: &u8| b": ".contains(byte);
    ensure!(
        !library.as_os_str().as_bytes().iter().any(is_separator),
        "LD_PRELOAD cannot hold {library:?}; move it to a path without spaces or colons"
    );
    // Behind the user's own, since sanitizers must come first.
    let mut list = std::env::var_os("LD_PRELOAD").unwrap_or_default();
    if !list.is_empty() {
        list.push(":");
    }
    list.push(library);
    Ok(list)
}

/// Reads address 0 of a child: where access is allowed, that fails only as a bad address.
fn check_memory_access(child: &Child) -> Result<()> {
    let mut byte = 0u8;
    let local = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let remote = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 1 };
    // SAFETY: the local vector describes `byte`.
    let read = unsafe { libc::process_vm_readv(child.id() as i32, &local, 1, &remote, 1, 0) };
    let error = io::Error::last_os_error();
    ensure!(read == 1 || error.raw_os_error() == Some(libc::EFAULT), "{error}: {MEMORY_ACCESS_CURE}");
    Ok(())
}

/// Blocks the signals that the launcher waits for, and has the command terminated if the launcher is killed.
fn hold_signals(command: &mut Command) -> libc::sigset_t {
    let (mut held, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: both sets are filled before they are read, and the child makes only signal-safe calls.
    unsafe {
        libc::sigemptyset(held.as_mut_ptr());
        for signal in FORWARDED_SIGNALS.into_iter().chain([libc::SIGCHLD]) {
            libc::sigaddset(held.as_mut_ptr(), signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, held.as_ptr(), before.as_mut_ptr());
        command.pre_exec(move || {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM);
            libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
            Ok(())
        });
        held.assume_init()
    }
}

/// Waits for a signal, for one interval at most.
fn forward_signal(signals: &libc::sigset_t, child: &Child) {
    let mut info = MaybeUninit::<libc::siginfo_t>::zeroed();
    // SAFETY: the pointers are valid, and the child has not been reaped, so the pid is still its own.
    unsafe {
        let signal = libc::sigtimedwait(signals, info.as_mut_ptr(), &WATCH_INTERVAL);
        // The terminal's signals reach the command directly.
        if FORWARDED_SIGNALS.contains(&signal) && info.assume_init().si_code != libc::SI_KERNEL {
            libc::kill(child.id() as i32, signal);
        }
    }
}
