//! MPICH's test suite, from Debian's source package: builds it for an Open MPI, and turns its test lists into cases.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use btl_verbs_lab::apt::{self, Release};
use btl_verbs_lab::cache;
use btl_verbs_lab::command::output_of;

use crate::case::{Case, SOAK_TIMEOUT_FACTOR, Tier};
use crate::job::Launch;
use crate::target::{Host, Installation, Pml};

/// The start of each case's name.
pub const PREFIX: &str = "mpich";
const DIRECTORIES: [&str; 5] = ["pt2pt", "coll", "comm", "datatype", "threads"];
const EXCLUSIONS: &str = include_str!("../mpich-exclusions.txt");
/// That of MPICH's `runtests`.
const DEFAULT_TIMEOUT_SECONDS: u64 = 180;

/// Programs that need functions which this Open MPI lacks do not build. Their cases fail unless they are excluded.
const BUILD_SCRIPT: &str = r#"set -e
cp -a "$1/test/mpi/." .
shift
./configure CC=mpicc MPICC=mpicc MPIEXEC=mpirun CFLAGS=-O0 --enable-strictmpi --enable-large-tests --disable-fortran \
    --disable-cxx --disable-shared --disable-dependency-tracking --without-cuda --without-hip --without-ze
make -j2 -C dtpools
make -j2 -C util
for directory; do make -j2 --keep-going -C "$directory" >"$directory/build.log" 2>&1 || true; done"#;

/// One line of a test list, without the `env=` settings, which are MPICH's own parameters.
#[derive(Clone, Debug, PartialEq)]
struct Entry {
    /// The program's path under `test/mpi`.
    program: String,
    ranks: usize,
    arguments: Vec<String>,
    timeout_seconds: u64,
    memory_gib: f64,
}

fn build_tests(installation: &Installation) -> Result<PathBuf> {
    let source = apt::source(Release::Trixie, "mpich")?;
    cache::entry(&format!("mpich-tests-{}", installation.name), BUILD_SCRIPT, |entry| {
        let mut command = installation.command(&["sh", "-c", BUILD_SCRIPT, "sh"].map(String::from));
        command.arg(source).args(DIRECTORIES).env("OMPI_CC", "gcc").env_remove("MAKEFLAGS");
        // Even with --disable-cxx, configure needs a C++ preprocessor, and a root has no g++.
        command.env("CXXCPP", "gcc -E -x c");
        output_of(command.current_dir(entry)).map(drop)
    })
}

fn parse_entry(program: String, fields: &[&str]) -> Result<Entry> {
    let (ranks, options) = fields.split_first().context("it has no number of ranks")?;
    let mut entry = Entry {
        program,
        ranks: ranks.parse()?,
        arguments: Vec::new(),
        timeout_seconds: DEFAULT_TIMEOUT_SECONDS,
        memory_gib: 0.0,
    };
    for option in options {
        match option.split_once('=') {
            Some(("arg", argument)) => entry.arguments.push(argument.to_owned()),
            Some(("timeLimit", seconds)) => entry.timeout_seconds = seconds.parse()?,
            Some(("mem", gib)) => entry.memory_gib = gib.parse()?,
            _ => {}
        }
    }
    Ok(entry)
}

/// Adds the entries of `directory` and of the subdirectories that it lists, each once.
fn read_entries(root: &Path, directory: &str, entries: &mut Vec<Entry>) -> Result<()> {
    let path = root.join(directory).join("testlist");
    let mut text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
    // Only some directories have tests with generated datatypes.
    text += &fs::read_to_string(path.with_extension("dtp")).unwrap_or_default();
    for line in text.lines() {
        let fields: Vec<_> = line.split('#').next().unwrap_or_default().split_whitespace().collect();
        let Some((name, fields)) = fields.split_first() else { continue };
        let name = format!("{directory}/{name}");
        if root.join(&name).is_dir() {
            read_entries(root, &name, entries)?;
            continue;
        }
        let entry = parse_entry(name, fields).with_context(|| format!("{}: {line:?}", path.display()))?;
        if !entries.contains(&entry) {
            entries.push(entry);
        }
    }
    Ok(())
}

