//! Records of names, requests, MCP calls, sub-agents and plans.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use serde_json::{Value, json};
use varek_common::Action;
use varek_evidence::*;
use varek_policy::{
    Confined, Kind, Layers, McpServer, Pattern, Proxy, Role, Rule, SubAgent, Token, Verdict, parse_layer,
};
use varek_solver::Solver;

use crate::exports::{bom, ocsf};
use crate::fixture::*;

const RULES: &str = "proxy inspect
credential key from file:/run/key
mcp server files exec /opt/files
allow path /data/ for=files
allow path /work/
allow host api.example.com
allow host *.cdn.example.com acknowledge=dns-channel names=1
allow request GET https://api.example.com/search?** credential=key header=X-Key
allow mcp https://api.example.com/mcp tools/call read max_body=1k
";
const PLAN: &str = "action a file_open /work/\n";

fn held_policy() -> Policy {
    let own = parse_layer(Role::Policy, "p", RULES.as_bytes()).unwrap();
    let planned = "allow path /\nallow exec prefix /\nallow host api.example.com\nallow mcp https://api.example.com/mcp *";
    let mut plan = parse_layer(Role::Plan, "plan", planned.as_bytes()).unwrap();
    plan.rules.push(Rule {
        kind: Kind::Credential,
        patterns: vec![Pattern(vec![Token::Any])],
        ..plan.rules[0].clone()
    });
    let layers = |subject| Arc::new(Layers(vec![own.for_subject(subject), plan.clone()]));
    let mut policy =
        Policy { layers: layers(None), sha256: sha256_hex(RULES.as_bytes()), ..Policy::default() };
    policy.confined.push(Confined { name: "files".into(), layers: layers(Some("files")) });
    policy.settings.proxy = Some(Proxy { inspect: true, ports: vec![443], ..Proxy::default() });
    let server = Some(McpServer { path: "/opt/files".into(), sha256: Some("ab".repeat(32)) });
    policy.settings.subagents.push(SubAgent { name: "files".into(), confined: true, server });
    policy
}

pub fn busy_run(host: &Host) -> PathBuf {
    let policy = held_policy();
    let mut run = host.run_under(policy.clone());
    let question = |name: &str, new| json!({ "name": name, "type": "A", "rule": "dns_stub", "policy_line": 7, "new": new, "upstream": true });
    for (name, fields) in [
        (
            "plan_gate",
            json!({ "gate": "plan", "plan_sha256": sha256_hex(PLAN.as_bytes()), "verdict": "SATISFIED" }),
        ),
        ("resolution", json!({ "name": "api.example.com", "addresses": ["192.0.2.1"] })),
        ("dns_question", question("a.cdn.example.com", true)),
        ("dns_question", question("b.cdn.example.com", false)),
    ] {
        run.stream.event(name, fields).unwrap();
    }
    let candidates = &["api.example.com".to_owned()];
    run.decide(Decision { candidates, ..call(Action::Connect, b"192.0.2.1:22", 0) }).unwrap();
    let handoff = Decision { reason: Reason::ProxyHandoff, ..call(Action::Connect, b"198.18.0.1:443", 0) };
    run.stream.decision(&handoff).unwrap();
    let dialed = "192.0.2.7:443".parse().ok();
    run.decide(Decision { candidates, dialed, ..call(Action::Proxy, b"api.example.com:443", 0) }).unwrap();

    let keyed = Traffic {
        credential: Some("key".into()),
        credential_header: Some("X-Key".into()),
        ..Traffic::default()
    };
    let search = b"GET https://api.example.com:443/search?q=hunter2&hunter3";
    run.decide(Decision { traffic: Some(&keyed), ..call(Action::Request, search, 0) }).unwrap();
    run.decide(call(Action::Request, b"BREW https://api.example.com:443/pot?milk=hunter4", 0)).unwrap();
    let sized = Traffic { body_len: Some(99), rpc_id: Some("1".into()), ..Traffic::default() };
    let read = b"https://api.example.com:443/mcp#tools/call#read";
    run.decide(Decision { traffic: Some(&sized), ..call(Action::Mcp, read, 0) }).unwrap();

    let obo = &["subagent:files#1".to_owned()];
    run.decide(Decision { launches: Some(&obo[0]), ..call(Action::Exec, b"/opt/files", 0) }).unwrap();
    run.solver = Solver::new(policy.confined[0].layers.clone());
    for path in ["/data/a", "/work/a"] {
        run.decide(Decision { subject: 1, obo, ..call(Action::Open, path.as_bytes(), 0) }).unwrap();
    }
    run.finish()
}

