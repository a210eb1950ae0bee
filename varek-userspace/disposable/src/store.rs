//! Where disposable workspaces are kept: a folder for each, beneath the state folder, which no agent can reach.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, lchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{XattrFlags, setxattr};

use crate::error::{Doing, Error};
use crate::manifest::{Folder, Manifest, State, now};
use crate::tree::Tree;
use crate::workspace::{Held, Workspace, lock};

/// How long the store remembers that a change was applied or discarded.
const REMEMBERED: Duration = Duration::from_secs(24 * 3600);

/// Beside the store: a link to each stage that lies in a workspace.
pub(crate) const STAGES: &str = "disposable-stages";

pub struct Store(PathBuf);

/// What a new disposable workspace covers, and for whom.
pub struct Origin<'a> {
    pub workspace: &'a Path,
    /// The workspace among them, each before those beneath it.
    pub folders: &'a [PathBuf],
    pub uid: u32,
    pub dry_run: bool,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("disposable"))
    }

    /// Looks at nothing but the top of each folder.
    pub fn create(&self, origin: &Origin) -> Result<Held, Error> {
        let began = now();
        let home = self.0.join(format!("{}.{:09}-{}", began.0, began.1, std::process::id()));
        DirBuilder::new().recursive(true).mode(0o700).create(&home).doing("create", &home)?;
        let home = home.canonicalize().doing("find", &home)?;
        let furnish = || {
            let lock = lock(&home)?.ok_or_else(|| Error::Busy("-".into()))?;
            let manifest = Manifest {
                runs: Vec::new(),
                state: State::Kept,
                created: began,
                began: SystemTime::now(),
                used: SystemTime::now(),
                workspace: origin.workspace.into(),
                folders: Vec::new(),
                uid: origin.uid,
                dry_run: origin.dry_run,
                user_marks: self.needs_user_marks(&home)?,
                unsealed_since: began,
            };
            let mut workspace = Workspace { home: home.clone(), manifest };
            for path in origin.folders {
                let inode = make_upper(&workspace.upper(workspace.manifest.folders.len()), path)?;
                workspace.manifest.folders.push(Folder { path: path.clone(), inode });
            }
            Ok(Held::new(workspace, lock))
        };
        furnish().inspect_err(|_| _ = fs::remove_dir_all(&home))
    }

    /// Without attributes overlayfs would still mount, and then fail whenever a removed folder is made again.
    fn needs_user_marks(&self, home: &Path) -> Result<bool, Error> {
        let takes = |name| setxattr(home, name, b"", XattrFlags::empty()).is_ok();
        match () {
            () if takes("trusted.varek") => Ok(false),
            () if takes("user.varek") => Ok(true),
            () => Err(Error::NoAttributes(self.0.clone())),
        }
    }

    /// Newest first, and then the faults of those that cannot be read.
    pub fn list(&self) -> Result<(Vec<Workspace>, Vec<Error>), Error> {
        let (mut found, mut faults) = (Vec::new(), Vec::new());
        for home in self.homes()? {
            match Workspace::read(&home) {
                Ok(workspace) => found.extend(workspace),
                Err(fault) => faults.push(fault),
            }
        }
        found.sort_by_key(|workspace| std::cmp::Reverse(workspace.manifest.began));
        Ok((found, faults))
    }

    /// The workspace of the run whose id starts with `run`, or else the latest that holds `here`. One that is gone
    /// still counts, so that a repeated command does not reach for an older one.
    pub fn find(&self, run: Option<&str>, here: &Path) -> Result<Workspace, Error> {
        let (mut all, mut faults) = self.list()?;
        let Some(run) = run else {
            // The one that cannot be read might be the latest.
            faults.pop().map_or(Ok(()), Err)?;
            let missing = if all.is_empty() { Error::NoRuns } else { Error::NoneHere };
            return all.into_iter().find(|found| here.starts_with(&found.manifest.workspace)).ok_or(missing);
        };
        all.retain(|found| found.manifest.runs.iter().any(|id| varek_evidence::is_named(id, run)));
        match (all.pop(), all.is_empty()) {
            (Some(found), true) => Ok(found),
            (Some(_), false) => Err(Error::SeveralRuns),
            (None, _) => Err(faults.pop().unwrap_or(Error::NoSuchRun)),
        }
    }

    /// Discards what has not been used for so long. Gives the name of each, or why it stays.
    pub fn discard_older_than(&self, age: Duration) -> Result<Vec<Result<String, Error>>, Error> {
        let mut outcomes = Vec::new();
        for home in self.homes()? {
            match Workspace::read(&home) {
                Ok(Some(found))
                    if found.manifest.state == State::Kept && is_older(found.manifest.used, age) =>
                {
                    let name = found.manifest.name();
                    outcomes.push(found.discard().map(|()| name));
                }
                Ok(_) => {}
                // Such as one that a power cut left empty.
                Err(Error::Io { .. }) if remove_if_older(&home, age) => {}
                Err(fault) => outcomes.push(Err(fault)),
            }
        }
        Ok(outcomes)
    }

    /// Forgets what was applied or discarded long ago, and what never got as far as a run.
    pub fn tidy(&self) {
        for home in self.homes().unwrap_or_default() {
            let is_kept = |found: Workspace| found.manifest.state == State::Kept;
            if Workspace::read(&home).is_ok_and(|found| !found.is_some_and(is_kept)) {
                remove_if_older(&home, REMEMBERED);
            }
        }
    }

    /// The stages that applies have in workspaces. They hold files under other names, so runs must be kept out.
    pub fn open_stages(&self) -> Result<Vec<PathBuf>, Error> {
        // One that has gone since the listing needs no guard.
        Ok(entries(&self.0.with_file_name(STAGES))?.iter().flat_map(fs::read_link).collect())
    }

    fn homes(&self) -> Result<Vec<PathBuf>, Error> {
        entries(self.0.canonicalize().as_ref().unwrap_or(&self.0))
    }
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    match fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Vec::new())
        }
        all => all.and_then(|all| all.map(|entry| Ok(entry?.path())).collect()).doing("list", folder),
    }
}

fn is_older(time: SystemTime, age: Duration) -> bool {
    time.elapsed().is_ok_and(|elapsed| elapsed >= age)
}

fn remove_if_older(home: &Path, age: Duration) -> bool {
    home.metadata().and_then(|facts| facts.modified()).is_ok_and(|time| is_older(time, age))
        && lock(home).is_ok_and(|held| held.is_some_and(|_held| fs::remove_dir_all(home).is_ok()))
}

/// The top of a view is its upper folder, which must therefore look like the original. Returns the original's inode.
fn make_upper(upper: &Path, original: &Path) -> Result<u64, Error> {
    let (facts, top) = (original.metadata().doing("examine", original)?, Path::new(""));
    fs::create_dir(upper).doing("create", upper)?;
    if nix::unistd::geteuid().is_root() {
        lchown(upper, Some(facts.uid()), Some(facts.gid())).doing("set the owner of", upper)?;
    }
    let upper = Tree::open(upper)?;
    upper.copy_attributes(top, &Tree::open(original)?, top)?;
    upper.set_mode(top, facts.mode())?;
    Ok(facts.ino())
}
