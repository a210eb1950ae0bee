//! How streams are named on disk. The newest segment is `NAME`; closed ones are `NAME.1.gz`, `NAME.2.gz`...

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::O_NONBLOCK;

use crate::error::{Doing, Error};

pub(crate) const PREFIX: &str = "verdicts-";
pub(crate) const SUFFIX: &str = ".log";
pub(crate) const COMPRESSED: &str = ".gz";

/// Names sort by start time.
pub(crate) fn stream_name(start_ns: u64, run: &str) -> String {
    let time = utc(start_ns).replace(['-', ':', 'Z'], "");
    format!("{PREFIX}{time}.{:06}Z-{run}{SUFFIX}", start_ns / 1000 % 1_000_000)
}

/// The run that a stream in the log folder is named after.
pub(crate) fn run_in_name(path: &Path) -> Option<&str> {
    let run = path.file_name()?.to_str()?.strip_suffix(SUFFIX)?.rsplit_once("Z-")?.1;
    (run.len() == 32).then_some(run)
}

/// The streams in a log folder, newest first.
pub(crate) fn streams_in(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.doing("list the log folder", folder)?,
    };
    let mut names: Vec<String> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .filter(|name| name.starts_with(PREFIX) && name.ends_with(SUFFIX))
        .collect();
    names.sort_unstable();
    Ok(names.iter().rev().map(|name| folder.join(name)).collect())
}

pub(crate) fn segment_path(stream: &Path, number: u32) -> PathBuf {
    with_suffix(stream, &format!(".{number}"))
}

pub(crate) fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

/// Whether a warden is writing the stream. It holds a lock, which dies with it.
pub fn is_live(stream: &Path) -> bool {
    let Ok(file) = File::options().read(true).custom_flags(O_NONBLOCK).open(stream) else { return false };
    // A segment also loses its lock when the warden moves on to the next, which then has the name.
    let was_rotated =
        || fs::metadata(stream).is_ok_and(|now| file.metadata().is_ok_and(|was| was.ino() != now.ino()));
    is_locked(&file) || was_rotated()
}

pub(crate) fn is_locked(file: &File) -> bool {
    matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock))
}

pub(crate) fn make_folder(folder: &Path) -> Result<(), Error> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder).doing("create the folder", folder)
}

/// Unix time in RFC 3339's form, to the second.
pub fn utc(time_ns: u64) -> String {
    humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + std::time::Duration::from_nanos(time_ns))
        .to_string()
}
