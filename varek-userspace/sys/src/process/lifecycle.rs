//! Starting, ending and collecting processes.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;

use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use nix::sys::wait::WaitPidFlag;
use nix::unistd::Pid;

const CLONE_INTO_CGROUP: u64 = 1 << 33;
const NAMESPACES: CloneFlags = CloneFlags::CLONE_NEWUSER
    .union(CloneFlags::CLONE_NEWPID)
    .union(CloneFlags::CLONE_NEWNS)
    .union(CloneFlags::CLONE_NEWIPC)
    .union(CloneFlags::CLONE_NEWNET);

/// The second version of the kernel's `struct clone_args`.
#[repr(C)]
#[derive(Default)]
struct CloneArgs {
    flags: u64,
    pidfd_and_tids: [u64; 3],
    exit_signal: u64,
    stack_tls_and_set_tid: [u64; 5],
    cgroup: u64,
}

/// Forks into new namespaces, and into a cgroup if one is given. The child gets `None`, and must go on inside
/// [`exit_after`]. A caller with a second thread gets `EINVAL`.
pub fn fork_into(namespaces: CloneFlags, cgroup: Option<BorrowedFd>) -> nix::Result<Option<Pid>> {
    // This changes nothing, and fails unless the process has exactly one thread.
    unshare(CloneFlags::CLONE_THREAD)?;
    let flags = (namespaces & NAMESPACES).bits() as u64;
    let exit_signal = libc::SIGCHLD as u64;
    let pid = match cgroup {
        // SAFETY: no flag shares memory, so the child runs on a copy, and no other thread can hold a lock in it.
        None => unsafe {
            libc::syscall(libc::SYS_clone, flags | exit_signal, 0usize, 0usize, 0usize, 0usize)
        },
        Some(cgroup) => {
            let cgroup = cgroup.as_raw_fd() as u64;
            let args =
                CloneArgs { flags: flags | CLONE_INTO_CGROUP, exit_signal, cgroup, ..Default::default() };
            // SAFETY: as above; `args` outlives the call and holds no pointers.
            unsafe { libc::syscall(libc::SYS_clone3, &raw const args, size_of::<CloneArgs>()) }
        }
    };
    Errno::result(pid).map(|pid| (pid != 0).then(|| Pid::from_raw(pid as i32)))
}

/// Runs the rest of a forked child's life, so that not even a panic returns into its parent's code.
pub fn exit_after(life: impl FnOnce()) -> ! {
    let status = i32::from(catch_unwind(AssertUnwindSafe(life)).is_err());
    // SAFETY: ends the process without running the destructors or flushing the buffers copied from the parent.
    unsafe { libc::_exit(status) }
}

/// `waitpid`, for one child or any. Unlike nix's, it can report a death by a real-time signal.
pub fn wait_for_child(child: Option<Pid>, flags: WaitPidFlag) -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    loop {
        // SAFETY: the kernel writes one integer, to a local.
        match Errno::result(unsafe {
            libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, flags.bits())
        }) {
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
            Ok(0) => return Ok(None),
            Ok(pid) => return Ok(Some((Pid::from_raw(pid), ExitStatus::from_raw(status)))),
        }
    }
}

/// Overwrites the environment that a forked child copied, which `/proc/PID/environ` would otherwise show.
pub fn wipe_environment() -> nix::Result<()> {
    unsafe extern "C" {
        static mut environ: *mut *mut libc::c_char;
    }
    unshare(CloneFlags::CLONE_THREAD)?;
    // SAFETY: this is the only thread, and std hands out only copies of variables. `environ` is null or a
    // null-terminated array of strings on the initial stack or the heap, both writable.
    unsafe {
        let mut entry = environ;
        while !entry.is_null() && !(*entry).is_null() {
            (*entry).write_bytes(0, libc::strlen(*entry));
            entry = entry.add(1);
        }
    }
    Ok(())
}
