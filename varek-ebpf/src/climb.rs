//! The climb: an object's path, found by following parents and mounts up to a cached folder or the run's root.
//!
//! It goes up twice. The first pass measures; the second copies the names into the ring, which spares the hooks any
//! scratch memory that preemption could share. Both hash every dentry's address and sequence count, so equal hashes
//! mean that the path was really this at one instant between them.

use varek_common::MAX_PATH;
use varek_common::event::{
    Outcome, PLACE, PLACE_NUMBERS, PlaceRecord, ROOT, SHORT_NAME, first_word, place_size,
};
use varek_common::kernel::Field;
use varek_common::ring::SLACK_BYTES;
use varek_common::run::{Ticket, mode};

use crate::cache::{self, Folder, Place};
use crate::kernel::{Kernel, Path, Raw, Typed, is_detached, is_private_clone};
use crate::machine::{Step, opaque};
use crate::maps::{hash_key, watches_moves};
use crate::ring::Room;
use crate::run::Run;
use crate::table::{Entry, FROM_ROOT};

const ATTEMPTS: u64 = 16;
/// Every name takes two bytes of a path, and may have a mount on it.
const MAX_STEPS: u64 = 2 * MAX_PATH as u64;
const NAME_ROOM: usize = 256;
const MAX_TEXT: usize = 4096;
const _: () = assert!(size_of::<PlaceRecord>() + MAX_TEXT + NAME_ROOM <= SLACK_BYTES);

/// A failure is a number too small to be a [`Place`], whose state lies past the table's header.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Failure {
    /// Not beneath the run's root.
    Foreign = 1,
    TooLong,
    /// The path kept changing, or the ring is full.
    Unsettled,
}

impl Failure {
    #[inline(always)]
    pub fn outcome(self) -> Outcome {
        if self == Self::TooLong { Outcome::TooLong } else { Outcome::Unresolved }
    }
}

/// Whether a path is wanted for itself, or with a final `/` for the names beneath it. Only the latter is cached.
#[derive(Clone, Copy)]
pub enum As {
    Leaf = 0,
    Folder = 1,
}

#[inline(always)]
pub fn climb(run: Run, path: Path<Raw>, role: As) -> Result<Place, Failure> {
    match climb_until_settled(run.ticket.0, path.mount.0, path.dentry.0, role as u64) {
        1 => Err(Failure::Foreign),
        2 => Err(Failure::TooLong),
        3 => Err(Failure::Unsettled),
        place => Ok(Place(place)),
    }
}

/// The variables of one climb. The passes reach them through a global function's argument, so the verifier assumes
/// nothing about their values, and they take the 512-byte stack only once.
#[repr(C)]
struct Climb {
    ticket: u64,
    start: Path<Raw>,
    at: Path<Raw>,
    mount_root: Raw,
    /// Of the dentries passed. Once the passes agree, the walk keeps its state here, for want of stack on Linux 6.1.
    hash: u64,
    /// [`cache::moves`] when the climb began.
    moves: u64,
    /// Where the first pass stopped: [`AT_ROOT`], a [`Failure`] or a cached [`Place`].
    base: u64,
    /// Of the text above the base, with a `/` after every name.
    len: u32,
    steps: u16,
    use_cache: bool,
    /// Whether the result is a folder whose every ancestor is watched.
    cacheable: bool,
}

const AT_ROOT: u64 = 0;
const UNSETTLED: u64 = Failure::Unsettled as u64;

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn climb_until_settled(ticket: u64, mount: u64, dentry: u64, slash: u64) -> u64 {
    let start = Path { mount: Raw(mount), dentry: Raw(dentry) };
    if is_private_clone(start.mount) || is_detached(start.mount) {
        return Failure::Foreign as u64;
    }
    // Opaque, or they would become a `memset`.
    let (hash, moves, base, len, steps) = (opaque(0), 0, opaque(0), 0, 0);
    let mut climb = Climb {
        ticket,
        start,
        at: start,
        mount_root: Raw(0),
        hash,
        moves,
        base,
        len,
        steps,
        use_cache: true,
        cacheable: false,
    };
    // A new folder's siblings tend to follow it, and with their parent cached each is one step.
    if slash != 0
        && let parent @ 1.. = uncached_parent(ticket, mount, dentry)
    {
        (climb.start.dentry, climb.cacheable) = (Raw(parent), true);
        if !matches!(measure(&raw mut climb), 1..=UNSETTLED) {
            announce(&raw mut climb, 1);
        }
        climb.start.dentry = start.dentry;
    }
    let mut attempt = 0;
    loop {
        // A retry does without the cache, so that other runs' renames cannot keep it from settling.
        (climb.use_cache, climb.cacheable) = (attempt == 0, slash != 0);
        let result = match measure(&raw mut climb) {
            failure @ 1..=UNSETTLED => failure,
            _ => announce(&raw mut climb, slash),
        };
        attempt = opaque(attempt + 1);
        if result != UNSETTLED || attempt >= ATTEMPTS {
            return result;
        }
    }
}

