//! `ask` rules on hosts, listeners, requests and MCP calls.

use std::os::unix::net::UnixListener;

use varek_tests::{count, in_vm, on_each_backend, wait_until};

use super::live::Live;
use super::world::World;
use super::{INSPECT, on_the_host};

const WAITING: &[&str] = &["--ask-timeout", "10m"];

/// Starts `script`, in which `twice COMMAND` makes one call that is to be approved, and one to be denied.
fn start<'a>(world: &'a World, rules: &str, script: &str) -> Live<'a> {
    let script = format!(": >paused; twice() {{ get \"$@\"; refused \"$@\"; }}\n{script}");
    Live::launch(world, world.run(rules).options(WAITING), &script)
}

#[test]
fn a_host_is_reached_only_after_an_approval_with_or_without_the_proxy() {
    on_each_backend(|site| {
        let cases = [
            ("ask host allowed.example.com:443", "net.connect"),
            ("ask host 192.0.2.10:443\nallow host allowed.example.com:443", "net.connect"),
            ("proxy on\nask host allowed.example.com:443", "net.proxy"),
            ("proxy on\nask host 192.0.2.10:443\nallow host allowed.example.com:443", "net.proxy"),
            (
                "proxy inspect\nask host allowed.example.com:443\nallow request GET https://allowed.example.com/*",
                "net.proxy",
            ),
            (
                "proxy on\nproxy upstream http://192.0.2.53:3128\nask host allowed.example.com:443",
                "net.proxy",
            ),
        ];
        // Only the first two depend on the hooks, and emulation is slow.
        for (rules, action) in cases.into_iter().take(if in_vm() { count(2, usize::MAX) } else { usize::MAX })
        {
            let world = World::new(site);
            let live = start(&world, rules, "twice -k https://allowed.example.com/hello");
            let waiting = site.wait_for_ask(&live.launch);
            assert!(waiting["calls"].to_string().contains("allowed.example.com:443"), "{waiting}");
            assert_eq!(waiting["calls"].as_array().unwrap().len(), 1, "{waiting}");
            assert!(
                !rules.contains("ask host 192") || waiting["calls"].to_string().contains("192.0.2.10"),
                "{waiting}"
            );
            world.never_saw(&["visit"]);
            site.answer(&live.launch, &["approve"]);
            site.answer(&live.launch, &["deny"]);
            let stream = live.finish();
            let calls = Vec::from_iter(stream.decisions().filter(|record| record.text("action") == action));
            assert!(calls[0].allowed() && calls[0].0["approval"].is_object(), "{rules}");
            assert_eq!((calls.len(), calls[1].text("rule")), (2, "approval_denied"), "{rules}");
            assert_eq!(world.log("web.log").matches("visit 192.0.2.10").count(), 1);
        }
    });
}

#[test]
fn a_request_or_an_mcp_call_waits_alone_and_a_refusal_names_its_rule() {
    on_the_host(|site| {
        let world = World::new(site);
        site.make("$SITE/world/www/private=confided $SITE/world/www/mcp=done");
        let rules = format!(
            "{}ask mcp https://allowed.example.com/mcp tools/call erase",
            INSPECT.replace("deny", "ask")
        );
        let script = r#"twice https://allowed.example.com/private >said &
                        get https://allowed.example.com/hello; : >passed; wait $!
                        twice https://allowed.example.com/mcp -H 'Content-Type: application/json' \
                            -d '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"erase"}}'"#;
        let live = start(&world, &rules, script);
        site.wait_for_ask(&live.launch);
        wait_until("another request has passed", || site.has("passed"));
        world.never_saw(&["/private"]);
        for answer in ["approve", "deny", "approve", "deny"] {
            site.answer(&live.launch, &[answer]);
        }
        let stream = live.finish();
        let said = site.read("said");
        assert!(
            said.starts_with("confided")
                && said.contains("approval_denied")
                && said.contains("ask request *"),
            "{said}"
        );
        assert!(stream.find("net.mcp", "#erase").0["approval"].is_object());
        assert_eq!(["/private", "/mcp"].map(|path| world.log("web.log").matches(path).count()), [1, 1]);
    });
}

#[test]
fn an_approval_of_a_names_address_does_not_lift_its_request_rules() {
    on_the_host(|site| {
        let world = World::new(site);
        let rules = "proxy inspect\nask host allowed.example.com:80\nask host 192.0.2.0/24";
        let live = start(
            &world,
            rules,
            "refused --resolve allowed.example.com:80:192.0.2.10 http://allowed.example.com/hello",
        );
        site.answer(&live.launch, &["approve"]);
        assert!(!live.finish().find("net.request", "/hello").allowed());
        world.never_saw(&["GET"]);
    });
}

