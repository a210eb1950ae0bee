//! OCSF: one event per line, for a SIEM.

use std::io::Write;
use std::net::SocketAddr;
use std::path::Path;

use serde_json::{Value, json};
use varek_common::flags;

use super::shown;
use crate::audit::audit_each;
use crate::error::Doing;
use crate::redact::redact_str;
use crate::refusals::origin;
use crate::write::redact_value;
use crate::{
    AuditOptions, DecisionRecord, Entry, Error, Event, Follow, Ground, Reason, Record, Report, VerifiedUser,
    audit, now_ns, to_json,
};

pub const OCSF_VERSION: &str = "1.9.0";

const FILE: u32 = 1001;
const PROCESS: u32 = 1007;
const NETWORK: u32 = 4001;
const HTTP: u32 = 4002;
const DNS: u32 = 4003;
const LIFECYCLE: u32 = 6002;
const API: u32 = 6003;
const OTHER: u32 = 99;
/// In the order of their activities, from 1.
const HTTP_METHODS: [&str; 9] =
    ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"];

/// Writes a record only once a signature covers it, and the audit's verdict last. Unless following, a stream that
/// fails its audit gives that verdict alone.
pub fn export_ocsf(
    stream: &Path,
    options: &AuditOptions,
    agent: Option<&str>,
    follow: Follow,
    out: &mut dyn Write,
) -> Result<Report, Error> {
    let mut send = |lines: &str| {
        out.write_all(lines.as_bytes()).and_then(|()| out.flush()).doing("write the export of", stream)
    };
    let failed = match follow {
        Follow::No => Some(audit(stream, options)?).filter(|report| !report.passed()),
        Follow::Yes { .. } => None,
    };
    let (mut held, mut renaming) = (String::new(), None);
    let mut convert = |entry: &Entry, report: &Report, vouched: bool| {
        let event = match &entry.record {
            Record::Decision(record) => Some(decision(record, entry, report, agent)),
            Record::Event(event) => Some(lifecycle(event, report, agent)),
            Record::Text => None,
        };
        let events = event.into_iter().flat_map(|event| join_rename(&mut renaming, event));
        held.extend(events.flatten().map(|event| to_json(&event) + "\n"));
        if vouched { send(&std::mem::take(&mut held)) } else { Ok(()) }
    };
    let report = failed.map_or_else(|| audit_each(stream, options, follow, &mut convert), Ok)?;
    send(&(to_json(&verdict(&report, agent)) + "\n"))?;
    Ok(report)
}

/// A rename's two records make one event, so its first half waits for the next record.
fn join_rename(waiting: &mut Option<Value>, mut event: Value) -> [Option<Value>; 2] {
    let is = |event: &Value, action: &str| event["unmapped"]["varek"]["action"] == action;
    match waiting.take() {
        Some(from) if is(&event, "file.rename_to") && from["actor"] == event["actor"] => {
            event["file_result"] = std::mem::replace(&mut event["file"], from["file"].clone());
            event["unmapped"]["varek"]["from"] = from["unmapped"]["varek"].clone();
            [None, Some(event)]
        }
        earlier
            if is(&event, "file.rename_from") && event["action_id"] == 1 && event["disposition_id"] == 1 =>
        {
            *waiting = Some(event);
            [earlier, None]
        }
        earlier => [earlier, Some(event)],
    }
}

