//! The run's file system as seen from outside: what an object is called there, if anything.

use std::ffi::CString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, OpenHow, ResolveFlag, fcntl, open, openat, openat2, readlinkat};
use nix::sys::stat::Mode;
use varek_common::flags;
use varek_sys::mediate::files::{Inode, Status};

use crate::caller::Caller;
use crate::mounts::{MountWatch, Mounts, is_within};

pub const DELETED: &[u8] = b" (deleted)";
/// The run's init, which the agent cannot see.
const INIT: &[u8] = b"1";
/// Nor can it see the sandbox's third process, which a run has only on a terminal. So low a number is not reused.
const LOOKOUT: &[u8] = b"/proc/3";

/// What an object is decided as.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Name {
    /// Its path in the run; for a deleted file, the last it had.
    Path(Vec<u8>),
    /// A pipe, socket, memfd or the like, with the kernel's description.
    Nameless(Vec<u8>),
    /// A path that does not start at the run's root.
    Foreign(Vec<u8>),
    TooLong,
}

impl Name {
    pub fn text(&self) -> &[u8] {
        match self {
            Self::Path(text) | Self::Nameless(text) | Self::Foreign(text) => text,
            Self::TooLong => b"",
        }
    }

    /// The name of something in this folder. An empty `child` gives `FOLDER/`.
    pub fn join(&self, child: &[u8]) -> Self {
        let joined = |folder: &[u8]| [folder.strip_suffix(b"/").unwrap_or(folder), b"/", child].concat();
        match self {
            Self::Path(folder) => Self::Path(joined(folder)),
            Self::Nameless(folder) | Self::Foreign(folder) => Self::Foreign(joined(folder)),
            Self::TooLong => Self::TooLong,
        }
    }
}

/// Something held open, so that what is decided is what is used.
pub struct Object {
    pub fd: OwnedFd,
    pub status: Status,
    pub name: Name,
    /// Whether that name had been removed when it was read.
    pub is_deleted: bool,
}

impl Object {
    /// A path that leads to this very object, for calls that take no descriptor. Workers stand in `/proc/self/fd`.
    pub fn link(&self) -> CString {
        link_to(self.fd.as_fd())
    }
}

pub fn link_to(fd: BorrowedFd) -> CString {
    CString::new(fd.as_raw_fd().to_string()).unwrap_or_default()
}

/// A descriptor that the agent was started with.
struct Inherited {
    status: Status,
    flags: OFlag,
    /// Kept for terminals only: a copy of a pipe would hold off its end of file.
    terminal: Option<OwnedFd>,
}

pub struct View {
    pub root: OwnedFd,
    /// Our own `/proc/self/fd`.
    pub descriptors: OwnedFd,
    /// As they were at the start.
    pub mounts: Mounts,
    mount_watch: MountWatch,
    root_status: Status,
    has_lookout: bool,
    inherited: Vec<Inherited>,
    names: RwLock<()>,
}

