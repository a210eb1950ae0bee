//! One disposable workspace, from its first run until it is applied or discarded.
//!
//! | In its folder | Holds |
//! |---|---|
//! | `manifest.json` | [`Manifest`] |
//! | `policy.json` | The first run's policy |
//! | `upper-N`, `work-N` | Overlayfs's folders for the Nth view |
//! | `seal.json` | How the runs found the original at each name that they changed |
//! | `journal.json`, `stage-N` | An apply in progress |

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use nix::time::ClockId;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::apply::Journal;
use crate::error::{Doing, Error};
use crate::manifest::{Manifest, State, now};
use crate::record;
use crate::seal::Seal;
use crate::witness::Witness;

const MANIFEST: &str = "manifest.json";
const POLICY: &str = "policy.json";

pub struct Workspace {
    pub(crate) home: PathBuf,
    pub manifest: Manifest,
}

/// A workspace that no other run or command can change meanwhile. If it never had a run, dropping it removes it.
pub struct Held {
    workspace: Workspace,
    _lock: File,
}

impl Workspace {
    pub(crate) fn read(home: &Path) -> Result<Option<Self>, Error> {
        Ok(record::read(&home.join(MANIFEST))?.map(|manifest| Self { home: home.into(), manifest }))
    }

    pub fn upper(&self, folder: usize) -> PathBuf {
        self.home.join(format!("upper-{folder}"))
    }

    /// What the first run's warden kept of its policy.
    pub fn policy<T: DeserializeOwned>(&self) -> Result<T, Error> {
        let file = self.home.join(POLICY);
        record::read(&file)?.ok_or(ErrorKind::NotFound).doing("read", &file)
    }

    /// Whether a run or a command holds it.
    pub fn is_busy(&self) -> bool {
        File::open(&self.home)
            .is_ok_and(|home| matches!(home.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    pub fn is_half_applied(&self) -> Result<bool, Error> {
        Ok(Journal::read(self)?.is_some_and(|journal| journal.has_begun()))
    }

    /// Takes it for another run.
    pub fn resume(self) -> Result<Held, Error> {
        let mut held = self.hold()?;
        held.ensure_settled()?;
        let began = now();
        if Seal::renew(&held, Default::default())? {
            held.workspace.manifest.unsealed_since = began;
        }
        Ok(held)
    }

    pub fn discard(self) -> Result<(), Error> {
        let held = self.hold()?;
        // Otherwise the stage holds files of the original.
        if Journal::read(&held)?.is_some_and(|journal| journal.has_begun() && journal.has_stages(&held)) {
            return Err(Error::HalfApplied(held.manifest.name()));
        }
        held.close(State::Discarded)
    }

    pub(crate) fn hold(self) -> Result<Held, Error> {
        let lock = lock(&self.home)?.ok_or_else(|| Error::Busy(self.manifest.name()))?;
        let held = Held::new(Self::read(&self.home)?.ok_or(Error::NoSuchRun)?, lock);
        // The command that closed it may have been killed before it had cleared up.
        held.ensure_kept().inspect_err(|_| _ = held.clear())?;
        Ok(held)
    }

    pub(crate) fn ensure_settled(&self) -> Result<(), Error> {
        self.ensure_kept()?;
        if self.is_half_applied()? { Err(Error::HalfApplied(self.manifest.name())) } else { Ok(()) }
    }

    fn ensure_kept(&self) -> Result<(), Error> {
        match self.manifest.state {
            State::Kept => Ok(()),
            State::Applied => Err(Error::Closed(self.manifest.name(), "applied")),
            State::Discarded => Err(Error::Closed(self.manifest.name(), "discarded")),
        }
    }
}

impl Held {
    pub(crate) fn new(workspace: Workspace, lock: File) -> Self {
        Self { workspace, _lock: lock }
    }

    /// An empty work folder. Overlayfs will not mount again on one that it has used.
    pub fn fresh_work(&self, folder: usize) -> Result<PathBuf, Error> {
        let work = self.home.join(format!("work-{folder}"));
        remove_work(&work).and_then(|()| fs::create_dir(&work)).doing("create", &work)?;
        Ok(work)
    }

    /// Call this before the run's command is released.
    pub fn begin(&mut self, run: &str, policy: &impl Serialize) -> Result<(), Error> {
        if self.manifest.runs.is_empty() {
            record::write(&self.home.join(POLICY), policy)?;
        }
        self.workspace.manifest.runs.push(run.into());
        self.workspace.manifest.began = SystemTime::now();
        self.note_use()?;
        // Files are stamped by a clock that lags by up to a tick. Once it has caught up, every change is seen as later.
        let lags = || {
            let coarse = ClockId::CLOCK_REALTIME_COARSE.now();
            coarse.is_ok_and(|time| (time.tv_sec(), time.tv_nsec()) <= self.manifest.unsealed_since)
        };
        (0..100).take_while(|_| lags()).for_each(|_| sleep(Duration::from_micros(200)));
        Ok(())
    }

    /// Call this once no process of the run is left.
    pub fn end(mut self, witness: &Witness) -> Result<(), Error> {
        Seal::renew(&self, witness.take())?;
        self.note_use()
    }

    pub(crate) fn close(mut self, state: State) -> Result<(), Error> {
        self.workspace.manifest.state = state;
        let file = self.home.join(MANIFEST);
        // The change itself may have filled the disk.
        record::write_durably(&file, &self.manifest).or_else(|_| record::overwrite(&file, &self.manifest))?;
        self.clear()
    }

    fn note_use(&mut self) -> Result<(), Error> {
        self.workspace.manifest.used = SystemTime::now();
        record::write(&self.home.join(MANIFEST), &self.manifest)
    }

    /// Removes all but the manifest.
    fn clear(&self) -> Result<(), Error> {
        Journal::read(self)?.map_or(Ok(()), |journal| journal.remove(self))?;
        for entry in fs::read_dir(&self.home).doing("list", &self.home)? {
            let path = entry.doing("list", &self.home)?.path();
            if !path.ends_with(MANIFEST) {
                remove_all(&path).doing("remove", &path)?;
            }
        }
        Ok(())
    }
}

impl Deref for Held {
    type Target = Workspace;

    fn deref(&self) -> &Workspace {
        &self.workspace
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if self.manifest.runs.is_empty() {
            (0..self.manifest.folders.len()).for_each(|folder| _ = self.fresh_work(folder));
            let _ = fs::remove_dir_all(&self.home);
        }
    }
}

/// `None` if another process holds the lock, which dies with it.
pub(crate) fn lock(home: &Path) -> Result<Option<File>, Error> {
    let folder = File::open(home).doing("open", home)?;
    // Asking whether it is busy holds it for a moment.
    for _ in 0..10 {
        match folder.try_lock() {
            Ok(()) => return Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(cause)) => return Err(cause).doing("lock", home),
        }
    }
    Ok(None)
}

/// Overlayfs leaves folders without permissions there.
fn remove_work(work: &Path) -> std::io::Result<()> {
    for inner in ["work", "work/incompat", "work/incompat/volatile"] {
        let _ = fs::set_permissions(work.join(inner), fs::Permissions::from_mode(0o700));
    }
    remove_all(work)
}

/// Follows no link.
pub(crate) fn remove_all(path: &Path) -> std::io::Result<()> {
    match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Ok(facts) if facts.is_dir() => fs::remove_dir_all(path),
        _ => fs::remove_file(path),
    }
}
