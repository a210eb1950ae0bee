//! What the original holds at each name when a live run first changes that name.
//!
//! The upper folder cannot tell a new file from one that replaced a file which the original has since lost, nor a
//! renamed file from one whose original has gone. The mediator's decisions can.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use varek_common::{Action, flags};
use varek_evidence::Decision;
use varek_sys::lock;

use crate::error::Error;
use crate::tree::{Stamp, Tree};
use crate::workspace::Workspace;

/// Later names are judged by their change times alone.
const MAX_NAMES: usize = 200_000;

/// By the view's number and the path in it.
pub(crate) type Sightings = HashMap<(usize, PathBuf), Sighting>;

#[derive(Clone, Copy)]
pub(crate) enum Sighting {
    This(Stamp),
    /// Neither the original nor the view had the name.
    Nothing,
    /// Only the view had it: it came with a renamed folder, or the original has lost it.
    InViewAlone,
    /// The original lacked it, and the call does not tell whether the view had it.
    Unclear,
}

pub struct Witness {
    originals: Vec<Tree>,
    seen: Mutex<Sightings>,
}

impl Witness {
    pub fn new(workspace: &Workspace) -> Result<Self, Error> {
        let originals = workspace.manifest.folders.iter().map(|folder| Tree::open(&folder.path));
        Ok(Self { originals: originals.collect::<Result<_, _>>()?, seen: Mutex::default() })
    }

    pub fn note(&self, decision: &Decision) {
        if !decision.allowed || decision.action.is_lookup() || decision.flags & flags::WRITING == 0 {
            return;
        }
        let path = Path::new(OsStr::from_bytes(decision.resolved));
        let within = |(number, original): (usize, &Tree)| {
            Some((number, path.strip_prefix(&original.name).ok()?.into()))
        };
        let Some(key): Option<(usize, PathBuf)> = self.originals.iter().enumerate().rev().find_map(within)
        else {
            return;
        };
        let mut seen = lock(&self.seen);
        if seen.len() >= MAX_NAMES || seen.contains_key(&key) {
            return;
        }
        let found = match self.originals[key.0].stamp(&key.1) {
            Err(error) if error.is_kind(ErrorKind::NotADirectory) => Ok(None),
            found => found,
        };
        let sighting = match (found, decision.action) {
            (Err(_), _) => Sighting::Unclear,
            (Ok(Some(stamp)), _) => Sighting::This(stamp),
            (_, Action::RenameTo | Action::LinkTo) if !decision.replaces => Sighting::Nothing,
            (_, Action::RenameTo | Action::RenameFrom | Action::Unlink) => Sighting::InViewAlone,
            _ => Sighting::Unclear,
        };
        seen.insert(key, sighting);
    }

    pub(crate) fn take(&self) -> Sightings {
        std::mem::take(&mut lock(&self.seen))
    }
}
