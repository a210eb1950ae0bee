//! Containers: cgroups that a runtime made, and the entries by which the hooks find them.
//!
//! A container is claimed while its runtime is still building it, and from then on can launch nothing. It is opened,
//! with a table, just before its first launch.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use varek_common::container::{Container, LEVEL_BITS, LEVELS_PER_BRANCH, MAX_LEVEL};
use varek_common::run::{RUN_SLOTS, Ticket, mode, slot_of};
use varek_sys::bpf::{Map, SharedWords};

use crate::berths::Berth;
use crate::cgroup::{Cgroup, Runs};
use crate::error::{Doing, Error};
use crate::kernel::Kernel;
use crate::lock;
use crate::process::Process;
use crate::programs::Programs;
use crate::protocol::Entrance;
use crate::slots::Slots;

pub struct Containers {
    map: Map,
    branches: SharedWords,
    /// An empty cgroup among the runs', which is there while any container is. No daemon, of any version, detaches
    /// the hooks while it finds one there.
    placeholder: PathBuf,
    /// By cgroup, as the map has them.
    claimed: Mutex<HashMap<u64, Container>>,
}

impl Containers {
    /// Ends the containers whose wardens are gone, and returns the others with their wardens.
    pub fn recover(
        programs: &Programs,
        slots: &Slots,
        runs: &Runs,
    ) -> Result<(Self, Vec<(Cgroup, i32)>), Error> {
        let map = programs.map("CONTAINERS")?;
        let mut claimed = HashMap::new();
        for cgroup in map.keys::<u64>().doing("list the containers")? {
            let mut container = Container::zeroed();
            map.read(&cgroup, bytes_of_mut(&mut container)).doing("list the containers")?;
            claimed.insert(cgroup, container);
        }
        let mut found = Cgroup::find_foreign(|id| claimed.contains_key(&id), claimed.len())
            .doing("search the cgroup tree")?;
        let branches = SharedWords::new(&programs.map("BRANCHES")?).doing("map the containers' levels")?;
        let containers =
            Self { map, branches, placeholder: runs.placeholder(), claimed: claimed.clone().into() };
        let mut survivors = Vec::new();
        for (id, container) in claimed {
            let warden = container.warden as i32;
            match found.remove(&id) {
                Some(cgroup) if Process::lives(warden, container.warden_start) => {
                    slots.assign(id, container.slot as u32);
                    survivors.push((cgroup, warden));
                }
                // An entry stays for as long as a process might, since without it that would be unconfined.
                Some(cgroup) => match cgroup.destroy() {
                    Ok(()) => containers.release(id)?,
                    Err(error) => eprintln!("varek: {error}"),
                },
                None => containers.release(id)?,
            }
        }
        containers.drop_placeholder(&lock(&containers.claimed));
        Ok((containers, survivors))
    }

    /// The warden of the container that holds this cgroup.
    pub fn warden_over(&self, cgroup: &Path) -> Option<i32> {
        let claimed = lock(&self.claimed);
        Cgroup::lineage(cgroup).iter().find_map(|id| claimed.get(id)).map(|it| it.warden as i32)
    }

    pub fn wardens(&self) -> Vec<i32> {
        lock(&self.claimed).values().map(|container| container.warden as i32).collect()
    }

    /// Call this once the cgroup is empty.
    pub fn release(&self, cgroup: u64) -> Result<(), Error> {
        let mut claimed = lock(&self.claimed);
        if let Some(container) = claimed.remove(&cgroup) {
            self.map.remove(&cgroup).doing("forget a container")?;
            self.mark_levels(&claimed, container.branch);
            self.drop_placeholder(&claimed);
        }
        Ok(())
    }

