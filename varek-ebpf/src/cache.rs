//! The folder cache: the automaton's state after a folder's path, so that a call walks only its last name.
//!
//! An entry is keyed by addresses, and carries a stamp that is the sum of three counters which only grow: moves of
//! watched folders, frees of the folder's inode (after which its address may be reused), and eras of the run's place
//! numbers (after which the reader may forget the place). It holds while the sum is unchanged.

use varek_common::event::{PLACE_NUMBERS, PLACE_WINDOW};

use crate::machine::{Word, word};
use crate::maps::{FOLDERS, WATCHES, hash_key, watches_moves};
use crate::run::Run;

const INDEX_BITS: u32 = 16;
pub const CACHE_ENTRIES: usize = 1 << INDEX_BITS;

/// A path that the reader has been told of: its number, its length, and the automaton's state after it.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Place(pub u64);

impl Place {
    /// For an object that could not be named.
    pub const NONE: Self = Self(0);
    const STATE_BITS: u32 = 27;
    const LEN_BITS: u32 = 13;

    #[inline(always)]
    pub fn new(number: u32, len: u64, state: u32) -> Self {
        Self((u64::from(number) << Self::LEN_BITS | len) << Self::STATE_BITS | u64::from(state))
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        (self.0 >> (Self::STATE_BITS + Self::LEN_BITS)) as u32
    }

    #[inline(always)]
    pub fn len(self) -> u64 {
        (self.0 >> Self::STATE_BITS) % (1 << Self::LEN_BITS)
    }

    #[inline(always)]
    pub const fn state(self) -> u32 {
        self.0 as u32 % (1 << Self::STATE_BITS)
    }
}

const _: () = assert!(PLACE_NUMBERS.ilog2() + Place::LEN_BITS + Place::STATE_BITS == 64);
const _: () = assert!(varek_common::table::MAX_CELLS <= 1 << Place::STATE_BITS);

#[repr(C)]
pub struct Entry {
    /// Odd while the entry is being written.
    version: u64,
    ticket: u64,
    mount: u64,
    dentry: u64,
    inode: u64,
    stamp: u64,
    place: u64,
    padding: u64,
}

/// Two unrelated counters, shared by every folder that hashes here.
#[repr(C)]
pub struct Watch {
    /// By inode address.
    frees: u64,
    /// By inode number, which outlasts eviction: one more than the count of moves when a climb last passed.
    climbed: u64,
}

static mut MOVES: u64 = 0;

/// How often a folder that some entry depends on has moved.
#[inline(always)]
pub fn moves() -> Word {
    // SAFETY: statics live in a map.
    unsafe { Word::new(&raw mut MOVES) }
}

#[inline(always)]
pub fn index(key: u64) -> u32 {
    (key.wrapping_mul(hash_key()) >> (64 - INDEX_BITS)) as u32
}

/// A folder, as one run reaches it.
#[derive(Clone, Copy)]
pub struct Folder {
    pub mount: u64,
    pub dentry: u64,
    pub inode: u64,
}

impl Folder {
    #[inline(always)]
    pub fn stamp(self, run: Run, moves: u64) -> Option<u64> {
        let frees = word!(WATCHES.get_ptr_mut(index(self.inode))?, frees).get();
        Some(moves.wrapping_add(frees).wrapping_add(run.places().get() / u64::from(PLACE_WINDOW / 2)))
    }

    #[inline(always)]
    fn entry(self, run: Run) -> Option<*mut Entry> {
        if !watches_moves() {
            return None;
        }
        FOLDERS.get_ptr_mut(index(self.dentry ^ self.mount << 8 ^ run.ticket.0))
    }

    #[inline(always)]
    pub fn recall(self, run: Run, moves: u64) -> Option<Place> {
        let stamp = self.stamp(run, moves)?;
        let entry = self.entry(run)?;
        let version = word!(entry, version).get();
        let place = word!(entry, place).get();
        let holds = word!(entry, dentry).get() == self.dentry
            && word!(entry, mount).get() == self.mount
            && word!(entry, inode).get() == self.inode
            && word!(entry, ticket).get() == run.ticket.0
            && word!(entry, stamp).get() == stamp
            && word!(entry, version).get() == version & !1;
        holds.then_some(Place(place))
    }

    /// Gives up if another CPU is writing the same entry.
    #[inline(always)]
    pub fn remember(self, run: Run, stamp: u64, place: Place) {
        let Some(entry) = self.entry(run) else { return };
        let version = word!(entry, version).get() & !1;
        if word!(entry, version).replace(version, version + 1) {
            word!(entry, ticket).set(run.ticket.0);
            word!(entry, mount).set(self.mount);
            word!(entry, dentry).set(self.dentry);
            word!(entry, inode).set(self.inode);
            word!(entry, stamp).set(stamp);
            word!(entry, place).set(place.0);
            word!(entry, version).set(version + 2);
        }
    }
}

/// Asks that a move of this folder be counted, before its name is read. Returns whether that is now certain.
///
/// Moves of other folders then cost the cache nothing.
#[inline(always)]
pub fn watch(inode_number: u64, moves: u64) -> bool {
    let Some(watch) = WATCHES.get_ptr_mut(index(inode_number)) else { return false };
    let climbed = word!(watch, climbed);
    let before = climbed.get();
    before > moves || climbed.replace(before, moves + 1) || climbed.get() > moves
}

/// Called after the move, so that a climb either saw the new name or had set its watch in time.
#[inline(always)]
pub fn folder_moved(inode_number: u64) {
    let Some(watch) = WATCHES.get_ptr_mut(index(inode_number)) else { return };
    if word!(watch, climbed).fetch_add(0) > moves().get() {
        moves().fetch_add(1);
    }
}

#[inline(always)]
pub fn folder_freed(inode: u64) {
    if let Some(watch) = WATCHES.get_ptr_mut(index(inode)) {
        word!(watch, frees).fetch_add(1);
    }
}
