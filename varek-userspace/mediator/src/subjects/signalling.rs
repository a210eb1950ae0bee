//! The calls that aim at another process. The agent may signal what it launched; a confined sub-agent only its own.

use nix::Result;
use nix::errno::Errno;
use varek_common::Action;
use varek_evidence::{Decision, Reason};
use varek_policy::Verdict;
use varek_sys::mediate::task;

use super::Subjects;
use crate::request::{Reply, Request, lock};

impl Request<'_> {
    /// A target in a register cannot change, so such a call is checked and passed on.
    pub fn signal(&self) -> Result<Reply> {
        let Some(subjects) = self.run.parted().filter(|_| self.actor.party != 0) else {
            return Ok(Reply::PassOn);
        };
        let [first, second, third, ..] = self.call.args.map(|register| register as i32);
        let target = match self.call.number {
            libc::SYS_kill if first <= 0 => return self.signal_many(subjects, first, second),
            // Another thread could swap the descriptor. Callers fall back to `kill`.
            libc::SYS_pidfd_send_signal => return Err(Errno::ENOSYS),
            // A file's owner is sent signals for it. The other ways to set one keep it in memory.
            libc::SYS_fcntl if second == libc::F_SETOWN => third,
            libc::SYS_fcntl | libc::SYS_ioctl => return Err(self.refuse_signal("owner")),
            _ => first,
        };
        let party = lock(&subjects.lineage).party_of(target.cast_unsigned());
        match party {
            _ if target == 0 => Ok(Reply::PassOn),
            Some(party) if party == self.actor.party => Ok(Reply::PassOn),
            None if target > 0 => Err(Errno::ESRCH),
            _ if target < 0 => Err(self.refuse_signal(&format!("group:{}", target.unsigned_abs()))),
            _ => Err(self.refuse_signal(&format!("process:{target}"))),
        }
    }

    /// `kill` for a process group or for everyone, which reaches only the caller's party.
    fn signal_many(&self, subjects: &Subjects, target: i32, signal: i32) -> Result<Reply> {
        let own = self.caller.status()?;
        let own_process = own.number("Tgid", 10)?;
        let group = if target == 0 { own.number("NSpgid", 10)? } else { target.unsigned_abs().into() };
        let is_aimed_at = |&tid: &u32| {
            self.run.caller(tid).status().is_ok_and(|status| {
                status.number("Tgid", 10) == Ok(tid.into())
                    && match target {
                        -1 => u64::from(tid) != own_process,
                        _ => status.number("NSpgid", 10) == Ok(group),
                    }
            })
        };
        self.ensure_waiting()?;
        // While this is held the tracer reaps at most one thread, so no number passes to a stranger.
        let lineage = lock(&subjects.lineage);
        let processes = lineage.threads_of(|party| party == self.actor.party).into_iter().filter(is_aimed_at);
        let sent = processes
            .map(|process| task::signal_process(process, signal))
            .fold(Err(Errno::ESRCH), Result::or);
        let others = lineage.threads_of(|party| party != self.actor.party);
        drop(lineage);
        if !others.iter().any(is_aimed_at) {
            return sent.map(Reply::zero);
        }
        // As with the kernel's own checks, the call succeeds if it reached anyone.
        let errno = self.refuse_signal(&if target == -1 { "all".into() } else { format!("group:{group}") });
        sent.or(Err(errno)).map(Reply::zero)
    }

    /// Numbers in `aim` are the run's.
    fn refuse_signal(&self, aim: &str) -> Errno {
        lock(&self.run.notes).signals_refused += 1;
        self.run.recorder.record(&Decision {
            pid: self.call.tid,
            subject: self.actor.subject,
            obo: &self.actor.obo,
            reason: Reason::ProtectedObject,
            errno: Errno::EPERM as i32,
            ..Decision::new(Action::Signal, aim.as_bytes(), 0, Verdict::Unsatisfied)
        });
        Errno::EPERM
    }
}
