//! CycloneDX 1.6: every object that a run was allowed to reach.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use ring::digest::{SHA1_FOR_LEGACY_USE_ONLY as SHA1, digest};
use serde_json::{Value, json};

use super::services::Servers;
use super::{jsf, shown};
use crate::audit::{audit_each, subagent};
use crate::redact::{redact, redact_str};
use crate::{
    AuditOptions, DecisionRecord, Error, Follow, OnBehalfOf, Record, Report, SigningKey, Tally, key, now_ns,
    to_json, utc,
};

/// The document is signed whole, and so is held in memory: about 2 KB for each object.
pub const MAX_OBJECTS: usize = 1_000_000;

const URL_NAMESPACE: u128 = 0x6ba7b811_9dad_11d1_80b4_00c04fd430c8;

struct Object {
    /// Each action, with the record that first allowed it.
    actions: BTreeMap<String, u64>,
    /// The first record's properties.
    first: Vec<(&'static str, String)>,
    /// The sub-agents that were allowed it, by name, each with its first record.
    subagents: BTreeMap<String, u64>,
}

/// The document is `None` unless the audit passes. `agent` names the run in place of its command.
pub fn export_cyclonedx(
    stream: &Path,
    options: &AuditOptions,
    agent: Option<&str>,
    key: Option<&SigningKey>,
) -> Result<(Report, Option<String>), Error> {
    let mut objects: BTreeMap<Vec<u8>, Object> = BTreeMap::new();
    let (mut launched, mut servers) = (None, Servers::default());
    let report = audit_each(stream, options, Follow::No, |entry, _, _| {
        if let Record::Decision(record) = &entry.record
            && !record.is_refusal()
        {
            if record.action == "process.exec" {
                launched.get_or_insert_with(|| {
                    shown(record.target.rsplit(|&byte| byte == b'/').next().unwrap_or(b""))
                });
            }
            servers.add(record, entry.policy);
            let object =
                objects.entry(redact(record.object()).into_owned()).or_insert_with(|| Object::new(record));
            object.actions.entry(record.action.to_string()).or_insert(record.seq);
            if let Some(name) = record.obo.last().and_then(|link| subagent(&link.0)) {
                object.subagents.entry(name.into()).or_insert(record.seq);
            }
        }
        match objects.len() > MAX_OBJECTS {
            true => Err(Error::file(stream, "allows over a million objects; export it with `--format ocsf`")),
            false => Ok(()),
        }
    })?;
    if !report.passed() {
        return Ok((report, None));
    }
    let names = [agent, Some(report.command()), launched.as_deref()];
    let mut head =
        head(&report, names.into_iter().flatten().find(|name| !name.is_empty()).unwrap_or("agent"));
    let services = servers.services(report.tally.records);
    if !services.is_empty() {
        head["services"] = services.into();
    }
    let head = to_json(&head);
    let components =
        objects.into_iter().filter_map(|(name, object)| object.component(&name, report.tally.records));
    let components = components.chain(servers.components(report.tally.records));
    let components = Vec::from_iter(components.map(|component| to_json(&component))).join(",\n");
    let document = format!("{},\n\"components\":[\n{components}\n]}}", &head[..head.len() - 1]);
    let document = key.map(|key| jsf::sign(&document, key)).unwrap_or(document);
    Ok((report, Some(document + "\n")))
}

impl Object {
    fn new(record: &DecisionRecord) -> Self {
        let first = vec![
            ("rule", record.reason.to_string()),
            ("requested", shown(&record.target)),
            ("kernel_verdict", record.kernel_verdict.to_string()),
            ("certificate.rule", record.cert_rule.map(|rule| rule.to_string()).unwrap_or_default()),
            ("certificate.witness", record.cert_witness.to_string()),
            ("certificate.check", record.check.to_string()),
        ];
        Self { actions: BTreeMap::new(), first, subagents: BTreeMap::new() }
    }

