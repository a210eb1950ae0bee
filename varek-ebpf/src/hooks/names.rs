//! Making, removing and moving names.

use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::event::Outcome;
use varek_common::run::Ticket;
use varek_common::table::Table;
use varek_common::{Action, ORDINARY_NAME, flags};

use super::files::decide;
use super::{links, pointer};
use crate::cache::Place;
use crate::climb::{As, climb};
use crate::kernel::{Kernel, Path, S_IFDIR, S_IFLNK, Typed, is_host_device};
use crate::object::folder;
use crate::run::{Answer, PASS, REFUSE, Run, confine};
use crate::table::{Chunked, Entry, WORD_ALLOWED};

const RENAME_EXCHANGE: u32 = 2;

/// The name that a hook is given as a folder and then a dentry.
#[inline(always)]
fn name(context: &LsmContext, first: usize) -> Path<Typed> {
    Path::beneath(pointer(context, first), pointer(context, first + 1))
}

#[lsm(hook = "path_mknod")]
fn path_mknod(context: LsmContext) -> Answer {
    confine(|run| {
        let name = name(&context, 0);
        // `>/dev/stdout` asks to create `/proc/self/fd/1` before it looks; procfs can create nothing.
        if name.dentry.is_in_procfs() { PASS } else { decide(run, Action::Mknod, flags::MAKE, name) }
    })
}

#[lsm(hook = "path_mkdir")]
fn path_mkdir(context: LsmContext) -> Answer {
    confine(|run| decide(run, Action::Mkdir, flags::MAKE, name(&context, 0)))
}

#[lsm(hook = "path_unlink")]
fn path_unlink(context: LsmContext) -> Answer {
    confine(|run| match decide(run, Action::Unlink, flags::REMOVE, name(&context, 0)) {
        PASS => links::remove(run, pointer(&context, 1)),
        refusal => refusal,
    })
}

#[lsm(hook = "path_rmdir")]
fn path_rmdir(context: LsmContext) -> Answer {
    confine(|run| decide(run, Action::Rmdir, flags::REMOVE, name(&context, 0)))
}

#[lsm(hook = "path_symlink")]
fn path_symlink(context: LsmContext) -> Answer {
    confine(|run| {
        let name = name(&context, 0);
        let (mut outcome, place) = permitted(run, name, flags::MAKE);
        if outcome.allows() && !suits_symlink(run, name, place) {
            outcome = Outcome::SymlinkRulesDiffer;
        }
        run.conclude_at(Action::Symlink, flags::MAKE, place, outcome)
    })
}

#[lsm(hook = "path_link")]
fn path_link(context: LsmContext) -> Answer {
    confine(|run| {
        let to = name(&context, 1);
        let from = Path { dentry: pointer(&context, 0), ..to };
        // Only a file from `O_TMPFILE` can be linked with no name to come from.
        let answer = if links::count(from.inode()) == 0 {
            let (outcome, place) = permitted(run, to, flags::MAKE);
            run.conclude_at(Action::LinkTo, flags::MAKE, place, outcome)
        } else {
            decide_move(run, (from, Action::LinkFrom, flags::LINK_FROM), (to, Action::LinkTo, flags::MAKE))
        };
        if answer == PASS {
            links::add(run, from.dentry);
        }
        answer
    })
}

#[lsm(hook = "path_rename")]
fn path_rename(context: LsmContext) -> Answer {
    confine(|run| {
        let (from_word, to_word) = match context.arg::<u32>(4) & RENAME_EXCHANGE {
            0 => (flags::RENAME_FROM, flags::RENAME_TO),
            _ => (flags::EXCHANGE, flags::EXCHANGE),
        };
        let from = (name(&context, 0), Action::RenameFrom, from_word);
        match decide_move(run, from, (name(&context, 2), Action::RenameTo, to_word)) {
            PASS if to_word == flags::RENAME_TO => links::remove(run, pointer(&context, 3)),
            answer => answer,
        }
    })
}

/// One end of a rename or a link, and the flag word under which it is decided.
type End = (Path<Typed>, Action, u32);

#[inline(always)]
fn decide_move(run: Run, (from, from_action, from_word): End, (to, to_action, to_word): End) -> Answer {
    let (outcome, old) = permitted(run, from, from_word);
    if !outcome.allows() {
        return run.conclude_at(from_action, from_word, old, outcome);
    }
    let (mut outcome, new) = permitted(run, to, to_word);
    // The kernel has its own answer to a hard link of a folder.
    if outcome.allows() && (to_action != Action::LinkTo || from.inode().file_type() != S_IFDIR) {
        outcome = arrival(run, from.inode(), old, to, new);
    }
    if outcome.allows() && to_word == flags::EXCHANGE {
        outcome = arrival(run, to.inode(), new, from, old);
    }
    if outcome.allows() && run.conclude_at(from_action, from_word, old, outcome) != PASS {
        return REFUSE;
    }
    run.conclude_at(to_action, to_word, new, outcome)
}

/// Names the object as a place, since the stack has no room for two last names.
#[inline(always)]
fn permitted(run: Run, path: Path<Typed>, word: u32) -> (Outcome, Place) {
    match folder(run, path.parent()).and_then(|_| climb(run, path.raw(), As::Leaf)) {
        Ok(place) if Entry::at(run.ticket, place.state(), word).has(WORD_ALLOWED) => {
            (if is_host_device(path.dentry) { Outcome::HostDevice } else { Outcome::Satisfied }, place)
        }
        Ok(place) => (Outcome::NotSatisfied, place),
        Err(failure) => (failure.outcome(), Place::NONE),
    }
}

/// Whether an inode may come from one place to a name in another.
#[inline(always)]
fn arrival(run: Run, inode: Typed, old: Place, name: Path<Typed>, new: Place) -> Outcome {
    let rights = |place: Place| Entry::at(run.ticket, place.state(), 0).rights();
    let file_type = inode.file_type();
    if file_type == S_IFLNK && !suits_symlink(run, name, new) {
        Outcome::SymlinkRulesDiffer
    } else if file_type == S_IFDIR && same_beneath(run.ticket.0, old.state(), new.state(), 0) == 0 {
        Outcome::FolderRulesDiffer
    } else if !rights(new).within(rights(old)) {
        Outcome::GainsRights
    } else {
        Outcome::Satisfied
    }
}

/// A link at a name with rules of its own beneath it would send later writes round them.
#[inline(always)]
fn suits_symlink(run: Run, name: Path<Typed>, place: Place) -> bool {
    folder(run, name.parent())
        .is_ok_and(|parent| same_beneath(run.ticket.0, place.state(), parent.state(), 1) != 0)
}

/// Compares the rules beneath two names, or beneath one and the ordinary name in a folder.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn same_beneath(ticket: u64, one: u32, other: u32, other_is_folder: u32) -> u32 {
    let same = || {
        let mut table = Chunked::of(Ticket(ticket))?;
        let other = if other_is_folder != 0 { table.walk(other, ORDINARY_NAME)? } else { other };
        Some(table.step(one, b'/')? == table.step(other, b'/')?)
    };
    same().unwrap_or(false).into()
}
