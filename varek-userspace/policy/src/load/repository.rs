//! The git repository that the workspace belongs to, found without trusting what an agent could have written.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::fcntl::OFlag;

use super::Site;
use super::lines::Lines;
use crate::links::{as_path, resolve};

/// More than any pointer or config that git itself writes.
const MAX_FILE_BYTES: u64 = 1 << 20;
const RUNS_IT: &str = "write because \"git on the host would run what it names\"";

#[derive(Default)]
pub(crate) struct Repository {
    /// Every `.git` from the workspace up to the one that counts.
    pointers: Vec<PathBuf>,
    /// The top of the workspace's checkout, then the main checkout if that is another.
    checkouts: Vec<PathBuf>,
    /// The folder that holds the objects, config and hooks.
    common: Option<PathBuf>,
}

impl Repository {
    pub fn find(site: &Site) -> Self {
        let mut found = Self::default();
        let owner = fs::metadata(&site.workspace).map(|workspace| workspace.uid()).ok();
        for top in site.workspace.ancestors().take_while(|top| !site.home.starts_with(top)) {
            let pointer = top.join(".git");
            let Ok(kind) = pointer.symlink_metadata() else { continue };
            let is_shared = top.metadata().is_ok_and(|folder| folder.mode() & 0o002 != 0);
            let is_foreign = top != site.workspace && (is_shared || Some(kind.uid()) != owner);
            found.common = match () {
                () if is_foreign => None,
                () if kind.is_dir() => Some(pointer.clone()).filter(|folder| is_git_folder(folder)),
                () if kind.is_file() => linked_from(&pointer),
                () => None,
            };
            found.pointers.push(pointer);
            if let Some(common) = &found.common {
                let main =
                    common.parent().filter(|main| common.ends_with(".git") && !site.home.starts_with(main));
                found.checkouts = [top].into_iter().chain(main).map(Path::to_owned).collect();
                found.checkouts.dedup();
                break;
            }
        }
        found
    }

    /// The checkouts that reach beyond the workspace.
    pub fn checkouts<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = &'a PathBuf> {
        self.checkouts.iter().filter(|top| **top != site.workspace)
    }

    pub fn guards(&self, site: &Site) -> Lines {
        let mut lines = Lines::default();
        for top in self.checkouts(site) {
            lines.add("allow path", top, "/", "lookup");
        }
        // A folder needs no rule: its config keeps it from being emptied, and the rules beneath it from being moved.
        for pointer in
            self.pointers.iter().filter(|path| !path.symlink_metadata().is_ok_and(|kind| kind.is_dir()))
        {
            lines.add("deny path exact", pointer, "", RUNS_IT);
        }
        // A pointer that grants nothing may still lead git into the workspace.
        let led_to = self.pointers.iter().filter_map(|pointer| pointed_at(pointer, b"gitdir:"));
        let unused =
            led_to.chain(self.pointers.iter().filter(|path| path.is_dir()).map(|path| resolve(path)));
        let is_apart =
            |folder: &PathBuf| !self.common.as_ref().is_some_and(|common| folder.starts_with(common));
        for folder in unused.filter(is_apart).chain(self.common.clone()) {
            // A folder that only a pointer vouches for gets denies alone.
            if folder.starts_with(&site.workspace) || self.common.as_ref() == Some(&folder) {
                for samples in ["/hooks/*.sample", "/modules/**/hooks/*.sample"] {
                    lines.add("allow path glob", &folder, samples, "");
                }
            }
            self.guard(&folder, &mut lines);
        }
        lines
    }

    fn guard(&self, git: &Path, lines: &mut Lines) {
        for name in ["/config", "/config.worktree", "/commondir", "/worktrees/*/config.worktree"] {
            lines.add("deny path glob", git, name, RUNS_IT);
        }
        for name in ["/config", "/config.worktree", "/commondir", "/hooks/**"] {
            lines.add("deny path glob", git, &format!("/modules/**{name}"), RUNS_IT);
        }
        lines.add("deny path", git, "/hooks/", RUNS_IT);
        // By name, so that new worktrees can still be made.
        let mut worktrees: Vec<_> =
            fs::read_dir(git.join("worktrees")).into_iter().flatten().flatten().collect();
        worktrees.sort_by_cached_key(fs::DirEntry::file_name);
        for worktree in worktrees.iter().map(fs::DirEntry::path) {
            lines.add("deny path exact", &worktree, "/commondir", RUNS_IT);
            lines.add("deny path exact", &worktree, "/gitdir", RUNS_IT);
        }
        let top = self.checkouts.first().map_or(git, PathBuf::as_path);
        for (key, value) in settings(&git.join("config")) {
            match key.as_str() {
                "core.hookspath" if value != Path::new("/dev/null") => {
                    lines.add("deny path", &resolve(&top.join(value)), "/", RUNS_IT);
                }
                "include.path" | "includeif.path" => {
                    lines.add("deny path exact", &git.join(value), "", RUNS_IT)
                }
                _ => {}
            }
        }
    }

    pub fn grants(&self, site: &Site) -> Lines {
        let mut lines = Lines::default();
        if let Some(common) = self.common.as_ref().filter(|common| !common.starts_with(&site.workspace)) {
            lines.add("allow path exact", common, "", "readonly");
            lines.add("allow path", common, "/", "");
            lines.add("allow exec prefix", common, "/hooks/", "");
        }
        self.checkouts(site).for_each(|top| lines.add_launchable(top));
        lines
    }
}

