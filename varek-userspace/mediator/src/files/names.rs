//! Making and removing names.

use std::os::fd::RawFd;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::sys::stat::{Mode, SFlag, mkdirat, mknodat};
use nix::unistd::{UnlinkatFlags, linkat, symlinkat, unlinkat};
use varek_common::{Action, ORDINARY_NAME, flags};
use varek_evidence::Reason;
use varek_policy::Question;
use varek_sys::mediate::files::Status;

use super::only;
use crate::claim::Claim;
use crate::request::{Reply, Request};
use crate::resolve::{Entry, Operand};
use crate::view::Name;

/// What `mkdir` or `mknod` makes.
#[derive(Clone, Copy)]
pub enum Node {
    Folder,
    Special { device: u32 },
}

impl Entry {
    /// The kernel's checks on a name that a call is to make.
    pub fn ensure_free(&self, for_folder: bool) -> Result<()> {
        if !self.is_proper() || self.status()?.is_some() {
            return Err(Errno::EEXIST);
        }
        if self.slash && !for_folder { Err(Errno::ENOENT) } else { Ok(()) }
    }

    pub(super) fn ordinary_sibling(&self) -> Name {
        self.folder.name.join(ORDINARY_NAME)
    }
}

impl<'a> Claim<'a> {
    /// The condition on giving this claim's name to a symbolic link, which would lead round any rules beneath it.
    pub(super) fn fit_for_symlink(self, sibling: &'a Name) -> Self {
        let question = Question::SameBeneath { one: self.resolved, other: sibling.text() };
        self.provided(question, Reason::SymlinkRulesDiffer, Errno::EACCES)
    }

    /// The condition on giving this claim's name to the object at `from`. On `EXDEV`, tools copy instead.
    pub(super) fn gaining_nothing_on(self, from: &'a [u8]) -> Self {
        self.provided(Question::GainsNothing { from, to: self.resolved }, Reason::RightsGained, Errno::EXDEV)
    }
}