#[test]
fn an_honest_run_passes_and_keeps_no_query() {
    let host = Host::new();
    let stream = busy_run(&host);
    let tally = host.passes(&stream).tally;
    assert_eq!((tally.decided_again, tally.exempt, tally.redacted, tally.calls.refused), (6, 1, 0, 2));
    let text = fs::read_to_string(&stream).unwrap();
    assert!(!text.contains("hunter"));
    for field in [
        "/search?q=[REDACTED]&[REDACTED]",
        "\"mcp_name\":\"read\"",
        "[\"192.0.2.1:22\",\"api.example.com:22\"]",
    ] {
        assert_has(&text, field);
    }
    for (plan, passes) in [(PLAN, true), ("# another\n", false)] {
        fs::write(host.path("plan"), plan).unwrap();
        fs::write(host.path("policy"), RULES).unwrap();
        let options = AuditOptions {
            plan: Some(host.path("plan")),
            policy: Some(host.path("policy")),
            ..host.pinned()
        };
        let failure = audit(&stream, &options).unwrap().failure;
        assert_eq!(failure.is_none(), passes, "{failure:?}");
    }
}

#[test]
fn a_record_that_its_context_contradicts_fails() {
    let host = Host::new();
    let stream = busy_run(&host);
    let original = lines(&stream);
    for (honest, forged, why) in [
        ("[\"192.0.2.1\"]", "[\"192.0.2.2\"]", "no resolution gave"),
        ("192.0.2.7", "169.254.169.254", "does not allow"),
        ("198.18.0.1:443", "198.18.0.1:22", "not proxied"),
        ("443/search?q", "443/admin?q", "the checker finds it"),
        ("#tools/call#read", "#tools/call#drop", "does not allow"),
        ("\"credential\":\"key\",", "", "not its rule's"),
        ("\"credential_header\":\"X-Key\"", "\"credential_header\":\"Referer\"", "not its rule's"),
        ("\"body_len\":99", "\"body_len\":1025", "over its rule's"),
        ("\"body_len\":99", "\"credential\":\"key\"", "not its rule's"),
        (",\"subagent\":\"subagent:files#1\"", "", "no launch started"),
        ("\"subagent\":\"subagent:files#1\"", "\"subagent\":\"subagent:other#1\"", "does not start"),
        (",\"cert_subject\":1", "", "another subject"),
        ("/data/a", "/work/b", "does not allow"),
        ("\"new\":false", "\"new\":true", "one more"),
        ("\"verdict\":\"SATISFIED\"", "\"verdict\":\"UNKNOWN\"", "gate had refused"),
        ("\"plan_gate\"", "\"other\"", "not held to a plan"),
    ] {
        let mut changed = Vec::from_iter(original.iter().map(|line| line.replace(honest, forged)));
        // The rules stay as they were.
        changed[0].clone_from(&original[0]);
        assert_ne!(changed, original, "{honest}");
        write_lines(&stream, &reseal(&changed, &host.key()));
        let failure = audit(&stream, &host.pinned()).unwrap().failure;
        assert_has(failure.unwrap_or_else(|| panic!("`{forged}` for `{honest}` passed")), why);
    }
}

#[test]
fn refusals_name_their_subject_and_no_query() {
    let host = Host::new();
    let (mut reader, mut refusals) = (Reader::open(&busy_run(&host)).unwrap(), Refusals::new(9));
    while let Some(entry) = reader.read().unwrap() {
        if let Record::Decision(record) = &entry.record {
            refusals.add_record(record, entry.policy);
        }
    }
    let [request, read] = refusals.groups() else { panic!("{refusals:?}") };
    assert_eq!(
        (request.access(), &*request.object),
        ("request", &b"BREW https://api.example.com:443/pot?milk=[REDACTED]"[..])
    );
    assert_eq!((read.subject.as_deref(), read.verdict), (Some("files"), Verdict::Unknown));
}

#[test]
fn both_exports_cover_the_traffic_and_the_plan() {
    let host = Host::new();
    let (stream, digest) = (busy_run(&host), sha256_hex(PLAN.as_bytes()));
    let events = ocsf(&stream, &host.pinned(), Follow::No);
    let of =
        |kind: u32| events.iter().find(|event| event["type_uid"] == kind).unwrap_or_else(|| panic!("{kind}"));
    assert_eq!(of(400203)["dst_endpoint"], json!({ "hostname": "api.example.com", "port": 443 }));
    assert_eq!(of(400299)["action_id"], 2);
    assert_eq!(of(400301)["query"]["hostname"], "a.cdn.example.com");
    assert_eq!(of(600399)["api"]["operation"], "tools/call");
    assert_has(events.last().unwrap(), &digest);

    let document: Value = serde_json::from_str(&bom(&host, &stream, &host.pinned()).unwrap()).unwrap();
    let names =
        Vec::from_iter(document["services"].as_array().unwrap().iter().map(|service| &service["name"]));
    assert_eq!(names, ["api.example.com:22", "api.example.com:443", "https://api.example.com:443/mcp"]);
    assert_has(&document["components"], "mcp-server:files");
    assert_has(&document["metadata"], &digest);
}
