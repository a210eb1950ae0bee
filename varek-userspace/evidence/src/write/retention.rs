//! Removes old streams from the log folder.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::libc::O_NOFOLLOW;

use crate::files::{PREFIX, SUFFIX, is_live};

/// One run in each such period sweeps the folder for all. The others pay one `stat`.
const PERIOD: Duration = Duration::from_secs(60);
const STAMP: &str = ".swept";

/// Ended runs are removed, oldest first, until the folder is within all three limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retention {
    pub age: Duration,
    pub bytes: u64,
    pub runs: usize,
}

impl Default for Retention {
    fn default() -> Self {
        Self { age: Duration::from_secs(30 * 24 * 3600), bytes: 10 << 30, runs: 100_000 }
    }
}

#[derive(Default)]
struct Run {
    files: Vec<PathBuf>,
    bytes: u64,
    last_written: Option<SystemTime>,
}

impl Retention {
    /// Whether the caller should sweep now; if so, others will not for a while.
    pub(crate) fn claim_sweep(folder: &Path) -> bool {
        let stamp = folder.join(STAMP);
        let since =
            fs::symlink_metadata(&stamp).and_then(|stamp| stamp.modified()).map(|time| time.elapsed());
        !matches!(since, Ok(Ok(since)) if since < PERIOD)
            && (File::options().append(true).create(true).mode(0o600).custom_flags(O_NOFOLLOW).open(stamp))
                .and_then(|stamp| stamp.set_modified(SystemTime::now()))
                .is_ok()
    }

    /// Never touches a live run, a run that ended within the last minute, or a file that is not a stream's.
    pub fn sweep(&self, folder: &Path) -> io::Result<()> {
        let mut runs: HashMap<String, Run> = HashMap::new();
        for entry in fs::read_dir(folder)?.flatten() {
            let name = entry.file_name();
            let stem = name
                .to_str()
                .filter(|name| name.starts_with(PREFIX))
                .and_then(|name| name.split_once(SUFFIX));
            let (Some((stem, _)), Ok(found)) = (stem, entry.metadata()) else { continue };
            let run = runs.entry(format!("{stem}{SUFFIX}")).or_default();
            run.files.push(name.into());
            run.bytes += found.blocks() * 512;
            run.last_written = run.last_written.max(found.modified().ok());
        }
        let (mut count, mut bytes) = (runs.len(), runs.values().map(|run| run.bytes).sum::<u64>());
        let mut runs = Vec::from_iter(runs);
        runs.sort_unstable_by_key(|(_, run)| run.last_written);
        for (name, run) in runs {
            let age = run.last_written.and_then(|time| time.elapsed().ok()).unwrap_or_default();
            if age < PERIOD || (age <= self.age && bytes <= self.bytes && count <= self.runs) {
                break;
            }
            if !is_live(&folder.join(name)) {
                // Another sweep may have come first.
                run.files.iter().for_each(|file| drop(fs::remove_file(folder.join(file))));
                (count, bytes) = (count - 1, bytes - run.bytes);
            }
        }
        Ok(())
    }
}
