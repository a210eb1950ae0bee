//! The checks on a stream, one record at a time.

use std::sync::Arc;

use varek_policy::{Layers, Role, Verdict};

use super::allows::{Finding, Rules};
use super::anchor::AnchorCheck;
use super::approvals::Approvals;
use super::context::Context;
use super::exempt::Exemptions;
use super::identity::Identity;
use super::policy_file::PolicyFile;
use super::seals::Seals;
use super::{AuditOptions, Integrity, Report, Tally};
use crate::{
    DecisionRecord, Entry, Error, Event, OnBehalfOf, Policy, Reader, Record, display_safe, to_json, utc,
};

const MAX_NOTES: usize = 32;

pub struct Auditor<'a> {
    options: &'a AuditOptions,
    pub report: Report,
    /// Up to the last record, signed or not.
    tally: Tally,
    seals: Seals,
    anchor: Option<AnchorCheck>,
    policy_file: Option<PolicyFile>,
    policy_file_matched: bool,
    plan_file: Option<PolicyFile>,
    /// The agent's, then each confined sub-agent's. Empty if the rules are not to be had.
    rules: Vec<Rules>,
    context: Context,
    identity: Identity,
    exemptions: Exemptions,
    approvals: Approvals,
    own_format: bool,
    /// The most records between two checkpoints, if the stream must have them.
    spacing: Option<u64>,
    revoked_ns: Option<u64>,
}

impl<'a> Auditor<'a> {
    /// `entry` is the stream's first record, and must then be given to [`Auditor::check`] like any other.
    pub fn new(entry: &Entry, options: &'a AuditOptions) -> Result<Self, Error> {
        let start = match &entry.record {
            Record::Event(event) if event.name == "run_start" => event,
            _ => return Err(entry.place.error("the stream does not begin with `run_start`")),
        };
        let run = start.text("run").filter(|run| run.len() == 32 && hex::decode(run).is_ok());
        let run = run.ok_or_else(|| entry.place.error("the run's id is not 32 hex digits"))?;
        if options.run.as_ref().is_some_and(|wanted| !run.starts_with(wanted)) {
            return Err(entry.place.error(format!("this is the stream of another run, {run}")));
        }
        let seals = Seals::new(start, options).map_err(|problem| entry.place.error(problem))?;
        let anchor =
            options.anchor.as_ref().map(|path| AnchorCheck::open(path, run, options.max_anchor_delay));
        let checkpointed = seals.key.is_some() || start.fields["anchored"] == true;
        Ok(Self {
            options,
            report: Report {
                run: run.into(),
                key: seals.key.map(|key| key.to_string()),
                pinned: seals.pinned,
                on_behalf_of: OnBehalfOf::of(start),
                start: start.clone(),
                ..Report::default()
            },
            tally: Tally::default(),
            approvals: Approvals::new(start, seals.key),
            seals,
            anchor: anchor.transpose()?,
            policy_file: options.policy.as_deref().map(PolicyFile::read).transpose()?,
            policy_file_matched: false,
            plan_file: options.plan.as_deref().map(PolicyFile::read).transpose()?,
            rules: Vec::new(),
            context: Context::default(),
            identity: Identity::new(start),
            exemptions: Exemptions::new(start, entry.policy),
            own_format: start.fields.get("varek_format").is_some(),
            spacing: checkpointed.then(|| start.number("checkpoint_every").unwrap_or(64)),
            revoked_ns: None,
        })
    }

    /// Tells whether everything so far is as well vouched for as this stream can be.
    pub fn check(&mut self, entry: &Entry, first: bool) -> Result<bool, Error> {
        let (run, event) = match &entry.record {
            Record::Text if self.own_format && !entry.line.trim_ascii().is_empty() => {
                return Err(entry.place.error("the line is not a record"));
            }
            Record::Text => return Ok(false),
            Record::Decision(record) => (&*record.run, None),
            Record::Event(event) => (event.text("run").unwrap_or_default(), Some(event)),
        };
        let signed = event.filter(|event| matches!(&*event.name, "run_start" | "checkpoint" | "run_end"));
        let before = self.seals.chain;
        self.seals.check(entry.line, signed.is_some()).map_err(|problem| entry.place.error(problem))?;
        let checked = match &entry.record {
            _ if self.report.complete => Err("a record follows `run_end`".into()),
            _ if run != self.report.run => Err("the record belongs to another run".into()),
            Record::Decision(record) => self.decision(record, entry.policy),
            Record::Event(event) if event.name == "run_start" && !first => Err("a second `run_start`".into()),
            Record::Event(event) => match (event.text("prev_chain"), before) {
                (Some(named), Some(before)) if named.as_bytes() != before.hex() => {
                    Err("`prev_chain` is not the last hash of the segment before".into())
                }
                _ => self.event(event, entry),
            },
            Record::Text => Ok(()),
        };
        checked.map_err(|problem| entry.place.error(problem))?;
        if let (Some(anchor), Some(event)) = (&mut self.anchor, signed) {
            anchor.expect(entry.place, event)?;
        }
        let vouched = signed.is_some() || self.spacing.is_none();
        if vouched {
            self.report.tally = self.tally;
            self.report.chain = self.seals.chain.map(|chain| hex::encode(chain.0)).unwrap_or_default();
        }
        Ok(vouched)
    }

