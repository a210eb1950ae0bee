//! Signed grants.

use std::fs;

use serde_json::{Value, json};
use varek_tests::{Agent, Launch, Site, on_each_backend};

use super::{ASK_OUT, alone, refusals};

/// A run for which only grants answer.
fn unattended<'a>(site: &'a Site, rules: &str) -> Launch<'a> {
    site.run(rules).options(&["--ask-timeout", "0"])
}

fn grant(site: &Site, run: &Launch, words: &str) -> String {
    let policy = run.policy.as_ref().unwrap().to_str().unwrap();
    let words = Vec::from_iter(["grant", "--policy", policy].into_iter().chain(words.split_whitespace()));
    site.varek(&words).exited(0).stdout.trim().into()
}

#[test]
fn a_grant_answers_ahead_of_time_and_its_record_lists_the_checks() {
    on_each_backend(|site| {
        site.make("out/file= out/folder/");
        let run = unattended(site, &format!("{ASK_OUT}\nask exec /usr/bin/echo\nrecord refusals"));
        let id = grant(site, &run, "write out/file --uses 2");
        grant(site, &run, "write out/folder/ --uses 2");
        grant(site, &run, "exec echo just this");
        let mut agent = run.agent();
        agent.expect(
            "append out/file 1
             append out/file 2
             append out/file 3 -> EACCES
             write out/folder/a x
             rename out/folder/a out/b -> EACCES
             rename out/folder/a out/folder/b
             run /usr/bin/echo just that -> EACCES
             run /usr/bin/echo just this -> ok 0 just this
             run /usr/bin/echo just this -> EACCES",
        );
        let ended = agent.finish();
        assert_eq!(refusals(site, &ended, "out/file"), ["approval_needed"]);
        let approval = &ended.stream().find("file.open", "out/file").0["approval"].clone();
        assert_eq!((&approval["grant"]["terms"]["id"], &approval["use"]), (&json!(id), &json!(1)));
        assert_eq!(approval["checks"].as_array().unwrap().len(), 11);
        site.varek(&["grant", "list"]).exited(0).said(&format!("{id}  2/2 used, spent"));
    });
}

#[test]
fn each_binding_fails_on_its_own() {
    alone(|site| {
        let rules = format!("{ASK_OUT}\nallow exec /usr/bin/env subagent=helper");
        let (run, other) = (unattended(site, &rules), site.run(&format!("{ASK_OUT}\nallow path /srv/")));
        let mut agent = run.agent();
        let file_of = |id: &str| site.state.join(format!("grants/{id}.grant"));
        let edit = |id: &str| {
            let text = fs::read_to_string(file_of(id)).unwrap();
            fs::write(file_of(id), text.replace("\"uses\":1", "\"uses\":9")).unwrap();
        };
        let revoke = |word: &str| drop(site.varek(&["grant", "revoke", word]).exited(0));
        let expire = |_: &str| std::thread::sleep(std::time::Duration::from_millis(2100));
        let nothing = |_: &str| ();
        site.write("$SITE/extra", "#@ profile extra\nallow path /srv/");
        type Case<'a> = (&'a str, &'a Launch<'a>, &'a str, &'a dyn Fn(&str));
        let cases: [Case; 16] = [
            ("principal", &run, "write out/file --principal uid:4242", &nothing),
            ("principal", &run, "write out/file --principal run:0123456789abcdef0123456789abcdef", &nothing),
            ("principal", &run, "write out/file --principal user:https://id.example#someone", &nothing),
            ("principal", &run, "write out/file --subagent helper", &nothing),
            ("effect", &run, "read out/file", &nothing),
            ("resource", &run, "write out/other", &nothing),
            ("resource", &run, "write out/fil", &nothing),
            ("version", &run, "write out/file --version current", &|_| site.write("out/file", "changed")),
            ("policy", &other, "write out/file", &nothing),
            ("policy", &run, "write out/file --profile $SITE/extra", &nothing),
            ("signature", &run, "write out/file", &edit),
            ("signature", &run, "write out/file --sign-key $SITE/other.key", &nothing),
            ("not_before", &run, "write out/file --from 2200-01-01T00:00:00Z", &nothing),
            ("expiry", &run, "write out/file --for 2s", &expire),
            ("revocation", &run, "write out/file", &revoke),
            ("epoch", &run, "write out/file", &|_| revoke("--all")),
        ];
        let mut expected = Vec::new();
        for (check, of, words, spoil) in cases {
            let id = grant(site, of, words);
            spoil(&id);
            agent.expect("append out/file x -> EACCES");
            expected.push(json!([{ "id": id, "failed": [check] }]));
            fs::remove_file(file_of(&id)).unwrap();

            let twin =
                grant(site, &run, &format!("write out/file --version current --principal run:{}", run.id()));
            agent.expect("append out/file x");
            fs::remove_file(file_of(&twin)).unwrap();
        }
        let ended = agent.finish();
        assert_eq!(refusals(site, &ended, "out/file").len(), expected.len());
        let stream = ended.stream();
        let misses = stream.0.iter().filter(|record| record.text("event") == "grants_refused");
        assert_eq!(Vec::from_iter(misses.map(|event| event.0["grants"].clone())), expected);
    });
}

