//! The servers that a run reached or started, for CycloneDX.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};
use varek_common::Action;

use super::cyclonedx::properties;
use super::shown;
use crate::audit::subagent;
use crate::{DecisionRecord, Policy};

/// Each fact has the number of the record that first showed it.
#[derive(Default)]
pub struct Servers {
    /// By `name:port`, or by an MCP server's URL.
    remote: BTreeMap<String, BTreeMap<(&'static str, String), u64>>,
    local: BTreeMap<String, (Value, u64)>,
}

impl Servers {
    pub fn add(&mut self, record: &DecisionRecord, policy: &Policy) {
        let started = record.launches.as_deref().and_then(subagent);
        for declared in policy.settings.subagents.iter().filter(|declared| Some(&*declared.name) == started) {
            let (name, Some(server)) = (&declared.name, &declared.server) else { continue };
            let mut component = json!({
                "type": "application",
                "bom-ref": format!("mcp-server:{name}"),
                "name": name,
                "description": "A local MCP server, confined to its own rules.",
                "properties": properties([("mcp.path", shown(server.path.as_os_str().as_encoded_bytes()))]),
            });
            if let Some(digest) = &server.sha256 {
                component["hashes"] = json!([{ "alg": "SHA-256", "content": digest }]);
            }
            self.local.entry(name.clone()).or_insert((component, record.seq));
        }
        if !record.action.starts_with("net.") {
            return;
        }
        let object = shown(record.named().as_deref().unwrap_or(record.object()));
        let (name, fact) = match (record.known_action(), object.split_once('#')) {
            (Some(Action::Mcp), Some((url, call))) => {
                (url, ("mcp.call", call.replace('#', " ").trim_end().into()))
            }
            (Some(Action::Request), _) => {
                (object.split('/').nth(2).unwrap_or_default(), ("action", record.action.to_string()))
            }
            (action, _) if action == Some(Action::Proxy) || !record.names.is_empty() => {
                (&*object, ("action", record.action.to_string()))
            }
            _ => return,
        };
        let facts = self.remote.entry(name.into()).or_default();
        for fact in [fact].into_iter().chain(record.credential.clone().map(|name| ("credential", name))) {
            facts.entry(fact).or_insert(record.seq);
        }
    }

    pub fn components(&self, signed_records: u64) -> impl Iterator<Item = Value> {
        self.local
            .values()
            .filter(move |(_, seq)| *seq < signed_records)
            .map(|(component, _)| component.clone())
    }

    pub fn services(&self, signed_records: u64) -> Vec<Value> {
        let service = |(name, facts): (&String, &BTreeMap<(&'static str, String), u64>)| {
            let signed = facts.iter().filter(|(_, seq)| **seq < signed_records);
            let facts: BTreeSet<_> = signed.map(|(fact, _)| fact.clone()).collect();
            let mut service = json!({ "bom-ref": format!("service:{name}"), "name": name });
            if name.contains("://") {
                service["endpoints"] = json!([name]);
            }
            (!facts.is_empty()).then(|| {
                service["properties"] = properties(facts);
                service
            })
        };
        self.remote.iter().filter_map(service).collect()
    }
}
