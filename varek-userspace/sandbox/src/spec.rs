//! What to run, and how to confine it.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use varek_policy::{Layers, Network, Placement};

use crate::{Egress, Identity, Overlay};

#[derive(Debug)]
pub struct Spec {
    /// Launched as given, unless there are `overlays`; see [`crate::find_program`].
    pub program: PathBuf,
    /// Includes the zeroth.
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    pub cwd: PathBuf,
    pub user: Identity,
    pub network: Network,
    /// Only with a private network.
    pub egress: Option<Egress>,
    /// Files and folders beneath `/tmp` or `/dev/shm` that stay the host's, as `cwd` does. Paths that are
    /// missing or lie elsewhere are ignored, and so are those two folders themselves.
    pub host_tmp: Vec<PathBuf>,
    /// Folders that the run sees through copy-on-write views, each before those beneath it.
    pub overlays: Vec<Overlay>,
    pub placement: Placement,
    /// The rules from which to derive Landlock and `noexec` backstops, when the mediator performs every file call.
    pub backstop: Option<Arc<Layers>>,
    /// The cgroup in which the agent is born. Init stays outside it.
    pub cgroup: Option<OwnedFd>,
    /// Bytes that `/tmp` may hold, and `/dev/shm` likewise.
    pub tmp_size: Option<u64>,
    pub open_files: Option<u64>,
}
