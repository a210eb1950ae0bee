//! State that belongs to one thread. The C library's wrappers would change every thread's credentials.

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};

pub const CAP_KILL: u32 = 1 << 5;
pub const CAP_SYS_CHROOT: u32 = 1 << 18;
pub const CAP_SYS_PTRACE: u32 = 1 << 19;

const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
const UNCHANGED: libc::uid_t = libc::uid_t::MAX;

/// Sets this thread's real and effective ids. The saved user stays, and with it the permitted capabilities.
pub fn set_ids(uid: u32, gid: u32, groups: &[u32]) -> nix::Result<()> {
    // SAFETY: the kernel reads `groups.len()` ids, and every other argument is an integer.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, gid, gid, gid))?;
        Errno::result(libc::syscall(libc::SYS_setresuid, uid, uid, UNCHANGED)).map(drop)
    }
}

/// Makes those of `wanted` that this thread is permitted its only effective capabilities.
pub fn use_capabilities(wanted: u32) -> nix::Result<()> {
    let mut header = [CAPABILITY_VERSION_3, 0];
    // Effective, permitted and inheritable: first the low halves, then the high.
    let mut sets = [[0u32; 3]; 2];
    // SAFETY: version 3 has a header of two words and two sets of three.
    Errno::result(unsafe { libc::syscall(libc::SYS_capget, header.as_mut_ptr(), sets.as_mut_ptr()) })?;
    (sets[0][0], sets[1][0]) = (sets[0][1] & wanted, 0);
    // SAFETY: as above.
    Errno::result(unsafe { libc::syscall(libc::SYS_capset, header.as_mut_ptr(), sets.as_ptr()) }).map(drop)
}

fn interrupt_signal() -> i32 {
    libc::SIGRTMAX() - 1
}

/// Blocks every signal in this thread but that of [`interrupt`], which only breaks a wait.
pub fn accept_only_interrupts() -> nix::Result<()> {
    extern "C" fn do_nothing(_: i32) {}

    let mut blocked = *SigSet::all().as_ref();
    // SAFETY: zero is a valid `sigaction` with no flags, so no `SA_RESTART`; the handler is trivially safe in a
    // signal; and both sets are initialised.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = do_nothing as extern "C" fn(i32) as usize;
        Errno::result(libc::sigaction(interrupt_signal(), &action, std::ptr::null_mut()))?;
        libc::sigdelset(&mut blocked, interrupt_signal());
        SigSet::from_sigset_t_unchecked(blocked).thread_set_mask()
    }
}

/// Holds signals back until `step` is done.
pub(super) fn without_interrupts<T>(step: impl FnOnce() -> nix::Result<T>) -> nix::Result<T> {
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let result = step();
    before.thread_set_mask()?;
    result
}

/// Makes the call in which a thread of this process waits fail with `EINTR`. Does nothing if it is not waiting.
pub fn interrupt(tid: u32) {
    // A thread that has already gone needs no interrupting.
    let _ = super::task::signal_thread(std::process::id(), tid, interrupt_signal());
}