/// The folder of the workspace's repository that holds its objects, wherever that lies.
pub fn git_folder(request: &crate::Request) -> Result<Option<PathBuf>, crate::Error> {
    Ok(Repository::find(&Site::of(request)?).common)
}

fn is_git_folder(folder: &Path) -> bool {
    folder.join("HEAD").is_file() && folder.join("objects").is_dir()
}

/// The repository of which this `.git` file's folder is a worktree, if the repository says so too.
///
/// `commondir` is not read: whoever forged the two pointers could have forged that as well.
fn linked_from(pointer: &Path) -> Option<PathBuf> {
    let own = pointed_at(pointer, b"gitdir:")?;
    let common = own.parent().filter(|folder| folder.ends_with("worktrees"))?.parent()?;
    (pointed_at(&own.join("gitdir"), b"")? == pointer && is_git_folder(common)).then(|| common.to_owned())
}

fn pointed_at(file: &Path, label: &[u8]) -> Option<PathBuf> {
    let text = small_file(file)?;
    Some(resolve(&file.parent()?.join(as_path(text.strip_prefix(label)?.trim_ascii()))))
}

/// An agent may have left a FIFO or a huge file here.
fn small_file(path: &Path) -> Option<Vec<u8>> {
    path.is_file().then_some(())?;
    let file = fs::File::options().read(true).custom_flags(OFlag::O_NONBLOCK.bits()).open(path).ok()?;
    let mut text = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut text).ok().map(|_| text)
}

/// A git config's settings as `section.key` in lower case, with each value taken for a path.
fn settings(config: &Path) -> Vec<(String, PathBuf)> {
    let text = small_file(config).unwrap_or_default();
    let lower = |name: &[u8]| String::from_utf8_lossy(name.trim_ascii()).to_ascii_lowercase();
    let mut section = String::new();
    let mut found = Vec::new();
    for line in text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii) {
        if let Some(heading) = line.strip_prefix(b"[") {
            section = lower(heading.split(|byte| b" ]".contains(byte)).next().unwrap_or_default());
        } else if let Some(equals) = line.iter().position(|&byte| byte == b'=') {
            let value = match line[equals + 1..].trim_ascii_start() {
                [b'"', quoted @ ..] => quoted.split(|&byte| byte == b'"').next(),
                bare => bare.split(|byte| b"#;".contains(byte)).next().map(<[u8]>::trim_ascii_end),
            };
            let value = value.filter(|value| !value.is_empty());
            found.extend(
                value.map(|value| (format!("{section}.{}", lower(&line[..equals])), as_path(value).into())),
            );
        }
    }
    found
}

/// Git gives up on a config, or an include, that exists and cannot be read.
pub(crate) fn user_settings(site: &Site) -> Lines {
    const MAX_CONFIGS: usize = 32;
    let mut lines = Lines::default();
    let folder = site.home.join(".config/git");
    lines.add("allow path", &folder, "/", "readonly");
    let mut configs = vec![site.home.join(".gitconfig"), folder.join("config")];
    for index in 0..MAX_CONFIGS {
        let Some(config) = configs.get(index).cloned() else { break };
        lines.add("allow path exact", &config, "", "readonly");
        // A dotfiles repository may be the workspace, and its agent must not choose what later runs can read.
        if resolve(&config).starts_with(&site.workspace) {
            continue;
        }
        for (key, value) in settings(&config) {
            let path = value
                .strip_prefix("~")
                .map_or_else(|_| config.with_file_name(&value), |rest| site.home.join(rest));
            let is_fixed = value.has_root() || value.starts_with("~");
            match key.as_str() {
                "include.path" | "includeif.path" => configs.push(path),
                "core.excludesfile" | "core.attributesfile" | "commit.template" => {
                    lines.add("allow path exact", &path, "", "readonly");
                }
                "core.hookspath" if is_fixed && path.is_dir() && !site.home.starts_with(resolve(&path)) => {
                    lines.add_launchable(&path);
                }
                _ => {}
            }
        }
    }
    lines
}
