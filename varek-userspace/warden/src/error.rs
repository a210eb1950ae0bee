//! Why a run could not start, or had to stop.

use std::io;

use varek_common::run::MAX_INHERITED;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Policy(#[from] varek_policy::Error),
    #[error("{0}")]
    Unmet(String),
    #[error(transparent)]
    NoProgram(#[from] varek_sandbox::NoProgram),
    #[error(transparent)]
    Sandbox(#[from] varek_sandbox::Error),
    #[error(transparent)]
    Mediator(#[from] varek_mediator::Error),
    #[error(transparent)]
    Daemon(#[from] varek_daemon::Error),
    #[error(transparent)]
    Egress(#[from] varek_egress::Error),
    #[error(transparent)]
    Disposable(#[from] varek_disposable::Error),
    #[error(transparent)]
    Evidence(#[from] varek_evidence::Error),
    #[error(
        "`network shared` needs the `bpf` backend, and {0}. Remove that line to use the run's own network"
    )]
    SharedNetwork(String),
    #[error("the command would inherit {0} descriptors, and the hooks can guard {MAX_INHERITED}; close some")]
    TooManyInherited(usize),
    #[error("no live run has that id; `varek runs` lists them")]
    NoSuchRun,
    #[error("several live runs have ids that start like that; give more digits")]
    SeveralRuns,
    #[error("the run was stopped: {0}")]
    Stopped(String),
    #[error("cannot {doing}: {cause}")]
    Io { doing: String, cause: io::Error },
}

impl Error {
    pub(crate) fn during<E: Into<io::Error>>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> Self {
        move |cause| Self::Io { doing: doing.to_string(), cause: cause.into() }
    }

    /// 126 and 127 as a shell gives them, and 125 for any failure of VAREK's own.
    pub fn exit_code(&self) -> u8 {
        if let Self::NoProgram(missing) = self { missing.exit_code() } else { 125 }
    }
}
