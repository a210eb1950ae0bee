//! Why a change could not be kept, read or applied. Every path in a message is safe to print.

use std::io;
use std::path::{Path, PathBuf};

use varek_evidence::display_path;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no disposable run yet; start one with `varek run --disposable`")]
    NoRuns,
    #[error("no disposable run has worked in this folder; name one, as `varek diff --list` shows them")]
    NoneHere,
    #[error("no disposable run has that id; `varek diff --list` lists them")]
    NoSuchRun,
    #[error("several disposable runs have ids that start like that; give more digits")]
    SeveralRuns,
    #[error("run {0} is still live, or another command is working on its change; wait for that to end")]
    Busy(String),
    #[error("the change of run {0} has already been {1}; `varek diff --list` lists the others")]
    Closed(String, &'static str),
    #[error(
        "run {0} is half applied; `varek apply {0}` finishes that, and `varek apply --undo {0}` undoes it"
    )]
    HalfApplied(String),
    #[error("no apply of run {0} was interrupted, so there is nothing to undo")]
    NothingToUndo(String),
    #[error(
        "run {0} was a dry run, so its change was not held to the policy; review `varek diff --patch {0}`"
    )]
    DryRun(String),
    #[error("nothing was applied, because the original has changed since the run saw it:{}", listed(.0))]
    Conflicts(Vec<PathBuf>),
    #[error("{cause}; nothing was applied")]
    RolledBack { cause: Box<Error> },
    #[error(
        "{cause}. The change is half applied: put that right, then `varek apply` or `varek apply --undo`"
    )]
    Stuck { cause: Box<Error> },
    #[error(
        "{} has been removed, with the files that it held; if you cannot restore it, use `varek discard`",
        display_path(.0)
    )]
    StageLost(PathBuf),
    #[error(
        "the change has a name of over 4096 bytes, beneath {}; shorten it with `varek run --resume`",
        display_path(.0)
    )]
    TooDeep(PathBuf),
    #[error("{} has changed meanwhile", display_path(.0))]
    Changed(PathBuf),
    #[error("{} is a device, which is never applied; remove it with `varek run --resume`", display_path(.0))]
    Device(PathBuf),
    #[error("{} is over {mib} MiB, too large for a patch; use `varek apply`", display_path(path))]
    TooLarge { path: PathBuf, mib: u64 },
    #[error(
        "{} cannot hold a copy-on-write view, having no extended attributes; set VAREK_STATE_DIR to a folder on ext4, \
         XFS or Btrfs",
        display_path(.0)
    )]
    NoAttributes(PathBuf),
    #[error(
        "{} has format {found}, and this varek reads {}; use the varek that wrote it",
        display_path(file),
        crate::FORMAT
    )]
    Format { file: PathBuf, found: u32 },
    #[error("cannot {doing} {}: {cause}", display_path(path))]
    Io { doing: &'static str, path: PathBuf, cause: io::Error },
}

impl Error {
    /// Whether the request was sound, and the answer is no.
    pub fn is_refusal(&self) -> bool {
        use Error::*;
        matches!(
            self,
            Busy(_)
                | HalfApplied(_)
                | DryRun(_)
                | Conflicts(_)
                | Device(_)
                | RolledBack { .. }
                | Stuck { .. }
        )
    }

    pub(crate) fn is_kind(&self, kind: io::ErrorKind) -> bool {
        matches!(self, Self::Io { cause, .. } if cause.kind() == kind)
    }
}

fn listed(paths: &[PathBuf]) -> String {
    const SHOWN: usize = 10;
    let mut text: String =
        paths.iter().take(SHOWN).map(|path| format!("\n  {}", display_path(path))).collect();
    if paths.len() > SHOWN {
        text += &format!("\n  and {} more", paths.len() - SHOWN);
    }
    text + "\n`varek diff --patch` exports the rest of the change"
}

pub(crate) trait Doing<T> {
    fn doing(self, doing: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, doing: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { doing, path: path.into(), cause: cause.into() })
    }
}
