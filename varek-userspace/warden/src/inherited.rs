//! The descriptors that the agent inherits.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use nix::fcntl::{FcntlArg, fcntl};
use nix::unistd::Pid;
use varek_sys::process::{pidfd_getfd, pidfd_open};

pub struct Held {
    pub number: i32,
    pub copy: OwnedFd,
    pub path: Vec<u8>,
    pub flags: u32,
    pub inode: u64,
}

/// The numbers must still name the same files in this process.
pub fn describe(numbers: &[i32]) -> io::Result<Vec<Held>> {
    let own = pidfd_open(Pid::this())?;
    let held = |&number: &i32| {
        let copy = File::from(pidfd_getfd(own.as_fd(), number)?);
        let path = fs::read_link(format!("/proc/self/fd/{number}"))?.into_os_string().into_vec();
        let (flags, inode) = (fcntl(&copy, FcntlArg::F_GETFL)? as u32, copy.metadata()?.ino());
        Ok(Held { number, copy: copy.into(), path, flags, inode })
    };
    numbers.iter().map(held).collect()
}
