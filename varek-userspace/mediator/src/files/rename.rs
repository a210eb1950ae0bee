//! Renaming, which must never give an object, or anything beneath it, rights that it lacked.

use std::os::fd::RawFd;
use std::sync::LazyLock;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use varek_common::{Action, flags};
use varek_evidence::Reason;
use varek_policy::Question;
use varek_sys::mediate::files::{self, Status};

use crate::claim::Claim;
use crate::mounts::is_within;
use crate::request::{Reply, Request};
use crate::resolve::Entry;

impl Request<'_> {
    pub fn rename(&self, old: (RawFd, u64), new: (RawFd, u64), how: u32) -> Result<Reply> {
        let exchange = how & libc::RENAME_EXCHANGE != 0;
        if how & !(libc::RENAME_NOREPLACE | libc::RENAME_WHITEOUT) != 0 && how != libc::RENAME_EXCHANGE {
            return Err(Errno::EINVAL);
        }
        let (old, old_target) = self.entry_operand(old.0, old.1)?;
        let (new, new_target) = self.entry_operand(new.0, new.1)?;
        // The verdict depends on whether a name holds a folder, a link or a file, and the kernel goes by the name.
        let _frozen = self.run.view.freeze_names();
        let (moved, displaced) = check_as_the_kernel_does(&old, &new, how)?;

        let in_view = self.moves_folder_in_view(&old, &moved, how);

        let words = if exchange { [flags::EXCHANGE; 2] } else { [flags::RENAME_FROM, flags::RENAME_TO] };
        let from = self.entry_claim(Action::RenameFrom, &old_target, &old, words[0])?;
        let to = self.entry_claim(Action::RenameTo, &new_target, &new, words[1])?;
        let to = Claim { replaces: displaced.is_some(), ..to };
        let siblings = [new.ordinary_sibling(), old.ordinary_sibling()];
        let way_back = displaced.filter(|_| exchange).map(|object| (object, to, from, &siblings[1]));
        let moves = [Some((moved, from, to, &siblings[0])), way_back];
        let mut claims = vec![from, to];
        for (object, source, destination, sibling) in moves.iter().flatten() {
            claims.extend(object.is(libc::S_IFLNK).then(|| destination.fit_for_symlink(sibling)));
            if object.is(libc::S_IFDIR) {
                let question = Question::SameBeneath { one: source.resolved, other: destination.resolved };
                claims.push(destination.provided(question, Reason::FolderRulesDiffer, Errno::EXDEV));
            } else if object.is(libc::S_IFLNK) || object.links > 1 {
                claims.extend(self.unless_asked(*destination));
            }
            claims.push(destination.gaining_nothing_on(source.resolved));
        }

        self.ensure_waiting()?;
        let permit = self.permit(&claims, (&old, &new))?;
        self.spare_host_device(&from, &moved, &old.folder)?;
        displaced.map_or(Ok(()), |object| self.spare_host_device(&to, &object, &new.folder))?;
        permit.act(|(old, new)| {
            old.ensure_not_mounted_on(&moved)?;
            displaced.map_or(Ok(()), |object| new.ensure_not_mounted_on(&object))?;
            let rename = if in_view { super::folders::rename } else { files::rename };
            let rename = || rename(old.at(), new.at(), how);
            match displaced.filter(|object| !exchange && object.inode != moved.inode) {
                Some(replaced) => self.run.hard_links.remove(&replaced, rename),
                None => rename(),
            }
        })?;
        Ok(Reply::Value(0))
    }
}

/// The errors that come before the kernel asks its hooks. Returns what the two names hold.
fn check_as_the_kernel_does(old: &Entry, new: &Entry, how: u32) -> Result<(Status, Option<Status>)> {
    let (exchange, keep) = (how & libc::RENAME_EXCHANGE != 0, how & libc::RENAME_NOREPLACE != 0);
    let unless = |wrong: bool, errno| if wrong { Err(errno) } else { Ok(()) };
    unless(old.folder.status.mount != new.folder.status.mount, Errno::EXDEV)?;
    unless(!old.is_proper(), Errno::EBUSY)?;
    unless(!new.is_proper(), if keep { Errno::EEXIST } else { Errno::EBUSY })?;
    let (moved, displaced) = (old.status()?.ok_or(Errno::ENOENT)?, new.status()?);
    unless(keep && displaced.is_some(), Errno::EEXIST)?;
    unless(exchange && displaced.is_none(), Errno::ENOENT)?;
    let at_new = if exchange { displaced.unwrap_or(moved) } else { moved };
    let misplaced_slash = old.slash && !moved.is(libc::S_IFDIR) || new.slash && !at_new.is(libc::S_IFDIR);
    unless(misplaced_slash && *SLASHES_COME_FIRST, Errno::ENOTDIR)?;
    let holds = |outer: &Entry, inner: &Entry| {
        !outer.name.text().is_empty() && is_within(inner.folder.name.text(), outer.name.text())
    };
    unless(holds(old, new), Errno::EINVAL)?;
    unless(holds(new, old), if exchange { Errno::EINVAL } else { Errno::ENOTEMPTY })?;
    unless(misplaced_slash, Errno::ENOTDIR)?;
    Ok((moved, displaced))
}

/// Kernels differ on whether a slash after a file's name is noticed before a move into itself. Ask with a rename
/// that has both faults, in a file system that can rename nothing.
static SLASHES_COME_FIRST: LazyLock<bool> = LazyLock::new(|| {
    files::rename((AT_FDCWD, c"/proc/tty/drivers/"), (AT_FDCWD, c"/proc/tty"), 0) != Err(Errno::ENOTEMPTY)
});