    pub fn finish(&mut self, reader: &Reader, live: bool) -> Result<(), Error> {
        let (place, complete) = (reader.place(), self.report.complete);
        self.report.unsigned_records = self.tally.records - self.report.tally.records;
        if let Some(torn) = reader.torn_at().filter(|_| complete) {
            return Err(torn.error("text follows `run_end`"));
        }
        if let Some(anchor) = &mut self.anchor {
            anchor.finish(complete, live)?;
        }
        self.report.integrity = match &self.seals {
            Seals { chain: None, .. } => Integrity::None,
            Seals { key: None, .. } => Integrity::Chain,
            Seals { pinned: None, .. } => Integrity::KeyNotPinned,
            _ if self.anchor.is_none() => Integrity::Signed,
            _ => Integrity::Anchored,
        };
        if let Some(file) = self.policy_file.as_ref().filter(|_| !self.policy_file_matched) {
            return Err(
                place.error(format!("{} was never this run's policy: its SHA-256 differs", file.name))
            );
        }
        if let Some(file) =
            self.plan_file.as_ref().filter(|file| self.report.plan_sha256.as_ref() != Some(&file.sha256))
        {
            return Err(
                place.error(format!("{} was not this run's plan: no gate names its SHA-256", file.name))
            );
        }
        if self.tally.without_rules > 0 && !self.options.allow_missing_policy {
            return Err(place.error("the stream does not carry its rules; give its policy with --policy"));
        }
        if !complete && !self.options.allow_incomplete {
            let why = if live { "the run is still going" } else { "it was cut, or its warden died" };
            return Err(place.error(format!(
                "the stream is incomplete: it ends here without `run_end` ({why}); \
                 --allow-incomplete audits it up to its last signature"
            )));
        }
        Ok(())
    }

    fn decision(&mut self, record: &DecisionRecord, policy: &Policy) -> Result<(), String> {
        if record.seq != self.tally.records {
            return Err(format!("this is record {}, but record {} is due", record.seq, self.tally.records));
        }
        self.tally.records += 1;
        if self.spacing.is_some_and(|most| self.tally.records - self.report.tally.records > most) {
            return Err("a checkpoint is overdue".into());
        } else if record.count == 0 {
            return Err("the record counts no call".into());
        } else if !record.enforced && !self.report.dry_run {
            return Err("a refusal was not enforced, though this is no dry run".into());
        }
        if self.own_format {
            let named = self.identity.decision(record).and_then(|()| self.context.check_caller(record));
            named.map_err(|problem| format!("in record {}, {problem}", record.seq))?;
        }
        self.tally.calls.add(record.allowed(), record.enforced, record.count);
        if record.verdict == Verdict::Unknown {
            self.tally.unknown = self.tally.unknown.saturating_add(record.count);
        }
        if !record.allowed() {
            let went_through = matches!(&*record.kernel_verdict, "ALLOW" | "ERRNO");
            return if went_through { Err("a refused call went through".into()) } else { Ok(()) };
        }
        let finding = self.allow(record, policy).map_err(|problem| {
            let (action, object) = (display_safe(&*record.action), display_safe(record.object()));
            format!("record {} allows {action} of {object}, but {problem}", record.seq)
        })?;
        *match finding {
            Finding::DecidedAgain => &mut self.tally.decided_again,
            Finding::Exempt => &mut self.tally.exempt,
            Finding::Redacted => &mut self.tally.redacted,
            Finding::WithoutRules => &mut self.tally.without_rules,
        } += 1;
        Ok(())
    }

