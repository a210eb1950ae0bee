//! Where VAREK keeps its own files.

use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use nix::unistd::{Uid, User};

use crate::{Config, Error};

pub const SYSTEM_CONFIG_DIR: &str = "/etc/varek";
pub(crate) const SYSTEM_STATE_DIR: &str = "/var/lib/varek";
pub(crate) const SYSTEM_LOG_DIR: &str = "/var/log/varek";
pub const RUNTIME_DIR: &str = "/run/varek";
pub const CEILING_NAME: &str = "ceiling.policy";
/// A run has its own of these.
pub const PRIVATE_FOLDERS: [&str; 2] = ["/tmp", "/dev/shm"];
/// Beneath a home, unless the XDG variables say otherwise.
pub(crate) const USER_STATE_DIR: &str = ".local/state/varek";
pub(crate) const USER_CONFIG_DIR: &str = ".config/varek";
const CONFIG_NAME: &str = "varek.conf";
const KEY_NAME: &str = "log.key";

/// Every path is absolute, except a `policy` that names a built-in pack; none need exist yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Places {
    pub state_dir: PathBuf,
    pub log_dir: PathBuf,
    /// The key that signs streams.
    pub key: PathBuf,
    /// Holds the daemon's socket.
    pub runtime_dir: PathBuf,
    pub anchor: Option<PathBuf>,
    pub run_as: Option<String>,
    /// The policy of a run that names none.
    pub policy: Option<PathBuf>,
    pub packs_dir: PathBuf,
    /// The `varek.conf` that `init` and `policy use` write.
    pub config: PathBuf,
}

impl Places {
    /// `VAREK_STATE_DIR` wins over the configuration, and that over the defaults.
    pub fn discover() -> Result<Self, Error> {
        let moved = variable("VAREK_STATE_DIR")?;
        let mut places = match &moved {
            Some(folder) => Self::beneath(folder, folder),
            None if Uid::effective().is_root() => Self::system(),
            None => Self::beneath(
                &user_folder("XDG_STATE_HOME", USER_STATE_DIR)?,
                &user_folder("XDG_CONFIG_HOME", USER_CONFIG_DIR)?,
            ),
        };
        if moved.is_some() {
            places.runtime_dir = places.state_dir.join("run");
        }
        if let Some(named) = variable("VAREK_CONFIG")? {
            places.config = named;
        } else if !places.config.exists() {
            // The host's choice of policy serves everyone, but its log folder and key are root's.
            let host = Self::system().config;
            let host = if host.exists() { Config::read(&host)? } else { Config::default() };
            places.policy = host.policy;
            places.packs_dir = host.packs_dir.unwrap_or(places.packs_dir);
            return Ok(places);
        }
        let config = Config::read(&places.config)?;
        if moved.is_none() {
            places.log_dir = config.log_dir.unwrap_or(places.log_dir);
            places.key = config.sign_key.unwrap_or(places.key);
        }
        places.packs_dir = config.packs_dir.unwrap_or(places.packs_dir);
        Ok(Self { anchor: config.anchor, run_as: config.run_as, policy: config.policy, ..places })
    }

    fn system() -> Self {
        let config_dir = Path::new(SYSTEM_CONFIG_DIR);
        let defaults = Self::beneath(Path::new(SYSTEM_STATE_DIR), config_dir);
        Self { log_dir: SYSTEM_LOG_DIR.into(), key: config_dir.join(KEY_NAME), ..defaults }
    }

    /// The default layout within two folders, which may be one.
    pub fn beneath(state_dir: &Path, config_dir: &Path) -> Self {
        Self {
            state_dir: state_dir.into(),
            log_dir: state_dir.join("log"),
            key: state_dir.join(KEY_NAME),
            runtime_dir: RUNTIME_DIR.into(),
            packs_dir: config_dir.join("packs"),
            config: config_dir.join(CONFIG_NAME),
            ..Self::default()
        }
    }
}

/// It counts as present unless it is known to be missing: one that cannot be read refuses the run.
pub fn host_ceiling() -> Result<Option<PathBuf>, Error> {
    let file = Path::new(SYSTEM_CONFIG_DIR).join(CEILING_NAME);
    match file.symlink_metadata() {
        Ok(_) => Ok(Some(file)),
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
        Err(cause) => Err(Error::Refused(format!(
            "cannot tell whether this host has a ceiling: {cause}; have root run `chmod 755 {SYSTEM_CONFIG_DIR}`"
        ))),
    }
}

/// Makes a missing folder that everyone can search, whatever the umask. An existing one is left as it is.
pub fn make_open_folder(folder: &Path) -> Result<(), Error> {
    if folder.is_dir() {
        return Ok(());
    }
    fs::create_dir_all(folder)
        .and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o755)))
        .map_err(|cause| Error::file("make", folder, cause))
}

fn variable(name: &str) -> Result<Option<PathBuf>, Error> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(|value| absolute(Path::new(&value))).transpose()
}

pub(crate) fn absolute(path: &Path) -> Result<PathBuf, Error> {
    path::absolute(path).map_err(|cause| Error::file("find", path, cause))
}

fn user_folder(xdg_variable: &str, beneath_home: &str) -> Result<PathBuf, Error> {
    let from = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    if let Some(folder) = from(xdg_variable) {
        return Ok(folder.join("varek"));
    }
    let home = from("HOME").or_else(|| Some(User::from_uid(Uid::effective()).ok()??.dir));
    let homeless = || Error::Refused("this user has no home; set VAREK_STATE_DIR to a private folder".into());
    Ok(home.ok_or_else(homeless)?.join(beneath_home))
}
