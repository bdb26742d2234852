//! Lays out the command and the library as they are installed, and builds `c-tests/verbs`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use serde_json::{Deserializer, Value};

pub static SOURCES: LazyLock<PathBuf> = LazyLock::new(|| {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../c-tests/verbs").canonicalize().unwrap()
});

/// Holds `btl-verbs`, the library, and the programs of `c-tests/verbs`.
pub static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(env!("CARGO_CRATE_NAME"));
    fs::create_dir_all(&directory).unwrap();
    for file in [Path::new(env!("CARGO_BIN_EXE_btl-verbs")), &build_library()] {
        let link = directory.join(file.file_name().unwrap());
        let _ = fs::remove_file(&link);
        fs::hard_link(file, link).unwrap();
    }
    let mut make = Command::new("make");
    make.arg("-s").arg(format!("OUT={}", directory.display())).env_remove("MAKEFLAGS");
    assert!(make.current_dir(&*SOURCES).status().unwrap().success());
    directory
});

/// A test cannot depend on a `cdylib`, so it asks Cargo to build it and to say where it is.
fn build_library() -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--locked",
        "--package=btl-verbs-soft-adapter",
        "--message-format=json-render-diagnostics",
    ]);
    let built = cargo.args((!cfg!(debug_assertions)).then_some("--release")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    let mut messages = Deserializer::from_slice(&built.stdout).into_iter::<Value>().map(Result::unwrap);
    let library = messages.find(|message| message["target"]["name"] == "btl_verbs_soft").unwrap();
    library["filenames"][0].as_str().unwrap().into()
}

pub fn source(name: &str) -> String {
    SOURCES.join(name).display().to_string()
}

/// Holds what `conformance` printed against what a kernel device once answered.
pub fn assert_answers(file: &str, printed: &str) {
    let recorded = fs::read_to_string(source(file)).unwrap();
    for (line, (recorded, printed)) in recorded.lines().zip(printed.lines()).enumerate() {
        assert_eq!(printed, recorded, "at line {} of {file}", line + 1);
    }
    assert_eq!(printed.lines().count(), recorded.lines().count(), "{printed}");
}
