//! A run's mounts and inherited descriptors: noting them at its first launch, and the decisions that need them.

use varek_common::event::Outcome;
use varek_common::flags;
use varek_common::kernel::Field;
use varek_common::run::{Estate, Inherited, MAX_INHERITED, MAX_MOUNTS, Mount, Ticket};
use varek_common::table::Rights;

use crate::cache::Place;
use crate::climb::{As, Failure, climb};
use crate::kernel::{Kernel, Path, Raw, Typed};
use crate::machine::{Step, opaque, unknown_zero};
use crate::maps::ESTATES;
use crate::run::Run;
use crate::table::Entry;

const FMODE_READ: u32 = 1;
const FMODE_WRITE: u32 = 2;

/// The most that `bpf_loop` takes.
const MAX_DESCRIPTORS: u64 = 1 << 23;

#[inline(always)]
fn estate(ticket: Ticket) -> Option<&'static mut Estate> {
    // SAFETY: only the first launch writes the estate, and the run has no other thread then.
    ESTATES.get_value_ptr_mut(ticket.berth(), &0).map(|estate| unsafe { &mut *estate })
}

/// Notes what the calling process has. Returns how many mounts it found.
#[inline(always)]
pub fn survey(run: Run) -> u64 {
    let task = Typed::current_task();
    let Some(estate) = estate(run.ticket) else { return 0 };
    let table = task.follow(Field::TaskFiles).follow(Field::FilesTable);
    let size = u64::from(table.get::<u32>(Field::FdTableSize)).min(MAX_DESCRIPTORS);
    Descriptors { estate, files: table.raw().follow(Field::FdTableFiles) }.repeat(size);
    let root = task.follow(Field::TaskFs).at(Field::FsRoot).follow(Field::PathMount);
    let root = root.raw().container(Field::MountVfsmount);
    Mounts { estate, root, at: root, returning: unknown_zero() }.repeat(2 * MAX_MOUNTS as u64 + 2);
    estate.mount_count
}

struct Descriptors<'a> {
    estate: &'a mut Estate,
    files: Raw,
}

impl Step for Descriptors<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let file: Raw = Raw(self.files.0 + 8 * index).read();
        if file.0 == 0 {
            return true;
        }
        let inode = file.follow(Field::FileInode);
        let inherited = Inherited {
            vfsmount: Path::of_file(file).mount.0,
            inode: inode.0,
            number: inode.get(Field::InodeNumber),
            mode: file.get::<u32>(Field::FileMode) & (FMODE_READ | FMODE_WRITE),
            descriptor: index as u32,
        };
        let count = self.estate.inherited_count;
        self.estate.inherited[opaque(count) as usize % MAX_INHERITED] = inherited;
        self.estate.inherited_count = count + 1;
        count + 1 < MAX_INHERITED as u64
    }
}

/// A depth-first walk of the mount tree.
struct Mounts<'a> {
    estate: &'a mut Estate,
    root: Raw,
    at: Raw,
    /// Whether everything beneath `at` has been seen.
    returning: u64,
}

impl Step for Mounts<'_> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let (parent, next) = if self.returning == 0 {
            let vfsmount = self.at.at(Field::MountVfsmount);
            let mount = Mount { superblock: vfsmount.get(Field::VfsmountSuperblock), vfsmount: vfsmount.0 };
            let count = self.estate.mount_count;
            self.estate.mounts[opaque(count) as usize % MAX_MOUNTS] = mount;
            self.estate.mount_count = count + 1;
            (self.at, self.at.follow(Field::MountChildren))
        } else if self.at == self.root {
            return false;
        } else {
            (self.at.follow(Field::MountParent), self.at.follow(Field::MountSibling))
        };
        let is_last = next == parent.at(Field::MountChildren);
        self.at = if is_last { parent } else { next.container(Field::MountSibling) };
        self.returning = is_last.into();
        true
    }
}

/// How the run inherited an object: the access that it came with, and one more than a descriptor that held it.
#[derive(Clone, Copy)]
pub struct Inheritance(u64);

