//! What a rule says besides which objects it covers.

use serde::{Deserialize, Serialize};

/// None of these changes whether a rule matches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Options {
    /// A name rule's host. `None` in the rule of `use everything`, which covers every name and has no budget.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<HostName>,
    /// An MCP rule's server, as `scheme://host:port/path`. `None` in the rule of `use everything`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// Bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_body: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<CredentialUse>,
    /// `subagent=`: a launch that this rule decides starts that [`crate::SubAgent`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subagent: Option<String>,
    /// `for=`. In every other subject's layers the rule keeps its place, but has no patterns and no other option.
    #[serde(skip_serializing_if = "Option::is_none", rename = "for")]
    pub subject: Option<String>,
    /// The rule was written with `ask`: it is a deny until someone approves the call.
    #[serde(skip_serializing_if = "is_default")]
    pub ask: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HostName {
    Exact(String),
    /// `*.SUFFIX`, with the budgets of an allow.
    Wildcard {
        suffix: String,
        /// New names in one run.
        names: u32,
        /// Upstream lookups in a minute.
        rate: u32,
    },
}

/// `credential=NAME header=H[:SCHEME]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CredentialUse {
    pub name: String,
    /// As written; compare it without case.
    pub header: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheme: Option<String>,
    /// A request whose header does not hold the placeholder goes on as it is, and is not refused.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
    /// A profile's API key, which the rule was not written with.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_profiles: bool,
    /// The caller's further keys for the same provider. Records and plans know them by this one's name.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stand_ins: Vec<Self>,
}

impl CredentialUse {
    pub fn with_stand_ins(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(&self.stand_ins)
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
