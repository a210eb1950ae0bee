//! Each run's entries in the kernel's maps.

use std::collections::HashMap;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use varek_common::run::{
    Grant, GrantKey, LinkMark, MAX_SUBAGENT_LAUNCHES, RUN_SLOTS, Run, Ticket, mode, slot_of,
};
use varek_sys::bpf::{Map, SharedWords};

use crate::error::{Doing, Error};
use crate::lock;
use crate::programs::Programs;
use crate::protocol::Entrance;

pub struct Slots {
    runs: SharedWords,
    grants: Map,
    link_marks: Map,
    /// Held to change a slot, so that each ticket is replaced once and its table released once.
    changing: Mutex<()>,
    /// Containers' slots, by cgroup, each with whether it has yet to be filled. Other runs' follow from their ids.
    assigned: Mutex<HashMap<u64, (u32, bool)>>,
}

macro_rules! word {
    ($slots:expr, $slot:expr, $field:ident) => {
        $slots.runs[($slot as usize * size_of::<Run>() + offset_of!(Run, $field)) / size_of::<u64>()]
    };
}

impl Slots {
    pub fn new(programs: &Programs) -> Result<Self, Error> {
        Ok(Self {
            runs: SharedWords::new(&programs.map("RUNS")?).doing("map the runs' slots")?,
            grants: programs.map("GRANTS")?,
            link_marks: programs.map("LINK_MARKS")?,
            changing: Mutex::default(),
            assigned: Mutex::default(),
        })
    }

    pub fn slot_of(&self, cgroup: u64) -> u32 {
        lock(&self.assigned).get(&cgroup).map_or(slot_of(cgroup), |&(slot, _)| slot)
    }

    pub fn assign(&self, cgroup: u64, slot: u32) {
        lock(&self.assigned).insert(cgroup, (slot, word!(self, slot, cgroup).load(SeqCst) != cgroup));
    }

    pub fn unassign(&self, cgroup: u64) {
        lock(&self.assigned).remove(&cgroup);
    }

    /// Gives a cgroup its slot, which must be free.
    pub fn fill(&self, cgroup: u64, berth: u32, table: u32, mode: u64) -> Ticket {
        let _alone = lock(&self.changing);
        self.write(cgroup, berth, table, mode, Entrance::default())
    }

    /// `None` unless the container's slot has been neither filled nor closed.
    pub fn fill_assigned(
        &self,
        cgroup: u64,
        berth: u32,
        table: u32,
        mode: u64,
        entrance: Entrance,
    ) -> Option<Ticket> {
        let _alone = lock(&self.changing);
        self.stop_waiting(cgroup).then(|| self.write(cgroup, berth, table, mode, entrance))
    }

    fn stop_waiting(&self, cgroup: u64) -> bool {
        lock(&self.assigned).get_mut(&cgroup).is_some_and(|(_, is_waiting)| std::mem::take(is_waiting))
    }

    fn write(&self, cgroup: u64, berth: u32, table: u32, mode: u64, entrance: Entrance) -> Ticket {
        let slot = self.slot_of(cgroup);
        word!(self, slot, entrant).store(entrance.entrant, SeqCst);
        word!(self, slot, resolver).store(entrance.resolver.map_or(0, u32::from).into(), SeqCst);
        for counter in [&word!(self, slot, places), &word!(self, slot, lost), &word!(self, slot, launched)] {
            counter.store(0, SeqCst);
        }
        word!(self, slot, mode).store(mode, SeqCst);
        let ticket = self.issue(slot, berth, table);
        word!(self, slot, cgroup).store(cgroup, SeqCst);
        ticket
    }

    /// One store, so every call is decided wholly by the old table or wholly by the new. Returns both tickets.
    pub fn switch_table(&self, cgroup: u64, table: u32, new_mode: u64) -> Option<(Ticket, Ticket)> {
        let _alone = lock(&self.changing);
        let old = self.ticket_of(cgroup)?;
        word!(self, old.run_slot(), mode).update(SeqCst, SeqCst, |old| old & mode::REVOKED | new_mode);
        Some((old, self.issue(old.run_slot(), old.berth(), table)))
    }

    /// A slot keeps its last ticket when it is freed, so serials go on rising across runs and restarts.
    fn issue(&self, slot: u32, berth: u32, table: u32) -> Ticket {
        let skipped = if self.has_subjects(slot) { MAX_SUBAGENT_LAUNCHES.into() } else { 0 };
        let serial = Ticket(word!(self, slot, ticket).load(SeqCst)).serial() + 1 + skipped;
        let ticket = Ticket::new(serial, slot, berth, table);
        word!(self, slot, ticket).store(ticket.0, SeqCst);
        ticket
    }

    pub fn ticket_of(&self, cgroup: u64) -> Option<Ticket> {
        let slot = self.slot_of(cgroup);
        (word!(self, slot, cgroup).load(SeqCst) == cgroup)
            .then(|| Ticket(word!(self, slot, ticket).load(SeqCst)))
    }

    /// The ticket of a run that may have sub-agents.
    pub fn ticket_with_subjects(&self, cgroup: u64) -> Option<Ticket> {
        self.ticket_of(cgroup).filter(|ticket| self.has_subjects(ticket.run_slot()))
    }

    fn has_subjects(&self, slot: u32) -> bool {
        word!(self, slot, mode).load(SeqCst) & mode::SUBJECTS != 0
    }

    pub fn revoke(&self, cgroup: u64) {
        let _alone = lock(&self.changing);
        if let Some(ticket) = self.ticket_of(cgroup) {
            word!(self, ticket.run_slot(), mode).fetch_or(mode::REVOKED, SeqCst);
        }
    }

    pub fn lost(&self, cgroup: u64) -> u64 {
        self.ticket_of(cgroup).map_or(0, |ticket| word!(self, ticket.run_slot(), lost).load(SeqCst))
    }

    /// From here on the hooks refuse the cgroup's processes everything. Returns the ticket that they had.
    pub fn close(&self, cgroup: u64) -> Option<Ticket> {
        let _alone = lock(&self.changing);
        self.stop_waiting(cgroup);
        self.ticket_of(cgroup).inspect(|ticket| word!(self, ticket.run_slot(), cgroup).store(0, SeqCst))
    }

    pub fn close_all_but(&self, is_kept: impl Fn(u32) -> bool) {
        (0..RUN_SLOTS as u32)
            .filter(|&slot| !is_kept(slot))
            .for_each(|slot| word!(self, slot, cgroup).store(0, SeqCst));
    }

    pub fn grant(&self, cgroup: u64, thread: u32, inodes: &[u64]) -> Result<(), Error> {
        let mut grant = Grant::zeroed();
        let room = grant.inodes.get_mut(..inodes.len()).ok_or(io::ErrorKind::InvalidInput);
        room.doing("grant a launch with so many interpreters")?.copy_from_slice(inodes);
        self.grants
            .write(&GrantKey { cgroup, thread: thread.into() }, bytes_of(&grant))
            .doing("grant a launch")
    }

    /// How many links of a file the run in this cgroup accounts for.
    pub fn links_made(&self, cgroup: u64, file: BorrowedFd) -> u64 {
        let mut mark = LinkMark::zeroed();
        let found = self.link_marks.read(&file.as_raw_fd(), bytes_of_mut(&mut mark));
        if found.is_ok() && mark.cgroup == cgroup { mark.links } else { 0 }
    }
}
