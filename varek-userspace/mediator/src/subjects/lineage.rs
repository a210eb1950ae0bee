//! Following threads from their birth, so that no double fork or change of parent alters whom they act for.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::Result;
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use varek_sys::mediate::trace::{self, Stop};

use super::{Actor, Subjects};
use crate::caller::Caller;
use crate::request::lock;

/// A maker reports its new thread at once, unless it was killed in between.
const ORPHAN_PATIENCE: Duration = Duration::from_secs(5);

struct Thread {
    actor: Arc<Actor>,
    /// The run's number for it.
    inner: u32,
    /// The host's number for its leader.
    process: u32,
}

#[derive(Default)]
pub struct Lineage {
    /// By the host's number.
    threads: HashMap<u32, Thread>,
    /// Each thread after its process, as the host numbers them.
    members: BTreeSet<(u32, u32)>,
    /// From the run's numbers to the host's.
    host_numbers: HashMap<u32, u32>,
    /// New threads that stopped before their maker reported them.
    unclaimed: HashMap<u32, (Stop, Instant)>,
}

impl Lineage {
    pub fn enter(&mut self, thread: Caller, actor: Arc<Actor>) -> Result<()> {
        let status = thread.status()?;
        let (inner, process) = (status.number("NSpid", 10)? as u32, status.number("Tgid", 10)? as u32);
        self.insert(thread.tid, Thread { actor, inner, process });
        Ok(())
    }

    fn insert(&mut self, tid: u32, thread: Thread) {
        self.remove(tid);
        self.host_numbers.insert(thread.inner, tid);
        self.members.insert((thread.process, tid));
        self.threads.insert(tid, thread);
    }

    fn remove(&mut self, tid: u32) {
        let Some(Thread { inner, process, .. }) = self.threads.remove(&tid) else { return };
        self.members.remove(&(process, tid));
        if self.host_numbers.get(&inner) == Some(&tid) {
            self.host_numbers.remove(&inner);
        }
    }

    /// A leader's end is its process's last report. A thread that was killed in mid-launch, after it took its leader's
    /// number, has none under its own, and must not leave its actor to the next thread with that number.
    fn leave(&mut self, tid: u32) {
        self.unclaimed.remove(&tid);
        self.remove(tid);
        while let Some(&(_, member)) = self.members.range((tid, 0)..=(tid, u32::MAX)).next() {
            self.remove(member);
        }
    }

    pub fn actor(&self, tid: u32) -> Option<Arc<Actor>> {
        self.threads.get(&tid).map(|thread| thread.actor.clone())
    }

    /// The party of a live thread, as the run numbers it.
    pub fn party_of(&self, inner: u32) -> Option<u32> {
        Some(self.threads.get(self.host_numbers.get(&inner)?)?.actor.party)
    }

    /// As the host numbers them.
    pub fn threads_of(&self, is_party: impl Fn(u32) -> bool) -> Vec<u32> {
        self.threads.iter().filter(|(_, thread)| is_party(thread.actor.party)).map(|(&tid, _)| tid).collect()
    }

    pub fn change(&mut self, tid: u32, actor: Arc<Actor>) {
        self.threads.entry(tid).and_modify(|thread| thread.actor = actor);
    }
}

impl Subjects {
    /// The next stop of a thread whose actor is known. Any other thread stays stopped until it is.
    pub fn next_stop(&self) -> Result<(u32, Stop)> {
        let mut pause = Duration::from_micros(20);
        loop {
            let mut lineage = lock(&self.lineage);
            let Lineage { threads, unclaimed, .. } = &mut *lineage;
            if let Some((tid, (stop, _))) = unclaimed.extract_if(|tid, _| threads.contains_key(tid)).next() {
                return Ok((tid, stop));
            }
            for (tid, _) in unclaimed.extract_if(|_, (_, since)| since.elapsed() > ORPHAN_PATIENCE) {
                let _ = kill(crate::tracer::pid(tid), Signal::SIGKILL);
            }
            let may_block = unclaimed.is_empty();
            drop(lineage);
            let Some((tid, stop)) = (if may_block { trace::wait().map(Some) } else { trace::poll() })? else {
                std::thread::sleep(pause);
                pause = (2 * pause).min(Duration::from_millis(2));
                continue;
            };
            let mut lineage = lock(&self.lineage);
            if stop == Stop::Ended || lineage.threads.contains_key(&tid) {
                return Ok((tid, stop));
            }
            lineage.unclaimed.insert(tid, (stop, Instant::now()));
        }
    }

    pub fn born(&self, maker: u32, child: Caller) -> Result<()> {
        // If its end has been reported already, its number may go to another's thread.
        let peek = WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT | WaitPidFlag::__WALL;
        if waitid(Id::Pid(crate::tracer::pid(child.tid)), peek) == Err(Errno::ECHILD) {
            return Ok(());
        }
        let mut lineage = lock(&self.lineage);
        let actor = lineage.actor(maker).ok_or(Errno::ESRCH)?;
        lineage.enter(child, actor)
    }

    pub fn ended(&self, tid: u32) {
        lock(&self.lineage).leave(tid);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_leaves_no_thread_behind_and_takes_no_strangers() {
        let mut lineage = Lineage::default();
        // The last has the number of an earlier thread whose end was never reported.
        for (tid, inner, process) in
            [(100, 5, 100), (101, 6, 100), (102, 7, 100), (103, 8, 100), (103, 9, 103)]
        {
            lineage.insert(tid, Thread { actor: Arc::default(), inner, process });
        }
        let known = |lineage: &Lineage| Vec::from_iter((5..=9).filter(|&it| lineage.party_of(it).is_some()));
        lineage.leave(101);
        assert_eq!(known(&lineage), [5, 7, 9]);
        lineage.leave(100);
        assert_eq!((known(&lineage), lineage.threads_of(|party| party == 0)), (vec![9], vec![103]));
    }
}
