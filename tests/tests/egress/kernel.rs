//! Named addresses in the hooks. Where it can, each test also shows that `notify` gives the same verdicts.

use nix::sys::signal::{Signal, kill};
use varek_tests::{Backend, Site, count, on_each_backend, skip};

use super::live::Live;
use super::world::World;
use super::{CURL, NAMES};

fn on_bpf(test: impl Fn(&Site)) {
    on_each_backend(|site| match site.backend {
        Backend::Bpf => test(site),
        Backend::Notify => skip("`network shared` needs `bpf`"),
    });
}

#[test]
fn the_earliest_rule_for_an_address_or_any_of_its_names_decides_each_port() {
    on_each_backend(|site| {
        let world = World::new(site);
        let rules =
            "deny host other.example.com:1000-1999\nallow host 192.0.2.10:1500\ndeny host 192.0.2.10:2500
                     allow host allowed.example.com:999-3000\nallow host 192.0.2.0/24:4000";
        let mut agent = world.run(rules).agent();
        agent.expect("udp out");
        for port in [998, 999, 1000, 1500, 1999, 2000, 2499, 2500, 2501, 3000, 3001, 4000, 65535] {
            let refusal = if [999, 2000, 2499, 2501, 3000, 4000].contains(&port) { "" } else { "-> EACCES" };
            agent.expect(&format!("connect-held out 192.0.2.10:{port} {refusal}"));
        }
        agent.expect("send sendto out 192.0.2.10:4000 yes\nsend sendto out 192.0.2.10:999 no -> EACCES");
        let stream = world.audited(agent.finish()).stream();
        let record = stream.find("net.connect", "192.0.2.10:999");
        assert_eq!(record.text("via"), site.backend.decides_via());
        assert!(["allowed.", "other."].iter().all(|name| record.0["candidates"].to_string().contains(name)));
    });
}

#[test]
fn a_socket_of_the_hosts_cannot_pass_the_proxy_by() {
    on_each_backend(|site| {
        let world = World::new(site);
        let mut agent = world.run("proxy on\nproxy ports 80\nallow host allowed.example.com").agent();
        agent.expect(
            "hold-connection web 192.0.2.10:443\ndisconnect web\nconnect-held web 192.0.2.10:80 -> EACCES
             hold-connection proxied 192.0.2.10:80",
        );
        world.audited(agent.finish());
        world.never_saw(&["192.0.2.10:80"]);
    });
}

#[test]
fn a_wildcards_address_is_in_the_hooks_before_the_agent_hears_it_and_only_for_its_subject() {
    on_each_backend(|site| {
        let world = World::new(site);
        site.install("/usr/bin/curl", "$SITE/outside/tool");
        let rules = "allow host refused.example.com:80\nallow exec $SITE/outside/tool subagent=tool confined
                     allow path /usr/ readonly for=tool\nallow path /etc/ readonly for=tool
                     allow host *.wild.example.com:80 acknowledge=dns-channel for=tool";
        let script = "$SITE/outside/tool -fsS http://one.wild.example.com/hello; refused http://192.0.2.10/by-agent
                      get http://192.0.2.11/hello; if $SITE/outside/tool -fsS http://192.0.2.11/by-tool; then exit 1; fi";
        let stream = world.audited(world.run(rules).shell(&format!("{CURL}{script}"))).stream();
        for to in ["192.0.2.10:80", "192.0.2.11:80"] {
            let seen = Vec::from_iter(stream.about(to).into_iter().map(|it| (it.allowed(), it.text("via"))));
            assert_eq!(seen, [true, false].map(|allowed| (allowed, site.backend.decides_via())));
        }
        world.never_saw(&["/by-"]);
    });
}

#[test]
fn exact_names_work_on_a_shared_network_and_follow_a_reload() {
    on_bpf(|site| {
        let world = World::new(site);
        let script = "get -k https://allowed.example.com/hello; refused http://allowed.example.com/by-port
                      refused -k https://refused.example.com/early; refused -k https://192.0.2.11/early
                      grep -q ' /etc/hosts ro,' /proc/self/mountinfo; pause
                      refused -k https://allowed.example.com/late; get -k https://refused.example.com/hello";
        let live = Live::start(&world, &format!("network shared\n{NAMES}"), script);
        live.reload("network shared\ndeny host other.example.com\nallow host refused.example.com\nallow host 192.0.2.10").exited(0);
        let stream = live.finish();
        let record = stream.find("net.connect", "192.0.2.10:443");
        assert!(record.allowed() && record.0["candidates"].to_string().contains("allowed.example.com:443"));
        assert!(stream.decisions().all(|record| record.text("via") == "kernel"));
        world.never_saw(&["/by-port", "/early", "/late"]);
    });
}

#[test]
fn on_a_shared_network_names_allow_nothing_once_the_resolver_is_lost() {
    on_bpf(|site| {
        let world = World::new(site);
        let rules = format!("network shared\n{NAMES}\nallow host 192.0.2.10:80");
        let script =
            "pause; refused -k https://allowed.example.com/late; get http://allowed.example.com/hello";
        let live = Live::start(&world, &rules, script);
        kill(live.egress().unwrap(), Signal::SIGKILL).unwrap();
        live.await_record("egress_lost");
        live.finish();
        world.never_saw(&["/late"]);
    });
}

#[test]
fn a_name_that_moves_is_followed_at_its_ttl_and_its_old_address_goes_after_the_grace() {
    if count(0, 1) == 0 {
        return skip("waits six minutes; set VAREK_TEST_FULL=1");
    }
    on_bpf(|site| {
        let world = World::new(site);
        let script = "refused -k https://192.0.2.11/early; pause
                      until grep -q '^ 192.0.2.11 ' /etc/hosts; do sleep 1; done
                      get -k https://allowed.example.com/hello; get -k https://192.0.2.10/hello
                      sleep 315; refused -k https://192.0.2.10/late; get -k https://allowed.example.com/hello";
        let live = Live::start(&world, &format!("network shared\n{NAMES}"), script);
        world.point("allowed.example.com", "192.0.2.11");
        live.finish();
        let visits =
            ["visit 192.0.2.10", "visit 192.0.2.11"].map(|it| world.log("web.log").matches(it).count());
        assert_eq!(visits, [1, 2]);
    });
}

#[test]
fn more_addresses_than_the_hooks_hold_get_the_same_verdicts_from_the_mediator() {
    const NAMES: std::ops::Range<u8> = 100..140;
    on_each_backend(|site| {
        let world = World::new(site);
        // Each hole costs every address some ten entries.
        let mut rules = String::from_iter((1..=60).map(|hole| format!("deny host 192.0.2.0/24:{hole}001\n")));
        for last in NAMES {
            world.point(&format!("n{last}.example.com"), &format!("192.0.2.{last}"));
            rules += &format!("allow host n{last}.example.com\n");
        }
        let mut agent = world.run(&rules).agent();
        for last in NAMES {
            agent.expect(&format!(
                "connect 192.0.2.{last}:1002 -> ENETUNREACH\nconnect 192.0.2.{last}:1001 -> EACCES"
            ));
        }
        assert_eq!(
            world.audited(agent.finish()).stream().find("net.connect", ".139:1002").text("via"),
            "mediator"
        );
    });
}
