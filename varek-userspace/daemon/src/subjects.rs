//! Sub-agents on `bpf`: the entries by which the hooks know their cgroups.
//!
//! Each entry holds one use of its table. It goes when its cgroup has gone.

use std::collections::HashSet;
use std::sync::Mutex;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use varek_common::run::{MAX_SUBAGENT_LAUNCHES, Subject, Ticket};
use varek_sys::bpf::Map;

use crate::cgroup::Cgroup;
use crate::error::{Doing, Error};
use crate::kernel::Kernel;
use crate::protocol::SubAgent;
use crate::{lock, nested};

/// Locked from the check that a run is open until its new entry is written, so that an eviction misses none.
pub struct Subjects(Mutex<Map>);

impl Subjects {
    /// Keeps the entries of the cgroups inside these runs', drops the others, and returns the tickets kept.
    pub fn recover<'a>(
        map: Map,
        runs: impl Iterator<Item = &'a Cgroup>,
    ) -> Result<(Self, Vec<Ticket>), Error> {
        let live: HashSet<u64> = runs.flat_map(Cgroup::nested).map(|cgroup| cgroup.id()).collect();
        let mut tickets = Vec::new();
        for cgroup in map.keys::<u64>().doing("list the sub-agents")? {
            if live.contains(&cgroup) {
                tickets.extend(ticket_of(&map, cgroup));
            } else {
                map.remove(&cgroup).doing("forget a sub-agent")?;
            }
        }
        Ok((Self(map.into()), tickets))
    }
}

fn ticket_of(map: &Map, cgroup: u64) -> Option<Ticket> {
    let mut subject = Subject::zeroed();
    map.read(&cgroup, bytes_of_mut(&mut subject)).ok()?.then_some(Ticket(subject.ticket))
}

impl Kernel {
    /// Moves a process of a run into a cgroup of its own, under a table that the caller has acquired and now gives up.
    pub fn settle(&self, run: &Cgroup, subagent: &SubAgent, table: u32) -> Result<(), Error> {
        let mut unused = Some(table);
        let mut enter = || {
            self.forget(&nested::remove_empty(run))?;
            let map = lock(&self.subjects.0);
            let ticket = self.slots.ticket_with_subjects(run.id());
            let ticket = ticket.filter(|_| (1..=MAX_SUBAGENT_LAUNCHES).contains(&subagent.number));
            let ticket = ticket.ok_or_else(|| Error::Refused("this run takes no such sub-agent".into()))?;
            let cgroup = nested::make(run, subagent.number)?;
            // A request that is repeated after a restart may find its entry there.
            if ticket_of(&map, cgroup.id()).is_none() {
                let ticket = ticket.for_subagent(subagent.number, table).0;
                let subject = Subject { run: run.id(), ticket, party: subagent.party.into() };
                map.write(&cgroup.id(), bytes_of(&subject)).doing("tell the hooks of the sub-agent")?;
                unused = None;
            }
            Ok(cgroup)
        };
        let entered = enter();
        unused.map_or(Ok(()), |table| self.tables.release(table))?;
        nested::move_in(run, &entered?, subagent.pid)
    }

    /// The cgroups inside a run's, once its slot is closed.
    pub(crate) fn last_subjects(&self, run: &Cgroup) -> Vec<Cgroup> {
        let _none_coming = lock(&self.subjects.0);
        run.nested()
    }

    /// From here on the hooks refuse whatever is left in these cgroups.
    pub(crate) fn forget(&self, cgroups: &[Cgroup]) -> Result<(), Error> {
        let take = |cgroup: &Cgroup| {
            let map = lock(&self.subjects.0);
            ticket_of(&map, cgroup.id()).filter(|_| map.remove(&cgroup.id()).unwrap_or(false))
        };
        cgroups.iter().filter_map(take).try_for_each(|ticket| self.tables.release(ticket.table_slot()))
    }
}
