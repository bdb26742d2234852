//! Where the cases run: on which devices, and under which Open MPI and PML.

use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::{fmt, fs};

use anyhow::{Result, bail};
use btl_verbs_lab::Device;
use btl_verbs_lab::apt::Release;
use btl_verbs_lab::command::output_of;
use btl_verbs_lab::{cache, root};
use clap::ValueEnum;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// This machine, on the soft adapter with a built-in fabric or a fabric file.
    Soft(String),
    Lab(Device),
    /// Machines with real devices, which see the checkout at the same path.
    Hosts(Vec<String>),
}

impl FromStr for Place {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':').filter(|(_, detail)| !detail.is_empty()) {
            Some(("soft", file)) if file.contains(['/', '.']) => match fs::canonicalize(file) {
                Ok(file) => Ok(Self::Soft(file.display().to_string())),
                Err(error) => Err(format!("{file}: {error}")),
            },
            Some(("soft", fabric)) => Ok(Self::Soft(fabric.to_owned())),
            Some(("lab", device)) => Device::from_str(device, false).map(Self::Lab),
            Some(("hosts", hosts)) => Ok(Self::Hosts(hosts.split(',').map(str::to_owned).collect())),
            _ => Err("expected soft:FABRIC, lab:rxe, lab:siw, lab:both, lab:none or hosts:A,B".to_owned()),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Soft(fabric) => write!(out, "soft:{fabric}"),
            Self::Lab(device) => write!(out, "lab:{}", format!("{device:?}").to_lowercase()),
            Self::Hosts(hosts) => write!(out, "hosts:{}", hosts.join(",")),
        }
    }
}

/// The Open MPI that loads the plugin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Host {
    /// Debian 12's
    #[value(name = "4.1")]
    V4,
    /// Debian 13's
    #[value(name = "5.0")]
    V5,
    /// conda-forge's 5.0
    Conda,
    /// The oldest 4.1 of conda-forge
    #[value(name = "conda-4.1.1")]
    OldestConda4,
    /// The oldest 5.0 of conda-forge
    #[value(name = "conda-5.0.0")]
    OldestConda5,
}

impl Host {
    pub fn is_version_4(self) -> bool {
        matches!(self, Self::V4 | Self::OldestConda4)
    }

    pub fn is_conda(self) -> bool {
        !matches!(self, Self::V4 | Self::V5)
    }
}

/// The component that matches messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Pml {
    /// Open MPI's own, over our BTL
    Ob1,
    /// Ours
    Verbs,
}

impl Pml {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ob1 => "ob1",
            Self::Verbs => "verbs",
        }
    }
}

/// An Open MPI, ready to run.
#[derive(Clone)]
pub struct Installation {
    pub host: Host,
    /// Names its build of the C programs.
    pub name: String,
    /// The Debian root that it lives in, unless that is this machine's.
    pub root: Option<PathBuf>,
    /// Where its programs are, unless they are on the `PATH`.
    pub bin: Option<PathBuf>,
}

impl Installation {
    /// Fetches `host` if need be. Without one, takes the Open MPI on the `PATH`.
    pub fn of(host: Option<Host>) -> Result<Self> {
        let Some(host) = host else {
            let version = output_of(Command::new("ompi_info").arg("--version"))?;
            let host = if version.contains("Open MPI v4.") { Host::V4 } else { Host::V5 };
            return Ok(Self { host, name: "system".to_owned(), root: None, bin: None });
        };
        let (name, root, bin) = match host {
            Host::V4 => ("4.1", root::of(Release::Bookworm)?, "/usr/bin".into()),
            Host::V5 => ("5.0", root::of(Release::Trixie)?, "/usr/bin".into()),
            Host::Conda => ("conda", None, create_conda_environment("openmpi=5.0")?.join("bin")),
            Host::OldestConda4 => {
                ("conda-4.1.1", None, create_conda_environment("openmpi=4.1.1")?.join("bin"))
            }
            Host::OldestConda5 => {
                ("conda-5.0.0", None, create_conda_environment("openmpi=5.0.0")?.join("bin"))
            }
        };
        Ok(Self { host, name: name.to_owned(), root, bin: Some(bin) })
    }

