//! Putting a confined sub-agent into a Landlock domain of its own, where there are no hooks to part it from the others.
//!
//! The kernel lets no process look into one outside its domain, so the others vanish from its `/proc`, even for
//! `O_PATH` opens and `chdir`, which the mediator never sees. Only a process itself can enter a domain. So the tracer
//! stops the program at its first system call, has it make four others, and then lets it make that one.

use std::collections::HashMap;

use libc::user_regs_struct as Registers;
use nix::Result;
use nix::errno::Errno;
use nix::sys::ptrace;

use crate::caller::Caller;
use crate::tracer::pid;

/// A domain must restrict something, and no process of a run can make block devices anyway.
const MAKE_BLOCK: u64 = 1 << 11;
/// Past the part of the stack that a function may use without claiming it.
const BELOW_RED_ZONE: u64 = 256;
const SYSCALL_LENGTH: u64 = 2;

/// The system call that a process is in, or will enter next.
#[derive(Clone, Copy)]
enum Step {
    Launch,
    Create,
    Restrict {
        ruleset: u64,
    },
    Close {
        ruleset: u64,
    },
    /// The same call as `Restrict`, which must now fail. A launcher's seccomp filter that faked the one fakes both.
    Prove {
        ruleset: u64,
    },
}

struct Progress {
    step: Step,
    is_inside: bool,
    /// At the program's own first call.
    first: Option<Registers>,
}

/// The processes that are on their way in. Each has one thread.
#[derive(Default)]
pub struct Fences(HashMap<u32, Progress>);

impl Fences {
    /// At the exec stop. Only the host is asked whether there is Landlock: a program could make its own call fail.
    pub fn begin(&mut self, tid: u32) {
        if varek_sys::process::landlock_abi().is_some() {
            self.0.insert(tid, Progress { step: Step::Launch, is_inside: true, first: None });
        }
    }

    /// Whether it must stop at its system calls.
    pub fn holds(&self, tid: u32) -> bool {
        self.0.contains_key(&tid)
    }

    pub fn forget(&mut self, tid: u32) {
        self.0.remove(&tid);
    }

    /// At each entry to a system call, and each exit. After an error the process must be killed.
    pub fn advance(&mut self, process: Caller) -> Result<()> {
        let progress = self.0.get_mut(&process.tid).ok_or(Errno::ESRCH)?;
        let mut now = ptrace::getregs(pid(process.tid))?;
        progress.is_inside = !progress.is_inside;
        if progress.is_inside {
            progress.first.get_or_insert(now);
            let (number, arguments) = match progress.step {
                Step::Launch => return Err(Errno::EINVAL),
                Step::Create => {
                    let attributes = now.rsp.wrapping_sub(BELOW_RED_ZONE);
                    process.write(attributes, &MAKE_BLOCK.to_ne_bytes())?;
                    (libc::SYS_landlock_create_ruleset, [attributes, 8, 0])
                }
                Step::Restrict { ruleset } | Step::Prove { ruleset } => {
                    (libc::SYS_landlock_restrict_self, [ruleset, 0, 0])
                }
                Step::Close { ruleset } => (libc::SYS_close, [ruleset, 0, 0]),
            };
            (now.orig_rax, [now.rdi, now.rsi, now.rdx]) = (number.cast_unsigned(), arguments);
            return ptrace::setregs(pid(process.tid), now);
        }
        let Some(first) = progress.first else {
            progress.step = Step::Create;
            return Ok(());
        };
        let failure = (now.rax.cast_signed() < 0).then(|| Errno::from_raw((now.rax as i32).wrapping_neg()));
        match (progress.step, failure) {
            (Step::Create, None) => progress.step = Step::Restrict { ruleset: now.rax },
            (Step::Restrict { ruleset }, None) => progress.step = Step::Close { ruleset },
            (Step::Close { ruleset }, None) => progress.step = Step::Prove { ruleset },
            (Step::Prove { .. }, Some(Errno::EBADF)) => self.forget(process.tid),
            (_, failure) => return Err(failure.unwrap_or(Errno::EINVAL)),
        }
        // Back to just before the call. With no call in progress, a signal has none to restart.
        let again =
            Registers { rip: first.rip - SYSCALL_LENGTH, rax: first.orig_rax, orig_rax: u64::MAX, ..first };
        ptrace::setregs(pid(process.tid), again)
    }
}