impl View {
    pub fn new(root: OwnedFd, agent: Caller, inherited: Vec<OwnedFd>) -> Result<Self> {
        let describe = |fd: OwnedFd| {
            let flags = OFlag::from_bits_retain(fcntl(&fd, FcntlArg::F_GETFL)?);
            let status = Status::of(fd.as_fd())?;
            Ok(Inherited { status, flags, terminal: nix::unistd::isatty(&fd).unwrap_or(false).then_some(fd) })
        };
        let (mount_watch, mounts) = MountWatch::new(agent.open("mountinfo", OFlag::O_RDONLY)?.into())?;
        Ok(Self {
            root_status: Status::of(root.as_fd())?,
            has_lookout: open_without_links(root.as_fd(), beneath_root(LOOKOUT), OFlag::O_PATH).is_ok(),
            root,
            descriptors: open("/proc/self/fd", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?,
            mounts,
            mount_watch,
            inherited: inherited.into_iter().map(describe).collect::<Result<_>>()?,
            names: RwLock::new(()),
        })
    }

    /// Names what `fd` holds. `path` spares asking the kernel, if it is known to be the resolved one.
    pub fn object(&self, fd: OwnedFd, path: Option<&[u8]>) -> Result<Object> {
        let status = Status::of(fd.as_fd())?;
        let (name, is_deleted) = match path {
            Some(path) if self.mounts.is_own(status.mount) => (self.path(path.to_vec())?, false),
            _ => match self.name(fd.as_fd(), &status) {
                Err(Errno::ENAMETOOLONG) => (Name::TooLong, false),
                named => named?,
            },
        };
        Ok(Object { fd, status, name, is_deleted })
    }

    /// The name, and whether it has been removed.
    fn name(&self, fd: BorrowedFd, status: &Status) -> Result<(Name, bool)> {
        let mut text = self.kernel_text(fd)?;
        if !self.mounts.is_own(status.mount) {
            let nameless = !text.starts_with(b"/") || status.links == 0 && text.starts_with(b"/memfd:");
            let description = || text.strip_prefix(b"/").unwrap_or(&text).to_vec();
            return Ok((if nameless { Name::Nameless(description()) } else { Name::Foreign(text) }, false));
        }
        let mut is_deleted = false;
        if text.ends_with(DELETED) {
            // Look again while nothing is renamed.
            let _steady = self.keep_names();
            text = self.kernel_text(fd)?;
            is_deleted = self.says_deleted(&text, status);
        }
        if is_deleted {
            text.truncate(text.len() - DELETED.len());
        }
        if !self.starts_at_root(&text, status)? {
            return Ok((Name::Foreign(text), false));
        }
        Ok((self.path(text)?, is_deleted))
    }

    fn path(&self, text: Vec<u8>) -> Result<Name> {
        self.ensure_visible(&text).and_then(|()| spelt(text)).map(Name::Path)
    }

    /// Our right to trace the agent would also show us the lookout, a copy of the warden.
    pub fn ensure_visible(&self, path: &[u8]) -> Result<()> {
        if self.has_lookout && is_within(path, LOOKOUT) { Err(Errno::ENOENT) } else { Ok(()) }
    }

    /// The kernel spells a path on a detached mount from that mount's top, and says `/` for whatever has been
    /// moved out of the folder that its mount shows.
    fn starts_at_root(&self, text: &[u8], status: &Status) -> Result<bool> {
        let is_on_root_mount = status.mount == self.root_status.mount;
        if text == b"/" {
            return Ok(is_on_root_mount && status.inode == self.root_status.inode);
        }
        Ok(is_on_root_mount || self.mount_watch.is_attached(status.mount)?)
    }

    /// Whether the name by which an object was found has been removed by now.
    pub fn is_deleted(&self, object: &Object) -> bool {
        self.kernel_text(object.fd.as_fd()).map_or(true, |text| self.says_deleted(&text, &object.status))
    }

    /// A real name can end like the kernel's remark, too.
    fn says_deleted(&self, text: &[u8], status: &Status) -> bool {
        text.ends_with(DELETED) && self.inode_at(text) != Ok(status.inode)
    }

    /// What the kernel calls an object. It spells a path from the root of the mount's own namespace.
    pub fn kernel_text(&self, fd: BorrowedFd) -> Result<Vec<u8>> {
        Ok(readlinkat(&self.descriptors, link_to(fd).as_c_str())?.into_vec())
    }

    pub fn inode_at(&self, path: &[u8]) -> Result<Inode> {
        let fd =
            open_without_links(self.root.as_fd(), beneath_root(path), OFlag::O_PATH | OFlag::O_NOFOLLOW)?;
        Ok(Status::of(fd.as_fd())?.inode)
    }

    /// Has the kernel follow ordinary links for us, from `start` or the root. A failure proves nothing, for this
    /// goes neither through `/proc`, which has no `self` for us, nor above `start`.
    pub fn follow_plain_links(&self, start: Option<&OwnedFd>, path: &[u8], flags: OFlag) -> Result<OwnedFd> {
        let bounds =
            if start.is_some() { ResolveFlag::RESOLVE_BENEATH } else { ResolveFlag::RESOLVE_IN_ROOT };
        let how = OpenHow::new()
            .flags(flags | OFlag::O_CLOEXEC)
            .resolve(bounds | ResolveFlag::RESOLVE_NO_MAGICLINKS);
        openat2(start.unwrap_or(&self.root), path, how)
    }

    /// Opens the object that `fd` holds, whatever its names have come to mean.
    pub fn reopen(&self, fd: BorrowedFd, flags: OFlag) -> Result<OwnedFd> {
        let flags = (flags - OFlag::O_NOFOLLOW - OFlag::O_CREAT) | OFlag::O_CLOEXEC | OFlag::O_NOCTTY;
        openat(&self.descriptors, link_to(fd).as_c_str(), flags, Mode::empty())
    }

    /// Whether the agent inherited this object with the access that an open with `word` needs, or at all for `None`.
    pub fn was_inherited(&self, status: &Status, word: Option<u32>) -> bool {
        let came_with = |lacking: OFlag| {
            self.copies_of(status)
                .any(|held| !held.contains(OFlag::O_PATH) && held & OFlag::O_ACCMODE != lacking)
        };
        let Some(word) = word else { return self.copies_of(status).next().is_some() };
        let reads = word & flags::ACCESS_MODE != flags::WRONLY;
        let writes = word & flags::CHANGING != 0;
        flags::decidable(word)
            && (!reads || came_with(OFlag::O_WRONLY))
            && (!writes || came_with(OFlag::O_RDONLY))
    }

    fn copies_of(&self, status: &Status) -> impl Iterator<Item = OFlag> {
        let same = |held: &&Inherited| (held.status.mount, held.status.inode) == (status.mount, status.inode);
        self.inherited.iter().filter(same).map(|held| held.flags)
    }

    pub fn inherited_terminal(&self, device: (u32, u32)) -> Option<BorrowedFd<'_>> {
        let mut matching = self.inherited.iter().filter(|held| held.status.special == device);
        matching.find_map(|held| held.terminal.as_ref()).map(AsFd::as_fd)
    }