impl Inheritance {
    /// Through this mount, or through any if that is 0.
    #[inline(always)]
    pub fn of(run: Run, vfsmount: Raw, inode: Raw) -> Self {
        Self(inheritance(run.ticket.0, vfsmount.0, inode.0))
    }

    /// 0 if the object was not inherited.
    #[inline(always)]
    pub fn descriptor_plus_one(self) -> u64 {
        self.0 >> 32
    }

    #[inline(always)]
    pub fn exists(self) -> bool {
        self.0 != 0
    }

    /// Whether it came with the access that an open under this flag word needs.
    #[inline(always)]
    pub fn covers(self, word: u32) -> bool {
        let reads = if word & flags::ACCESS_MODE == flags::WRONLY { 0 } else { FMODE_READ };
        let writes = if word & flags::CHANGING == 0 { 0 } else { FMODE_WRITE };
        (reads | writes) & !(self.0 as u32) == 0
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn inheritance(ticket: u64, vfsmount: u64, inode: u64) -> u64 {
    struct Search<'a> {
        estate: &'a Estate,
        vfsmount: u64,
        inode: u64,
        number: u64,
        found: u64,
    }
    impl Step for Search<'_> {
        #[inline(always)]
        fn step(&mut self, index: u64) -> bool {
            let held = &self.estate.inherited[opaque(index) as usize % MAX_INHERITED];
            let same_mount = self.vfsmount == 0 || self.vfsmount == held.vfsmount;
            if same_mount && held.inode == self.inode && held.number == self.number {
                self.found =
                    (u64::from(held.descriptor) + 1) << 32 | u64::from(self.found as u32 | held.mode);
            }
            true
        }
    }
    let Some(estate) = estate(Ticket(ticket)) else { return 0 };
    let number = Raw(inode).get(Field::InodeNumber);
    let mut search = Search { estate, vfsmount, inode, number, found: unknown_zero() };
    search.repeat(estate.inherited_count);
    search.found
}

/// Decides an object that came without a mount: it needs `right` under every name that it has in the run.
/// The flag word behind `WORD_ALLOWED` is that of a change to metadata. Returns the name that decided.
#[inline(always)]
pub fn under_every_name(run: Run, dentry: Raw, right: Rights) -> (Outcome, Place) {
    let place = Place(deciding_name(run.ticket.0, dentry.0, right.0.into()));
    if place == Place::NONE {
        return (Outcome::Unresolved, place);
    }
    (if has_right(run, place, right) { Outcome::Satisfied } else { Outcome::NotSatisfied }, place)
}

#[inline(always)]
fn has_right(run: Run, place: Place, right: Rights) -> bool {
    Entry::at(run.ticket, place.state(), flags::CHANGE_METADATA).has(right)
}

/// The first [`Place`] that lacks the right, or else the last that has it; 0 if the object cannot be named.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn deciding_name(ticket: u64, dentry: u64, right: u64) -> u64 {
    struct Names<'a> {
        estate: &'a Estate,
        run: Run,
        superblock: u64,
        dentry: Raw,
        right: u64,
        deciding: u64,
    }
    impl Step for Names<'_> {
        #[inline(always)]
        fn step(&mut self, index: u64) -> bool {
            let mount = &self.estate.mounts[opaque(index) as usize % MAX_MOUNTS];
            if mount.superblock != self.superblock {
                return true;
            }
            match climb(self.run, Path { mount: Raw(mount.vfsmount), dentry: self.dentry }, As::Leaf) {
                Ok(place) => {
                    self.deciding = place.0;
                    has_right(self.run, place, Rights(self.right as u32))
                }
                Err(Failure::Foreign) => true,
                Err(_) => {
                    self.deciding = 0;
                    false
                }
            }
        }
    }
    let (Some(estate), Some(run)) = (estate(Ticket(ticket)), Run::with(Ticket(ticket))) else { return 0 };
    // With more mounts than were noted, the object could have a name that is not known here.
    if estate.mount_count > MAX_MOUNTS as u64 {
        return 0;
    }
    let (dentry, deciding) = (Raw(dentry), unknown_zero());
    let mut names =
        Names { estate, run, superblock: dentry.get(Field::DentrySuperblock), dentry, right, deciding };
    names.repeat(estate.mount_count);
    names.deciding
}
