//! What the agent sees, and what stays as it was.

use std::collections::BTreeSet;

use varek_tests::{Finished, SYSTEM_RULES, WORKSPACE_RULES};

use super::{Desk, EDITS, GIT, ORIGINAL, OTHER_EDITS, as_each_user, assert_same, is_left_to_host, run_id};

#[test]
fn the_original_is_untouched_until_an_apply_makes_it_equal_a_direct_runs() {
    as_each_user(|desk| {
        let (twin, script) = (desk.another(), format!("{EDITS}{OTHER_EDITS}"));
        twin.shell(ORIGINAL);
        twin.direct().shell(&script).exited(0);
        desk.shell(ORIGINAL);
        let before = desk.site.tree("", true);

        let run = desk.disposable().with_summary().shell(&script).exited(0);
        let id = run_id(&run);
        let run = run.said(&format!("varek apply {}", &id[..8]));
        assert_eq!(run.stream().event("disposable").0["folders"][0], desk.site.expand("$WORK"));
        desk.varek(&["audit", run.log()]).exited(0);
        desk.varek(&["diff"]).exited(0).said("modified src/edited\n").said("deleted  gone/inner/c\n");
        assert_same(&desk.site.tree("", true), &before);

        desk.varek(&["apply"]).exited(0);
        assert_same(&desk.tree(), &twin.tree());
        desk.varek(&["apply"]).exited(2).said("already been applied");
        assert_eq!(desk.shell("ls $STATE/disposable/*"), "manifest.json\n");
    });
}

#[test]
fn verdicts_and_records_equal_a_direct_runs() {
    const RULES: &str =
        "deny path suffix /secret\ndeny path $WORK/frozen/ write\nallow exec prefix $WORK/bin/\n";
    const CALLS: &str = "
        read secret                     -> EACCES
        write secret x                  -> EACCES
        unlink secret                   -> EACCES
        rename secret plain             -> EACCES
        link secret plain               -> EACCES
        read to-secret                  -> EACCES
        write frozen/file x             -> EACCES
        unlink frozen/file              -> EACCES
        rename frozen thawed            -> EXDEV
        write shared x                  -> EACCES
        run $WORK/tool                  -> EACCES
        read frozen/file                -> ok 1
        write file new
        read file                       -> ok new
        link single double
        write double both
        read single                     -> ok both
        rename folder full              -> ENOTEMPTY
        rename folder hollow
        read hollow/in/file             -> ok 3
        read hollow/in/secret           -> EACCES
        lstat folder                    -> ENOENT
        run $WORK/bin/tool              -> ok 0";
    as_each_user(|desk| {
        let records = |desk: &Desk, options: &[&str]| {
            desk.shell(
                "mkdir -p frozen folder/in hollow full bin; printf 1 >frozen/file; printf 3 >folder/in/file
                 touch secret folder/in/secret full/x file single shared; ln shared ../outside/shared
                 ln -s secret to-secret; cp /bin/true tool; cp tool bin/",
            );
            let policy = format!("{RULES}{WORKSPACE_RULES}{SYSTEM_RULES}");
            let mut agent = desk.direct().policy(&policy).options(options).agent();
            agent.expect(CALLS);
            let stream = agent.finish().stream();
            let facts = stream.decisions().map(|record| {
                let object = desk.site.abbreviate(record.object());
                (record.text("action").to_owned(), object, record.allowed(), record.text("reason").to_owned())
            });
            facts.filter(|(_, object, ..)| !object.starts_with("/proc")).collect::<BTreeSet<_>>()
        };
        let (in_view, direct) = (records(desk, &["--disposable"]), records(&desk.another(), &[]));
        assert_eq!(in_view.symmetric_difference(&direct).collect::<Vec<_>>(), [] as [&_; 0]);
        let changes = desk.changes();
        assert!(changes.iter().any(|change| change["path"] == "file"));
        assert!(
            !changes.iter().any(|change| ["secret", "frozen/file", "shared"]
                .map(Some)
                .contains(&change["path"].as_str()))
        );
    });
}

