//! Whether the original is still as the runs found it, at the names that they changed.
//!
//! Nothing is scanned at a run's start. At its end, the change times of those names and what the witness saw show
//! what happened to them meanwhile, and the seal notes each. From then on any difference from the seal shows.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::layer::{Layer, Pair};
use crate::record::{self, hex_path};
use crate::tree::{Stamp, Time};
use crate::witness::{Sighting, Sightings};
use crate::workspace::Workspace;

const FILE: &str = "seal.json";

pub struct Seal {
    found: BTreeMap<(usize, PathBuf), Found>,
    unsealed_since: Time,
    /// Folders that may have been moved into place, with old files in them.
    moved: HashSet<(usize, PathBuf)>,
    witnessed: Sightings,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Found {
    Nothing,
    This(Stamp),
    /// It changed while a run was live, so what the run saw is not known.
    Unknown,
}

#[derive(Serialize, Deserialize)]
struct Line(usize, #[serde(with = "hex_path")] PathBuf, Found);

impl Seal {
    pub fn read(workspace: &Workspace) -> Result<Self, Error> {
        let lines: Vec<Line> = record::read(&workspace.home.join(FILE))?.unwrap_or_default();
        Ok(Self {
            found: lines.into_iter().map(|Line(layer, path, found)| ((layer, path), found)).collect(),
            unsealed_since: workspace.manifest.unsealed_since,
            moved: HashSet::new(),
            witnessed: Sightings::new(),
        })
    }

    /// Seals the names that are not sealed yet. Says no if modes kept some from being read.
    pub fn renew(workspace: &Workspace, witnessed: Sightings) -> Result<bool, Error> {
        let (mut seal, mut is_whole, mut renewed) = (Self::read(workspace)?, true, BTreeMap::new());
        seal.witnessed = witnessed;
        for layer in Layer::all(workspace)? {
            let note = |pair: &Pair| {
                renewed.insert((layer.number, pair.path.clone()), seal.found_at(&layer, pair)?);
                Ok(())
            };
            layer.walk(note, |_| {
                is_whole = false;
                Ok(())
            })?;
        }
        if is_whole {
            seal.found.clear();
        }
        seal.found.append(&mut renewed);
        seal.write(workspace).map(|()| is_whole)
    }

    pub fn write(&self, workspace: &Workspace) -> Result<(), Error> {
        let line = |((layer, path), found): (&(usize, PathBuf), &Found)| Line(*layer, path.clone(), *found);
        record::write(&workspace.home.join(FILE), &self.found.iter().map(line).collect::<Vec<_>>())
    }

    /// Must be asked of every pair, in the order of the walk.
    pub fn holds(&mut self, layer: &Layer, pair: &Pair) -> Result<bool, Error> {
        Ok(match (self.found_at(layer, pair)?, pair.old) {
            (Found::Nothing, None) => true,
            (Found::This(then), Some(now)) => {
                now.is_still(&then)
                    && if now.is_folder() {
                        keeps_group(pair, &now, &then)
                    } else {
                        now.changed == then.changed
                    }
            }
            _ => false,
        })
    }

    /// Accepts the change time that an undone apply left on an object which is otherwise as it was.
    pub fn forgive(&mut self, layer: usize, path: &Path, now: Stamp) {
        if let Some(Found::This(then)) = self.found.get_mut(&(layer, path.into()))
            && now.is_still(then)
        {
            *then = now;
        }
    }

    fn found_at(&mut self, layer: &Layer, pair: &Pair) -> Result<Found, Error> {
        let key = (layer.number, pair.path.clone());
        let was_moved_in =
            pair.path.parent().is_some_and(|up| self.moved.contains(&(layer.number, up.into())));
        // Adding or removing a name sets a folder's two times alike. Moving the folder sets one.
        let seems_moved =
            |old: &Stamp| pair.old_parent.is_some() && self.is_late(old) && old.changed != old.modified;
        if pair.old.is_some_and(|old| old.is_folder() && (was_moved_in || seems_moved(&old))) {
            self.moved.insert(key.clone());
        }
        if let Some(found) = self.found.get(&key) {
            return Ok(*found);
        }
        let sighting = self.witnessed.get(&key).copied().unwrap_or(Sighting::Unclear);
        let first_seen = match sighting {
            Sighting::This(stamp) => Some(stamp),
            Sighting::Nothing | Sighting::InViewAlone => None,
            Sighting::Unclear => pair.old,
        };
        let was_originals = || match sighting {
            Sighting::Unclear => layer.is_copy(&pair.path),
            sighting => Ok(matches!(sighting, Sighting::InViewAlone)),
        };
        Ok(match (first_seen, pair.new) {
            // Its contents are judged one by one.
            (Some(old), Some(new))
                if pair.stays_a_folder() && old.mode == new.mode && keeps_group(pair, &old, &new) =>
            {
                Found::This(old)
            }
            (Some(old), _) if was_moved_in || self.is_late(&old) => Found::Unknown,
            (Some(old), _) => Found::This(old),
            // The original had what the view showed, and has lost a name here since.
            (None, _) if pair.old_parent.is_some_and(|up| self.is_late(&up)) && was_originals()? => {
                Found::Unknown
            }
            (None, _) => Found::Nothing,
        })
    }

    fn is_late(&self, stamp: &Stamp) -> bool {
        // Some file systems keep whole seconds.
        stamp.changed > self.unsealed_since || stamp.changed == (self.unsealed_since.0, 0)
    }
}

/// Without root, the top of a view cannot be given the original's group, so there it does not count.
pub fn keeps_group(pair: &Pair, one: &Stamp, other: &Stamp) -> bool {
    one.group == other.group || pair.old_parent.is_none()
}
