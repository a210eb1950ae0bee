//! Why a node cannot serve, or a container cannot be carried.

use std::io;
use std::path::Path;

use varek_evidence::display_path;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot set up the Kubernetes client: {0}; run in a pod, or give --api-server and --service-account"
    )]
    Client(String),
    #[error("cannot read the {object}: {why}")]
    Read { object: String, why: String },
    #[error("this container cannot be confined as it is: {0}")]
    Unfit(String),
    #[error("{0}")]
    Refused(String),
    #[error("cannot {doing} {path}: {cause}")]
    File { doing: &'static str, path: String, cause: io::Error },
    #[error("`varek node` does not answer on this node ({0}); see that its pod is running")]
    NodeDown(io::Error),
    #[error(transparent)]
    Warden(#[from] varek_warden::Error),
}

impl Error {
    pub(crate) fn unfit(change: &str) -> Self {
        Self::Unfit(change.into())
    }

    pub(crate) fn file(doing: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { doing, path: display_path(path), cause }
    }
}
