//! The records that the hooks put in a run's ring.
//!
//! A folder's path is sent once, as a [`PlaceRecord`]. A [`DecisionRecord`] then carries its number and a last name.

use bytemuck::{Pod, Zeroable};

/// The first byte of a record.
pub const DECISION: u8 = 1;
pub const PLACE: u8 = 2;
/// Room that was claimed and then not used. The first word's second half is its size.
pub const VOID: u8 = 3;

/// Every record starts with four bytes, the kind first, and then a number.
#[inline(always)]
pub const fn first_word(bytes: [u8; 4], number: u32) -> u64 {
    u32::from_le_bytes(bytes) as u64 | (number as u64) << 32
}

/// The size of the record that starts with this word.
pub fn record_size(first_word: u64) -> Option<usize> {
    match first_word as u8 {
        DECISION => Some(size_of::<DecisionRecord>()),
        PLACE => Some(place_size((first_word >> 16) as u16 as usize)),
        VOID => Some((first_word >> 32) as usize),
        _ => None,
    }
}

/// Leaves room for a `/` after the text.
#[inline(always)]
pub const fn place_size(len: usize) -> usize {
    size_of::<PlaceRecord>() + (len + 8) / 8 * 8
}

/// A last name longer than this is sent as a place of its own.
pub const SHORT_NAME: usize = 48;

/// Places are numbered modulo this.
pub const PLACE_NUMBERS: u32 = 1 << 24;
/// A record never refers further back than this many places, so the reader can forget older ones.
pub const PLACE_WINDOW: u32 = 1 << 15;
/// In place of a number: the root folder, `/`.
pub const ROOT: u32 = u32::MAX;
/// In place of a number: the name is the 16 bytes of an address and then its [`naming`](crate::named::Entry::naming),
/// and the flags are its port.
pub const ADDRESS: u32 = u32::MAX - 1;
/// In place of a number: the object has no path in the run. If the run inherited it, the name's first word is one
/// more than its descriptor.
pub const NOWHERE: u32 = u32::MAX - 2;

/// Followed by `len` bytes of text. The place's path is that of `base`, then the text.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct PlaceRecord {
    pub kind: u8,
    pub unused: u8,
    pub len: u16,
    pub number: u32,
    pub base: u32,
    pub padding: u32,
}

/// The object's path is that of `place`, then the name.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct DecisionRecord {
    pub kind: u8,
    /// An [`Action`](crate::Action).
    pub action: u8,
    /// An [`Outcome`].
    pub outcome: u8,
    pub name_len: u8,
    pub place: u32,
    pub pid: u32,
    pub flags: u32,
    /// `CLOCK_MONOTONIC`.
    pub time_ns: u64,
    /// The [`Ticket`](crate::run::Ticket) that names the table which decided.
    pub ticket: u64,
    pub name: [u64; SHORT_NAME / 8],
}

/// Why a hook let a call through, or did not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Outcome {
    Satisfied,
    FirstLaunch,
    /// A descriptor that the run was started with, within the access that it came with.
    Inherited,
    /// A pipe, a memfd or the like.
    Nameless,
    NotSatisfied,
    /// The object is not beneath the run's root, or would not keep still.
    Unresolved,
    TooLong,
    /// The file has hard links that the run did not make.
    ForeignLinks,
    GainsRights,
    FolderRulesDiffer,
    SymlinkRulesDiffer,
    /// A launch that the mediator did not grant.
    NoGrant,
    Revoked,
    /// A change to one of the host's device nodes.
    HostDevice,
}

impl Outcome {
    /// Every outcome, indexed by its discriminant.
    pub const ALL: [Self; 14] = [
        Self::Satisfied,
        Self::FirstLaunch,
        Self::Inherited,
        Self::Nameless,
        Self::NotSatisfied,
        Self::Unresolved,
        Self::TooLong,
        Self::ForeignLinks,
        Self::GainsRights,
        Self::FolderRulesDiffer,
        Self::SymlinkRulesDiffer,
        Self::NoGrant,
        Self::Revoked,
        Self::HostDevice,
    ];

    #[inline(always)]
    pub const fn allows(self) -> bool {
        (self as u8) < Self::NotSatisfied as u8
    }

    /// What the caller gets. `EXDEV` makes tools fall back to copying, which is decided file by file.
    #[inline(always)]
    pub const fn errno(self) -> i32 {
        const EACCES: i32 = 13;
        const EXDEV: i32 = 18;
        match self {
            _ if self.allows() => 0,
            Self::GainsRights | Self::FolderRulesDiffer => EXDEV,
            _ => EACCES,
        }
    }
}
