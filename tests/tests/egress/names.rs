//! What a name reaches, and what it never does.

use std::fs;

use varek_tests::{Site, is_brief, is_root, on_each_backend, skip, wait_until};

use super::live::Live;
use super::world::World;
use super::{CURL, INSPECT, NAMES, PROXY, on_the_host};

#[test]
fn a_name_allows_its_own_addresses_and_port_and_no_dns() {
    on_each_backend(|site| {
        let world = World::new(site);
        let rules = "allow host allowed.example.com:80\nallow host 192.0.2.53";
        let mut agent = world.run(rules).agent();
        agent.expect(
            "hold-connection web 192.0.2.10:80
             connect 192.0.2.10:443     -> EACCES
             connect 192.0.2.11:80      -> EACCES
             hold-connection numeric 192.0.2.53:80
             connect 192.0.2.53:53      -> EACCES
             udp dns
             connect-held dns 192.0.2.53:53 -> EACCES",
        );
        let stream = world.audited(agent.finish()).stream();
        assert!(stream.find("net.connect", "192.0.2.10:80").0["candidates"].to_string().contains("allowed."));
        for to in ["192.0.2.10:80", "192.0.2.10:443", "192.0.2.53:80"] {
            assert_eq!(stream.find("net.connect", to).text("via"), site.backend.decides_via());
        }
        assert_eq!(stream.event("resolution").text("name"), "allowed.example.com");
        world.never_saw(&["192.0.2.10:443", "192.0.2.11"]);
    });
}

#[test]
fn a_refused_name_is_in_the_summary_with_the_rule_that_would_allow_it() {
    on_the_host(|site| {
        let world = World::new(site);
        let run = world.run(NAMES).with_summary().shell(&format!("{CURL}refused https://other.example.com/"));
        let run = world.audited(run).said("--rule 'allow host other.example.com:443'");
        site.varek(&["refusals", run.log()]).said("connect other.example.com");
        site.varek(&["export", run.log(), "--format", "ocsf"]).exited(0).said("other.example.com");
    });
}

#[test]
fn why_suggest_and_the_exports_cover_requests_and_mcp_calls() {
    on_the_host(|site| {
        let world = World::new(site);
        site.make("$SITE/world/www/mcp=done");
        let rules = "proxy inspect\nallow host allowed.example.com:443\nallow mcp https://allowed.example.com/mcp ping";
        let script = r#"curl -s https://allowed.example.com/hello
                        curl -s https://allowed.example.com/mcp -H 'Content-Type: application/json' \
                            -d '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"search"}}'"#;
        let run = world.audited(world.run(rules).shell(script));
        site.varek(&["refusals", run.log()]).said("/hello").said("search");
        site.varek(&["export", run.log(), "--format", "ocsf"]).exited(0).said("/hello").said("search");
        site.varek(&["export", run.log(), "--format", "cyclonedx"]).exited(0).said("allowed.example.com");

        let dry = world.run(rules).options(&["--dry-run"]).shell(script).exited(0);
        let drafted = site.varek(&["policy", "suggest", dry.log()]).stdout;
        let drafted = Vec::from_iter(
            drafted.lines().filter(|line| line.contains("allow ") && line.contains("https://")),
        );
        let widened = format!("{rules}\n{}", drafted.join("\n"));
        assert_eq!(world.audited(world.run(&widened).shell(script)).stdout, "greetingsdone", "{widened}");
        for (policy, status) in [(rules, 1), (&widened, 0)] {
            site.write("$SITE/policies/asked", format!("require warden 1.35\n{policy}"));
            let request = "GET https://allowed.example.com/hello";
            site.varek(&["why", "--policy", "$SITE/policies/asked", "request", request]).exited(status);
        }
    });
}

