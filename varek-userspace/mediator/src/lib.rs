//! Resolves, decides and performs the calls that the kernel's table does not settle.

mod config;

use std::sync::Arc;

use varek_checker::Checker;
use varek_solver::Solver;

pub use config::{Config, Error, Hooks, Identity, Notes, Recorder};

/// The most calls of one run that can be in progress at once.
pub const MAX_WORKERS: usize = 256;

/// The threads that answer one run's calls.
///
/// One of them traces the agent, so the rest of the process must wait for children by id, never with `waitpid(-1)`.
pub struct Mediator(());

impl Mediator {
    /// Call this while the agent is paused before its first `execve`.
    pub fn start(_config: Config) -> Result<Self, Error> {
        Err(Error::during("start")(std::io::ErrorKind::Unsupported))
    }

    /// Decides later calls under another policy. A call in progress keeps the one it began with.
    pub fn replace(&self, _solver: Arc<Solver>, _checker: Arc<Checker>) {}

    /// Call this after the run. When it returns, every record has been delivered.
    pub fn finish(self) -> Notes {
        Notes::default()
    }
}
