//! Counts of calls, and refusals grouped for people to read.

use std::collections::HashMap;
use std::hash::BuildHasher;

use serde::{Deserialize, Serialize};
use varek_common::{Action, flags};
use varek_policy::{Origin, Role, RuleId, Verdict};

use crate::approval::Effect;
use crate::decision::named;
use crate::redact::{redact, redact_object, redact_rule, redact_str};
use crate::{Decision, DecisionRecord, Policy, Reason, action_named, display_safe};

/// Calls, not records: a folded record counts for all of its repeats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub allowed: u64,
    pub refused: u64,
    /// Refusals that a dry run let through.
    pub not_enforced: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, allowed: bool, enforced: bool, calls: u64) {
        let count = match (allowed, enforced) {
            (false, _) => &mut self.refused,
            (true, true) => &mut self.allowed,
            (true, false) => &mut self.not_enforced,
        };
        *count = count.saturating_add(calls);
    }
}

/// The refusals of one action on one object for one cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The action's name; [`action_named`](crate::action_named) gives the [`Action`].
    pub action: String,
    /// Redacted, but not escaped: show it with [`crate::display_safe`].
    pub object: Vec<u8>,
    /// For an address that a name held, that `name:port`.
    pub named: Option<Vec<u8>>,
    /// The confined sub-agent whose rules decided.
    pub subject: Option<String>,
    /// The first refusal's. The others agree with it on whether they write.
    pub flags: u32,
    pub verdict: Verdict,
    pub reason: String,
    /// What the proxy or the resolver added, where the rules are not the cause. Redacted, but not escaped.
    pub why: Option<String>,
    /// The deciding rule, and its layer.
    pub rule: Option<(Role, Origin)>,
    /// For a stream that does not carry its rules.
    pub policy_line: Option<u32>,
    pub enforced: bool,
    pub count: u64,
}

impl Refusal {
    /// The word that `varek why` takes: `read`, `write`, `exec`, and so on; else the action's name.
    pub fn access(&self) -> &str {
        match action_named(&self.action) {
            Some(Action::Signal) => "signal",
            Some(action) => Effect::of(action, self.flags).name(),
            None => &self.action,
        }
    }

    /// One line, safe to print: the rule and where it stands, or else the reason.
    pub fn cause(&self) -> String {
        let why = self.why.as_ref().map(|why| format!(": {}", display_safe(why)));
        self.rule_or_reason() + &why.unwrap_or_default()
    }

    fn rule_or_reason(&self) -> String {
        let Some((_, rule)) = &self.rule else {
            let reason = match Reason::from_name(&self.reason) {
                Some(Reason::DefaultDenyUnknown) => "no rule allows it".into(),
                Some(Reason::OutsidePlan) => "no step of the plan covers it".into(),
                _ => display_safe(self.reason.replace('_', " ")),
            };
            return self.policy_line.map(|line| format!("line {line}: {reason}")).unwrap_or(reason);
        };
        let line = self.policy_line.map(|line| format!(":{line}")).unwrap_or_default();
        let because = rule.because.as_ref().filter(|because| !rule.text.contains(*because));
        let because = because.map(|because| format!(" (because {because})")).unwrap_or_default();
        let outcome = match Reason::from_name(&self.reason) {
            Some(Reason::ApprovalNeeded) => "; nobody was asked, and no grant holds",
            Some(Reason::ApprovalDenied) => "; the answer was no",
            Some(Reason::ApprovalTimeout) => "; no answer came in time",
            Some(Reason::ApprovalAbandoned) => "; the caller did not wait for an answer",
            Some(Reason::ApprovalLimit) => "; too many calls were waiting already",
            Some(Reason::GrantStoreUnreadable) => "; the grant store is unusable, see `varek grant list`",
            _ => "",
        };
        let cause = format!("{}{line}: {}{because}{outcome}", rule.file, rule.text);
        varek_policy::printable(redact_rule(&cause).as_bytes())
    }
}

/// The sentence of a refusal by the rules only repeats its object and its rule.
fn telling<'a>(why: Option<&'a str>, reason: &str) -> Option<&'a str> {
    let is_plain =
        |reason| matches!(reason, Reason::PolicyMatch | Reason::DefaultDenyUnknown | Reason::OutsidePlan);
    why.filter(|_| !Reason::from_name(reason).is_some_and(is_plain) && !reason.starts_with("approval_"))
}