/// The programs and case names, without [`PREFIX`], that are left out under `host`.
fn list_exclusions(host: Host) -> HashSet<&'static str> {
    let version = if host.is_version_4() { "4.1" } else { "5.0" };
    let lines = EXCLUSIONS.lines().filter(|line| !line.starts_with('#'));
    let mut exclusions = HashSet::new();
    for mut fields in lines.map(str::split_whitespace) {
        if fields.next().is_some_and(|hosts| hosts == "both" || hosts == version) {
            exclusions.extend(fields);
        }
    }
    exclusions
}

fn read_available_memory_gib() -> Result<f64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let kib = text.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.split_whitespace().next());
    Ok(kib.context("/proc/meminfo lacks MemAvailable")?.parse::<f64>()? / f64::from(1 << 20))
}

fn require_no_errors(_: &Case, directory: &Path) -> Result<String> {
    let output = fs::read_to_string(directory.join("output"))?;
    let has_passed = output.lines().any(|line| line.trim().eq_ignore_ascii_case("No Errors"));
    ensure!(has_passed, "the output lacks \"No Errors\":\n{output}");
    Ok(String::new())
}

fn create_case(name: &str, entry: &Entry, root: &Path) -> Case {
    let mut case = Case::foreign(&format!("{PREFIX}/{name}"), "")
        // Many tests have ranks that exchange nothing.
        .without_statistics()
        .ranks(entry.ranks)
        .limit(entry.timeout_seconds / u64::from(SOAK_TIMEOUT_FACTOR))
        .analyze(require_no_errors)
        .tier(Tier::Soak);
    case.words.push(root.join(&entry.program).display().to_string());
    case.words.extend_from_slice(&entry.arguments);
    if entry.program.starts_with("threads/") {
        // The spawn tests name their own program by a relative path.
        let directory = root.join(&entry.program).with_file_name("");
        case.wrapper = vec!["env".to_owned(), format!("--chdir={}", directory.display())];
        case = case.mca("mpi_yield_when_idle", "1");
    }
    case
}

/// Names are `mpich/DIRECTORY/PROGRAM.N` for a program's N-th entry. Under ob1 the excluded tests are listed too.
pub fn list_cases(launch: &Launch) -> Result<Vec<Case>> {
    let (root, target) = (build_tests(&launch.installation)?, &launch.target);
    let mut entries = Vec::new();
    for directory in DIRECTORIES {
        let count = entries.len();
        read_entries(&root, directory, &mut entries)?;
        ensure!(entries.len() > count, "{} lists no test in {directory}", root.display());
    }
    let exclusions = if target.pml == Pml::Ob1 { HashSet::new() } else { list_exclusions(target.host) };
    let available_gib = read_available_memory_gib()?;
    let (mut cases, mut entry_counts) = (Vec::new(), HashMap::new());
    for entry in &entries {
        let number = entry_counts.entry(&entry.program).and_modify(|count| *count += 1).or_insert(1);
        let name = format!("{}.{number:02}", entry.program);
        if exclusions.contains(&*entry.program) || exclusions.contains(&*name) {
            continue;
        }
        if entry.memory_gib > available_gib {
            eprintln!("NOT TESTED: {PREFIX}/{name}, because it needs {} GiB of memory", entry.memory_gib);
            continue;
        }
        cases.push(create_case(&name, entry, &root).with_target_pml(target.pml));
    }
    Ok(cases)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_recursively_without_repeats() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("a/b")).unwrap();
        for (path, text) in [
            ("a/testlist", "b\n#skipped 2\nfirst 2\nfirst 2 env=X=1\n\n"),
            ("a/testlist.dtp", "first 3 arg=-count=5 timeLimit=9 mem=1.5\n"),
            ("a/b/testlist", "second 1 # a comment\n"),
        ] {
            fs::write(root.path().join(path), text).unwrap();
        }
        let mut entries = Vec::new();
        read_entries(root.path(), "a", &mut entries).unwrap();
        let programs: Vec<_> = entries.iter().map(|entry| (&*entry.program, entry.ranks)).collect();
        assert_eq!(programs, [("a/b/second", 1), ("a/first", 2), ("a/first", 3)]);
        let Entry { arguments, timeout_seconds, memory_gib, .. } = &entries[2];
        assert_eq!((arguments.join(" "), *timeout_seconds, *memory_gib), ("-count=5".to_owned(), 9, 1.5));
    }
}
