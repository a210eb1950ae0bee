//! The warden's end of the egress process, which resolves a run's names and proxies its traffic.

mod asks;
mod book;
mod books;
mod denied;
mod fitness;
mod hosts;
mod link;
mod records;
mod view;

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::Arc;

use varek_authority::Office;
use varek_common::run::Ticket;
use varek_egress::{Config, Egress, Events, Ready, Subject};
use varek_policy::{Effective, Layers, Network};
use varek_sandbox::Spec;

use self::asks::Asks;
use self::books::Books;
pub use self::books::Namings;
use self::denied::Denied;
pub use self::fitness::{ensure_shut, reload_obstacle};
pub use self::link::Link;
pub use self::view::point_at_authority;
use crate::kernel::Kernel;
use crate::scribe::Scribe;
use crate::{Error, Request};

/// An egress process that holds its credentials, and has yet to meet its run.
pub struct Started {
    process: Egress,
    ready: Ready,
    events: Events,
    denied: Denied,
}

impl Started {
    /// `None` if the policy has no use for one. It starts no thread.
    pub fn for_run(request: &Request) -> Result<Option<Self>, Error> {
        let policy = &request.policy;
        // Even with nowhere to go, a credential's variables must get its placeholder.
        if !policy.needs_egress() && policy.settings.credentials.is_empty() {
            return Ok(None);
        } else if policy.settings.network == Network::Shared && !policy.settings.credentials.is_empty() {
            return Err(Error::Unmet("credentials need `network private`; remove `network shared`".into()));
        }
        let denied = Denied::new(policy, request.egress.dns_server);
        denied.ensure_answered(None).map_err(Error::Unmet)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("varek").arg("egress");
        let (settings, options) = (policy.settings.clone(), request.egress.clone());
        let (process, ready, events) =
            Egress::start(command, Config { subjects: subjects(policy), settings, options })?;
        fitness::ensure_shut(policy, &ready.secret_files, &ready.trusted_files).map_err(Error::Unmet)?;
        Ok(Some(Self { process, ready, events, denied }))
    }

    /// Adds the files, variables and sockets through which the run's programs find it.
    pub fn furnish(&self, spec: &mut Spec) {
        view::furnish(spec, &self.ready);
    }

    /// Gives it the run's descriptors, and records what it reports from now on. On `bpf` the hooks hear of its names.
    pub fn link(
        self,
        descriptors: Vec<OwnedFd>,
        policy: &Effective,
        scribe: &Arc<Scribe>,
        office: &Arc<Office>,
        hooks: Option<(Arc<Kernel>, Ticket)>,
    ) -> Result<Arc<Link>, Error> {
        let books = hooks.map(|(kernel, ticket)| Books::new(kernel, ticket, scribe.clone())).transpose();
        let books = books.map_err(Error::during("give the hooks the run's names"))?;
        Link::new(self, descriptors, policy, scribe.clone(), books, Asks::new(office.clone(), scribe.clone()))
    }
}

fn subjects(policy: &Effective) -> Vec<Subject> {
    let subject = |(_, layers): (_, &Arc<Layers>)| match &policy.shadow {
        Some(shadow) => Subject { layers: Layers::clone(shadow), enforced: Some(Layers::clone(layers)) },
        None => Subject { layers: Layers::clone(layers), enforced: None },
    };
    policy.subjects().map(subject).collect()
}
