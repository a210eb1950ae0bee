//! Remembers what the table says of a short name in a folder's state, so that a repeated call does not walk it again.
//!
//! The key is the name itself, not its dentry, so nothing on the host can make an entry stale.

use varek_common::run::Ticket;

use crate::cache::index;
use crate::machine::word;
use crate::maps::{NAMES, hash_key};
use crate::table::Entry;

/// The longest name that is remembered.
pub const NAME_WORDS: usize = 4;

#[repr(C)]
pub struct Memo {
    /// Odd while the entry is being written.
    version: u64,
    ticket: u64,
    /// The folder's state, and the name's length.
    start: u64,
    name: [u64; NAME_WORDS],
    /// The flag word that was asked about, and the rights.
    answer: u64,
}

#[derive(Clone, Copy)]
pub struct Key<'a> {
    pub ticket: Ticket,
    pub state: u32,
    pub len: u64,
    /// Whatever follows the name's end counts too, which only costs a miss.
    pub name: &'a [u64; NAME_WORDS],
}

impl Key<'_> {
    #[inline(always)]
    fn start(self) -> u64 {
        self.len << 32 | u64::from(self.state)
    }

    #[inline(always)]
    pub fn slot(self) -> Option<*mut Memo> {
        let [a, b, c, d] = *self.name;
        let head = (a ^ self.ticket.0).wrapping_mul(hash_key()) >> 7;
        NAMES.get_ptr_mut(index(head.wrapping_add(b ^ c >> 3 ^ d >> 5).wrapping_add(self.start())))
    }

    /// With no flag word, the entry may have been made for any.
    #[inline(always)]
    pub fn recall(self, memo: *mut Memo, flags: Option<u32>) -> Option<Entry> {
        let version = word!(memo, version).get();
        let answer = word!(memo, answer).get();
        let holds = word!(memo, name[0]).get() == self.name[0]
            && word!(memo, name[1]).get() == self.name[1]
            && word!(memo, name[2]).get() == self.name[2]
            && word!(memo, name[3]).get() == self.name[3]
            && word!(memo, start).get() == self.start()
            && word!(memo, ticket).get() == self.ticket.0
            && flags.is_none_or(|flags| flags == (answer >> 32) as u32)
            && word!(memo, version).get() == version & !1;
        holds.then_some(Entry::of_rights(answer as u32))
    }

    /// Gives up if another CPU is writing the same entry.
    #[inline(always)]
    pub fn remember(self, memo: *mut Memo, flags: u32, entry: Entry) {
        let version = word!(memo, version).get() & !1;
        if word!(memo, version).replace(version, version + 1) {
            word!(memo, ticket).set(self.ticket.0);
            word!(memo, start).set(self.start());
            for index in 0..NAME_WORDS {
                word!(memo, name[index]).set(self.name[index]);
            }
            word!(memo, answer).set(u64::from(flags) << 32 | u64::from(entry.rights().0));
            word!(memo, version).set(version + 2);
        }
    }
}
