//! Hides the interruptions that only mediation and tracing cause.

use nix::Result;
use nix::sys::ptrace;
use nix::unistd::Pid;
use varek_checker::filter::Treatment::Route;
use varek_common::flags;
use varek_policy::Placement;
use varek_sandbox::filter::{Class, OpenFlags, calls};

use crate::files::policy_word;
use crate::request::{Run, lock};
use crate::signals::RESTART_IF_ASKED;

/// The kernel's private `-ERESTARTNOINTR` and `-ERESTARTNOHAND`.
const RESTART_ALWAYS: i64 = -513;
const RESTART_UNLESS_HANDLED: i64 = -514;
const INTERRUPTED: i64 = -(libc::EINTR as i64);

/// Waits that fail with `EINTR` even when no handler runs; those on sockets, if they have a time-out.
const NEVER_RESTARTED: [i64; 15] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_sendto,
    libc::SYS_read,
    libc::SYS_write,
];

/// Called as a signal is about to be delivered to a thread.
pub fn mend(run: &Run, thread: Pid) -> Result<()> {
    let mut registers = ptrace::getregs(thread)?;
    let number = registers.orig_rax.cast_signed();
    let arguments = [registers.rdi, registers.rsi, registers.rdx, registers.r10, registers.r8, registers.r9];
    let really_waited = lock(&run.real_waits).remove(&thread.as_raw().cast_unsigned()) == Some(number);
    let mended = match registers.rax.cast_signed() {
        // The call was withdrawn before we received it, so nothing has been done.
        RESTART_IF_ASKED if !really_waited && is_routed(&run.placement, number, arguments) => RESTART_ALWAYS,
        // A traced thread wakes even for a signal that it ignores. The wait's time-out starts again.
        INTERRUPTED if NEVER_RESTARTED.contains(&number) => RESTART_UNLESS_HANDLED,
        _ => return Ok(()),
    };
    registers.rax = mended.cast_unsigned();
    ptrace::setregs(thread, registers)
}

/// Exact for the calls that can also wait in the kernel.
fn is_routed(placement: &Placement, number: i64, arguments: [u64; 6]) -> bool {
    let call = calls().binary_search_by_key(&number, |call| call.number.into()).ok();
    let opens = |word| {
        !flags::decidable(word) || placement.opens.iter().any(|class| word & class.mask == class.value)
    };
    match call.and_then(|index| calls()[index].class()) {
        None => false,
        Some(Class::Open(OpenFlags::Argument(index))) => {
            opens(policy_word(arguments[usize::from(index)] as i32))
        }
        Some(Class::Open(OpenFlags::Fixed(word))) => opens(word),
        Some(Class::Connect) => placement.connects,
        Some(Class::Send) => placement.sends && (number != libc::SYS_sendto || arguments[4] != 0),
        // Of `fcntl` and `ioctl`, the forms that can wait are never routed.
        Some(Class::Signal) => {
            call.is_some_and(|index| calls()[index].treatment(arguments) == Route(Class::Signal))
        }
        Some(_) => true,
    }
}
