//! Socket calls on addresses and options held as the bytes that another process passed.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;
use nix::sched::{CloneFlags, setns};
use nix::unistd::{chroot, fchdir};

use super::{new_descriptor, thread};

pub fn socket(domain: i32, kind: i32, protocol: i32) -> nix::Result<OwnedFd> {
    // SAFETY: all arguments are integers, and the call returns a new descriptor.
    unsafe { new_descriptor(libc::socket(domain, kind | libc::SOCK_CLOEXEC, protocol).into()) }
}

pub fn connect(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads `address.len()` bytes.
    Errno::result(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

pub fn bind(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads `address.len()` bytes.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) })
        .map(drop)
}

/// Takes any backlog, as the kernel does.
pub fn listen(socket: BorrowedFd, backlog: i32) -> nix::Result<()> {
    // SAFETY: both arguments are integers.
    Errno::result(unsafe { libc::listen(socket.as_raw_fd(), backlog) }).map(drop)
}

/// `sendmsg`; an empty `address` or `control` is left out.
pub fn send(
    socket: BorrowedFd,
    address: &[u8],
    data: &[u8],
    control: &[u8],
    flags: i32,
) -> nix::Result<usize> {
    let pointer =
        |bytes: &[u8]| if bytes.is_empty() { std::ptr::null_mut() } else { bytes.as_ptr().cast_mut().cast() };
    let mut part = libc::iovec { iov_base: pointer(data), iov_len: data.len() };
    // SAFETY: zero is a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    (message.msg_name, message.msg_namelen) = (pointer(address), address.len() as _);
    (message.msg_iov, message.msg_iovlen) = (&mut part, 1);
    (message.msg_control, message.msg_controllen) = (pointer(control), control.len() as _);
    // SAFETY: each pointer comes with its slice's length, and without `MSG_ZEROCOPY` the kernel only reads them,
    // and only during the call.
    let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags & !libc::MSG_ZEROCOPY) };
    Errno::result(sent).map(isize::cast_unsigned)
}

/// Reads an option whose value is plain data, and returns its length.
pub fn option(socket: BorrowedFd, level: i32, name: i32, value: &mut [u8]) -> nix::Result<usize> {
    let mut length = value.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `length` bytes.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(value.len().min(length as usize))
}

pub fn set_option(socket: BorrowedFd, level: i32, name: i32, value: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads `value.len()` bytes.
    let result = unsafe {
        libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as u32)
    };
    Errno::result(result).map(drop)
}

/// Where another process resolves its paths.
#[derive(Clone, Copy)]
pub struct Viewpoint<'a> {
    pub root: BorrowedFd<'a>,
    pub cwd: BorrowedFd<'a>,
    /// A user namespace of ours in which we may change root, if we may not in the present one.
    pub user_namespace: Option<BorrowedFd<'a>>,
}

/// Binds a Unix socket to a path as seen from elsewhere, with this thread's ids and umask.
///
/// A socket reports the very text that it was bound with, so the path cannot be rewritten; and only a process of
/// one thread can join a user namespace. Hence a child, which lives for this one call.
pub fn bind_from(viewpoint: Viewpoint, socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    extern "C" fn child(job: *mut libc::c_void) -> i32 {
        // SAFETY: `job` points to the parent's local below, and the parent is suspended until we exit.
        let job = unsafe { &*job.cast::<&dyn Fn() -> nix::Result<()>>() };
        job().err().map_or(0, |errno| errno as i32)
    }

    let steps = || {
        if let Some(namespace) = viewpoint.user_namespace {
            setns(namespace, CloneFlags::CLONE_NEWUSER)?;
        }
        thread::use_capabilities(thread::CAP_SYS_CHROOT)?;
        fchdir(viewpoint.root)?;
        chroot(c".")?;
        thread::use_capabilities(0)?;
        fchdir(viewpoint.cwd)?;
        bind(socket, address)
    };
    let mut job: &dyn Fn() -> nix::Result<()> = &steps;
    let mut stack = vec![0u128; 4096];
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_FILES;
    // SAFETY: the child has its own aligned stack, far larger than these few wrappers need. It neither allocates nor
    // locks, and this thread, whose thread-local storage it borrows, is suspended until it exits.
    let pid =
        unsafe { libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut job).cast()) };
    let (pid, mut status) = (Errno::result(pid)?, 0);
    // SAFETY: the kernel writes one `int`.
    while let Err(errno) = Errno::result(unsafe { libc::waitpid(pid, &mut status, libc::__WCLONE) }) {
        if errno != Errno::EINTR {
            return Err(errno);
        }
    }
    match (libc::WIFEXITED(status), libc::WEXITSTATUS(status)) {
        (true, 0) => Ok(()),
        (true, errno) => Err(Errno::from_raw(errno)),
        (false, _) => Err(Errno::EIO),
    }
}
