//! Receiving, inspecting and performing another process's system calls.

pub mod files;
mod listener;
pub mod sockets;
pub mod task;
pub mod thread;
pub mod trace;

pub use listener::{Listener, Notification, has_killable_wait};

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;

/// # Safety
/// `result` must come from a system call that returns a new descriptor or -1.
unsafe fn new_descriptor(result: libc::c_long) -> nix::Result<OwnedFd> {
    let fd = Errno::result(result)?;
    // SAFETY: the kernel has just made this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}
