//! How the hooks find a container, whose cgroup its runtime made, and know the processes that may enter it.

use bytemuck::{Pod, Zeroable};

/// A container, found by the id of its cgroup. The hooks read only the first two fields; the rest is for a daemon that restarts.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Container {
    /// Its [`Run`](crate::run::Run). While that names another cgroup, the container is refused everything.
    pub slot: u64,
    /// Its first process, as the host numbers it.
    pub init: u64,
    /// The id of its ancestor at the first level, or its own if it lies there.
    pub branch: u64,
    /// How deep its cgroup lies.
    pub level: u64,
    pub warden: u64,
    pub warden_start: u64,
}

/// A branch's word lists the levels at which containers lie beneath it, each in this many bits, from the lowest.
pub const LEVEL_BITS: u32 = 6;
pub const MAX_LEVEL: u64 = (1 << LEVEL_BITS) - 1;
pub const LEVELS_PER_BRANCH: usize = (u64::BITS / LEVEL_BITS) as usize;

/// Stands for a process's user, group and newest seccomp program. It tells apart what a trusted runtime may set up,
/// and is not made to resist a forger.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Fingerprint(pub u64);

impl Fingerprint {
    #[inline(always)]
    pub const fn of_ids(uid: u32, gid: u32) -> Self {
        Self(1).with((uid as u64) << 32 | gid as u64)
    }

    /// Takes in the program's next instruction.
    #[inline(always)]
    pub const fn with(self, word: u64) -> Self {
        Self((self.0 ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
    }
}