/// The dentry above one, if it could be in the cache and is not; otherwise 0. Global, to spare its caller's stack.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn uncached_parent(ticket: u64, mount: u64, dentry: u64) -> u64 {
    let path = Path { mount: Raw(mount), dentry: Raw(dentry) };
    let Some(run) = Run::with(Ticket(ticket)) else { return 0 };
    if !watches_moves() || path.dentry == path.mount.follow(Field::VfsmountRoot) {
        return 0;
    }
    let parent = Climb::folder(path.parent());
    if parent.recall(run, cache::moves().get()).is_some() { 0 } else { parent.dentry }
}

/// A dentry's place in its parent.
struct Link {
    parent: Raw,
    len: u64,
    /// A process's folder in `/proc`, which is spelt `self`. The run's init keeps its `1`, which the keystone denies.
    /// A container has none: its first process is the agent.
    is_process: bool,
}

impl Climb {
    #[inline(always)]
    fn rewind(&mut self) {
        self.at = self.start;
        self.mount_root = self.at.mount.follow(Field::VfsmountRoot);
        self.hash = 0;
    }

    /// Moves from a mount's root to its mount point. Returns false on the topmost mount.
    #[inline(always)]
    fn cross_mount(&mut self) -> bool {
        let mount = self.at.mount.container(Field::MountVfsmount);
        let parent = mount.follow(Field::MountParent);
        self.at = Path { mount: parent.at(Field::MountVfsmount), dentry: mount.follow(Field::MountPoint) };
        self.mount_root = self.at.mount.follow(Field::VfsmountRoot);
        parent != mount
    }

    #[inline(always)]
    fn link(&self) -> Link {
        let dentry = self.at.dentry;
        let parent = dentry.follow(Field::DentryParent);
        let is_process = parent == self.mount_root && is_process_folder(self.ticket, dentry.0) != 0;
        let len = if is_process { 4 } else { dentry.get::<u32>(Field::DentryNameLen).into() };
        Link { parent, len, is_process }
    }

    #[inline(always)]
    fn rise(&mut self, parent: Raw, sequence: u32) {
        let mixed = (self.hash ^ self.at.dentry.0).wrapping_mul(hash_key()).rotate_left(29);
        self.hash = (mixed ^ u64::from(sequence)).wrapping_mul(hash_key()).rotate_left(29);
        self.at.dentry = parent;
    }

    #[inline(always)]
    fn stop(&mut self, base: u64) -> bool {
        self.base = base;
        false
    }

    #[inline(always)]
    fn folder(path: Path<Raw>) -> Folder {
        Folder { mount: path.mount.0, dentry: path.dentry.0, inode: path.inode().0 }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn is_process_folder(ticket: u64, dentry: u64) -> u32 {
    let dentry = Raw(dentry);
    let is_number = || {
        let [first, second] = dentry.follow(Field::DentryName).read::<[u8; 2]>();
        let has_no_init = || Run::with(Ticket(ticket)).is_some_and(|run| run.has(mode::CONTAINER));
        first.is_ascii_digit() && ((first, second) != (b'1', 0) || has_no_init())
    };
    (dentry.is_in_procfs() && is_number()).into()
}

/// The first pass. Returns the climb's base.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn measure(climb: *mut Climb) -> u64 {
    // SAFETY: the caller lends its own variable.
    let Some(climb) = (unsafe { climb.as_mut() }) else { return UNSETTLED };
    let root = Path::new(Typed::current_task().follow(Field::TaskFs).at(Field::FsRoot));
    climb.rewind();
    (climb.moves, climb.base, climb.len) = (cache::moves().get(), Failure::TooLong as u64, 0);
    let mut measure = Measure { climb, root: root.raw() };
    measure.repeat(MAX_STEPS);
    measure.climb.base
}

struct Measure<'a> {
    climb: &'a mut Climb,
    root: Path<Raw>,
}

impl Step for Measure<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let climb = &mut *self.climb;
        climb.steps = index as u16;
        if climb.at.dentry == self.root.dentry && climb.at.mount == self.root.mount {
            return climb.stop(AT_ROOT);
        }
        let sequence = climb.at.dentry.get::<u32>(Field::DentrySeq);
        let folder = Climb::folder(climb.at);
        if climb.len != 0
            && climb.use_cache
            && let Some(place) =
                Run::with(Ticket(climb.ticket)).and_then(|run| folder.recall(run, climb.moves))
        {
            return climb.stop(place.0);
        }
        if climb.at.dentry == climb.mount_root {
            return climb.cross_mount() || climb.stop(Failure::Foreign as u64);
        }
        if climb.cacheable && !cache::watch(Raw(folder.inode).get(Field::InodeNumber), climb.moves) {
            climb.cacheable = false;
        }
        let link = climb.link();
        if link.parent == climb.at.dentry {
            return climb.stop(Failure::Foreign as u64);
        }
        // An odd count means a move in progress; cleared, it cannot match the second pass.
        climb.rise(link.parent, sequence & !1);
        climb.len += link.len as u32 + 1;
        climb.len as usize <= MAX_TEXT && link.len < NAME_ROOM as u64
    }
}