#[derive(Clone, Debug)]
pub struct Refusals {
    groups: Vec<Refusal>,
    /// By a randomly keyed hash, so that a repeat allocates nothing.
    positions: HashMap<u64, usize>,
    max_groups: usize,
    /// Refused calls that came when there was no room for another group.
    pub ungrouped: u64,
}

/// What the refusals in a group share.
#[derive(Hash)]
struct Key<'a> {
    action: &'a str,
    object: &'a [u8],
    names: &'a [String],
    subject: Option<&'a str>,
    writes: bool,
    verdict: Verdict,
    reason: &'a str,
    why: Option<&'a str>,
    rule: Option<(Role, &'a Origin)>,
    policy_line: Option<u32>,
    enforced: bool,
}

impl Refusals {
    pub fn new(max_groups: usize) -> Self {
        Self { groups: Vec::new(), positions: HashMap::new(), max_groups, ungrouped: 0 }
    }

    /// In the order in which they were first seen.
    pub fn groups(&self) -> &[Refusal] {
        &self.groups
    }

    pub fn most_frequent_first(&self) -> Vec<&Refusal> {
        let mut groups = Vec::from_iter(&self.groups);
        groups.sort_by_key(|group| std::cmp::Reverse(group.count));
        groups
    }

    pub fn total(&self) -> u64 {
        self.groups.iter().fold(self.ungrouped, |total, group| total.saturating_add(group.count))
    }

    /// `policy` is the one in force at the record: [`crate::Reader::policy`]. Allowed records are ignored.
    pub fn add_record(&mut self, record: &DecisionRecord, policy: &Policy) {
        if record.is_refusal() {
            let key = Key {
                action: &record.action,
                object: record.object(),
                names: &record.names,
                subject: policy.name_of(record.subject),
                writes: record.flags & flags::WRITING != 0,
                verdict: record.verdict,
                reason: &record.reason,
                why: telling(record.why.as_deref(), &record.reason),
                rule: origin(policy, record.subject, record.rule, record.enforced),
                policy_line: record.policy_line(),
                enforced: record.enforced,
            };
            self.add(key, record.flags, record.count);
        }
    }

    pub(crate) fn add_decision(&mut self, decision: &Decision, policy: &Policy) {
        let rule = origin(
            policy,
            decision.subject,
            decision.rule.filter(|_| decision.verdict != Verdict::Satisfied),
            decision.enforced,
        );
        let key = Key {
            action: decision.action.name(),
            object: if decision.resolved.is_empty() { decision.target } else { decision.resolved },
            names: decision.candidates,
            subject: policy.name_of(decision.subject),
            writes: decision.flags & flags::WRITING != 0,
            verdict: decision.verdict,
            reason: decision.reason.name(),
            why: telling(decision.traffic.and_then(|it| it.why.as_deref()), decision.reason.name()),
            rule,
            policy_line: rule.map(|(_, origin)| origin.line).filter(|&line| line > 0),
            enforced: decision.enforced,
        };
        self.add(key, decision.flags, 1);
    }

    fn add(&mut self, key: Key, flags: u32, calls: u64) {
        let hash = self.positions.hasher().hash_one(&key);
        if let Some(&position) = self.positions.get(&hash) {
            let count = &mut self.groups[position].count;
            *count = count.saturating_add(calls);
        } else if self.groups.len() < self.max_groups {
            self.positions.insert(hash, self.groups.len());
            self.groups.push(Refusal {
                action: key.action.into(),
                object: redact_object(action_named(key.action).unwrap_or(Action::Open), key.object)
                    .into_owned(),
                named: named(key.object, key.names).map(|named| redact(&named).into_owned()),
                subject: key.subject.map(Into::into),
                flags,
                verdict: key.verdict,
                reason: key.reason.into(),
                why: key.why.map(|why| redact_str(why).into()),
                rule: key.rule.map(|(role, origin)| (role, origin.clone())),
                policy_line: key.policy_line,
                enforced: key.enforced,
                count: calls,
            });
        } else {
            self.ungrouped = self.ungrouped.saturating_add(calls);
        }
    }
}

pub(crate) fn origin(
    policy: &Policy,
    subject: u32,
    rule: Option<RuleId>,
    enforced: bool,
) -> Option<(Role, &Origin)> {
    let (layers, rule) = (policy.layers_of(subject, enforced)?, rule?);
    Some((layers.0.get(rule.layer as usize)?.role, &layers.rule(rule)?.origin))
}
