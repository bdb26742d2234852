//! The memory of the path cache: a file in the launcher's directory on this node, which the launcher removes even
//! after an abort. Without one, the cache is private to the worker.

use std::{
    fs::{self, OpenOptions},
    hash::BuildHasher,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::AtomicU64},
};

use memmap2::{MmapOptions, MmapRaw};
use rustc_hash::FxBuildHasher;

use super::PathCache;
use crate::{runtime::get_host_name, wire::connection::WIRE_VERSION};

/// Pairs of ports: 2,048 hosts on each of 8 rails.
const WORD_COUNT: usize = PathCache::count_words(1 << 14);
const LENGTH: usize = WORD_COUNT * size_of::<AtomicU64>();

struct Mapping {
    memory: MmapRaw,
    file_path: Option<PathBuf>,
}

impl AsRef<[AtomicU64]> for Mapping {
    fn as_ref(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, writable and `LENGTH` bytes long, and every process uses only atomics on it.
        unsafe { std::slice::from_raw_parts(self.memory.as_ptr().cast(), WORD_COUNT) }
    }
}

/// The other ranks keep their mappings.
impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = self.file_path.as_ref().map(fs::remove_file);
    }
}

pub fn open_path_cache(has_infiniband: bool) -> PathCache {
    let open_mapping = || get_file_path().and_then(|path| map_file(&path)).or_else(map_private);
    let mapping = has_infiniband.then(open_mapping).flatten();
    mapping.map_or_else(|| PathCache::with_capacity(1), |mapping| PathCache::new(Arc::new(mapping)))
}

fn get_file_path() -> Option<PathBuf> {
    let (directory, job) = (std::env::var_os("PMIX_SERVER_TMPDIR")?, std::env::var_os("PMIX_NAMESPACE")?);
    let hash = FxBuildHasher.hash_one((job, get_host_name(), WIRE_VERSION));
    Some(Path::new(&directory).join(format!("btl-verbs-paths.{hash:x}")))
}

fn map_file(path: &Path) -> Option<Mapping> {
    let mut options = OpenOptions::new();
    options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    let file = options.open(path).ok()?;
    // SAFETY: it has no precondition.
    let user = unsafe { libc::geteuid() };
    // Whoever can write the file can misdirect connections, or truncate it under the mapping.
    file.metadata().ok().filter(|metadata| metadata.uid() == user && metadata.mode() & 0o077 == 0)?;
    // A sparse file on a full file system would raise SIGBUS. `posix_fallocate` may overwrite another rank's records.
    nix::fcntl::fallocate(&file, nix::fcntl::FallocateFlags::empty(), 0, LENGTH as _).ok()?;
    Some(Mapping {
        memory: MmapOptions::new().len(LENGTH).map_raw(&file).ok()?,
        file_path: Some(path.into()),
    })
}

fn map_private() -> Option<Mapping> {
    Some(Mapping { memory: MmapOptions::new().len(LENGTH).map_anon().ok()?.into(), file_path: None })
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::PermissionsExt, sync::atomic::Ordering::SeqCst};

    use super::*;

    #[test]
    fn mappings_of_a_file_share_their_words_and_remove_it() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("paths");
        let first = map_file(&path).unwrap();
        first.as_ref()[WORD_COUNT - 1].store(7, SeqCst);
        let second = map_file(&path).unwrap();
        drop(first);
        assert!(!path.exists());
        assert_eq!(second.as_ref()[WORD_COUNT - 1].load(SeqCst), 7);
    }

    #[test]
    fn a_link_or_a_file_that_others_can_write_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        let [path, link] = ["paths", "link"].map(|name| directory.path().join(name));
        let _mapping = map_file(&path).unwrap();
        std::os::unix::fs::symlink(&path, &link).unwrap();
        assert!(map_file(&link).is_none());
        fs::set_permissions(&path, PermissionsExt::from_mode(0o622)).unwrap();
        assert!(map_file(&path).is_none());
    }
}
