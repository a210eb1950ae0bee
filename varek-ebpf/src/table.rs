//! A run's table, as the kernel holds it.

use varek_common::run::Ticket;
use varek_common::table::{CHUNK_CELLS, Header, Table};

use crate::machine::{opaque, unknown_zero};
use crate::maps::{Chunks, TABLES};

/// Keeps the chunk last used at hand: a walk seldom leaves it.
#[derive(Clone, Copy)]
pub struct Chunked {
    chunks: &'static Chunks,
    header: &'static Header,
    open: &'static [u32; CHUNK_CELLS],
    open_index: u64,
}

impl Chunked {
    #[inline(always)]
    pub fn of(ticket: Ticket) -> Option<Self> {
        let chunks = TABLES.get(ticket.table_slot())?;
        let first = chunks.get(0)?;
        // SAFETY: a chunk is larger than a header, aligned as strictly, and any bytes make a valid one.
        let header = unsafe { &*first.as_ptr().cast::<Header>() };
        Some(Self { chunks, header, open: first, open_index: unknown_zero() })
    }

    /// Walks the first `len` bytes of `text`, in a loop that the verifier can bound.
    #[inline(always)]
    pub fn walk_up_to<const N: usize>(&mut self, mut state: u32, text: &[u8; N], len: u64) -> Option<u32> {
        let mut index = 0;
        while index < len {
            index = opaque(index);
            state = self.step(state, *text.get(index as usize)?)?;
            index += 1;
        }
        Some(state)
    }
}

impl Table for Chunked {
    #[inline(always)]
    fn header(&self) -> &Header {
        self.header
    }

    #[inline(always)]
    fn cell(&mut self, index: u32) -> Option<u32> {
        let chunk = u64::from(index) / CHUNK_CELLS as u64;
        if chunk != self.open_index {
            self.open = self.chunks.get(chunk as u32)?;
            self.open_index = chunk;
        }
        Some(self.open[index as usize % CHUNK_CELLS])
    }
}