    /// `None` if only records after the last signature name the object.
    fn component(self, name: &[u8], signed_records: u64) -> Option<Value> {
        let actions: BTreeSet<_> = self
            .actions
            .into_iter()
            .filter(|(_, seq)| *seq < signed_records)
            .map(|(action, _)| action)
            .collect();
        let list = Vec::from_iter(actions.iter().map(String::as_str)).join(", ");
        let subagents = self.subagents.into_iter().filter(|(_, seq)| *seq < signed_records);
        let rest = self.first.into_iter().chain(subagents.map(|(name, _)| ("subagent", name)));
        let exact = str::from_utf8(name).is_err().then(|| ("name.hex", hex::encode(name)));
        let digest = digest(&SHA1, &[&URL_NAMESPACE.to_be_bytes(), name].concat());
        let id = uuid(*digest.as_ref().first_chunk()?, 5);
        (!actions.is_empty()).then(|| {
            json!({
                "type": "data",
                "bom-ref": format!("authorized-object:{id}"),
                "name": String::from_utf8_lossy(name),
                "description": format!("Allowed for {list}."),
                "properties": properties(actions.into_iter().map(|action| ("action", action)).chain(rest).chain(exact)),
            })
        })
    }
}

/// Everything but the components and the signature.
fn head(report: &Report, agent: &str) -> Value {
    let Tally { calls, unknown, decided_again, exempt, redacted, without_rules, .. } = report.tally;
    let start = |field| redact_str(report.start.text(field).unwrap_or_default()).into_owned();
    let (now, started) = (utc(now_ns()), utc(report.start.time_ns()));
    let refused = calls.refused.saturating_add(calls.not_enforced);
    let mode = ("mode", if report.dry_run { "dry_run" } else { "enforcing" }.to_owned());
    let run = [
        mode.clone(),
        ("policy", start("policy_path")),
        ("policy.sha256", start("policy_sha256")),
        ("plan.sha256", report.plan_sha256.clone().unwrap_or_default()),
        ("plan.held", report.plan_sha256.as_ref().map(|_| report.held.to_string()).unwrap_or_default()),
        ("run.id", report.run.clone()),
        ("log.chain", report.chain.clone()),
        ("log.pubkey", report.key.clone().unwrap_or_default()),
        ("log.integrity", report.integrity.to_string()),
        ("run.complete", report.complete.to_string()),
        ("run.start", started.clone()),
        ("run.end", report.end.as_ref().map(|end| utc(end.time_ns())).unwrap_or_default()),
        ("run.backend", start("backend")),
        ("run.isolation", report.start.fields.get("isolation").map(to_json).unwrap_or_default()),
        ("decisions.total", calls.allowed.saturating_add(refused).to_string()),
        ("decisions.authorized", calls.allowed.to_string()),
        ("decisions.refused", calls.refused.to_string()),
        ("decisions.not_enforced", calls.not_enforced.to_string()),
        ("unknown.total", unknown.to_string()),
        ("authorized.certified", decided_again.to_string()),
        ("authorized.exempt", exempt.to_string()),
        ("authorized.not_decided_again", (redacted + without_rules).to_string()),
        ("on_behalf_of.operator", operator(&report.start.fields["operator"])),
    ];
    let verdicts = [
        mode,
        ("verdict.allow", calls.allowed.to_string()),
        ("verdict.deny", refused.saturating_sub(unknown).to_string()),
        ("verdict.unknown", unknown.to_string()),
    ];
    let mut text = format!(
        "Run {} was allowed {} calls and refused {}. The audit passed with integrity \"{}\". The checker decided {} \
         allowed records again; {exempt} needed no rule; {redacted} were redacted and {without_rules} had no policy \
         at hand, so could not be decided again.",
        report.run, calls.allowed, calls.refused, report.integrity, decided_again,
    );
    if let Some(whom) = report.on_behalf_of.describe() {
        text += &format!(" It acted {whom}.");
    }
    if report.dry_run {
        text += &format!(" This was a dry run: {} refusals were let through.", calls.not_enforced);
    }
    if !report.complete {
        text += " The stream is incomplete, and is covered only up to its last signature.";
    }
    if report.start.fields["settings"]["record"] == "refusals" {
        text += " The policy asked that only refusals be recorded, so allowed objects are missing.";
    }
    let tool = json!({ "type": "application", "name": "VAREK", "version": env!("CARGO_PKG_VERSION") });
    json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": format!("urn:uuid:{}", uuid(key::random(), 4)),
        "version": 1,
        "metadata": {
            "timestamp": now,
            "lifecycles": [{ "phase": "operations" }],
            "tools": { "components": [tool] },
            "component": {
                "type": "application",
                "bom-ref": "agent-run",
                "name": agent,
                "version": started,
                "description": "One run of an agent under VAREK.",
                "properties": properties(run.into_iter().chain(on_behalf_of(&report.on_behalf_of))),
            },
            "properties": properties(verdicts),
        },
        "annotations": [{
            "bom-ref": "authorization-attestation",
            "subjects": ["agent-run"],
            "annotator": { "component": tool },
            "timestamp": now,
            "text": text,
        }],
    })
}

fn on_behalf_of(behalf: &OnBehalfOf) -> Vec<(&'static str, String)> {
    let user = behalf.user.iter().flat_map(|user| {
        [
            ("on_behalf_of.user", user.subject.clone()),
            ("on_behalf_of.issuer", user.issuer.clone()),
            ("on_behalf_of.audience", user.audience.clone()),
            ("on_behalf_of.expires", utc(user.expires.saturating_mul(1_000_000_000))),
            ("on_behalf_of.token_sha256", user.token_sha256.clone()),
        ]
    });
    let actors = behalf.actors.iter().map(|actor| ("on_behalf_of.actor", actor.subject.clone()));
    user.chain(actors)
        .chain(behalf.agent.spiffe_id.clone().map(|id| ("on_behalf_of.spiffe_id", id)))
        .collect()
}

fn operator(operator: &Value) -> String {
    let login = operator["login"].as_str().map(|login| format!(" ({login})")).unwrap_or_default();
    let doubt = if operator["verified"] == true { "" } else { " (not verified)" };
    operator["uid"].as_u64().map(|uid| format!("uid {uid}{login}{doubt}")).unwrap_or_default()
}

/// Empty values are left out.
pub(super) fn properties(pairs: impl IntoIterator<Item = (&'static str, String)>) -> Value {
    let given = pairs.into_iter().filter(|(_, value)| !value.is_empty());
    given.map(|(name, value)| json!({ "name": format!("varek:{name}"), "value": value })).collect()
}

fn uuid(mut bytes: [u8; 16], version: u8) -> String {
    bytes[6] = bytes[6] & 0x0f | version << 4;
    bytes[8] = bytes[8] & 0x3f | 0x80;
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}
