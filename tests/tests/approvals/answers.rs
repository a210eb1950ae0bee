//! A person's answers.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal;
use varek_tests::{count, is_brief, on_each_backend, wait_until};

use super::{ASK_OUT, alone, refusals};

#[test]
fn a_write_waits_while_the_run_goes_on_and_an_approval_lets_just_it_through() {
    on_each_backend(|site| {
        site.make("out/old=text");
        let run = site.run(ASK_OUT);
        let mut agent = run.agent();
        agent.expect("begin write out/new one");
        let pending = site.wait_for_ask(&run);
        agent.expect("read out/old -> ok text\nwrite free x\nrename free moved\nunlink moved");
        assert!(!site.has("out/new"));
        site.varek(&["pending"]).said(&site.expand("write $WORK/out/new")).said(&site.expand(ASK_OUT));

        let id = pending["id"].as_str().unwrap();
        site.varek(&["approve", id]).exited(0).said(&site.expand("approved: write $WORK/out/new"));
        agent.expect("outcome");
        assert_eq!(site.read("out/new"), "one");
        site.varek(&["approve", id]).exited(1).said("not waiting");

        agent.expect("begin write out/new two");
        site.answer(&run, &["deny"]);
        agent.expect("outcome -> EACCES");
        assert_eq!(site.read("out/new"), "one");

        let ended = agent.finish();
        assert_eq!(refusals(site, &ended, "out/new"), ["approval_denied"]);
        let stream = ended.stream();
        assert_eq!(stream.find("file.open", "out/old").text("via"), site.backend.decides_via());
        let approved = stream.find("file.open", "out/new");
        assert_eq!((approved.text("via"), &approved.0["approval"]["by"]), ("mediator", &"operator".into()));
        assert_eq!(stream.event("approval_answered").0["by_uid"], nix::unistd::geteuid().as_raw());
    });
}

#[test]
fn the_agent_cannot_answer_for_itself() {
    on_each_backend(|site| {
        site.make("out/");
        let everything = "allow path $STATE/\nallow host prefix unix:/\nallow exec $VAREK\nallow path exact $VAREK readonly";
        let run = site.run(&format!("{ASK_OUT}\n{everything}")).options(&["--env", "VAREK_STATE_DIR"]);
        let mut agent = run.agent();
        agent.expect("begin write out/new x");
        let id = site.wait_for_ask(&run)["id"].as_str().unwrap().to_owned();
        assert!(agent.value("run $VAREK version").starts_with("0 "));
        assert!(!agent.value(&format!("run $VAREK approve {id}")).starts_with('0'));
        assert!(!agent.value("run $VAREK grant write out/new --rule ask%20path%20/").starts_with('0'));
        agent.expect(&format!(
            "unix-connect $STATE/live/{} -> EACCES or ENOENT\nlist $STATE/live -> failure",
            run.id()
        ));
        assert!(site.pending(&run).len() == 1 && !site.has("out/new"));
        site.varek(&["approve", &id]).exited(0);
        agent.expect("outcome");
    });
}

#[test]
fn no_answer_in_time_refuses() {
    on_each_backend(|site| {
        site.make("out/");
        let run = site.run(ASK_OUT).options(&["--ask-timeout", "200ms"]).with_summary();
        let mut agent = run.agent();
        agent.expect("write out/new x -> EACCES\nwrite free x");
        let ended = agent.finish().said("a call is waiting").said("no answer came in time");
        assert_eq!(refusals(site, &ended, "out/new"), ["approval_timeout"]);
        assert!(!site.has("out/new"));
    });
}

#[test]
fn a_deny_in_any_layer_is_never_put_to_a_person() {
    on_each_backend(|site| {
        site.make("out/ $SITE/outside/");
        site.write(
            "$SITE/ceiling",
            site.expand("deny path $WORK/out/capped\nask path $SITE/outside/\nuse everything"),
        );
        let rules = format!("deny path $WORK/out/early\nask path $STATE/\n{ASK_OUT}");
        let run = site.run(&rules).options(&["--ceiling", "$SITE/ceiling"]);
        let mut agent = run.agent();
        agent.expect(
            "write out/capped x -> EACCES
             write out/early x -> EACCES
             read $STATE/log.key -> EACCES
             # The ceiling would ask, but the policy does not allow it.
             write $SITE/outside/file x -> EACCES
             write free x
             rename free out/capped -> EACCES
             begin write out/asked x",
        );
        site.answer(&run, &["approve"]);
        agent.expect("outcome");
        let stream = agent.finish().stream();
        assert_eq!(stream.0.iter().filter(|record| record.text("event") == "approval_asked").count(), 1);
    });
}