fn decision(record: &DecisionRecord, entry: &Entry, report: &Report, agent: Option<&str>) -> Value {
    let object = shown(record.object());
    let (class, activity) = match record.action.split_once('.') {
        Some(("file", name)) => (FILE, file_activity(name, record.flags)),
        Some(("process", "signal")) => (PROCESS, OTHER),
        Some(("process", _)) => (PROCESS, 1),
        Some(("net", "bind")) => (NETWORK, 7),
        Some(("net", "request")) => {
            let mut numbered = (1..).zip(HTTP_METHODS);
            (
                HTTP,
                numbered
                    .find(|(_, method)| object.split(' ').next() == Some(method))
                    .map_or(OTHER, |found| found.0),
            )
        }
        Some(("net", "mcp")) => {
            let method = object.split('#').nth(1).unwrap_or_default();
            (
                API,
                if method.ends_with("/list") || matches!(method, "resources/read" | "prompts/get") {
                    2
                } else {
                    OTHER
                },
            )
        }
        _ => (NETWORK, if record.allowed() { 1 } else { 5 }),
    };
    let mut event = base(class, activity, record.time_ns, report, agent);
    match class {
        FILE => event["file"] = file(&object),
        PROCESS if activity == OTHER => event["process"] = json!({ "uid": object }),
        PROCESS => {
            let argv =
                crate::redact_argv(&record.argv).map(|word| String::from_utf8_lossy(&word).into_owned());
            event["process"] = json!({ "pid": record.pid, "file": file(&object) });
            set(&mut event["process"], "cmd_line", &Vec::from_iter(argv).join(" "));
        }
        HTTP => {
            let (method, url) = object.split_once(' ').unwrap_or(("", &object));
            event["http_request"] = json!({ "url": { "url_string": url } });
            set(&mut event["http_request"], "http_method", if activity == OTHER { "" } else { method });
            event["dst_endpoint"] = endpoint(url.split('/').nth(2).unwrap_or(url));
        }
        API => {
            let mut parts = object.splitn(3, '#');
            let [url, method, name] = std::array::from_fn(|_| parts.next().unwrap_or_default());
            event["api"] = json!({ "operation": method, "service": { "name": url } });
            event["src_endpoint"] = json!({ "uid": report.run });
            event["dst_endpoint"] = endpoint(url.split('/').nth(2).unwrap_or(url));
            if !name.is_empty() {
                event["resources"] = json!([{ "name": name }]);
            }
        }
        _ => {
            event["dst_endpoint"] = endpoint(&object);
            set(&mut event["dst_endpoint"], "hostname", record.names.first().map_or("", String::as_str));
            set(
                &mut event["dst_endpoint"],
                "ip",
                &record.dialed.map(|to| to.ip().to_string()).unwrap_or_default(),
            );
        }
    }
    if activity == OTHER {
        event["activity_name"] = (*record.action).into();
    }
    let (action, disposition, severity) = match (record.allowed(), record.enforced) {
        (true, true) => (1, 1, 1),
        (true, false) => (1, 15, 3),
        (false, _) => (2, 2, 3),
    };
    (event["action_id"], event["disposition_id"]) = (action.into(), disposition.into());
    event["severity_id"] = severity.into();
    event["status_id"] = if record.allowed() && record.errno == 0 { 1 } else { 2 }.into();
    event["count"] = record.count.into();
    event["actor"]["process"] = json!({ "pid": record.pid });
    let subagent = record.obo.last().filter(|link| link.0.starts_with("subagent:"));
    set(&mut event["actor"], "app_uid", subagent.map_or("", |link| &link.0));
    event["metadata"]["sequence"] = record.seq.into();
    set(&mut event["metadata"], "uid", &record.report_id);

    event["policy"] = json!({ "uid": entry.policy.sha256, "name": redact_str(&entry.policy.path) });
    let rule = origin(entry.policy, record.subject, record.rule, record.enforced).map(|(_, origin)| origin);
    let rule = rule.or_else(|| Some(&entry.policy.allowing(record)?.origin));
    let line = record.policy_line().map(|line| format!("line {line}"));
    set(&mut event["policy"], "desc", &rule.map(|rule| rule.text.clone()).or(line).unwrap_or_default());

    let mut whole: Value = serde_json::from_str(&String::from_utf8_lossy(entry.line)).unwrap_or_default();
    redact_value(&mut whole);
    event["unmapped"]["varek"] = json!({
        "action": record.action,
        "decision": record.verdict.to_string(),
        "chain": whole["chain"],
        "seq": record.seq,
        "rule": record.reason,
        "obo": whole["obo"],
        "record": whole,
    });
    if let Some(approval) = event["unmapped"]["varek"]["record"].get("approval").cloned() {
        event["unmapped"]["varek"]["approval"] = approval;
    }
    if !record.check.is_empty() {
        event["unmapped"]["varek"]["certificate"] =
            json!({ "rule": record.cert_rule, "witness": record.cert_witness, "check": record.check });
    }
    event
}

fn file_activity(name: &str, word: u32) -> u32 {
    match name {
        "open" if word & flags::CREAT != 0 => 1,
        "open" => 14,
        "mkdir" | "mknod" | "symlink" | "link_to" => 1,
        "readlink" => 2,
        "truncate" => 3,
        "unlink" | "rmdir" => 4,
        "rename_from" | "rename_to" => 5,
        "chmod" | "chown" | "utime" | "setxattr" => 6,
        "stat" | "access" | "statfs" | "getxattr" => 8,
        _ => OTHER,
    }
}

