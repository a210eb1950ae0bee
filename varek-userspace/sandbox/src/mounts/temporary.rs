//! A private temporary folder, with chosen parts of the host's showing through.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Component, Path};

use nix::errno::Errno;
use nix::fcntl::{open, openat, readlinkat};
use nix::mount::MsFlags;
use nix::sys::stat::{FileStat, Mode, fstat};
use nix::unistd::Uid;

use super::{NO_LINKS, bind, mount_new};
use crate::{GENERATED_FOLDER, Spec};

pub fn replace(folder: &Path, spec: &Spec, launchable: bool) -> io::Result<()> {
    let host = open(folder, NO_LINKS, Mode::empty())?;
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    flags.set(MsFlags::MS_NOEXEC, !launchable);
    // To tmpfs, a size of 0 means no limit.
    let size = spec.tmp_size.map(|bytes| format!(",size={}", bytes.max(1))).unwrap_or_default();
    mount_new("tmpfs", folder, flags, &format!("mode=1777{size}"))?;

    let named = spec.host_tmp.iter().filter(|path| !path.starts_with(GENERATED_FOLDER));
    let mut kept: Vec<&Path> =
        named.chain([&spec.cwd]).filter_map(|path| path.strip_prefix(folder).ok()).collect();
    kept.retain(|path| {
        path.file_name().is_some() && path.components().all(|part| matches!(part, Component::Normal(_)))
    });
    // What lies beneath a kept path comes with it; making a mount point there would write to the host.
    kept.sort_unstable();
    kept.dedup_by(|path, earlier| path.starts_with(earlier));
    kept.into_iter().try_for_each(|path| show(&host, folder, path))
}

/// Walks the host's folder name by name. A link is copied, never followed: anyone can plant one here, and what
/// it leads to would be judged under the link's name.
fn show(host: &OwnedFd, folder: &Path, path: &Path) -> io::Result<()> {
    let mut object = host.try_clone()?;
    let mut target = folder.to_owned();
    let mut parents = Vec::new();
    let mut status = fstat(&object)?;
    for (depth, name) in path.iter().enumerate() {
        if depth > 0 {
            parents.push((target.clone(), status));
        }
        object = match openat(&object, name, NO_LINKS, Mode::empty()) {
            Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => return Ok(()),
            opened => opened?,
        };
        target.push(name);
        status = fstat(&object)?;
        if status.st_mode & libc::S_IFMT == libc::S_IFLNK {
            break;
        }
    }
    for (parent, status) in parents {
        if !copy_folder(&parent, &status)? {
            return Ok(());
        }
    }
    if target.symlink_metadata().is_ok() {
        return Ok(());
    }
    match status.st_mode & libc::S_IFMT {
        libc::S_IFLNK => return symlink(readlinkat(&object, "")?, &target),
        libc::S_IFDIR => fs::create_dir(&target)?,
        _ => drop(File::create_new(&target)?),
    }
    Ok(bind(&object, &target)?)
}

/// Makes an empty copy of a host's folder, which admits the same users. Says no if a link has that name.
fn copy_folder(folder: &Path, host: &FileStat) -> io::Result<bool> {
    if let Ok(existing) = folder.symlink_metadata() {
        return Ok(existing.is_dir());
    }
    fs::create_dir(folder)?;
    // A user namespace has one user, who has just passed through the original.
    let mut mode = host.st_mode & 0o7777;
    if Uid::effective().is_root() {
        chown(folder, Some(host.st_uid), Some(host.st_gid))?;
    } else {
        mode |= 0o700;
    }
    fs::set_permissions(folder, Permissions::from_mode(mode))?;
    Ok(true)
}
