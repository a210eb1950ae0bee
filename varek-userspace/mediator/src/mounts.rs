//! The run's mounts. They are private, so none is added; but the host detaches one by removing its mount point.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::sync::Mutex;

use nix::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use varek_sys::process::Mount;

use crate::request::lock;

#[derive(Clone)]
pub struct Mounts {
    /// Sorted.
    own: Vec<u64>,
    /// Those of `own` that make up the run's `/proc`.
    proc: Vec<u64>,
    has_foreign_proc: bool,
}

impl Mounts {
    /// Reads a `mountinfo`. A procfs anywhere but at `/proc` is the host's, where `self` would be the warden: it is foreign.
    pub fn parse(mountinfo: &[u8]) -> Result<Self> {
        let mut mounts = Self { own: Vec::new(), proc: Vec::new(), has_foreign_proc: false };
        for mount in Mount::all_in(mountinfo)? {
            if mount.kind == b"proc" {
                if !mount.point().starts_with("/proc") {
                    mounts.has_foreign_proc = true;
                    continue;
                }
                mounts.proc.push(mount.id);
            }
            mounts.own.push(mount.id);
        }
        mounts.own.sort_unstable();
        Ok(mounts)
    }

    pub fn is_own(&self, mount: u64) -> bool {
        self.own.binary_search(&mount).is_ok()
    }

    pub fn is_proc(&self, mount: u64) -> bool {
        self.proc.contains(&mount)
    }

    /// Whether this resolved path can be opened without a look at what it holds. A foreign procfs could be
    /// anywhere, since it moves when a folder above it is renamed.
    pub fn is_ordinary(&self, path: &[u8]) -> bool {
        !self.has_foreign_proc && !path.starts_with(b"/proc") && !path.starts_with(b"/dev")
    }
}

/// The run's `mountinfo`, held open, and what it last said. `None` has it read again.
pub struct MountWatch(Mutex<(File, Option<Mounts>)>);

impl MountWatch {
    /// Also returns the mounts as they are now.
    pub fn new(mountinfo: File) -> Result<(Self, Mounts)> {
        let mounts = Mounts::parse(&read(&mountinfo)?)?;
        Ok((Self(Mutex::new((mountinfo, Some(mounts.clone())))), mounts))
    }

    /// Whether a mount still hangs beneath the run's root, and so did when any earlier name was read.
    pub fn is_attached(&self, mount: u64) -> Result<bool> {
        // The kernel reports a change only once, so nobody else may ask until it has been read.
        let (mountinfo, known) = &mut *lock(&self.0);
        let mut polled = [PollFd::new(mountinfo.as_fd(), PollFlags::POLLPRI)];
        let is_unchanged = poll(&mut polled, PollTimeout::ZERO) == Ok(0);
        let mounts = match known.take().filter(|_| is_unchanged) {
            Some(mounts) => mounts,
            None => Mounts::parse(&read(mountinfo)?)?,
        };
        Ok(known.insert(mounts).is_own(mount))
    }
}

fn read(mut mountinfo: &File) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    mountinfo.rewind().and_then(|()| mountinfo.read_to_end(&mut text)).or(Err(Errno::EIO))?;
    Ok(text)
}

/// Whether `path` is `folder` or lies beneath it.
pub fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| rest.is_empty() || rest.starts_with(b"/"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_procfs_is_foreign() {
        let mounts = Mounts::parse(
            b"30 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n\
              31 30 0:5 / /proc rw - proc proc rw\n\
              32 30 0:6 / /srv/old\\040root/proc rw - proc proc rw\n",
        )
        .unwrap();
        assert_eq!([30, 31, 32, 33].map(|id| mounts.is_own(id)), [true, true, false, false]);
        assert_eq!([30, 31, 32].map(|id| mounts.is_proc(id)), [false, true, false]);
        assert!(!mounts.is_ordinary(b"/srv/renamed/proc/7/mem"));
        let usual = Mounts::parse(b"31 30 0:5 / /proc rw - proc proc rw\n").unwrap();
        assert_eq!([&b"/srv/www"[..], b"/proc/7/mem"].map(|path| usual.is_ordinary(path)), [true, false]);
    }
}
