//! Using each way of installing, where no checkout is near and no BPF tool is installed.

use std::path::PathBuf;
use std::{fs, io};

use anyhow::Result;

use super::Built;
use crate::debian::{self, Root};
use crate::tools::{Run, require};
use crate::vm::{Job, Machine, System};
use crate::workspace;

const CARGO_INSTALL: &str = "cargo install --quiet --locked --git file:///checkout varek \
    --root /install --target-dir /install/target --force";

pub fn main(built: &Built) -> Result<u8> {
    let mut lintian = require("lintian", "lintian")?;
    lintian.args(["--allow-root", "--fail-on", "error,warning"]).arg(&built.deb).run()?;
    require("rpmkeys", "rpm")?.args(["--checksig", "--nosignature"]).arg(&built.rpm).run()?;

    let script = workspace::root().join("xtask/guest/verify.sh");
    let files = [script, built.archive.clone(), built.deb.clone(), built.rpm.clone(), install_from_git()?];
    let command = ["bash".into()].into_iter().chain(files.map(PathBuf::into_os_string)).collect();
    let machine = Machine::new(System::Image { name: "image", disk: debian::cloud_image()? });
    machine.run(&Job::new(command, "/".into()), &mut io::stdout(), &mut io::stderr())
}

/// The last commit, built by a system that has only Rust, `gcc` and `git`.
fn install_from_git() -> Result<PathBuf> {
    let folder = workspace::target().join("install");
    fs::create_dir_all(&folder)?;
    let mut root = Root::with_rust()?;
    root.mounts.push((folder.clone(), "/install"));
    root.shell(CARGO_INSTALL)?.run()?;
    Ok(folder.join("bin/varek"))
}
