//! The folder of grants, which every run of one user shares.
//!
//! `ID.grant` is the signed grant, `ID.spent` gains a byte for each use, and `ID.revoked` withdraws it. `epoch` holds
//! the store's version and its epoch. All of it is read and changed under a lock on the folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use varek_evidence::approval::{Approval, By, Check, Facts, Grant, Terms};
use varek_evidence::{SigningKey, display_path, now_ns, now_seconds, random, to_json};
use varek_policy::{Outlasts, replace_file};

/// Expired ones are cleared out to make room.
pub const MAX_GRANTS: usize = 4096;
const MAX_FILE: u64 = 64 << 10;
const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use {}: {cause}", display_path(path))]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} is damaged, or of a later VAREK; remove its folder, and issue the grants again", display_path(.0))]
    Damaged(PathBuf),
    #[error("{} must be yours, and writable by nobody else", display_path(.0))]
    Exposed(PathBuf),
    #[error("there are {MAX_GRANTS} grants already; `varek grant revoke --all` clears them")]
    Full,
    #[error("the grant is longer than {} KiB", MAX_FILE >> 10)]
    TooLong,
    #[error(
        "the grant holds a query or what looks like a secret, and would carry it into the stream; for any query, write `?**`"
    )]
    Secret,
}

#[derive(Serialize, Deserialize)]
struct Epoch {
    varek_grants: u32,
    epoch: u64,
}

#[derive(Clone)]
pub struct Store(PathBuf);

/// A grant as it lies in the store. Its signature has not been checked.
#[derive(Serialize)]
pub struct Listed {
    pub grant: Grant,
    pub spent: u64,
    /// By its id, or with its epoch.
    pub revoked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Early,
    Live,
    Expired,
    Spent,
    Revoked,
}

impl Listed {
    pub fn standing(&self) -> Standing {
        let (terms, now) = (&self.grant.terms, now_seconds());
        match () {
            _ if self.revoked => Standing::Revoked,
            _ if self.spent >= terms.uses => Standing::Spent,
            _ if terms.expires <= now => Standing::Expired,
            _ if terms.not_before > now => Standing::Early,
            _ => Standing::Live,
        }
    }
}

/// Why no grant was spent: each grant's id, with the checks that it failed. The nearest come first.
pub(crate) type Misses = Vec<(String, Vec<Check>)>;

pub(crate) type Seen = HashMap<String, Grant>;

/// The store while this process has it to itself.
struct Locked<'a> {
    path: &'a Path,
    folder: File,
}

impl Store {
    pub fn within(state_dir: &Path) -> Self {
        Self(state_dir.join("grants"))
    }

    /// Gives the terms their id and epoch, signs them and keeps them.
    pub fn issue(&self, mut terms: Terms, key: &SigningKey) -> Result<Grant, StoreError> {
        if terms.holds_secret() {
            return Err(StoreError::Secret);
        }
        let store = self.create()?;
        if store.ids()?.len() >= MAX_GRANTS && store.sweep()? >= MAX_GRANTS {
            return Err(StoreError::Full);
        }
        (terms.id, terms.epoch) = (hex::encode(random::<8>()), store.epoch()?);
        let grant = terms.sign(key);
        let text = to_json(&grant) + "\n";
        if text.len() as u64 > MAX_FILE {
            return Err(StoreError::TooLong);
        }
        // The ledger comes first, so that a grant without one can only mean damage.
        store.put(&format!("{}.spent", grant.terms.id), "")?;
        store.put(&format!("{}.grant", grant.terms.id), &text)?;
        Ok(grant)
    }

    /// Oldest first.
    pub fn list(&self) -> Result<Vec<Listed>, StoreError> {
        let Some(store) = self.lock()? else { return Ok(Vec::new()) };
        let (epoch, mut all) = (store.epoch()?, store.read_all()?);
        all.iter_mut().for_each(|listed| listed.revoked |= listed.grant.terms.epoch != epoch);
        all.sort_by(|a, b| {
            (a.grant.terms.not_before, &a.grant.terms.id).cmp(&(b.grant.terms.not_before, &b.grant.terms.id))
        });
        Ok(all)
    }

    /// Returns whether there is such a grant.
    pub fn revoke(&self, id: &str) -> Result<bool, StoreError> {
        match self.lock()? {
            Some(store) if store.ids()?.iter().any(|known| known == id) => {
                store.put(&format!("{id}.revoked"), "").map(|()| true)
            }
            _ => Ok(false),
        }
    }

    /// Begins a new epoch, in which no earlier grant holds, and returns its number.
    pub fn revoke_all(&self) -> Result<u64, StoreError> {
        let store = self.create()?;
        let epoch = store.epoch()?.saturating_add(1);
        store.set_epoch(epoch).map(|()| epoch)
    }

