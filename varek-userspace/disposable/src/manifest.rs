//! What the store knows of one disposable workspace.

use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

use crate::record::hex_path;
use crate::tree::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// The first run, then each that resumed it.
    pub runs: Vec<String>,
    pub state: State,
    /// No run wrote before this.
    pub(crate) created: Time,
    /// When its latest run began.
    pub began: SystemTime,
    /// When a run last began or ended.
    pub used: SystemTime,
    #[serde(with = "hex_path")]
    pub workspace: PathBuf,
    /// Each folder that has a view, before those beneath it.
    pub folders: Vec<Folder>,
    /// The agent's user.
    pub uid: u32,
    pub dry_run: bool,
    /// Whether overlayfs keeps its marks in `user.` attributes, or in `trusted.` ones.
    pub user_marks: bool,
    /// Whatever the seal does not cover, no run saw before this.
    pub(crate) unsealed_since: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Folder {
    #[serde(with = "hex_path")]
    pub path: PathBuf,
    pub(crate) inode: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Kept,
    Applied,
    Discarded,
}

impl Manifest {
    /// The start of the latest run's id.
    pub fn name(&self) -> String {
        self.runs.last().map_or("-".into(), |run| run.chars().take(varek_evidence::ID_DIGITS).collect())
    }

    /// The attribute in which overlayfs keeps a mark.
    pub(crate) fn mark(&self, name: &str) -> Vec<u8> {
        format!("{}.overlay.{name}", if self.user_marks { "user" } else { "trusted" }).into()
    }
}

pub(crate) fn now() -> Time {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    (now.as_secs().cast_signed(), now.subsec_nanos().into())
}
