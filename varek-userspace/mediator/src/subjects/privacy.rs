//! What one party may not reach of another: its folders in `/proc`, its nameless files, and its abstract sockets.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use nix::Result;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl, openat};
use nix::sys::socket::{UnixAddr, getsockname};
use nix::sys::stat::Mode;
use varek_policy::{Question, Verdict};
use varek_sys::mediate::files::Status;

use super::Subjects;
use crate::request::{Request, lock};
use crate::view::{DELETED, Name, Object, beneath_root};

const MAX_ABSTRACT_NAMES: usize = 1 << 16;

/// The party that first bound each name. It keeps it, so that no other can take it between a check and a connect.
pub type AbstractNames = HashMap<Vec<u8>, u32>;

/// The kernel calls such a file `FOLDER/#INODE (deleted)`.
fn is_tmpfile(text: &[u8]) -> bool {
    let name = text.strip_suffix(DELETED).and_then(|path| path.rsplit(|&byte| byte == b'/').next());
    matches!(name, Some([b'#', number @ ..]) if number.iter().all(u8::is_ascii_digit))
}

impl Request<'_> {
    /// Another party's folder in `/proc` is absent, as init's is. So is its `O_TMPFILE` file, which could
    /// otherwise be linked into the caller's own folder with no rule for where it lies.
    pub fn ensure_own_party(&self, object: BorrowedFd, status: &Status) -> Result<()> {
        let view = &self.run.view;
        let Some(subjects) = self.run.parted() else { return Ok(()) };
        if !view.mounts.is_proc(status.mount) {
            // Any other file may have lost its name to a rename since it was found.
            let is_unnamed =
                status.links == 0 && status.is(libc::S_IFREG) && is_tmpfile(&view.kernel_text(object)?);
            return if is_unnamed && !self.holds(object, status) { Err(Errno::ENOENT) } else { Ok(()) };
        }
        let path = view.kernel_text(object)?;
        let name = path.split(|&byte| byte == b'/' || byte == b' ').nth(2).unwrap_or_default();
        match str::from_utf8(name).ok().and_then(|name| name.parse().ok()) {
            Some(process) if lock(&subjects.lineage).party_of(process) != Some(self.actor.party) => {
                Err(Errno::ENOENT)
            }
            _ => Ok(()),
        }
    }

    /// What a link in a folder of descriptors leads to. A deleted file has no other way to it, and an `O_PATH`
    /// descriptor may have come from another party's folder, so it counts only for a caller that has it open in earnest.
    pub fn ensure_not_anothers_deleted(&self, target: BorrowedFd) -> Result<()> {
        if self.run.parted().is_none() {
            return Ok(());
        }
        let object = self.run.view.object(target.try_clone_to_owned().or(Err(Errno::EMFILE))?, None)?;
        let is_anothers = object.is_deleted && !object.status.is(libc::S_IFDIR) && !self.may_reopen(&object);
        if is_anothers { Err(Errno::ENOENT) } else { Ok(()) }
    }

    /// The text of a link in a folder of descriptors, at `path`. For the same reason, it names only a file that the
    /// caller has open in earnest or may look up.
    pub fn descriptor_text(&self, path: &[u8]) -> Result<Vec<u8>> {
        let view = &self.run.view;
        let target = openat(&view.root, beneath_root(path), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?;
        let (text, object) = (view.kernel_text(target.as_fd())?, view.object(target, None)?);
        let may_look_up =
            |path| self.policy.solver.decide(&Question::Lookup { path }).verdict == Verdict::Satisfied;
        let is_open =
            !text.starts_with(b"/") || matches!(&object.name, Name::Path(path) if may_look_up(path));
        if is_open || self.may_reopen(&object) { Ok(text) } else { Err(Errno::EACCES) }
    }

    /// Whether the caller may reopen an object that no rule speaks of. `O_PATH` opens pass us by and can reach
    /// another party's descriptors, so the caller must already have it open in earnest.
    pub fn may_reopen(&self, object: &Object) -> bool {
        self.run.parted().is_none() || self.holds(object.fd.as_fd(), &object.status)
    }

    fn holds(&self, object: BorrowedFd, status: &Status) -> bool {
        let is_in_earnest =
            |file: BorrowedFd| fcntl(file, FcntlArg::F_GETFL).is_ok_and(|it| it & libc::O_PATH == 0);
        if is_in_earnest(object) {
            return true;
        }
        let is_object = |number| -> Result<bool> {
            let file = self.caller.take(number)?;
            Ok(Status::of(file.as_fd())?.inode == status.inode && is_in_earnest(file.as_fd()))
        };
        let listing = self.caller.open("fd", OFlag::O_RDONLY).and_then(Dir::from_fd);
        let listed = listing.into_iter().flatten().flatten();
        let numbers = listed.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        // A caller that is not dumpable keeps that list to itself.
        (0..3).chain(numbers).any(|number| is_object(number) == Ok(true))
    }

    /// Runs `bind`, and notes the name as the caller's party's. An empty name may have the kernel choose one.
    pub fn bind_abstract(
        &self,
        socket: BorrowedFd,
        name: &[u8],
        bind: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Some(subjects) = self.run.parted() else { return bind() };
        if !name.is_empty() {
            return self.claim_abstract(subjects, name).and_then(|()| bind());
        }
        bind()?;
        let chosen = getsockname::<UnixAddr>(socket.as_raw_fd())?;
        self.claim_abstract(subjects, chosen.as_abstract().unwrap_or_default())
    }

    fn claim_abstract(&self, subjects: &Subjects, name: &[u8]) -> Result<()> {
        let mut names = lock(&subjects.abstract_names);
        if names.len() >= MAX_ABSTRACT_NAMES && !names.contains_key(name) {
            return Err(Errno::ENOBUFS);
        }
        let owner = *names.entry(name.to_vec()).or_insert(self.actor.party);
        if owner == self.actor.party { Ok(()) } else { Err(Errno::EADDRINUSE) }
    }

    /// Whether an abstract name is the caller's party's. One that nobody has bound refuses the connection.
    pub fn owns_abstract(&self, name: &[u8]) -> Result<bool> {
        let Some(subjects) = self.run.parted() else { return Ok(true) };
        let owner = lock(&subjects.abstract_names).get(name).copied();
        Ok(owner.ok_or(Errno::ECONNREFUSED)? == self.actor.party)
    }
}
