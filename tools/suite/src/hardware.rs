//! `make hardware`: the cases and the benchmark on real adapters, and one file that describes the run.

use std::io::{BufRead, BufReader, pipe};
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs};

use anyhow::{Context, Result};

use crate::job::checkout;
use crate::redaction::Redactor;
use crate::target::{Installation, Place};

/// Run by `mpirun`, so that it shows the limits that a rank gets. It prints no environment variable.
const DESCRIBE_HOST: &str = r#"export PATH="$0/bin:$PATH" NO_COLOR=1
for command in hostname 'uname -srm' 'grep PRETTY_NAME /etc/os-release' 'grep -m1 ^model.name /proc/cpuinfo' nproc \
    'ulimit -l' 'pgrep -c iwpmd' 'btl-verbs --version' 'ibv_devinfo -v' 'btl-verbs info' 'btl-verbs doctor'; do
    echo "\$ $command"
    $command 2>&1
done
echo '$ rdma-core'
ldd "$0/bin/btl-verbs" | awk '/libibverbs/ { print $3 }' | xargs -r readlink -f"#;
const HOST_TIMEOUT_SECONDS: &str = "300";

#[derive(clap::Args)]
pub struct Options {
    /// The machines, which see the checkout at the same path
    #[arg(long, value_name = "A,B", value_delimiter = ',', required = true)]
    hosts: Vec<String>,
    /// The PMLs to run the MPI cases under, one after the other
    #[arg(long, default_value = "verbs,ob1", value_parser = ["verbs,ob1", "verbs", "ob1"])]
    pml: String,
    /// [default: target/hardware-report.md]
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Leave out the benchmark
    #[arg(long)]
    no_benchmark: bool,
    /// Run only the cases whose names contain one of these
    filter: Vec<String>,
}

struct Report {
    path: PathBuf,
    text: String,
    redactor: Redactor,
}

impl Report {
    /// The file is written after each section, so an interrupted run leaves what it has found.
    fn add_section(&mut self, title: &str, output: &str) -> Result<()> {
        self.text += &format!("\n## {title}\n\n````\n{}\n````\n", output.trim_end());
        fs::write(&self.path, self.redactor.redact(&self.text))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Returns whether it succeeded, and its output and errors, which are also printed as they come.
fn capture_output(mut command: Command) -> Result<(bool, String)> {
    let (reader, writer) = pipe()?;
    let spawned = command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn();
    let program = command.get_program().display().to_string();
    // It holds the pipe's other end.
    drop(command);
    let mut child = match spawned {
        Ok(child) => child,
        Err(error) => return Ok((false, format!("cannot run {program}: {error}"))),
    };
    let mut output = String::new();
    for line in BufReader::new(reader).split(b'\n') {
        let line = String::from_utf8_lossy_owned(line?);
        println!("{line}");
        output.extend([&line, "\n"]);
    }
    Ok((child.wait()?.success(), output))
}

pub fn run(Options { hosts, pml, report, no_benchmark, filter }: Options) -> Result<ExitCode> {
    let checkout = checkout()?;
    let mut report = Report {
        path: report.unwrap_or_else(|| checkout.join("target/hardware-report.md")),
        text: "# btl-verbs hardware report\n\nHost names, addresses, GUIDs and the user's name and directories are \
               replaced by placeholders.\n"
            .to_owned(),
        redactor: Redactor::new(&checkout, &hosts),
    };

    let mut versions = Command::new("sh");
    versions.args(["-c", "date -u +%F; git describe --always --dirty; rustc --version; ompi_info --version"]);
    versions.current_dir(&checkout);
    report.add_section("Versions", &capture_output(versions)?.1)?;

    let mpirun = Installation::of(None)?.program("mpirun");
    for (index, host) in hosts.iter().enumerate() {
        let mut command = Command::new("timeout");
        command.args([
            "--kill-after=10",
            HOST_TIMEOUT_SECONDS,
            &mpirun,
            "--allow-run-as-root",
            "--bind-to",
            "none",
        ]);
        command.args(["-H", host, "-n", "1", "sh", "-c", DESCRIBE_HOST]).arg(checkout.join("target/stage"));
        let (_, output) = capture_output(command)?;
        // Messages have the name that the host gives itself.
        if let Some(name) = output.lines().skip_while(|&line| line != "$ hostname").nth(1) {
            report.redactor.add_host(name, index + 1);
        }
        report.add_section(host, &output)?;
    }

    let place = Place::Hosts(hosts).to_string();
    let mut run_suite = |title, action: &[&str], names: &[String]| -> Result<bool> {
        let mut command = Command::new(env::current_exe()?);
        command.args(action).args(["--on", &place]).args(names);
        let (is_success, output) = capture_output(command)?;
        report.add_section(title, &output).map(|()| is_success)
    };
    let is_success = run_suite("Cases", &["--pml", &pml], &filter)?
        & (no_benchmark || run_suite("Benchmark", &["bench"], &[])?);
    println!("\nThe report is in {}. Read it, and attach it to a bug report.", report.path.display());
    Ok(ExitCode::from(u8::from(!is_success)))
}
