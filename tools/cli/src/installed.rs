//! The files that come with this program.

use std::path::PathBuf;

use anyhow::{Context, Result};

pub const PLUGIN: &str = "mca_btl_verbs.so";
/// A symbolic link to [`PLUGIN`]. With a copy, the two components would not share a worker.
pub const PML_LINK: &str = "mca_pml_verbs.so";

/// `place` is relative to the prefix that `make install` was given, which may have been moved since.
pub fn file(place: &str) -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name("..").join(place);
    path.canonicalize()
        .with_context(|| format!("{path:?} is missing; run `make install`, and use that copy of btl-verbs"))
}

pub fn plugin() -> Result<PathBuf> {
    file(&format!("lib/openmpi/{PLUGIN}"))
}

/// As an entry of Open MPI's component path.
pub fn plugin_directory() -> Result<String> {
    plugin()?;
    let directory = file("lib/openmpi")?;
    let entry = directory.to_str().filter(|entry| !entry.contains(':')).map(str::to_owned);
    entry.with_context(|| format!("Open MPI cannot search {directory:?}; install under a plainer name"))
}
