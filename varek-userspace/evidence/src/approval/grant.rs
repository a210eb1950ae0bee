//! A signed answer to an `ask`, given ahead of time, and the checks that the warden makes and the audit repeats.

use std::path::Path;

use serde::{Deserialize, Serialize};
use varek_common::Action;
use varek_policy::{Layers, Role};

use super::{Asked, Effect};
use crate::redact::{redact_rule, redact_str};
use crate::{PublicKey, SigningKey, sha256_hex, to_json};

pub const GRANT_FORMAT: u32 = 1;
/// The version of a file that does not exist.
pub const ABSENT: &str = "absent";
/// Keeps a grant's signature apart from all else that the key signs.
const DOMAIN: &str = "VAREK-GRANT-1";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub terms: Terms,
    /// Ed25519 over the domain and the terms as compact JSON, in hex.
    pub signature: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Terms {
    pub varek_grant: u32,
    pub id: String,
    /// One of a run's [`Principals`].
    pub principal: String,
    /// The sub-agent that may use it. Without one, only the agent itself may.
    pub subagent: Option<String>,
    pub effect: Effect,
    /// The resolved object. A path that ends in `/` covers what lies beneath it, and a URL in `?**` any query.
    pub resource: String,
    /// The name by which a program is launched, without its folder, and then its exact arguments.
    pub arguments: Option<Vec<String>>,
    /// The folder in or beneath which the run must work.
    pub workspace: Option<String>,
    /// The SHA-256 of the file, or [`ABSENT`].
    pub version: Option<String>,
    /// A [`policy_digest`].
    pub policy: String,
    /// Unix time, in seconds.
    pub not_before: u64,
    pub expires: u64,
    pub epoch: u64,
    pub uses: u64,
    pub issued_by_uid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Signature,
    Principal,
    Effect,
    Resource,
    Version,
    Policy,
    NotBefore,
    Expiry,
    Epoch,
    Revocation,
    Uses,
}

impl Check {
    pub const ALL: [Self; 11] = {
        use Check::*;
        [Signature, Principal, Effect, Resource, Version, Policy, NotBefore, Expiry, Epoch, Revocation, Uses]
    };
}

/// Everything against which a grant is checked.
#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub key: Option<&'a PublicKey>,
    pub principals: &'a Principals,
    /// The sub-agents between the agent and the caller, as `subagent:NAME#N`.
    pub subagents: &'a [String],
    pub calls: &'a [Asked],
    /// As `run_start` has it.
    pub workspace: &'a str,
    pub version: Option<&'a str>,
    pub policy: &'a str,
    pub now_ns: u64,
    pub epoch: u64,
    pub is_revoked: bool,
    /// The uses before this one.
    pub spent: u64,
}

impl Terms {
    pub fn sign(self, key: &SigningKey) -> Grant {
        Grant { signature: hex::encode(key.sign(&self.message())), terms: self }
    }

    /// A grant goes whole into the records of its uses, so it must hold no secret.
    pub fn holds_secret(&self) -> bool {
        let arguments = Vec::from_iter(self.arguments.iter().flatten().map(|text| text.as_bytes().to_vec()));
        let resource = self.before_any_query().unwrap_or(&self.resource).as_bytes();
        *crate::redact_object(if self.is_for_url() { Action::Request } else { Action::Open }, resource)
            != *resource
            || [&self.principal].into_iter().chain(&self.workspace).any(|text| redact_str(text) != *text)
            || crate::redact_argv(&arguments).ne(arguments.iter().map(Vec::as_slice))
    }

    /// For a URL that ends in `?**`, what every object that it covers starts with.
    fn before_any_query(&self) -> Option<&str> {
        self.resource.strip_suffix("**").filter(|start| self.is_for_url() && start.ends_with('?'))
    }

    fn is_for_url(&self) -> bool {
        matches!(self.effect, Effect::Request | Effect::Mcp)
    }

    fn message(&self) -> Vec<u8> {
        [DOMAIN, &to_json(self)].concat().into()
    }

    fn is_for_folder(&self) -> bool {
        self.resource.starts_with('/') && self.resource.ends_with('/')
    }

    /// A tool that replaces a file by removing it first would spend one write on the removal, and lose the file.
    fn has_effect(&self, call: &Asked) -> bool {
        let deletes = matches!(call.action, Action::Unlink | Action::Rmdir);
        match self.effect {
            Effect::Delete => deletes,
            effect => effect.includes(call.effect) && (!deletes || self.is_for_folder()),
        }
    }

