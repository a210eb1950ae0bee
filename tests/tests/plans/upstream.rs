//! The original implementation's plans and flow policies.

use std::path::Path;

use serde_json::Value;
use varek_tests::{Site, any_site, skip};

fn compat() -> Option<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/compat").canonicalize().ok();
    folder.map(|folder| folder.display().to_string()).or_else(|| {
        skip("../shared/compat is absent");
        None
    })
}

/// The number of steps, and the label and verdict of each that is refused.
fn check(site: &Site, plan: &str, policy: &str, status: i32) -> (usize, Vec<String>) {
    let report = site.varek(&["plan", "check", plan, "--policy", policy, "--json"]).exited(status);
    let report: Value = serde_json::from_str(&report.stdout).unwrap();
    let steps = report["steps"].as_array().unwrap();
    let refused = steps.iter().filter(|step| step["verdict"] != "SATISFIED");
    (
        steps.len(),
        refused.map(|step| format!("{} {}", step["label"], step["verdict"]).replace('"', "")).collect(),
    )
}

#[test]
fn its_plans_get_its_verdicts() {
    let (Some(compat), site) = (compat(), any_site()) else { return };
    let pair = |name: &str, status| {
        check(&site, &format!("{compat}/plans/{name}.plan"), &format!("{compat}/plans/{name}.policy"), status)
    };
    assert_eq!(pair("agentcore__private-idp-ping-agent", 0), (18, vec![]));
    let nameless = "mcp_DeepWiki_MCP_Streamable_HTTP_Server_tools UNKNOWN";
    assert_eq!(pair("openai-agents__mcp__streamable_http_remote_example", 1).1, [nameless]);
    let sample =
        check(&site, &format!("{compat}/plans/sample_plan.txt"), &format!("{compat}/policies/policy.txt"), 0);
    assert_eq!(sample, (4, vec![]));
}

#[test]
fn only_its_progress_safe_flow_policy_gates_a_run() {
    let (Some(compat), site) = (compat(), any_site()) else { return };
    super::write_plan(&site, "action a file_open /usr/ open=read");
    for (name, status, says) in [
        ("hotl", 0, ""),
        ("uncertified", 125, "not progress-safe"),
        ("example", 125, "example_policy.cfg:40: this matches a field"),
    ] {
        let flow = format!("{compat}/flow/{name}_policy.cfg");
        site.varek(&["plan", "check", super::PLAN, "--flow-policy", &flow]).exited(0).said(says);
        let run = site.run("").options(&["--plan", super::PLAN, "--flow-policy", &flow]);
        run.output(&["true"]).exited(status).said(says);
    }
}
