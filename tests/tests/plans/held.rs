//! Runs that are held to their plans.

use varek_tests::{SYSTEM_RULES, Server, Stream, WORKSPACE_RULES, any_site, on_each_backend};

use super::{PLAN, RUNTIME, audited, held};
use crate::egress::world::World;

#[track_caller]
fn assert_outside(stream: &Stream, action: &str, ending: &str) {
    let refusal = stream.about(ending).into_iter().find(|it| it.text("action") == action && !it.allowed());
    let words = refusal.map(|it| [it.text("rule"), it.text("decision_raw")]);
    assert_eq!(words, Some(["outside_plan", "ALLOW"]), "{action} {ending}: {:?}", stream.refusals());
}

#[test]
fn a_call_that_the_policy_allows_and_the_plan_omits_is_refused() {
    on_each_backend(|site| {
        site.make("in/deep/a=1 in/denied=x input=2 out/ outer=3 one=4 ../outside/file=5");
        let (planned, other) = (Server::tcp("planned"), Server::tcp("other"));
        let (planned, other) = (planned.address, other.address);
        let rules = format!("deny path $WORK/in/denied\nallow host {planned}\nallow host {other}");
        let steps = format!(
            "action in file_open $WORK/in/ open=read
             action out file_open $WORK/out/
             action one file_open $WORK/one
             action true process_exec /bin/true
             action api net_connect {planned}"
        );
        let omitted = format!(
            "read input -> ?\nwrite outer x -> ?\nwrite in/deep/a x -> ?\nappend in/deep/a x -> ?\nmkdir in/new -> ?
             list . -> ?\nrun /usr/bin/env true -> ?\nrun $PROBE ping -> ?\nconnect {other} -> ?\nunlink outer -> ?"
        );
        let mut agent = held(site, site.run(&rules), &steps).agent();
        agent.expect(&format!(
            "read in/deep/a -> ok 1\nlist in\nstat $SITE\ncd $SITE\ncd $WORK\nwrite one x\nrun /bin/true
             mkdir out/a\nwrite out/a/b x\nrename out/a out/c\nconnect {planned} -> ok planned
             read in/denied -> EACCES\nread ../outside/file -> EACCES"
        ));
        agent.expect(&omitted.replace('?', "EACCES"));
        let stream = audited(site, &agent.finish());
        assert_outside(&stream, "file.open", "/input");
        assert_outside(&stream, "file.unlink", "/outer");
        assert_outside(&stream, "process.exec", "/env");
        assert_outside(&stream, "net.connect", &other.to_string());
        assert_eq!(stream.find("file.open", "/input").text("via"), site.backend.decides_via());
        assert_eq!(stream.find("file.open", "/denied").text("rule"), "policy_match");
        assert_eq!(stream.find("file.open", "/outside/file").text("rule"), "default_deny_unknown");

        let mut unheld = site.run(&rules).options(&["--plan", PLAN]).agent();
        unheld.expect(&omitted.replace('?', "success"));
        let placement = |stream: &Stream| stream.event("run_start").0["placement"].clone();
        assert_eq!(placement(&stream), placement(&unheld.finish().stream()));
    });
}

#[test]
fn require_plan_admits_only_a_held_run() {
    let site = any_site();
    held(&site, site.run("require plan"), "").output(&["true"]).exited(0);
    for options in [&[][..], &["--plan", PLAN], &["--dry-run"]] {
        site.run("require plan").options(options).output(&["true"]).exited(125).said("--hold-to-plan");
    }
}

#[test]
fn a_reload_keeps_the_plan() {
    on_each_backend(|site| {
        site.make("in/a=1 in/b=2 other=3");
        let reload = |log: &std::path::Path, rules: &str| {
            let text = std::fs::read_to_string(log).unwrap();
            let start: serde_json::Value = serde_json::from_str(text.lines().next().unwrap()).unwrap();
            site.write(
                "$SITE/policies/next",
                site.expand(&format!("{rules}{WORKSPACE_RULES}{SYSTEM_RULES}")),
            );
            site.varek(&["policy", "reload", start["run"].as_str().unwrap(), "$SITE/policies/next"])
        };
        let run = held(site, site.run("deny path $WORK/in/a"), "action in file_open $WORK/in/ open=read");
        let mut agent = run.agent();
        agent.expect("read in/a -> EACCES\nread in/b\nread other -> EACCES");
        reload(&run.log, "require plan\ndeny path $WORK/in/b").exited(0);
        agent.expect("read in/a\nread in/b -> EACCES\nread other -> EACCES\nwrite in/a x -> EACCES");
        audited(site, &agent.finish());

        let run = site.run("");
        let agent = run.agent();
        reload(&run.log, "require plan").exited(1).said("not held");
        agent.finish();
    });
}

