//! Steps, flows and the breaker, before any command starts.

use std::process::Stdio;

use varek_tests::{Finished, Launch, Site, any_site};

use super::{PLAN, audited, write_plan};

const FLOW: &str = "label SECRET 0
sticky SECRET
refusal_budget 3
session_refusal_budget 7
on_exhaustion terminal abort
rule file_open
  match target $WORK/secret*
  origin SECRET
rule process_exec
  match target /usr/bin/sha256sum
  permit_in SECRET
  declassify SECRET
rule process_exec
  permit_in SECRET
rule net_connect
  deny_in SECRET
rule abort
";

/// A secret that passes through `program` on its way out.
fn leak(secret: &str, program: &str) -> String {
    format!(
        "action read file_open $WORK/{secret} open=read
         action pass process_exec /usr/bin/{program}
         action send net_connect 127.0.0.1:9
         edge read pass
         edge pass send"
    )
}

fn with_flow<'a>(site: &'a Site, plan: &str, session: &str) -> Launch<'a> {
    if !site.has("$SITE/policies/flow") {
        site.write("$SITE/policies/flow", site.expand(FLOW));
    }
    let options = ["--plan", plan, "--flow-policy", "$SITE/policies/flow", "--session", session];
    site.run("allow host 127.0.0.1:9").options(&options).options(&["--breaker-state", "$WORK/counts"])
}

/// The run, and its gate's status.
fn submit(site: &Site, plan: &str, session: &str) -> (Finished, String) {
    write_plan(site, plan);
    let run = with_flow(site, PLAN, session).options(&["--gate-status", "status"]).shell(": >ran");
    assert_eq!(std::fs::remove_file(site.path("ran")).is_ok(), run.status.success(), "{}", run.stderr);
    (run, site.read("status"))
}

#[test]
fn each_kind_of_step_gets_its_verdict_and_rule() {
    let site = any_site();
    site.install("$PROBE", "$SITE/outside/bin/server");
    site.make("link->secrets/key secrets/key=x");
    let rules = "proxy inspect
        credential token from env:TOKEN
        credential unused from env:UNUSED
        mcp server tool exec $SITE/outside/bin/server
        allow path /for-tool/ for=tool
        deny path $WORK/secrets/
        deny path /log/ +O_TRUNC
        allow path /log/
        allow host m.example.com:443
        deny mcp https://m.example.com/mcp tools/call drop
        allow mcp https://m.example.com/mcp tools/call * credential=token";
    let policy = site.run(rules).policy.unwrap().display().to_string();
    let check = |text: &str| {
        write_plan(&site, text);
        site.varek(&["plan", "check", PLAN, "--policy", &policy])
    };
    for (step, verdict, says) in [
        ("file_open $WORK/a/../secrets/key", "UNSATISFIED", ".policy:6: deny path"),
        ("file_open $WORK/", "SATISFIED", "/secrets/x is still refused by "),
        ("file_open $WORK/link", "SATISFIED", "/secrets/key, which is UNSATISFIED"),
        ("file_open /usr/x open=read", "SATISFIED", "allow path /usr/ readonly"),
        ("file_open /usr/x", "UNKNOWN", "say which with `open=`"),
        ("file_open /log/x", "UNKNOWN", "some other open UNSATISFIED"),
        ("file_open /log/x open=O_WRONLY|O_APPEND", "SATISFIED", ""),
        ("file_open /log/x open=O_RDWR|O_TRUNC", "UNSATISFIED", ""),
        ("file_open log", "UNKNOWN", "not absolute"),
        ("file_open /log/x opne=read", "UNKNOWN", "takes no `opne`"),
        ("file_open $STATE/log.key open=read", "UNSATISFIED", "keystone"),
        ("file_open /for-tool/x as=tool", "SATISFIED", ""),
        ("file_open /for-tool/x", "UNKNOWN", "no rule allows it"),
        ("file_open /log/x open=read as=nobody", "UNKNOWN", "no sub-agent"),
        ("net_connect M.example.com:443", "SATISFIED", ""),
        ("net_connect m.example.com:80", "UNKNOWN", ""),
        ("process_exec /usr/bin/env", "SATISFIED", ""),
        ("process_exec $WORK/tool", "UNKNOWN", ""),
        ("mcp_call https://m.example.com/mcp name=add", "SATISFIED", ""),
        ("mcp_call https://m.example.com/mcp name=drop", "UNSATISFIED", ""),
        ("mcp_call https://m.example.com/mcp", "SATISFIED", "some tools are still refused"),
        ("mcp_call https://m.example.com/mcp method=ping", "UNKNOWN", ""),
        ("mcp_call https://n.example.com/mcp", "UNKNOWN", "its host"),
        ("subagent tool", "SATISFIED", "mcp server tool"),
        ("subagent tool exec=/usr/bin/env", "UNKNOWN", "has no `subagent=tool`"),
        ("credential token", "SATISFIED", ""),
        ("credential unused", "UNKNOWN", ""),
        ("send_http x", "UNKNOWN", "no rule decides"),
    ] {
        let report = check(&format!("plan 1.35\naction a {step}")).exited((verdict != "SATISFIED").into());
        assert!(report.stdout.starts_with(verdict), "{step}: {}", report.stdout);
        report.said(says);
    }
    check("").exited(1).said("plan:1: the plan has no actions");
    let pair = "action a file_open $WORK/a\naction b file_open $WORK/b\nedge a b\n";
    check(&format!("{pair}edge b a")).exited(1).said("plan:4: this edge closes a cycle: a -> b -> a");
    check(&format!("{pair}edge b c")).exited(2).said("plan:4: unknown label `c`");
    check(pair).exited(0);
    site.varek(&["plan", "check", PLAN, "--policy", &policy, "--dot"]).exited(0).said("\"a\" -> \"b\";");
}

