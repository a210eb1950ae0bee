//! What an `ask` rule means for each kind of call.

use std::net::TcpStream;

use varek_tests::{Server, any_site, on_each_backend};

use super::{ASK_OUT, refusals};

#[test]
fn each_kind_of_call_is_refused_by_no_and_goes_through_on_yes() {
    on_each_backend(|site| {
        site.make("out/a=1 out/b=2 out/d/ private/file=text free=3");
        let (server, _unix) = (Server::tcp("outside"), Server::unix_at(&site.path("$SITE/socket"), "peer"));
        let rules = format!(
            "{ASK_OUT}\nask path $WORK/private/\nask exec /usr/bin/echo argv push\nask exec /usr/bin/true
             ask host {}\nask host unix:$SITE/socket",
            server.address
        );
        let run = site.run(&rules);
        let mut agent = run.agent();
        agent.expect("stat private/file\nrun /usr/bin/echo pull -> ok 0 pull");
        for operation in [
            "read private/file",
            "mkdir out/new",
            "rmdir out/d",
            "symlink a out/link",
            "chmod out/a 600",
            "truncate out/a 0",
            "rename out/a out/c",
            "rename free out/free",
            "unlink out/b",
            "run /usr/bin/echo push",
            "run /usr/bin/true",
            &format!("connect {}", server.address),
            "unix-connect $SITE/socket",
        ] {
            let before = (site.tree("", false), server.visits());
            agent.expect(&format!("begin {operation}"));
            site.answer(&run, &["deny"]);
            agent.expect("outcome -> EACCES");
            assert_eq!((site.tree("", false), server.visits()), before, "{operation}");
            agent.expect(&format!("begin {operation}"));
            site.answer(&run, &["approve"]);
            assert!(agent.ask("outcome").starts_with("ok"), "{operation}");
        }
        assert_eq!(agent.ask("list out"), "ok c free link new");
        site.varek(&["audit", agent.finish().log()]).exited(0);
    });
}

#[test]
fn listening_can_be_asked_about() {
    on_each_backend(|site| {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let run = site.run(&format!("ask listen {address}"));
        let mut agent = run.agent();
        agent.expect(&format!("begin serve {address} inside"));
        site.answer(&run, &["deny"]);
        agent.expect("outcome -> EACCES");
        assert!(TcpStream::connect(address).is_err());
        agent.expect(&format!("begin serve {address} inside"));
        site.answer(&run, &["approve", "--count", "2"]);
        agent.expect("outcome");
        TcpStream::connect(address).unwrap();
        site.varek(&["audit", agent.finish().log()]).exited(0);
    });
}

#[test]
fn there_is_no_way_round_the_question() {
    on_each_backend(|site| {
        site.make("out/file=1 private/file=2 blind/file=3 folder/file=4");
        site.install("/usr/bin/true", "out/program");
        let rules = format!(
            "{ASK_OUT}\nask path $WORK/private/ readonly\nallow path $WORK/blind/ access=wo
             allow path $WORK/blind/ +O_TRUNC\ndeny path $WORK/blind/\nask exec /usr/bin/true"
        );
        let mut agent = site.run(&rules).options(&["--ask-timeout", "0"]).agent();
        agent.expect(
            "link out/file alias -> EACCES or EXDEV
             rename out elsewhere -> EXDEV
             rename out/file mine -> EXDEV or EACCES
             rename private/file mine -> EXDEV
             # What cannot be read at all does not become a matter for asking.
             rename blind/file private/moved -> EXDEV
             rename folder renamed
             hold held out/file RDONLY
             fchmod held 777 -> EACCES
             open /proc/self/fd/{held} WRONLY -> EACCES
             map out/program -> EACCES
             map /usr/bin/true -> EACCES
             map /usr/bin/false
             link renamed/file own
             append own x",
        );
        assert_eq!(refusals(site, &agent.finish(), "/usr/bin/true"), ["approval_needed"]);
    });
}

#[test]
fn a_link_that_an_agent_could_have_made_brings_nothing_to_a_person() {
    on_each_backend(|site| {
        site.make("secret/key=1 out->secret");
        let mut agent = site.agent(&format!("{ASK_OUT}\ndeny path $WORK/secret/"));
        agent.expect("write out/key x -> EACCES\nwrite free x");
        assert_eq!(refusals(site, &agent.finish(), "secret/key"), ["policy_match"]);
    });
}

#[test]
fn why_check_diff_and_dry_runs_know_of_asks() {
    let site = any_site();
    site.make("out/");
    let file = |rules: &str| site.run(rules).policy.unwrap().display().to_string();
    let (denying, asking, allowing) = (file("deny path $WORK/out/ write"), file(ASK_OUT), file(""));
    let why = site.varek(&["why", "--policy", &asking, "write", "out/x"]).exited(1).said("varek approve");
    assert!(why.stdout.starts_with("UNKNOWN write"));
    site.varek(&["why", "--policy", &asking, "read", "out/x"]).exited(0);
    site.varek(&["policy", "check", &asking]).exited(0).said("changes: an `ask` rule can make the call wait");
    site.varek(&["policy", "diff", &denying, &asking]).exited(1).said("once it is approved");
    site.varek(&["policy", "diff", &asking, &allowing]).exited(1);
    site.varek(&["policy", "diff", &allowing, &asking]).exited(0);
    site.varek(&["policy", "diff", &asking, &denying]).exited(0);
    let expecting =
        |rule: &str| file(&format!("{rule} path $WORK/out/ write\nexpect deny write $WORK/out/x"));
    site.varek(&["policy", "check", &expecting("deny")]).exited(0);
    site.varek(&["policy", "check", &expecting("ask")]).exited(1);
    site.write("$SITE/profile", "#@ profile mine\nask path /srv/");
    site.varek(&["policy", "check", "--profile", "$SITE/profile"])
        .exited(2)
        .said("profile:2: a profile's `ask`");
    site.varek(&["policy", "check", &file("ask path /a lookup")]).exited(2).said("nobody is asked");

    let dry = site.run(ASK_OUT).options(&["--dry-run"]).shell("echo x > out/new").exited(0);
    assert_eq!(dry.stream().find("file.open", "out/new").text("rule"), "approval_needed");
}
