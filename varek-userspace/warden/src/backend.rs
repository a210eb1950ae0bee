//! Choosing a backend.

use std::fs;
use std::time::Duration;

use varek_daemon::{Backend, Client};
use varek_policy::Network;

use crate::Error;

const REFUSAL_KEPT_FOR: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Choice {
    /// `bpf` where it works, and otherwise `notify`.
    #[default]
    Auto,
    Only(Backend),
}

impl Choice {
    pub(crate) fn settle(self, daemon: &Client, network: Network) -> Result<Backend, Error> {
        let why_not = match self {
            Self::Only(Backend::Bpf) => return Ok(daemon.ensure_hooks().map(|()| Backend::Bpf)?),
            Self::Only(Backend::Notify) => "`--backend notify` was given".to_owned(),
            Self::Auto => match try_hooks(daemon) {
                Ok(()) => return Ok(Backend::Bpf),
                Err(varek_daemon::Error::NoBpf(why)) => format!("this host cannot run it: {why}"),
                Err(varek_daemon::Error::NoDaemon) => {
                    "that needs root or a running `varek daemon`".to_owned()
                }
                Err(error) => error.to_string(),
            },
        };
        if network == Network::Shared { Err(Error::SharedNetwork(why_not)) } else { Ok(Backend::Notify) }
    }
}

/// Trying the kernel takes longer than a whole start, so its refusal is remembered: within one boot, and only for a
/// while, since the cause may pass.
fn try_hooks(daemon: &Client) -> Result<(), varek_daemon::Error> {
    match daemon.check_hooks() {
        Err(varek_daemon::Error::NoDaemon) => {}
        answer => return answer,
    }
    let note = daemon.home().runtime_dir().join("no-bpf");
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let heading = format!("{} {boot}", env!("CARGO_PKG_VERSION"));
    let age =
        note.metadata().and_then(|note| note.modified()).ok().and_then(|written| written.elapsed().ok());
    if age.is_some_and(|age| age < REFUSAL_KEPT_FOR)
        && let Some(why) = fs::read_to_string(&note).unwrap_or_default().strip_prefix(&heading)
    {
        return Err(varek_daemon::Error::NoBpf(why.to_owned()));
    }
    daemon.ensure_hooks().inspect_err(|error| {
        if let varek_daemon::Error::NoBpf(why) = error {
            let _ = fs::write(&note, heading + why);
        }
    })
}
