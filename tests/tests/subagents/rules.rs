//! Whose rules a process is held to, and whom its records name.

use varek_tests::{Server, count, on_each_backend};

use super::{SERVER, audited, for_whom, rules_for, talk_through, with_server};

#[test]
fn a_confined_server_has_its_own_rules_and_nobody_else_has_them() {
    on_each_backend(|site| {
        let mut agent = with_server(site, "").agent();
        agent.expect(&format!(
            "read notes                                     -> ok agents
             read ../outside/own/data                       -> EACCES
             run {SERVER} read notes                        -> ok 0 EACCES
             run {SERVER} read ../outside/own/data          -> ok 0 ok servers
             run {SERVER} write made x                      -> ok 0 EACCES
             run {SERVER} write ../outside/own/made x       -> ok 0 ok
             run $PROBE exec-from-thread {SERVER} read notes -> ok 0 EACCES
             read notes                                     -> ok agents"
        ));
        let stream = audited(site, agent.finish());
        assert!(!site.has("made") && site.has("../outside/own/made"));
        let opens = |ending| {
            let mut seen: Vec<_> =
                stream.about(ending).iter().map(|it| (for_whom(it), it.allowed())).collect();
            seen.sort();
            seen.dedup();
            seen
        };
        let server = |number| format!("agent subagent:tool#{number}");
        assert_eq!(opens("/notes"), [("agent".into(), true), (server(1), false), (server(5), false)]);
        assert_eq!(opens("/own/data"), [("agent".into(), false), (server(2), true)]);
        assert_eq!(stream.find("file.open", "/own/made").text("via"), site.backend.decides_via());
    });
}

#[test]
fn nothing_that_a_confined_server_launches_sheds_its_rules() {
    on_each_backend(|site| {
        site.install("$PROBE", "../outside/own/helper");
        let rules = "allow exec $SITE/outside/own/helper subagent=helper for=tool";
        let mut server = talk_through(site, &with_server(site, rules), SERVER);
        server.expect(
            "run $PROBE read notes                          -> ok 0 EACCES
             run $PROBE read ../outside/own/data            -> ok 0 ok servers
             run ../outside/own/helper read notes           -> ok 0 EACCES
             run ../outside/own/helper write ../outside/own/helped x -> ok 0 ok
             sh (setsid sh -c 'sleep 0.2; $PROBE read notes' &) -> ok 0 EACCES",
        );
        let stream = audited(site, server.finish());
        assert!(stream.about("/notes").iter().all(|record| for_whom(record).contains("tool#1")));
        let helped = stream.find("file.open", "/helped");
        assert_eq!(for_whom(helped), "agent subagent:tool#1 subagent:helper#3");
    });
}

#[test]
fn a_plain_sub_agent_keeps_its_launchers_rules_and_is_named_with_its_descendants() {
    on_each_backend(|site| {
        site.install("$PROBE", "coder");
        site.make("notes=text closed/file=x");
        for record in ["all", "refusals"] {
            let rules =
                format!("record {record}\nallow exec $WORK/coder subagent=coder\ndeny path $WORK/closed/");
            let mut agent = site.agent(&rules);
            agent.expect(
                "run ./coder read notes                       -> ok 0 ok text
                 run ./coder run $PROBE read closed/file      -> ok 0 ok 0 EACCES
                 read closed/file                             -> EACCES",
            );
            let stream = audited(site, agent.finish());
            let mut refused: Vec<_> = stream.about("/closed/file").into_iter().map(for_whom).collect();
            refused.sort();
            assert_eq!(refused, ["agent", "agent subagent:coder#2"]);
            assert_eq!(stream.event("subagent_settled").0["confined"], false);
        }
    });
}

#[test]
fn a_ceiling_holds_for_a_server_and_its_host_rules_are_its_own() {
    on_each_backend(|site| {
        let (agents, servers) = (Server::tcp("agents"), Server::tcp("servers"));
        let (agents, servers) = (agents.address, servers.address);
        site.make("../outside/own/capped=x");
        site.write("../ceiling", site.expand("deny path $SITE/outside/own/capped\nuse everything"));
        let launch = with_server(site, &format!("allow host {agents}\nallow host {servers} for=tool"));
        let mut agent = launch.options(&["--ceiling", "$SITE/ceiling"]).agent();
        agent.expect(&format!(
            "run {SERVER} read ../outside/own/capped -> ok 0 EACCES
             run {SERVER} read ../outside/own/data   -> ok 0 ok servers
             run {SERVER} connect {servers}          -> ok 0 ok servers
             run {SERVER} connect {agents}           -> ok 0 EACCES
             connect {agents}                        -> ok agents
             connect {servers}                       -> EACCES"
        ));
        audited(site, agent.finish());
    });
}

#[test]
fn subjects_that_fork_side_by_side_are_never_confused() {
    on_each_backend(|site| {
        site.install("$PROBE", "other");
        let rules = format!(
            "allow exec $WORK/other subagent=other confined\nallow path $WORK/notes for=other\n{}",
            rules_for("other")
        );
        let mut agent = with_server(site, &rules).agent();
        let (threads, times) = (3, count(2, 100));
        let forks = "repeat 2 1 run $PROBE read notes";
        let tally =
            agent.tally(&format!("repeat {threads} {times} run {SERVER} {forks} ; run ./other {forks}"));
        assert_eq!(tally.values().sum::<usize>(), 2 * threads * times);
        for outcome in tally.keys() {
            let is_server = outcome.contains("bin/server");
            assert_eq!(
                (outcome.contains("EACCES"), outcome.contains("ok agents")),
                (is_server, !is_server),
                "{outcome}"
            );
        }
        audited(site, agent.finish());
    });
}
