//! Writing to a run's ring.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_RB_FORCE_WAKEUP;
use varek_common::event::{VOID, first_word};
use varek_common::ring::{MARGIN_BYTES, Memory, RING_BYTES, WAKE_BYTES};
use varek_common::run::Ticket;

use crate::machine::{Word, opaque, word};
use crate::maps::{BELLS, RINGS};

/// Claimed room. The reader waits at it until it is finished or abandoned.
#[must_use]
#[derive(Clone, Copy)]
pub struct Room(pub *mut u64);

impl Room {
    /// `size` is a multiple of 8.
    #[inline(always)]
    pub fn claim(ticket: Ticket, size: u64) -> Option<Self> {
        let ring = RINGS.get_value_ptr_mut(ticket.berth(), &0)?;
        let (written, read) = (word!(ring, written), word!(ring, read));
        let read_before = read.get();
        if written.get().wrapping_sub(read_before) > (RING_BYTES - MARGIN_BYTES) as u64 {
            return None;
        }
        let start = written.fetch_add(size);
        let end = start.wrapping_add(size);
        if end.wrapping_sub(read.get()) > RING_BYTES as u64 {
            word!(ring, overrun).set(1);
            return None;
        }
        // A wake-up costs far more than a record.
        if start ^ end >= WAKE_BYTES {
            ring_bell(ticket.0);
        }
        let records = ring.cast::<u64>().wrapping_byte_add(offset_of!(Memory, records));
        Some(Self(records.wrapping_byte_add((opaque(start) & (RING_BYTES as u64 - 8)) as usize)))
    }

    /// Writes the record's first word, which is never zero, after all the others.
    #[inline(always)]
    pub fn finish(self, first_word: u64) {
        // SAFETY: the room lies in a map value.
        unsafe { Word::new(self.0) }.publish(first_word);
    }

    #[inline(always)]
    pub fn abandon(self, size: u64) {
        self.finish(first_word([VOID, 0, 0, 0], size as u32));
    }
}

/// The reader cannot sleep on an array, so a small ring buffer wakes it. If that is full, it has been woken already.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn ring_bell(ticket: u64) -> u32 {
    BELLS
        .get(Ticket(ticket).berth())
        .is_some_and(|bell| bell.output(ticket, BPF_RB_FORCE_WAKEUP.into()).is_ok())
        .into()
}
