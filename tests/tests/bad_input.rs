//! Bad input gets a clear error under caps on memory and processor time, and the command never starts.

use varek_tests::{Finished, Launch, Site, any_site, in_vm, on_each_backend, skip};

#[test]
fn a_malformed_policy_is_refused_with_its_file_and_line() {
    let site = any_site();
    site.run("allow path /data/").shell(": >control").exited(0);
    assert!(site.has("control"));
    for line in
        ["alow path /data/", "allow path glob /a/[b", "allow host 127.0.0.1:99999", "require warden 99.0"]
    {
        let run = site.run(&format!("# one\n# two\n{line}"));
        let file = run.policy.as_ref().unwrap().file_name().unwrap().to_string_lossy().into_owned();
        never_starts(&site, run).said(&format!("{file}:3"));
    }
    never_starts(&site, site.run("expect deny read $WORK/file")).said("expect");
    never_starts(&site, site.run("").options(&["--rule", "allow pth /data/"])).said("pth");
    never_starts(&site, site.run("").options(&["--no-such-option"])).said("--no-such-option");
    never_starts(&site, site.run("").options(&["--ceiling", "$SITE/absent"])).said("absent");
}

#[test]
fn a_huge_policy_and_an_include_loop_are_refused() {
    let site = any_site();
    let huge = site.run(&"allow path /data/\n".repeat(1000));
    std::fs::File::options()
        .write(true)
        .open(huge.policy.as_ref().unwrap())
        .unwrap()
        .set_len(100 << 20)
        .unwrap();
    never_starts(&site, huge).said("MiB");

    site.write("$SITE/policies/one", "include other\n");
    site.write("$SITE/policies/other", "allow path /data/\ninclude one\n");
    never_starts(&site, site.run("include one")).said("other:2");
}

#[test]
fn globs_that_explode_the_table_are_decided_by_the_mediator() {
    let rules: String = (0..40).map(|n| format!("deny path glob **/a{n}-*/**/b{n}-*\n")).collect();
    on_each_backend(|site| {
        site.make("a7-x/deep/b7-x=secret a7-x/deep/b8-x=text");
        let mut agent = capped(site.run(&rules), 512).agent();
        agent.expect("read a7-x/deep/b8-x -> ok text\nread a7-x/deep/b7-x -> EACCES");
        assert_eq!(agent.finish().stream().find("file.open", "/b8-x").text("via"), "mediator");
    });
}

#[test]
fn where_bpf_cannot_load_auto_takes_notify_and_bpf_refuses_to_start() {
    let site = any_site();
    let auto = site.run("").options(&["--backend", "auto"]).shell("true").exited(0).stream();
    let taken = auto.event("run_start").text("backend");
    if taken == "bpf" {
        return skip("BPF-LSM loads here");
    }
    assert_eq!(taken, "notify");
    assert!(!varek_tests::Backend::under_test().contains(&varek_tests::Backend::Bpf), "auto passed over bpf");
    never_starts(&site, site.run("").options(&["--backend", "bpf"])).said("notify");
}

fn capped(run: Launch, mebibytes: usize) -> Launch {
    let seconds = if in_vm() { 200 } else { 20 };
    run.under(&["prlimit", &format!("--data={}", mebibytes << 20), &format!("--cpu={seconds}")])
}

#[track_caller]
fn never_starts(site: &Site, run: Launch) -> Finished {
    let run = capped(run, 90).shell(": >started").exited(125);
    assert!(!site.has("started") && !run.stderr.contains("panicked") && run.stdout.is_empty(), "{run:?}");
    run
}
