//! The warden's end of the egress process, which resolves a run's names and proxies its traffic.

mod fitness;
mod link;
mod records;
mod view;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use varek_egress::{Config, Egress, Events, Ready, Subject};
use varek_policy::{Effective, Layers, Network};
use varek_sandbox::{Paused, Spec};

pub use self::fitness::{beyond_the_hooks, reload_obstacle};
pub use self::link::Link;
use crate::scribe::Scribe;
use crate::{Error, Request};

/// An egress process that holds its credentials, and has yet to meet its run.
pub struct Started {
    process: Egress,
    ready: Ready,
    events: Events,
}

impl Started {
    /// `None` if the policy has no use for one. It starts no thread.
    pub fn for_run(request: &Request) -> Result<Option<Self>, Error> {
        let policy = &request.policy;
        // Even with nowhere to go, a credential's variables must get its placeholder.
        if !policy.needs_egress() && policy.settings.credentials.is_empty() {
            return Ok(None);
        } else if policy.settings.network == Network::Shared {
            return Err(Error::Unmet("credentials need `network private`; remove `network shared`".into()));
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("varek").arg("egress");
        let (settings, options) = (policy.settings.clone(), request.egress.clone());
        let (process, ready, events) =
            Egress::start(command, Config { subjects: subjects(policy), settings, options })?;
        fitness::ensure_shut(policy, &ready).map_err(Error::Unmet)?;
        Ok(Some(Self { process, ready, events }))
    }

    /// Adds the files, variables and sockets through which the run's programs find it.
    pub fn furnish(&self, spec: &mut Spec) {
        view::furnish(spec, &self.ready);
    }

    /// Gives it the run's sockets, and records what it reports from now on.
    pub fn link(
        self,
        paused: &mut Paused,
        policy: &Effective,
        scribe: &Arc<Scribe>,
    ) -> Result<Arc<Link>, Error> {
        let sockets = paused.take_egress_sockets().ok_or(nix::Error::ENOTSOCK);
        Link::new(self, sockets.map_err(Error::during("take the run's sockets"))?, policy, scribe.clone())
    }
}

fn subjects(policy: &Effective) -> Vec<Subject> {
    let subject = |(_, layers): (_, &Arc<Layers>)| match &policy.shadow {
        Some(shadow) => Subject { layers: Layers::clone(shadow), enforced: Some(Layers::clone(layers)) },
        None => Subject { layers: Layers::clone(layers), enforced: None },
    };
    policy.subjects().map(subject).collect()
}
