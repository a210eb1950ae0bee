//! The folder that carries an order to its container's warden, and holds what the container is shown.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use varek_daemon::Home;
pub use varek_policy::{CEILING_NAME as CEILING, SYSTEM_CONFIG_DIR as NODE_CONFIG};
use varek_policy::{PACK_ENDINGS, Places, Texts};

use super::Order;
use super::config::unfit;
use crate::Error;

/// Where the container has the texts of its policy. Its warden reads them from the stage, and the keystone shuts them.
pub const POLICIES: &str = "/.varek";

const VERSION: u32 = 1;
const ORDER: &str = "order.json";
/// A runtime builds a container soon after it is prepared, or never.
const KEPT_FOR: Duration = Duration::from_secs(600);
/// For the waiting stages of one Kubernetes namespace, or of none. They are in memory that the runtime needs too.
const MAX_WAITING_BYTES: u64 = 64 << 20;
/// What a stage is taken to cost besides its order's texts.
const STAGE_BYTES: u64 = 64 << 10;

/// Dropping it removes the folder.
pub struct Stage {
    folder: PathBuf,
    /// Keeps the folder from being swept away.
    _lock: File,
}

impl Stage {
    pub fn create(places: &Places, order: &Order) -> Result<Self, Error> {
        let all = Home::new(&places.runtime_dir).containers_dir();
        let create = || {
            fs::create_dir_all(&places.runtime_dir)?;
            fs::DirBuilder::new().recursive(true).mode(0o700).create(&all)?;
            sweep(&all);
            let owner =
                varek_policy::sha256_hex(order.labels.get("namespace").map_or(&[][..], String::as_bytes));
            if waiting_bytes(&all, &owner[..16]) > MAX_WAITING_BYTES {
                return Err(io::Error::other(
                    "too many containers were prepared and never started; try again later",
                ));
            }
            let stage = Self::hold(
                tempfile::Builder::new().prefix(&owner[..16]).rand_bytes(20).tempdir_in(&all)?.keep(),
            )?;
            [stage.bare_root(), stage.policies(), stage.generated()]
                .iter()
                .try_for_each(|it| make_open(it, None))?;
            order
                .policy
                .iter()
                .try_for_each(|text| make_open(&stage.policies().join("policy"), Some(text.as_bytes())))?;
            stage.copy_node_policies(places)?;
            fs::write(stage.folder.join(ORDER), serde_json::to_vec(&(VERSION, order))?)?;
            Ok::<_, io::Error>(stage)
        };
        create().map_err(Error::during(format_args!("stage the container's policy in {}", all.display())))
    }

    /// An order serves one container.
    pub fn take(folder: &Path, places: &Places) -> Result<(Self, Order), Error> {
        let spent =
            || Error::Unmet("this container's preparation is used up or too old; prepare it again".into());
        let is_ours = folder.parent() == Some(&Home::new(&places.runtime_dir).containers_dir());
        if !is_ours || folder.file_name().is_none() || !Self::is_waiting(folder) {
            return Err(spent());
        }
        let stage = Self::hold(folder.into()).map_err(|_| spent())?;
        let text = fs::read(folder.join(ORDER)).map_err(|_| spent())?;
        let Ok((VERSION, order)) = serde_json::from_slice(&text) else {
            return Err(Error::Unmet("another version of VAREK prepared this container".into()));
        };
        // Whoever staged it may have had another view of the node.
        fs::remove_file(folder.join(ORDER))
            .and_then(|()| stage.copy_node_policies(places))
            .map_err(Error::during("copy the node's ceiling and packs"))?;
        Ok((stage, order))
    }

    pub fn is_waiting(folder: &Path) -> bool {
        folder.join(ORDER).exists()
    }

    /// A root folder that holds nothing but [`POLICIES`].
    pub fn bare_root(&self) -> PathBuf {
        self.folder.join("root")
    }

    pub fn policies(&self) -> PathBuf {
        self.bare_root().join(&POLICIES[1..])
    }

    pub fn generated(&self) -> PathBuf {
        self.folder.join("generated")
    }

    /// What is staged, by the names that it has in the container.
    pub fn texts(&self, names: &Names) -> io::Result<Texts> {
        let mut texts = BTreeMap::new();
        for (name, _) in &names.0 {
            let staged = self.bare_root().join(name.strip_prefix("/").unwrap_or(name));
            if staged.is_file() {
                texts.insert(name.clone(), fs::read(staged)?);
            }
        }
        Ok(Texts(texts.into()))
    }

