//! The live runs of both backends, and the watch on their wardens.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::unistd::Pid;
use varek_common::run::RUN_SLOTS;
use varek_policy::Limits;
use varek_sys::bpf::Map;
use varek_sys::process::pidfd_open;

use crate::berths::Berth;
use crate::cgroup::{Cgroup, Runs, without_cgroup};
use crate::error::{Doing, Error};
use crate::kernel::{self, Kernel};
use crate::process::Credentials;
use crate::{Backend, Entrance, Home, lock};

/// A quarter of the slots stay free, so that a new cgroup soon finds one.
const MAX_RUNS: usize = RUN_SLOTS / 4 * 3;
/// The rest are kept for root.
const MAX_RUNS_OF_USERS: usize = MAX_RUNS / 8 * 7;
const MAX_RUNS_PER_USER: usize = MAX_RUNS / 2;

pub struct Run {
    pub warden: i32,
    pub backend: Backend,
    /// Always there on `bpf`.
    pub cgroup: Option<Cgroup>,
    pub owner: u32,
    /// The ids of the large maps that its warden is given: the ring and the named addresses.
    maps: Option<[u32; 2]>,
}

/// What a warden is given for its run.
#[derive(Default)]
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
    /// By warden, each with a pidfd that is in the epoll set for as long as it is open.
    runs: Mutex<HashMap<i32, (Arc<Run>, OwnedFd)>>,
    wardens: Epoll,
    /// Owner and maps of users' ended runs. While its warden still holds either, a run counts.
    spent_maps: Mutex<Vec<(u32, [u32; 2])>>,
}

