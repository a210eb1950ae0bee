//! The built executables of the suites that run outside cargo.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tools::Run;
use crate::workspace;

pub const BEHAVIOUR: &str = "tests";
pub const VM_ONLY: &str = "vm-tests";

/// Runs each executable, with the filter, whatever became of those before it.
const RUN_ALL: &str = r#"filter=$1 options=$2 status=0; shift 2
for suite; do echo "Running $suite $options"; "$suite" "$filter" $options 2>&1 || status=1; done; exit $status"#;

pub struct Executable {
    pub path: PathBuf,
    pub package_folder: PathBuf,
    /// Otherwise it is a program that tests launch.
    pub is_test: bool,
}

/// Builds the tests of the packages that cargo's `selection` names.
pub fn build(selection: &[&str]) -> Result<Vec<Executable>> {
    let mut cargo = workspace::cargo();
    cargo.args(["test", "--no-run", "--message-format=json-render-diagnostics"]).args(selection);
    let mut executables = Vec::new();
    for line in cargo.read()?.lines() {
        let message: Value = serde_json::from_str(line).context("cargo's output is not JSON")?;
        if let (Some(path), Some(manifest)) =
            (message["executable"].as_str(), message["manifest_path"].as_str())
        {
            let package_folder = Path::new(manifest).with_file_name("");
            let is_test = message["profile"]["test"] == true;
            executables.push(Executable { path: path.into(), package_folder, is_test });
        }
    }
    executables.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(executables)
}

impl Executable {
    pub fn belongs_to(&self, folder: &str) -> bool {
        self.package_folder == workspace::root().join(folder)
    }
}

/// A command line that runs all of `tests`, but for those whose names contain a word of `left_out`.
pub fn command(
    tests: impl IntoIterator<Item = PathBuf>,
    filter: &str,
    left_out: &[&str],
) -> Result<Vec<OsString>> {
    let mut tests = tests.into_iter().map(OsString::from).peekable();
    ensure!(tests.peek().is_some(), "cargo built no test executables");
    let options = Vec::from_iter(left_out.iter().map(|word| format!("--skip {word}"))).join(" ");
    Ok(["sh", "-c", RUN_ALL, "sh", filter, &options].into_iter().map(OsString::from).chain(tests).collect())
}