    pub fn names(&self) -> io::Result<Names> {
        let (mut found, mut waiting) = (Vec::new(), vec![PathBuf::from(&POLICIES[1..])]);
        while let Some(name) = waiting.pop() {
            let staged = self.bare_root().join(&name);
            if staged.is_dir() {
                for entry in fs::read_dir(&staged)? {
                    waiting.push(name.join(entry?.file_name()));
                }
            }
            found.push((Path::new("/").join(name), inode_of(&staged)?));
        }
        Ok(Names(found))
    }

    /// Gives a text a file, for what reads only those.
    pub fn file(&self, name: &str, text: &str) -> Result<PathBuf, Error> {
        let path = self.folder.join(name);
        fs::write(&path, text).map(|()| path).map_err(Error::during(format_args!("stage the {name}")))
    }

    /// Leaves the folder for a warden.
    pub fn keep(mut self) -> PathBuf {
        std::mem::take(&mut self.folder)
    }

    fn hold(folder: PathBuf) -> io::Result<Self> {
        let lock = File::open(&folder)?;
        lock.try_lock()?;
        Ok(Self { folder, _lock: lock })
    }

    /// The ceiling, what it may include from beside it, and the packs.
    fn copy_node_policies(&self, places: &Places) -> io::Result<()> {
        for (from, to) in [(Path::new(NODE_CONFIG), "node"), (&places.packs_dir, "packs")] {
            let to = self.policies().join(to);
            let _ = fs::remove_dir_all(&to);
            make_open(&to, None)?;
            let entries = match fs::read_dir(from) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let name = entry?.file_name();
                if PACK_ENDINGS.iter().any(|ending| name.as_encoded_bytes().ends_with(ending.as_bytes())) {
                    let text = varek_policy::read_text(&from.join(&name)).map_err(io::Error::other)?;
                    make_open(&to.join(name), Some(&text))?;
                }
            }
        }
        Ok(())
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Each staged file and folder, by its name in the container.
pub struct Names(Vec<(PathBuf, (u64, u64))>);

impl Names {
    /// Call this beneath the container's root. The keystone shuts these names, so no link or mount may stand for them.
    pub fn ensure_in_sight(&self) -> Result<(), Error> {
        match self.0.iter().find(|(name, staged)| inode_of(name).ok() != Some(*staged)) {
            Some((name, _)) => Err(unfit(format_args!("have nothing of its own at {}", name.display()))),
            None => Ok(()),
        }
    }
}

fn inode_of(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|found| (found.dev(), found.ino()))
}

/// Makes a file, or else a folder, that the container's user can read whatever the umask.
fn make_open(path: &Path, text: Option<&[u8]>) -> io::Result<()> {
    text.map_or_else(|| fs::create_dir(path), |text| fs::write(path, text))?;
    fs::set_permissions(path, Permissions::from_mode(if text.is_some() { 0o644 } else { 0o755 }))
}

fn waiting_bytes(all: &Path, owner: &str) -> u64 {
    let stages = fs::read_dir(all).into_iter().flatten().flatten();
    let owned = stages.filter(|stage| stage.file_name().as_encoded_bytes().starts_with(owner.as_bytes()));
    owned
        .flat_map(|stage| stage.path().join(ORDER).metadata())
        .map(|order| 2 * order.len() + STAGE_BYTES)
        .sum()
}

/// Removes what killed wardens have left, and what was staged for containers that never came.
fn sweep(all: &Path) {
    let is_old = |entry: &fs::DirEntry| {
        entry
            .metadata()
            .and_then(|it| it.modified())
            .is_ok_and(|at| at.elapsed().is_ok_and(|age| age > KEPT_FOR))
    };
    for path in fs::read_dir(all).into_iter().flatten().flatten().filter(is_old).map(|entry| entry.path()) {
        match path.file_stem().and_then(|name| name.to_str()?.strip_prefix("warden-")?.split('-').next()) {
            Some(pid) if Path::new("/proc").join(pid).exists() => {}
            Some(_) => drop(fs::remove_file(&path)),
            None => drop(Stage::hold(path)),
        }
    }
}

#[test]
fn one_namespace_cannot_fill_the_node_with_waiting_stages() {
    let folder = tempfile::tempdir().unwrap();
    let places = Places::beneath(folder.path(), folder.path());
    let create = |namespace: &str| {
        let labels = [("namespace".into(), namespace.into())].into();
        let plan = Some("#".repeat(MAX_WAITING_BYTES as usize / 4));
        Stage::create(&places, &Order { labels, plan, ..Order::default() })
    };
    let waiting = [create("busy").unwrap(), create("busy").unwrap()];
    assert!(create("busy").err().unwrap().to_string().contains("too many containers"));
    create("quiet").unwrap();
    drop(waiting);
    create("busy").unwrap();
}
