//! Following threads from their birth, so that no double fork or change of parent alters whom they act for.

use std::collections::HashMap;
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

#[derive(Default)]
pub struct Lineage {
    /// By the host's number, each with the run's.
    threads: HashMap<u32, (Arc<Actor>, u32)>,
    /// From the run's numbers to the host's.
    host_numbers: HashMap<u32, u32>,
    /// New threads that stopped before their maker reported them.
    unclaimed: HashMap<u32, (Stop, Instant)>,
}

impl Lineage {
    pub fn enter(&mut self, thread: Caller, actor: Arc<Actor>) -> Result<()> {
        let inner = thread.status()?.number("NSpid", 10)? as u32;
        self.threads.insert(thread.tid, (actor, inner));
        self.host_numbers.insert(inner, thread.tid);
        Ok(())
    }

    pub fn actor(&self, tid: u32) -> Option<Arc<Actor>> {
        self.threads.get(&tid).map(|(actor, _)| actor.clone())
    }

    /// The party of a live thread, as the run numbers it.
    pub fn party_of(&self, inner: u32) -> Option<u32> {
        Some(self.threads.get(self.host_numbers.get(&inner)?)?.0.party)
    }

    /// As the host numbers them.
    pub fn threads_of(&self, party: u32) -> Vec<u32> {
        self.threads.iter().filter(|(_, (actor, _))| actor.party == party).map(|(&tid, _)| tid).collect()
    }

    pub fn change(&mut self, tid: u32, actor: Arc<Actor>) {
        self.threads.entry(tid).and_modify(|(held, _)| *held = actor);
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
        let mut lineage = lock(&self.lineage);
        lineage.unclaimed.remove(&tid);
        if let Some((_, inner)) = lineage.threads.remove(&tid)
            && lineage.host_numbers.get(&inner) == Some(&tid)
        {
            lineage.host_numbers.remove(&inner);
        }
    }
}
