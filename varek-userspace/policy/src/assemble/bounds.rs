//! A run's settings, held within a ceiling's.

use crate::syntax::Document;
use crate::syntax::directive::limit_slots;
use crate::{Lookups, Network, Proxy, Record, Settings, Trust};

impl Document {
    pub fn settings(&self) -> Settings {
        let Self { chosen, declared, .. } = self;
        Settings {
            record: chosen.record.unwrap_or_default(),
            lookups: chosen.lookups.unwrap_or_default(),
            network: chosen.network.unwrap_or_default(),
            limits: chosen.limits,
            proxy: declared.proxy(),
            credentials: declared.credentials.iter().map(|(credential, _)| credential.clone()).collect(),
            subagents: declared.subagents.iter().map(|(subagent, _)| subagent.clone()).collect(),
            require_plan: declared.require_plan,
            require_user: declared.require_user,
            revoke_at_expiry: false,
            trust: Vec::from_iter((declared.trust != Trust::default()).then(|| declared.trust.clone())),
            mcp_resources: declared.mcp_resources.clone(),
        }
    }
}

/// Tightens `run`, and returns the lines of its policy that the ceiling overruled. Where a ceiling says nothing
/// it means the default, since `lookups pass` and the like would switch part of it off.
pub fn bound(run: &mut Settings, mut ceiling: Settings) -> Vec<String> {
    let mut overruled = Vec::new();
    if run.record == Record::Refusals && ceiling.record == Record::All {
        run.record = Record::All;
        overruled.push("record refusals".into());
    }
    if run.lookups == Lookups::Pass && ceiling.lookups != Lookups::Pass {
        run.lookups = Lookups::Decide;
        overruled.push("lookups pass".into());
    }
    if ceiling.lookups == Lookups::Strict {
        run.lookups = Lookups::Strict;
    }
    if run.network == Network::Shared && ceiling.network == Network::Private {
        run.network = Network::Private;
        overruled.push("network shared".into());
    }
    for (name, slot) in limit_slots() {
        let (asked, Some(most)) = (slot(&mut run.limits), *slot(&mut ceiling.limits)) else { continue };
        if asked.is_some_and(|asked| asked > most) {
            overruled.push(format!("limit {name}"));
        }
        *asked = Some(asked.map_or(most, |asked| asked.min(most)));
    }
    run.require_plan |= ceiling.require_plan;
    run.require_user |= ceiling.require_user;
    run.revoke_at_expiry |= ceiling.require_user;
    run.trust.extend(ceiling.trust.into_iter().map(|trust| Trust { is_ceiling: true, ..trust }));
    run.mcp_resources.append(&mut ceiling.mcp_resources);
    match (&mut run.proxy, ceiling.proxy) {
        (Some(own), ceiling) => bound_proxy(own, ceiling.unwrap_or_default(), &mut overruled),
        (own @ None, ceiling) => *own = ceiling,
    }
    overruled
}

/// Whatever the ceiling sends through the proxy, or has inspected, stays so.
fn bound_proxy(own: &mut Proxy, ceiling: Proxy, overruled: &mut Vec<String>) {
    if ceiling.inspect {
        if !own.inspect || !own.only.is_empty() {
            own.passthrough =
                ceiling.passthrough.iter().filter(|name| !own.only.contains(name)).cloned().collect();
        }
        let inspected = own.passthrough.extract_if(.., |name| !ceiling.passthrough.contains(name));
        overruled.extend(inspected.map(|name| format!("proxy passthrough host {name}")));
        (own.inspect, own.only) = (true, Vec::new());
    }
    // No rule decides the connection to an upstream, so a policy's own would lead round the ceiling.
    if own.upstream.is_some() && own.upstream != ceiling.upstream {
        overruled.push("proxy upstream".into());
    }
    own.upstream = ceiling.upstream;
    own.ports.extend(ceiling.ports);
    own.ports.sort_unstable();
    own.ports.dedup();
}
