//! Reaching into another thread.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::errno::Errno;

use super::new_descriptor;

/// A pidfd for any thread. Before 6.9 this fails; see [`open_process`].
pub fn open_thread(tid: u32) -> nix::Result<OwnedFd> {
    open_pidfd(tid, libc::O_EXCL)
}

/// A pidfd for the leader of a thread group.
pub fn open_process(pid: u32) -> nix::Result<OwnedFd> {
    open_pidfd(pid, 0)
}

fn open_pidfd(id: u32, flags: i32) -> nix::Result<OwnedFd> {
    // SAFETY: both arguments are integers, and the call returns a new descriptor.
    unsafe { new_descriptor(libc::syscall(libc::SYS_pidfd_open, id, flags)) }
}

/// The very open file that the thread holds as `fd`.
pub fn take_descriptor(pidfd: BorrowedFd, fd: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: all arguments are integers, and the call returns a new descriptor.
    unsafe { new_descriptor(libc::syscall(libc::SYS_pidfd_getfd, pidfd.as_raw_fd(), fd, 0)) }
}

pub fn signal_thread(pid: u32, tid: u32, signal: i32) -> nix::Result<()> {
    // SAFETY: all arguments are integers.
    Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, tid, signal) }).map(drop)
}

/// The soft limit on the size of the thread's files.
pub fn file_size_limit(tid: u32) -> nix::Result<u64> {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: no new limit is passed, and the kernel writes one `rlimit`.
    Errno::result(unsafe {
        libc::prlimit(tid.cast_signed(), libc::RLIMIT_FSIZE, std::ptr::null(), &mut limit)
    })?;
    Ok(limit.rlim_cur)
}
