//! One QEMU process.

use std::fmt;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::cache;
use crate::command::end_with_parent;

/// A guest's heartbeat comes every 5 s; the margin is for booting on a crowded machine.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
const CONSOLE_LINES_SHOWN: usize = 40;
pub const CABLES: [u8; 2] = [0, 1];

/// A guest stopped or froze, so the command that was running has no result.
#[derive(Debug)]
pub struct DeadGuest {
    name: String,
    symptom: String,
    console: String,
    kept_log: PathBuf,
}

impl fmt::Display for DeadGuest {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let log = self.kept_log.display();
        writeln!(out, "guest {} is dead: {}. Its console log, {log}, ends:", self.name, self.symptom)?;
        let lines: Vec<_> = self.console.lines().collect();
        write!(out, "{}", lines[lines.len().saturating_sub(CONSOLE_LINES_SHOWN)..].join("\n"))
    }
}

impl std::error::Error for DeadGuest {}

pub struct Guest {
    name: String,
    qemu: Child,
    control: PathBuf,
    heartbeats: u64,
    last_heartbeat: Instant,
    console_offset: usize,
}

impl Guest {
    /// Starts `h<number>`. Guest 1 listens on the cables' sockets in `control`, and guest 2 connects.
    pub fn start(number: u8, images: &Path, control: &Path, shared: &Path, memory_mib: u32) -> Result<Self> {
        let name = format!("h{number}");
        let console = File::create(control.join(format!("{name}.console")))?;
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none", "-serial", "stdio"]);
        // With a second emulated processor, QEMU 7.2 makes the kernel oops while it patches its own code.
        qemu.args(["-accel", "tcg", "-cpu", "Nehalem", "-smp", "1", "-m", &memory_mib.to_string()]);
        qemu.arg("-kernel").arg(images.join("vmlinuz")).arg("-initrd").arg(images.join("initramfs"));
        // QEMU 7.2's cmpxchg16b can leave an operand in the flags, which now and then kills the kernel's allocator.
        qemu.arg("-append").arg(format!(
            "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off no_timer_check tsc=reliable \
             cryptomgr.notests init_on_alloc=0 audit=0 apparmor=0 clearcpuid=cx16 NUMBER={number}"
        ));
        for (tag, path, access) in
            [("machine", Path::new("/"), ",readonly=on"), ("control", control, ""), ("shared", shared, "")]
        {
            let path = path.display().to_string().replace(',', ",,");
            qemu.arg("-fsdev");
            qemu.arg(format!("local,id={tag},path={path},security_model=none,multidevs=remap{access}"));
            qemu.arg("-device").arg(format!("virtio-9p-pci,fsdev={tag},mount_tag={tag}"));
        }
        let server = if number == 1 { "on" } else { "off" };
        for cable in CABLES {
            qemu.arg("-netdev");
            qemu.arg(format!("stream,id=c{cable},server={server},addr.type=unix,addr.path=cable{cable}"));
            qemu.arg("-device");
            qemu.arg(format!("virtio-net-pci,netdev=c{cable},mac=52:54:00:00:0{cable}:0{number},romfile="));
        }
        qemu.current_dir(control).stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
        let qemu = end_with_parent(&mut qemu, libc::SIGKILL)
            .spawn()
            .context("cannot start qemu-system-x86_64; `make setup` installs it")?;
        Ok(Self {
            name,
            qemu,
            control: control.to_owned(),
            heartbeats: 0,
            last_heartbeat: Instant::now(),
            console_offset: 0,
        })
    }

    fn file(&self, suffix: &str) -> PathBuf {
        self.control.join(format!("{}.{suffix}", self.name))
    }

    pub fn has_booted(&self) -> bool {
        self.file("heartbeat").exists()
    }

    /// The kernel's lines about processes that have faulted since the last call, each after the guest's name.
    pub fn take_fault_reports(&mut self) -> Result<Vec<String>> {
        let console = fs::read(self.file("console"))?;
        let unread = String::from_utf8_lossy(&console[self.console_offset..]);
        self.console_offset = console.len();
        let reports = unread.lines().filter(|line| line.contains("traps: ") || line.contains("segfault at "));
        Ok(reports.map(|line| format!("{}: {}", self.name, line.trim_end())).collect())
    }

    /// Fails with a [`DeadGuest`] if QEMU has ended or the guest has fallen silent.
    pub fn check_alive(&mut self) -> Result<()> {
        let heartbeats = self.file("heartbeat").metadata().map_or(0, |file| file.len());
        if heartbeats != self.heartbeats {
            (self.heartbeats, self.last_heartbeat) = (heartbeats, Instant::now());
        }
        let symptom = match self.qemu.try_wait()? {
            Some(status) => format!("QEMU ended ({status})"),
            None if self.last_heartbeat.elapsed() < LONGEST_SILENCE => return Ok(()),
            None => format!("no sign of life for {} s", LONGEST_SILENCE.as_secs()),
        };
        let kept_log = cache::directory()?.join(format!("dead-{}-{}.log", self.name, self.qemu.id()));
        fs::copy(self.file("console"), &kept_log)?;
        let console = String::from_utf8_lossy_owned(fs::read(&kept_log)?);
        Err(DeadGuest { name: self.name.clone(), symptom, console, kept_log }.into())
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Both fail only if QEMU is already gone.
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
