//! Files that exist only in the run, some of them in the place of the host's.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::open;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sys::stat::Mode;

use super::{NO_LINKS, NONE, bind, descriptor_path, mount_new};
use crate::{GENERATED_FOLDER, Generated};

/// How large a live file may grow.
const LIVE_ROOM: usize = 64 << 20;

/// Call this once `/tmp` is the run's own. Returns the live files, open for writing.
pub fn show(files: &[Generated]) -> io::Result<Vec<OwnedFd>> {
    let folder = Path::new(GENERATED_FOLDER);
    fs::create_dir(folder)?;
    // A mount of its own, so that it takes nothing from `limit tmp`, and a size, so that it adds little to it.
    let room = |file: &Generated| if file.is_live { LIVE_ROOM } else { file.contents.len() };
    let size: usize = files.iter().map(|file| room(file).next_multiple_of(1 << 16)).sum();
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount_new("tmpfs", folder, flags, &format!("mode=755,size={}", size.max(1)))?;
    for file in files {
        fs::write(folder.join(file.name), &file.contents)?;
        fs::set_permissions(folder.join(file.name), Permissions::from_mode(0o444))?;
    }
    let live = files.iter().filter(|file| file.is_live).map(|file| open_apart(&folder.join(file.name)));
    let live = live.collect::<io::Result<_>>()?;
    // The agent may own these files, and must not choose what a confined sub-agent trusts. Each cover inherits this.
    mount(NONE, folder, NONE, flags | MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY, NONE)?;
    for file in files {
        let source = open(&folder.join(file.name), NO_LINKS, Mode::empty())?;
        for covered in &file.covers {
            // A link is itself covered. What it leads to may be missing, or lie where the policy does not reach.
            match open(covered, NO_LINKS, Mode::empty()) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                target => bind(&source, &descriptor_path(&target?))?,
            }
        }
    }
    Ok(live)
}

/// Opens a file for writing through a mount that no path leads to, so that its own mount can become read-only.
fn open_apart(path: &Path) -> io::Result<OwnedFd> {
    bind(&open(path, NO_LINKS, Mode::empty())?, path)?;
    let file = fs::File::options().write(true).open(path)?;
    umount2(path, MntFlags::MNT_DETACH)?;
    Ok(file.into())
}