#[test]
fn a_sub_agent_is_held_to_its_own_steps() {
    on_each_backend(|site| {
        site.install("$PROBE", "$SITE/outside/bin/server");
        site.make("agents=1 servers=2");
        let own = format!("{SYSTEM_RULES}{WORKSPACE_RULES}");
        let own =
            String::from_iter(own.lines().filter(|it| !it.is_empty()).map(|it| format!("{it} for=tool\n")));
        let runtime = RUNTIME.lines().skip(1).map(|it| it.replace("action ", "action tool_") + " as=tool\n");
        let steps = String::from_iter(runtime)
            + "action start subagent tool
               action agents file_open $WORK/agents
               action servers file_open $WORK/servers as=tool";
        let run = site.run(&format!("mcp server tool exec $SITE/outside/bin/server\n{own}"));
        let mut agent = held(site, run, &steps).agent();
        agent.expect(
            "read agents -> ok 1
             read servers -> EACCES
             run ../outside/bin/server read servers -> ok 0 ok 2
             run ../outside/bin/server read agents -> ok 0 EACCES",
        );
        assert_outside(&audited(site, &agent.finish()), "file.open", "/agents");
    });
}

#[test]
fn names_tools_and_credentials_are_held() {
    const HOSTS: &str = "allow host allowed.example.com:443\nallow host other.example.com:443";
    const STEPS: &str = "action curl process_exec /usr/bin/curl
        action ca file_open $SITE/world/ca.crt open=read
        action api net_connect allowed.example.com:443\n";
    const START: &str = r#"
        get() { curl -sS --max-time 50 "$@"; }
        call() { get -H 'Content-Type: application/json' https://allowed.example.com/mcp \
            -d '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"'$1'"}}'; }
    "#;
    on_each_backend(|site| {
        let world = World::new(site);
        let script = "export CURL_CA_BUNDLE=$SITE/world/ca.crt
            get https://allowed.example.com/hello; if get https://other.example.com/hello; then exit 1; fi";
        for rules in [HOSTS, "use everything"] {
            let run = held(site, world.run(rules), STEPS).shell(&format!("{START}{script}"));
            let stream = audited(site, &run.exited(0).said("greetings"));
            let is_outside = |it: &varek_tests::Record| it.text("rule") == "outside_plan";
            assert!(
                stream.0.iter().any(|it| is_outside(it) && it.0.to_string().contains("other.example")),
                "{rules}"
            );
        }
        world.never_saw(&["other.example.com"]);

        site.write("$SITE/outside/token", "value");
        let rules = format!(
            "proxy inspect\n{HOSTS}\ncredential api from file:$SITE/outside/token
             allow mcp https://allowed.example.com/mcp tools/call
             allow request GET https://allowed.example.com/private credential=api header=X-Key"
        );
        let script = format!(
            "{START}call add; call drop; get -H \"X-Key: ${{VAREK_CRED_API}}\" https://allowed.example.com/private"
        );
        let steps = format!("{STEPS}action add mcp_call https://allowed.example.com/mcp name=add\n");
        let run = held(site, world.run(&rules), &steps).shell(&script).exited(0).said("no step of the plan");
        let stream = audited(site, &run);
        assert!(stream.find("net.mcp", "#add").allowed());
        assert_outside(&stream, "net.mcp", "#drop");
        assert_outside(&stream, "net.request", "/private");
        world.never_saw(&["/private"]);

        let wider = steps.replace(" name=add", "") + "action key credential api";
        let first = held(site, world.run(&rules), &wider).shell(&script).exited(0);
        assert!(
            world.log("web.log").contains("X-Key=value") && first.stream().find("net.mcp", "#drop").allowed()
        );

        site.varek(&["plan", "generate", "--from", "stream", first.log(), "--no-runtime", "-o", PLAN])
            .exited(0);
        let again = world.run(&rules).options(&["--plan", PLAN, "--hold-to-plan"]).shell(&script).exited(0);
        assert!(
            again.stream().find("net.request", "/private").allowed()
                && again.stream().find("net.mcp", "#drop").allowed()
        );
    });
}
