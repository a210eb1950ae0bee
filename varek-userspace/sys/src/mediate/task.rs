//! Reaching into another thread.

use std::os::fd::OwnedFd;

use nix::errno::Errno;

use super::new_descriptor;

/// A pidfd for any thread, not only a leader. Before 6.9 this fails.
pub fn open_thread(tid: u32) -> nix::Result<OwnedFd> {
    const PIDFD_THREAD: i32 = libc::O_EXCL;
    // SAFETY: both arguments are integers, and the call returns a new descriptor.
    unsafe { new_descriptor(libc::syscall(libc::SYS_pidfd_open, tid, PIDFD_THREAD)) }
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

pub fn signal_process(pid: u32, signal: i32) -> nix::Result<()> {
    // SAFETY: both arguments are integers.
    Errno::result(unsafe { libc::kill(pid.cast_signed(), signal) }).map(drop)
}
