//! Debian packages and sources, fetched without root and without touching the system's apt state.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};

use crate::cache;
use crate::command::output_of;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// A supported release of Debian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Release {
    /// Debian 12, with Open MPI 4.1
    Bookworm,
    /// Debian 13, with Open MPI 5.0
    Trixie,
}

impl Release {
    pub fn of_this_machine() -> Result<Self> {
        let version = fs::read_to_string("/etc/debian_version").unwrap_or_default();
        match version.split('.').next() {
            Some("12") => Ok(Self::Bookworm),
            Some("13") => Ok(Self::Trixie),
            _ => bail!("this part of the tests needs Debian 12 or 13"),
        }
    }

    pub fn codename(self) -> &'static str {
        match self {
            Self::Bookworm => "bookworm",
            Self::Trixie => "trixie",
        }
    }

    /// `sources.list` lines of `kind` (`deb` or `deb-src`), on the archives that the system's apt uses.
    pub(crate) fn sources(self, kind: &str) -> Result<Vec<String>> {
        let line =
            |uri, suffix| format!("{kind} [signed-by={KEYRING}] {uri} {}{suffix} main", self.codename());
        let main =
            archive_labelled("Debian")?.context("apt knows no Debian archive; run `apt-get update`")?;
        let security = archive_labelled("Debian-Security")?;
        Ok([line(main, "")].into_iter().chain(security.map(|uri| line(uri, "-security"))).collect())
    }
}

fn archive_labelled(label: &str) -> Result<Option<String>> {
    let uris = output_of(
        Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Origin: Debian"])
            .arg(format!("Label: {label}")),
    )?;
    Ok(uris.lines().next().map(str::to_owned))
}

/// A private, freshly updated apt state for one release. One user holds it at a time.
pub struct Apt {
    state: PathBuf,
    _lock: File,
}

impl Apt {
    pub fn open(release: Release) -> Result<Self> {
        let name = format!("apt-{}", release.codename());
        let apt = Self { state: cache::directory()?.join(&name), _lock: cache::lock(&name)? };
        for directory in ["lists/partial", "archives/partial", "empty"] {
            fs::create_dir_all(apt.state.join(directory))?;
        }
        let sources = [release.sources("deb")?, release.sources("deb-src")?].concat();
        fs::write(apt.state.join("sources.list"), sources.join("\n"))?;
        fs::write(apt.state.join("status"), "")?;
        // The system's hooks write to the system's state. Its other settings, such as proxies, apply.
        fs::write(
            apt.state.join("apt.conf"),
            "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n\
             #clear APT::Update::Post-Invoke-Success;\n#clear Acquire::IndexTargets::deb::DEP-11;\n\
             #clear APT::Default-Release;\nAcquire::Languages \"none\";\nAcquire::Retries \"3\";\n",
        )?;
        output_of(apt.tool("apt-get").args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C").arg("-c").arg(self.state.join("apt.conf"));
        for (option, path) in [
            ("Dir::Etc::SourceList", "sources.list"),
            ("Dir::Etc::SourceParts", "empty"),
            ("Dir::State::Lists", "lists"),
            ("Dir::State::status", "status"),
            ("Dir::Cache", ""),
        ] {
            command.arg("-o").arg(format!("{option}={}", self.state.join(path).display()));
        }
        command
    }

    /// The direct dependencies of `package` whose names begin with `prefix`.
    pub fn dependencies(&self, package: &str, prefix: &str) -> Result<Vec<String>> {
        let listing = output_of(self.tool("apt-cache").args(["depends", package]))?;
        let names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.filter(|name| name.starts_with(prefix)).map(str::to_owned).collect())
    }

    /// Unpacks the files of `packages` under `into`. Nothing is installed.
    pub fn unpack(&self, packages: &[String], into: &Path) -> Result<()> {
        let downloads = tempfile::tempdir_in(&self.state)?;
        output_of(self.tool("apt-get").arg("download").args(packages).current_dir(&downloads))?;
        for archive in fs::read_dir(&downloads)? {
            output_of(Command::new("dpkg-deb").arg("--extract").arg(archive?.path()).arg(into))?;
        }
        Ok(())
    }
}

/// The source tree of `package` with Debian's patches applied, kept in the cache.
pub fn source(release: Release, package: &str) -> Result<PathBuf> {
    let entry = cache::entry(&format!("source-{package}-{}", release.codename()), "", |entry| {
        output_of(Apt::open(release)?.tool("apt-get").args(["source", package]).current_dir(entry))?;
        let tree = fs::read_dir(entry)?.flatten().map(|file| file.path()).find(|path| path.is_dir());
        Ok(fs::rename(tree.context("apt-get unpacked no source tree")?, entry.join("tree"))?)
    })?;
    Ok(entry.join("tree"))
}