#[test]
fn a_refused_plan_starts_nothing_and_leaves_a_signed_stream() {
    let site = any_site();
    let run = || site.run("deny path $WORK/closed").options(&["--plan", PLAN, "--gate-status", "status"]);
    write_plan(&site, "action open file_open $WORK/ran\naction shut file_open $WORK/closed");
    let refused = run().shell(": >ran").exited(4).said("plan:2: UNSATISFIED shut");
    assert_eq!((site.has("ran"), &*site.read("status")), (false, "TERMINAL_DENY\n"));
    let stream = audited(&site, &refused);
    assert_eq!(stream.event("plan_step").text("label"), "shut");
    assert_eq!(stream.event("plan_step").0["policy_line"], 1);
    assert_eq!(stream.event("plan_gate").text("verdict"), "UNSATISFIED");
    assert!(!stream.event("run_end").text("sig").is_empty() && stream.decisions().count() == 0);

    write_plan(&site, "action open file_open $WORK/ran\nactoin");
    run().shell(": >ran").exited(125);
    assert!(site.read("status").starts_with("ERROR ") && !site.has("ran"));
    site.write("status", "PASS\n");
    run().options(&["--no-such-option"]).shell(": >ran").exited(125);
    assert!(site.read("status").starts_with("ERROR "));

    // Without --hold-to-plan the run is not bound by its steps.
    write_plan(&site, "action open file_open $WORK/ran");
    let passed = run().shell(": >ran; : >unplanned; exit 3").exited(3);
    assert_eq!(site.read("status"), "PASS\n");
    let digest = audited(&site, &passed).event("plan_gate").text("plan_sha256").to_owned();
    assert_eq!(Finished::of(&site, site.command(&["sha256sum", PLAN]), None).stdout[..64], digest);
    for format in ["cyclonedx", "ocsf"] {
        site.varek(&["export", passed.log(), "--format", format]).exited(0).said(&digest);
    }
}

