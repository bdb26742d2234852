//! `btl-verbs install`: puts the plugin where Open MPI finds it, and takes it out again.

use std::cell::OnceCell;
use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use btl_verbs::config::Settings;

use crate::components::Components;
use crate::installed::{self, PLUGIN, PML_LINK};
use crate::open_mpi::{
    COMPONENT_PATH, DEFAULT_PATH, OpenMpi, Parameters, given_path, parse_file, read_file, require_plain_text,
    without_byte_order_mark,
};
use crate::selection::{compute_assignments, is_assignable, warn_of_hidden_exclusion};

const ALIAS: &str = "mca_btl_openib.so";
const BEGIN: &str = "# BEGIN btl-verbs: `btl-verbs install --remove` takes this block out";
const END: &str = "# END btl-verbs";

/// Put the plugin where the Open MPI on the PATH finds it
#[derive(clap::Args)]
pub struct Arguments {
    /// For you alone, under ~/.openmpi (the default)
    #[arg(long, conflicts_with = "system")]
    user: bool,
    /// For everyone, among Open MPI's own files
    #[arg(long)]
    system: bool,
    /// Also make plain mpirun use it, by adding a marked block to the parameter file
    #[arg(long)]
    default: bool,
    /// Also let `--mca btl openib,self` select it, on Open MPI 5
    #[arg(long)]
    as_openib: bool,
    /// Take out all that was installed
    #[arg(long, conflicts_with_all = ["default", "as_openib"])]
    remove: bool,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let host = OpenMpi::find()?;
    let system_file = host.configuration.join("openmpi-mca-params.conf");
    let (directory, file) = if arguments.system {
        (host.components.clone(), system_file.clone())
    } else {
        let home = std::env::home_dir().context("HOME is not set")?.join(".openmpi");
        (home.join("components"), home.join("mca-params.conf"))
    };
    let [plugin, pml_link, alias] = [PLUGIN, PML_LINK, ALIAS].map(|name| directory.join(name));
    if arguments.remove {
        // With one prefix for both, Open MPI's components are where `make install` puts the original.
        let is_original = installed::plugin()
            .is_ok_and(|own| plugin.canonicalize().is_ok_and(|path| path == own))
            && !plugin.is_symlink();
        let removed = [
            remove_block(&file)?,
            is_our_alias(&alias)? && remove(&alias)?,
            !is_original && remove(&pml_link)?,
            !is_original && remove(&plugin)?,
        ];
        if is_original {
            println!("Kept {plugin:?}, which this command needs; `make uninstall` takes it out.");
        } else if !removed.contains(&true) {
            println!("There is nothing to remove from {directory:?} or {file:?}.");
        }
        return Ok(ExitCode::SUCCESS);
    }

    host.require_supported()?;
    if arguments.as_openib {
        ensure!(
            host.is_version_5(),
            "Open MPI {} has an openib of its own; write verbs in its place",
            host.version
        );
        ensure!(!alias.exists() || is_our_alias(&alias)?, "{alias:?} is somebody else's; move it away first");
        replace(&alias, &fs::read(installed::file("lib/btl-verbs/libbtl_verbs_as_openib.so")?)?)?;
        println!("Wrote {alias:?}.");
    }
    replace(&plugin, &fs::read(installed::plugin()?)?)?;
    println!("Wrote {plugin:?}.");
    replace_with_link(&pml_link).with_context(|| format!("cannot write {pml_link:?}"))?;
    println!("Linked {pml_link:?} to it.");
    let inherited = if arguments.system { Vec::new() } else { read_file(&system_file) };
    set_parameters(&host, &file, inherited.into_iter().collect(), &arguments)?;
    ensure!(
        Components::query(&host, None)?.contains("btl", "verbs"),
        "Open MPI does not load it from there; `btl-verbs doctor` may say why"
    );
    warn_of_hidden_exclusion(&host, &host.add_overrides(Settings::given_in_environment()));
    if arguments.system && host.needs_explicit_path() {
        println!(
            "Some builds of Open MPI 5, Debian 13's among them, take no component path from a system file. There, \
             add to the login profile or the module file:\nexport OMPI_MCA_{COMPONENT_PATH}={DEFAULT_PATH}"
        );
    }
    Ok(ExitCode::SUCCESS)
}

/// Writes the block anew. `current` is what weaker files say.
fn set_parameters(host: &OpenMpi, file: &Path, mut current: Parameters, arguments: &Arguments) -> Result<()> {
    let before = read(file)?;
    let own = without_block(&before).with_context(|| format!("in {file:?}"))?;
    current.extend(parse_file(file, &own));
    let (overrides, cache) = (host.add_overrides(Parameters::new()), OnceCell::new());
    let assignments = compute_assignments(&current, &overrides, host.is_version_5(), || {
        Components::query_once(&cache, host, None)
    })?;
    let selection: String = assignments.iter().map(|(name, value)| format!("{name} = {value}\n")).collect();
    let default = arguments.default || has_selection_block(&before);
    let place = if arguments.system { "SYSTEM_DEFAULT" } else { "USER_DEFAULT" };
    let path = match given_path(&current) {
        Some(path) => Some(format!("{path}:{place}")),
        None => host.needs_explicit_path().then(|| DEFAULT_PATH.to_owned()),
    };
    let path = path.map(|path| format!("{COMPONENT_PATH} = {path}\n"));
    let lines: String = default.then(|| selection.clone()).into_iter().chain(path).collect();
    if !lines.is_empty() {
        require_plain_text(file, &before)?;
        let after = with_block(own.clone(), &lines);
        ensure!(
            parse_file(file, &after).len() > parse_file(file, &own).len(),
            "{file:?} ends within a comment, which would hide the block; close the comment with */"
        );
        replace(file, &after)?;
        print!("Wrote this block to {file:?}:\n{lines}");
    }
    if !default {
        print!("For plain mpirun to use it, repeat this with --default, or add to {file:?}:\n{selection}");
    }
    Ok(())
}

