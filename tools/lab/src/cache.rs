//! Directories that are made on first use and then never change.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// `${XDG_CACHE_HOME:-~/.cache}/btl-verbs`, created if absent.
pub fn directory() -> Result<PathBuf> {
    let base = match env::var_os("XDG_CACHE_HOME").filter(|value| !value.is_empty()) {
        Some(base) => PathBuf::from(base),
        None => env::home_dir().context("set HOME or XDG_CACHE_HOME")?.join(".cache"),
    };
    let directory = base.join("btl-verbs");
    fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory.canonicalize()?)
}

/// Waits for the lock called `name`, which is held until the file is dropped.
pub fn lock(name: &str) -> Result<File> {
    let file = File::create(directory()?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// Returns the entry `name`, after having `make` fill it if it is absent or was made to another `recipe`.
pub fn entry(name: &str, recipe: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    entry_in(&directory()?, name, recipe, make)
}

fn entry_in(
    cache: &Path,
    name: &str,
    recipe: &str,
    make: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    // Checkouts with different recipes share the cache, so neither may replace the other's entry.
    let name = format!("{name}-{:08x}", crc32fast::hash(recipe.as_bytes()));
    let path = cache.join(&name);
    // Entries are made in place, because some record their own path; the stamp marks them whole.
    let stamp = cache.join(format!("{name}.done"));
    let lock = File::create(cache.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !(stamp.exists() && path.exists()) {
        eprintln!("Preparing {} (once)", path.display());
        if stamp.exists() {
            fs::remove_file(&stamp)?;
        }
        if path.exists() {
            fs::remove_dir_all(&path)
                .with_context(|| format!("remove the unfinished {} and try again", path.display()))?;
        }
        fs::create_dir(&path)?;
        make(&path).with_context(|| format!("cannot prepare {}", path.display()))?;
        fs::write(stamp, recipe)?;
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn racing_users_make_an_entry_once() {
        let cache = tempfile::tempdir().unwrap();
        let made = AtomicUsize::new(0);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let path = entry_in(cache.path(), "entry", "recipe", |path| {
                        made.fetch_add(1, Ordering::Relaxed);
                        Ok(fs::write(path.join("file"), "")?)
                    });
                    assert!(path.unwrap().join("file").exists());
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn an_unfinished_entry_is_made_afresh() {
        let cache = tempfile::tempdir().unwrap();
        let interrupted = entry_in(cache.path(), "entry", "recipe", |path| {
            fs::write(path.join("half"), "")?;
            anyhow::bail!("interrupted")
        });
        assert!(interrupted.is_err());
        let path = entry_in(cache.path(), "entry", "recipe", |_| Ok(())).unwrap();
        assert!(!path.join("half").exists());
    }
}
