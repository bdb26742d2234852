//! A booted pair of guests. They take their orders from files in a control directory, their `/lab`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, ensure};
use shlex::try_quote;
use tempfile::TempDir;

use crate::guest::{CABLES, Guest};
use crate::{kernel, root};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

const SCRIPTS: [(&str, &str); 4] = [
    ("boot", include_str!("../guest/boot")),
    ("run-jobs", include_str!("../guest/run-jobs")),
    ("serve-shell", include_str!("../guest/serve-shell")),
    ("bin/rsh", include_str!("../guest/rsh")),
];

/// What lets a plain `mpirun -H h1,h2` work, on Open MPI 4.1 and 5.0.
const ENVIRONMENT: [(&str, &str); 8] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_plm_rsh_agent", "/lab/bin/rsh"),
    ("PRTE_MCA_plm_ssh_agent", "/lab/bin/rsh"),
    // hwloc's plugins load graphics libraries, which is slow here and finds nothing.
    ("HWLOC_PLUGINS_PATH", "/lab/none"),
    ("TMPDIR", "/run/tmp"),
    ("HOME", "/run/home"),
    ("LANG", "C.UTF-8"),
];

/// The RDMA devices on the two cables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Device {
    /// Soft-RoCE: rxe0 and rxe1
    Rxe,
    /// Soft-iWARP: siw0 and siw1
    Siw,
    /// rxe0 on eth0 and siw1 on eth1
    Both,
    /// No RDMA device, until a command adds one with `rdma link add`
    None,
}

impl Device {
    fn drivers(self) -> &'static str {
        match self {
            Self::Rxe => "rxe rxe",
            Self::Siw => "siw siw",
            Self::Both => "rxe siw",
            Self::None => "",
        }
    }
}

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// The guests' RDMA devices
    #[arg(long, value_enum, default_value_t = Device::Rxe)]
    pub device: Device,
    /// Take programs, libraries and /etc from this Debian root instead of from this machine
    #[arg(long, value_name = "DIR")]
    pub root: Option<PathBuf>,
    /// The directory whose changes both guests and this machine see, $LAB_SHARED [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    pub shared: Option<PathBuf>,
    /// Each guest's memory
    #[arg(long, value_name = "MIB", default_value_t = Options::MEMORY_MIB)]
    pub memory: u32,
}

impl Options {
    pub const MEMORY_MIB: u32 = 2048;
}

/// How a command ended in guests that stayed alive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Exited(u8),
    /// The command is still running, so the lab takes no other.
    TimedOut,
}

/// The guests end when this is dropped, or with the thread that booted them.
pub struct Lab {
    guests: Vec<Guest>,
    control: TempDir,
    jobs: u32,
}

impl Lab {
    pub fn boot(options: &Options) -> Result<Self> {
        let images = kernel::images()?;
        let mut lab = Self { guests: Vec::new(), control: TempDir::with_prefix("btl-verbs-lab-")?, jobs: 0 };
        let control = lab.control.path().canonicalize()?;
        let shared = options.shared.clone().unwrap_or_else(|| control.join("shared"));
        fs::create_dir_all(&shared).with_context(|| format!("cannot create {}", shared.display()))?;
        let shared = shared.canonicalize()?;
        write_control_files(&control, &shared, options)?;

        lab.guests.push(Guest::start(1, &images, &control, &shared, options.memory)?);
        while !CABLES.iter().all(|cable| control.join(format!("cable{cable}")).exists()) {
            lab.pause()?;
        }
        lab.guests.push(Guest::start(2, &images, &control, &shared, options.memory)?);
        while !lab.guests.iter().all(Guest::has_booted) {
            lab.pause()?;
        }
        Ok(lab)
    }

    fn pause(&mut self) -> Result<()> {
        thread::sleep(POLL_INTERVAL);
        self.guests.iter_mut().try_for_each(Guest::check_alive)
    }

    /// Runs `command` on h1 in `directory`, passing on its output as it comes.
    /// The error is a [`crate::DeadGuest`] if either guest dies meanwhile.
    pub fn run(
        &mut self,
        command: &[String],
        directory: &Path,
        limit: Duration,
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<Outcome> {
        self.jobs += 1;
        let job = self.control.path().join(format!("job{}", self.jobs));
        let stream =
            |name| File::options().read(true).append(true).create(true).open(job.with_extension(name));
        let mut streams = (stream("stdout")?, stream("stderr")?);
        let words = shlex::try_join(command.iter().map(String::as_str))?;
        fs::write(job.with_extension("new"), format!("cd {} && exec {words}\n", quoted(directory)?))?;
        fs::rename(job.with_extension("new"), &job)?;

        let started = Instant::now();
        loop {
            let alive = self.pause();
            // The guest writes the status after the last of the output, so it is read first.
            let status = fs::read_to_string(job.with_extension("status")).unwrap_or_default();
            io::copy(&mut streams.0, stdout)?;
            io::copy(&mut streams.1, stderr)?;
            stdout.flush()?;
            if let Some(status) = status.strip_suffix('\n') {
                for guest in &mut self.guests {
                    guest.take_fault_reports()?.iter().try_for_each(|line| writeln!(stderr, "{line}"))?;
                }
                return Ok(Outcome::Exited(status.parse()?));
            }
            alive?;
            if started.elapsed() > limit {
                return Ok(Outcome::TimedOut);
            }
        }
    }
}

fn quoted(path: &Path) -> Result<String> {
    Ok(try_quote(path.to_str().with_context(|| format!("{path:?} is not UTF-8"))?)?.into_owned())
}

fn write_control_files(control: &Path, shared: &Path, options: &Options) -> Result<()> {
    fs::create_dir(control.join("bin"))?;
    for (name, text) in SCRIPTS {
        fs::write(control.join(name), text)?;
        fs::set_permissions(control.join(name), fs::Permissions::from_mode(0o755))?;
    }

    let mut settings = format!("DRIVERS='{}'\nSHARED={}\n", options.device.drivers(), quoted(shared)?);
    if let Some(root) = &options.root {
        ensure!(root.join("usr/bin/sh").is_symlink(), "{} is not a Debian root", root.display());
        let replaced = root::SYSTEM_DIRECTORIES.join(" ");
        settings += &format!("ROOT={}\nREPLACED='{replaced}'\n", quoted(&root.canonicalize()?)?);
    }
    fs::write(control.join("settings"), settings)?;

    let path = format!("/lab/bin:{}:/usr/sbin", env::var("PATH").context("PATH is not set")?);
    let mut environment = format!("export PATH={} LAB_SHARED={}\n", try_quote(&path)?, quoted(shared)?);
    for (name, value) in ENVIRONMENT {
        environment += &format!("export {name}={value}\n");
    }
    for (name, value) in env::vars_os() {
        if let Some(name) = name.to_str().filter(|name| name.starts_with("OMPI_MCA_")) {
            environment += &format!("export {}={}\n", try_quote(name)?, quoted(Path::new(&value))?);
        }
    }
    Ok(fs::write(control.join("environment"), environment)?)
}
