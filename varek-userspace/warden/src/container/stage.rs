//! The folder that carries an order to its container's warden, and holds what the container is shown.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use varek_daemon::Home;
use varek_policy::{PACK_ENDINGS, Places};

use super::Order;
use crate::Error;

/// Where the container has the texts of its policy, which its warden reads there. Only root can enter.
pub const POLICIES: &str = "/.varek";
pub const NODE_CONFIG: &str = "/etc/varek";
pub const CEILING: &str = "ceiling.policy";

const VERSION: u32 = 1;
const ORDER: &str = "order.json";
/// A runtime builds a container soon after it is prepared, or never.
const KEPT_FOR: Duration = Duration::from_secs(3600);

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
            let stage =
                Self::hold(tempfile::Builder::new().prefix("").rand_bytes(20).tempdir_in(&all)?.keep())?;
            fs::DirBuilder::new().recursive(true).mode(0o700).create(stage.policies())?;
            fs::create_dir(stage.generated())?;
            fs::set_permissions(stage.generated(), Permissions::from_mode(0o755))?;
            order.policy.iter().try_for_each(|text| fs::write(stage.policies().join("policy"), text))?;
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
            fs::create_dir(&to)?;
            let entries = match fs::read_dir(from) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries {
                let name = entry?.file_name();
                if PACK_ENDINGS.iter().any(|ending| name.as_encoded_bytes().ends_with(ending.as_bytes())) {
                    let text = varek_policy::read_text(&from.join(&name)).map_err(io::Error::other)?;
                    fs::write(to.join(name), text)?;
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
