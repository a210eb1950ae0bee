//! Signals that reach a thread while it waits for us. Once we have its call, only `SIGKILL` wakes it.

use varek_sys::process::Fields;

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
        match self.pending()? {
            [false, false] => None,
            [own, _] if own || self.is_chosen() => Some(Waking::Surely),
            _ => self.pending()?.contains(&true).then_some(Waking::Perhaps),
        }
    }

    /// Whether it has gone, or has a signal pending that will end it.
    pub fn is_dying(&self) -> bool {
        self.status().ok().is_none_or(|status| {
            let set = |key| status.number(key, 16).unwrap_or(0);
            let spared = set("SigBlk") | set("SigIgn") | set("SigCgt") | HARMLESS;
            (set("SigPnd") | set("ShdPnd")) & !spared != 0 || status.words("State").next() == Some("Z")
        })
    }

    /// Whether a signal that it does not block is pending for the thread, and for its process.
    fn pending(&self) -> Option<[bool; 2]> {
        let status = self.status().ok()?;
        let blocked = status.number("SigBlk", 16).ok()?;
        Some(["SigPnd", "ShdPnd"].map(|key| status.number(key, 16).is_ok_and(|set| set & !blocked != 0)))
    }

    /// The kernel wakes one thread for a process's signal, so it is this one if all others sleep while it is pending.
    /// They are looked at before and after, since one may take the signal and be asleep again by the next look.
    fn is_chosen(&self) -> bool {
        self.other_sleepers().is_some_and(|before| {
            self.pending().is_some_and(|[_, shared]| shared) && self.other_sleepers() == Some(before)
        })
    }

    /// The process's other threads, each with how often it has gone to sleep. `None` if one is not asleep.
    fn other_sleepers(&self) -> Option<Vec<(u32, u64)>> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.tid)).ok()?;
        let ids = threads.filter_map(|thread| thread.ok()?.file_name().to_str()?.parse().ok());
        let sleeper = |tid| {
            let status = Caller { tid, ..*self }.status().ok().filter(shows_sleep)?;
            Some((tid, status.number("voluntary_ctxt_switches", 10).ok()?))
        };
        ids.filter(|&tid| tid != self.tid).map(sleeper).collect()
    }

    /// Whether the thread is in a wait that any signal would end, or has exited.
    pub fn is_asleep(&self) -> bool {
        self.status().ok().is_none_or(|status| shows_sleep(&status))
    }
}

fn shows_sleep(status: &Fields) -> bool {
    matches!(status.words("State").next(), Some("S" | "Z"))
}
