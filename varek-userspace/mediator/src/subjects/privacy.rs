//! What one party may not reach of another: its folders in `/proc`, its pipes and memfds, and its abstract sockets.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use nix::Result;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::socket::{UnixAddr, getsockname};
use varek_sys::mediate::files::Status;

use super::Subjects;
use crate::request::{Request, lock};
use crate::view::Object;

const MAX_ABSTRACT_NAMES: usize = 1 << 16;

/// The party that first bound each name. It keeps it, so that no other can take it between a check and a connect.
pub type AbstractNames = HashMap<Vec<u8>, u32>;

impl Request<'_> {
    /// Another party's folder in `/proc` is absent, as init's is.
    pub fn ensure_own_party(&self, object: BorrowedFd, status: &Status) -> Result<()> {
        let view = &self.run.view;
        let Some(subjects) = self.run.parted().filter(|_| view.mounts.is_proc(status.mount)) else {
            return Ok(());
        };
        let path = view.kernel_text(object)?;
        let name = path.split(|&byte| byte == b'/' || byte == b' ').nth(2).unwrap_or_default();
        match str::from_utf8(name).ok().and_then(|name| name.parse().ok()) {
            Some(process) if lock(&subjects.lineage).party_of(process) != Some(self.actor.party) => {
                Err(Errno::ENOENT)
            }
            _ => Ok(()),
        }
    }

    /// Whether the caller may reopen an object that no rule speaks of. `O_PATH` opens pass us by and can reach
    /// another party's descriptors, so the caller must already have it open in earnest.
    pub fn may_reopen(&self, object: &Object) -> bool {
        let is_in_earnest =
            |file: &OwnedFd| fcntl(file, FcntlArg::F_GETFL).is_ok_and(|it| it & libc::O_PATH == 0);
        if self.run.parted().is_none() || is_in_earnest(&object.fd) {
            return true;
        }
        let is_object = |number| -> Result<bool> {
            let file = self.caller.take(number)?;
            Ok(Status::of(file.as_fd())?.inode == object.status.inode && is_in_earnest(&file))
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
