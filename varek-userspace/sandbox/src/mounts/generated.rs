//! Files that exist only in the run, some of them in the place of the host's.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::open;
use nix::mount::{MsFlags, mount};
use nix::sys::stat::Mode;

use super::{NO_LINKS, NONE, bind, descriptor_path, mount_new};
use crate::{GENERATED_FOLDER, Generated};

/// Call this once `/tmp` is the run's own.
pub fn show(files: &[Generated]) -> io::Result<()> {
    let folder = Path::new(GENERATED_FOLDER);
    fs::create_dir(folder)?;
    // A mount of its own, so that it takes nothing from `limit tmp`, and a size, so that it adds little to it.
    let size: usize = files.iter().map(|file| file.contents.len().next_multiple_of(1 << 16)).sum();
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
    mount_new("tmpfs", folder, flags, &format!("mode=755,size={}", size.max(1)))?;
    for file in files {
        let path = folder.join(file.name);
        fs::write(&path, &file.contents)?;
        fs::set_permissions(&path, Permissions::from_mode(0o444))?;
        let source = open(&path, NO_LINKS, Mode::empty())?;
        for covered in &file.covers {
            // A link is itself covered. What it leads to may be missing, or lie where the policy does not reach.
            match open(covered, NO_LINKS, Mode::empty()) {
                Err(Errno::ENOENT | Errno::ENOTDIR) => {}
                target => bind(&source, &descriptor_path(&target?))?,
            }
        }
    }
    // The agent may own these files, and must not choose what a confined sub-agent trusts.
    Ok(mount(NONE, folder, NONE, flags | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?)
}
