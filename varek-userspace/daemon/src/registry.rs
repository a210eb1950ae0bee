//! The live runs, and what is undone when each ends.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use varek_common::run::{RUN_SLOTS, slot_of};
use varek_policy::Limits;
use varek_sys::bpf::watch_process;

use crate::cgroup::{Cgroup, Runs, without_cgroup};
use crate::error::{Doing, Error};
use crate::programs::Programs;
use crate::slots::Slots;
use crate::tables::Tables;
use crate::{Backend, Home, lock};

/// A quarter of the slots stay free, so that a new cgroup soon finds one.
const MAX_RUNS: usize = RUN_SLOTS / 4 * 3;
const MAX_RUNS_PER_USER: usize = MAX_RUNS / 2;

/// What the `bpf` backend needs.
pub struct Kernel {
    pub programs: Programs,
    pub slots: Slots,
    pub tables: Tables,
    cgroups: Runs,
    taken: Mutex<HashSet<u32>>,
}

pub struct Run {
    pub warden: i32,
    pub cgroup: Option<Cgroup>,
    /// The slot of its table, on `bpf`.
    pub table: Option<AtomicU32>,
    owner: u32,
    pidfd: OwnedFd,
}

impl Run {
    pub fn backend(&self) -> Backend {
        if self.table.is_some() { Backend::Bpf } else { Backend::Notify }
    }
}

/// What a warden is given for its run.
pub struct Admission {
    pub ticket: u64,
    pub limits: Limits,
    pub descriptors: Vec<OwnedFd>,
}

pub struct Registry {
    /// Or why the hooks could not be loaded.
    pub kernel: Result<Kernel, String>,
    notify_cgroups: Option<Runs>,
    home: Home,
    runs: Mutex<HashMap<i32, Arc<Run>>>,
    wardens: Epoll,
}

