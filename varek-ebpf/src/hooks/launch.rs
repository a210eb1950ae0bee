//! Launches and executable mappings.

use aya_ebpf::helpers::generated::bpf_get_current_pid_tgid;
use aya_ebpf::macros::lsm;
use aya_ebpf::programs::LsmContext;
use varek_common::Action;
use varek_common::event::Outcome;
use varek_common::kernel::{ABSENT, Field};
use varek_common::run::{GrantKey, mode};
use varek_common::table::Rights;

use super::files::OPENED_TO_LAUNCH;
use super::pointer;
use crate::climb::{As, Failure, climb};
use crate::containers::fits_container;
use crate::estate;
use crate::kernel::{Kernel, Path, Typed, is_private_clone};
use crate::maps::{GRANTS, offset};
use crate::object::Object;
use crate::run::{Answer, PASS, Run, confine, confine_call};
use crate::table::WORD_ALLOWED;

const PROT_EXEC: u64 = 4;

/// Runs for a script, and then for each interpreter.
#[lsm(hook = "bprm_check_security")]
fn bprm_check_security(context: LsmContext) -> Answer {
    confine_call(true, |run| {
        let file = pointer(&context, 0).follow(Field::BinprmFile);
        let path = Path::of_file(file);
        let mut object = Object::nowhere();
        let is_first = run.launched().get() == 0;
        let outcome = match rights(run, &mut object, path) {
            Err(outcome) => outcome,
            Ok(_) if run.has(mode::CONTAINER) && fits_container(file.address(), run.entrant().get()) == 0 => {
                Outcome::NoGrant
            }
            Ok(rights) if run.has(mode::LAUNCH_BY_GRANT) => {
                let may_be_granted =
                    is_first || rights.include(Rights::GRANTED_LAUNCH) || run.has(mode::ASKED_LAUNCH);
                match may_be_granted && spend_grant(run, path.inode().raw().get(Field::InodeNumber)) {
                    // The mediator has recorded it, with its arguments.
                    true if !run.has(mode::REVOKED) => return PASS,
                    _ => Outcome::NoGrant,
                }
            }
            Ok(rights) if is_first && rights.include(Rights::FIRST_LAUNCH) => Outcome::FirstLaunch,
            Ok(rights) if rights.include(Rights::LAUNCH) => Outcome::Satisfied,
            Ok(_) => Outcome::NotSatisfied,
        };
        run.conclude(Action::Exec, 0, &object, outcome)
    })
}

#[inline(always)]
fn spend_grant(run: Run, inode_number: u64) -> bool {
    // SAFETY: the helper takes nothing.
    let thread = u64::from(unsafe { bpf_get_current_pid_tgid() } as u32);
    let Some(grant) = GRANTS.get_ptr_mut(GrantKey { cgroup: run.cgroup().get(), thread }) else {
        return false;
    };
    // SAFETY: the value is in a map, and only this thread spends it.
    let inodes = unsafe { &mut (*grant).inodes };
    inodes
        .iter_mut()
        .find(|inode| **inode == inode_number && inode_number != 0)
        .map(|inode| *inode = 0)
        .is_some()
}

/// By now the descriptors marked close-on-exec are gone, so those left are what the run inherits.
#[lsm(hook = "bprm_committed_creds")]
fn bprm_committed_creds(_context: LsmContext) -> Answer {
    confine(|run| {
        if run.launched().get() == 0 {
            run.launched().set(1);
            let _mounts = estate::survey(run);
            #[cfg(feature = "log")]
            aya_log_ebpf::info!(
                &_context,
                "first launch in slot {}: {} mounts",
                run.ticket.run_slot(),
                _mounts
            );
        }
        PASS
    });
    PASS
}

#[lsm(hook = "mmap_file")]
fn mmap_file(context: LsmContext) -> Answer {
    let file = pointer(&context, 0);
    if context.arg::<u64>(2) & PROT_EXEC == 0 || file.is_null() {
        return PASS;
    }
    confine(|run| {
        if is_launched_program(file) {
            return PASS;
        }
        let mut object = Object::nowhere();
        let entry = object.locate(run, Path::of_file(file)).map(|()| object.entry(run, Some(0)));
        // A program may name any other as its loader, whose open no hook has decided.
        let is_loader = file.get::<u32>(Field::FileFlags) & OPENED_TO_LAUNCH != 0;
        if is_loader && entry.is_ok_and(|entry| !entry.has(WORD_ALLOWED) && !entry.has(Rights::LAUNCH)) {
            return run.conclude(Action::Open, 0, &object, Outcome::NotSatisfied);
        }
        conclude_mapping(run, &object, entry.map(|entry| entry.rights()).map_err(Failure::outcome))
    })
}

#[lsm(hook = "file_mprotect")]
fn file_mprotect(context: LsmContext) -> Answer {
    /// Marks the file behind shared anonymous memory.
    const S_PRIVATE: u32 = 1 << 9;
    let file = pointer(&context, 0).follow(Field::VmaFile);
    if context.arg::<u64>(2) & PROT_EXEC == 0 || file.is_null() {
        return PASS;
    }
    confine(|run| {
        if is_launched_program(file)
            || file.follow(Field::FileInode).get::<u32>(Field::InodeFlags) & S_PRIVATE != 0
        {
            return PASS;
        }
        // A mapping on overlayfs holds the layer's file, with the overlay's path beside it.
        let is_layer =
            offset(Field::BackingFilePath) != ABSENT && is_private_clone(Path::of_file(file).mount.raw());
        let path =
            if is_layer { file.raw().at(Field::BackingFilePath) } else { file.raw().at(Field::FilePath) };
        let mut object = Object::nowhere();
        let located = climb(run, Path::new(path), As::Leaf).map(|place| object.set_place(place));
        conclude_mapping(
            run,
            &object,
            located.map(|()| object.entry(run, None).rights()).map_err(Failure::outcome),
        )
    })
}

#[inline(always)]
fn is_launched_program(file: Typed) -> bool {
    Typed::current_task().follow(Field::TaskMm).follow(Field::MmProgram).address() == file.address()
}

#[inline(always)]
fn conclude_mapping(run: Run, object: &Object, rights: Result<Rights, Outcome>) -> Answer {
    let outcome = match rights {
        Ok(rights) if rights.include(Rights::MAP) => Outcome::Satisfied,
        Ok(_) => Outcome::NotSatisfied,
        Err(outcome) => outcome,
    };
    run.conclude(Action::Map, 0, object, outcome)
}

/// What has no path in the run is never launched or mapped executable.
#[inline(always)]
fn rights(run: Run, object: &mut Object, path: Path<Typed>) -> Result<Rights, Outcome> {
    object.locate(run, path).map_err(Failure::outcome)?;
    Ok(object.entry(run, None).rights())
}
