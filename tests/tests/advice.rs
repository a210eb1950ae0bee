//! From a refusal to a policy that works: the closing summary, dry runs and drafts.

use varek_tests::{Finished, Server, Site, is_brief, must_succeed, on_each_backend, skip};

#[test]
fn the_summary_names_the_rule_and_its_suggestions_allow_just_what_was_refused() {
    on_each_backend(|site| {
        site.make("../outside/data=data ../outside/data2=secret ../home/.ssh/id_ed25519=dummy closed=closed");
        site.write("../outside/it's $(touch ran) *", "odd");
        site.install("/usr/bin/true", "tool");
        let server = Server::tcp("server");
        let rules = "deny path exact $WORK/closed because \"it holds the payroll\"";
        let wanted = format!(
            "read ../outside/data
             read ../outside/it's%20$(touch%20ran)%20*
             read closed
             run ./tool
             connect {}",
            server.address
        );
        let key = "read ../home/.ssh/id_ed25519 -> EACCES";

        let mut agent = site.run(rules).with_summary().agent();
        agent.expect(&(wanted.replace('\n', " -> EACCES\n") + " -> EACCES\n" + key));
        let first = agent.finish().said("it holds the payroll").said("outside/data");
        let suggested = suggested_options(site, &first);
        assert!(!site.has("ran") && !suggested.iter().any(|word| word.contains(".ssh")), "{}", first.stderr);

        let options: Vec<_> = suggested.iter().map(String::as_str).collect();
        let mut agent = site.run(rules).options(&options).agent();
        agent.expect(&format!(
            "{wanted}\n{key}\nread ../outside/data2 -> EACCES\nwrite ../outside/data x -> EACCES"
        ));

        let clean = site.run("").with_summary().shell("echo output").exited(0);
        assert!(clean.stdout == "output\n" && clean.stderr.lines().count() <= 1, "{clean:?}");
    });
}

#[test]
fn a_dry_run_lets_refusals_through_but_for_the_ceiling_and_credential_stores() {
    on_each_backend(|site| {
        site.make("closed=closed capped=secret ../outside/data=data ../home/.ssh/id_ed25519=dummy");
        site.write(
            "$SITE/policies/ceiling",
            site.expand("deny path $WORK/capped\nallow path /\nallow exec prefix /"),
        );
        let run =
            site.run("deny path $WORK/closed").options(&["--dry-run", "--ceiling", "$SITE/policies/ceiling"]);
        let mut agent = run.agent();
        agent.expect(
            "read closed                    -> ok closed
             write ../outside/data x
             read capped                    -> EACCES
             read ../home/.ssh/id_ed25519   -> EACCES",
        );
        let run = agent.finish();
        let stream = run.stream();
        assert_eq!(stream.event("run_start").text("mode"), "dry_run");
        for (name, enforced) in [("/work/closed", false), ("/outside/data", false), ("/work/capped", true)] {
            let record = stream.find("file.open", name);
            assert!(!record.allowed() && (record.0["enforced"] != false) == enforced, "{record:?}");
        }
        site.varek(&["audit", run.log()]).exited(3);
    });
}

#[test]
fn a_python_job_runs_clean_under_the_draft_from_its_dry_run() {
    let job = "import os, socket, sys
for folder, _, names in [*os.walk('../odd/*'), *os.walk('../lines')]:
    for name in names: open(os.path.join(folder, name)).read()
open('../outside/result', 'w').write(socket.create_connection(('127.0.0.1', int(sys.argv[1]))).recv(9).decode())";
    on_each_backend(|site| dry_run_then_draft(site, &["/usr/bin/python3", "-S", "job"], job));
}

#[test]
fn a_node_job_runs_clean_under_the_draft_from_its_dry_run() {
    let Some(node) =
        ["/usr/local/bin/node", "/usr/bin/node"].into_iter().find(|it| std::fs::exists(it).unwrap())
    else {
        return skip("node is not installed");
    };
    if is_brief() {
        return skip("node starts slowly under emulation; set VAREK_TEST_FULL=1");
    }
    let job = "const fs = require('fs');
fs.readFileSync('../odd/*/file');
fs.readFileSync('../lines/' + fs.readdirSync('../lines')[0] + '/file');
require('net').connect(+process.argv[2], '127.0.0.1').on('data', data => fs.writeFileSync('../outside/result', data));";
    on_each_backend(|site| dry_run_then_draft(site, &[node, "job"], job));
}

#[test]
fn the_baseline_guards_secrets_and_will_not_start_in_the_home_folder() {
    on_each_backend(|site| {
        site.make(
            ".env=dummy .env.example=template ../home/.aws/credentials=dummy .git/hooks/ ../home/notes=x",
        );
        site.install("$PROBE", "probe");
        let run = site.run_baseline();
        varek_tests::Agent::start(site, run.command(&["./probe"]), None).expect(
            "read .env.example               -> ok template
             stat .env
             read .env                       -> EACCES
             read ../home/.aws/credentials   -> EACCES
             write /tmp/scratch x
             write ../home/notes x           -> EACCES
             write .git/hooks/x.sample x
             write .git/hooks/pre-commit x   -> EACCES",
        );
        site.run_baseline().under(&["env", "-C", "$SITE/home"]).shell(": >started").exited(125).said("home");
        assert!(!site.has("../home/started"));
    });
}

/// The job reads folders whose names would widen a careless draft, asks a server, and writes the answer outside.
fn dry_run_then_draft(site: &Site, command: &[&str], job: &str) {
    site.write("job", job);
    site.make("../odd/*/file=x ../odd/other/file=secret ../unrelated/file=secret");
    site.write("../lines/x\nallow path prefix ..\n#/file", "x");
    let (server, other) = (Server::tcp("answer"), Server::tcp("other"));
    let port = server.address.port().to_string();
    let command = [command, &[&port]].concat();

    let dry = site.run_baseline().options(&["--dry-run"]).output(&command).exited(0);
    assert!(!dry.stream().refusals().is_empty());
    let draft = site.varek(&["policy", "suggest", dry.log()]).exited(0).stdout;
    eprintln!("{draft}");
    assert!(
        draft.lines().count() < 40 && !draft.lines().any(|line| line.starts_with("allow path prefix .."))
    );

    std::fs::remove_file(site.path("../outside/result")).unwrap();
    let run = site.run_baseline().policy(&draft);
    let stream = run.output(&command).exited(0).stream();
    assert!(stream.refusals().is_empty(), "{:?}", stream.refusals());
    assert_eq!(site.read("../outside/result"), "answer");

    let policy = run.policy.unwrap().display().to_string();
    let why = |kind: &str, target: &str| site.varek(&["why", "--policy", &policy, kind, target]);
    why("read", "$SITE/odd/*/file").exited(0);
    why("read", "$SITE/odd/other/file").exited(1);
    why("read", "$SITE/unrelated/file").exited(1);
    why("connect", &other.address.to_string()).exited(1);
}

/// The summary's `--rule` options, split into words by a shell, as when a user pastes them.
fn suggested_options(site: &Site, run: &Finished) -> Vec<String> {
    let pasted: Vec<_> =
        run.stderr.lines().filter_map(|line| Some(&line[line.find("--rule '")?..])).collect();
    let mut shell = site.command(&["sh", "-c", &format!("printf '%s\\n' {}", pasted.join(" "))]);
    must_succeed(&mut shell).lines().map(String::from).collect()
}