impl Registry {
    /// Loads or takes over the programs, resumes watching the runs that live, and clears away the dead.
    pub fn recover(home: &Home, object: &[u8]) -> Result<Self, Error> {
        let mut survivors = Vec::new();
        let kernel = Kernel::recover(home, object, &mut survivors).map_err(|error| match error {
            Error::NoBpf(why) => why,
            other => other.to_string(),
        });
        let notify_cgroups =
            Runs::host_has_controllers().then(|| Runs::open(home, Backend::Notify)).transpose()?;
        survivors.extend(
            notify_cgroups.iter().flat_map(Runs::sweep).map(|(cgroup, warden)| (cgroup, warden, None)),
        );
        let wardens = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).doing("create an epoll set")?;
        let registry = Self { kernel, notify_cgroups, home: home.clone(), runs: Mutex::default(), wardens };
        for (cgroup, warden, table) in survivors {
            use std::os::unix::fs::MetadataExt;
            let owner = std::fs::metadata(format!("/proc/{warden}")).map_or(0, |process| process.uid());
            match watch_process(warden) {
                Ok(pidfd) => {
                    let run =
                        Run { warden, cgroup: Some(cgroup), table: table.map(AtomicU32::new), owner, pidfd };
                    registry.enter(run)?;
                }
                Err(_) => registry.undo(Some(&cgroup), table)?,
            }
        }
        Ok(registry)
    }

    pub fn kernel(&self) -> Result<&Kernel, Error> {
        self.kernel.as_ref().map_err(|why| Error::NoBpf(why.clone()))
    }

    pub fn run_of(&self, warden: i32) -> Result<Arc<Run>, Error> {
        lock(&self.runs).get(&warden).cloned().ok_or_else(|| Error::Refused("this process has no run".into()))
    }

    pub fn count(&self, backend: Backend) -> usize {
        lock(&self.runs).values().filter(|run| run.backend() == backend).count()
    }

    /// Whether no run is live or still being cleared away.
    pub fn is_idle(&self) -> bool {
        lock(&self.runs).is_empty() && self.kernel.iter().all(|kernel| lock(&kernel.taken).is_empty())
    }

    /// Begins a run. It takes over the hold on `table`, and gives it up if it fails.
    pub fn open(
        &self,
        warden: i32,
        owner: u32,
        table: Option<(u32, u64)>,
        limits: &Limits,
    ) -> Result<Admission, Error> {
        let mut cgroup = None;
        let mut admit = || {
            self.check_room(warden, owner)?;
            let pidfd = watch_process(warden).doing("watch the run's warden")?;
            let admission = self.furnish(&mut cgroup, warden, table, limits)?;
            let table = table.map(|(slot, _)| AtomicU32::new(slot));
            self.enter(Run { warden, cgroup: cgroup.take(), table, owner, pidfd })?;
            Ok(admission)
        };
        admit().or_else(|error| self.undo(cgroup.as_ref(), table.map(|(slot, _)| slot)).and(Err(error)))
    }

    fn check_room(&self, warden: i32, owner: u32) -> Result<(), Error> {
        let runs = lock(&self.runs);
        let refusal = if runs.contains_key(&warden) {
            "this process already has a run".to_owned()
        } else if runs.len() >= MAX_RUNS {
            format!("this host already has {MAX_RUNS} runs")
        } else if owner != 0 && runs.values().filter(|run| run.owner == owner).count() >= MAX_RUNS_PER_USER {
            format!("you already have {MAX_RUNS_PER_USER} runs on this host")
        } else {
            return Ok(());
        };
        Err(Error::Refused(refusal))
    }

    fn furnish(
        &self,
        made: &mut Option<Cgroup>,
        warden: i32,
        table: Option<(u32, u64)>,
        stated: &Limits,
    ) -> Result<Admission, Error> {
        let (cgroups, cgroup) = match (table, &self.notify_cgroups) {
            (Some(_), _) => {
                self.kernel().and_then(|kernel| Ok((&kernel.cgroups, kernel.create_cgroup(warden)?)))?
            }
            (None, Some(cgroups)) => (cgroups, cgroups.create(warden)?),
            (None, None) => {
                let limits = without_cgroup(stated)?;
                return Ok(Admission { ticket: 0, limits, descriptors: Vec::new() });
            }
        };
        let cgroup = made.insert(cgroup);
        let limits = cgroups.limit(cgroup, stated)?;
        let mut admission = Admission { ticket: 0, limits, descriptors: vec![cgroup.folder()?.into()] };
        if let Some((table, mode)) = table {
            let (ticket, ring) = self.kernel()?.slots.fill(cgroup.id(), table, mode)?;
            admission.ticket = ticket.0;
            admission.descriptors.extend([cgroup.open("cgroup.freeze")?.into(), ring]);
        }
        Ok(admission)
    }

    fn enter(&self, run: Run) -> Result<(), Error> {
        let (mut runs, run) = (lock(&self.runs), Arc::new(run));
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, run.warden as u64);
        self.wardens.add(run.pidfd.as_fd(), event).doing("watch the run's warden")?;
        // Two requests from one process can both get past `check_room`.
        if let Some(earlier) = runs.insert(run.warden, run) {
            drop(runs);
            self.clear_away(&earlier)?;
        }
        Ok(())
    }

    /// Takes a run off the list. [`Registry::clear_away`] must follow.
    pub fn take(&self, warden: i32) -> Option<Arc<Run>> {
        let run = lock(&self.runs).remove(&warden)?;
        let _ = self.wardens.delete(run.pidfd.as_fd());
        Some(run)
    }

    /// Takes off the runs whose wardens die within the timeout.
    pub fn take_orphans(&self, timeout_ms: u16) -> Vec<Arc<Run>> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.wardens.wait(&mut events, EpollTimeout::from(timeout_ms)).unwrap_or(0);
        events[..count].iter().filter_map(|event| self.take(event.data() as i32)).collect()
    }

    pub fn take_all(&self) -> Vec<Arc<Run>> {
        lock(&self.runs).drain().map(|(_, run)| run).collect()
    }

    /// Slow: it waits for the run's processes to die, and for RCU.
    pub fn clear_away(&self, run: &Run) -> Result<(), Error> {
        self.undo(run.cgroup.as_ref(), run.table.as_ref().map(|slot| slot.load(SeqCst)))
    }

    fn undo(&self, cgroup: Option<&Cgroup>, table: Option<u32>) -> Result<(), Error> {
        let Some(table) = table else { return cgroup.map_or(Ok(()), Cgroup::destroy) };
        let kernel = self.kernel()?;
        if let Some(cgroup) = cgroup {
            let slot = slot_of(cgroup.id());
            kernel.slots.close(slot);
            cgroup.destroy()?;
            kernel.slots.empty(slot)?;
            lock(&kernel.taken).remove(&slot);
        }
        kernel.tables.release(table)
    }

    /// Detaches the hooks and removes the cgroups, unless a run might still depend on them.
    pub fn leave_host(&self) {
        if let Ok(kernel) = &self.kernel
            && kernel.cgroups.is_empty()
        {
            Programs::unpin(&self.home);
            kernel.cgroups.remove();
        }
        self.notify_cgroups.iter().for_each(Runs::remove);
    }
}

impl Kernel {
    fn recover(
        home: &Home,
        object: &[u8],
        survivors: &mut Vec<(Cgroup, i32, Option<u32>)>,
    ) -> Result<Self, Error> {
        Programs::try_kernel()?;
        let cgroups = Runs::open(home, Backend::Bpf)?;
        let programs = Programs::attach(home, &cgroups, object).inspect_err(|_| {
            if cgroups.is_empty() {
                Programs::unpin(home);
                cgroups.remove();
            }
        })?;
        let slots = Slots::new(&programs)?;
        let (mut ids, mut in_use) = (Vec::new(), Vec::new());
        for (cgroup, warden) in cgroups.sweep() {
            let Some(table) = slots.table_of(cgroup.id()) else {
                cgroup.destroy()?;
                continue;
            };
            ids.push(cgroup.id());
            in_use.push(table);
            survivors.push((cgroup, warden, Some(table)));
        }
        slots.keep_only(&ids)?;
        let taken = Mutex::new(ids.into_iter().map(slot_of).collect());
        Ok(Self { tables: Tables::new(&programs, &in_use)?, programs, slots, cgroups, taken })
    }

    /// Makes cgroups until one's id gives a free slot.
    fn create_cgroup(&self, warden: i32) -> Result<Cgroup, Error> {
        for _ in 0..1000 {
            let cgroup = self.cgroups.create(warden)?;
            if lock(&self.taken).insert(slot_of(cgroup.id())) {
                return Ok(cgroup);
            }
            cgroup.destroy()?;
        }
        Err(Error::Refused("this host has no free slot for a run".into()))
    }
}