#[test]
fn a_grant_is_not_passed_on_and_gives_no_more_than_its_effect() {
    on_each_backend(|site| {
        site.make("out/file= private/file=text");
        let rules = format!("{ASK_OUT}\nask path $WORK/private/\nallow exec /usr/bin/env subagent=helper");
        let run = unattended(site, &rules);
        let mut agent = run.agent();
        let by_helper = "run /usr/bin/env $PROBE append out/file x";
        grant(site, &run, "write out/file");
        agent.expect(&format!("{by_helper} -> ok 0 EACCES\nappend out/file x"));
        grant(site, &run, "write out/file --subagent helper");
        agent.expect(&format!("append out/file x -> EACCES\n{by_helper} -> ok 0 ok"));

        grant(site, &run, "write private/file");
        agent.expect("open private/file RDWR -> EACCES\nopen private/file RDONLY,CREAT -> EACCES\nappend private/file x");
        grant(site, &run, "readwrite private/file");
        agent.expect("open private/file RDWR");
        site.varek(&["audit", agent.finish().log()]).exited(0);
    });
}

#[test]
fn of_64_threads_in_two_runs_exactly_one_spends_a_one_use_grant() {
    on_each_backend(|site| {
        site.make("out/file=");
        let runs = [unattended(site, ASK_OUT), unattended(site, ASK_OUT)];
        let mut agents = runs.each_ref().map(Launch::agent);
        for round in 1..=varek_tests::count(2, 50) {
            grant(site, &runs[0], "write out/file");
            agents.iter_mut().for_each(|agent| agent.expect("begin repeat 32 1 append out/file x"));
            let won = |agent: &mut Agent| {
                agent.tally("outcome").get("append out/file x -> ok").copied().unwrap_or(0)
            };
            assert_eq!(agents.iter_mut().map(won).sum::<usize>(), 1);
            assert_eq!(site.read("out/file").len(), round);
        }
    });
}

