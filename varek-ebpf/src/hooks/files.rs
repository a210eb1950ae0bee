//! Opening, looking up and changing an object whose mount is known.

use aya_ebpf::helpers::generated::bpf_task_pt_regs;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::event::Outcome;
use varek_common::kernel::Field;
use varek_common::run::mode;
use varek_common::table::Rights;
use varek_common::{Action, flags};

use super::{links, pointer};
use crate::climb::Failure;
use crate::estate::Inheritance;
use crate::kernel::{
    Kernel, Path, Raw, Typed, credentials_overridden, holds_nameless, is_host_device, is_private_clone,
};
use crate::object::{Object, folder};
use crate::run::{Answer, PASS, Run, confine};
use crate::table::WORD_ALLOWED;

/// Set in `f_flags` when the kernel opens a program or its loader; the launch and the mapping are decided instead.
pub const OPENED_TO_LAUNCH: u32 = 0x20;
/// Set in `f_flags` by overlayfs, and never by a process.
const OPENED_UNNOTICED: u32 = 0x400_0000;

#[lsm(hook = "file_open")]
fn file_open(context: LsmContext) -> Answer {
    confine(|run| {
        let file = pointer(&context, 0);
        let path = Path::of_file(file);
        let word = file.get::<u32>(Field::FileFlags);
        // Linux 6.1 opens an overlay's layer under the overlay's own path.
        let is_layer =
            || credentials_overridden() && file.follow(Field::FileInode).address() != path.inode().address();
        if word & OPENED_TO_LAUNCH != 0 || (word & OPENED_UNNOTICED != 0 && is_layer()) {
            return PASS;
        }
        decide(run, Action::Open, word & flags::KNOWN & !flags::HIDDEN_FROM_HOOK, path)
    })
}

#[lsm(hook = "inode_getattr")]
fn inode_getattr(context: LsmContext) -> Answer {
    confine(|run| look_up(run, Action::Stat, pointer(&context, 0)))
}

#[lsm(hook = "path_notify")]
fn path_notify(context: LsmContext) -> Answer {
    confine(|run| look_up(run, Action::Watch, pointer(&context, 0)))
}

#[lsm(hook = "path_chmod")]
fn path_chmod(context: LsmContext) -> Answer {
    confine(|run| decide(run, Action::Chmod, flags::CHANGE_METADATA, Path::new(pointer(&context, 0))))
}

#[lsm(hook = "path_chown")]
fn path_chown(context: LsmContext) -> Answer {
    confine(|run| decide(run, Action::Chown, flags::CHANGE_METADATA, Path::new(pointer(&context, 0))))
}

#[lsm(hook = "path_truncate")]
fn path_truncate(context: LsmContext) -> Answer {
    confine(|run| truncate(run, Path::new(pointer(&context, 0))))
}

#[lsm(hook = "file_truncate")]
fn file_truncate(context: LsmContext) -> Answer {
    confine(|run| truncate(run, Path::of_file(pointer(&context, 0))))
}

#[inline(always)]
fn look_up(run: Run, action: Action, path: Typed) -> Answer {
    let path = Path::new(path);
    if run.has(mode::PASS_LOOKUPS) {
        return PASS;
    }
    decide(run, action, 0, path)
}

#[inline(always)]
fn truncate(run: Run, path: Path<Typed>) -> Answer {
    /// `open`, `creat` and `openat` on x86-64.
    const OPENS: [u64; 3] = [2, 85, 257];
    // SAFETY: the task is the current one.
    let registers =
        Typed(unsafe { bpf_task_pt_regs(Typed::current_task().0.cast_mut().cast()) } as *const u8);
    let call = registers.get::<u64>(Field::RegsSyscall);
    // `O_TRUNC` was decided with the rest of its open's flags.
    if call == OPENS[0] || call == OPENS[1] || call == OPENS[2] {
        return PASS;
    }
    decide(run, Action::Truncate, flags::REMOVE, path)
}

/// Decides a call on one object, under its flag word unless it is a lookup.
#[inline(always)]
pub fn decide(run: Run, action: Action, word: u32, path: Path<Typed>) -> Answer {
    let mut object = Object::nowhere();
    let located = if action == Action::Open && word & flags::TMPFILE != 0 {
        folder(run, path.parent()).map(|place| object.set_place(place))
    } else {
        object.locate(run, path)
    };
    let outcome = match located {
        Ok(()) => {
            let entry = object.entry(run, (!action.is_lookup()).then_some(word));
            if !entry.has(if action.is_lookup() { Rights::LOOKUP } else { WORD_ALLOWED }) {
                Outcome::NotSatisfied
            } else if action.changes_inode()
                && word & flags::CHANGING != 0
                && links::are_foreign(run, path.dentry)
            {
                Outcome::ForeignLinks
            } else if matches!(action, Action::Chmod | Action::Chown | Action::Unlink)
                && is_host_device(path.dentry)
            {
                Outcome::HostDevice
            } else {
                Outcome::Satisfied
            }
        }
        // Overlayfs repeats the call on a layer, after it has been decided on the overlay.
        Err(Failure::Foreign) if credentials_overridden() && is_private_clone(path.mount.raw()) => {
            return PASS;
        }
        Err(Failure::Foreign) => {
            let held = Inheritance::of(run, path.mount.raw(), path.inode().raw());
            object.name[0] = held.descriptor_plus_one();
            without_path(action, word, path.mount.raw(), held)
        }
        Err(failure) => failure.outcome(),
    };
    run.conclude(action, word, &object, outcome)
}

#[inline(always)]
fn without_path(action: Action, word: u32, mount: Raw, held: Inheritance) -> Outcome {
    let covered = match action {
        _ if action.is_lookup() => held.exists(),
        Action::Open | Action::Truncate => held.covers(word),
        _ => false,
    };
    if covered {
        Outcome::Inherited
    } else if holds_nameless(mount) && (!held.exists() || !matches!(action, Action::Open | Action::Truncate))
    {
        // The other end of an inherited pipe is not the run's to open, nor an inherited memfd to empty.
        Outcome::Nameless
    } else {
        Outcome::Unresolved
    }
}