    /// Finds a grant that passes every check, and has its use on disk before it returns. The store supplies the
    /// facts that are its own, and the time. `seen` spares reading again the grants that are for other objects.
    pub(crate) fn spend(
        &self,
        facts: Facts,
        seen: &mut Seen,
    ) -> Result<Result<Approval, Misses>, StoreError> {
        let Some(store) = self.lock()? else { return Ok(Err(Misses::new())) };
        let (epoch, mut fitting) = (store.epoch()?, Vec::new());
        let (mut misses, mut elsewhere) = (Misses::new(), Misses::new());
        let mut earlier = std::mem::take(seen);
        for id in store.ids()? {
            let grant = earlier.remove(&id).map_or_else(|| store.read(&id).map(|it| it.grant), Ok)?;
            if grant.passes(Check::Resource, &facts) {
                fitting.push(store.read(&id)?);
            } else if grant.passes(Check::Effect, &facts) {
                elsewhere.push((id.clone(), vec![Check::Resource]));
            }
            seen.insert(id, grant);
        }
        fitting.sort_by_key(|listed| listed.grant.terms.expires);
        for Listed { grant, spent, revoked } in fitting {
            let facts = Facts { now_ns: now_ns(), epoch, is_revoked: revoked, spent, ..facts };
            let failed = grant.failed_checks(&facts);
            if !failed.is_empty() {
                misses.push((grant.terms.id, failed));
                continue;
            }
            let ledger = store.path.join(format!("{}.spent", grant.terms.id));
            let mark = |mut file: File| file.write_all(b"+").and_then(|()| file.sync_data());
            File::options().append(true).open(&ledger).and_then(mark).map_err(at(&ledger))?;
            let version = grant.terms.version.as_ref().and(facts.version).map(Into::into);
            let by = By::Grant { grant: grant.into(), checks: Check::ALL.into(), epoch, version };
            return Ok(Ok(Approval { by, turn: spent + 1, at_ns: facts.now_ns }));
        }
        misses.sort_by_key(|(_, failed)| failed.len());
        misses.append(&mut elsewhere);
        Ok(Err(misses))
    }

    fn create(&self) -> Result<Locked<'_>, StoreError> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.0).map_err(at(&self.0))?;
        let store = self.lock()?.ok_or_else(|| StoreError::Damaged(self.0.clone()))?;
        let epoch = store.epoch()?;
        store.set_epoch(epoch).map(|()| store)
    }

    /// `None` if no grant was ever issued.
    fn lock(&self) -> Result<Option<Locked<'_>>, StoreError> {
        let folder = match open(&self.0, libc::O_DIRECTORY) {
            Err(error) if error.kind() == ErrorKind::NotFound && !self.0.is_symlink() => return Ok(None),
            opened => opened.map_err(at(&self.0))?,
        };
        let status = folder.metadata().map_err(at(&self.0))?;
        // Whoever can write here can take uses and revocations back.
        if status.uid() != nix::unistd::geteuid().as_raw() || status.mode() & 0o022 != 0 {
            return Err(StoreError::Exposed(self.0.clone()));
        }
        folder.lock().map_err(at(&self.0))?;
        Ok(Some(Locked { path: &self.0, folder }))
    }
}

impl Locked<'_> {
    fn epoch(&self) -> Result<u64, StoreError> {
        let path = self.path.join("epoch");
        let text = match read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound && self.ids()?.is_empty() => return Ok(0),
            text => text.map_err(at(&path))?,
        };
        match serde_json::from_slice(&text) {
            Ok(Epoch { varek_grants: FORMAT, epoch }) => Ok(epoch),
            _ => Err(StoreError::Damaged(path)),
        }
    }

    fn set_epoch(&self, epoch: u64) -> Result<(), StoreError> {
        self.put("epoch", &(to_json(&Epoch { varek_grants: FORMAT, epoch }) + "\n"))
    }

    fn ids(&self) -> Result<Vec<String>, StoreError> {
        let entries = fs::read_dir(self.path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let id = |entry: fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".grant")?.to_owned());
        Ok(entries.map_err(at(self.path))?.into_iter().filter_map(id).collect())
    }

    fn read(&self, id: &str) -> Result<Listed, StoreError> {
        let [path, ledger, revocation] = self.files_of(id);
        let grant = serde_json::from_slice::<Grant>(&read(&path).map_err(at(&path))?).ok();
        // A copy under another name would come with uses of its own.
        let grant = grant.filter(|grant| grant.terms.id == id).ok_or(StoreError::Damaged(path))?;
        let spent = ledger.metadata().map_err(at(&ledger))?.len();
        Ok(Listed { grant, spent, revoked: revocation.try_exists().map_err(at(&revocation))? })
    }

    fn read_all(&self) -> Result<Vec<Listed>, StoreError> {
        self.ids()?.iter().map(|id| self.read(id)).collect()
    }

    /// Removes the grants that can never hold again, and returns how many are left.
    fn sweep(&self) -> Result<usize, StoreError> {
        let epoch = self.epoch()?;
        for listed in self.read_all()? {
            let terms = &listed.grant.terms;
            if terms.epoch != epoch || !matches!(listed.standing(), Standing::Early | Standing::Live) {
                let [grant, rest @ ..] = self.files_of(&terms.id);
                fs::remove_file(&grant).and_then(|()| self.folder.sync_all()).map_err(at(&grant))?;
                rest.iter().for_each(|path| drop(fs::remove_file(path)));
            }
        }
        Ok(self.ids()?.len())
    }

    fn files_of(&self, id: &str) -> [PathBuf; 3] {
        ["grant", "spent", "revoked"].map(|ending| self.path.join(format!("{id}.{ending}")))
    }

    /// After a crash the file is whole, or as it was.
    fn put(&self, name: &str, text: &str) -> Result<(), StoreError> {
        let (draft, path) = (self.path.join("draft"), self.path.join(name));
        replace_file(&path, &draft, text.as_bytes(), 0o600, Outlasts::PowerCut).map_err(at(&path))
    }
}

/// Never waits, as it would for a FIFO.
fn open(path: &Path, flags: i32) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NONBLOCK | flags).open(path)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    open(path, 0)?.take(MAX_FILE).read_to_end(&mut text).map(|_| text)
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    move |cause| StoreError::Io { path: path.into(), cause }
}
