//! What the stream, the reports and the exports say of user, agent and sub-agent.

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};
use varek_tests::on_each_backend;

use super::authority::{Authority, ID, SVID, TRUST};
use super::host_site;
use super::provider::Provider;

#[test]
fn every_record_names_the_user_and_a_double_fork_stays_its_sub_agents() {
    on_each_backend(|site| {
        let provider = Provider::start(site);
        let (expires, act) =
            (super::now() + 3600, json!({ "sub": "planner", "act": { "sub": "portal", "iss": "i" } }));
        let token = provider.token(json!({ "exp": expires, "act": act }));
        site.write(SVID, Authority::trusted(site).issue(&|_| ()).concat());
        site.install("$PROBE", "coder");
        site.make("own=x orphans=x closed=x");
        let rules = format!(
            "{}{TRUST}allow exec $WORK/coder subagent=coder\ndeny path $WORK/closed",
            provider.line()
        );
        let mut agent = provider.run_under(&rules, &token).options(&["--agent-svid", SVID]).agent();
        // The grandchild leaves its session, and reads only after the sub-agent itself has ended.
        site.write("daemon", "read _ <go; read _ <orphans; true <closed; echo >done");
        agent.expect(
            "mkfifo go
             mkfifo done
             run ./coder sh (setsid sh daemon >/dev/null 2>&1 &) -> ok 0 ok 0
             write go x
             read done
             read own -> ok x",
        );
        let run = agent.finish();
        let (stream, log) = (run.stream(), run.log());
        let start = &stream.event("run_start").0;
        let sha256 = hex::encode(digest(&SHA256, token.as_bytes()));
        let [key, _] = provider.keys();
        let canonical = format!(r#"{{"crv":"P-256","kty":"EC","x":{},"y":{}}}"#, key["x"], key["y"]);
        let thumbprint = super::provider::encode(digest(&SHA256, canonical.as_bytes()));
        let behalf = &start["on_behalf_of"];
        let user =
            json!({ "issuer": provider.url, "audience": "varek", "subject": "user-7", "expires": expires });
        assert_eq!(
            behalf["user"],
            super::provider::changed(user, json!({ "token_sha256": sha256, "key_thumbprint": thumbprint }))
        );
        assert_eq!(
            behalf["actors"],
            json!([{ "subject": "planner" }, { "subject": "portal", "issuer": "i" }])
        );
        assert_eq!((&behalf["agent"]["run"], &behalf["agent"]["spiffe_id"]), (&start["run"], &json!(ID)));

        let (agents, coders) = (json!(["user", "agent"]), json!(["user", "agent", "subagent:coder#1"]));
        assert!(stream.decisions().all(|record| record.0["obo"] == agents || record.0["obo"] == coders));
        assert_eq!(stream.event("subagent_settled").0["obo"], coders);
        for (name, whom) in [("/own", &agents), ("/orphans", &coders), ("/closed", &coders)] {
            let record = stream.find("file.open", name);
            assert_eq!((&record.0["obo"], record.text("via")), (whom, site.backend.decides_via()), "{name}");
        }

        let report = |arguments: &[&str]| site.varek(arguments).exited(0).stdout;
        let whom = format!("for user-7 of {}, through portal, through planner, as {ID}", provider.url);
        assert!(report(&["audit", log]).contains(&whom));
        let refusals = report(&["refusals", log, "--user", "user-7", "--subagent", "coder"]);
        assert!(refusals.contains(&whom) && refusals.contains("/closed"), "{refusals}");
        assert_eq!(report(&["refusals", log, "--user", "user-8"]), "no refusals\n");
        let runs = report(&["runs", "-n", "100000"]);
        assert!(
            runs.lines().any(|line| line.starts_with(start["run"].as_str().unwrap()) && line.contains(&whom))
        );

        let ocsf = report(&["export", log, "--format", "ocsf"]);
        let events = Vec::from_iter(ocsf.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        for event in &events {
            let named =
                [&event["actor"]["user"]["uid"], &event["ai_agent"]["uid"], &event["delegation"]["uid"]];
            assert_eq!(named, ["user-7", ID, &sha256]);
            assert_eq!(event["delegation"]["issuer_uid"], provider.url);
        }
        let orphans = events.iter().find(|event| event["file"]["name"] == "orphans").unwrap();
        assert_eq!(orphans["actor"]["app_uid"], "subagent:coder#1");

        let text = report(&["export", log, "--format", "cyclonedx"]);
        let bom: Value = serde_json::from_str(&text).unwrap();
        let has = |component: &Value, name: &str, value: &str| {
            component["properties"].as_array().unwrap().contains(&json!({ "name": name, "value": value }))
        };
        let whole = &bom["metadata"]["component"];
        assert!(
            has(whole, "varek:on_behalf_of.user", "user-7") && has(whole, "varek:on_behalf_of.spiffe_id", ID)
        );
        let by_coder = |name: &str| {
            let found =
                bom["components"].as_array().unwrap().iter().find(|it| it["name"] == site.expand(name));
            has(found.unwrap(), "varek:subagent", "coder")
        };
        assert!(by_coder("$WORK/orphans") && !by_coder("$WORK/own"));

        let written = [std::fs::read_to_string(log).unwrap(), ocsf, text, run.stderr.clone()].concat();
        assert!(token.split('.').skip(1).all(|part| !written.contains(part)));
    });
}

#[test]
fn a_subject_cannot_drive_the_terminal_nor_a_login_pass_for_it() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    let launch = provider.run(&provider.token(json!({ "sub": "a\u{1b}[2J\nPASS" })));
    let run = launch.under(&["env", "LOGNAME=claimed"]).shell("true <../outside/token || true");
    for command in ["audit", "refusals"] {
        let text = site.varek(&[command, run.log()]).exited(0).said("[2J").stdout;
        assert!(!text.contains('\u{1b}') && !text.contains("\nPASS of"), "{text}");
    }
    site.varek(&["refusals", run.log(), "--user", "claimed"]).said("no refusals");
}

#[test]
fn a_grant_holds_for_the_verified_user_or_workload_and_no_other() {
    let Some(site) = &host_site() else { return };
    let provider = Provider::start(site);
    site.write(SVID, Authority::trusted(site).issue(&|_| ()).concat());
    let rules = format!("{}{TRUST}ask path $WORK/out write", provider.line());
    let run = provider.run_under(&rules, &provider.token(json!({})));
    let run = run.options(&["--agent-svid", SVID, "--ask-timeout", "0"]);
    let (policy, mut agent) = (run.policy.as_ref().unwrap().to_str().unwrap(), run.agent());
    for (principal, outcome) in [
        (format!("user:{}#user-8", provider.url), "EACCES"),
        ("user:https://elsewhere.example#user-7".into(), "EACCES"),
        (format!("{ID}2"), "EACCES"),
        (format!("user:{}#user-7", provider.url), "success"),
        (ID.into(), "success"),
    ] {
        site.varek(&["grant", "--policy", policy, "--principal", &principal, "write", "out"]).exited(0);
        agent.expect(&format!("write out x -> {outcome}"));
    }
    site.varek(&["audit", agent.finish().log()]).exited(0);
}