/// A real openib has the same name, and must be left alone.
fn is_our_alias(file: &Path) -> Result<bool> {
    Ok(read(file)?.windows(PLUGIN.len()).any(|bytes| bytes == PLUGIN.as_bytes()))
}

/// At the end, because the last value of a name counts.
fn with_block(mut text: Vec<u8>, lines: &str) -> Vec<u8> {
    text.extend(text.last().is_some_and(|&last| last != b'\n').then_some(b'\n'));
    text.extend(format!("{BEGIN}\n{lines}{END}\n").bytes());
    text
}

/// Whether an earlier `install --default` wrote the block, which then starts with the selection.
fn has_selection_block(text: &[u8]) -> bool {
    let text = String::from_utf8_lossy(text);
    let block = text.split_once(&format!("{BEGIN}\n")).map(|(_, block)| block.as_bytes());
    block.and_then(parse_name).is_some_and(is_assignable)
}

/// The name in a leading `name = value`.
fn parse_name(text: &[u8]) -> Option<&str> {
    Some(text.utf8_chunks().next()?.valid().split_once(" =")?.0)
}

/// Lines that somebody has put inside the block stay.
fn without_block(text: &[u8]) -> Result<Vec<u8>> {
    let mut kept = Vec::new();
    let mut inside = false;
    for line in text.split_inclusive(|&byte| byte == b'\n') {
        match without_byte_order_mark(line).trim_ascii_end() {
            mark if mark == BEGIN.as_bytes() => inside = true,
            mark if mark == END.as_bytes() => inside = false,
            line if inside
                && parse_name(line).is_some_and(|name| name == COMPONENT_PATH || is_assignable(name)) => {}
            _ => kept.extend(line),
        }
    }
    ensure!(!inside, "the line {END:?} is missing; take the block out by hand");
    Ok(kept)
}

fn remove_block(file: &Path) -> Result<bool> {
    let before = read(file)?;
    let after = without_block(&before).with_context(|| format!("in {file:?}"))?;
    if after == before {
        return Ok(false);
    }
    if after.is_empty() && !file.is_symlink() {
        return remove(file);
    }
    replace(file, &after)?;
    println!("Took the block out of {file:?}.");
    Ok(true)
}

fn read(file: &Path) -> Result<Vec<u8>> {
    match fs::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        result => result.with_context(|| format!("cannot read {file:?}")),
    }
}

fn remove(file: &Path) -> Result<bool> {
    match fs::remove_file(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        result => result.with_context(|| format!("cannot remove {file:?}"))?,
    }
    println!("Removed {file:?}.");
    Ok(true)
}

/// By renaming, so that a running job keeps the plugin that it has mapped, and a full disk loses nothing.
fn replace(file: &Path, contents: &[u8]) -> Result<()> {
    let write = |file: PathBuf| -> Result<()> {
        let directory = file.parent().context("it has no directory")?;
        fs::create_dir_all(directory)?;
        let mut new = tempfile::NamedTempFile::new_in(directory)?;
        new.write_all(contents)?;
        let old = fs::metadata(&file).ok();
        if let Some(old) = &old {
            // Only root may give a file away, and only root's edit would lock its owner out.
            let _ = fchown(&new, Some(old.uid()), Some(old.gid()));
        }
        let permissions = old.map_or(Permissions::from_mode(0o644), |old| old.permissions());
        new.as_file().set_permissions(permissions)?;
        new.as_file().sync_all()?;
        Ok(new.persist(file).map(drop)?)
    };
    write(file.canonicalize().unwrap_or_else(|_| file.into()))
        .with_context(|| format!("cannot write {file:?}"))
}

/// By renaming, so that ranks that are starting agree on their PML. The link is relative, to survive a move.
fn replace_with_link(file: &Path) -> Result<()> {
    let directory = file.parent().context("it has no directory")?;
    Ok(tempfile::Builder::new().make_in(directory, |path| symlink(PLUGIN, path))?.persist(file)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_block_comes_out_and_the_users_lines_stay() {
        let own = b"# caf\xe9\r\npml = ucx\n";
        let text =
            with_block(own.to_vec(), "pml = ^ucx\npml_verbs_priority = 60\nosc = \nosc_ucx_priority = 15\n");
        assert!(has_selection_block(&text) && !has_selection_block(own));
        assert_eq!(without_block(&text).unwrap(), own);

        let edited = with_block(b"a = 1".to_vec(), "pml = ob1\nb = 2\n");
        assert_eq!(
            without_block(&[&edited[..], b"btl = self"].concat()).unwrap(),
            b"a = 1\nb = 2\nbtl = self"
        );
        let saved_on_windows = format!("\u{feff}{BEGIN}\r\npml = ob1\r\n{END}\r\na = 1\r\n");
        assert_eq!(without_block(saved_on_windows.as_bytes()).unwrap(), b"a = 1\r\n");
        assert!(without_block(format!("{BEGIN}\npml = ucx\n").as_bytes()).is_err());
    }
}
