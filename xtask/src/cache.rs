//! Downloads and other slow results, shared by all of a user's checkouts and safe from `cargo clean`.

use std::env;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub fn root() -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|base| base.is_absolute());
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache")));
    let root = base.context("set HOME or XDG_CACHE_HOME, for the cache")?.join("varek-xtask");
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    Ok(root)
}

/// The folder `name`, which `fill` makes on first use. It appears whole or not at all, and tasks that want
/// it meanwhile wait.
pub fn entry(name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let root = root()?;
    let entry = root.join(name);
    if entry.exists() {
        return Ok(entry);
    }
    let lock = File::create(root.join(format!("{name}.lock")))?;
    lock.lock()?;
    if !entry.exists() {
        eprintln!("xtask: preparing {}", entry.display());
        let partial = root.join(format!("{name}.partial"));
        if partial.exists() {
            fs::remove_dir_all(&partial)?;
        }
        fs::create_dir(&partial)?;
        fill(&partial).with_context(|| format!("cannot prepare {name}"))?;
        fs::rename(&partial, &entry)?;
    }
    Ok(entry)
}

/// A name for an entry that must be made anew when `inputs` change.
pub fn keyed(name: &str, inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{name}-{:016x}", hasher.finish())
}