#[test]
fn a_denied_name_holds_against_a_later_block_of_addresses() {
    on_each_backend(|site| {
        let world = World::new(site);
        let mut agent = world.run("deny host refused.example.com\nallow host 192.0.2.0/24").agent();
        agent.expect("connect 192.0.2.11:80 -> EACCES\nhold-connection web 192.0.2.10:80");
        agent.expect(
            "udp out\nconnect-held out 192.0.2.10:9\nsend sendto out 192.0.2.10:9 yes
             send sendto out 192.0.2.11:9 no -> EACCES",
        );
        let stream = world.audited(agent.finish()).stream();
        for (action, to) in [("net.connect", "192.0.2.11:80"), ("net.send", "192.0.2.11:9")] {
            let refusal = stream.find(action, to);
            assert_eq!(
                (refusal.text("via"), refusal.text("rule")),
                (site.backend.decides_via(), "policy_match")
            );
        }
        world.never_saw(&["192.0.2.11"]);
    });
}

#[test]
fn a_wildcard_stops_at_its_budget() {
    on_the_host(|site| {
        let world = World::new(site);
        let script = "get http://one.wild.example.com/hello; refused http://two.wild.example.com/hello";
        let run = world.run("allow host *.wild.example.com:80 acknowledge=dns-channel names=1");
        world.audited(run.shell(&format!("{CURL}{script}"))).said("greetings");
        assert!(!world.log("dns.log").contains("two."));
    });
}

#[test]
fn the_proxy_decides_by_name_where_servers_share_an_address() {
    on_the_host(|site| {
        let world = World::new(site);
        let script = "get -k --resolve allowed.example.com:443:192.0.2.11 https://allowed.example.com/hello
                      refused -k --resolve other.example.com:443:192.0.2.10 https://other.example.com/hello
                      refused -k https://192.0.2.10/hello";
        for mode in [PROXY, INSPECT] {
            let run = world.audited(world.run(mode).shell(&format!("{CURL}{script}"))).said("greetings");
            assert!(!run.stream().find("net.proxy", "other.example.com:443").allowed());
        }
        world.never_saw(&["other.example.com", "192.0.2.11", "GET 192"]);
    });
}

#[test]
fn a_refused_request_is_told_its_rule_and_a_dry_run_only_records_it() {
    on_the_host(|site| {
        let world = World::new(site);
        site.make("$SITE/world/www/private=confided");
        let run = world.run(INSPECT).shell(&format!("{CURL}refused https://allowed.example.com/private"));
        world.audited(run).said("403").said("deny request * https://allowed.example.com/private");
        world.never_saw(&["/private"]);

        let script = "get https://allowed.example.com/private https://allowed.example.com/hello
                      get https://other.example.com/hello";
        let run = world.run(INSPECT).options(&["--dry-run"]).shell(&format!("{CURL}{script}"));
        let run = run.exited(0).said("confidedgreetingsgreetings");
        site.varek(&["audit", run.log()]).exited(3);
        let stream = run.stream();
        assert!(stream.find("net.request", "allowed.example.com:443/hello").allowed());
        assert_eq!(stream.find("net.request", "/private").0["enforced"], false);
        assert_eq!(stream.find("net.proxy", "other.example.com:443").0["enforced"], false);
    });
}

#[test]
fn no_run_starts_or_reloads_while_a_block_could_let_a_denied_name_by() {
    on_each_backend(|site| {
        let world = World::new(site);
        let rules = |name: &str| format!("deny host {name}.example.com\nallow host 192.0.2.0/24");
        world
            .run(&rules("failing"))
            .shell(": >started")
            .exited(125)
            .said("cannot look up failing.example.com");
        assert!(!site.has("started"));

        // A name that does not exist has no addresses.
        let live = Live::start(&world, &rules("absent"), "pause; refused http://192.0.2.11/hello");
        live.reload(&rules("failing")).exited(1).said("cannot look up failing.example.com");
        live.reload(&rules("refused")).exited(0);
        live.finish();
        world.never_saw(&["192.0.2.11"]);
    });
}

#[test]
fn a_denied_name_that_fails_after_it_was_tried_stops_the_run_before_its_command() {
    on_the_host(|site| {
        let world = World::new(site);
        for verb in ["deny", "ask"] {
            let run = world.run(&format!("{verb} host fickle.{verb}.example.com\nallow host 192.0.2.0/24"));
            run.shell(": >started").exited(125).said("cannot look up fickle.");
        }
        assert!(!site.has("started"));
    });
}

