//! The little of `ptrace` that nix lacks: its signal type has no real-time signals.

use nix::errno::Errno;

/// Why a traced thread needs attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Ended,
    /// The signal is about to be delivered.
    Signal(i32),
    /// Job control stopped its process.
    Group,
    /// It has a new program, which has not run yet.
    Exec,
    /// It made a new thread or process.
    Fork,
    /// It is new, or was continued.
    Other,
}

/// Waits for one of the calling thread's own tracees. `ECHILD` means that none is left.
pub fn wait() -> nix::Result<(u32, Stop)> {
    wait_with(0)
}

/// As [`wait`], but `None` at once if no tracee needs attention.
pub fn poll() -> nix::Result<Option<(u32, Stop)>> {
    wait_with(libc::WNOHANG).map(|found| (found.0 != 0).then_some(found))
}

fn wait_with(flags: i32) -> nix::Result<(u32, Stop)> {
    let (mut status, flags) = (0, flags | libc::__WALL | libc::__WNOTHREAD);
    // SAFETY: the kernel writes one `int`.
    let tid = Errno::result(unsafe { libc::waitpid(-1, &mut status, flags) })?;
    let stop = match (status >> 16, libc::WSTOPSIG(status)) {
        _ if !libc::WIFSTOPPED(status) => Stop::Ended,
        (0, signal) => Stop::Signal(signal),
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        (libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_VFORK | libc::PTRACE_EVENT_CLONE, _) => Stop::Fork,
        (libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => Stop::Group,
        _ => Stop::Other,
    };
    Ok((tid.cast_unsigned(), stop))
}

/// Lets a stopped tracee run on, with `signal` delivered unless it is 0.
pub fn resume(tid: u32, signal: i32) -> nix::Result<()> {
    // SAFETY: this request takes the signal by value.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_CONT, tid, 0usize, signal as usize) }).map(drop)
}

/// Leaves a tracee stopped as job control would, until a `SIGCONT`.
pub fn listen(tid: u32) -> nix::Result<()> {
    // SAFETY: this request takes no arguments.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_LISTEN, tid, 0usize, 0usize) }).map(drop)
}
