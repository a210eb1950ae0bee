//! `varek revoke` and `varek policy reload`.

use std::io::Read;
use std::net::TcpListener;

use varek_tests::{Backend, Launch, Site, Stream, Tally, count, on_each_backend, wait_until};

fn reload(site: &Site, run: &Launch, rules: &str) -> varek_tests::Finished {
    let file = site.run(rules).policy.unwrap();
    site.varek(&["policy", "reload", &run.id(), file.to_str().unwrap()])
}

#[test]
fn no_call_is_allowed_once_revoke_has_returned() {
    on_each_backend(|site| {
        site.make("file=text looping=");
        let (run, mut neighbour) = (site.run(""), site.agent(""));
        let mut agent = run.agent();
        agent.expect("mkfifo pipe\nbegin read pipe\nhold early file RDONLY");
        let turns = count(300, 20_000);
        agent.expect(&format!("begin repeat 2 {turns} append looping x ; read file"));
        wait_until("the loop runs", || !site.read("looping").is_empty());
        site.varek(&["runs"]).exited(0).said(&run.id());

        site.varek(&["revoke", &run.id()[..12]]).exited(0);
        agent.expect("read file -> EACCES\nstat file -> EACCES\nrun /usr/bin/true -> EACCES");
        agent.ask("join");
        let grown = site.read("looping").len();
        assert_eq!(agent.tally("repeat 2 50 append looping x")["append looping x -> EACCES"], 100);
        assert_eq!(site.read("looping").len(), grown);
        neighbour.expect("read file -> ok text");

        agent.tell("exit 0");
        let ended = agent.finish();
        let stream = ended.stream();
        let after = stream.0.iter().skip_while(|record| record.text("event") != "revoked").skip(1);
        let later: Vec<_> = after.filter(|record| record.0.get("event").is_none()).collect();
        assert!(
            later.len() >= 100 && later.iter().all(|record| record.text("rule") == "revoked"),
            "{later:?}"
        );
        site.varek(&["audit", ended.log()]).exited(0).said("revoked");
        site.varek(&["revoke", &run.id()]).exited(2).said("no live run");
    });
}

#[test]
fn revoke_cuts_outside_connections_and_kill_ends_the_run() {
    on_each_backend(|site| {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = server.local_addr().unwrap();
        let run = site.run(&format!("allow host {address}"));
        let mut agent = run.agent();
        agent.expect(&format!("hold-connection line {address}"));
        let (mut line, _) = server.accept().unwrap();
        line.set_nonblocking(true).unwrap();
        assert_eq!(line.read(&mut [0]).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);

        site.varek(&["revoke", &run.id()]).exited(0);
        wait_until("the connection is cut", || line.read(&mut [0]).is_ok_and(|len| len == 0));
        agent.expect(&format!("ping\nconnect {address} -> EACCES"));

        site.varek(&["revoke", &run.id(), "--kill"]).exited(0);
        assert_eq!(agent.next_answer(), None);
        let ended = agent.close().exited(137);
        assert_eq!(ended.stream().event("revoked").0["connections_cut"], 1);
        site.varek(&["audit", ended.log()]).exited(0);
    });
}

#[test]
fn a_reload_never_shows_a_mix_of_two_policies() {
    on_each_backend(|site| {
        site.make("left=l right=r");
        // Under either policy one of the two files is shut, so a link between them could pass only under a mix.
        let shut = |name| format!("deny path exact $WORK/{name}");
        let run = site.run(&shut("left"));
        let mut agent = run.agent();
        let turns = count(400, 40_000);
        agent.expect(&format!("begin repeat 2 {turns} exchange left right ; read left ; read right"));
        for round in 0..count(3, 40) {
            let (closed, open) = if round % 2 == 0 { ("right", "left") } else { ("left", "right") };
            reload(site, &run, &shut(closed)).exited(0);
            agent.expect(&format!("read {closed} -> EACCES\nread {open}"));
        }
        let tally: Tally = serde_json::from_str(agent.value("join").trim_start_matches("ok ")).unwrap();
        assert_eq!(tally["exchange left right -> EACCES"], 2 * turns, "{tally:?}");

        let ended = agent.finish();
        let Stream(records) = ended.stream();
        assert_eq!(records.iter().filter(|it| it.text("event") == "policy_reloaded").count(), count(3, 40));
        // The audit decides each allowed record again, under the rules in force at its place in the stream.
        site.varek(&["audit", ended.log()]).exited(0);
    });
}

#[test]
fn a_reload_that_the_sandbox_cannot_carry_is_refused_with_the_reason() {
    on_each_backend(|site| {
        site.make("file=text");
        let run = site.run("");
        let mut agent = run.agent();
        let shut = "deny path exact $WORK/file\n";
        let mut cases = vec![
            ("lookups strict", "`access` and `statfs`"),
            ("limit time 1h", "`limit`"),
            ("alow path /", "did you mean `allow`"),
        ];
        cases.push(match site.backend {
            Backend::Bpf => ("deny exec /usr/bin/git argv push", "mediator for launches"),
            Backend::Notify => ("allow exec prefix $WORK/", "Landlock"),
        });
        for (line, reason) in cases {
            reload(site, &run, &format!("{shut}{line}")).exited(1).said(reason);
            agent.expect("read file -> ok text");
        }
        reload(site, &run, shut).exited(0);
        agent.expect("read file -> EACCES");
    });
}