    /// Held while a name is removed or a folder or link made, so that neither happens during [`Self::freeze_names`].
    pub fn keep_names(&self) -> RwLockReadGuard<'_, ()> {
        self.names.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Held by calls that the kernel performs by name, after a decision that depends on what the name holds.
    pub fn freeze_names(&self) -> RwLockWriteGuard<'_, ()> {
        self.names.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One lookup that fails with `ELOOP` rather than follow any link, so that its text is where it went.
pub fn open_without_links(folder: BorrowedFd, path: &[u8], flags: OFlag) -> Result<OwnedFd> {
    openat2(
        folder,
        path,
        OpenHow::new().flags(flags | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS),
    )
}

/// An absolute path, made relative to the root.
pub fn beneath_root(path: &[u8]) -> &[u8] {
    path.iter().position(|&byte| byte != b'/').map_or(b".", |start| &path[start..])
}

/// For a path in a process's folder of `/proc`, what follows the number. Init's folder is absent.
pub fn within_process(path: &[u8]) -> Result<Option<&[u8]>> {
    let Some(tail) = path.strip_prefix(b"/proc/") else { return Ok(None) };
    let (number, rest) = tail.split_at(tail.iter().position(|&byte| byte == b'/').unwrap_or(tail.len()));
    match number {
        INIT => Err(Errno::ENOENT),
        [] => Ok(None),
        _ => Ok(number.iter().all(u8::is_ascii_digit).then_some(rest)),
    }
}

/// Every process's folder is decided as `/proc/self`, so that no verdict depends on who asks.
fn spelt(path: Vec<u8>) -> Result<Vec<u8>> {
    Ok(within_process(&path)?.map(|rest| [b"/proc/self", rest].concat()).unwrap_or(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_process_but_init_is_spelt_self() {
        let spell = |path: &str| spelt(path.into()).map(|path| String::from_utf8(path).unwrap());
        assert_eq!(spell("/proc/12/fd/3").as_deref(), Ok("/proc/self/fd/3"));
        assert_eq!(spell("/proc/12").as_deref(), Ok("/proc/self"));
        for unchanged in ["/proc", "/proc/1a", "/proc/cpuinfo", "/procs/1", "/a/proc/1"] {
            assert_eq!(spell(unchanged).as_deref(), Ok(unchanged));
        }
        assert_eq!(spell("/proc/1"), Err(Errno::ENOENT));
        assert_eq!(spell("/proc/1/root"), Err(Errno::ENOENT));
    }

    #[test]
    fn a_child_of_the_root_has_one_slash() {
        assert_eq!(Name::Path("/".into()).join(b"a").text(), b"/a");
        assert_eq!(Name::Path("/a".into()).join(b"").text(), b"/a/");
    }
}
