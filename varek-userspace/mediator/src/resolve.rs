//! Resolving a caller's path as the kernel would for the caller, into descriptors.

use std::ffi::{CStr, CString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::LazyLock;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat, readlinkat};
use nix::sys::stat::Mode;
use varek_common::MAX_PATH;
use varek_sys::mediate::files::Status;

use crate::request::Request;
use crate::view::{Name, Object, beneath_root, open_without_links, within_process};

/// The kernel's limit on links followed in one lookup.
pub const MAX_LINKS: usize = 40;

static PROTECTED_SYMLINKS: LazyLock<bool> = LazyLock::new(|| {
    !std::fs::read("/proc/sys/fs/protected_symlinks").is_ok_and(|value| value.starts_with(b"0"))
});

/// How a call names an existing object.
#[derive(Clone, Copy)]
pub enum Operand {
    /// A path in the caller's memory, with `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH` as in the `at` calls.
    Path { at: RawFd, address: u64, flags: i32 },
    /// A descriptor of any kind.
    Held(RawFd),
    /// A descriptor that was not opened with `O_PATH`.
    Opened(RawFd),
}

impl Operand {
    pub fn follows(self) -> bool {
        !matches!(self, Self::Path { flags, .. } if flags & libc::AT_SYMLINK_NOFOLLOW != 0)
    }
}

/// The flags for a descriptor that only holds an object.
pub fn holding(follow: bool) -> OFlag {
    if follow { OFlag::O_PATH } else { OFlag::O_PATH | OFlag::O_NOFOLLOW }
}

/// A name in a folder, which need not exist.
pub struct Entry {
    pub folder: Object,
    pub last: CString,
    /// Whether the path ended in a slash, and so demands a folder.
    pub slash: bool,
    pub name: Name,
}

impl Entry {
    pub fn at(&self) -> (BorrowedFd<'_>, &CStr) {
        (self.folder.fd.as_fd(), &self.last)
    }

    /// False for `.`, `..` and the root, which no call can make or remove.
    pub fn is_proper(&self) -> bool {
        is_proper(self.last.to_bytes())
    }

    /// What the name holds now.
    pub fn status(&self) -> Result<Option<Status>> {
        match Status::at(self.folder.fd.as_fd(), &self.last) {
            Err(Errno::ENOENT) if self.folder.status.links > 0 => Ok(None),
            status => status.map(Some),
        }
    }

    /// The kernel guards only the mount points of the namespace that asks, which is not the run's.
    pub fn ensure_not_mounted_on(&self, held: &Status) -> Result<()> {
        if held.mount == self.folder.status.mount { Ok(()) } else { Err(Errno::EBUSY) }
    }
}

fn is_proper(name: &[u8]) -> bool {
    !matches!(name, b"" | b"." | b"..")
}

/// Whether a relative path holds only proper names, so that without links its text is already resolved.
pub fn is_plain(path: &[u8]) -> bool {
    path.split(|&byte| byte == b'/').all(is_proper)
}

/// Of a link in `/proc`, whether it stands for a descriptor.
fn is_descriptor_link(path: &[u8]) -> bool {
    path.rsplit(|&byte| byte == b'/').nth(1) == Some(b"fd")
}

/// Where a symbolic link leads.
enum Lead {
    Text(Vec<u8>),
    /// A link of `/proc` that goes straight to an object.
    Jump(OwnedFd),
}

