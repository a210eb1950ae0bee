//! Why a run could not start.

use std::ffi::OsString;
use std::fmt::Display;

use serde::{Deserialize, Serialize};
use varek_checker::filter::FilterRejected;

use crate::filter::MAX_OPEN_CLASSES;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Setup(#[from] Failure),
    #[error("the checker rejected the seccomp program: {0}; please report this as a bug")]
    Filter(#[from] FilterRejected),
    #[error(
        "the policy sends {0} classes of open to the mediator, over {MAX_OPEN_CLASSES}; use fewer flag clauses"
    )]
    TooManyOpenClasses(usize),
    #[error("the backstop needs every open and change to go to the mediator; please report this as a bug")]
    UnmediatedFiles,
    #[error("{0:?} holds a NUL byte, which no argument or variable can")]
    Nul(OsString),
    #[error("there is no user {0:?}; give a name or number that `id` knows")]
    UnknownUser(String),
    #[error("only root can run a command as user {0}; use sudo, or leave out `--run-as`")]
    NotRoot(u32),
}

/// A step of the set-up that failed, in whichever process took it.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("cannot {}: {cause}{}", step.wording().0, step.wording().1)]
pub struct Failure {
    pub step: Step,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Account,
    Namespaces,
    UserNamespace,
    PrivateMounts,
    Proc,
    Overlay,
    Terminals,
    Temporary,
    Generated,
    Network,
    Folder,
    Backstop,
    Spawn,
    Privileges,
    Limits,
    Seccomp,
    Signals,
    Descriptors,
    Handover,
}

impl Step {
    /// What was being done, and what to do about it.
    fn wording(self) -> (&'static str, &'static str) {
        const NAMESPACES: &str = "; run as root or allow user namespaces (`varek doctor` says how)";
        const DOCTOR: &str = "; `varek doctor` checks this host";
        match self {
            Self::Account => ("look up the user", "; check that `id` works"),
            Self::Namespaces => ("create the run's namespaces", NAMESPACES),
            Self::UserNamespace => ("map the user into the run", NAMESPACES),
            Self::PrivateMounts => ("make the run's mounts private", NAMESPACES),
            Self::Proc => ("mount the run's /proc", "; in a container, leave /proc unmasked"),
            Self::Overlay => (
                "mount the copy-on-write view",
                "; it needs overlayfs, and VAREK_STATE_DIR on a local file system such as ext4, XFS or Btrfs",
            ),
            Self::Terminals => ("mount the run's /dev/pts", DOCTOR),
            Self::Temporary => ("set up the run's temporary folders", DOCTOR),
            Self::Generated => ("give the run its resolver settings and certificates", DOCTOR),
            Self::Network => ("set up the run's network", DOCTOR),
            Self::Folder => ("enter the working folder", "; start from a folder that exists"),
            Self::Backstop => ("apply Landlock", DOCTOR),
            Self::Spawn => ("create the command's process", "; check the limit on processes and the cgroup"),
            Self::Privileges => ("drop privileges", DOCTOR),
            Self::Limits => ("limit open files", "; check `limit files`"),
            Self::Seccomp => ("install the seccomp filter", "; it cannot nest in another mediating sandbox"),
            Self::Signals => ("set up signals", ""),
            Self::Descriptors => ("set up descriptors", "; check that /proc is mounted, and `ulimit -n`"),
            Self::Handover => ("take over the run", DOCTOR),
        }
    }

    pub(crate) fn failed(self, cause: impl Display) -> Failure {
        Failure { step: self, cause: cause.to_string() }
    }
}

/// Names the step in which an error arose.
pub(crate) trait During<T> {
    fn during(self, step: Step) -> Result<T, Failure>;
}

impl<T, E: Display> During<T> for Result<T, E> {
    fn during(self, step: Step) -> Result<T, Failure> {
        self.map_err(|cause| step.failed(cause))
    }
}
