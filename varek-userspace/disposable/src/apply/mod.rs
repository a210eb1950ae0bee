//! Applying a change, all or none.
//!
//! Every new object is first built in a stage on the original's file system. A journal then lists the renames that
//! take old objects to the stage and new ones from it. What the stage holds tells which have been done, so whoever
//! finds the journal can go on or go back.

mod journal;
mod stage;
mod step;
mod times;

use std::fs::File;
use std::path::PathBuf;

pub(crate) use self::journal::Journal;
use self::journal::Phase;
use crate::error::{Doing, Error};
use crate::manifest::State;
use crate::seal::Seal;
use crate::workspace::{Held, Workspace};

#[derive(Debug, Default)]
pub struct Applied {
    pub changes: usize,
    /// The files that were written without their set-id bits.
    pub without_set_id: Vec<PathBuf>,
}

impl Workspace {
    /// Finishes an interrupted apply, if there is one.
    pub fn apply(self) -> Result<Applied, Error> {
        let held = self.hold()?;
        let _turn = wait_for_turn(&held)?;
        let (mut journal, applied) = match Journal::read(&held)? {
            Some(journal) if journal.phase == Phase::Moving => {
                let applied = Applied { changes: journal.changes, ..Applied::default() };
                (journal, applied)
            }
            other => {
                other.map_or(Ok(()), |mut journal| journal.undo(&held))?;
                prepare(&held)?
            }
        };
        if let Err(cause) = journal.finish(&held) {
            let cause = cause.into();
            return Err(match journal.undo(&held) {
                Ok(()) => Error::RolledBack { cause },
                Err(_) => Error::Stuck { cause },
            });
        }
        held.close(State::Applied).map(|()| applied)
    }

    /// Takes back an interrupted apply. The change is kept.
    pub fn undo(self) -> Result<(), Error> {
        let held = self.hold()?;
        let _turn = wait_for_turn(&held)?;
        let mut journal = Journal::read(&held)?.ok_or_else(|| Error::NothingToUndo(held.manifest.name()))?;
        journal.undo(&held).map_err(|cause| Error::Stuck { cause: cause.into() })
    }
}

/// Of two changes to one original, the second must be checked after the first is in.
fn wait_for_turn(held: &Held) -> Result<File, Error> {
    let store = held.home.parent().unwrap_or(&held.home);
    File::open(store).and_then(|turn| turn.lock().map(|()| turn)).doing("lock", store)
}

/// Checks the change and stages it. The original is not yet touched.
fn prepare(held: &Held) -> Result<(Journal, Applied), Error> {
    if held.manifest.dry_run {
        return Err(Error::DryRun(held.manifest.name()));
    }
    Seal::renew(held, Default::default())?;
    let changes = held.changes()?;
    let paths = |chosen: fn(&crate::Change) -> bool| -> Vec<_> {
        changes.list.iter().filter(|change| chosen(change)).map(|change| change.path.clone()).collect()
    };
    let conflicts = paths(|change| change.conflicts);
    if !conflicts.is_empty() {
        return Err(Error::Conflicts(conflicts));
    }
    let applied = Applied { changes: changes.list.len(), without_set_id: paths(crate::Change::loses_set_id) };
    Ok((Journal::stage(held, &changes)?, applied))
}

#[cfg(test)]
mod tests;
