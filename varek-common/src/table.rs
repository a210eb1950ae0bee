//! The table that the solver writes and the hooks walk.
//!
//! A table is a run of little-endian `u32` cells: a [`Header`], then one row per state. A state is the index of
//! its row's first cell, which holds its [`Rights`]. The cell at `state + 1 + byte_class[byte]` is the next state.
//! Paths are walked from `path_start`, and [address keys](crate::address) from `address_start`.
//!
//! Two folders whose paths, with a final `/`, reach the same state have the same rules beneath them in every layer.

use bytemuck::{Pod, Zeroable};

use crate::flags;

pub const MAGIC: u32 = u32::from_le_bytes(*b"VRKT");
pub const VERSION: u32 = 1;

/// The kernel holds a table in pieces of this many cells; the last is padded with zeros.
pub const CHUNK_CELLS: usize = 1 << 14;
/// No table is larger.
pub const MAX_CELLS: usize = 1 << 27;
/// How many different flag bits a table's rules may test.
pub const MAX_FLAG_BITS: u32 = 12;
/// How many classes of flag word a table may tell apart.
pub const MAX_FLAG_CLASSES: u32 = 24;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub magic: u32,
    pub version: u32,
    pub states: u32,
    /// Cells in a row: one more than there are byte classes.
    pub row_cells: u32,
    pub path_start: u32,
    pub address_start: u32,
    pub byte_class: [u8; 256],
    /// For each of a flag word's three low bytes, its share of an index into `flag_class`. Shares are or-ed.
    pub flag_index: [[u16; 256]; 3],
    pub flag_class: [u8; 1 << MAX_FLAG_BITS],
}

/// The first row's state.
pub const HEADER_CELLS: u32 = (size_of::<Header>() / 4) as u32;

impl Header {
    /// The right that an open with these flags needs, or none if no rule can allow it.
    #[inline(always)]
    pub fn right_to_open(&self, word: u32) -> Rights {
        let share = |byte: usize| self.flag_index[byte][(word >> (8 * byte)) as usize & 0xff];
        let index = usize::from(share(0) | share(1) | share(2)) % self.flag_class.len();
        // No early return: knowing the word's range, the compiler would drop masks that the verifier needs.
        Rights((u32::from(flags::decidable(word)) << (self.flag_class[index] % 32)) & Rights::EVERY_OPEN.0)
    }
}

/// What is SATISFIED in every layer for the text that reaches a state: one bit per flag class, then the named ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rights(pub u32);

impl Rights {
    pub const NONE: Self = Self(0);
    pub const EVERY_OPEN: Self = Self((1 << MAX_FLAG_CLASSES) - 1);
    pub const LOOKUP: Self = Self(1 << 24);
    /// A launch, whatever its arguments.
    pub const LAUNCH: Self = Self(1 << 25);
    /// The run's first launch, whatever its arguments.
    pub const FIRST_LAUNCH: Self = Self(1 << 26);
    /// A launch that some arguments may make SATISFIED, so that it needs the mediator's grant. Set with `LAUNCH` too.
    pub const GRANTED_LAUNCH: Self = Self(1 << 27);
    pub const MAP: Self = Self(1 << 28);
    /// A connection to the address, or to the Unix socket at the path.
    pub const CONNECT: Self = Self(1 << 29);
    pub const LISTEN: Self = Self(1 << 30);

    #[inline(always)]
    pub fn include(self, right: Self) -> bool {
        self.0 & right.0 != 0
    }

    /// Whether an object that had `old` would gain nothing by having these.
    #[inline(always)]
    pub fn within(self, old: Self) -> bool {
        self.0 & !old.0 & !Self::FIRST_LAUNCH.0 == 0
    }
}

/// Storage for a table. The walk is written once, here, for the kernel's chunks and userspace's slices.
pub trait Table {
    fn header(&self) -> &Header;

    fn cell(&mut self, index: u32) -> Option<u32>;

    #[inline(always)]
    fn step(&mut self, state: u32, byte: u8) -> Option<u32> {
        let class = self.header().byte_class[usize::from(byte)];
        self.cell(state.wrapping_add(1).wrapping_add(class.into()))
    }

    #[inline(always)]
    fn walk(&mut self, state: u32, text: &[u8]) -> Option<u32> {
        text.iter().try_fold(state, |state, &byte| self.step(state, byte))
    }

    #[inline(always)]
    fn rights(&mut self, state: u32) -> Rights {
        Rights(self.cell(state).unwrap_or(0))
    }
}

/// A table in ordinary memory.
#[derive(Clone, Copy)]
pub struct Cells<'a> {
    header: &'a Header,
    cells: &'a [u32],
}

impl<'a> Cells<'a> {
    /// `None` if the cells are too few to hold a header.
    pub fn new(cells: &'a [u32]) -> Option<Self> {
        let header = bytemuck::from_bytes(bytemuck::cast_slice(cells.get(..HEADER_CELLS as usize)?));
        Some(Self { header, cells })
    }
}

impl Table for Cells<'_> {
    fn header(&self) -> &Header {
        self.header
    }

    fn cell(&mut self, index: u32) -> Option<u32> {
        self.cells.get(index as usize).copied()
    }
}
