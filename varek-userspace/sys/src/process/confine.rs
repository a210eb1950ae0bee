//! Capabilities, seccomp, Landlock's version and a new network namespace's interface.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use nix::errno::Errno;

use super::descriptors::own;

fn prctl(option: libc::c_int, value: libc::c_ulong) -> nix::Result<()> {
    // SAFETY: the options used in this file take integers only.
    Errno::result(unsafe { libc::prctl(option, value, 0usize, 0usize, 0usize) }).map(drop)
}

/// Ensures that no `execve` grants a capability, even to uid 0. Needs `CAP_SETPCAP`.
pub fn forbid_gaining_capabilities() -> nix::Result<()> {
    let bits = libc::SECBIT_NOROOT
        | libc::SECBIT_NOROOT_LOCKED
        | libc::SECBIT_KEEP_CAPS_LOCKED
        | libc::SECBIT_NO_CAP_AMBIENT_RAISE
        | libc::SECBIT_NO_CAP_AMBIENT_RAISE_LOCKED;
    prctl(libc::PR_SET_SECUREBITS, bits as libc::c_ulong)?;
    match (0..64).try_for_each(|capability| prctl(libc::PR_CAPBSET_DROP, capability)) {
        // Past the last capability that this kernel knows.
        Err(Errno::EINVAL) => Ok(()),
        other => other,
    }
}

/// Empties the calling thread's effective, permitted and inheritable sets, and with them the ambient set.
pub fn clear_capabilities() -> nix::Result<()> {
    const VERSION_3: u32 = 0x2008_0522;
    let (mut header, sets) = ([VERSION_3, 0], [0u32; 6]);
    // SAFETY: version 3 takes a two-word header and two sets of three words; both are locals.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }).map(drop)
}

/// Installs a seccomp program on the calling thread and returns its listener.
pub fn install_filter(program: &[libc::sock_filter], killable_wait: bool) -> nix::Result<OwnedFd> {
    let len = program.len().try_into().map_err(|_| Errno::E2BIG)?;
    let program = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    let killable = if killable_wait { libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV } else { 0 };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | killable;
    // SAFETY: the kernel only reads `len` instructions from the slice, and returns a new descriptor.
    unsafe { own(libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)) }
}

/// The version of Landlock that the kernel offers, if any.
pub fn landlock_abi() -> Option<i32> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the pointer must be null, and the result is a plain number.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) };
    (version > 0).then_some(version as i32)
}

/// Brings `lo` up in the network namespace of any socket.
pub fn raise_loopback(socket: BorrowedFd) -> nix::Result<()> {
    // SAFETY: `ifreq` holds only integers and a raw pointer, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = libc::IFF_UP as libc::c_short;
    // SAFETY: the kernel reads one `ifreq`, which is a local.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) })
        .map(drop)
}
