//! Debian's kernels, unpacked into what qemu boots fastest.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::cache;
use crate::tools::{self, Run, require};

const INIT: &str = include_str!("../../guest/init.sh");

/// Loaded in this order, each after those it depends on. Some are built into one kernel or the other.
const MODULES: [&str; 13] = [
    "virtio_pci",
    "virtio_blk",
    "crc32c_generic",
    "ext4",
    "9pnet_virtio",
    "9p",
    "overlay",
    "loop",
    "unix_diag",
    "inet_diag",
    "tcp_diag",
    "udp_diag",
    "veth",
];

#[derive(Clone, Copy, PartialEq, Eq, Hash, clap::ValueEnum)]
pub enum Series {
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
}

impl Series {
    /// The one asked for, or else all.
    pub fn chosen(only: Option<Self>) -> Vec<Self> {
        only.map_or(vec![Self::Linux6_1, Self::Linux6_12], |series| vec![series])
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Linux6_1 => "6.1",
            Self::Linux6_12 => "6.12",
        }
    }
}

/// A folder that holds `vmlinux` and `initramfs`.
pub fn boot_files(series: Series) -> Result<PathBuf> {
    let package = cache::entry(&format!("linux-{}", series.name()), |folder| download(series, folder))?;
    let image = only_file(&package.join("boot"), "vmlinuz-")?;
    cache::entry(&cache::keyed(&format!("boot-{}", series.name()), (&image, INIT, MODULES)), |folder| {
        // Decompressing under emulation would take longer than the rest of the boot.
        let image = fs::read(&image)?;
        fs::write(folder.join("vmlinux"), decompress(payload(&image).context("not a bzImage")?)?)?;
        write_initramfs(&package, &folder.join("initramfs"))
    })
}

fn download(series: Series, folder: &Path) -> Result<()> {
    let prefix = format!("linux-image-{}.", series.name());
    let offered = require("apt-cache", "apt")?.args(["pkgnames", &prefix]).read()?;
    let package = newest(&offered, &prefix).with_context(|| {
        format!("apt offers no {prefix}*-amd64: on Debian 12, run `sudo apt-get update` and try again")
    })?;
    unpack_packages(&[package], folder)
}

/// The newest signed kernel of the ordinary flavour, such as `6.1.0-60-amd64` or `6.12.122+deb12-amd64`.
fn newest<'a>(packages: &'a str, prefix: &str) -> Option<&'a str> {
    let version = |package: &str| -> Option<Vec<u32>> {
        let version = package.strip_prefix(prefix)?.strip_suffix("-amd64")?.replace("+deb", "-");
        version.split(['.', '-']).map(|number| number.parse().ok()).collect()
    };
    packages.lines().filter_map(|package| Some((version(package)?, package))).max().map(|(_, name)| name)
}

/// Needs no root, and changes nothing outside `folder`.
pub fn unpack_packages(packages: &[&str], folder: &Path) -> Result<()> {
    let downloads = tempfile::tempdir_in(folder)?;
    let mut apt = require("apt-get", "apt")?;
    apt.args(["download", "-qq", "-o", "APT::Sandbox::User=root"]).args(packages).current_dir(&downloads);
    apt.read().context("`sudo apt-get update` may help")?;
    for package in fs::read_dir(&downloads)? {
        require("dpkg-deb", "dpkg")?.arg("--extract").arg(package?.path()).arg(folder).run()?;
    }
    Ok(())
}

