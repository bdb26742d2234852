//! The Open MPI on the `PATH`, and the parameters that it would give a job.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use btl_verbs::config::{Given, Settings};

pub type Parameters = BTreeMap<String, Given>;

/// The spelling that outranks `mca_base_component_path`, which Open MPI 5 hands to PMIx as well or instead.
pub const COMPONENT_PATH: &str = "opal_mca_base_component_path";
pub const DEFAULT_PATH: &str = "SYSTEM_DEFAULT:USER_DEFAULT";
/// The `source` of a parameter from the command line.
pub const COMMAND_LINE: &str = "command line";

/// The component path, if somebody has set it.
pub fn given_path(parameters: &Parameters) -> Option<&str> {
    let given = parameters.get(COMPONENT_PATH).or(parameters.get("mca_base_component_path"));
    given.map(|given| given.text.as_str())
}

/// `--mca`, for the commands that predict what a job would do.
#[derive(clap::Args)]
pub struct McaOptions {
    /// Set a parameter, as mpirun does
    #[arg(long, num_args = 2, value_names = ["NAME", "VALUE"], allow_hyphen_values = true)]
    mca: Vec<String>,
}

impl McaOptions {
    /// Without an Open MPI there are no files to read, but the devices can still be examined.
    pub fn parameters(&self, host: Option<&OpenMpi>) -> Parameters {
        let mut explicit = Settings::given_in_environment();
        explicit.extend(self.mca.as_chunks().0.iter().map(|[name, text]| on_command_line(name, text)));
        match host {
            Some(host) => host.parameters(explicit),
            None => explicit,
        }
    }
}

pub fn on_command_line(name: &str, text: &str) -> (String, Given) {
    (name.into(), Given { text: text.into(), source: COMMAND_LINE.into() })
}

pub struct OpenMpi {
    pub version: String,
    /// Where its own components are.
    pub components: PathBuf,
    pub library_directory: PathBuf,
    pub configuration: PathBuf,
    /// The strongest first.
    parameter_files: Vec<PathBuf>,
    override_file: PathBuf,
}

impl OpenMpi {
    pub fn find() -> Result<Self> {
        let ask = |arguments: &str| {
            // Loading the components is slow, and a broken one must not hide the installation.
            run_ompi_info(arguments, &[("mca_base_component_disable_dlopen", "1")])
        };
        let facts = ask("--path pkglibdir --path libdir --path sysconfdir --param mca base --level 9")?;
        let fact = |key: &str| {
            let value = facts.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
            value
                .map(|value| value.trim_matches('"'))
                .with_context(|| format!("ompi_info does not show {key}"))
        };
        let file = |name| fact(&format!("mca:mca:base:param:mca_base_{name}:value")).unwrap_or_default();
        let version = ask("--version")?;
        let version = version.split_whitespace().find_map(|word| word.strip_prefix('v'));
        Ok(Self {
            version: version.context("ompi_info shows no version")?.to_owned(),
            components: fact("path:pkglibdir")?.into(),
            library_directory: fact("path:libdir")?.into(),
            configuration: fact("path:sysconfdir")?.into(),
            parameter_files: split_file_list(file("param_files")),
            override_file: file("override_param_file").into(),
        })
    }

    pub fn require_supported(&self) -> Result<()> {
        let supported = ["4.1.", "5.0."].iter().any(|series| self.version.starts_with(series));
        ensure!(supported, "Open MPI {} is on the PATH, but the plugin needs 4.1 or 5.0", self.version);
        Ok(())
    }

    pub fn is_version_5(&self) -> bool {
        self.version.starts_with("5.")
    }

    /// Open MPI 5's mpirun can replace its ranks' default component path with PMIx's. Debian 13's does,
    /// and only the environment and the user's own file outrank that.
    pub fn needs_explicit_path(&self) -> bool {
        self.is_version_5()
    }

    /// What is wrong with the form of its parameter files.
    pub fn flaws(&self) -> impl Iterator<Item = anyhow::Error> {
        let files = self.parameter_files.iter().chain([&self.override_file]);
        files.filter_map(|file| require_plain_text(file, &fs::read(file).ok()?).err())
    }

