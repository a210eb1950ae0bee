//! Debian 12 with nothing added, as a folder to run commands in and as a cloud image. All of it needs root.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::tools::{self, Run, require};
use crate::{cache, workspace};

const ENTER: &str = include_str!("../debian/enter.sh");
const CLOUD: &str = include_str!("../debian/cloud.sh");
const DISK_BYTES: u64 = 8 << 30;
const SECTOR: u64 = 512;
/// GRUB lies before it.
const PARTITION_START: u64 = 1 << 20;

/// A copy of a bare system, which goes when dropped.
pub struct Root {
    scratch: TempDir,
    /// Folders of the host's, and where they appear.
    pub mounts: Vec<(PathBuf, &'static str)>,
}

impl Root {
    pub fn new() -> Result<Self> {
        ensure!(tools::is_root()?, "this task makes a Debian system in a folder, so it must run as root");
        let bare = cache::entry("debian-12", bootstrap)?;
        let root = Self { scratch: workspace::scratch("debian")?, mounts: Vec::new() };
        require("cp", "coreutils")?.arg("--archive").arg(bare).arg(root.path()).run()?;
        Ok(root)
    }

    /// With what the README asks for and no more: this host's Rust, `gcc` and `git`. The checkout is at /checkout.
    pub fn with_rust() -> Result<Self> {
        let mut root = Self::new()?;
        fs::write(root.path().join("etc/apt/sources.list.d/security.list"), security_source()?)?;
        root.shell("apt-get update -qq && apt-get install -qq gcc git >/dev/null")?.run()?;
        root.shell("git config --global safe.directory '*'")?.run()?;
        root.mounts =
            vec![(crate::library::sysroot()?, "/opt/rust"), (workspace::root().into(), "/checkout")];
        Ok(root)
    }

    pub fn path(&self) -> PathBuf {
        self.scratch.path().join("root")
    }

    pub fn shell(&self, script: &str) -> Result<Command> {
        let mut command = require("unshare", "util-linux")?;
        command.args(["--mount", "--pid", "--kill-child", "bash", "-c", ENTER, "enter"]).arg(self.path());
        for (folder, place) in &self.mounts {
            command.arg(folder).arg(place);
        }
        command.args(["--", "bash", "-c", script]).stdin(Stdio::null());
        Ok(command)
    }
}

/// Debian's installer adds it, and debootstrap does not. LLVM 22 and Linux 6.12 come from there.
fn security_source() -> Result<String> {
    let mut apt = require("apt-get", "apt")?;
    apt.args(["indextargets", "--format", "deb $(REPO_URI) $(RELEASE) main", "Codename: bookworm-security"]);
    let sources = apt.read()?;
    Ok(format!("{}\n", sources.lines().next().context("this host's apt lacks bookworm-security")?))
}

fn bootstrap(folder: &Path) -> Result<()> {
    require("debootstrap", "debootstrap")?.args(["--variant=minbase", "bookworm"]).arg(folder).read()?;
    // Installing a package must not start its service on this host.
    tools::write_executable(&folder.join("usr/sbin/policy-rc.d"), "#!/bin/sh\nexit 101\n")?;
    Ok(fs::write(folder.join("etc/dpkg/dpkg.cfg.d/unsafe-io"), "force-unsafe-io\n")?)
}

/// A raw disk that boots as the distributions' images do: BIOS, GRUB, its own kernel, systemd and cloud-init.
/// It gets no security updates, so its kernel is older than the other guests', as most hosts' are.
pub fn cloud_image() -> Result<PathBuf> {
    let entry = cache::entry(&cache::keyed("debian-image", CLOUD), |folder| {
        let root = Root::new()?;
        root.shell(CLOUD)?.stdout(std::io::stderr()).run()?;
        let path = folder.join("disk");
        let disk = File::create(&path)?;
        disk.set_len(DISK_BYTES)?;
        let mut mkfs = require("mkfs.ext4", "e2fsprogs")?;
        mkfs.args(["-q", "-E", &format!("offset={PARTITION_START}"), "-d"]).arg(root.path()).arg(&path);
        mkfs.arg(format!("{}k", (DISK_BYTES - PARTITION_START) / 1024)).run()?;
        disk.write_all_at(&fs::read(root.path().join("boot/first-sectors"))?, 0)?;
        Ok(disk.write_all_at(&partition_table(), 446)?)
    })?;
    Ok(entry.join("disk"))
}

/// An MBR's four entries, of which the first is a bootable Linux partition, placed by sector number.
fn partition_table() -> Vec<u8> {
    let sectors = [PARTITION_START, DISK_BYTES - PARTITION_START].map(|bytes| (bytes / SECTOR) as u32);
    let mut table = vec![0x80, 0xfe, 0xff, 0xff, 0x83, 0xfe, 0xff, 0xff];
    table.extend(sectors.into_iter().flat_map(u32::to_le_bytes));
    table.resize(4 * 16, 0);
    table
}
