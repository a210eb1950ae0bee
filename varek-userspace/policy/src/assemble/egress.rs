//! What names and the proxy add to a run's layers.

use super::{Effective, Request, derive};
use crate::links::Resolver;
use crate::load::lines::Lines;
use crate::load::{Loader, Site, Source};
use crate::syntax::{Document, Import};
use crate::{Error, HostName, Kind, Layer, Network, Role, Rule};

/// For a policy that says nothing of requests, beneath a ceiling that has them inspected.
pub fn allow_all_requests(site: &Site, policy: &mut Document) -> Result<(), Error> {
    let subjects = policy.declared.subagents.iter().filter(|(subagent, _)| subagent.confined);
    let mut text = String::new();
    for subject in subjects.map(|(subagent, _)| format!("for={}", subagent.name)).chain([String::new()]) {
        text += &format!("allow request ** {subject}\nallow mcp ** {subject}\n");
    }
    Loader::new(site).read_lines("uninspected", Lines { text, ..Lines::default() }, policy)
}

/// A shared network has no place for the run's resolver or proxy, so its programs know only the names in `/etc/hosts`.
fn check_shared(policy: &Effective) -> Result<(), Error> {
    const NEED: &str = "need `network private`; remove `network shared`";
    if policy.settings.proxy.is_some() {
        return Err(Error::Refused(format!("proxied ports {NEED}")));
    } else if policy.shadow.is_some() {
        return Err(Error::Refused(format!("host names in a dry run {NEED}")));
    }
    let layers =
        policy.subjects().flat_map(|(_, layers)| &layers.0).filter(|layer| layer.role == Role::Policy);
    let mut allows = layers.flat_map(|layer| &layer.rules).filter(|rule| rule.may_allow());
    match allows.find(|rule| matches!(rule.options.host, Some(HostName::Wildcard { .. }))) {
        Some(rule) => Err(rule.origin.error(format!("wildcards {NEED}, or list the names"))),
        None => Ok(()),
    }
}

/// The rules of a run that uses the resolver.
#[derive(Clone, Debug, Default)]
pub struct Resolving {
    /// They open the keystone.
    no_dns: Vec<Rule>,
    /// They end every other layer, so that the agent can read the files made for it unless a rule denies them.
    pub views: Vec<Rule>,
}

impl Resolving {
    pub fn new(request: &Request, site: &Site, policy: &Effective) -> Result<Self, Error> {
        let settings = &policy.settings;
        if settings.network == Network::Shared {
            check_shared(policy)?;
        }
        let mut document = Document::default();
        let inspects = settings.proxy.as_ref().is_some_and(|proxy| proxy.inspect);
        for name in ["resolver"].into_iter().chain(inspects.then_some("authority")) {
            Loader::new(site).read(&Source::BuiltIn(name), Import::File, &mut document)?;
        }
        derive::derive(&mut document.rules, site, request.uid == 0, None, &mut Resolver::default());
        let (no_dns, views) = document.rules.into_iter().partition(|rule| rule.kind == Kind::Address);
        Ok(Self { no_dns, views })
    }

    pub fn extend(&self, layer: &mut Layer) {
        match layer.role {
            Role::Keystone => drop(layer.rules.splice(..0, self.no_dns.iter().cloned())),
            _ => layer.rules.extend_from_slice(&self.views),
        }
    }
}
