//! What an audit found.

use std::fmt;

use serde::Serialize;

use crate::{Counts, Event, OnBehalfOf};

/// How much stands behind the stream's bytes, from least to most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Integrity {
    #[default]
    None,
    Chain,
    /// Signed by the key that the stream itself names, which anyone could have made.
    KeyNotPinned,
    Signed,
    Anchored,
}

impl fmt::Display for Integrity {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::None => "none",
            Self::Chain => "chain",
            Self::KeyNotPinned => "signed, key not pinned",
            Self::Signed => "signed",
            Self::Anchored => "signed, anchored",
        })
    }
}

impl Serialize for Integrity {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

/// Why the stream's key is trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Pin {
    Given,
    Host,
}

/// Counts up to some point in the stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    pub records: u64,
    pub calls: Counts,
    /// Calls whose verdict was UNKNOWN.
    pub unknown: u64,
    /// Allowed records that the checker decided again.
    pub decided_again: u64,
    /// Allowed records that need no rule, and fit their exemption.
    pub exempt: u64,
    /// Allowed records that could not be decided again, because a secret was removed from them.
    pub redacted: u64,
    /// Allowed records that could not be decided again, for want of the policy.
    pub without_rules: u64,
}

/// Text here is safe to print, except in `on_behalf_of`, `start` and `end`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    /// The first fault, and its place. The audit passed if there is none.
    pub failure: Option<String>,
    pub run: String,
    pub on_behalf_of: OnBehalfOf,
    pub integrity: Integrity,
    pub key: Option<String>,
    pub pinned: Option<Pin>,
    /// Whether the stream has its `run_end`.
    pub complete: bool,
    pub dry_run: bool,
    /// Of the plan that the gate was given, in hex.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub plan_sha256: Option<String>,
    /// Whether the run was held to that plan.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
    /// Up to the last signature, whose hash is `chain`.
    #[serde(flatten)]
    pub tally: Tally,
    pub chain: String,
    /// Records after the last signature, which prove nothing.
    pub unsigned_records: u64,
    /// What a reader should know, though it fails nothing.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub start: Event,
    #[serde(skip)]
    pub end: Option<Event>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.failure.is_none()
    }

    /// The program's name, without its folder. Empty if the stream does not say.
    pub(crate) fn command(&self) -> &str {
        self.start.fields["command"][0].as_str().and_then(|path| path.rsplit('/').next()).unwrap_or_default()
    }
}
