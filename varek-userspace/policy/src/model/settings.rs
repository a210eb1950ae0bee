//! A policy's directives.

use serde::{Deserialize, Serialize};

use crate::{Credential, McpResource, Proxy, SubAgent, Trust};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub record: Record,
    pub lookups: Lookups,
    pub network: Network,
    #[serde(default)]
    pub limits: Limits,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Proxy>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub credentials: Vec<Credential>,
    /// In the order of their declarations.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub subagents: Vec<SubAgent>,
    /// Only a run that is held to a plan may start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_plan: bool,
    /// Only a run with a verified user may start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub require_user: bool,
    /// A ceiling requires that, so no run may outlive its user's token.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub revoke_at_expiry: bool,
    /// Of each layer that has such lines: the policy's, then the ceilings'.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub trust: Vec<Trust>,
    /// The policy's and the ceilings'.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mcp_resources: Vec<McpResource>,
}

/// What `limit` lines ask for; `None` where there is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Bytes.
    pub memory: Option<u64>,
    /// Thousandths of a core.
    pub cpu: Option<u64>,
    /// Processes and threads alive at once.
    pub pids: Option<u64>,
    /// Milliseconds on the clock.
    pub time: Option<u64>,
    /// Open descriptors in each process.
    pub files: Option<u64>,
    /// Bytes.
    pub output: Option<u64>,
    /// Bytes in the private `/tmp`.
    pub tmp: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    #[default]
    All,
    Refusals,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lookups {
    /// `stat`, `readlink`, watches and attribute reads are decided; `access` and `statfs` pass.
    #[default]
    Decide,
    /// The mediator decides `access` and `statfs` too.
    Strict,
    Pass,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Network {
    #[default]
    Private,
    Shared,
}