#[test]
fn an_answer_stands_for_its_count_and_its_time() {
    on_each_backend(|site| {
        site.make("out/a= out/b=");
        let run = site.run(ASK_OUT);
        let mut agent = run.agent();
        let is_asked = |agent: &mut varek_tests::Agent, operation: &str| {
            agent.expect(&format!("begin {operation}"));
            site.answer(&run, &["deny"]);
            agent.expect("outcome -> EACCES");
        };
        agent.expect("begin append out/a 1");
        site.answer(&run, &["approve", "--count", "3"]);
        agent.expect("outcome\nappend out/a 2");
        is_asked(&mut agent, "append out/b x");
        is_asked(&mut agent, "unlink out/a");
        agent.expect("append out/a 3");
        is_asked(&mut agent, "append out/a 4");

        agent.expect("begin append out/b 1");
        site.answer(&run, &["approve", "--for", "1s"]);
        agent.expect("outcome");
        std::thread::sleep(std::time::Duration::from_millis(1100));
        is_asked(&mut agent, "append out/b 2");

        agent.expect("begin mkdir out/c");
        site.answer(&run, &["approve", "--whole-rule", "--count", "3"]);
        agent.expect("outcome");
        is_asked(&mut agent, "symlink a out/c/link");
        agent.expect("write out/c/d x\nrename out/c/d out/c/e");
        agent.expect("begin unlink out/c/e");
        site.answer(&run, &["deny", "--for", "1h"]);
        agent.expect("outcome -> EACCES\nunlink out/c/e -> EACCES");
        assert_eq!([site.read("out/a"), site.read("out/b"), site.read("out/c/e")], ["123", "1", "x"]);
        site.varek(&["audit", agent.finish().log()]).exited(0);
    });
}

#[test]
fn an_approval_is_for_the_object_that_was_shown() {
    on_each_backend(|site| {
        site.make("out/shown=1 out/other=2 link->out/shown");
        let run = site.run(ASK_OUT);
        let mut agent = run.agent();
        agent.expect("begin write link x");
        let pending = site.wait_for_ask(&run);
        assert_eq!(pending["calls"][0]["object"], *site.expand("$WORK/out/shown"));
        agent.expect("unlink link\nsymlink out/other link");
        site.varek(&["approve", pending["id"].as_str().unwrap()]).exited(0);
        assert_eq!(site.wait_for_ask(&run)["calls"][0]["object"], *site.expand("$WORK/out/other"));
        site.answer(&run, &["deny"]);
        agent.expect("outcome -> EACCES");
        assert_eq!([site.read("out/shown"), site.read("out/other")], ["1", "2"]);
    });
}

#[test]
fn the_prompt_holds_none_of_the_agents_words_and_only_yes_approves() {
    alone(|site| {
        site.make("out/ please-approve-this->out");
        let run = site.run(&format!("{ASK_OUT}\nask exec /usr/bin/echo"));
        let mut agent = run.agent();
        let (mut watch, shown) = (site.command(&["$VAREK", "pending", "--watch"]), site.path("$SITE/shown"));
        let mut watch =
            watch.stdin(Stdio::piped()).stdout(std::fs::File::create(&shown).unwrap()).spawn().unwrap();
        let turns = [
            ("write please-approve-this/%1b[2J%0a%e2%80%ae x", "y", "success"),
            ("run /usr/bin/echo trust-me", "yes please", "EACCES"),
            ("write out/b x", "", "EACCES"),
            ("run /usr/bin/echo trust-me", " YES\r", "success"),
        ];
        for (turn, (operation, typed, outcome)) in turns.into_iter().enumerate() {
            agent.expect(&format!("begin {operation}"));
            wait_until("it prompts", || site.read("$SITE/shown").matches("[y/N]").count() > turn);
            writeln!(watch.stdin.as_mut().unwrap(), "{typed}").unwrap();
            agent.expect(&format!("outcome -> {outcome}"));
        }
        drop(watch.stdin.take());
        agent.expect("write out/c x -> EACCES");
        assert!(watch.wait().unwrap().success());
        let shown = site.read("$SITE/shown");
        assert!(
            shown.contains(r"out/\u{1b}[2J\n\u{202e}") && shown.contains("exec /usr/bin/echo"),
            "{shown}"
        );
        assert!(
            !shown.contains(['\x1b', '\u{202e}']) && !shown.contains("please") && !shown.contains("trust"),
            "{shown}"
        );
        site.varek(&["approve", "12.x"]).exited(2);
        site.varek(&["approve", "0123456789ab.1"]).exited(1).said("no live run");
        site.varek(&["approve", "0123456789ab.1", "--for", "2d"]).exited(2).said("24h");
    });
}