fn lifecycle(record: &Event, report: &Report, agent: Option<&str>) -> Value {
    let (class, activity) = match &*record.name {
        "run_start" => (LIFECYCLE, 3),
        "run_end" => (LIFECYCLE, 4),
        "revoked" | crate::EXPIRED => (LIFECYCLE, 7),
        "policy_reloaded" => (LIFECYCLE, 8),
        "dns_question" => (DNS, 1),
        _ => (LIFECYCLE, OTHER),
    };
    let mut event = base(class, activity, record.time_ns(), report, agent);
    if class == DNS {
        event["query"] = json!({ "hostname": record.text("name").unwrap_or_default() });
        event["src_endpoint"] = json!({ "uid": report.run });
        set(&mut event["query"], "type", record.text("type").unwrap_or_default());
        if let Some(reason) = record.text("rule").and_then(Reason::from_name) {
            let (outcome, severity) = if reason.ground() == Ground::Refused { (2, 3) } else { (1, 1) };
            (event["action_id"], event["disposition_id"]) = (outcome.into(), outcome.into());
            event["severity_id"] = severity.into();
        }
    } else if activity == OTHER {
        event["activity_name"] = (*record.name).into();
    }
    let mut whole = record.fields.clone();
    redact_value(&mut whole);
    event["unmapped"]["varek"] = json!({ "chain": whole["chain"], "record": whole });
    event
}

fn verdict(report: &Report, agent: Option<&str>) -> Value {
    let mut event = base(LIFECYCLE, OTHER, now_ns(), report, agent);
    event["activity_name"] = "audit".into();
    event["status_id"] = if report.passed() { 1 } else { 2 }.into();
    event["severity_id"] = if report.passed() { 1 } else { 4 }.into();
    event["message"] = report.failure.as_deref().unwrap_or("the audit passed").into();
    event["unmapped"]["varek"]["audit"] = json!(report);
    event
}

fn base(class: u32, activity: u32, time_ns: u64, report: &Report, agent: Option<&str>) -> Value {
    let start = &report.start.fields;
    let name = agent.or(Some(report.command()).filter(|name| !name.is_empty())).unwrap_or("agent");
    let mut event = json!({
        "class_uid": class,
        "category_uid": class / 1000,
        "activity_id": activity,
        "type_uid": class * 100 + activity,
        "time": time_ns / 1_000_000,
        "severity_id": 1,
        "metadata": {
            "version": OCSF_VERSION,
            "product": { "name": "VAREK", "version": env!("CARGO_PKG_VERSION") },
            "profiles": ["security_control", "ai_operation", "host"],
            "correlation_uid": report.run,
        },
        "device": { "type_id": 0, "name": start["host"].as_str().unwrap_or("unknown") },
        "actor": { "app_name": name },
        "ai_agent": { "uid": name, "name": name, "instance_uid": report.run },
    });
    if class == LIFECYCLE {
        event["app"] = json!({ "name": name });
    }
    if let Some(uid) = start["operator"]["uid"].as_u64() {
        event["actor"]["user"] = json!({ "uid": uid.to_string() });
        set(&mut event["actor"]["user"], "name", start["operator"]["login"].as_str().unwrap_or_default());
    }
    let behalf = &report.on_behalf_of;
    set(&mut event["ai_agent"], "uid", behalf.agent.spiffe_id.as_deref().unwrap_or_default());
    if let Some(VerifiedUser { issuer, subject, token_sha256, expires, .. }) = &behalf.user {
        event["actor"]["user"] = json!({ "uid": subject });
        event["actor"]["session"] =
            json!({ "uid": token_sha256, "issuer": issuer, "expiration_time": expires.saturating_mul(1000) });
        event["delegation"] = json!({ "uid": token_sha256 });
        set(&mut event["delegation"], "issuer_uid", issuer);
    }
    event
}

fn endpoint(text: &str) -> Value {
    let named = text.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse::<u16>().ok()?)));
    match (text.parse::<SocketAddr>(), named.filter(|(name, _)| !name.contains([':', '/', '[']))) {
        (Ok(address), _) => json!({ "ip": address.ip(), "port": address.port() }),
        (_, Some((name, port))) => json!({ "hostname": name, "port": port }),
        _ => json!({ "name": text }),
    }
}

fn file(path: &str) -> Value {
    json!({ "name": path.rsplit('/').find(|name| !name.is_empty()).unwrap_or(path), "path": path, "type_id": 0 })
}

/// An empty text is left out.
fn set(object: &mut Value, name: &str, text: &str) {
    if !text.is_empty() {
        object[name] = text.into();
    }
}
