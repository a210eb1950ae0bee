//! Sub-agents, and whose rules are whose.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Layer, Layers, Options, Rule};

/// What `subagent=NAME` or `mcp server NAME` declares.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SubAgent {
    pub name: String,
    /// Held to its `for=` rules alone. If not, it keeps its launcher's.
    pub confined: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<McpServer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct McpServer {
    pub path: PathBuf,
    /// In lowercase hex. It is checked at each launch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
}

/// A confined sub-agent's rules: the keystone, the ceilings, and its `for=` rules.
///
/// In a list of these, the first has the number 1 (a record's `cert_subject`); 0 is the agent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Confined {
    pub name: String,
    pub layers: Arc<Layers>,
}

impl Layer {
    /// The layer as it applies to a confined sub-agent, or with `None` to the agent. Rules keep their numbers.
    pub fn for_subject(&self, subject: Option<&str>) -> Self {
        let keep = |rule: &Rule| {
            if rule.options.subject.as_deref() == subject {
                return rule.clone();
            }
            let options = Options { subject: rule.options.subject.clone(), ..Options::default() };
            Rule { options, ..Rule::new(rule.verb, rule.kind, Vec::new(), rule.origin.clone()) }
        };
        Self { role: self.role, rules: self.rules.iter().map(keep).collect() }
    }
}
