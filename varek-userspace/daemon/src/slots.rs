//! Each run's entries in the kernel's maps.

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use bytemuck::{Zeroable, bytes_of, bytes_of_mut};
use nix::time::{ClockId, clock_gettime};
use varek_common::run::{
    Estate, Grant, GrantKey, LinkMark, RING_BYTES, RUN_SLOTS, Run, Ticket, mode, slot_of,
};
use varek_sys::bpf::{Map, MapKind, SharedWords};

use crate::error::{Doing, Error};
use crate::programs::Programs;

pub struct Slots {
    runs: SharedWords,
    rings: Arc<Map>,
    estates: Arc<Map>,
    grants: Map,
    link_marks: Map,
    serial: AtomicU64,
}

macro_rules! word {
    ($slots:expr, $slot:expr, $field:ident) => {
        $slots.runs[($slot as usize * size_of::<Run>() + offset_of!(Run, $field)) / size_of::<u64>()]
    };
}

impl Slots {
    pub fn new(programs: &Programs) -> Result<Self, Error> {
        // Tickets must not repeat after a restart, and no daemon issues ten thousand a second for long.
        let uptime =
            std::time::Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).doing("read the clock")?);
        Ok(Self {
            runs: SharedWords::new(&programs.map("RUNS")?).doing("map the runs' slots")?,
            rings: programs.map("RINGS")?.into(),
            estates: programs.map("ESTATES")?.into(),
            grants: programs.map("GRANTS")?,
            link_marks: programs.map("LINK_MARKS")?,
            serial: AtomicU64::new(uptime.as_micros() as u64 / 100),
        })
    }

    /// Gives a cgroup its slot, which must be empty, and returns its ring.
    pub fn fill(&self, cgroup: u64, table_slot: u32, mode: u64) -> Result<(Ticket, OwnedFd), Error> {
        let slot = slot_of(cgroup);
        let ring = Arc::new(Map::create(MapKind::Ring { bytes: RING_BYTES }).doing("create the run's ring")?);
        let estate = Map::create(MapKind::Array { value_size: size_of::<Estate>(), entries: 1 });
        insert(&self.estates, slot, estate.doing("create the run's list of mounts")?.into())?;
        insert(&self.rings, slot, ring.clone())?;
        for counter in [&word!(self, slot, places), &word!(self, slot, lost), &word!(self, slot, launched)] {
            counter.store(0, SeqCst);
        }
        word!(self, slot, mode).store(mode, SeqCst);
        let ticket = self.switch_table(cgroup, table_slot);
        word!(self, slot, cgroup).store(cgroup, SeqCst);
        Ok((ticket, ring.as_fd().try_clone_to_owned().doing("share the run's ring")?))
    }

    /// One store, so every call is decided wholly by the old table or wholly by the new.
    pub fn switch_table(&self, cgroup: u64, table_slot: u32) -> Ticket {
        let ticket = Ticket::new(self.serial.fetch_add(1, SeqCst), slot_of(cgroup), table_slot);
        word!(self, slot_of(cgroup), ticket).store(ticket.0, SeqCst);
        ticket
    }

    /// The table that a cgroup's run uses, if it has a slot.
    pub fn table_of(&self, cgroup: u64) -> Option<u32> {
        let slot = slot_of(cgroup);
        let ticket = Ticket(word!(self, slot, ticket).load(SeqCst));
        (word!(self, slot, cgroup).load(SeqCst) == cgroup).then_some(ticket.table_slot())
    }

    pub fn revoke(&self, cgroup: u64) {
        word!(self, slot_of(cgroup), mode).fetch_or(mode::REVOKED, SeqCst);
    }

    pub fn lost(&self, cgroup: u64) -> u64 {
        word!(self, slot_of(cgroup), lost).load(SeqCst)
    }

    /// From here on the hooks refuse the slot's processes everything.
    pub fn close(&self, slot: u32) {
        word!(self, slot, cgroup).store(0, SeqCst);
    }

    /// Takes two RCU grace periods if the slot was in use.
    pub fn empty(&self, slot: u32) -> Result<(), Error> {
        self.close(slot);
        remove(&self.rings, slot).and(remove(&self.estates, slot))
    }

    /// Empties every slot but those of these cgroups.
    pub fn keep_only(&self, cgroups: &[u64]) -> Result<(), Error> {
        let kept: std::collections::HashSet<u32> = cgroups.iter().map(|&cgroup| slot_of(cgroup)).collect();
        (0..RUN_SLOTS as u32).filter(|slot| !kept.contains(slot)).try_for_each(|slot| self.empty(slot))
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

fn is_filled(outer: &Map, slot: u32) -> Result<bool, Error> {
    outer.read(&slot, &mut [0; 4]).doing("read a map of maps")
}

/// Puts a map in an empty slot. The kernel then waits out an RCU grace period, longer than all the rest of a run's
/// start, for readers of a value that was never there; a thread of its own sits that out.
pub fn insert(outer: &Arc<Map>, slot: u32, inner: Arc<Map>) -> Result<(), Error> {
    if is_filled(outer, slot)? {
        return Err(io::ErrorKind::AlreadyExists).doing("fill a slot in a map of maps");
    }
    let target = outer.clone();
    let write = move || target.write(&slot, bytes_of(&inner.as_fd().as_raw_fd()));
    let writer = std::thread::Builder::new().spawn(write).doing("start a thread")?;
    while !is_filled(outer, slot)? {
        if writer.is_finished() {
            return writer
                .join()
                .unwrap_or(Err(io::ErrorKind::Other.into()))
                .doing("fill a slot in a map of maps");
        }
        std::thread::yield_now();
    }
    Ok(())
}

pub fn remove(outer: &Map, slot: u32) -> Result<(), Error> {
    // Removing waits for a grace period even when the slot is empty.
    if is_filled(outer, slot)? {
        outer.remove(&slot).doing("empty a slot in a map of maps")?;
    }
    Ok(())
}
