//! Which symbolic links an allow rule may follow: those that no agent could have made.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::links::{as_path, parent};
use crate::load::Site;

/// Folders that hold the system's own links, at any depth, and are no one's workspace.
const SYSTEM_TREES: &[&str] = &[
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/etc",
    "/dev",
    "/proc",
    "/sys",
    "/nix",
    "/snap",
    "/usr/bin",
    "/usr/sbin",
    "/usr/lib",
    "/usr/lib64",
    "/usr/libexec",
    "/usr/share",
    "/usr/include",
    "/usr/local/bin",
    "/usr/local/sbin",
    "/usr/local/lib",
    "/usr/local/share",
];
/// Likewise, but only for their own entries.
const SYSTEM_FOLDERS: &[&str] = &["/usr", "/usr/local", "/var", "/var/lib", "/var/log", "/run", "/opt"];
/// Beneath the home: where installers and dotfile managers put theirs.
const HOME_FOLDERS: &[&str] = &[".cache", ".config", ".config/git", ".local", ".local/bin", ".local/share"];

pub struct Trust<'a> {
    site: &'a Site,
    agent_is_root: bool,
    /// Where the layer allows writing: each start, and whether it covers longer names too.
    writable: FxHashSet<(Vec<u8>, bool)>,
    known: FxHashMap<Vec<u8>, bool>,
}

impl<'a> Trust<'a> {
    pub fn new(site: &'a Site, agent_is_root: bool, writable: FxHashSet<(Vec<u8>, bool)>) -> Self {
        Self { site, agent_is_root, writable, known: FxHashMap::default() }
    }

    pub fn holds(&mut self, link: &[u8]) -> bool {
        if let Some(&known) = self.known.get(link) {
            return known;
        }
        let trusted = self.judge(link);
        self.known.insert(link.to_vec(), trusted);
        trusted
    }

    fn judge(&self, link: &[u8]) -> bool {
        let path = as_path(link);
        let folder = if parent(link).is_empty() { Path::new("/") } else { as_path(parent(link)) };
        let (Ok(own), Ok(around)) = (path.symlink_metadata(), folder.metadata()) else { return false };
        let is_shared = around.mode() & 0o002 != 0;
        if !self.agent_is_root && own.uid() == 0 && around.uid() == 0 && around.mode() & 0o022 == 0 {
            return true;
        }
        // The agent's user could have made it, so only a place that runs are not given will do. The baseline
        // never gives the home, or a folder above it.
        let Site { home, workspace, .. } = self.site;
        let is_settled = home.starts_with(folder)
            || HOME_FOLDERS.iter().any(|name| folder == home.join(name))
            || SYSTEM_FOLDERS.iter().any(|system| folder == Path::new(system))
            || SYSTEM_TREES.iter().any(|system| folder.starts_with(system));
        let in_workspace = path.starts_with(workspace) && !home.starts_with(workspace);
        is_settled && !is_shared && !in_workspace && !path.starts_with("/dev/shm") && !self.is_writable(link)
    }

    /// A start of `/` alone says nothing: every floating glob has it.
    fn is_writable(&self, link: &[u8]) -> bool {
        self.writable.contains(&(link.to_vec(), false))
            || (2..=link.len()).any(|length| self.writable.contains(&(link[..length].to_vec(), true)))
    }
}
