//! The fields that names, the proxy and sub-agents add to a decision's record.

use varek_common::Action;

use crate::Decision;
use crate::json::{push, push_bytes_field, push_number, push_value};
use crate::redact::{redact_object, redact_str};

/// The links of `obo` after the agent's.
pub fn push_obo(line: &mut Vec<u8>, decision: &Decision) {
    for link in decision.obo {
        line.push(b',');
        push_value(line, link);
    }
}

pub fn push_extras(line: &mut Vec<u8>, decision: &Decision) {
    if decision.subject != 0 {
        push_number(line, ",\"cert_subject\":", decision.subject);
    }
    if let Some(approval) = decision.approval {
        push(line, &[",\"approval\":"]);
        push_value(line, approval);
    }
    if let Some(link) = decision.launches {
        push_bytes_field(line, "subagent", link.as_bytes());
    }
    if !decision.candidates.is_empty() {
        let resolved = String::from_utf8_lossy(decision.resolved);
        let port = resolved.rsplit(':').next().unwrap_or_default();
        let address = decision.dialed.map(|address| address.to_string());
        let address = address.or_else(|| (decision.action != Action::Proxy).then(|| resolved.to_string()));
        let names = decision.candidates.iter().map(|name| format!("{}:{port}", redact_str(name)));
        push(line, &[",\"candidates\":"]);
        push_value(line, &Vec::from_iter(address.into_iter().chain(names)));
    }
    if let Some(address) = decision.dialed {
        push_bytes_field(line, "dialed", address.to_string().as_bytes());
    }
    if decision.action == Action::Mcp {
        let object = redact_object(decision.action, decision.resolved);
        let parts = object.splitn(3, |&byte| byte == b'#');
        for (name, part) in ["mcp_url", "mcp_method", "mcp_name"].into_iter().zip(parts) {
            push_bytes_field(line, name, part);
        }
    }
    if let Some(Ok(serde_json::Value::Object(fields))) = decision.traffic.map(serde_json::to_value) {
        for (name, value) in fields {
            push(line, &[",\"", &name, "\":"]);
            match value.as_str().filter(|_| matches!(&*name, "why" | "rpc_id")) {
                Some(text) => push_value(line, &redact_str(text)),
                None => push_value(line, &value),
            }
        }
    }
}