fn only_file(folder: &Path, prefix: &str) -> Result<PathBuf> {
    let mut entries = fs::read_dir(folder)?.flatten();
    let found = entries.find(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    Ok(found.with_context(|| format!("no {prefix}* in {}", folder.display()))?.path())
}

/// The compressed kernel, found as the x86 boot protocol says, less the size that follows it.
fn payload(image: &[u8]) -> Option<&[u8]> {
    let field = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let start = (usize::from(*image.get(0x1f1)?) + 1) * 512 + field(0x248)?;
    image.get(start..start + field(0x24c)?.checked_sub(4)?)
}

fn decompress(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut tool = match bytes {
        [0x7f, b'E', b'L', b'F', ..] => return Ok(bytes.to_vec()),
        [0xfd, b'7', b'z', ..] => require("xz", "xz-utils")?,
        [0x28, 0xb5, 0x2f, 0xfd, ..] => require("zstd", "zstd")?,
        _ => bail!("the kernel package is compressed with neither xz nor zstd"),
    };
    let (input, output) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
    fs::write(&input, bytes)?;
    tool.arg("-dc").stdin(input.reopen()?).stdout(output.reopen()?).run()?;
    Ok(fs::read(output)?)
}

pub fn busybox() -> Result<PathBuf> {
    let busybox = cache::entry("busybox", |folder| unpack_packages(&["busybox-static"], folder))?;
    let busybox =
        ["bin/busybox", "usr/bin/busybox"].map(|at| busybox.join(at)).into_iter().find(|at| at.exists());
    busybox.context("busybox-static holds no busybox")
}

fn write_initramfs(package: &Path, archive: &Path) -> Result<()> {
    let busybox = busybox()?;
    let tree = tempfile::tempdir()?;
    let tree = tree.path();
    fs::copy(&busybox, tree.join("busybox"))?;
    tools::write_executable(&tree.join("init"), INIT)?;

    let mut available = HashMap::new();
    index_modules(package, &mut available)?;
    let mut ordered = Vec::new();
    for name in MODULES {
        take_module(name, &mut available, &mut ordered)?;
    }
    for (position, (name, module)) in ordered.iter().enumerate() {
        fs::write(tree.join(format!("{position:02}-{name}.ko")), module)?;
    }
    std::process::Command::new("sh")
        .args(["-c", r#"ls | "$0" cpio -o -H newc -R 0:0"#])
        .arg(busybox)
        .current_dir(tree)
        .stdout(File::create(archive)?)
        .run()
}

fn index_modules(folder: &Path, modules: &mut HashMap<String, PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            index_modules(&entry.path(), modules)?;
        } else if let Some((name, _)) = entry.file_name().to_string_lossy().split_once(".ko") {
            modules.insert(name.replace('-', "_"), entry.path());
        }
    }
    Ok(())
}

/// Moves a module to `ordered`, behind its dependencies. One that is not available is built in, or taken.
fn take_module(
    name: &str,
    available: &mut HashMap<String, PathBuf>,
    ordered: &mut Vec<(String, Vec<u8>)>,
) -> Result<()> {
    let Some(path) = available.remove(&name.replace('-', "_")) else { return Ok(()) };
    let module = decompress(&fs::read(path)?)?;
    let depends = module.split(|&byte| byte == 0).find_map(|field| field.strip_prefix(b"depends="));
    for dependency in String::from_utf8_lossy(depends.unwrap_or_default()).split(',') {
        take_module(dependency, available, ordered)?;
    }
    ordered.push((name.to_owned(), module));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_ordinary_kernel_is_chosen_by_number() {
        let offered = "linux-image-6.12.95+deb12-amd64\nlinux-image-6.12.122+deb12-amd64\n\
            linux-image-6.12.130+deb12-cloud-amd64\nlinux-image-6.12.130+deb12-amd64-unsigned\n\
            linux-image-6.1.0-9-amd64\nlinux-image-6.1.0-60-amd64\nlinux-image-6.1.0-61-rt-amd64\n";
        assert_eq!(newest(offered, "linux-image-6.12."), Some("linux-image-6.12.122+deb12-amd64"));
        assert_eq!(newest(offered, "linux-image-6.1."), Some("linux-image-6.1.0-60-amd64"));
        assert_eq!(newest(offered, "linux-image-6.6."), None);
    }
}