#[test]
fn a_secret_is_refused_with_its_route_unless_it_is_declassified() {
    let site = any_site();
    let (refused, _) = submit(&site, &leak("secret", "cat"), "s");
    let refused = refused.exited(3).said("SECRET reaches it by read -> pass -> send");
    let stream = audited(&site, &refused);
    let gate = stream.event("plan_gate");
    assert_eq!([gate.text("node_axis"), gate.text("flow_axis")], ["SATISFIED", "UNSATISFIED"]);
    assert!(stream.event("plan_step").text("why").contains("read -> pass -> send"));
    for plan in [leak("secret", "sha256sum"), leak("public", "cat")] {
        assert_eq!(submit(&site, &plan, "s").1, "PASS\n");
    }
    let unclassified = leak("secret", "cat") + "\naction log file_open $WORK/log\nedge read log";
    submit(&site, &unclassified.replace("edge pass send", ""), "s")
        .0
        .exited(4)
        .said("needs `permit_in SECRET`");
}

#[test]
fn planners_end_at_exactly_their_budget_across_restarts() {
    let site = any_site();
    let expect = |secret: &str, session, code, line: &str| {
        let (run, status) = submit(&site, &leak(secret, "cat"), session);
        assert_eq!((run.status.code(), status.trim_end()), (Some(code), line), "{}", run.stderr);
    };
    expect("secret", "same", 3, "REFUSED_RETRYABLE 1/3 session 1/7");
    // A rehearsal counts nothing.
    with_flow(&site, PLAN, "same")
        .options(&["--check-startup"])
        .output(&["true"])
        .exited(125)
        .said("refused");
    expect("./secret", "same", 3, "REFUSED_RETRYABLE 2/3 session 2/7");
    for _ in 0..2 {
        expect("secret", "same", 5, "TERMINAL_ACTION abort");
    }
    for count in 1..7 {
        expect(&format!("secret{count}"), "new", 3, &format!("REFUSED_RETRYABLE 1/3 session {count}/7"));
    }
    expect("secret7", "new", 5, "TERMINAL_ACTION abort");
    expect("public", "new", 0, "PASS");

    site.write("counts", site.read("counts").replace(":7", ":0"));
    for secret in ["secret", "public"] {
        let (run, status) = submit(&site, &leak(secret, "cat"), "new");
        run.exited(125).said("damaged");
        assert!(status.starts_with("ERROR "));
    }
}

#[test]
fn twenty_planners_at_once_share_one_budget() {
    let site = any_site();
    for (session, plans, retries) in [("same", 1, 2), ("new", 20, 6)] {
        let names = Vec::from_iter((0..plans).map(|number| format!("$SITE/policies/{session}{number}")));
        for (number, name) in names.iter().enumerate() {
            site.write(name, site.expand(&leak(&format!("secret{number}"), "cat")));
        }
        let start = |at: usize| {
            with_flow(&site, &names[at % plans], session)
                .command(&["true"])
                .stderr(Stdio::null())
                .spawn()
                .unwrap()
        };
        let planners = Vec::from_iter((0..20).map(start));
        let mut codes = Vec::from_iter(planners.into_iter().map(|mut it| it.wait().unwrap().code().unwrap()));
        codes.sort();
        assert_eq!(codes, [vec![3; retries], vec![5; 20 - retries]].concat(), "{session}");
    }
}

#[test]
fn the_gates_files_are_closed_to_the_agent() {
    varek_tests::on_each_backend(|site| {
        submit(site, &leak("secret", "cat"), "s").0.exited(3);
        write_plan(site, &leak("public", "cat"));
        let run =
            with_flow(site, PLAN, "s").options(&["--gate-status", "status", "--rule", "allow path $SITE/"]);
        let mut agent = run.agent();
        agent.expect("write other x\nwrite $SITE/policies/other x\nwrite counts.new x -> EACCES");
        for name in [PLAN, "$SITE/policies/flow", "counts", "counts.lock", "status"] {
            agent.expect(&format!(
                "read {name} -> EACCES\nwrite {name} x -> EACCES\nunlink {name} -> EACCES\nrename other {name} -> EACCES"
            ));
        }
        agent.expect("rename $SITE/policies $SITE/moved -> failure");
        agent.finish();
    });
}