    fn allow(&mut self, record: &DecisionRecord, policy: &Policy) -> Result<Finding, String> {
        // A record from the kernel's ring may be written after a revocation that it preceded.
        if self.revoked_ns.is_some_and(|revoked| record.time_ns == 0 || record.time_ns >= revoked) {
            return Err("the run had been revoked".into());
        }
        if !record.enforced && !self.own_format {
            return Ok(Finding::Exempt);
        }
        // The C implementation lets an ancestor's lookup, or a generated file, pass on an UNKNOWN verdict.
        let needs_verdict = record.enforced && (self.own_format || !record.check.is_empty());
        if needs_verdict && record.verdict != Verdict::Satisfied {
            return Err(format!("its verdict is {}", record.verdict));
        }
        self.context.check(record, policy, self.own_format)?;
        match self.rules.get(record.subject as usize) {
            Some(rules) => {
                self.approvals.check(record, &rules.checker, policy)?;
                rules.check(record, &mut self.exemptions)
            }
            None if self.rules.is_empty() => Ok(Finding::WithoutRules),
            None => Err("this VAREK has no rules for its subject".into()),
        }
    }

    fn event(&mut self, event: &Event, entry: &Entry) -> Result<(), String> {
        let when = || utc(event.time_ns());
        self.context.event(event, entry.policy)?;
        if self.own_format
            && let Some(note) = self.identity.event(event, &entry.policy.settings)?
        {
            self.note(note);
        }
        self.approvals.event(event)?;
        match &*event.name {
            "run_start" => return self.take_policy(event, entry),
            "policy_reloaded" if self.own_format => {
                self.note(format!("the policy was reloaded at {}", when()));
                return self.take_policy(event, entry);
            }
            "checkpoint" | "run_end" => {
                if event.number("records") != Some(self.tally.records) {
                    return Err(format!("`records` should be {}", self.tally.records));
                } else if self.own_format && event.fields["calls"] != serde_json::json!(self.tally.calls) {
                    return Err(format!("`calls` should be {}", to_json(&self.tally.calls)));
                } else if event.name == "run_end" {
                    (self.report.complete, self.report.end) = (true, Some(event.clone()));
                }
            }
            "plan_gate" => {
                let digest = event.text("plan_sha256").map(display_safe);
                if self.report.plan_sha256.is_some() && self.report.plan_sha256 != digest {
                    return Err("the gates were given different plans".into());
                } else if event.text("verdict") != Some("SATISFIED") {
                    self.note(format!("the gate refused the plan: see {}", entry.place));
                }
                self.report.plan_sha256 = digest;
            }
            "revoked" => {
                self.revoked_ns.get_or_insert(event.time_ns());
                self.note(format!("the run was revoked at {}", when()));
            }
            "ring_full" => {
                let refused =
                    event.number("refused").map_or("an unknown number of".into(), |it| it.to_string());
                self.note(format!(
                    "{refused} more calls were refused, unrecorded, because the ring was full"
                ));
            }
            "limit_hit" | "anchor_error" | "egress_lost" => {
                self.note(format!("{} at {}: see {}", event.name, when(), entry.place));
            }
            _ => {}
        }
        Ok(())
    }

    fn take_policy(&mut self, event: &Event, entry: &Entry) -> Result<(), String> {
        let policy = entry.policy;
        self.report.dry_run |= event.text("mode") == Some("dry_run") || policy.shadow.is_some();
        let given = self.policy_file.as_ref().filter(|file| file.sha256 == policy.sha256);
        self.policy_file_matched |= given.is_some();
        if self.own_format {
            self.report.held |= policy.layers.0.iter().any(|layer| layer.role == Role::Plan);
            self.rules = vec![Rules::new(policy.layers.clone(), policy.shadow.clone())];
            self.rules.extend(policy.confined.iter().map(|subject| Rules::new(subject.layers.clone(), None)));
            self.exemptions.proxied =
                policy.settings.proxy.iter().flat_map(|proxy| proxy.ports.clone()).collect();
            if let Some(note) = given.map(|file| file.compare(policy)).transpose()?.flatten() {
                self.note(note);
            }
            return Ok(());
        }
        if let Some(file) = self.policy_file.as_ref().filter(|_| given.is_none()) {
            return Err(format!("{} is not this run's policy: its SHA-256 differs", file.name));
        }
        let layer =
            given.map(PolicyFile::layer).or_else(|| PolicyFile::named_by(policy).map(|file| file.layer()));
        let layer =
            layer.transpose().map_err(|error| format!("the run's policy cannot be loaded: {error}"))?;
        self.rules = Vec::from_iter(
            layer.map(|layer| Rules::new(Arc::new(Layers(vec![layer.for_subject(None)])), None)),
        );
        Ok(())
    }

    fn note(&mut self, note: String) {
        match self.report.notes.len() {
            ..MAX_NOTES => self.report.notes.push(note),
            MAX_NOTES => self.report.notes.push("further notes are left out".into()),
            _ => {}
        }
    }
}