#[test]
fn a_use_is_on_disk_before_the_call_goes_on() {
    alone(|site| {
        let run = unattended(site, ASK_OUT);
        nix::unistd::mkfifo(&site.path("out/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        grant(site, &run, "write out/pipe");
        let mut agent = run.agent();
        // With no reader the open never ends, so the warden dies between the check and the record.
        agent.expect("begin open out/pipe WRONLY");
        let spent =
            || serde_json::from_str::<Value>(&site.varek(&["grant", "list", "--json"]).stdout).unwrap();
        varek_tests::wait_until("the grant is spent", || spent()[0]["spent"] == 1);
        agent.signal(nix::sys::signal::Signal::SIGKILL);
        agent.close();
        let (run, operation) = (unattended(site, ASK_OUT), "open out/pipe WRONLY,NONBLOCK");
        let mut agent = run.agent();
        agent.expect(&format!("{operation} -> EACCES"));
        grant(site, &run, "write out/pipe");
        agent.expect(&format!("{operation} -> ENXIO"));
    });
}

#[test]
fn an_unusable_store_refuses_and_asks_nobody() {
    alone(|site| {
        let run = site.run(ASK_OUT);
        let id = grant(site, &run, "write out/file --uses 100");
        let mut agent = run.agent();
        let damages = [
            "rm epoch",
            "echo '{\"varek_grants\":2,\"epoch\":0}' > epoch",
            "rm $ID.spent",
            "echo garbage > $ID.grant",
            "cp $ID.grant copy.grant; touch copy.spent",
            "chmod 777 .",
            "cd ..; rm -r grants; touch grants",
        ];
        let shell =
            |script: &str| varek_tests::must_succeed(site.command(&["sh", "-ec", script]).env("ID", &id));
        for damage in damages {
            shell(&format!("cd $STATE; cp -a grants whole; cd grants; {damage}"));
            agent.expect("append out/file x -> EACCES");
            site.varek(&["grant", "list"]).exited(2).said("grants");
            shell("cd $STATE; rm -r grants; mv whole grants");
            agent.expect("append out/file x");
        }
        assert_eq!(refusals(site, &agent.finish(), "out/file"), ["grant_store_unreadable"; 7]);
    });
}

#[test]
fn a_grant_that_could_never_hold_or_would_leak_is_not_issued() {
    alone(|site| {
        site.make("everywhere->/");
        let policy = site.run(ASK_OUT).policy.unwrap().display().to_string();
        let issue = |words: &str| {
            site.varek(&[&["grant", "--policy", &policy], &*Vec::from_iter(words.split(' '))].concat())
        };
        for (words, why) in [
            ("write out/file --principal someone", "a principal is"),
            ("write out/file --version 12", "64 hex digits"),
            ("write out/ --version current", "one file"),
            ("exec ./built --version absent", "without asking"),
            ("write out/file --for 0s", "lasts from"),
            ("write out/file --from 2001-01-01T00:00:00Z", "expired already"),
            ("exec echo --workspace everywhere", "could have made the link"),
            ("exec echo --workspace absent", "not a folder"),
            ("write out/file --uses 0", "--uses"),
            ("write out/file --subagent nobody", "no such sub-agent"),
            ("exec echo -- --password hunter2hunter2", "secret"),
        ] {
            issue(words).exited(2).said(why);
        }
        site.varek(&["grant", "write", "out/file"]).exited(2).said("no `ask` rule");
        site.varek(&["grant", "revoke", "../log"]).exited(1);
        assert_eq!(site.varek(&["grant", "list"]).exited(0).stdout, "");
        issue("write out/file").exited(0);
    });
}

#[test]
fn one_use_leaves_no_lasting_way_in() {
    on_each_backend(|site| {
        site.make("out/file=old one=1 two=2 planted->out/file");
        let run = unattended(site, &format!("{ASK_OUT}\nask exec /usr/bin/echo"));
        grant(site, &run, "write out/ --uses 2");
        grant(site, &run, "exec echo hello");
        let mut agent = run.agent();
        agent.expect(
            "link one alias
             rename one out/file -> EXDEV
             link two out/linked -> EXDEV
             symlink ../two out/pointer -> EACCES
             symlink ../two pointer
             rename pointer out/pointer -> EXDEV
             rename two out/file
             symlink /usr/bin/echo other
             run ./other hello -> EACCES
             run /usr/bin/echo hello -> ok 0 hello",
        );
        grant(site, &run, "symlink out/pointer");
        agent.expect("symlink ../two out/pointer");
        let policy = run.policy.as_ref().unwrap().to_str().unwrap();
        site.varek(&["grant", "--policy", policy, "write", "planted"])
            .exited(2)
            .said("an agent could have made");
        site.varek(&["audit", agent.finish().log()]).exited(0);
    });
}

#[test]
fn a_launch_is_granted_for_one_project_and_a_write_does_not_cover_a_removal() {
    alone(|site| {
        site.make("out/file=1 out/folder/file=1");
        let run = unattended(site, &format!("{ASK_OUT}\nask exec /usr/bin/echo")).with_summary();
        let mut agent = run.agent();
        grant(site, &run, "--workspace $SITE/outside exec echo one");
        grant(site, &run, "exec echo two");
        site.varek(&["grant", "list"]).said(&site.expand("echo two  in $WORK"));
        grant(site, &run, "--workspace $SITE exec echo three");
        agent.expect(
            "run /usr/bin/echo one -> EACCES
             run /usr/bin/echo two -> ok 0 two
             run /usr/bin/echo three -> ok 0 three",
        );

        grant(site, &run, "write out/folder/");
        let write = grant(site, &run, "write out/file");
        agent.expect("unlink out/folder/file\nunlink out/file -> EACCES");
        grant(site, &run, "delete out/file");
        agent.expect("unlink out/file");
        let ended = agent
            .finish()
            .said(&format!("{write} did not answer a call, since it failed these checks: effect"));
        site.varek(&["audit", ended.log()]).exited(0);
    });
}
