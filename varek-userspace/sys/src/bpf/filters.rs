//! Following another process to its `execve`, and reading back the seccomp program that it has by then.

use nix::errno::Errno;
use nix::unistd::Pid;

/// How a stop at a system call is reported under `PTRACE_O_TRACESYSGOOD`.
pub const CALL_STOP: i32 = libc::SIGTRAP | 0x80;

/// Lets a stopped tracee run to the next entry to a system call, or exit from one. A `signal` of 0 is none.
pub fn run_to_next_call(tracee: Pid, signal: i32) -> nix::Result<()> {
    // SAFETY: this request takes the signal by value.
    Errno::result(unsafe { libc::ptrace(libc::PTRACE_SYSCALL, tracee.as_raw(), 0usize, signal as usize) })
        .map(drop)
}

/// The number of the call that a stopped tracee is about to make, if it is about to make one.
pub fn call_entered(tracee: Pid) -> nix::Result<Option<i64>> {
    const GET_SYSCALL_INFO: u16 = 0x420e;
    const ENTRY: u8 = 1;
    // The kind of stop, the instruction and stack pointers, and the number.
    let mut info = [0u64; 4];
    // SAFETY: the kernel writes no more than the size given.
    Errno::result(unsafe {
        libc::ptrace(GET_SYSCALL_INFO.into(), tracee.as_raw(), size_of_val(&info), info.as_mut_ptr())
    })?;
    Ok((info[0].to_ne_bytes()[0] == ENTRY).then_some(info[3] as i64))
}

/// A stopped tracee's newest program, an instruction to a word. It is empty if the tracee has none.
pub fn newest_filter(tracee: Pid) -> nix::Result<Vec<u64>> {
    const GET_FILTER: u16 = 0x420c;
    let (mut newest, mut room) = (Vec::new(), vec![0u64; libc::BPF_MAXINSNS as usize]);
    for index in 0usize.. {
        // SAFETY: no program has more instructions than there is room for.
        match Errno::result(unsafe {
            libc::ptrace(GET_FILTER.into(), tracee.as_raw(), index, room.as_mut_ptr())
        }) {
            Ok(len) => newest = room[..len as usize].to_vec(),
            Err(Errno::ENOENT | Errno::EINVAL) => break,
            Err(errno) => return Err(errno),
        }
    }
    Ok(newest)
}
