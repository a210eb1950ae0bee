//! A run's table, as the kernel holds it.

use varek_common::event::SHORT_NAME;
use varek_common::run::Ticket;
use varek_common::table::{CHUNK_CELLS, Header, Rights, Table};

use crate::maps::{Chunks, TABLES};

/// In place of a state, which lies past the header: the state after `/`, and the one before an address.
pub const FROM_ROOT: u32 = 0;
pub const FROM_NO_ADDRESS: u32 = 1;

/// Set beside a state's own rights if they cover the flag word that was asked about.
pub const WORD_ALLOWED: Rights = Rights(1 << 31);

/// As much text as one call walks.
#[repr(C)]
pub struct Piece(pub [u8; SHORT_NAME]);

/// A state and its rights. If the table cannot be read, state 0 and no rights.
#[derive(Clone, Copy)]
pub struct Entry(u64);

impl Entry {
    /// Walks the first `len` bytes of a piece.
    #[inline(always)]
    pub fn after(ticket: Ticket, state: u32, piece: *const Piece, len: u64, word: u32) -> Self {
        Self(consult(ticket.0, state, piece, len, word))
    }

    #[inline(always)]
    pub fn at(ticket: Ticket, state: u32, word: u32) -> Self {
        Self::after(ticket, state, core::ptr::null(), 0, word)
    }

    /// Without its state.
    #[inline(always)]
    pub fn of_rights(rights: u32) -> Self {
        Self(rights.into())
    }

    #[inline(always)]
    pub fn state(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub fn rights(self) -> Rights {
        Rights(self.0 as u32)
    }

    #[inline(always)]
    pub fn has(self, right: Rights) -> bool {
        self.rights().include(right)
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn consult(ticket: u64, state: u32, piece: *const Piece, len: u64, word: u32) -> u64 {
    let entry = || {
        let mut table = Chunked::of(Ticket(ticket))?;
        let mut state = match state {
            FROM_ROOT => table.step(table.header().path_start, b'/')?,
            FROM_NO_ADDRESS => table.header().address_start,
            state => state,
        };
        // SAFETY: callers lend a whole piece of their stack or of a reserved record, or nothing.
        if let Some(Piece(text)) = unsafe { piece.as_ref() } {
            // Written out, because a loop that the verifier can bound costs half as much again for each byte.
            macro_rules! walk {
                ($($index:literal)*) => {
                    const _: () = assert!([$($index),*].len() == SHORT_NAME);
                    'walk: {$(
                        if len == $index {
                            break 'walk;
                        }
                        state = table.step(state, text[$index])?;
                    )*}
                };
            }
            walk!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23
                24 25 26 27 28 29 30 31 32 33 34 35 36 37 38 39 40 41 42 43 44 45 46 47);
        }
        let rights = table.rights(state).0 & !WORD_ALLOWED.0;
        let is_allowed = Rights(rights).include(table.header().right_to_open(word));
        Some(u64::from(state) << 32 | u64::from(rights | if is_allowed { WORD_ALLOWED.0 } else { 0 }))
    };
    entry().unwrap_or(0)
}

/// Keeps the chunk last used at hand: a walk seldom leaves it.
pub struct Chunked {
    chunks: &'static Chunks,
    header: &'static Header,
    open: &'static [u32; CHUNK_CELLS],
    open_index: u32,
}

impl Chunked {
    #[inline(always)]
    pub fn of(ticket: Ticket) -> Option<Self> {
        let chunks = TABLES.get(ticket.table_slot())?;
        let first = chunks.get(0)?;
        // SAFETY: a chunk is larger than a header, aligned as strictly, and any bytes make a valid one.
        let header = unsafe { &*first.as_ptr().cast::<Header>() };
        Some(Self { chunks, header, open: first, open_index: 0 })
    }
}

impl Table for Chunked {
    #[inline(always)]
    fn header(&self) -> &Header {
        self.header
    }

    #[inline(always)]
    fn cell(&mut self, index: u32) -> Option<u32> {
        let chunk = index / CHUNK_CELLS as u32;
        if chunk != self.open_index {
            self.open = self.chunks.get(chunk)?;
            self.open_index = chunk;
        }
        Some(self.open[index as usize % CHUNK_CELLS])
    }
}