#[test]
fn repeats_of_an_approved_mcp_call_must_have_its_arguments() {
    on_the_host(|site| {
        let world = World::new(site);
        site.make("$SITE/world/www/mcp=done");
        let script = r#"erase() { $1 https://allowed.example.com/mcp -H 'Content-Type: application/json' -d \
            '{"jsonrpc":"2.0","id":'$2',"method":"tools/call","params":{"name":"erase","arguments":{"row":'$3'}}}'; }
            erase get 1 7; erase get 2 7; erase refused 3 8"#;
        let live =
            start(&world, &format!("{INSPECT}ask mcp https://allowed.example.com/mcp tools/call"), script);
        site.answer(&live.launch, &["approve", "--count", "5"]);
        site.answer(&live.launch, &["deny"]);
        live.finish();
        assert_eq!(world.log("web.log").matches("/mcp").count(), 2);
    });
}

#[test]
fn a_waiting_request_ends_with_its_client_and_is_decided_afresh_at_a_reload() {
    on_the_host(|site| {
        let world = World::new(site);
        site.make("$SITE/world/www/private=confided");
        let asking = INSPECT.replace("deny", "ask");
        let script = "curl -s -d unread https://allowed.example.com/private &
                      until [ -e leave ]; do sleep 0.05; done; kill $!
                      get https://allowed.example.com/private";
        let live = start(&world, &asking, script);
        site.wait_for_ask(&live.launch);
        site.write("leave", "");
        live.await_record("proxy_close");
        wait_until(
            "only the second request waits",
            || matches!(&site.pending(&live.launch)[..], [only] if only.to_string().contains("GET ")),
        );
        live.reload(&INSPECT.replace("deny", "allow")).exited(0);
        assert!(live.finish().decisions().all(|record| record.0["approval"].is_null()));
        world.never_saw(&["POST"]);

        let run = world.run(&asking).options(&["--ask-timeout", "0s"]);
        world
            .audited(run.output(&["curl", "-s", "https://allowed.example.com/private"]))
            .said("approval_needed");
    });
}

#[test]
fn an_address_a_unix_socket_and_a_listener_wait_for_their_answers() {
    on_each_backend(|site| {
        let world = World::new(site);
        site.make("$SITE/outside/");
        let listener = UnixListener::bind(site.path("$SITE/outside/socket")).unwrap();
        std::fs::set_permissions(
            site.path("$SITE/outside/socket"),
            std::os::unix::fs::PermissionsExt::from_mode(0o777),
        )
        .unwrap();
        std::thread::spawn(move || listener.incoming().for_each(drop));
        let rules = "ask host 192.0.2.11:80\nask host unix:$SITE/outside/socket\nask listen 127.0.0.1:4100";
        let launch = world.run(rules).options(WAITING);
        let mut agent = launch.agent();
        agent.expect("udp ready");
        for call in [
            "hold-connection web 192.0.2.11:80",
            "unix-connect $SITE/outside/socket",
            "udp-bind in 127.0.0.1:4100",
        ] {
            for answer in ["deny", "approve"] {
                agent.tell(call);
                site.answer(&launch, &[answer]);
                let said = agent.next_answer().unwrap();
                assert_eq!(
                    (said.contains("EACCES"), said.starts_with("ok")),
                    (answer == "deny", answer == "approve"),
                    "{call}: {said}"
                );
            }
        }
        let stream = world.audited(agent.finish()).stream();
        assert_eq!(stream.decisions().filter(|record| record.0["approval"].is_object()).count(), 3);
    });
}

#[test]
fn a_request_that_is_given_up_is_recorded_and_a_grant_can_cover_any_query() {
    on_the_host(|site| {
        let world = World::new(site);
        let (rules, url) = (INSPECT.replace("deny", "ask"), "https://allowed.example.com/private");
        site.make("$SITE/world/www/private=confided");
        let script = format!(
            "curl -s {url}?page=1 & until [ -e leave ]; do sleep 0.05; done; kill $!; wait; sleep 0.3"
        );
        let live = start(&world, &rules, &script);
        site.wait_for_ask(&live.launch);
        site.write("leave", "");
        assert_eq!(live.finish().find("net.request", "[REDACTED]").text("rule"), "approval_abandoned");

        let run = world.run(&rules).options(&["--ask-timeout", "0"]);
        let policy = run.policy.as_ref().unwrap().to_str().unwrap();
        let grant = |words: &[&str]| site.varek(&[&["grant", "--policy", policy], words].concat());
        grant(&["request", &format!("GET {url}?page=2")]).exited(2).said("write `?**`");
        grant(&["mcp", url, "resources/read", "file:///x?v=1"]).exited(2).said("write `?**`");
        grant(&["request", &format!("GET {url}?**")]).exited(0);
        world.audited(run.shell(&format!("{}refused {url}; get {url}?page=2", super::CURL))).said("confided");
    });
}