    /// The path of one of Open MPI's programs, or just its name.
    pub fn program(&self, name: &str) -> String {
        let path = self.bin.as_ref().map(|bin| bin.join(name));
        path.filter(|path| self.root.is_none() && path.exists())
            .map_or_else(|| name.to_owned(), |path| path.display().to_string())
    }

    /// A command on this machine, among this installation's system files.
    pub fn command(&self, words: &[String]) -> Command {
        let mut all = self.root.as_deref().map_or_default(root::launcher);
        all.extend(words.iter().map(Into::into));
        let mut command = Command::new(&all[0]);
        command.args(&all[1..]);
        command
    }
}

fn create_conda_environment(package: &str) -> Result<PathBuf> {
    cache::entry("conda", package, |entry| {
        if Command::new("micromamba").arg("--version").output().is_err() {
            bail!("micromamba is missing, so conda-forge's Open MPI cannot be tested; install it");
        }
        output_of(
            Command::new("micromamba")
                .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", package])
                .arg("--root-prefix")
                .arg(entry.join("mamba"))
                .arg("--prefix")
                .arg(entry.join("environment")),
        )?;
        Ok(())
    })
    .map(|entry| entry.join("environment"))
}

/// What a list of cases may depend on.
#[derive(Clone, Debug)]
pub struct Target {
    pub place: Place,
    pub host: Host,
    pub pml: Pml,
}

impl Target {
    /// Open MPI 5 does not take two of its daemons on one machine for two nodes.
    pub fn can_pose_as_two_nodes(&self) -> bool {
        self.is_soft() && self.host.is_version_4()
    }

    pub fn is_soft(&self) -> bool {
        matches!(self.place, Place::Soft(_))
    }

    pub fn is_lab(&self) -> bool {
        matches!(self.place, Place::Lab(_))
    }

    /// Cases that bring their own fabric run here only, since they would be the same on any other.
    pub fn is_default_fabric(&self) -> bool {
        self.place == Place::Soft("ib".to_owned())
    }

    /// What depends on neither the device nor the Open MPI is left to `make soak` in these places.
    pub fn is_secondary(&self) -> bool {
        match self.place {
            Place::Soft(_) => self.host != Host::V4,
            Place::Lab(device) => device != Device::Rxe,
            Place::Hosts(_) => false,
        }
    }

    pub fn hosts(&self) -> Vec<String> {
        match &self.place {
            Place::Soft(_) => vec!["localhost".to_owned()],
            Place::Lab(_) => vec!["h1".to_owned(), "h2".to_owned()],
            Place::Hosts(hosts) => hosts.clone(),
        }
    }

    /// Whether each pair of ranks is known to have a second rail.
    pub fn has_two_rails(&self) -> bool {
        self.is_lab() || self.place == Place::Soft("dual".to_owned())
    }

    /// The Debian release whose MPI programs are at hand, if any.
    pub fn release(&self) -> Option<Release> {
        match self.host {
            Host::V4 => Some(Release::Bookworm),
            Host::V5 => Some(Release::Trixie),
            Host::Conda | Host::OldestConda4 | Host::OldestConda5 => None,
        }
    }

    /// Whether jobs run among this machine's own files.
    pub fn is_native(&self) -> bool {
        self.release() == Release::of_this_machine().ok()
    }

    /// Whether a case that needs a device, or one that needs there to be none, can run.
    pub fn suits(&self, needs_device: bool) -> bool {
        match self.place {
            Place::Soft(_) => needs_device || !machine_has_device(),
            Place::Lab(device) => needs_device == (device != Device::None),
            Place::Hosts(_) => needs_device,
        }
    }
}

/// Whether this machine has an active RDMA port.
pub fn machine_has_device() -> bool {
    let entries = |path| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    entries("/sys/class/infiniband".into())
        .flat_map(|device: PathBuf| entries(device.join("ports")))
        .any(|port| fs::read_to_string(port.join("state")).is_ok_and(|state| state.contains("ACTIVE")))
}
