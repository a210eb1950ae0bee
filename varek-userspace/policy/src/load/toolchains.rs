//! Rules for what is on PATH.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::Site;
use super::lines::Lines;
use crate::links::resolve;

/// The baseline allows these whole.
const SYSTEM: &[&str] = &["/usr", "/bin", "/sbin", "/opt", "/nix/store", "/snap"];
/// What a toolchain keeps beside its `bin`. Whatever else lies there may be somebody's project.
const BESIDE_BIN: &[&str] = &["lib", "lib64", "libexec", "include", "share", "ssl"];

fn folders(site: &Site) -> impl Iterator<Item = PathBuf> {
    env::split_paths(&site.path)
        .filter(|folder| folder.is_absolute())
        .map(|folder| folder.components().collect())
}

pub(crate) fn on_path(site: &Site) -> Lines {
    let mut lines = Lines::default();
    let mut seen = Vec::new();
    let is_narrow = |folder: &Path| !site.home.starts_with(folder) && !site.workspace.starts_with(folder);
    for folder in folders(site) {
        let is_covered =
            folder.starts_with(&site.workspace) || SYSTEM.iter().any(|top| folder.starts_with(top));
        if is_covered || seen.contains(&folder) || !is_narrow(&resolve(&folder)) {
            continue;
        }
        lines.add_launchable(&folder);
        let root = folder.parent().filter(|root| folder.ends_with("bin") && !site.home.starts_with(root));
        // `~/.local/share` holds keyrings and browser profiles.
        match root.filter(|root| !root.ends_with(".local")) {
            Some(go) if go.join("go.env").is_file() && go.join("pkg/tool").is_dir() && is_narrow(go) => {
                lines.add_launchable(go);
            }
            Some(root) => {
                lines.add("allow path exact", root, "", "readonly");
                let beside = BESIDE_BIN.iter().map(|name| root.join(name));
                beside.filter(|folder| folder.is_dir()).for_each(|folder| lines.add_launchable(&folder));
                if root.join("pyvenv.cfg").is_file() {
                    lines.add("allow path exact", root, "/pyvenv.cfg", "readonly");
                }
            }
            None => {}
        }
        seen.push(folder);
    }
    lines
}

/// A profile's `programs`, wherever PATH finds them.
pub(crate) fn programs(site: &Site, names: &[OsString]) -> Lines {
    let mut lines = Lines::default();
    for name in names {
        if let Some(program) = folders(site).map(|folder| folder.join(name)).find(|file| file.is_file()) {
            lines.add("allow exec", &program, "", "");
            lines.add("allow path exact", &program, "", "readonly");
        }
    }
    lines
}
