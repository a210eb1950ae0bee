//! Fetching and starting qemu.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};

use super::{Machine, kernel};
use crate::cache;
use crate::tools::{self, Run, require};

const PROGRAM: &str = "qemu-system-x86_64";
/// Until its generator is seeded, a kernel takes a slow path for every random number, and `getrandom` waits.
const CPU: &str = "qemu64,+rdrand";
const DISK_BYTES: u64 = 8 << 30;

/// `norandmaps` lets the emulator reuse translated code, which halves the cost of starting a process.
const KERNEL_ARGS: &str = "console=ttyS0 quiet panic=-1 oops=panic preempt=full norandmaps cryptomgr.notests";

/// Ends the guest when dropped.
pub struct Qemu(Child);

impl Qemu {
    pub fn ended(&mut self) -> Result<bool> {
        Ok(self.0.try_wait()?.is_some())
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        // Both fail only if it has gone already.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn start(machine: &Machine, share: &Path) -> Result<Qemu> {
    let boot = kernel::boot_files(machine.kernel)?;
    let disk = cache::entry("disk", format_disk)?.join("ext4");
    // In qemu's options a comma is written twice.
    let escape = |path: &Path| path.display().to_string().replace(',', ",,");
    let mut qemu = command()?;
    qemu.args(["-accel", "tcg", "-cpu", CPU, "-nodefaults", "-no-user-config", "-no-reboot"])
        .args(["-nic", "none", "-display", "none", "-serial", "stdio"])
        .args(["-smp", &machine.smp.to_string(), "-m", &machine.memory.to_string()])
        .arg("-kernel")
        .arg(boot.join("vmlinux"))
        .arg("-initrd")
        .arg(boot.join("initramfs"))
        .args(["-append", &format!("{KERNEL_ARGS} {}", machine.append)])
        .args(["-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"])
        .args(["-virtfs", &format!("local,path={},mount_tag=job,security_model=none", escape(share))])
        .args(["-drive", &format!("file={},format=raw,if=virtio,snapshot=on", escape(&disk))]);
    if machine.icount {
        qemu.args(["-icount", "shift=0,sleep=off"]);
    }
    let console = File::create(share.join("console"))?;
    qemu.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
    Ok(Qemu(qemu.spawn().context("cannot start qemu")?))
}

/// The system's qemu, or else Debian's unpacked in the cache: installing that can remove other packages.
fn command() -> Result<Command> {
    // No guest may outlive a task that is killed.
    let mut command = require("setpriv", "util-linux")?;
    command.args(["--pdeathsig", "KILL"]);
    if let Some(installed) = tools::find(PROGRAM) {
        command.arg(installed);
        return Ok(command);
    }
    let tree = cache::entry("qemu", download)?;
    let libraries = ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|folder| tree.join(folder));
    command
        .arg(tree.join("usr/bin").join(PROGRAM))
        .env("QEMU_MODULE_DIR", libraries[0].join("qemu"))
        .env("LD_LIBRARY_PATH", std::env::join_paths(libraries)?);
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(tree.join(firmware)).arg("-L").arg(Path::new("/").join(firmware));
    }
    Ok(command)
}

fn download(folder: &Path) -> Result<()> {
    let mut apt = require("apt-get", "apt")?;
    apt.args(["install", "--simulate", "--no-install-recommends", "qemu-system-x86"]);
    let plan = apt.read().context("`sudo apt-get update` may help")?;
    let missing: Vec<_> =
        plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next()).collect();
    kernel::unpack_packages(&missing, folder)
}

/// Every guest starts from this empty file system, and its changes are thrown away.
fn format_disk(folder: &Path) -> Result<()> {
    let disk = folder.join("ext4");
    File::create(&disk)?.set_len(DISK_BYTES)?;
    require("mkfs.ext4", "e2fsprogs")?.arg("-q").arg(disk).run()
}