impl Registry {
    /// Loads or takes over the programs, resumes watching the runs that live, and clears away the dead.
    pub fn recover(home: &Home, object: &[u8]) -> Result<Self, Error> {
        let (kernel, on_bpf) = match Kernel::recover(home, object) {
            Ok((kernel, survivors)) => (Ok(kernel), survivors),
            Err(Error::NoBpf(why)) => (Err(why), Vec::new()),
            Err(other) => (Err(other.to_string()), Vec::new()),
        };
        // Without them, a stated limit is refused when a run asks for it.
        let notify_cgroups =
            Runs::host_has_controllers().then(|| Runs::open(home, Backend::Notify).ok()).flatten();
        let on_notify = notify_cgroups.iter().flat_map(Runs::sweep).collect();
        let wardens = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).doing("create an epoll set")?;
        let registry = Self {
            kernel,
            notify_cgroups,
            home: home.clone(),
            runs: Mutex::default(),
            wardens,
            spent_maps: Mutex::default(),
        };
        for (backend, survivors) in [(Backend::Bpf, on_bpf), (Backend::Notify, on_notify)] {
            for (cgroup, warden) in survivors {
                let owner = Credentials::of(warden).map_or(u32::MAX, |it| it.effective_user());
                let run = Arc::new(Run { warden, backend, cgroup: Some(cgroup), owner, maps: None });
                registry
                    .enter(&run)
                    .or_else(|_| registry.clear_away(&run))
                    .unwrap_or_else(|error| eprintln!("varek: {error}"));
            }
        }
        Ok(registry)
    }

    pub fn kernel(&self) -> Result<&Kernel, Error> {
        self.kernel.as_ref().map_err(|why| Error::NoBpf(why.clone()))
    }

    /// A connection can outlive the process that made it, whose number may then be another user's warden's.
    pub fn run_of(&self, warden: i32, user: u32) -> Result<Arc<Run>, Error> {
        let run = lock(&self.runs).get(&warden).map(|(run, _)| run.clone());
        run.filter(|run| run.owner == user).ok_or_else(|| Error::Refused("this process has no run".into()))
    }

    pub fn count(&self, backend: Backend) -> usize {
        lock(&self.runs).values().filter(|(run, _)| run.backend == backend).count()
    }

    /// Whether no run is live or still being cleared away.
    pub fn is_idle(&self) -> bool {
        lock(&self.runs).is_empty() && self.kernel.iter().all(Kernel::is_idle)
    }

    /// Begins a run; on `bpf` if given the slot of a table that the caller has acquired, and a mode.
    pub fn open(
        &self,
        warden: i32,
        owner: u32,
        table: Option<(u32, u64)>,
        stated: &Limits,
    ) -> Result<Admission, Error> {
        let mut admission = Admission::default();
        let (backend, cgroups, cgroup, berth) = match table {
            Some((table, mode)) => {
                let kernel = self.kernel()?;
                let (cgroup, ticket, berth) = kernel.admit(warden, table, mode)?;
                admission.ticket = ticket.0;
                (Backend::Bpf, Some(&kernel.cgroups), Some(cgroup), Some(berth))
            }
            None => {
                let cgroups = self.notify_cgroups.as_ref();
                (Backend::Notify, cgroups, cgroups.map(|cgroups| cgroups.create(warden)).transpose()?, None)
            }
        };
        let maps = berth.as_ref().map(|berth| [berth.ring.id(), berth.addresses.id()]);
        let run = Arc::new(Run { warden, backend, cgroup, owner, maps });
        let furnish = || {
            let Some((cgroups, cgroup)) = cgroups.zip(run.cgroup.as_ref()) else {
                return Ok(Admission { limits: without_cgroup(stated)?, ..admission });
            };
            admission.limits = cgroups.limit(cgroup, stated, warden)?;
            admission.descriptors = descriptors(cgroup, berth)?;
            Ok(admission)
        };
        let admitted = { furnish }().and_then(|admission| self.enter(&run).and(Ok(admission)));
        admitted.or_else(|error| self.clear_away(&run).and(Err(error)))
    }

    /// Begins a run in a container that its runtime is still building.
    pub fn claim(&self, warden: i32, init: i32, stated: &Limits) -> Result<(), Error> {
        let cgroup = self.kernel()?.claim(warden, init)?;
        let fits = cgroup.ensure_within(stated);
        let run = Arc::new(Run { warden, backend: Backend::Bpf, cgroup: Some(cgroup), owner: 0, maps: None });
        fits.and_then(|()| self.enter(&run)).or_else(|error| self.clear_away(&run).and(Err(error)))
    }

    /// Gives a claimed container a table that the caller has acquired.
    pub fn open_container(
        &self,
        cgroup: &Cgroup,
        (table, mode): (u32, u64),
        stated: &Limits,
        entrance: Entrance,
    ) -> Result<Admission, Error> {
        let (ticket, berth) = self.kernel()?.open_container(cgroup, table, mode, entrance)?;
        cgroup.ensure_within(stated)?;
        Ok(Admission { ticket: ticket.0, limits: *stated, descriptors: descriptors(cgroup, Some(berth))? })
    }

    /// A `notify` run that this daemon has not met: it began under an earlier one, or under none.
    pub fn meet(&self, warden: i32, owner: u32) {
        let _ =
            self.enter(&Arc::new(Run { warden, backend: Backend::Notify, cgroup: None, owner, maps: None }));
    }

    fn enter(&self, run: &Arc<Run>) -> Result<(), Error> {
        let mut runs = lock(&self.runs);
        if runs.contains_key(&run.warden) {
            return Err(Error::Refused("this process already has a run".into()));
        }
        let mut spent = lock(&self.spent_maps);
        spent.retain(|&(_, maps)| maps.into_iter().any(Map::exists));
        let owners = || runs.values().map(|(run, _)| run.owner).chain(spent.iter().map(|&(owner, _)| owner));
        let owned = || owners().filter(|&owner| owner == run.owner).count();
        if runs.len() >= MAX_RUNS {
            return Err(Error::Refused(format!("this host already has {MAX_RUNS} runs")));
        } else if run.owner != 0 && owned() >= MAX_RUNS_PER_USER {
            return Err(Error::Refused(format!("you already have {MAX_RUNS_PER_USER} runs on this host")));
        } else if run.owner != 0 && owners().filter(|&owner| owner != 0).count() >= MAX_RUNS_OF_USERS {
            return Err(Error::Refused(format!("this host's users already have {MAX_RUNS_OF_USERS} runs")));
        }
        let pidfd = pidfd_open(Pid::from_raw(run.warden)).doing("watch the run's warden")?;
        if Credentials::of(run.warden).is_none_or(|it| it.effective_user() != run.owner) {
            return Err(Error::Refused("the process that connected has gone".into()));
        }
        let event = EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, run.warden as u64);
        self.wardens.add(pidfd.as_fd(), event).doing("watch the run's warden")?;
        runs.insert(run.warden, (run.clone(), pidfd));
        Ok(())
    }

    /// Takes a run off the list. [`Registry::clear_away`] must follow.
    pub fn take(&self, warden: i32) -> Option<Arc<Run>> {
        let (run, _) = lock(&self.runs).remove(&warden)?;
        lock(&self.spent_maps).extend(run.maps.filter(|_| run.owner != 0).map(|maps| (run.owner, maps)));
        Some(run)
    }

    /// Takes off the runs whose wardens die within the timeout.
    pub fn take_orphans(&self, timeout_ms: u16) -> Vec<Arc<Run>> {
        let mut events = [EpollEvent::empty(); 64];
        let count = self.wardens.wait(&mut events, EpollTimeout::from(timeout_ms)).unwrap_or(0);
        events[..count].iter().filter_map(|event| self.take(event.data() as i32)).collect()
    }

    pub fn take_all(&self) -> Vec<Arc<Run>> {
        lock(&self.runs).drain().map(|(_, (run, _))| run).collect()
    }

    pub fn clear_away(&self, run: &Run) -> Result<(), Error> {
        match (&run.cgroup, run.backend) {
            (Some(cgroup), Backend::Bpf) => self.kernel()?.evict(cgroup),
            (Some(cgroup), Backend::Notify) => cgroup.destroy(),
            (None, _) => Ok(()),
        }
    }

    /// Detaches the hooks and removes the cgroups, unless a run might still depend on them.
    pub fn leave_host(&self) {
        self.kernel.iter().for_each(|it| kernel::leave_host(&self.home, &it.cgroups));
        self.notify_cgroups.iter().for_each(Runs::remove);
    }
}

/// In the order of [`Reply::Opened`](crate::protocol::Reply::Opened).
fn descriptors(cgroup: &Cgroup, berth: Option<Berth>) -> Result<Vec<OwnedFd>, Error> {
    let mut all = vec![cgroup.folder()?.into()];
    if let Some(Berth { ring, bell, addresses, .. }) = berth {
        all.extend([cgroup.open("cgroup.freeze")?.into(), ring.into(), bell.into(), addresses.into()]);
    }
    Ok(all)
}