    fn add(&self, cgroup: &Cgroup, slot: u32, warden: i32, init: i32) -> Result<(), Error> {
        let refused = |why: &str| Err(Error::Refused(format!("the container's cgroup {why}")));
        let (lineage, mut claimed) = (Cgroup::lineage(&cgroup.path), lock(&self.claimed));
        let level = lineage.len() as u64;
        let Some(&branch) = lineage.last().filter(|_| level <= MAX_LEVEL) else {
            return refused(&format!("must lie 1 to {MAX_LEVEL} levels deep"));
        };
        if lineage.iter().any(|id| claimed.contains_key(id)) {
            return refused("is, or lies in, that of another confined container");
        }
        if levels(&claimed, branch).iter().filter(|&&other| other != level).count() >= LEVELS_PER_BRANCH {
            return refused(&format!(
                "must lie at one of the {LEVELS_PER_BRANCH} depths that its neighbours have"
            ));
        }
        let container = Container {
            slot: slot.into(),
            init: init as u64,
            branch,
            level,
            warden: warden as u64,
            warden_start: Process::start_of(warden)?,
        };
        std::fs::create_dir_all(&self.placeholder).doing("mark the hooks as needed")?;
        self.map.write(&cgroup.id(), bytes_of(&container)).doing("tell the hooks of the container")?;
        claimed.insert(cgroup.id(), container);
        self.mark_levels(&claimed, branch);
        Ok(())
    }

    fn drop_placeholder(&self, claimed: &HashMap<u64, Container>) {
        if claimed.is_empty() {
            let _ = std::fs::remove_dir(&self.placeholder);
        }
    }

    fn mark_levels(&self, claimed: &HashMap<u64, Container>, branch: u64) {
        let word = levels(claimed, branch).into_iter().fold(0, |word, level| word << LEVEL_BITS | level);
        self.branches[slot_of(branch) as usize].store(word, SeqCst);
    }
}

/// Branches may share a word, which costs their processes only a needless search.
fn levels(claimed: &HashMap<u64, Container>, branch: u64) -> BTreeSet<u64> {
    let sharing = claimed.values().filter(|container| slot_of(container.branch) == slot_of(branch));
    sharing.map(|container| container.level).collect()
}

impl Kernel {
    /// Gives the cgroup of a container's first process a slot, which stays closed.
    pub fn claim(&self, warden: i32, init: i32) -> Result<Cgroup, Error> {
        let cgroup = Cgroup::of_container(init)?;
        if Cgroup::lineage(&cgroup.path).contains(&self.cgroups.id()) {
            return Err(Error::Refused("the container's cgroup lies in the daemon's own".into()));
        }
        self.programs.bar_older_daemons()?;
        let free = {
            let mut taken = lock(&self.taken);
            (0..RUN_SLOTS as u32).find(|&slot| taken.insert(slot))
        };
        let slot = free.ok_or_else(|| Error::Refused("this host has no free slot for a run".into()))?;
        self.containers
            .add(&cgroup, slot, warden, init)
            .inspect_err(|_| _ = lock(&self.taken).remove(&slot))?;
        self.slots.assign(cgroup.id(), slot);
        Ok(cgroup)
    }

    /// Opens a claimed container, under a table that the caller has acquired and now gives up.
    pub fn open_container(
        &self,
        cgroup: &Cgroup,
        table: u32,
        wanted: u64,
        entrance: Entrance,
    ) -> Result<(Ticket, Berth), Error> {
        // Its network leads out, and only its runtime moves processes between cgroups.
        let mode = wanted & (mode::RECORD_ALLOWED | mode::PASS_LOOKUPS) | mode::CONTAINER;
        let open = || {
            let berth = self.berths.take()?;
            match self.slots.fill_assigned(cgroup.id(), berth.slot, table, mode, entrance) {
                Some(ticket) => Ok((ticket, berth)),
                None => {
                    self.berths.release(berth.slot)?;
                    Err(Error::Refused("this process has no container that waits to be opened".into()))
                }
            }
        };
        open().or_else(|error| self.tables.release(table).and(Err(error)))
    }
}