#[test]
fn no_agent_reaches_the_store_or_forges_a_removal() {
    as_each_user(|desk| {
        desk.shell("mkdir guarded; echo kept >guarded/.env");
        let script = "echo made >made
            ! ls $STATE/disposable; ! cat $STATE/disposable/*/upper-0/made; ! mknod guarded/x c 0 0
            ! grep -F $STATE /proc/self/mountinfo
            python3 -c 'import os; os.setxattr(\"guarded\", \"user.overlay.opaque\", b\"y\")' || true";
        let script = script.replace("! ", "refuse ");
        let script = format!("refuse() {{ if \"$@\"; then exit 9; fi; }}\n{script}");
        desk.disposable().options(&["--rule", "allow path $SITE/"]).shell(&script).exited(0);
        assert_eq!(desk.shell("cat $STATE/disposable/*/upper-0/made"), "made\n");
        desk.varek(&["apply"]).exited(0);
        assert_eq!(desk.shell("cat made guarded/.env"), "made\nkept\n");
    });
}

#[test]
fn git_works_and_its_folders_outside_the_workspace_are_disposable_too() {
    if is_left_to_host() {
        return;
    }
    const WORK: &str =
        "git mv lib library; echo 2 >>library/a; git commit -qam second; git branch side; git gc -q";
    as_each_user(|desk| {
        let layouts = [
            ("checkout", "git init -q; mkdir lib; echo 1 >lib/a; git add .; git commit -qm first"),
            ("subfolder", "mkdir sub; git mv library sub/lib; git commit -qm moved; git branch -D side"),
            (
                "worktree",
                "git branch -D side; git mv sub/library lib; git commit -qm back; git worktree add ../linked",
            ),
        ];
        for ((layout, setup), folder) in layouts.into_iter().zip([".", "sub", "../linked"]) {
            desk.shell(&format!("{GIT}{setup}"));
            let trees = || [desk.site.tree("", true), desk.site.tree(folder, true)];
            let (before, mut run) =
                (trees(), desk.disposable().command(&["sh", "-ec", &format!("{GIT}{WORK}")]));
            run.current_dir(desk.site.path(folder));
            Finished::of(&desk.site, run, None).exited(0);
            assert_eq!(trees(), before, "{layout}");

            let after = format!(
                "cd {folder}; $VAREK apply >&2; git fsck >&2; git status -s; git log -1 --format=%s side"
            );
            assert_eq!(desk.shell(&after), "second\n", "{layout}");
        }
    });
}

#[test]
fn a_folder_moves_whole_or_not_at_all() {
    if is_left_to_host() {
        return;
    }
    as_each_user(|desk| {
        desk.shell(
            "mkdir -p old/locked/in; echo 1 >old/locked/in/a; touch old/a old/z; chmod 555 old/locked; chmod 751 old
             mkdir -p deep/$(printf 'd/%.0s' $(seq 140)); touch deep/a deep/z",
        );
        let mut agent = desk.disposable().agent();
        agent.expect(
            "rename old new
             read new/locked/in/a
             rename deep deeper   -> EXDEV
             lstat deeper         -> ENOENT
             lstat deep/a
             lstat deep/z",
        );
        agent.finish();
        assert!(desk.changes().iter().all(|change| !change["path"].as_str().unwrap().starts_with("deep")));
        desk.varek(&["apply"]).exited(0);
        assert_eq!(
            desk.shell("ls; stat -c %a new new/locked; cat new/locked/in/a"),
            "deep\nnew\n751\n555\n1\n"
        );
    });
}

#[test]
fn git_clones_the_repository_that_it_works_in() {
    as_each_user(|desk| {
        desk.shell(&format!("{GIT}git init -q; echo 1 >file; git add file; git commit -qm one"));
        desk.disposable().shell("git clone -q . copy; cat copy/file").exited(0).said("1\n");
    });
}
