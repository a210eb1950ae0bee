//! Renaming a folder in a copy-on-write view.
//!
//! Overlayfs answers `EXDEV` for a folder that the original holds, and `git mv` gives up there. So the mediator makes
//! the new folder and moves each name across. The rules beneath both are equal, so no step gives anything a right.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::Result;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::{FchmodatFlags, FileStat, Mode, UtimensatFlags, fchmodat, fstat, mkdirat, utimensat};
use nix::sys::statfs::{OVERLAYFS_SUPER_MAGIC, fstatfs};
use nix::sys::time::TimeSpec;
use nix::unistd::{UnlinkatFlags, chown, unlinkat};
use varek_sys::mediate::files::{self, Status};

use super::MAX_XATTR_SIZE;
use crate::request::Request;
use crate::resolve::Entry;
use crate::view::link_to;

/// Each level holds two descriptors.
const MAX_DEPTH: usize = 128;

type At<'a> = (BorrowedFd<'a>, &'a CStr);

impl Request<'_> {
    /// Whether this is a rename that the kernel may be unable to do.
    pub(super) fn moves_folder_in_view(&self, old: &Entry, moved: &Status, how: u32) -> bool {
        moved.is(libc::S_IFDIR) && how & !libc::RENAME_NOREPLACE == 0 && self.is_in_view(old)
    }

    pub(super) fn is_in_view(&self, entry: &Entry) -> bool {
        self.run.placement.renames
            && fstatfs(&entry.folder.fd).is_ok_and(|system| system.filesystem_type() == OVERLAYFS_SUPER_MAGIC)
    }
}

pub fn rename(old: At, new: At, how: u32) -> Result<()> {
    match files::rename(old, new, how) {
        Err(Errno::EXDEV) => {}
        done => return done,
    }
    let replaced = hold(new).and_then(fstat).ok();
    if replaced.is_some() {
        unlinkat(new.0, new.1, UnlinkatFlags::RemoveDir)?;
    }
    rebuild(old, new, 0).map_err(|errno| {
        if let Some(FileStat { st_mode, .. }) = replaced {
            let _ = mkdirat(new.0, new.1, Mode::S_IRWXU).and_then(|()| set_mode(&hold(new)?, st_mode));
        }
        if matches!(errno, Errno::ENOSPC | Errno::EDQUOT) { errno } else { Errno::EXDEV }
    })
}

/// Moves all of a folder, or puts back what it moved.
fn rebuild(old: At, new: At, depth: usize) -> Result<()> {
    let source = hold(old)?;
    let facts = fstat(&source)?;
    mkdirat(new.0, new.1, Mode::S_IRWXU)?;
    let moved = hold(new).and_then(|target| {
        if facts.st_mode & libc::S_IRWXU != libc::S_IRWXU {
            set_mode(&source, facts.st_mode | libc::S_IRWXU)?;
        }
        let moved = set_mode(&target, libc::S_IRWXU)
            .and_then(|()| move_contents(&source, &target, depth))
            .and_then(|()| copy_attributes(&source, &target, &facts))
            .and_then(|()| unlinkat(old.0, old.1, UnlinkatFlags::RemoveDir));
        if moved.is_err() {
            let _ = set_mode(&target, libc::S_IRWXU).and_then(|()| move_contents(&target, &source, 0));
            let _ = set_mode(&source, facts.st_mode);
        }
        moved
    });
    moved.inspect_err(|_| _ = unlinkat(new.0, new.1, UnlinkatFlags::RemoveDir))
}

fn move_contents(source: &OwnedFd, target: &OwnedFd, depth: usize) -> Result<()> {
    let listing = Dir::openat(source, c".", OFlag::O_RDONLY | OFlag::O_CLOEXEC, Mode::empty())?;
    let names: Vec<CString> =
        listing.into_iter().map(|entry| Ok(entry?.file_name().to_owned())).collect::<Result<_>>()?;
    for name in names.iter().filter(|name| !matches!(name.to_bytes(), b"." | b"..")) {
        let (old, new) = ((source.as_fd(), name.as_c_str()), (target.as_fd(), name.as_c_str()));
        let status = Status::at(old.0, name)?;
        // The kernel guards only the mount points of the namespace that asks.
        if status.mount != Status::of(old.0)?.mount {
            return Err(Errno::EBUSY);
        }
        match files::rename(old, new, libc::RENAME_NOREPLACE) {
            // A folder that cannot be written cannot be given another parent either.
            Err(Errno::EXDEV | Errno::EACCES) if status.is(libc::S_IFDIR) && depth < MAX_DEPTH => {
                rebuild(old, new, depth + 1)?;
            }
            moved => moved?,
        }
    }
    Ok(())
}

fn copy_attributes(source: &OwnedFd, target: &OwnedFd, facts: &FileStat) -> Result<()> {
    let (from, to) = (link_to(source.as_fd()), link_to(target.as_fd()));
    // A group or a label that the agent could not have set is left as a copy would have it.
    let _ = chown(to.as_c_str(), None, Some(facts.st_gid.into()));
    let (mut names, mut value) = (vec![0; MAX_XATTR_SIZE as usize], vec![0; MAX_XATTR_SIZE as usize]);
    let length = files::list_xattrs(&from, &mut names).unwrap_or(0);
    for name in names[..length].split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul) {
        let _ = files::get_xattr(&from, name, &mut value)
            .and_then(|size| files::set_xattr(&to, name, &value[..size], 0));
    }
    let modified = TimeSpec::new(facts.st_mtime, facts.st_mtime_nsec);
    utimensat(AT_FDCWD, to.as_c_str(), &TimeSpec::UTIME_OMIT, &modified, UtimensatFlags::FollowSymlink)?;
    set_mode(target, facts.st_mode)
}

fn hold((folder, name): At) -> Result<OwnedFd> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    openat(folder, name, flags, Mode::empty())
}

fn set_mode(folder: &OwnedFd, mode: u32) -> Result<()> {
    let mode = Mode::from_bits_truncate(mode);
    fchmodat(AT_FDCWD, link_to(folder.as_fd()).as_c_str(), mode, FchmodatFlags::FollowSymlink)
}