impl Request<'_> {
    /// The object, and the path as the caller gave it.
    pub fn operand(&self, operand: Operand) -> Result<(Object, Vec<u8>)> {
        let path = self.path_of(operand)?;
        Ok((self.resolve(operand, &path)?, path))
    }

    /// Our one copy of an operand's path; empty for a descriptor.
    pub fn path_of(&self, operand: Operand) -> Result<Vec<u8>> {
        match operand {
            Operand::Path { address, flags, .. } if address != 0 || flags & libc::AT_EMPTY_PATH == 0 => {
                self.caller.read_path(address)
            }
            _ => Ok(Vec::new()),
        }
    }

    pub fn resolve(&self, operand: Operand, path: &[u8]) -> Result<Object> {
        let fd = match operand {
            Operand::Path { at, flags, .. } if path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 => {
                let target = self.caller.locate(at)?;
                if matches!(self.call.number, libc::SYS_execveat | libc::SYS_linkat) {
                    self.ensure_not_anothers_deleted(target.as_fd())?;
                }
                target
            }
            Operand::Path { at, .. } => {
                return self.find(self.start(at, path)?.as_ref(), path, operand.follows());
            }
            Operand::Held(fd) | Operand::Opened(fd) if fd < 0 => return Err(Errno::EBADF),
            Operand::Held(fd) => self.caller.locate(fd)?,
            Operand::Opened(fd) => {
                let file = self.caller.take(fd)?;
                if fcntl(&file, FcntlArg::F_GETFL)? & libc::O_PATH != 0 {
                    return Err(Errno::EBADF);
                }
                file
            }
        };
        self.visible(self.run.view.object(fd, None)?)
    }

    fn visible(&self, object: Object) -> Result<Object> {
        self.ensure_own_party(object.fd.as_fd(), &object.status).map(|()| object)
    }

    /// The entry, and the path as the caller gave it.
    pub fn entry_operand(&self, at: RawFd, address: u64) -> Result<(Entry, Vec<u8>)> {
        let path = self.caller.read_path(address)?;
        Ok((self.entry(self.start(at, &path)?.as_ref(), &path)?, path))
    }

    /// The folder from which `path` is resolved; `None` is the root.
    pub fn start(&self, at: RawFd, path: &[u8]) -> Result<Option<OwnedFd>> {
        match path.first() {
            None => Err(Errno::ENOENT),
            Some(b'/') => Ok(None),
            Some(_) => self.caller.locate(at).map(Some),
        }
    }

    /// Resolves all of `path` but its last name.
    pub fn entry(&self, start: Option<&OwnedFd>, path: &[u8]) -> Result<Entry> {
        let end = path.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
        let begin = path[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        // The dot makes the kernel check that the folder may be searched, as it would before the last name.
        let above = [if end == 0 { b"/" } else { &path[..begin] }, b"."].concat();
        let (folder, last) = (self.find(start, &above, true)?, &path[begin..end]);
        let name = folder.name.join(last);
        Ok(Entry { folder, last: CString::new(last).or(Err(Errno::EINVAL))?, slash: end < path.len(), name })
    }

    /// Resolves `path`, following a link at its end if `follow` is set.
    pub fn find(&self, start: Option<&OwnedFd>, path: &[u8], follow: bool) -> Result<Object> {
        self.visible(self.find_any(start, path, follow)?)
    }

    fn find_any(&self, start: Option<&OwnedFd>, path: &[u8], follow: bool) -> Result<Object> {
        let view = &self.run.view;
        let flags = holding(follow);
        let start = start.filter(|_| !path.starts_with(b"/"));
        let (folder, relative) = (start.unwrap_or(&view.root).as_fd(), beneath_root(path));
        match open_without_links(folder, relative, flags) {
            Ok(fd) => {
                let text = path.strip_suffix(b"/.").or(path.strip_suffix(b"/")).unwrap_or(path);
                return view.object(fd, text.strip_prefix(b"/").is_some_and(is_plain).then_some(text));
            }
            Err(Errno::ELOOP) => {}
            Err(errno) => return Err(errno),
        }
        view.object(
            view.follow_plain_links(start, relative, flags)
                .or_else(|_| self.walk(folder, relative, flags))?,
            None,
        )
    }

    /// Resolves name by name, following each link by hand.
    fn walk(&self, start: BorrowedFd, path: &[u8], flags: OFlag) -> Result<OwnedFd> {
        let (mut base, mut reached, mut rest, mut links) = (start, None::<OwnedFd>, path.to_vec(), 0);
        loop {
            let here = reached.as_ref().map_or(base, AsFd::as_fd);
            let (name, tail) =
                rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
            let is_last = tail.iter().all(|&byte| byte == b'/');
            let next = match open_without_links(here, name, holding(false)) {
                Err(Errno::EACCES) if tail.is_empty() && flags == holding(true) => {
                    return self.own_descriptor(here, name);
                }
                next => next?,
            };
            let status = Status::of(next.as_fd())?;
            let follows = status.is(libc::S_IFLNK) && !(tail.is_empty() && flags.contains(OFlag::O_NOFOLLOW));
            let lead = if follows {
                links += 1;
                if links > MAX_LINKS {
                    return Err(Errno::ELOOP);
                }
                if is_last {
                    self.may_follow(here, &status)?;
                }
                self.lead(here, name, next.as_fd(), &status)?
            } else {
                Lead::Jump(next)
            };
            match lead {
                Lead::Jump(fd) if tail.is_empty() => return Ok(fd),
                Lead::Jump(fd) if is_last => {
                    return Status::of(fd.as_fd())?.is(libc::S_IFDIR).then_some(fd).ok_or(Errno::ENOTDIR);
                }
                Lead::Jump(fd) => (reached, rest) = (Some(fd), beneath_root(tail).to_vec()),
                Lead::Text(text) if text.starts_with(b"/") => {
                    (base, reached) = (self.run.view.root.as_fd(), None);
                    rest = beneath_root(&[&text, tail].concat()).to_vec();
                }
                Lead::Text(text) => rest = [&text, tail].concat(),
            }
            if follows && rest.len() <= MAX_PATH {
                match open_without_links(reached.as_ref().map_or(base, AsFd::as_fd), &rest, flags) {
                    Err(Errno::ELOOP | Errno::EACCES) => {}
                    result => return result,
                }
            }
        }
    }

    /// `/proc/self/fd/N` of a caller that is not dumpable, whose folder then admits nobody but the caller.
    fn own_descriptor(&self, folder: BorrowedFd, name: &[u8]) -> Result<OwnedFd> {
        let view = &self.run.view;
        let own = format!("/proc/{}/fd", self.caller.status()?.number("NStgid", 10)?);
        if !view.mounts.is_proc(Status::of(folder)?.mount) || view.kernel_text(folder)? != own.as_bytes() {
            return Err(Errno::EACCES);
        }
        let number = str::from_utf8(name).ok().and_then(|name| name.parse().ok());
        let target = number.and_then(|number| self.caller.take(number).ok()).ok_or(Errno::ENOENT)?;
        self.ensure_not_anothers_deleted(target.as_fd()).map(|()| target)
    }

    fn lead(&self, folder: BorrowedFd, name: &[u8], link: BorrowedFd, status: &Status) -> Result<Lead> {
        let view = &self.run.view;
        if view.mounts.is_proc(status.mount) {
            let path = view.kernel_text(link)?;
            view.ensure_visible(&path)?;
            if within_process(&path)?.is_some() {
                self.ensure_own_party(link, status)?;
                let target = openat(folder, name, OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
                if is_descriptor_link(&path) {
                    self.ensure_not_anothers_deleted(target.as_fd())?;
                }
                return Ok(Lead::Jump(target));
            }
        }
        self.link_text(link, status).map(Lead::Text)
    }

    /// What the caller would read from a symbolic link.
    pub fn link_text(&self, link: BorrowedFd, status: &Status) -> Result<Vec<u8>> {
        if self.run.view.mounts.is_proc(status.mount) {
            let path = self.run.view.kernel_text(link)?;
            if path == b"/proc/self" || path == b"/proc/thread-self" {
                let caller = self.caller.status()?;
                let (process, thread) = (caller.number("NStgid", 10)?, caller.number("NSpid", 10)?);
                let text = if path == b"/proc/self" {
                    process.to_string()
                } else {
                    format!("{process}/task/{thread}")
                };
                return Ok(text.into());
            } else if is_descriptor_link(&path) && self.run.parted().is_some() && self.run.hooks.is_none() {
                return self.descriptor_text(&path);
            }
        }
        Ok(readlinkat(link, c"")?.into_vec())
    }

    /// The kernel's `protected_symlinks`, for a last link that we follow in its place.
    pub fn may_follow(&self, folder: BorrowedFd, link: &Status) -> Result<()> {
        const SHARED: u32 = libc::S_ISVTX | libc::S_IWOTH;
        if link.owner == self.run.identity.uid || !*PROTECTED_SYMLINKS {
            return Ok(());
        }
        let folder = Status::of(folder)?;
        if folder.mode & SHARED == SHARED && folder.owner != link.owner { Err(Errno::EACCES) } else { Ok(()) }
    }
}
