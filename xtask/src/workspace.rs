//! Where the checkout is, and building in it.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::tools::{Run, require};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the checkout")
}

pub fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Acceptance data, which lies beside the checkout if it is there at all.
pub fn shared() -> PathBuf {
    root().with_file_name("shared")
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    // `cargo run` describes xtask in these. Build scripts that watch them would rerun on every switch
    // between a task and a plain `cargo build`.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|n| n.starts_with("CARGO_PKG_") || n.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    cargo
}

pub fn git() -> Result<Command> {
    let mut git = require("git", "git")?;
    git.current_dir(root());
    Ok(git)
}

/// Not under /tmp, which a run has to itself.
pub fn scratch(purpose: &str) -> Result<TempDir> {
    Ok(tempfile::Builder::new().prefix(&format!("varek-{purpose}-")).tempdir_in("/var/tmp")?)
}

pub fn release_varek() -> PathBuf {
    target().join("release/varek")
}

pub fn build_release_varek() -> Result<PathBuf> {
    cargo().args(["build", "--quiet", "--release", "--package", "varek"]).run()?;
    Ok(release_varek())
}
