//! Rust's standard library, for targets that the toolchain lacks.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::cache;
use crate::tools::{self, Run};

const LIBRARY_IN_SYSROOT: &str = "lib/rustlib/src/rust/library";

pub fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").args(["--print", "sysroot"]).read()?.trim_end().into())
}

pub fn build_from_source(cargo: &mut Command, source: &Path, crates: &str) {
    cargo.arg(format!("-Zbuild-std={crates}"));
    cargo.env("RUSTC_BOOTSTRAP", "1").env("__CARGO_TESTS_ONLY_SRC_ROOT", source);
}

/// Rustup's if it has or can get them, or else conda-forge's.
pub fn source() -> Result<PathBuf> {
    let from_rustup = sysroot()?.join(LIBRARY_IN_SYSROOT);
    if from_rustup.exists() {
        return Ok(from_rustup);
    }
    let banner = Command::new("rustc").arg("--version").read()?;
    let version = banner.split_whitespace().nth(1).context("rustc printed no version")?;
    let name = format!("rust-src-{version}");
    if !cache::root()?.join(&name).exists() {
        let added = Command::new("rustup").args(["component", "add", "rust-src"]).stderr(Stdio::null()).run();
        if added.is_ok() && from_rustup.exists() {
            return Ok(from_rustup);
        }
    }
    let entry = cache::entry(&name, |folder| {
        let micromamba = tools::find("micromamba")
            .context("run `rustup component add rust-src`, or install micromamba to have it fetched")?;
        Command::new(micromamba)
            .args(["create", "--quiet", "--yes", "--no-deps", "--always-copy", "--channel", "conda-forge"])
            .arg("--prefix")
            .arg(folder.join("env"))
            .arg(format!("rust-src={version}"))
            .run()
    })?;
    Ok(entry.join("env").join(LIBRARY_IN_SYSROOT))
}
