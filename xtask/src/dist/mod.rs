//! `cargo xtask dist`: the archive with the static binary, the .deb and the .rpm.

mod licences;
mod packages;
mod tree;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use self::packages::Release;
use crate::tools::{self, Run, require};
use crate::workspace;

/// Rocky 9's and Amazon Linux 2023's.
const OLDEST_GLIBC: [u32; 2] = [2, 34];

#[derive(clap::Args)]
pub struct Args {
    /// Then lint the packages, and use each of them and `cargo install --git` in a VM. Needs root
    #[arg(long)]
    verify: bool,
}

pub struct Built {
    archive: PathBuf,
    deb: PathBuf,
    rpm: PathBuf,
}

pub fn main(args: &Args) -> Result<u8> {
    ensure!(
        cfg!(target_arch = "x86_64"),
        "packages are made for x86-64 only; elsewhere, use `cargo install`"
    );
    // Before the long builds.
    require("rpmbuild", "rpm")?;
    let release = Release::of_checkout()?;
    let scratch = workspace::scratch("dist")?;
    let scratch = scratch.path();

    // The packages' binary is dynamic, so that it knows users from LDAP and gets the host's fixes to glibc.
    let dynamic = build(&[], &scratch.join("dynamic"))?;
    let needed = newest_glibc(&require("objdump", "binutils")?.arg("-p").arg(&dynamic).read()?);
    ensure!(needed <= Some(OLDEST_GLIBC), "this binary would not start on Rocky 9: build it on Debian 12");
    // Only the last crate needs the flag, so the two share every other.
    let fixed = build(&["-Ctarget-feature=+crt-static"], &scratch.join("static"))?;

    let out = workspace::target().join("packages");
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    fs::create_dir_all(&out)?;
    let licences = licences::gather()?;
    let built = Built {
        archive: release.archive(&fixed, &licences, &out)?,
        deb: release.deb(&dynamic, &licences, &out)?,
        rpm: release.rpm(&dynamic, &licences, &out)?,
    };
    let bare = out.join("varek");
    fs::copy(fixed, &bare)?;
    let mut sums = String::new();
    for file in [&bare, &built.archive, &built.deb, &built.rpm] {
        let name = file.file_name().context("a package has no name")?;
        sums += &format!("{}  {}\n", tools::sha256(file)?, name.display());
        println!("{}", file.display());
    }
    fs::write(out.join("SHA256SUMS"), sums)?;
    if args.verify { verify::main(&built) } else { Ok(0) }
}

fn build(flags: &[&str], copy: &Path) -> Result<PathBuf> {
    let mut cargo = workspace::cargo();
    cargo.args(["rustc", "--locked", "--profile", "dist", "--package", "varek", "--bin", "varek", "--"]);
    cargo.args(flags).run()?;
    fs::copy(workspace::target().join("dist/varek"), copy)?;
    Ok(copy.to_owned())
}

/// From `objdump -p`.
fn newest_glibc(headers: &str) -> Option<[u32; 2]> {
    let version = |word: &str| {
        let mut numbers = word.strip_prefix("GLIBC_")?.split('.').map(|number| number.parse().ok());
        Some([numbers.next()??, numbers.next()??])
    };
    headers.split_whitespace().filter_map(version).max()
}

#[cfg(test)]
mod tests {
    #[test]
    fn glibc_versions_are_compared_by_number() {
        let headers = "0x0b792650 0x00 08 GCC_3.0\n0x09691a75 0x00 02 GLIBC_2.2.5\n\
            0x069691b9 0x00 03 GLIBC_2.39\n0x0d696919 0x00 04 GLIBC_2.9\n";
        assert_eq!(super::newest_glibc(headers), Some([2, 39]));
    }
}
