//! A folder's verdicts are remembered, and must be forgotten when it or an ancestor moves.

use varek_tests::on_each_backend;

const RULES: &str = "deny path $WORK/closed/";

#[test]
fn a_warm_folder_follows_moves_made_outside_the_run() {
    on_each_backend(|site| {
        site.make("top/mid/low/file=text closed/spare/");
        let (mut agent, mut host) = (site.agent(RULES), site.unconfined());
        agent.expect("cd top/mid/low");
        for (change, answer) in [
            ("ping", "ok text"),
            ("rename top closed/top", "EACCES"),
            ("rename closed/top top", "ok text"),
            ("exchange top/mid closed/spare", "EACCES"),
            ("exchange top/mid closed/spare", "ok text"),
            ("rename top/mid/low ../outside/low", "EACCES"),
            ("rename ../outside/low low", "ok text"),
        ] {
            eprintln!("after {change}");
            host.expect(change);
            agent.expect(&format!("read file -> {answer}\n").repeat(3));
        }
    });
}

#[test]
fn a_recreated_folder_inherits_nothing_from_the_one_whose_memory_it_reuses() {
    on_each_backend(|site| {
        let mut agent = site.agent(RULES);
        for _ in 0..20 {
            for (folder, answer) in [("open/folder", "ok text"), ("closed/folder", "EACCES")] {
                site.write(&format!("{folder}/file"), "text");
                agent.expect(&format!("read {folder}/file -> {answer}\n").repeat(2));
                std::fs::remove_dir_all(site.path(folder)).unwrap();
            }
        }
    });
}

#[test]
fn records_name_the_place_that_a_folder_has_now() {
    on_each_backend(|site| {
        site.make("one/sub/file=text other/");
        let mut agent = site.agent(RULES);
        agent.expect(
            "cd one/sub
             read file
             rename $WORK/one $WORK/two
             read file
             read file
             exchange $WORK/two $WORK/other
             read file",
        );
        let stream = agent.finish().stream();
        let reads = ["one", "two", "other"].map(|top| stream.calls("file.open", &format!("/{top}/sub/file")));
        assert_eq!(reads, [1, 2, 1]);
    });
}

#[test]
fn runs_with_different_policies_share_no_verdicts() {
    on_each_backend(|site| {
        site.make("left/file=left right/file=right");
        let (mut left, mut right) =
            (site.agent("deny path $WORK/right/"), site.agent("deny path $WORK/left/"));
        for _ in 0..3 {
            left.expect("read left/file -> ok left\nread right/file -> EACCES");
            right.expect("read left/file -> EACCES\nread right/file -> ok right");
        }
    });
}
