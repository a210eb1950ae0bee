//! Everything that a run on `bpf` has in the kernel, set up and taken down as one.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use varek_common::run::{RUN_SLOTS, TABLE_SLOTS, Ticket, slot_of};

use crate::berths::{ADDRESSES, BELL, Berth, Berths, ESTATE, RING};
use crate::cgroup::{Cgroup, Runs};
use crate::containers::Containers;
use crate::programs::Programs;
use crate::shelf::Shelf;
use crate::slots::Slots;
use crate::subjects::Subjects;
use crate::tables::{Tables, table_kind};
use crate::{Backend, Error, Home, lock};

pub struct Kernel {
    pub programs: Programs,
    pub slots: Slots,
    pub tables: Tables,
    pub subjects: Subjects,
    pub cgroups: Runs,
    pub containers: Containers,
    pub berths: Arc<Berths>,
    /// The run slots that belong to a cgroup, whether or not they are filled.
    pub taken: Mutex<HashSet<u32>>,
}

impl Kernel {
    /// Loads or takes over the programs. Also returns the runs that still live, with their wardens.
    pub fn recover(home: &Home, object: &[u8]) -> Result<(Self, Vec<(Cgroup, i32)>), Error> {
        Programs::try_kernel()?;
        let cgroups = Runs::open(home, Backend::Bpf)?;
        let attach = || {
            let folder = Programs::prepare_pins(home)?;
            let shelves = [
                ("TABLES", table_kind(1), TABLE_SLOTS),
                ("RINGS", RING, RUN_SLOTS),
                ("BELLS", BELL, RUN_SLOTS),
                ("ESTATES", ESTATE, RUN_SLOTS),
                ("ADDRESSES", ADDRESSES, RUN_SLOTS),
            ];
            let [tables, rings, bells, estates, addresses] =
                shelves.map(|(name, member, entries)| Shelf::open(&folder, name, member, entries));
            Ok((tables?, [rings?, bells?, estates?, addresses?], Programs::attach(home, &cgroups, object)?))
        };
        let (tables, shelves, programs) = attach().inspect_err(|_: &Error| leave_host(home, &cgroups))?;
        let slots = Slots::new(&programs)?;
        let (mut survivors, mut tickets) = (Vec::new(), Vec::new());
        for (cgroup, warden) in cgroups.sweep() {
            match slots.ticket_of(cgroup.id()) {
                Some(ticket) => {
                    tickets.push(ticket);
                    survivors.push((cgroup, warden));
                }
                None => cgroup.destroy().unwrap_or_else(|error| eprintln!("varek: {error}")),
            }
        }
        let (containers, live) = Containers::recover(&programs, &slots, &cgroups)?;
        tickets.extend(live.iter().filter_map(|(cgroup, _)| slots.ticket_of(cgroup.id())));
        survivors.extend(live);
        let taken: HashSet<u32> = survivors.iter().map(|(cgroup, _)| slots.slot_of(cgroup.id())).collect();
        slots.close_all_but(|slot| taken.contains(&slot));
        let (subjects, nested) =
            Subjects::recover(programs.map("SUBJECTS")?, survivors.iter().map(|run| &run.0))?;
        let tables = Tables::new(tables, tickets.iter().chain(&nested).map(|ticket| ticket.table_slot()))?;
        let berths = Berths::new(shelves, tickets.iter().map(|ticket| ticket.berth()).collect())?;
        Ok((
            Self { programs, slots, tables, subjects, cgroups, containers, berths, taken: taken.into() },
            survivors,
        ))
    }

    /// Makes a run's cgroup, confined by a table that the caller has acquired and now gives up. Returns its berth too.
    pub fn admit(&self, warden: i32, table: u32, mode: u64) -> Result<(Cgroup, Ticket, Berth), Error> {
        let admit = || {
            self.programs.bar_older_daemons()?;
            let berth = self.berths.take()?;
            let cgroup = self
                .create_cgroup(warden)
                .or_else(|error| self.berths.release(berth.slot).and(Err(error)))?;
            let ticket = self.slots.fill(cgroup.id(), berth.slot, table, mode);
            Ok((cgroup, ticket, berth))
        };
        admit().or_else(|error| self.tables.release(table).and(Err(error)))
    }

    /// Gives a run another table that the caller has acquired. When this returns, no hook still uses the old one.
    pub fn switch_table(&self, cgroup: &Cgroup, table: u32, mode: u64) -> Result<Ticket, Error> {
        let Some((old, new)) = self.slots.switch_table(cgroup.id(), table, mode) else {
            return self.tables.release(table).and(Err(Error::Refused("the run has ended".into())));
        };
        // The switch has happened, so the warden must hear of it whatever else fails.
        if let Err(error) = self.tables.await_hooks().and_then(|()| self.tables.release(old.table_slot())) {
            eprintln!("varek: {error}");
        }
        Ok(new)
    }

    /// Slow: it waits for the run's processes to die, and for RCU.
    pub fn evict(&self, cgroup: &Cgroup) -> Result<(), Error> {
        let ticket = self.slots.close(cgroup.id());
        let nested = self.last_subjects(cgroup);
        // A process that will not die is refused everything from here on, so it needs neither ring nor table.
        let destroyed = cgroup.destroy();
        self.forget(&nested)?;
        if let Some(ticket) = ticket {
            self.berths.release(ticket.berth()).and(self.tables.release(ticket.table_slot()))?;
        }
        let slot = self.slots.slot_of(cgroup.id());
        if cgroup.is_foreign && destroyed.is_ok() {
            self.slots.unassign(cgroup.id());
            self.containers.release(cgroup.id())?;
        }
        lock(&self.taken).remove(&slot);
        destroyed
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.taken).is_empty()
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

/// Detaches the hooks, unless a run might still depend on them.
pub fn leave_host(home: &Home, cgroups: &Runs) {
    if cgroups.is_empty() {
        Programs::unpin(home);
        cgroups.remove();
    }
}