    /// `explicit` outranks the files, except the one that overrides everything.
    pub fn parameters(&self, explicit: Parameters) -> Parameters {
        let files = match explicit.get("mca_base_param_files").or(explicit.get("mca_param_files")) {
            Some(given) => &split_file_list(&given.text),
            None => &self.parameter_files,
        };
        files.iter().rev().flat_map(|file| read_file(file)).chain(self.add_overrides(explicit)).collect()
    }

    /// The parameters that `run` and `install` must not assign. Open MPI warns of a second value for an override.
    pub fn add_overrides(&self, mut explicit: Parameters) -> Parameters {
        explicit.extend(read_file(&self.override_file));
        explicit
    }
}

pub fn split_file_list(list: &str) -> Vec<PathBuf> {
    list.split([',', ':']).map(PathBuf::from).collect()
}

/// The output of `ompi_info --parsable`, with these parameters set.
pub fn run_ompi_info(arguments: &str, parameters: &[(&str, &str)]) -> Result<String> {
    let output = Command::new("ompi_info")
        .arg("--parsable")
        .args(arguments.split_whitespace())
        .envs(parameters.iter().map(|(name, value)| (format!("OMPI_MCA_{name}"), value)))
        .output()
        .context("cannot run ompi_info; install Open MPI, or put it on the PATH")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "ompi_info failed ({}): {}", output.status, complaint.trim());
    Ok(String::from_utf8_lossy_owned(output.stdout))
}

/// Open MPI skips a file that it cannot read, too.
pub fn read_file(path: &Path) -> Vec<(String, Given)> {
    parse_file(path, &fs::read(path).unwrap_or_default())
}

/// Open MPI's reader knows neither UTF-16 nor carriage returns, and takes the latter as part of a value.
pub fn require_plain_text(path: &Path, bytes: &[u8]) -> Result<()> {
    ensure!(
        !bytes.contains(&0),
        "{path:?} is UTF-16 or binary, which Open MPI cannot read; save it as UTF-8"
    );
    ensure!(
        !bytes.contains(&b'\r'),
        "{path:?} has carriage returns, which Open MPI misreads; save it with Unix line ends"
    );
    Ok(())
}

/// Open MPI complains of a byte-order mark, and reads on.
pub fn without_byte_order_mark(bytes: &[u8]) -> &[u8] {
    bytes.trim_prefix("\u{feff}".as_bytes())
}

pub fn parse_file(path: &Path, bytes: &[u8]) -> Vec<(String, Given)> {
    let text = String::from_utf8_lossy(without_byte_order_mark(bytes));
    let given = |line, text: &str| Given { text: text.into(), source: format!("{}:{line}", path.display()) };
    assignments(&text).into_iter().map(|(line, name, text)| (name.into(), given(line, text))).collect()
}

/// A value runs to the end of its line, so a comment can only start before one.
fn assignments(text: &str) -> Vec<(usize, &str, &str)> {
    let mut found = Vec::new();
    let mut in_comment = false;
    for (number, mut line) in (1..).zip(text.lines().map(str::trim)) {
        if let Some(comment) = if in_comment { Some(line) } else { line.strip_prefix("/*") } {
            let after = comment.split_once("*/").map(|(_, after)| after.trim());
            (line, in_comment) = (after.unwrap_or_default(), after.is_none());
        }
        if line.starts_with('-') {
            let words: Vec<_> = line.split_whitespace().collect();
            let options = words.array_windows().filter(|[option, _, _]| matches!(*option, "-mca" | "--mca"));
            found.extend(options.map(|&[_, name, value]| (number, name, value.trim_matches(['"', '\'']))));
        } else if !line.starts_with('#') && !line.starts_with("//") {
            found.extend(line.split_once('=').map(|(name, value)| (number, name.trim(), value.trim())));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_parameter_file_reads_as_in_open_mpi() {
        let text =
            "# a = 1\n b=2 # 3 \n/* c = 4\nd = 5 */ e = =6\n// f = 7\n--mca g 8 -mca h '9'\n-x H=9\ni =\n";
        assert_eq!(
            assignments(text),
            [(2, "b", "2 # 3"), (4, "e", "=6"), (6, "g", "8"), (6, "h", "9"), (8, "i", "")]
        );
    }
}
