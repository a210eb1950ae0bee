//! `cargo xtask build-ebpf`: the same bytes from any checkout folder.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::tools::{self, Run};
use crate::{library, workspace};

const TARGET: &str = "bpfel-unknown-none";
const COMMITTED: &str = "varek-userspace/daemon/bpf/varek.bpf.o";
const WRAPPER_MARK: &str = "XTASK_WRAPS_RUSTC";
const INSTALL_LINKER: &str = "sudo apt-get install llvm-22-dev && PATH=/usr/lib/llvm-22/bin:$PATH \
    cargo install bpf-linker@0.13.0 --locked --no-default-features --features llvm-22";

#[derive(clap::Args)]
pub struct Args {
    /// Write nothing, and fail if the committed object differs from a fresh build
    #[arg(long, conflicts_with = "debug")]
    check: bool,
    /// Build with logging, into target/varek-debug.bpf.o
    #[arg(long)]
    debug: bool,
    /// Run clippy on the programs, with and without logging, in place of building them
    #[arg(long, conflicts_with_all = ["check", "debug"])]
    clippy: bool,
}

pub fn main(args: &Args) -> Result<u8> {
    let committed = workspace::root().join(COMMITTED);
    if args.clippy {
        for features in ["", "log"] {
            cargo("clippy", features)?.args(["--", "-D", "warnings"]).run()?;
        }
    } else if args.debug {
        build_debug()?;
    } else if !args.check {
        write_if_changed(&committed, &build("")?)?;
    } else if fs::read(&committed).ok() != Some(build("")?) {
        eprintln!(
            "xtask: {COMMITTED} is not what its sources give; run `cargo xtask build-ebpf` and commit it"
        );
        return Ok(1);
    }
    Ok(0)
}

pub fn build_debug() -> Result<PathBuf> {
    let object = workspace::target().join("varek-debug.bpf.o");
    write_if_changed(&object, &build("log")?)?;
    Ok(object)
}

/// An untouched file spares the daemon a rebuild.
fn write_if_changed(path: &Path, object: &[u8]) -> Result<()> {
    if fs::read(path).ok().as_deref() != Some(object) {
        fs::create_dir_all(path.parent().context("the object has no folder")?)?;
        fs::write(path, object).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

fn crate_folder() -> PathBuf {
    workspace::root().join("varek-ebpf")
}

/// The object, with BTF and without DWARF.
fn build(features: &str) -> Result<Vec<u8>> {
    tools::find("bpf-linker").with_context(|| format!("`bpf-linker` is missing: {INSTALL_LINKER}"))?;
    let mut objcopy = tools::require("llvm-objcopy-22", "llvm-22")?;
    let target = crate_folder().join("target");
    fs::create_dir_all(&target)?;
    // Builds with and without logging leave their result under one name.
    let lock = fs::File::create(target.join("xtask.lock"))?;
    lock.lock()?;
    cargo("build", features)?.run()?;
    let stripped = target.join("stripped.o");
    objcopy.arg("--strip-debug").arg(target.join(TARGET).join("release/varek-ebpf")).arg(&stripped).run()?;
    Ok(fs::read(stripped)?)
}

fn cargo(subcommand: &str, features: &str) -> Result<Command> {
    let library = library::source()?;
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home =
        cargo_home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("HOME is not set")?;
    let remap = |from: &Path, to: &str| format!("--remap-path-prefix={}={to}", from.display());
    let mut flags = vec![
        "-Cdebuginfo=2".to_owned(),
        "-Clink-arg=--btf".to_owned(),
        "-Ctarget-cpu=v3".to_owned(),
        // Still leads to our sources from the crate's folder, so the verifier's log can quote them.
        remap(workspace::root(), ".."),
        remap(&library, "/rust/library"),
    ];
    // A mirror's folder has another name, which must not show either.
    for registry in fs::read_dir(cargo_home.join("registry/src")).into_iter().flatten() {
        flags.push(remap(&registry?.path(), "/crates"));
    }
    let mut cargo = workspace::cargo();
    cargo
        .current_dir(crate_folder())
        .args([subcommand, "--release", "--target", TARGET, "--bin", "varek-ebpf"])
        .args(["--target-dir", "target", "--features", features])
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env("CARGO_INCREMENTAL", "0")
        .env("RUSTC_WRAPPER", env::current_exe()?)
        .env(WRAPPER_MARK, "1");
    library::build_from_source(&mut cargo, &library, "core");
    Ok(cargo)
}

pub fn called_as_rustc() -> bool {
    env::var_os(WRAPPER_MARK).is_some()
}

/// Cargo hashes the absolute path of a crate outside the workspace into `-C metadata`, which reaches symbol
/// names and their order. This puts the crate's name and version in its place.
pub fn wrap_rustc() -> Result<u8> {
    let mut args: Vec<OsString> = env::args_os().skip(1).collect();
    if args.iter().any(|arg| arg == TARGET) {
        let package = ["CARGO_PKG_NAME", "CARGO_PKG_VERSION"].map(|name| env::var(name).unwrap_or_default());
        for arg in args.iter_mut().filter(|arg| arg.as_encoded_bytes().starts_with(b"metadata=")) {
            *arg = format!("metadata={}", package.join("-")).into();
        }
    }
    let (rustc, args) = args.split_first().context("cargo named no compiler")?;
    Err(Command::new(rustc).args(args).exec()).context("cannot start rustc")
}