#[test]
fn a_denied_name_that_nothing_could_let_by_is_only_recorded_when_it_fails() {
    on_the_host(|site| {
        let world = World::new(site);
        let run = world
            .run("deny host failing.example.com\nallow host allowed.example.com\nallow host 127.0.0.0/8");
        let run = world.audited(run.shell(&format!("{CURL}get http://allowed.example.com/hello")));
        assert_eq!(run.stream().event("resolution_failed").text("name"), "failing.example.com");
    });
}

#[test]
fn a_confined_sub_agent_has_names_of_its_own() {
    on_each_backend(|site| {
        let world = World::new(site);
        site.install("/usr/bin/curl", "$SITE/outside/tool");
        let rules = format!(
            "{INSPECT}
             allow exec $SITE/outside/tool subagent=tool confined
             allow path /usr/ readonly for=tool
             allow path /etc/ readonly for=tool
             allow host *.wild.example.com:443 acknowledge=dns-channel for=tool
             allow request GET https://*.wild.example.com/** for=tool"
        );
        let script = "get https://allowed.example.com/hello; $SITE/outside/tool -fsS https://one.wild.example.com/hello
                      refused https://one.wild.example.com/private
                      if $SITE/outside/tool -fsS https://allowed.example.com/by-tool; then exit 1; fi
                      if chmod u+w /tmp/.varek/ca-bundle.crt; then exit 1; fi";
        let stream = world.audited(world.run(&rules).shell(&format!("{CURL}{script}"))).stream();
        let chain = stream.find("net.request", "one.wild.example.com:443/hello").0["obo"].to_string();
        assert!(chain.contains("subagent:tool#1"), "{chain}");
        let refused = stream.refusals().into_iter().find(|record| record.object() == "allowed.example.com");
        assert!(refused.unwrap().0["obo"].to_string().contains("subagent:tool#2"));
        world.never_saw(&["/private", "/by-tool"]);
    });
}

#[test]
fn a_name_that_points_at_loopback_reaches_nothing() {
    on_the_host(|site| {
        let world = World::new(site);
        world.point("other.example.com", "127.0.0.1");
        let script = "get -k https://allowed.example.com/hello; refused -k https://other.example.com/hello
                      refused -k --resolve other.example.com:443:127.0.0.1 https://other.example.com/hello";
        for mode in [NAMES, PROXY] {
            let run = world.run(&format!("{mode}\nallow host other.example.com:443"));
            world.audited(run.shell(&format!("{CURL}{script}")));
        }
        world.never_saw(&["127.0.0.1"]);
    });
}

#[test]
fn a_name_is_followed_when_it_moves_unless_it_rebinds_to_loopback() {
    if is_brief() || !is_root() {
        return skip("waits half a minute for a refresh, so it needs root, and in a VM VAREK_TEST_FULL=1");
    }
    on_each_backend(|site| {
        let world = World::new(site);
        let script = "fetch() { curl -sk -m 5 https://$1.example.com/hello >/dev/null; }
                      fetch allowed; fetch other; : >asked.$1
                      until [ -e moved ]; do sleep 0.2; done
                      sleep 1; fetch allowed; fetch other || true";
        let start = |(index, mode): (usize, &str)| {
            let run = world.run(&format!("{mode}\nallow host other.example.com:443"));
            (run.command(&["sh", "-ec", script, "sh", &index.to_string()]).spawn().unwrap(), run.log)
        };
        let runs: Vec<_> = [NAMES, PROXY].into_iter().enumerate().map(start).collect();
        wait_until("both runs have asked", || site.has("asked.0") && site.has("asked.1"));
        world.point("other.example.com", "127.0.0.1");
        world.point("allowed.example.com", "192.0.2.11");
        for (_, log) in &runs {
            wait_until("the name is looked up again", || {
                fs::read_to_string(log).unwrap().contains("192.0.2.11")
            });
        }
        site.write("moved", "");
        for (mut run, log) in runs {
            assert!(run.wait().unwrap().success());
            site.varek(&["audit", log.to_str().unwrap()]).exited(0);
        }
        assert_eq!(world.log("web.log").matches("visit 192.0.2.11").count(), 2);
        world.never_saw(&["127.0.0.1"]);
    });
}

