//! One view: an original, and the upper folder in which overlayfs keeps what differs from it.
//!
//! There a device 0:0 stands for a removed name, and a folder marked opaque hides all that the original has in it.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::error::Error;
use crate::manifest::Manifest;
use crate::tree::{Stamp, Tree};
use crate::workspace::Workspace;

pub struct Layer<'a> {
    pub number: usize,
    pub original: Tree,
    pub upper: Tree,
    manifest: &'a Manifest,
}

/// A name at which the view does not simply show the original.
#[derive(Clone, Debug)]
pub struct Pair {
    pub path: PathBuf,
    pub old: Option<Stamp>,
    pub new: Option<Stamp>,
    /// The original's folder that holds, or would hold, the name.
    pub old_parent: Option<Stamp>,
}

impl Pair {
    pub fn stays_a_folder(&self) -> bool {
        is_folder(self.old) && is_folder(self.new)
    }
}

impl<'a> Layer<'a> {
    pub fn all(workspace: &'a Workspace) -> Result<Vec<Self>, Error> {
        let manifest = &workspace.manifest;
        let open = |number: usize| {
            let original = Tree::open(&manifest.folders[number].path)?;
            Ok(Self { number, original, upper: Tree::open(&workspace.upper(number))?, manifest })
        };
        (0..manifest.folders.len()).map(open).collect()
    }

    /// Visits each pair, a folder before its contents. The cost follows the change, not the original.
    ///
    /// `unreadable` is given the error of each folder that cannot be read, and says whether to go on.
    pub fn walk(
        &self,
        mut visit: impl FnMut(&Pair) -> Result<(), Error>,
        mut unreadable: impl FnMut(Error) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let top = Path::new("");
        let (old, new) = (self.original.stamp(top)?, self.upper.stamp(top)?);
        let mut pending = vec![(Pair { path: top.into(), old, new, old_parent: None }, false)];
        while let Some((pair, is_hidden)) = pending.pop() {
            match visit(&pair).and_then(|()| self.contents(&pair, is_hidden)) {
                Err(error) if error.is_kind(ErrorKind::PermissionDenied) => unreadable(error)?,
                contents => pending.extend(contents?.into_iter().rev()),
            }
        }
        Ok(())
    }

    /// Each pair in a folder, and whether the view hides the original's contents there.
    fn contents(&self, folder: &Pair, is_hidden: bool) -> Result<Vec<(Pair, bool)>, Error> {
        let (in_original, in_upper) = (is_folder(folder.old), is_folder(folder.new));
        let is_opaque = || self.upper.attribute(&folder.path, &self.manifest.mark("opaque"));
        let hides = in_original && (is_hidden || !in_upper || is_opaque()?.is_some_and(|mark| mark == b"y"));
        let mut names = BTreeSet::new();
        if in_upper {
            names.extend(self.upper.names(&folder.path)?);
        }
        if hides {
            names.extend(self.original.names(&folder.path)?);
        }
        let mut pairs = Vec::new();
        for path in names.into_iter().map(|name| folder.path.join(name)) {
            if path.as_os_str().len() >= nix::libc::PATH_MAX as usize {
                return Err(Error::TooDeep(path.iter().take(1).collect()));
            }
            let old = if in_original { self.original.stamp(&path)? } else { None };
            let new = if in_upper { self.upper.stamp(&path)?.filter(|new| !is_whiteout(new)) } else { None };
            if old.is_some() || new.is_some() {
                pairs.push((Pair { path, old, new, old_parent: folder.old.filter(|_| in_original) }, hides));
            }
        }
        Ok(pairs)
    }

    /// Whether an object of the upper folder began as a copy of one of the original's.
    pub fn is_copy(&self, path: &Path) -> Result<bool, Error> {
        Ok(self.upper.attribute(path, &self.manifest.mark("origin"))?.is_some())
    }

    /// Whether the original is the folder that the first run saw.
    pub fn has_its_original(&self) -> Result<bool, Error> {
        let inode = self.manifest.folders[self.number].inode;
        Ok(self.original.stamp(Path::new(""))?.is_some_and(|top| top.inode == inode))
    }
}

pub fn is_folder(stamp: Option<Stamp>) -> bool {
    stamp.is_some_and(|stamp| stamp.is_folder())
}

fn is_whiteout(stamp: &Stamp) -> bool {
    stamp.kind() == FileType::CharacterDevice && stamp.device_number == 0
}
