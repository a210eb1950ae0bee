//! Copy-on-write views, each in the place of the folder that it shows, so that no path changes.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::open;
use nix::mount::MsFlags;
use nix::sys::stat::Mode;
use nix::sys::statvfs::{FsFlags, fstatvfs, statvfs};

use super::{NO_LINKS, descriptor_path, mount_new};
use crate::error::{Failure, Step};

#[derive(Clone, Debug)]
pub struct Overlay {
    pub folder: PathBuf,
    /// Takes every change.
    pub upper: PathBuf,
    /// An empty folder on the mount of `upper`.
    pub work: PathBuf,
    /// Whether the kernel keeps its marks in `user.` attributes. `trusted.` ones need the host's root.
    pub user_marks: bool,
    pub read_only: bool,
}

/// A folder must come before those beneath it.
pub fn cover(overlays: &[Overlay]) -> Result<(), Failure> {
    let failed =
        |overlay: &Overlay, errno| Step::Overlay.failed(format_args!("{:?}: {errno}", overlay.folder));
    // One view may cover the folders of the next.
    let opened = overlays.iter().map(|overlay| overlay.open().map_err(|errno| failed(overlay, errno)));
    for (overlay, layers) in overlays.iter().zip(opened.collect::<Result<Vec<_>, _>>()?) {
        overlay.mount(&layers).map_err(|errno| failed(overlay, errno))?;
    }
    Ok(())
}

impl Overlay {
    fn open(&self) -> nix::Result<[OwnedFd; 3]> {
        let held = |folder: &Path| open(folder, NO_LINKS, Mode::empty());
        Ok([held(&self.folder)?, held(&self.upper)?, held(&self.work)?])
    }

    fn mount(&self, layers: &[OwnedFd; 3]) -> nix::Result<()> {
        let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        flags.set(MsFlags::MS_NOEXEC, fstatvfs(&layers[0])?.flags().contains(FsFlags::ST_NOEXEC));
        flags.set(MsFlags::MS_RDONLY, self.read_only);
        // Descriptors need no escaping, and do not show the agent where the changes are kept.
        let [lower, upper, work] =
            layers.each_ref().map(|layer| descriptor_path(layer).display().to_string());
        // Whatever the kernel's defaults, `upper` must hold whole files under their own names. Without `volatile`, the
        // end of a run would wait for everything that anyone has written to that disk.
        let options = format!(
            "lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=nofollow,metacopy=off,index=off,\
             xino=auto,volatile{}",
            if self.user_marks { ",userxattr" } else { "" }
        );
        mount_new("overlay", &self.folder, flags, &options)?;
        // The kernel answers some faults of `work` by mounting read-only.
        let is_read_only = statvfs(&self.folder)?.flags().contains(FsFlags::ST_RDONLY);
        if is_read_only == self.read_only { Ok(()) } else { Err(Errno::EROFS) }
    }
}
