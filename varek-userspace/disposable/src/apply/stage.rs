//! Building the new objects, and the order in which names change.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{lchown, symlink};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, FileType, Mode, SeekFrom, Timespec, Timestamps, mknodat, seek, utimensat};

use super::step::{Action, Places, Step};
use super::times::Times;
use crate::change::{Change, Changes, SET_ID};
use crate::error::Error;
use crate::layer::is_folder;
use crate::seal::keeps_group;
use crate::tree::{Stamp, Tree};

pub fn build(changes: &Changes, places: &[Places], times: &Times) -> Result<Vec<Step>, Error> {
    let (mut removals, mut arrivals, mut adjustments) = (Vec::new(), Vec::new(), Vec::new());
    // The slot of the first name of each file that has several.
    let mut linked = HashMap::<_, String>::new();
    for (number, change) in changes.list.iter().enumerate() {
        let Change { layer, pair, .. } = change;
        let step = |slot, action| Step { layer: *layer, path: pair.path.clone(), slot, action };
        if let (Some(old), Some(new), true) = (pair.old, pair.new, pair.stays_a_folder()) {
            let groups = (!keeps_group(pair, &old, &new)).then_some([old.group, new.group]);
            let modes = [old.permissions(), new.permissions()];
            adjustments.push(step(String::new(), Action::Adjust { inode: old.inode, modes, groups }));
            continue;
        }
        // A file that is replaced goes just before its successor comes.
        let early = pair.new.is_none() || is_folder(pair.old);
        let removal = pair.old.map(|old| step(format!("{number}.old"), Action::Remove(old)));
        if early { &mut removals } else { &mut arrivals }.extend(removal);
        let Some(new) = pair.new else { continue };

        let (stage, slot) = (&places[*layer].stage, format!("{number}.new"));
        if let Some(first) = linked.get(&(layer, new.inode)) {
            let first = stage.spot(first.as_ref())?;
            stage.at(slot.as_ref(), "link", |spot| fs::hard_link(&first.path, spot))?;
        } else {
            let dated = pair.old.map_or(new, |_| Stamp { modified: times.applied(new.modified), ..new });
            copy(&changes.layers[*layer].upper, change, &dated, stage, slot.as_ref())?;
            linked.extend((new.links > 1 && !new.is_folder()).then(|| ((layer, new.inode), slot.clone())));
        }
        let staged = stage.at(slot.as_ref(), "examine", |spot| fs::symlink_metadata(spot))?;
        arrivals.push(step(slot, Action::Insert(Stamp::of(&staged))));
    }
    Ok(removals.into_iter().rev().chain(arrivals).chain(adjustments.into_iter().rev()).collect())
}

/// Copies one object, and of a folder nothing that it holds.
fn copy(upper: &Tree, change: &Change, new: &Stamp, stage: &Tree, slot: &Path) -> Result<(), Error> {
    let path = &change.pair.path;
    match new.kind() {
        FileType::Directory => stage.at(slot, "create", |spot| fs::create_dir(spot))?,
        FileType::RegularFile => {
            let source = upper.file(path)?;
            stage.at(slot, "write", |spot| copy_data(source, File::create_new(spot)?, new.size))?;
        }
        FileType::Symlink => {
            let target = upper.link_target(path)?;
            stage.at(slot, "create", |spot| symlink(target, spot))?;
        }
        kind @ (FileType::Fifo | FileType::Socket) => {
            stage.at(slot, "create", |spot| mknodat(CWD, spot, kind, Mode::empty(), 0))?;
        }
        _ => return Err(Error::Device(change.path.clone())),
    }
    stage.at(slot, "set the owner of", |spot| lchown(spot, Some(new.owner), Some(new.group)))?;
    stage.copy_attributes(slot, upper, path)?;
    if new.kind() != FileType::Symlink {
        // A patch cannot show these bits, and they would lend the agent's program its user's rights.
        stage.set_mode(slot, new.permissions() & if new.is_folder() { !0 } else { !SET_ID })?;
    }
    let time = Timespec { tv_sec: new.modified.0, tv_nsec: new.modified.1 };
    let times = Timestamps { last_access: time, last_modification: time };
    stage.at(slot, "set the time of", |spot| utimensat(CWD, spot, &times, AtFlags::SYMLINK_NOFOLLOW))
}

/// Leaves holes as holes.
fn copy_data(source: File, mut target: File, size: u64) -> io::Result<()> {
    let mut end = 0;
    while end < size {
        let start = match seek(&source, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => break,
            start => start?,
        };
        end = seek(&source, SeekFrom::Hole(start))?;
        seek(&source, SeekFrom::Start(start))?;
        target.seek(io::SeekFrom::Start(start))?;
        io::copy(&mut (&source).take(end - start), &mut target)?;
    }
    target.set_len(size)
}
