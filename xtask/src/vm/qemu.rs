//! Fetching and starting qemu.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail};

use super::{Machine, Series, System, kernel, seed};
use crate::cache;
use crate::tools::{self, Run, require};

const PROGRAM: &str = "qemu-system-x86_64";
/// Until its generator is seeded, a kernel takes a slow path for every random number, and `getrandom` waits.
const CPU: &str = "qemu64,+rdrand";
/// qemu 7.2's `cmpxchg16b` can copy a register into the flags. The kernel's allocator uses it on every call, so two
/// interrupts around it panic the guest. Counted guests keep it, since their figures stand for real processors.
const WITHOUT_CMPXCHG16B: &str = ",-cx16";
/// Rocky 9 and Amazon Linux 2023 are built for x86-64-v2, so only their kernels can be told to do without it.
const IMAGE_CPU: &str = "Nehalem,+rdrand";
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
    let mut qemu = command()?;
    qemu.args(["-accel", "tcg", "-nodefaults", "-no-user-config", "-no-reboot"])
        .args(["-nic", if machine.provisions { "user,model=virtio-net-pci" } else { "none" }])
        .args(["-display", "none", "-serial", "stdio"])
        .args(["-smp", &machine.smp.to_string(), "-m", &machine.memory.to_string()]);
    match &machine.system {
        System::Kernel(series) => boot_kernel(&mut qemu, *series, machine, share)?,
        System::Image { disk, .. } => boot_image(&mut qemu, disk, machine.provisions, share)?,
    }
    if machine.icount {
        qemu.args(["-icount", "shift=0,sleep=off"]);
    }
    let console = File::create(share.join("console"))?;
    qemu.stdin(Stdio::null()).stdout(console.try_clone()?).stderr(console);
    Ok(Qemu(qemu.spawn().context("cannot start qemu")?))
}

fn boot_kernel(qemu: &mut Command, series: Series, machine: &Machine, share: &Path) -> Result<()> {
    let boot = kernel::boot_files(series)?;
    let disk = cache::entry("disk", format_disk)?.join("ext4");
    let cpu = [CPU, if machine.icount { "" } else { WITHOUT_CMPXCHG16B }].concat();
    qemu.args(["-cpu", &cpu, "-kernel"])
        .arg(boot.join("vmlinux"))
        .arg("-initrd")
        .arg(boot.join("initramfs"))
        .args(["-append", &format!("{KERNEL_ARGS} {}", machine.append)])
        .args(["-virtfs", "local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap"])
        .args(["-virtfs", &format!("local,path={},mount_tag=job,security_model=none", escape(share))])
        .args(["-drive", &format!("file={},format=raw,if=virtio,snapshot=on", escape(&disk))]);
    Ok(())
}

fn boot_image(qemu: &mut Command, disk: &Path, keep_changes: bool, share: &Path) -> Result<()> {
    let mut start = [0; 512];
    File::open(disk)?
        .read_exact(&mut start)
        .with_context(|| format!("{} is no disk image", disk.display()))?;
    let format = match start {
        [b'Q', b'F', b'I', 0xfb, ..] => "qcow2",
        [.., 0x55, 0xaa] => "raw",
        _ => bail!("{} is neither a qcow2 image nor a raw disk with a boot sector", disk.display()),
    };
    let snapshot = if keep_changes { "off" } else { "on" };
    qemu.args(["-cpu", IMAGE_CPU, "-device", "virtio-serial-pci"])
        // Stops cloud-init from looking for a cloud's metadata service.
        .args(["-smbios", "type=1,serial=ds=nocloud"])
        // GRUB's configuration may ask for a screen. With no disk to boot, the BIOS then ends the guest.
        .args(["-vga", "std", "-boot", "reboot-timeout=0"])
        .args(["-drive", &format!("file={},format={format},if=virtio,snapshot={snapshot}", escape(disk))])
        .args([
            "-drive",
            &format!("file={},format=raw,if=virtio,readonly=on", escape(&share.join(seed::FILE))),
        ]);
    for name in ["stdout", "stderr", "status"] {
        qemu.args(["-chardev", &format!("file,id={name},append=on,path={}", escape(&share.join(name)))]);
        qemu.args(["-device", &format!("virtserialport,chardev={name},name={name}")]);
    }
    Ok(())
}

/// In qemu's options a comma is written twice.
fn escape(path: &Path) -> String {
    path.display().to_string().replace(',', ",,")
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
