//! What the daemon and the hooks keep for each run.

use bytemuck::{Pod, Zeroable};

pub const RUN_SLOTS: usize = 4096;
pub const TABLE_SLOTS: usize = 4096;

/// The depth of the cgroup that holds every run's. A run's own is one deeper.
pub const RUNS_CGROUP_LEVEL: i32 = 1;

/// How often one run may launch sub-agents. Each launch has a ticket of its own.
pub const MAX_SUBAGENT_LAUNCHES: u32 = 1 << 14;
/// The most sub-agents that a host's hooks can know at once.
pub const SUBJECT_ENTRIES: usize = 1 << 16;

/// The slot of the run in a cgroup. Hashed, because cgroup ids advance in even strides.
#[inline(always)]
pub const fn slot_of(cgroup: u64) -> u32 {
    (cgroup.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - RUN_SLOTS.ilog2())) as u32
}

/// Every field is a whole word, so that the daemon can change each atomically under running hooks.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Run {
    /// The id of the run's cgroup, or 0 in a free slot.
    pub cgroup: u64,
    pub ticket: u64,
    /// The [`mode`] bits.
    pub mode: u64,
    /// How many places have been numbered.
    pub places: u64,
    /// How many calls were refused because the ring had no room for their records.
    pub lost: u64,
    /// Whether the first command has been launched.
    pub launched: u64,
    /// In a container: the [`Fingerprint`](crate::container::Fingerprint) that its runtime's processes must enter with.
    pub entrant: u64,
    /// In a container: the IPv4 address of its own resolver, or 0.
    pub resolver: u64,
}

pub mod mode {
    pub const RECORD_ALLOWED: u64 = 1;
    pub const PASS_LOOKUPS: u64 = 1 << 1;
    /// The run has a network namespace of its own, whose sockets need no rule.
    pub const PRIVATE_NETWORK: u64 = 1 << 2;
    /// The mediator decides every launch, and the hook wants its grant.
    pub const LAUNCH_BY_GRANT: u64 = 1 << 3;
    pub const REVOKED: u64 = 1 << 4;
    /// The run's cgroup may hold others, each with a [`Subject`](super::Subject).
    pub const SUBJECTS: u64 = 1 << 5;
    /// A runtime made the run, and its first process is the agent.
    pub const CONTAINER: u64 = 1 << 6;
    /// An `ask` rule names programs, so the mediator's grant can launch what the table refuses.
    pub const ASKED_LAUNCH: u64 = 1 << 7;
}

/// One run under one table. A hook reads it once, so no call sees two policies; and no ticket is issued twice,
/// so nothing cached under one outlives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Ticket(pub u64);

impl Ticket {
    pub const fn new(serial: u64, run_slot: u32, berth: u32, table_slot: u32) -> Self {
        Self(serial << 36 | (berth as u64) << 24 | (table_slot as u64) << 12 | run_slot as u64)
    }

    /// Counts the tickets issued for one run slot.
    pub const fn serial(self) -> u64 {
        self.0 >> 36
    }

    /// The ticket of this run's sub-agent with that number. Those serials were skipped when the run's was issued.
    pub const fn for_subagent(self, number: u32, table_slot: u32) -> Self {
        Self::new(self.serial().wrapping_sub(number as u64), self.run_slot(), self.berth(), table_slot)
    }

    /// The number of the sub-agent that holds another of this run's tickets; 0 for this one.
    pub const fn subagent_of(self, other: Self) -> u32 {
        Self(self.serial().wrapping_sub(other.serial()) << 36).serial() as u32
    }

    #[inline(always)]
    pub const fn run_slot(self) -> u32 {
        self.0 as u32 % RUN_SLOTS as u32
    }

    #[inline(always)]
    pub const fn table_slot(self) -> u32 {
        (self.0 >> 12) as u32 % TABLE_SLOTS as u32
    }

    /// The slot of the run's ring and of its [`Estate`].
    #[inline(always)]
    pub const fn berth(self) -> u32 {
        (self.0 >> 24) as u32 % RUN_SLOTS as u32
    }
}

/// One launch of a sub-agent, found by the id of its cgroup.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Subject {
    /// The id of the run's cgroup.
    pub run: u64,
    pub ticket: u64,
    /// The confined launch that it belongs to, or 0 for the agent's side.
    pub party: u64,
}

pub const MAX_MOUNTS: usize = 2048;
pub const MAX_INHERITED: usize = 128;

/// What a run started with, noted by the hooks at its first launch. It holds kernel addresses: never hand it out.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Estate {
    pub mount_count: u64,
    pub inherited_count: u64,
    pub mounts: [Mount; MAX_MOUNTS],
    pub inherited: [Inherited; MAX_INHERITED],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Mount {
    pub superblock: u64,
    pub vfsmount: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Inherited {
    pub vfsmount: u64,
    pub inode: u64,
    /// Tells a reused address from the inode that first had it.
    pub number: u64,
    pub mode: u32,
    pub descriptor: u32,
}

/// A script, four interpreters that are scripts themselves, and the program that runs them.
pub const MAX_LAUNCH_CHAIN: usize = 6;

/// The mediator's leave for one thread's next launch. The hook strikes out each inode as it meets it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Grant {
    pub inodes: [u64; MAX_LAUNCH_CHAIN],
}

/// A thread, and the run that it must belong to.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct GrantKey {
    pub cgroup: u64,
    pub thread: u64,
}

/// Says that a file's extra hard links, up to this many in all, are one run's doing.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LinkMark {
    pub cgroup: u64,
    pub links: u64,
    /// How many names with foreign links runs have begun to remove, and the dentries of the first few.
    pub removals: u64,
    pub removed: [u64; 4],
}

/// Fixed when the programs are loaded.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Host {
    /// The id of the cgroup that holds every run's.
    pub runs_cgroup: u64,
    /// A random odd number, so that no one can steer the hashes.
    pub hash_key: u64,
    /// Whether folder moves are watched. The folder cache is off without that.
    pub watches_moves: u64,
}
