//! Changing a file's size, mode, owner, times or attributes.

use std::os::fd::AsFd;

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, fcntl};
use nix::sys::stat::{FchmodatFlags, Mode, UtimensatFlags, fchmodat, utimensat};
use nix::sys::time::TimeSpec;
use nix::unistd::{fchownat, ftruncate, truncate};
use varek_common::{Action, flags};
use varek_sys::mediate::{files, task};

use super::{MAX_XATTR_SIZE, only};
use crate::judge::Use;
use crate::request::{Reply, Request};
use crate::resolve::Operand;
use crate::view::Object;

/// How a call lays out its two times.
#[derive(Clone, Copy)]
pub enum Times {
    #[cfg(target_arch = "x86_64")]
    Seconds,
    #[cfg(target_arch = "x86_64")]
    Microseconds,
    Nanoseconds,
}

impl Request<'_> {
    pub fn truncate(&self, operand: Operand, length: i64) -> Result<Reply> {
        let size = u64::try_from(length).or(Err(Errno::EINVAL))?;
        let (file, target) = self.operand(operand)?;
        let by_descriptor = matches!(operand, Operand::Opened(_));
        if !by_descriptor && file.status.is(libc::S_IFDIR) {
            return Err(Errno::EISDIR);
        }
        if !file.status.is(libc::S_IFREG)
            || by_descriptor && fcntl(&file.fd, FcntlArg::F_GETFL)? & libc::O_ACCMODE == libc::O_RDONLY
        {
            return Err(Errno::EINVAL);
        }
        let resize = |file: &Object| {
            if size > file.status.size && size > task::file_size_limit(self.call.tid)? {
                return self.caller.raise(libc::SIGXFSZ).and(Err(Errno::EFBIG));
            }
            if by_descriptor {
                ftruncate(file.fd.as_fd(), length)
            } else {
                truncate(file.link().as_c_str(), length)
            }
        };
        self.use_object(Action::Truncate, &target, &file, Use::Content(flags::REMOVE), resize)
            .map(Reply::zero)
    }

    pub fn chmod(&self, operand: Operand, mode: u32) -> Result<Reply> {
        self.change(Action::Chmod, operand, |object| {
            if object.status.is(libc::S_IFLNK) {
                return Err(Errno::EOPNOTSUPP);
            }
            fchmodat(
                AT_FDCWD,
                object.link().as_c_str(),
                Mode::from_bits_truncate(mode),
                FchmodatFlags::FollowSymlink,
            )
        })
    }

    pub fn chown(&self, operand: Operand, uid: u32, gid: u32) -> Result<Reply> {
        self.change(Action::Chown, operand, |object| {
            fchownat(&object.fd, c"", Some(uid.into()), Some(gid.into()), AtFlags::AT_EMPTY_PATH)
        })
    }

    pub fn set_times(&self, operand: Result<Operand>, address: u64, layout: Times) -> Result<Reply> {
        let times = if address == 0 { [TimeSpec::UTIME_NOW; 2] } else { self.read_times(address, layout)? };
        if times.iter().all(|time| time.tv_nsec() == libc::UTIME_OMIT) {
            return Ok(Reply::Value(0));
        }
        self.change(Action::Utime, operand?, |object| {
            utimensat(AT_FDCWD, object.link().as_c_str(), &times[0], &times[1], UtimensatFlags::FollowSymlink)
        })
    }

    pub fn set_xattr(&self, operand: Operand, name: u64, value: u64, size: u64, flags: i32) -> Result<Reply> {
        only(flags, libc::XATTR_CREATE | libc::XATTR_REPLACE)?;
        let name = self.xattr_name(name)?;
        if size > MAX_XATTR_SIZE {
            return Err(Errno::E2BIG);
        }
        let value = self.caller.read(value, size as usize)?;
        self.change(Action::WriteXattr, operand, |object| {
            files::set_xattr(&object.link(), &name, &value, flags)
        })
    }

    pub fn remove_xattr(&self, operand: Operand, name: u64) -> Result<Reply> {
        let name = self.xattr_name(name)?;
        self.change(Action::WriteXattr, operand, |object| files::remove_xattr(&object.link(), &name))
    }

    fn read_times(&self, address: u64, layout: Times) -> Result<[TimeSpec; 2]> {
        let pairs = || self.caller.read_words(address).map(|[a, b, c, d]| [(a, b), (c, d)]);
        let times = match layout {
            #[cfg(target_arch = "x86_64")]
            Times::Seconds => self.caller.read_words(address)?.map(|seconds| (seconds, 0)),
            #[cfg(target_arch = "x86_64")]
            Times::Microseconds => match pairs()? {
                times if times.iter().any(|&(_, micros)| micros >= 1_000_000) => return Err(Errno::EINVAL),
                times => times.map(|(seconds, micros)| (seconds, micros * 1000)),
            },
            Times::Nanoseconds => pairs()?,
        };
        Ok(times.map(|(seconds, nanos)| TimeSpec::new(seconds.cast_signed(), nanos.cast_signed())))
    }

    fn change(
        &self,
        action: Action,
        operand: Operand,
        act: impl FnOnce(&Object) -> Result<()>,
    ) -> Result<Reply> {
        let (object, target) = self.operand(operand)?;
        self.use_object(action, &target, &object, Use::Metadata, act).map(Reply::zero)
    }
}
