//! Signals that reach a thread while it waits for us. Once we have its call, only `SIGKILL` wakes it.

use crate::caller::Caller;

/// The kernel's private `-ERESTARTSYS`: run the handler, then restart under `SA_RESTART`, or else fail with `EINTR`.
pub const RESTART_IF_ASKED: i64 = -512;

/// The signals that by default do not end a process: `SIGCHLD` to `SIGURG`, and `SIGWINCH`.
const HARMLESS: u64 = ((1 << libc::SIGURG) - (1 << (libc::SIGCHLD - 1))) | 1 << (libc::SIGWINCH - 1);

/// Whether a pending signal is for the thread in question.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waking {
    /// Only then will the kernel act on [`RESTART_IF_ASKED`], rather than show it to the program.
    Surely,
    Perhaps,
}

impl Caller<'_> {
    /// `None` if no signal would end a wait of this thread.
    pub fn waking(&self) -> Option<Waking> {
        let status = self.status().ok()?;
        let blocked = status.number("SigBlk", 16).ok()?;
        let has = |key| status.number(key, 16).is_ok_and(|pending| pending & !blocked != 0);
        if has("SigPnd") {
            return Some(Waking::Surely);
        }
        has("ShdPnd").then(|| if self.others_can_wake() { Waking::Surely } else { Waking::Perhaps })
    }

    /// Whether it has gone, or has a signal pending that will end it.
    pub fn is_dying(&self) -> bool {
        self.status().ok().is_none_or(|status| {
            let set = |key| status.number(key, 16).unwrap_or(0);
            let spared = set("SigBlk") | set("SigIgn") | set("SigCgt") | HARMLESS;
            (set("SigPnd") | set("ShdPnd")) & !spared != 0 || status.words("State").next() == Some("Z")
        })
    }

    /// Whether every other thread of the process would at once have taken a signal meant for it.
    fn others_can_wake(&self) -> bool {
        let Ok(threads) = std::fs::read_dir(format!("/proc/{}/task", self.tid)) else { return false };
        let ids = threads.filter_map(|thread| thread.ok()?.file_name().to_str()?.parse().ok());
        ids.filter(|&tid| tid != self.tid).all(|tid| Caller { tid, ..*self }.is_asleep())
    }

    /// Whether the thread is in a wait that any signal would end, or has exited.
    pub fn is_asleep(&self) -> bool {
        self.status().ok().is_none_or(|status| matches!(status.words("State").next(), Some("S" | "Z")))
    }
}
