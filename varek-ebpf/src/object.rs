//! Naming the object of a call, and looking it up in the table.

use varek_common::MAX_PATH;
use varek_common::event::{NOWHERE, SHORT_NAME};
use varek_common::kernel::Field;

use crate::cache::{self, Folder, Place};
use crate::climb::{As, Failure, climb};
use crate::kernel::{Kernel, Path, Raw, Typed, is_detached};
use crate::machine::opaque;
use crate::memo::{Key, NAME_WORDS};
use crate::run::Run;
use crate::table::Entry;

/// Every kernel keeps a name shorter than this inside its dentry.
const INLINE_NAME: usize = 32;

/// A path, as the reader will rebuild it: a place, then a name.
#[repr(C)]
pub struct Object {
    pub name: [u64; SHORT_NAME / 8],
    pub name_len: u64,
    pub place: u32,
    /// The state after the place.
    state: u32,
}

impl Object {
    #[inline(always)]
    pub fn nowhere() -> Self {
        // Zeros that the compiler could see would become a `memset`, which goes byte by byte.
        let zero = opaque(0);
        Self { name: [zero; SHORT_NAME / 8], name_len: 0, place: NOWHERE, state: 0 }
    }

    #[inline(always)]
    pub fn set_place(&mut self, place: Place) {
        self.place = place.number();
        self.state = place.state();
        self.name_len = 0;
    }

    /// The usual call takes its folder from the cache and walks its last name. Anything else climbs.
    #[inline(always)]
    pub fn locate(&mut self, run: Run, path: Path<Typed>) -> Result<(), Failure> {
        let dentry = path.dentry;
        let sequence = dentry.get::<u32>(Field::DentrySeq) & !1;
        let parent = dentry.follow(Field::DentryParent);
        let mount_root = path.mount.follow(Field::VfsmountRoot).address();
        if dentry.address() != mount_root {
            if parent.address() == dentry.address() {
                return Err(Failure::Foreign);
            }
            let is_short = self.copy_name(dentry);
            let folder = folder(run, Path { dentry: parent, ..path });
            // A number in a mount's root may be a process's folder, which only the climb respells.
            let is_plain = parent.address() != mount_root || !(self.name[0] as u8).is_ascii_digit();
            if is_short && is_plain && dentry.get::<u32>(Field::DentrySeq) == sequence {
                return self.put_beneath(folder);
            }
        }
        self.name_len = 0;
        self.set_place(climb(run, path.raw(), As::Leaf)?);
        Ok(())
    }

    #[inline(always)]
    fn copy_name(&mut self, dentry: Typed) -> bool {
        let len = u64::from(dentry.get::<u32>(Field::DentryNameLen));
        let name = Raw(dentry.get(Field::DentryName));
        let inline = dentry.at(Field::DentryInlineName);
        self.name_len = len;
        if len < INLINE_NAME as u64 && name.0 == inline.address() {
            for (index, word) in self.name[..INLINE_NAME / 8].iter_mut().enumerate() {
                *word = Typed(inline.0.wrapping_add(8 * index)).read();
            }
            return true;
        }
        let len = opaque(len);
        // SAFETY: the length is within the name's size.
        len <= SHORT_NAME as u64 && unsafe { name.copy_to(self.name.as_mut_ptr().cast(), len) }
    }

    #[inline(always)]
    fn put_beneath(&mut self, folder: Result<Place, Failure>) -> Result<(), Failure> {
        let folder = folder.inspect_err(|_| self.name_len = 0)?;
        (self.place, self.state) = (folder.number(), folder.state());
        if folder.len() + self.name_len > MAX_PATH as u64 { Err(Failure::TooLong) } else { Ok(()) }
    }

    /// What the table says of the object, and of a flag word if one is given.
    #[inline(always)]
    pub fn entry(&self, run: Run, word: Option<u32>) -> Entry {
        let walk = || {
            Entry::after(run.ticket, self.state, self.name.as_ptr().cast(), self.name_len, word.unwrap_or(0))
        };
        let Some(name) = self.name.first_chunk().filter(|_| self.name_len <= 8 * NAME_WORDS as u64) else {
            return walk();
        };
        let key = Key { ticket: run.ticket, state: self.state, len: self.name_len, name };
        let Some(memo) = key.slot() else { return walk() };
        key.recall(memo, word).unwrap_or_else(|| {
            let entry = walk();
            key.remember(memo, word.unwrap_or(0), entry);
            entry
        })
    }
}

/// A folder's path with its final `/`.
#[inline(always)]
pub fn folder(run: Run, path: Path<Typed>) -> Result<Place, Failure> {
    if is_detached(path.mount) {
        return Err(Failure::Foreign);
    }
    let folder =
        Folder { mount: path.mount.address(), dentry: path.dentry.address(), inode: path.inode().address() };
    match folder.recall(run, cache::moves().get()) {
        Some(place) => Ok(place),
        None => climb(run, Path { mount: Raw(folder.mount), dentry: Raw(folder.dentry) }, As::Folder),
    }
}
