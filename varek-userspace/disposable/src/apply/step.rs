//! One step of an apply. Taking it, or taking it back, a second time does nothing.

use std::io::ErrorKind;
use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::record::hex_path;
use crate::tree::{Stamp, Tree};

pub struct Places {
    pub original: Tree,
    pub stage: Tree,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub layer: usize,
    #[serde(with = "hex_path")]
    pub path: PathBuf,
    /// The object's name in the stage.
    pub slot: String,
    pub action: Action,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Moves this object to the stage. A folder must be empty by then.
    Remove(Stamp),
    /// Moves this object from the stage.
    Insert(Stamp),
    /// Gives a folder that stays another mode, and perhaps another group.
    Adjust { inode: u64, modes: [u32; 2], groups: Option<[u32; 2]> },
}

impl Step {
    pub fn take(&self, places: &Places) -> Result<(), Error> {
        match self.action {
            Action::Remove(expected) if !self.is_staged(places)? => self.withdraw(places, &expected),
            Action::Insert(expected) => match places.stage.stamp(self.slot.as_ref())? {
                Some(staged) if staged.is_still(&expected) => self.put_in_place(places),
                Some(_) => Err(Error::Changed(places.stage.full(self.slot.as_ref()))),
                None => Ok(()),
            },
            Action::Adjust { inode, modes, groups } => {
                self.adjust(places, inode, modes[1], groups.map(|groups| groups[1]))
            }
            _ => Ok(()),
        }
    }

    pub fn take_back(&self, places: &Places) -> Result<(), Error> {
        match self.action {
            Action::Remove(_) if self.is_staged(places)? => self.put_in_place(places),
            Action::Insert(expected) if !self.is_staged(places)? => {
                match places.original.stamp(&self.path)? {
                    Some(_) => self.withdraw(places, &expected),
                    // Someone has removed it. Fill its slot, since the name may soon hold the old object again.
                    None => places.stage.at(self.slot.as_ref(), "create", |spot| std::fs::write(spot, "")),
                }
            }
            Action::Adjust { inode, modes, groups } => match places.original.stamp(&self.path) {
                Ok(Some(now)) if now.inode == inode && now.permissions() == modes[1] => {
                    self.adjust(places, inode, modes[0], groups.map(|groups| groups[0]))
                }
                _ => Ok(()),
            },
            _ => Ok(()),
        }
    }

    fn is_staged(&self, places: &Places) -> Result<bool, Error> {
        Ok(places.stage.stamp(self.slot.as_ref())?.is_some())
    }

    /// Whatever goes to the stage is lost in the end, so it must be the expected object and no more.
    fn withdraw(&self, places: &Places, expected: &Stamp) -> Result<(), Error> {
        let check = |tree: &Tree, path: &Path| {
            let is_expected = tree.stamp(path)?.is_some_and(|now| now.is_still(expected))
                && (!expected.is_folder() || tree.names(path)?.is_empty());
            if is_expected { Ok(()) } else { Err(Error::Changed(places.original.full(&self.path))) }
        };
        check(&places.original, &self.path)?;
        let staged = places.stage.spot(self.slot.as_ref())?;
        places.original.at(&self.path, "remove", |spot| rename(spot, &staged.path))?;
        // Someone may have got in between.
        check(&places.stage, self.slot.as_ref()).or_else(|error| self.put_in_place(places).and(Err(error)))
    }

    fn put_in_place(&self, places: &Places) -> Result<(), Error> {
        let staged = places.stage.spot(self.slot.as_ref())?;
        match places.original.at(&self.path, "write", |spot| rename(&staged.path, spot)) {
            Err(error) if error.is_kind(ErrorKind::AlreadyExists) => {
                Err(Error::Changed(places.original.full(&self.path)))
            }
            done => done,
        }
    }

    fn adjust(&self, places: &Places, inode: u64, mode: u32, group: Option<u32>) -> Result<(), Error> {
        if !places.original.stamp(&self.path)?.is_some_and(|now| now.is_folder() && now.inode == inode) {
            return Err(Error::Changed(places.original.full(&self.path)));
        } else if group.is_some() {
            places.original.at(&self.path, "set the group of", |spot| lchown(spot, None, group))?;
        }
        places.original.set_mode(&self.path, mode)
    }
}

/// Never replaces anything.
fn rename(from: &Path, to: &Path) -> rustix::io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS lacks the flag. The kernel has by now found the name free.
        Err(Errno::INVAL) => rustix::fs::rename(from, to),
        renamed => renamed,
    }
}
