//! Another Debian release, kept in the cache, whose programs can stand in for this machine's.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::apt::Release;
use crate::cache;
use crate::command::output_of;

/// What a root replaces. Everything else stays the machine's, so a checkout keeps its path.
pub(crate) const SYSTEM_DIRECTORIES: [&str; 7] =
    ["etc", "usr/bin", "usr/sbin", "usr/lib", "usr/libexec", "usr/share", "usr/include"];

const TEST_PACKAGES: &str = "gcc,libc6-dev,make,openmpi-bin,libopenmpi-dev,libibverbs-dev,librdmacm-dev,\
    libibumad-dev,ibverbs-providers,ibverbs-utils,rdmacm-utils,iproute2,netbase,netpipe-openmpi,hpcc,\
    python3-mpi4py,python3-numpy";

/// The root that holds `release`, or `None` if this machine is that release.
pub fn of(release: Release) -> Result<Option<PathBuf>> {
    if Release::of_this_machine()? == release {
        return Ok(None);
    }
    let packages = match release {
        // The plugin is built here, on the older C library, so that one binary loads on both.
        Release::Bookworm => {
            format!("{TEST_PACKAGES},libclang-dev,pkgconf,ca-certificates,valgrind,python3-distutils")
        }
        Release::Trixie => TEST_PACKAGES.to_owned(),
    };
    let name = format!("root-{}", release.codename());
    cache::entry(&name, &packages, |root| bootstrap(release, &packages, root)).map(Some)
}

fn bootstrap(release: Release, packages: &str, root: &Path) -> Result<()> {
    let owner = root.metadata()?;
    // Packages' install scripts run in a chroot, which takes root.
    let as_root = |program| {
        if owner.uid() == 0 {
            return Command::new(program);
        }
        let mut sudo = Command::new("sudo");
        sudo.args(["--preserve-env=http_proxy,https_proxy,no_proxy", program]);
        sudo
    };
    output_of(
        as_root("mmdebstrap")
            .args(["--mode=root", "--variant=apt", "--dpkgopt=force-unsafe-io"])
            .args(["--dpkgopt=path-exclude=/usr/share/doc/*", "--dpkgopt=path-exclude=/usr/share/locale/*"])
            .args(["--include", packages, release.codename()])
            .arg(root)
            .args(release.sources("deb")?),
    )?;
    // The cache is its user's to read and to delete.
    output_of(as_root("chown").arg("-hR").arg(format!("{}:{}", owner.uid(), owner.gid())).arg(root))?;
    Ok(())
}

/// The words to put before a command so that it runs on this machine's kernel with `root`'s programs.
pub fn launcher(root: &Path) -> Vec<OsString> {
    let mut words = ["bwrap", "--die-with-parent", "--dev-bind", "/", "/"].map(OsString::from).to_vec();
    for directory in SYSTEM_DIRECTORIES {
        words.extend(["--ro-bind".into(), root.join(directory).into(), format!("/{directory}").into()]);
    }
    // The machine keeps its name, which must still resolve.
    words.extend(["--ro-bind-try", "/etc/hosts", "/etc/hosts", "--"].map(OsString::from));
    words
}
