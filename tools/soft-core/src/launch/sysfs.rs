//! The few files of `/sys` that verbs programs read.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{fs, io};

use anyhow::{Context, Result};

use crate::fabric::Fabric;

/// A directory with one tree per host, named by the host's number.
pub struct Sysfs {
    pub root: PathBuf,
    /// Removes the directory when its input closes, which happens however the launcher ends.
    pub janitor: Child,
}

impl Sysfs {
    pub fn create(fabric: &Fabric) -> Result<Self> {
        let private = fs::Permissions::from_mode(0o700);
        let directory = tempfile::Builder::new().prefix("btl-verbs-soft.").permissions(private).tempdir();
        let directory = directory.context("cannot make a temporary directory; check TMPDIR")?;
        let mut janitor = Command::new("/bin/sh")
            .args(["-c", r#"trap '' HUP INT TERM; exec >/dev/null; read -r _; command -p rm -rf -- "$0""#])
            .arg(directory.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .context("cannot start /bin/sh")?;
        // It closes its output once it runs. Until then it may still share this process's memory,
        // and a test of access to it would always pass.
        io::copy(&mut janitor.stdout.take().expect("it is piped"), &mut io::sink())?;
        let sysfs = Self { root: directory.keep(), janitor };
        for card in &fabric.cards {
            let directory = sysfs.root.join(format!("{}/class/infiniband/{}", card.host, card.name));
            write(&directory, "board_id", "soft")?;
            write(&directory, "node_type", if card.is_iwarp() { "4: RNIC" } else { "1: CA" })?;
            let pci_vendor_id = card.pci_vendor_id.unwrap_or(card.vendor_id);
            write(&directory.join("device"), "vendor", &format!("{pci_vendor_id:#06x}"))?;
            write(&directory.join("device"), "device", &format!("{:#06x}", card.part_id))?;
            write(&directory.join("device"), "numa_node", &card.numa_node.to_string())?;
        }
        Ok(sysfs)
    }
}

fn write(directory: &Path, name: &str, line: &str) -> Result<()> {
    fs::create_dir_all(directory)?;
    Ok(fs::write(directory.join(name), format!("{line}\n"))?)
}

impl Drop for Sysfs {
    fn drop(&mut self) {
        // Waiting closes the janitor's input. An error means that it has gone already.
        let _ = self.janitor.wait();
    }
}
