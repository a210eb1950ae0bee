//! Process descriptors, and a process's table of descriptors.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::Signal;
use nix::unistd::Pid;

/// # Safety
/// `result` must come from a call that returns a new descriptor or -1.
pub(super) unsafe fn own(result: libc::c_long) -> nix::Result<OwnedFd> {
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Errno::result(result).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

pub fn pidfd_open(pid: Pid) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and the result is a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0)) }
}

/// Copies one of another process's descriptors, with close-on-exec set.
pub fn pidfd_getfd(process: BorrowedFd, number: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: the arguments are integers, and the result is a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0)) }
}

pub fn pidfd_send_signal(process: BorrowedFd, signal: Signal) -> nix::Result<()> {
    // SAFETY: the only pointer is null, which asks for the default signal information.
    let result =
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal as i32, 0usize, 0) };
    Errno::result(result).map(drop)
}

/// Whether this number is open and stays so across `execve`.
pub fn survives_exec(number: RawFd) -> bool {
    // SAFETY: reads a flag; a number that is not open gives -1.
    unsafe { libc::fcntl(number, libc::F_GETFD) == 0 }
}

/// Points an inherited number at another file. std and nix open with close-on-exec, so a number without it has
/// no owner here; any other gets `EBADF`.
pub fn replace_inherited(number: RawFd, with: BorrowedFd) -> nix::Result<()> {
    if !survives_exec(number) {
        return Err(Errno::EBADF);
    }
    // SAFETY: the number stays open throughout, so it cannot come to name another part's file.
    Errno::result(unsafe { libc::dup2(with.as_raw_fd(), number) }).map(drop)
}

/// Closes every descriptor but `keep`, and runs the rest of a forked child's life, which must use no other.
/// It never returns, so the owners of the closed descriptors are never dropped.
pub fn exit_after_keeping(keep: &[BorrowedFd], life: impl FnOnce(nix::Result<()>)) -> ! {
    let mut kept: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).chain([u32::MAX]).collect();
    kept.sort_unstable();
    let mut first = 0;
    let closed = kept.into_iter().try_for_each(|number| {
        if first < number {
            // SAFETY: the frames that own these descriptors never run again.
            Errno::result(unsafe { libc::syscall(libc::SYS_close_range, first, number - 1, 0) })?;
        }
        first = number.saturating_add(1);
        Ok(())
    });
    super::exit_after(|| life(closed))
}
