//! What can go wrong in the daemon, or in talking to it.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {doing}: {cause}")]
    Io { doing: String, cause: io::Error },
    #[error(
        "this host cannot run BPF-LSM programs: {0}. Use `--backend notify`, or ask `varek doctor` for the fix"
    )]
    NoBpf(String),
    #[error(
        "no daemon is running, and only root can start one. Start `varek daemon`, or use `--backend notify`"
    )]
    NoDaemon,
    #[error("another daemon is already serving {0}")]
    AlreadyRunning(String),
    /// The daemon's own words.
    #[error("{0}")]
    Refused(String),
}

/// Names the step that failed.
pub(crate) trait Doing<T> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: impl std::fmt::Display) -> Result<T, Error> {
        self.map_err(|cause| Error::Io { doing: what.to_string(), cause: cause.into() })
    }
}
