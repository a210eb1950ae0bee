//! The climb: an object's path, found by following parents and mounts up to a cached folder or the run's root.
//!
//! It goes up twice. The first pass measures; the second copies the names into the ring, which spares the hooks any
//! scratch memory that preemption could share. Both hash every dentry's address and sequence count, so equal hashes
//! mean that the path was really this at one instant between them.

use varek_common::MAX_PATH;
use varek_common::event::{Outcome, PLACE, PLACE_NUMBERS, PlaceRecord, ROOT};
use varek_common::kernel::Field;
use varek_common::run::Ticket;
use varek_common::table::Table;

use crate::cache::{self, Folder, Place};
use crate::kernel::{Kernel, Path, Raw, Typed};
use crate::machine::{Step, opaque, unknown_zero};
use crate::maps::hash_key;
use crate::run::Run;
use crate::table::Chunked;

const ATTEMPTS: u64 = 16;
/// Every name takes two bytes of a path, and may have a mount on it.
const MAX_STEPS: u64 = 2 * MAX_PATH as u64;
const NAME_ROOM: usize = 256;
const SHORT_TEXT: usize = 256;
const LONG_TEXT: usize = 4096;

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

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn climb_until_settled(ticket: u64, mount: u64, dentry: u64, slash: u64) -> u64 {
    let mut attempt = 0;
    loop {
        // A retry does without the cache, so that other runs' renames cannot keep it from settling.
        let result = climb_once(ticket, mount, dentry, slash, u64::from(attempt == 0));
        attempt = opaque(attempt + 1);
        if result != Failure::Unsettled as u64 || attempt >= ATTEMPTS {
            return result;
        }
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn climb_once(ticket: u64, mount: u64, dentry: u64, slash: u64, use_cache: u64) -> u64 {
    let start = Path { mount: Raw(mount), dentry: Raw(dentry) };
    let Some(run) = Run::with(Ticket(ticket)) else { return Failure::Unsettled as u64 };
    let moves = cache::moves().get();
    let measured = Measure::from(run, start, moves, use_cache);
    if measured.end <= Failure::Unsettled as u64 && measured.end != AT_ROOT {
        return measured.end;
    }
    let folder = Folder { mount, dentry, inode: start.inode().0 };
    let Some(stamp) = folder.stamp(run, moves) else { return Failure::Unsettled as u64 };
    let route = Route { hash: measured.cursor.hash, len: measured.len, steps: measured.steps, base: measured.end };
    let watched = measured.unwatched == 0;
    let announced = if route.len <= SHORT_TEXT as u64 {
        announce::<SHORT_TEXT>(run, start, route, slash)
    } else {
        announce::<LONG_TEXT>(run, start, route, slash)
    };
    match announced {
        Ok(_) if route.base != AT_ROOT && cache::moves().get() != moves => Failure::Unsettled as u64,
        Ok(place) => {
            if slash != 0 && watched && folder.inode != 0 {
                folder.remember(run, stamp, place);
            }
            place.0
        }
        Err(failure) => failure as u64,
    }
}

const AT_ROOT: u64 = 0;

/// What the first pass found.
#[derive(Clone, Copy)]
struct Route {
    hash: u64,
    len: u64,
    steps: u64,
    /// [`AT_ROOT`], or the cached [`Place`] at which it stopped.
    base: u64,
}

/// A position on the way up.
struct Cursor {
    at: Path<Raw>,
    mount_root: Raw,
    hash: u64,
}

/// A dentry's place in its parent.
struct Link {
    parent: Raw,
    len: u64,
    /// A process's folder in `/proc`, which is spelt `self`. The run's init keeps its `1`, which the keystone denies.
    is_process: bool,
}

impl Cursor {
    #[inline(always)]
    fn new(at: Path<Raw>) -> Self {
        Self { at, mount_root: at.mount.follow(Field::VfsmountRoot), hash: unknown_zero() }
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
        let len = u64::from(dentry.get::<u32>(Field::DentryNameLen));
        let is_process = parent == self.mount_root && dentry.is_in_procfs() && {
            let first = dentry.follow(Field::DentryName).read::<u8>();
            first.is_ascii_digit() && (first, len) != (b'1', 1)
        };
        Link { parent, len: if is_process { 4 } else { len }, is_process }
    }

    #[inline(always)]
    fn rise(&mut self, parent: Raw, sequence: u32) {
        let mixed = (self.hash ^ self.at.dentry.0).wrapping_mul(hash_key()).rotate_left(29);
        self.hash = (mixed ^ u64::from(sequence)).wrapping_mul(hash_key()).rotate_left(29);
        self.at.dentry = parent;
    }
}

/// The first pass.
struct Measure {
    cursor: Cursor,
    run: Run,
    root: Path<Raw>,
    moves: u64,
    use_cache: u64,
    unwatched: u64,
    len: u64,
    steps: u64,
    /// [`AT_ROOT`], a [`Failure`] or a cached [`Place`].
    end: u64,
}

impl Measure {
    #[inline(always)]
    fn from(run: Run, start: Path<Raw>, moves: u64, use_cache: u64) -> Self {
        let root = Path::new(Typed::current_task().follow(Field::TaskFs).at(Field::FsRoot));
        let mut measure = Self {
            cursor: Cursor::new(start),
            run,
            root: Path { mount: root.mount.raw(), dentry: root.dentry.raw() },
            moves,
            use_cache,
            unwatched: unknown_zero(),
            len: unknown_zero(),
            steps: unknown_zero(),
            end: unknown_zero() + Failure::TooLong as u64,
        };
        measure.repeat(MAX_STEPS);
        measure
    }

    #[inline(always)]
    fn stop(&mut self, end: u64) -> bool {
        self.end = end;
        false
    }
}

impl Step for Measure {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        self.steps = index;
        let at = self.cursor.at;
        if at.dentry == self.root.dentry && at.mount == self.root.mount {
            return self.stop(AT_ROOT);
        }
        let sequence = at.dentry.get::<u32>(Field::DentrySeq);
        let inode = at.inode();
        let folder = Folder { mount: at.mount.0, dentry: at.dentry.0, inode: inode.0 };
        if self.len != 0
            && self.use_cache != 0
            && let Some(place) = folder.recall(self.run, self.moves)
        {
            return self.stop(place.0);
        }
        if at.dentry == self.cursor.mount_root {
            return self.cursor.cross_mount() || self.stop(Failure::Foreign as u64);
        }
        self.unwatched |= u64::from(!cache::watch(inode.get(Field::InodeNumber), self.moves));
        let link = self.cursor.link();
        if link.parent == at.dentry {
            return self.stop(Failure::Foreign as u64);
        }
        // An odd count means a move in progress; cleared, it cannot match the second pass.
        self.cursor.rise(link.parent, sequence & !1);
        self.len += link.len + 1;
        self.len <= LONG_TEXT as u64 && link.len < NAME_ROOM as u64
    }
}

/// The slack lets the verifier see that any name fits at any offset.
#[repr(C)]
struct Announcement<const N: usize> {
    head: PlaceRecord,
    text: [u8; N],
    slack: [u8; NAME_ROOM],
}

/// The second pass, which fills the text from its end.
struct Spell<const N: usize> {
    cursor: Cursor,
    text: *mut u8,
    room: u64,
}

impl<const N: usize> Step for Spell<N> {
    #[inline(always)]
    fn step(&mut self, _: u64) -> bool {
        let dentry = self.cursor.at.dentry;
        if dentry == self.cursor.mount_root {
            return self.cursor.cross_mount();
        }
        let link = self.cursor.link();
        let Some(room) = self.room.checked_sub(link.len + 1) else { return false };
        self.room = room;
        let name = self.text.wrapping_add(opaque(room) as usize % N);
        let len = opaque(link.len) % NAME_ROOM as u64;
        // SAFETY: the offset is under `N` and the length under `NAME_ROOM`, which the record has room for.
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
        self.cursor.rise(link.parent, dentry.get(Field::DentrySeq));
        true
    }
}

struct Walk<const N: usize> {
    table: Chunked,
    text: *const u8,
    /// 0, which is no state, once the table has failed.
    state: u64,
}

impl<const N: usize> Step for Walk<N> {
    #[inline(always)]
    fn step(&mut self, index: u64) -> bool {
        // SAFETY: the text has `N` bytes.
        let byte = unsafe { self.text.add(opaque(index) as usize % N).read() };
        self.state = self.table.step(self.state as u32, byte).unwrap_or(0).into();
        self.state != 0
    }
}

/// Spells the route out in the ring, walks it, and numbers it.
#[inline(always)]
fn announce<const N: usize>(run: Run, start: Path<Raw>, route: Route, slash: u64) -> Result<Place, Failure> {
    let len = if slash != 0 { route.len } else { route.len.saturating_sub(1) };
    let base = Place(route.base);
    let (base_number, base_len) = if route.base == AT_ROOT { (ROOT, 1) } else { (base.number(), base.len()) };
    if base_len + len > MAX_PATH as u64 {
        return Err(Failure::TooLong);
    }
    let reserved = run.reserve::<Announcement<N>>().ok_or(Failure::Unsettled)?;
    let text = reserved.0.cast::<u8>().wrapping_add(size_of::<PlaceRecord>());
    let mut spell = Spell::<N> { cursor: Cursor::new(start), text, room: route.len };
    spell.repeat(route.steps);
    let settled = spell.room == 0 && spell.cursor.hash == route.hash && run.reader_remembers(base_number);
    let Some(state) = settled.then(|| walk::<N>(run, route.base, text, len)).flatten() else {
        reserved.discard();
        return Err(Failure::Unsettled);
    };
    let number = run.places().fetch_add(1) as u32 % PLACE_NUMBERS;
    let head = PlaceRecord { kind: PLACE, unused: 0, len: len as u16, number, base: base_number, padding: 0 };
    // SAFETY: the record is ours until it is submitted.
    unsafe { (*reserved.0).head = head };
    reserved.submit();
    Ok(Place::new(number, base_len + len, state))
}

#[inline(always)]
fn walk<const N: usize>(run: Run, base: u64, text: *const u8, len: u64) -> Option<u32> {
    let mut table = Chunked::of(run.ticket)?;
    let state = if base == AT_ROOT { table.step(table.header().path_start, b'/')? } else { Place(base).state() };
    let mut walk = Walk::<N> { table, text, state: unknown_zero() + u64::from(state) };
    walk.repeat(len);
    (walk.state != 0).then_some(walk.state as u32)
}
