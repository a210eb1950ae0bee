//! Containers: finding the caller's, and telling its processes from those of its runtime.
//!
//! A runtime works inside the container's cgroup, at its start and for every `exec`. Its processes are known by their
//! program file, which was opened with capabilities. No launch that a hook decides may open one so, and nothing
//! without a capability can change a process's program file in another way.

use aya_ebpf::helpers::generated::{
    bpf_get_current_ancestor_cgroup_id, bpf_get_current_pid_tgid, bpf_send_signal,
};
use varek_common::container::{Container, Fingerprint, LEVEL_BITS, LEVELS_PER_BRANCH, MAX_LEVEL};
use varek_common::kernel::Field;
use varek_common::run::slot_of;

use crate::kernel::{Kernel, Raw, Typed};
use crate::machine::{Step, Word, word};
use crate::maps::{BRANCHES, CONTAINERS, RUNS};

/// Beside a slot's number, what [`container_slot`] may find.
pub const UNCONFINED: u64 = u64::MAX;
const CLOSED: u64 = u64::MAX - 1;
/// The caller has been stopped, and is to launch again when the warden continues it.
pub const EARLY: u64 = u64::MAX - 2;

/// The levels at which containers lie beneath this first-level cgroup.
#[inline(always)]
pub fn levels_beneath(branch: u64) -> u64 {
    // SAFETY: the word is a map's value.
    BRANCHES.get_ptr_mut(slot_of(branch)).map_or(0, |levels| unsafe { Word::new(levels) }.get())
}

/// The slot of the container whose rules bind the caller.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn container_slot(levels: u64, is_launching: u64) -> u64 {
    let Some((cgroup, container)) = search(levels) else { return UNCONFINED };
    let task = Typed::current_task().raw();
    // The runtime's launch of one of its own helpers, as against the one by which it enters the container.
    let stays_outside = || task.follow(Field::TaskFilter).0 == 0 && is_capable(task.follow(Field::TaskCred));
    let is_entering = is_runtime(task);
    if is_entering && (is_launching == 0 || stays_outside()) {
        return UNCONFINED;
    }
    let Some(run) = RUNS.get_ptr_mut(container.slot as u32) else { return CLOSED };
    let is_open = word!(run, cgroup).get() == cgroup;
    // SAFETY: the helper takes nothing.
    let is_first = || unsafe { bpf_get_current_pid_tgid() } >> 32 == container.init;
    // A runtime reports a start before the launch, and a hook that follows the start may get here first.
    if is_entering && !(is_open && word!(run, launched).get() != 0) && !is_first() {
        const SIGSTOP: u32 = 19;
        // SAFETY: the helper takes a number.
        return if unsafe { bpf_send_signal(SIGSTOP) } == 0 { EARLY } else { CLOSED };
    }
    if is_open { container.slot } else { CLOSED }
}

/// The cgroup and the entry of the container that holds the caller. Every other pod of a node pays for this.
#[inline(always)]
fn search(mut levels: u64) -> Option<(u64, &'static Container)> {
    for _ in 0..LEVELS_PER_BRANCH {
        // SAFETY: the helper takes a number and touches none of our memory.
        let cgroup = unsafe { bpf_get_current_ancestor_cgroup_id((levels & MAX_LEVEL) as i32) };
        // SAFETY: an entry is written once, and is freed only after every hook that could have found it.
        if let Some(container) = unsafe { CONTAINERS.get(cgroup) } {
            return Some((cgroup, container));
        }
        levels >>= LEVEL_BITS;
        if levels == 0 {
            break;
        }
    }
    None
}

/// Whether the caller may launch this file in a container, if the rules allow it. A process that the runtime sends in
/// must have the ids and the seccomp program that the warden has checked, and no way to more privilege.
#[unsafe(no_mangle)]
#[inline(never)]
pub extern "C" fn fits_container(file: u64, expected: u64) -> u64 {
    const NO_NEW_PRIVILEGES: u64 = 1;
    let task = Typed::current_task().raw();
    let may_enter =
        || task.get::<u64>(Field::TaskFlags) & NO_NEW_PRIVILEGES != 0 && fingerprint(task).0 == expected;
    (!is_capable(Raw(file).follow(Field::FileCred)) && (!is_runtime(task) || may_enter())).into()
}

#[inline(always)]
fn is_runtime(task: Raw) -> bool {
    is_capable(task.follow(Field::TaskMm).follow(Field::MmProgram).follow(Field::FileCred))
}

#[inline(always)]
fn is_capable(credentials: Raw) -> bool {
    credentials.get::<u64>(Field::CredPermitted) != 0
}

#[inline(always)]
fn fingerprint(task: Raw) -> Fingerprint {
    struct Scan {
        code: u64,
        sum: Fingerprint,
    }
    impl Step for Scan {
        #[inline(always)]
        fn step(&mut self, index: u64) -> bool {
            self.sum = self.sum.with(Raw(self.code + 8 * index).read());
            true
        }
    }
    let credentials = task.follow(Field::TaskCred);
    let sum = Fingerprint::of_ids(credentials.get(Field::CredUser), credentials.get(Field::CredGroup));
    let source = task.follow(Field::TaskFilter).follow(Field::FilterProgram).follow(Field::ProgramSource);
    let mut scan = Scan { code: source.get(Field::SourceCode), sum };
    scan.repeat(source.get::<u16>(Field::SourceLen).into());
    scan.sum
}