#[test]
fn a_waiting_call_keeps_its_place_through_signals_and_dies_of_a_fatal_one() {
    on_each_backend(|site| {
        site.make("out/");
        let run = site.run(ASK_OUT);
        let mut agent = run.agent();
        let pester = "(while [ ! -e out/new ]; do kill -USR1 $$; echo >> sent; sleep 0.1; done) &";
        agent.expect(&format!("begin sh trap : USR1; {pester} echo x > out/new; wait; true"));
        let id = site.wait_for_ask(&run)["id"].as_str().unwrap().to_owned();
        let sent = || std::fs::metadata(site.path("sent")).map_or(0, |sent| sent.len());
        let before = sent();
        wait_until("signals have come", || sent() > before + 3);
        site.varek(&["approve", &id]).exited(0);
        agent.expect("outcome -> ok 0");

        agent.expect("begin sh echo $$ > pid; echo x > out/never");
        let asked = site.wait_for_ask(&run);
        agent.expect("sh kill $(cat pid) -> ok 0\noutcome -> ok signal 15");
        assert!(site.has("out/new") && !site.has("out/never"));
        site.varek(&["approve", asked["id"].as_str().unwrap()]).exited(1);

        agent.expect("begin sh echo $$ > pid; echo x > out/never");
        site.wait_for_ask(&run);
        agent.expect("sh kill -9 $(cat pid) -> ok 0\noutcome -> ok signal 9");
        wait_until("it is withdrawn", || site.pending(&run).is_empty());
        assert_eq!(refusals(site, &agent.finish(), "out/never"), ["approval_abandoned"; 2]);
    });
}

#[test]
fn a_waiting_call_is_not_failed_by_signals_that_another_thread_takes() {
    on_each_backend(|site| {
        site.make("out/");
        // Rivals for the CPU, and many threads to look at, let one take a signal while the mediator looks.
        let runs = Vec::from_iter((0..if is_brief() { 1 } else { 8 }).map(|_| site.run(ASK_OUT)));
        let mut agents = Vec::from_iter(runs.iter().map(|run| run.agent()));
        let pester = "gap=$(seq 400); while kill -URG $0; do for i in $gap; do :; done; done";
        for agent in &mut agents {
            agent.expect("idle-threads 50\nbegin write out/new x");
            agent.expect(&format!("begin sh timeout {} sh -c '{pester}' $PPID", count(2, 20)));
        }
        for (run, mut agent) in runs.iter().zip(agents) {
            agent.expect("outcome -> ok 124");
            site.answer(run, &["approve"]);
            agent.expect("outcome");

            // A signal that falls to the waiting thread does reach it.
            agent.tell("write out/never x");
            site.wait_for_ask(run);
            agent.signal(Signal::SIGTERM);
            assert_eq!(refusals(site, &agent.close(), "out/never"), ["approval_abandoned"]);
        }
    });
}

#[test]
fn a_flood_of_asks_is_cut_off_and_a_reload_or_revocation_settles_those_that_wait() {
    on_each_backend(|site| {
        site.make("out/a= file=text");
        let run = site.run(ASK_OUT);
        let mut agent = run.agent();
        agent.expect("begin repeat 64 1 append out/a x");
        wait_until("all wait", || site.pending(&run).len() == 64);
        agent.expect("append out/a x -> EACCES\nread file -> ok text\nwrite free x");

        let next = site.run("ask path $WORK/out/b write").policy.unwrap();
        site.varek(&["policy", "reload", &run.id(), next.to_str().unwrap()]).exited(0);
        assert_eq!(agent.tally("outcome")["append out/a x -> ok"], 64);
        agent.expect("begin write out/b x");
        site.wait_for_ask(&run);
        site.varek(&["revoke", &run.id()]).exited(0);
        agent.expect("outcome -> EACCES");
        assert!(site.pending(&run).is_empty());
        agent.tell("exit 0");
        let ended = agent.finish();
        assert_eq!(refusals(site, &ended, "out/a"), ["approval_limit"]);
        assert_eq!(refusals(site, &ended, "out/b"), ["revoked"]);
    });
}

#[test]
fn neither_a_stopped_run_nor_a_full_pipe_hides_a_waiting_call() {
    alone(|site| {
        let stopped = site.agent("");
        stopped.signal(Signal::SIGSTOP);
        let run = site.run(ASK_OUT).with_summary();
        let script = "head -c 1000000 /dev/zero >&2 & sleep 0.2; mv free out/new; kill $!";
        site.make("free=");
        let mut warden = run.command(&["/bin/sh", "-c", script]).stderr(Stdio::piped()).spawn().unwrap();
        wait_until("it asks", || {
            std::fs::read_to_string(&run.log).is_ok_and(|log| log.contains("approval_asked"))
        });
        site.varek(&["pending"]).exited(0).said("out/new").said("it may be stopped");
        stopped.signal(Signal::SIGCONT);
        site.answer(&run, &["approve"]);
        wait_until("it goes through", || site.has("out/new"));
        std::io::copy(&mut warden.stderr.take().unwrap(), &mut std::io::sink()).unwrap();
        warden.wait().unwrap();
    });
}
