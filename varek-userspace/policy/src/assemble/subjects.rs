//! Sub-agents and credentials: where they may be declared, and the layers of each subject.

use std::sync::Arc;

use super::Request;
use crate::error::shown;
use crate::load::Site;
use crate::syntax::Document;
use crate::syntax::server::{LAUNCHER, LAUNCHER_FIX, is_launcher};
use crate::{Confined, Error, Layer, Layers, Origin, Role, Settings, resolve};

pub fn check_policy(
    request: &Request,
    site: &Site,
    policy: &Document,
    notices: &mut Vec<String>,
) -> Result<(), Error> {
    if let Some(origin) = first_declaration(policy).filter(|_| request.dry_run) {
        return Err(
            origin.error("a dry run takes no credentials and no sub-agents, since it confines neither")
        );
    }
    for (subagent, origin) in &policy.declared.subagents {
        let Some(real) = subagent.server.as_ref().map(|server| resolve(&server.path)) else { continue };
        if is_launcher(&real) {
            return Err(
                origin.error(format!("this leads to {}, and {LAUNCHER}; {LAUNCHER_FIX}", shown(&real)))
            );
        }
        if real.parent() == Some(&site.workspace) {
            let notice = "nothing beside an MCP server can be written; move it from the top of the workspace";
            notices.push(origin.error(notice).to_string());
        }
    }
    Ok(())
}

pub fn check_ceiling(ceiling: &Document) -> Result<(), Error> {
    let limited = ceiling.rules.iter().find(|rule| rule.options.max_body.is_some()).map(|rule| &rule.origin);
    match first_declaration(ceiling).or(limited) {
        Some(origin) => {
            Err(origin.error("credentials, sub-agents and `max_body` belong in a run's own policy"))
        }
        None => ceiling.check_coherence(),
    }
}

fn first_declaration(document: &Document) -> Option<&Origin> {
    let credentials = document.declared.credentials.iter().map(|(_, origin)| origin);
    credentials.chain(document.declared.subagents.iter().map(|(_, origin)| origin)).next()
}

/// The agent's layers, and each confined sub-agent's.
pub fn divide(layers: Vec<Layer>, settings: &Settings) -> (Arc<Layers>, Vec<Confined>) {
    let of = |subject| {
        let own = |layer: &Layer| {
            if layer.role == Role::Policy { layer.for_subject(subject) } else { layer.clone() }
        };
        Arc::new(Layers(layers.iter().map(own).collect()))
    };
    let names =
        settings.subagents.iter().filter(|subagent| subagent.confined).map(|subagent| &*subagent.name);
    let confined: Vec<_> = names.map(|name| Confined { name: name.into(), layers: of(Some(name)) }).collect();
    (if confined.is_empty() { Arc::new(Layers(layers)) } else { of(None) }, confined)
}
