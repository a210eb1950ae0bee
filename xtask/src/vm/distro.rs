//! Other distributions' cloud images: fetched, checked, and given the programs that the suite runs.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{Job, Machine, System};
use crate::cache;
use crate::tools::{self, Run, require};

/// Both images come with curl and Python. Feature 141 is `cmpxchg16b`, which qemu 7.2 gets wrong.
const INSTALL_TOOLS: &str = "dnf --assumeyes --quiet --setopt=install_weak_deps=False install \
    diffutils findutils gcc git-core grubby gzip iproute make openssl procps-ng runc tar util-linux \
    && grubby --update-kernel=ALL --args=clearcpuid=141 && sync";

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Distro {
    Rocky9,
    Al2023,
}

/// Where a distribution publishes its newest image.
struct Source {
    folder: &'static str,
    checksums: &'static str,
    /// How the image's name ends. Amazon's holds a date, which only the checksums tell.
    suffix: &'static str,
}

impl Distro {
    pub fn name(self) -> &'static str {
        match self {
            Self::Rocky9 => "rocky9",
            Self::Al2023 => "al2023",
        }
    }

    fn source(self) -> Source {
        match self {
            Self::Rocky9 => Source {
                folder: "https://dl.rockylinux.org/pub/rocky/9/images/x86_64",
                checksums: "CHECKSUM",
                suffix: "Rocky-9-GenericCloud-Base.latest.x86_64.qcow2",
            },
            Self::Al2023 => Source {
                folder: "https://cdn.amazonlinux.com/al2023/os-images/latest/kvm",
                checksums: "SHA256SUMS",
                suffix: "-x86_64.xfs.gpt.qcow2",
            },
        }
    }

    /// A copy of `file`, or else a download, with the tools installed. Only that boot has a network.
    pub fn disk(self, file: Option<PathBuf>) -> Result<PathBuf> {
        let modified = file.as_ref().map(|file| fs::metadata(file)?.modified()).transpose()?;
        let entry = cache::entry(&cache::keyed(self.name(), (&file, modified, INSTALL_TOOLS)), |folder| {
            let disk = folder.join("disk");
            match &file {
                Some(file) => {
                    let mut copy = require("cp", "coreutils")?;
                    copy.args(["--sparse=always", "--no-preserve=mode"]).arg(file).arg(&disk).run()?;
                }
                None => download(self.source().folder, &self.source(), &disk)?,
            }
            let machine =
                Machine { provisions: true, ..Machine::new(System::Image { name: self.name(), disk }) };
            let job = Job::new(["sh", "-c", INSTALL_TOOLS].map(Into::into).into(), "/".into());
            let status = machine.run(&job, &mut io::stderr(), &mut io::stderr())?;
            ensure!(status == 0, "dnf failed in the guest. --image without --distro boots a disk as it is");
            Ok(())
        })?;
        Ok(entry.join("disk"))
    }
}

fn download(folder: &str, source: &Source, disk: &Path) -> Result<()> {
    let fetch = |name: &str| {
        let mut curl = require("curl", "curl")?;
        curl.args(["--fail", "--silent", "--show-error", "--location", "--proto-redir", "=https"]);
        curl.args(["--retry", "3"]).arg(format!("{folder}/{name}"));
        anyhow::Ok(curl)
    };
    let checksums = fetch(source.checksums)?.read().context("--image FILE takes a copy that you have")?;
    let (name, expected) = listed(&checksums, source.suffix)
        .with_context(|| format!("{folder}/{} lists no *{}", source.checksums, source.suffix))?;
    fetch(name)?.arg("--output").arg(disk).run()?;
    let found = tools::sha256(disk)?;
    ensure!(found == expected, "{name} has SHA-256 {found}, but {} says {expected}", source.checksums);
    Ok(())
}

/// A name and its digest, from lines in BSD's form or in `sha256sum`'s.
fn listed<'a>(checksums: &'a str, suffix: &str) -> Option<(&'a str, &'a str)> {
    let entry = |line: &'a str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["SHA256", name, "=", digest] => Some((name.strip_prefix('(')?.strip_suffix(')')?, digest)),
        [digest, name] if digest.len() == 64 => Some((name.trim_start_matches('*'), digest)),
        _ => None,
    };
    checksums.lines().filter_map(entry).find(|(name, _)| name.ends_with(suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHA256_OF_ABC: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

    #[test]
    fn an_image_is_found_by_its_checksum_line_and_must_match_it() {
        let rocky = "Rocky-9-GenericCloud-Base.latest.x86_64.qcow2";
        let amazon = "al2023-kvm-2023.6.20250303.0-kernel-6.1-x86_64.xfs.gpt.qcow2";
        let other = format!("SHA256 (Rocky-9-EC2-Base.latest.x86_64.qcow2) = {}", "0".repeat(64));
        for (distro, name, checksums) in [
            (
                Distro::Rocky9,
                rocky,
                format!("{other}\n# {rocky}: 3 bytes\nSHA256 ({rocky}) = {SHA256_OF_ABC}\n"),
            ),
            (Distro::Al2023, amazon, format!("{SHA256_OF_ABC}  {amazon}\n")),
        ] {
            let (site, source) = (tempfile::tempdir().unwrap(), distro.source());
            let disk = site.path().join("disk");
            let fetch = |image: &str, checksums: &str| {
                fs::write(site.path().join(name), image).unwrap();
                fs::write(site.path().join(source.checksums), checksums).unwrap();
                download(&format!("file://{}", site.path().display()), &source, &disk)
                    .map_err(|e| e.to_string())
            };
            assert_eq!(fetch("abc", &checksums), Ok(()));
            assert_eq!(fs::read(&disk).unwrap(), b"abc");
            assert!(fetch("abd", &checksums).unwrap_err().contains("has SHA-256"));
            assert!(fetch("abc", &other).unwrap_err().contains("lists no"));
        }
    }
}