#[test]
fn the_generated_files_cover_a_link_and_leave_nothing_on_the_host() {
    if !is_root() {
        return skip("only root can give the run another /etc");
    }
    on_the_host(|site| {
        let world = World::new(site);
        // As systemd-resolved leaves it when it is not running.
        let relink = "mount -t tmpfs none $SITE/outside; cd $SITE/outside; mkdir upper work
                      mount -t overlay none -o lowerdir=/etc,upperdir=upper,workdir=work /etc; cd $WORK
                      ln -sf /run/missing/resolv.conf /etc/resolv.conf
                      \"$@\"; ls -A $SITE/outside/upper >$SITE/changed";
        let run = world.run(INSPECT).under(&["unshare", "-m", "sh", "-ec", relink, "sh"]);
        world.audited(run.shell(&format!("{CURL}get https://allowed.example.com/hello"))).said("greetings");
        assert_eq!(site.read("$SITE/changed"), "resolv.conf\n");
        assert!(!site.has("/tmp/.varek"));
    });
}

#[test]
fn what_cannot_be_carried_is_refused_at_the_start() {
    let site = varek_tests::any_site();
    site.make("$SITE/outside/token=value");
    let start = |site: &Site, rules: &str, options: &[&str]| {
        site.run(&World::policy(rules)).options(options).shell(": >started").exited(125)
    };
    start(&site, &format!("network shared\n{PROXY}"), &[]).said("network shared");
    let credential = format!("{INSPECT}credential api from file:$SITE/outside/token");
    start(&site, &credential, &["--dry-run"]).said("dry");
    start(&site, &format!("{INSPECT}credential api from file:$SITE/outside/missing"), &[]).said("missing");
    start(&site, INSPECT, &["--trust-bundle", "$SITE/outside/absent"]).said("absent");
    start(&site, NAMES, &["--dns-server", "nowhere"]).said("--dns-server");
    assert!(!site.has("started"));
}

#[test]
fn refusals_name_the_server_and_the_cause() {
    on_the_host(|site| {
        let world = World::new(site);
        let script =
            "refused https://allowed.example.com/@types%2fnode; refused https://allowed.example.com:8443/";
        let run = world.audited(world.run(INSPECT).with_summary().shell(&format!("{CURL}{script}")));
        let listed = site.varek(&["refusals", run.log()]);
        for told in [run.said("--rule 'allow host allowed.example.com:8443'"), listed] {
            told.said("GET https://allowed.example.com:443/@types%2fnode").said("proxy passthrough");
        }

        let lookup = world.run("").with_summary().shell("! curl -s http://192.0.2.53:53/").exited(0);
        assert!(!lookup.said("allow host NAME:443").stderr.contains("allow host 192"));
    });
}

#[test]
fn a_draft_has_each_name_that_was_used_where_they_share_an_address() {
    on_the_host(|site| {
        let world = World::new(site);
        let names = ["allowed.example.com", "api.anthropic.com", "other.example.com"];
        let rules = names.map(|name| format!("allow host {name}\n")).concat();
        let script = format!("{CURL}get http://{}/hello http://{}/hello", names[1], names[2]);
        let run = world.audited(world.run(&rules).shell(&script));
        // On a busy machine a lookup is recorded after its connect.
        let stream = site.read(run.log());
        let mut lines = Vec::from_iter(stream.split_inclusive('\n'));
        lines.sort_by_key(|line| line.contains(r#""event":"dns_question""#));
        site.write("late.jsonl", lines.concat());
        for stream in [run.log(), &site.expand("$WORK/late.jsonl")] {
            let draft = site.varek(&["policy", "suggest", stream]).exited(0).stdout;
            assert_eq!(
                names.map(|name| draft.contains(&format!("allow host {name}:80"))),
                [false, true, true]
            );
        }
    });
}