    fn names(&self, call: &Asked) -> bool {
        let start = self.before_any_query().or(self.is_for_folder().then_some(&self.resource));
        let covers = |object: Vec<u8>| {
            start.map_or(object == self.resource.as_bytes(), |start| object.starts_with(start.as_bytes()))
        };
        let same_arguments = |wanted: &Vec<String>| {
            // A program such as git or busybox does something else under another name.
            let name = call.arguments.first().and_then(|zeroth| zeroth.rsplit(|&byte| byte == b'/').next());
            let rest = call.arguments.iter().skip(1).map(Vec::as_slice);
            wanted.iter().map(String::as_bytes).eq(name.into_iter().chain(rest))
        };
        call.spellings().any(covers) && self.arguments.as_ref().is_none_or(same_arguments)
    }

    /// A grant is not passed on: one for a sub-agent serves neither its launcher nor what it launches in turn.
    fn is_held_by(&self, facts: &Facts) -> bool {
        let name = |link: &str| Some(link.strip_prefix("subagent:")?.rsplit_once('#')?.0.to_owned());
        facts.principals.0.contains(&self.principal)
            && facts.subagents.last().map(|link| name(link)) == self.subagent.clone().map(Some)
    }
}

impl Grant {
    pub fn passes(&self, check: Check, facts: &Facts) -> bool {
        let (terms, now) = (&self.terms, facts.now_ns / 1_000_000_000);
        let every = |holds: &dyn Fn(&Asked) -> bool| !facts.calls.is_empty() && facts.calls.iter().all(holds);
        match check {
            Check::Signature => {
                let signature = hex::decode(&self.signature).unwrap_or_default();
                terms.varek_grant == GRANT_FORMAT
                    && facts.key.is_some_and(|key| key.verifies(&terms.message(), &signature))
            }
            Check::Principal => terms.is_held_by(facts),
            Check::Effect => every(&|call| terms.has_effect(call)),
            Check::Resource => {
                let is_within = |folder: &String| Path::new(facts.workspace).starts_with(folder);
                terms.workspace.as_ref().is_none_or(is_within) && every(&|call| terms.names(call))
            }
            Check::Version => terms.version.is_none() || terms.version.as_deref() == facts.version,
            Check::Policy => terms.policy == facts.policy,
            Check::NotBefore => terms.not_before <= now,
            Check::Expiry => now < terms.expires,
            Check::Epoch => terms.epoch == facts.epoch,
            Check::Revocation => !facts.is_revoked,
            Check::Uses => facts.spent < terms.uses,
        }
    }

    /// The signature, which is slow to verify, is looked at only if little else is amiss.
    pub fn failed_checks(&self, facts: &Facts) -> Vec<Check> {
        let fails = |check: &Check| !self.passes(*check, facts);
        let [signature, others @ ..] = Check::ALL;
        let mut failed = Vec::from_iter(others.into_iter().filter(fails));
        if failed.iter().all(|check| *check == Check::Version) {
            failed.extend(Some(signature).filter(fails));
        }
        failed
    }
}

/// The names by which a grant can be made out to a run.
#[derive(Clone, Debug, Default)]
pub struct Principals(Vec<String>);

impl Principals {
    /// `user` is a verified token's issuer and subject.
    pub fn new(run: &str, operator_uid: u32, user: Option<(&str, &str)>, spiffe_id: Option<&str>) -> Self {
        let verified =
            [user.map(|(issuer, subject)| format!("user:{issuer}#{subject}")), spiffe_id.map(Into::into)];
        let own = [format!("run:{run}"), format!("uid:{operator_uid}")];
        Self(own.into_iter().chain(verified.into_iter().flatten()).collect())
    }

    /// Whether some run could have this name.
    pub fn is_well_formed(name: &str) -> bool {
        match name.split_once(':') {
            Some(("run", id)) => {
                id.len() == 32 && id.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
            }
            Some(("uid", number)) => number.parse::<u32>().is_ok_and(|uid| uid.to_string() == number),
            Some(("user", rest)) => {
                rest.starts_with("https://") && rest.split_once('#').is_some_and(|it| !it.1.is_empty())
            }
            Some(("spiffe", rest)) => rest.len() > 2 && rest.starts_with("//"),
            _ => false,
        }
    }
}

/// Binds a grant to a policy: its file's digest, and every rule that someone wrote for the run, in an included file,
/// a profile or a `--rule` too. The workspace and the built-in profiles play no part.
pub fn policy_digest(file_sha256: &str, layers: &Layers) -> String {
    let own = layers.0.iter().filter(|layer| layer.role == Role::Policy).flat_map(|layer| &layer.rules);
    let written = own.map(|rule| &rule.origin).filter(|origin| origin.line > 0 && !origin.is_built_in());
    // A stream holds them redacted.
    let lines = [file_sha256.into()].into_iter().chain(written.map(|origin| redact_rule(&origin.text)));
    sha256_hex(Vec::from_iter(lines).join("\n").as_bytes())
}
