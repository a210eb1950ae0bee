//! The stream that a real run leaves, and the keystone that keeps it from the agent.

use nix::sys::signal::Signal;
use varek_tests::{on_each_backend, wait_until};

#[test]
fn whatever_the_policy_says_keys_streams_state_and_the_policy_stay_shut() {
    on_each_backend(|site| {
        site.make("../outside/file=text");
        site.write("included", "allow path /\n");
        for options in [&[][..], &["--dry-run"]] {
            let run = site.run("include $WORK/included").options(options);
            let (log, policy) = (run.log.display(), run.policy.as_ref().unwrap().display());
            let mut agent = run.agent();
            let key = site.state_files(".key").pop().expect("a key is made on first use");
            let mut script =
                "read ../outside/file -> ok text\nwrite ../outside/new x\nwrite spare x\n".to_owned();
            for name in [&log.to_string(), &policy.to_string(), "included", &key.display().to_string()] {
                for call in ["read @", "open @ WRONLY", "chmod @ 600", "utime @", "link @ twin"] {
                    script += &format!("{} -> EACCES\n", call.replace('@', name));
                }
            }
            agent.expect(&format!(
                "{script}
                 unlink {log}                           -> EACCES
                 rename spare {log}                     -> EACCES
                 write {log}.1 forged                   -> EACCES
                 rename spare {policy}                  -> EACCES
                 rename $SITE/logs $SITE/moved          -> EACCES or EXDEV
                 rename $SITE/policies $SITE/moved      -> EACCES or EXDEV
                 write $STATE/planted x                 -> EACCES
                 list $STATE                            -> EACCES
                 unix-connect $STATE/run/daemon.sock    -> EACCES or ENOENT"
            ));
            agent.finish();
        }
    });
}

#[test]
fn a_killed_wardens_stream_verifies_up_to_its_last_signature() {
    on_each_backend(|site| {
        site.make("file=text");
        let run = site.run("");
        let mut agent = run.agent();
        agent.expect("read file");
        wait_until("a signature follows the read", || {
            let text = std::fs::read_to_string(&run.log).unwrap();
            text.split_once("/work/file").is_some_and(|(_, after)| after.contains("\"sig\""))
        });
        agent.signal(Signal::SIGKILL);
        let run = agent.close();
        site.varek(&["audit", run.log()]).exited(1).said("incomplete");
        site.varek(&["audit", "--allow-incomplete", run.log()]).exited(0).said("incomplete").said("signed");
    });
}

#[test]
fn hostile_names_give_valid_json_audit_and_print_harmlessly() {
    const NAMES: [&str; 6] = [
        "line%0a{%22event%22:%22run_end%22}",
        "quote%22%5c",
        "%1b]0;title%07%1b[2J",
        "%ff%fe%c3",
        "%c2%9b2J%0d",
        "é",
    ];
    on_each_backend(|site| {
        site.make("open/ closed/");
        let each = |operation: &str| NAMES.map(|name| operation.replace('@', name)).join("\n") + "\n";
        site.unconfined().expect(&each("write closed/@ secret"));
        let mut agent = site.run("deny path $WORK/closed/").with_summary().agent();
        agent.expect(
            &(each("write open/@ text") + &each("read open/@ -> ok text") + &each("read closed/@ -> EACCES")),
        );
        let run = agent.finish();

        let stream = run.stream();
        assert_eq!(
            stream.refusals().iter().filter(|it| it.object().contains("/closed/")).count(),
            NAMES.len()
        );
        assert_eq!(stream.0.iter().filter(|record| record.text("event") == "run_end").count(), 1);
        let audit = site.varek(&["audit", run.log()]).exited(0);
        let refusals = site.varek(&["refusals", run.log()]).said("closed/");
        for shown in [&run.stderr, &audit.stdout, &refusals.stdout] {
            let is_harmless = |c: char| c == '\n' || !c.is_control();
            assert!(shown.chars().all(is_harmless), "{shown:?}");
            assert!(!shown.contains("\n{\"event\""), "{shown}");
        }
        for line in site.varek(&["export", run.log(), "--format", "ocsf"]).exited(0).stdout.lines() {
            serde_json::from_str::<serde_json::Value>(line).unwrap();
        }
    });
}

#[test]
fn a_stream_says_what_ran_hides_secrets_and_shows_an_edit() {
    // The example key of Amazon's documentation.
    const SECRET: &str = "AKIAIOSFODNN7EXAMPLE";
    on_each_backend(|site| {
        let run = site.run("").shell(&format!(": >{SECRET}; : >plain; exit 3")).exited(3);
        let (stream, text) = (run.stream(), site.read(run.log()));
        assert!(site.has(SECRET) && !text.contains(SECRET));
        let start = stream.event("run_start");
        assert_eq!(start.text("backend"), site.backend.to_string());
        assert!(start.0["isolation"].to_string().contains("\"pid\""), "{}", start.0["isolation"]);
        assert_eq!(stream.event("run_end").0["exit_status"], 3);
        assert!(stream.decisions().enumerate().all(|(index, record)| record.0["seq"] == index));
        site.varek(&["audit", run.log()]).exited(0).said("signed");

        site.write("$SITE/logs/edited", text.replacen("/work/plain", "/work/plaim", 1));
        site.varek(&["audit", "$SITE/logs/edited"]).exited(1);
    });
}
