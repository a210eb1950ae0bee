//! Reading metadata.

use std::os::fd::{AsFd, BorrowedFd, RawFd};

use nix::Result;
use nix::errno::Errno;
use varek_common::{Action, flags};
use varek_policy::Question;
use varek_sys::mediate::files;

use super::{FINDING, MAX_XATTR_SIZE, only};
use crate::claim::Claim;
use crate::judge::Use;
use crate::request::{Reply, Request};
use crate::resolve::{Operand, holding, is_plain};
use crate::view::{Object, link_to, open_without_links};

impl Request<'_> {
    pub fn stat(&self, operand: Operand, out: u64) -> Result<Reply> {
        let bytes = self.look_up(Action::Stat, operand, files::stat)?;
        self.copy_out(out, &bytes).map(Reply::zero)
    }

    pub fn statx(&self, at: RawFd, address: u64, flags: i32, mask: u32, out: u64) -> Result<Reply> {
        let sync = only(flags, FINDING | libc::AT_NO_AUTOMOUNT | libc::AT_STATX_SYNC_TYPE)?
            & libc::AT_STATX_SYNC_TYPE;
        if sync == libc::AT_STATX_SYNC_TYPE || mask & libc::STATX__RESERVED.cast_unsigned() != 0 {
            return Err(Errno::EINVAL);
        }
        let operand = Operand::Path { at, address, flags };
        let bytes = self.look_up(Action::Stat, operand, |object| files::statx(object, sync, mask))?;
        self.copy_out(out, &bytes).map(Reply::zero)
    }

    pub fn statfs(&self, operand: Operand, out: u64) -> Result<Reply> {
        let bytes = self.look_up(Action::Statfs, operand, files::statfs)?;
        self.copy_out(out, &bytes).map(Reply::zero)
    }

    pub fn access(&self, at: RawFd, address: u64, mode: i32, flags: i32) -> Result<Reply> {
        only(mode, libc::R_OK | libc::W_OK | libc::X_OK)?;
        let (object, target) =
            self.operand(Operand::Path { at, address, flags: only(flags, FINDING | libc::AT_EACCESS)? })?;
        let wanted = match (mode & libc::W_OK, mode & libc::R_OK) {
            (0, _) => Use::Lookup,
            (_, 0) => Use::Probe(flags::WRONLY),
            _ => Use::Probe(flags::RDWR),
        };
        self.use_object(Action::Access, &target, &object, wanted, |object| {
            files::access(object.fd.as_fd(), mode)
        })
        .map(Reply::zero)
    }

    pub fn readlink(&self, at: RawFd, address: u64, out: u64, size: i32) -> Result<Reply> {
        let size = usize::try_from(size).ok().filter(|&size| size > 0).ok_or(Errno::EINVAL)?;
        if address == 0 {
            return Err(Errno::EFAULT);
        }
        let (link, target) = self.operand(Operand::Path { at, address, flags: FINDING })?;
        if !link.status.is(libc::S_IFLNK) {
            return Err(if target.is_empty() { Errno::ENOENT } else { Errno::EINVAL });
        }
        let read = |link: &Object| self.link_text(link.fd.as_fd(), &link.status);
        let mut text = self.use_object(Action::Readlink, &target, &link, Use::Lookup, read)?;
        text.truncate(size);
        self.copy_out(out, &text).map(|()| Reply::count(text.len()))
    }

    pub fn get_xattr(&self, operand: Operand, name: u64, out: u64, size: u64) -> Result<Reply> {
        let name = self.xattr_name(name)?;
        self.read_xattrs(operand, out, size, |object, buffer| {
            files::get_xattr(&link_to(object), &name, buffer)
        })
    }

    pub fn list_xattrs(&self, operand: Operand, out: u64, size: u64) -> Result<Reply> {
        self.read_xattrs(operand, out, size, |object, buffer| files::list_xattrs(&link_to(object), buffer))
    }

    pub fn watch(&self, inotify: RawFd, address: u64, mask: u32) -> Result<Reply> {
        let inotify = self.caller.take(inotify)?;
        let flags = if mask & libc::IN_DONT_FOLLOW == 0 { 0 } else { libc::AT_SYMLINK_NOFOLLOW };
        let (object, target) = self.operand(Operand::Path { at: libc::AT_FDCWD, address, flags })?;
        if mask & libc::IN_ONLYDIR != 0 && !object.status.is(libc::S_IFDIR) {
            return Err(Errno::ENOTDIR);
        }
        let add =
            |object: &Object| files::add_watch(inotify.as_fd(), &object.link(), mask & !libc::IN_DONT_FOLLOW);
        self.use_object(Action::Watch, &target, &object, Use::Lookup, add)
            .map(|watch| Reply::Value(watch.into()))
    }

    fn read_xattrs(
        &self,
        operand: Operand,
        out: u64,
        size: u64,
        read: impl FnOnce(BorrowedFd, &mut [u8]) -> Result<usize>,
    ) -> Result<Reply> {
        let mut buffer = vec![0; size.min(MAX_XATTR_SIZE) as usize];
        let length = self.look_up(Action::ReadXattr, operand, |object| read(object, &mut buffer))?;
        buffer.truncate(length);
        self.copy_out(out, &buffer).map(|()| Reply::count(length))
    }

    fn look_up<R>(
        &self,
        action: Action,
        operand: Operand,
        read: impl FnOnce(BorrowedFd) -> Result<R>,
    ) -> Result<R> {
        let (view, path) = (&self.run.view, self.path_of(operand)?);
        // The fast way: a path that leads through no link is its own resolved name.
        if let Some(relative) = path.strip_prefix(b"/")
            && is_plain(relative)
            && view.mounts.is_ordinary(&path)
        {
            match open_without_links(view.root.as_fd(), relative, holding(operand.follows())) {
                Err(Errno::ELOOP) => {}
                found => {
                    let claims = [Claim::new(action, &path, &path, Question::Lookup { path: &path })];
                    return self.permit(&claims, found?)?.act(|found| read(found.as_fd()));
                }
            }
        }
        self.use_object(action, &path, &self.resolve(operand, &path)?, Use::Lookup, |object| {
            read(object.fd.as_fd())
        })
    }
}