/// The second pass, which fills the text from its end and counts the climb's length down to nothing.
struct Spell<'a> {
    climb: &'a mut Climb,
    text: *mut u8,
}

impl Step for Spell<'_> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let climb = &mut *self.climb;
        let dentry = climb.at.dentry;
        if dentry == climb.mount_root {
            return climb.cross_mount();
        }
        let link = climb.link();
        let Some(room) = u64::from(climb.len).checked_sub(link.len + 1) else { return false };
        climb.len = room as u32;
        let name = self.text.wrapping_add(opaque(room) as usize % MAX_TEXT);
        let len = opaque(link.len) % NAME_ROOM as u64;
        // SAFETY: the name and its slash lie within the measured length, for which the record has room.
        unsafe {
            if link.is_process {
                for (index, byte) in b"self".iter().enumerate() {
                    name.add(index).write_volatile(*byte);
                }
            } else if !dentry.follow(Field::DentryName).copy_to(name, len) {
                return false;
            }
            name.add(len as usize).write_volatile(b'/');
        }
        climb.rise(link.parent, dentry.get(Field::DentrySeq));
        true
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn announce(climb: *mut Climb, slash: u64) -> u64 {
    // SAFETY: the caller lends its own variable.
    unsafe { climb.as_mut() }.and_then(|climb| spell_out(climb, slash)).unwrap_or(UNSETTLED)
}

/// Spells the measured path out in the ring, walks it, numbers it and caches it. `None` if it did not keep still.
#[inline(always)]
fn spell_out(climb: &mut Climb, slash: u64) -> Option<u64> {
    let len = if slash != 0 { climb.len } else { climb.len.saturating_sub(1) };
    if base(climb).1 + u64::from(len) > MAX_PATH as u64 {
        return Some(Failure::TooLong as u64);
    }
    let run = Run::with(Ticket(climb.ticket))?;
    // Before the second pass, which shows that the inode was not freed in between.
    let folder = Climb::folder(climb.start);
    let stamp = folder.stamp(run, climb.moves)?;
    let room = Room::claim(run.ticket, place_size(len as usize) as u64)?;
    let text = room.0.cast::<u8>().wrapping_add(size_of::<PlaceRecord>());
    let (measured_hash, steps) = (climb.hash, climb.steps);
    climb.rewind();
    Spell { climb, text }.repeat(steps.into());
    let base_holds = || {
        climb.base == AT_ROOT || (cache::moves().get() == climb.moves && run.reader_remembers(base(climb).0))
    };
    let settled = climb.len == 0 && climb.hash == measured_hash && base_holds();
    climb.len = len;
    let state = if settled { walk(climb, text) } else { 0 };
    if state == 0 {
        room.abandon(place_size(len as usize) as u64);
        return None;
    }
    let number = run.places().fetch_add(1) as u32 % PLACE_NUMBERS;
    // SAFETY: the room is ours until it is finished.
    unsafe { (*room.0.cast::<PlaceRecord>()).base = base(climb).0 };
    room.finish(first_word([PLACE, 0, len as u8, (len >> 8) as u8], number));
    let place = Place::new(number, base(climb).1 + u64::from(len), state);
    if climb.cacheable && folder.inode != 0 {
        folder.remember(run, stamp, place);
    }
    Some(place.0)
}

/// The state after the base and the text, or 0 if the table cannot be read.
#[inline(always)]
fn walk(climb: &mut Climb, text: *mut u8) -> u32 {
    const _: () = assert!(Place(AT_ROOT).state() == FROM_ROOT);
    climb.hash = Place(climb.base).state().into();
    let pieces = climb.len as usize / SHORT_NAME + 1;
    Walk { climb, text }.repeat(pieces as u64);
    climb.hash as u32
}

struct Walk<'a> {
    climb: &'a mut Climb,
    text: *mut u8,
}

impl Step for Walk<'_> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        let (climb, done) = (&mut *self.climb, index * SHORT_NAME as u64);
        let piece = self.text.wrapping_add(opaque(done) as usize % MAX_TEXT).cast();
        let len = (u64::from(climb.len) - done).min(SHORT_NAME as u64);
        climb.hash = Entry::after(Ticket(climb.ticket), climb.hash as u32, piece, len, 0).state().into();
        climb.hash != 0
    }
}

/// The number and the length of the place at which the first pass stopped.
#[inline(always)]
fn base(climb: &Climb) -> (u32, u64) {
    if climb.base == AT_ROOT { (ROOT, 1) } else { (Place(climb.base).number(), Place(climb.base).len()) }
}
