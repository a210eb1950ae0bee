//! What can go wrong with evidence.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::{Place, display_path};

/// Cloneable, because a stream repeats its first failure for every later call.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {doing} {}: {cause}", display_path(path))]
    Io { doing: &'static str, path: PathBuf, cause: Arc<io::Error> },
    #[error("the disk that holds {} is full, so calls cannot be recorded; free some space", display_path(.0))]
    DiskFull(PathBuf),
    #[error(
        "this run's evidence has reached its quota of {0} bytes; raise the quota, or put `record refusals` in the policy"
    )]
    Quota(u64),
    #[error("{} {problem}", display_path(path))]
    File { path: PathBuf, problem: &'static str },
    #[error("{place}: {problem}")]
    Record { place: Place, problem: String },
    #[error("the stream cannot take this: {0}")]
    Misuse(&'static str),
}

impl Error {
    pub(crate) fn file(path: &Path, problem: &'static str) -> Self {
        Self::File { path: path.into(), problem }
    }
}

pub(crate) trait Doing<T> {
    /// Names the step and the file that failed.
    fn doing(self, doing: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, doing: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(Into::into).map_err(|cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Error::DiskFull(path.into()),
            _ => Error::Io { doing, path: path.into(), cause: Arc::new(cause) },
        })
    }
}