impl Request<'_> {
    pub fn make(&self, at: RawFd, address: u64, mode: u32, node: Node) -> Result<Reply> {
        let action = match (node, mode & libc::S_IFMT) {
            (Node::Folder, _) => Action::Mkdir,
            (_, 0 | libc::S_IFREG | libc::S_IFCHR | libc::S_IFBLK | libc::S_IFIFO | libc::S_IFSOCK) => {
                Action::Mknod
            }
            (_, libc::S_IFDIR) => return Err(Errno::EPERM),
            _ => return Err(Errno::EINVAL),
        };
        let (entry, target) = self.entry_operand(at, address)?;
        entry.ensure_free(action == Action::Mkdir)?;
        let claims = [self.entry_claim(action, &target, &entry, flags::MAKE)?];
        self.caller.lend_umask()?;
        self.ensure_waiting()?;
        let (kind, mode) = (SFlag::from_bits_truncate(mode), Mode::from_bits_truncate(mode));
        let made = self.permit(&claims, entry.at())?.act(|(folder, name)| {
            let _steady = self.run.view.keep_names();
            match node {
                Node::Folder => mkdirat(folder, name, mode),
                Node::Special { device } => mknodat(folder, name, kind, mode, device.into()),
            }
        });
        made.map(Reply::zero)
    }

    pub fn symlink(&self, text: u64, at: RawFd, address: u64) -> Result<Reply> {
        let text = self.caller.read_path(text)?;
        if text.is_empty() {
            return Err(Errno::ENOENT);
        }
        let (entry, target) = self.entry_operand(at, address)?;
        entry.ensure_free(false)?;
        let claim = self.entry_claim(Action::Symlink, &target, &entry, flags::MAKE)?;
        let sibling = entry.ordinary_sibling();
        let claims = [claim, claim.fit_for_symlink(&sibling)];
        self.ensure_waiting()?;
        let made = self.permit(&claims, entry.at())?.act(|(folder, name)| {
            let _steady = self.run.view.keep_names();
            symlinkat(&text[..], folder, name)
        });
        made.map(Reply::zero)
    }

    pub fn link(&self, old: (RawFd, u64), new: (RawFd, u64), flags: i32) -> Result<Reply> {
        let follows =
            only(flags, libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH)? & libc::AT_SYMLINK_FOLLOW != 0;
        let flags = if follows { flags } else { flags | libc::AT_SYMLINK_NOFOLLOW };
        let (file, old_target) = self.operand(Operand::Path { at: old.0, address: old.1, flags })?;
        let (entry, new_target) = self.entry_operand(new.0, new.1)?;
        entry.ensure_free(false)?;
        if file.status.mount != entry.folder.status.mount {
            return Err(Errno::EXDEV);
        }
        // Of the files with no name, the kernel links only those made with `O_TMPFILE`, which have none to lose.
        let from = (file.status.links > 0)
            .then(|| self.file_claim(Action::LinkFrom, &old_target, &file.name, Some(flags::LINK_FROM)))
            .transpose()?;
        let to = self.entry_claim(Action::LinkTo, &new_target, &entry, flags::MAKE)?;
        let sibling = entry.ordinary_sibling();
        let as_symlink = file.status.is(libc::S_IFLNK).then(|| to.fit_for_symlink(&sibling));
        let gaining_nothing = from.map(|from| to.gaining_nothing_on(from.resolved));
        let unasked = from.and_then(|_| self.unless_asked(to));
        let claims =
            Vec::from_iter([from, Some(to), as_symlink, gaining_nothing, unasked].into_iter().flatten());
        // Without root, a view gives the new name another inode number, at which `git clone` gives up. On `EXDEV` it
        // copies, and a copy of a read-only file is as good.
        let may_be_copied = file.status.mode & 0o222 == 0 && self.is_in_view(&entry);
        let is_own = !self.run.has_foreign_links(&file);
        self.ensure_waiting()?;
        let permit = self.permit(&claims, (&file, entry.at()))?;
        self.spare_host_device(&claims[0], &file.status, &file)?;
        let linked = permit.act(|(file, (folder, name))| {
            let _steady = self.run.view.keep_names();
            let link = || {
                linkat(AT_FDCWD, file.link().as_c_str(), folder, name, AtFlags::AT_SYMLINK_FOLLOW)?;
                if may_be_copied && Status::at(folder, name).is_ok_and(|new| new.inode != file.status.inode) {
                    return unlinkat(folder, name, UnlinkatFlags::NoRemoveDir).and(Err(Errno::EXDEV));
                }
                Ok(())
            };
            self.run.hard_links.make(file, (folder, name), is_own, link)
        });
        linked.map(Reply::zero)
    }

    pub fn remove(&self, at: RawFd, address: u64, flags: i32) -> Result<Reply> {
        let folder = only(flags, libc::AT_REMOVEDIR)? != 0;
        let (entry, target) = self.entry_operand(at, address)?;
        match entry.last.to_bytes() {
            _ if entry.is_proper() => {}
            _ if !folder => return Err(Errno::EISDIR),
            b"." => return Err(Errno::EINVAL),
            b".." => return Err(Errno::ENOTEMPTY),
            _ => return Err(Errno::EBUSY),
        }
        let _steady = self.run.view.keep_names();
        let held = entry.status()?.ok_or(Errno::ENOENT)?;
        if entry.slash && !folder {
            return Err(if held.is(libc::S_IFDIR) { Errno::EISDIR } else { Errno::ENOTDIR });
        }
        let (action, how) = if folder {
            (Action::Rmdir, UnlinkatFlags::RemoveDir)
        } else {
            (Action::Unlink, UnlinkatFlags::NoRemoveDir)
        };
        let claims = [self.entry_claim(action, &target, &entry, flags::REMOVE)?];
        self.ensure_waiting()?;
        let permit = self.permit(&claims, &entry)?;
        if !folder {
            self.spare_host_device(&claims[0], &held, &entry.folder)?;
        }
        permit.act(|entry| {
            if held.is(libc::S_IFDIR) == folder {
                entry.ensure_not_mounted_on(&held)?;
            }
            self.run.hard_links.remove(&held, || unlinkat(&entry.folder.fd, entry.last.as_c_str(), how))
        })?;

        Ok(Reply::Value(0))
    }
}
