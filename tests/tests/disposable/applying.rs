//! `varek apply` and `varek discard`.

use std::process::Stdio;

use varek_tests::{Backend, count, patience};

use super::{Desk, any_desk, as_each_user, assert_same, is_brief, is_left_to_host, run_id};

const ORIGINAL: &str = "mkdir src gone ../outside/src; echo 1 >src/edited; echo 2 >gone/a; echo 3 >other
                        echo 3 >src/replaced; echo 3 >../outside/src/replaced
                        echo 4 >../outside/src/edited";
const SCRIPT: &str = "echo more >>src/edited; sed -i s/3/three/ src/replaced; echo new >src/new; rm -r gone";
/// Each with a name at which it conflicts.
const MEDDLING: [(&str, &str); 11] = [
    ("echo mine >>src/edited", "src/edited"),
    ("touch -r src/edited ../time; echo 9 >src/edited; touch -r ../time src/edited", "src/edited"),
    ("chmod 600 src/edited", "src/edited"),
    ("rm src/edited", "src/edited"),
    ("echo mine >src/new", "src/new"),
    ("echo mine >gone/.env", "gone/.env"),
    ("rm src/replaced", "src/replaced"),
    ("mv src ../was-src; mv ../outside/src src; touch src/n", "src/edited"),
    ("rm -r src", "src"),
    ("rm -r src; ln -s ../outside/src src", "src"),
    ("mv src ../was-src; mv ../outside/src src", "src/edited"),
];

#[track_caller]
fn assert_refused(desk: &Desk, meddling: &str, name: &str) {
    let trees = || [desk.site.tree("", true), desk.site.tree("../outside", true)];
    let before = trees();
    eprintln!("after `{meddling}`");
    desk.varek(&["apply"]).exited(1).said("the original has changed").said(&format!("  {name}\n"));
    assert_eq!(trees(), before);
    desk.varek(&["diff"]).exited(0).said(&format!("CONFLICT {name}"));
}

#[test]
fn an_apply_refuses_if_the_original_changed_during_the_run_or_after_it() {
    // Older kernels stamp files with a coarser clock.
    let (cases, times) =
        if is_brief() { (&MEDDLING[3..4], &[true][..]) } else { (&MEDDLING[..], &[false, true][..]) };
    for &(meddling, name) in cases {
        for &is_during in times {
            let desk = Desk::new(Backend::under_test()[0]);
            desk.shell(ORIGINAL);
            desk.site.write("$SITE/policies/script", SCRIPT);
            let run = desk.disposable().options(&["--rule", "allow path $SITE/policies/ readonly"]);
            let mut agent = run.agent();
            agent.expect("run /bin/sh -e $SITE/policies/script -> ok 0");
            let live = if is_during { Some(agent) } else { agent.finish().log.and(None) };
            desk.shell(meddling);
            live.map(|agent| agent.finish());
            assert_refused(&desk, meddling, name);
        }
    }
}

#[test]
fn a_patch_leaves_out_conflicts_and_changes_elsewhere_are_none() {
    let Some(desk) = any_desk() else { return };
    desk.shell(ORIGINAL);
    let [one, rival] = [SCRIPT, "echo rival >src/edited; echo extra >extra"]
        .map(|script| run_id(&desk.disposable().shell(script).exited(0)));
    desk.shell("echo mine >>other; echo mine >src/mine");
    desk.varek(&["apply", &one]).exited(0);
    assert_eq!(desk.shell("cat src/edited src/new src/mine other"), "1\nmore\nnew\nmine\n3\nmine\n");

    desk.varek(&["apply", &rival]).exited(1);
    let patch = desk.varek(&["diff", "-p", &rival]).exited(1).said("left out src/edited").said("+extra");
    assert!(!patch.stdout.contains("rival"));
    desk.varek(&["diff", "-p", "--with-conflicts", &rival]).exited(0).said("+rival");
}

/// Kills an apply of [`MANY`] once it has begun to change the original.
pub fn kill_midway(desk: &Desk) {
    let mut command = desk.site.command(&[desk.user, &["$VAREK", "apply"]].concat());
    let (mut apply, began) = (command.stdout(Stdio::null()).spawn().unwrap(), std::time::Instant::now());
    while !desk.site.has("0") {
        assert!(began.elapsed() < patience(), "the apply does not begin");
        std::thread::sleep(std::time::Duration::from_micros(200));
    }
    apply.kill().unwrap();
    apply.wait().unwrap();
    assert!(!desk.site.has("z"), "the apply was too quick to kill");
}

pub const MANY: &str = "rm removed; echo new >edited; touch 0 z; mkdir many; cd many; seq 2000 | xargs touch";

#[test]
fn a_killed_apply_can_be_undone_and_finished() {
    if is_left_to_host() {
        return;
    }
    as_each_user(|desk| {
        desk.shell("echo old >edited; echo old >removed");
        let before = desk.tree();
        desk.disposable().shell(MANY).exited(0);
        desk.varek(&["apply", "--undo"]).exited(2).said("nothing to undo");
        kill_midway(desk);
        for command in ["diff", "discard"] {
            desk.varek(&[command]).exited(1).said("half applied");
        }
        desk.resumed().shell("true").exited(125).said("half applied");
        desk.varek(&["apply", "--undo"]).exited(0);
        assert_same(&desk.tree(), &before);

        kill_midway(desk);
        desk.varek(&["apply"]).exited(0);
        assert_eq!(desk.shell("ls -A; cat edited; ls many | wc -l"), "0\nedited\nmany\nz\nnew\n2000\n");
    });
}

#[test]
fn links_that_the_agent_plants_are_applied_as_links() {
    if is_left_to_host() {
        return;
    }
    as_each_user(|desk| {
        desk.shell(
            "mkdir folder; echo 1 >folder/file; echo 2 >file; echo 3 >../outside/file; ln -s ../outside out",
        );
        let before = desk.site.tree("../outside", true);
        let script = "rm -r folder file out; ln -s ../outside folder; ln -s ../outside/file file
                      mkdir out; echo mine >out/file";
        desk.disposable().shell(script).exited(0);
        desk.varek(&["apply"]).exited(0);
        assert_eq!(desk.shell("readlink folder file; cat out/file"), "../outside\n../outside/file\nmine\n");
        assert_eq!(desk.site.tree("../outside", true), before);
    });
}

#[test]
fn files_without_permissions_are_handled_and_set_id_bits_left_off() {
    as_each_user(|desk| {
        let script =
            "mkdir shut shared; echo 1 >shut/file; cp /bin/true tool; chmod 6755 tool; chmod 2775 shared
                      truncate -s 100G sparse; chmod 0 shut/file shut";
        desk.disposable().shell(script).exited(0);
        desk.varek(&["discard"]).exited(0);
        desk.disposable().shell(script).exited(0);
        desk.resumed().shell("test -d shut").exited(0);
        desk.varek(&["diff"]).exited(0).said("added    shut/file\n").said("set-id");
        desk.varek(&["diff", "--patch"]).exited(2).said("too large for a patch");
        desk.varek(&["apply"]).exited(0).said("tool was written without its set-id bits");
        assert_eq!(desk.shell("stat -c %a shut tool shared; stat -c %b sparse"), "0\n755\n2775\n0\n");
    });
}

#[test]
fn what_only_a_dry_run_could_write_is_not_applied() {
    let Some(desk) = any_desk() else { return };
    desk.shell("git init -q");
    desk.disposable().options(&["--dry-run"]).shell("echo x >.git/hooks/pre-commit").exited(0);
    desk.varek(&["diff"]).exited(0).said(".git/hooks/pre-commit");
    desk.varek(&["apply"]).exited(1).said("dry run");
    assert!(!desk.site.has(".git/hooks/pre-commit"));
}

#[test]
fn a_live_run_is_left_alone_and_racing_applies_have_one_winner() {
    let Some(desk) = any_desk() else { return };
    let mut agent = desk.disposable().agent();
    agent.expect("write first 1");
    for command in ["apply", "discard"] {
        desk.varek(&[command]).exited(1).said("still live");
    }
    desk.resumed().shell("true").exited(125).said("still live");
    assert_eq!(desk.varek(&["discard", "--older-than", "0s"]).exited(0).stdout, "");
    desk.varek(&["diff"]).exited(0).said("added    first").said("so far");
    agent.expect("write contested 0");
    let mut runs = vec![run_id(&agent.finish())];

    runs.extend(
        (1..count(3, 12)).map(|it| run_id(&desk.disposable().shell(&format!("echo {it} >contested")))),
    );
    let race = format!("for run in {0} {0}; do $VAREK apply $run & done; wait", runs.join(" "));
    assert_eq!(desk.shell(&race).lines().count(), 1);
    assert_eq!(desk.site.has("first"), desk.site.read("contested") == "0");
}

#[test]
fn discarding_takes_one_run_or_the_old_ones() {
    let Some(desk) = any_desk() else { return };
    desk.varek(&["discard"]).exited(2).said("no disposable run yet");
    let [old, older, latest] = [1, 2, 3].map(|_| run_id(&desk.disposable().shell("touch made").exited(0)));
    desk.direct().shell("true").exited(0);
    desk.disposable().output(&["/nowhere"]).exited(127);
    desk.output(&["sh", "-c", "cd ..; $VAREK discard"]).exited(2).said("has worked in this folder");
    desk.varek(&["discard"]).exited(0).said(&latest[..8]);
    desk.varek(&["discard"]).exited(2).said("already been discarded");
    desk.varek(&["discard", "xyz"]).exited(2).said("no disposable run has that id");
    desk.varek(&["discard", "--older-than", "soon"]).exited(2);

    assert_eq!(desk.varek(&["discard", "--older-than", "1h"]).exited(0).stdout, "");
    assert_eq!(desk.varek(&["diff", "--list"]).said(&old[..8]).said(&older[..8]).stdout.lines().count(), 2);
    desk.varek(&["discard", "--older-than", "1ms"]).exited(0).said(&old[..8]).said(&older[..8]);
    assert_eq!(desk.varek(&["diff", "--list", "--json"]).stdout, "[]\n");
    assert!(desk.site.state_files("made").is_empty() && !desk.site.has("made"));
}

#[test]
fn work_beside_a_live_runs_renames_is_no_conflict_and_is_kept() {
    let Some(desk) = any_desk() else { return };
    desk.shell("mkdir folder; echo 1 >a; echo 2 >single");
    let mut agent = desk.disposable().agent();
    agent.expect("rename a b\nwrite b edited\nlink single double\nwrite folder/made 3");
    desk.shell("echo mine >unrelated");
    agent.finish();
    let group = if varek_tests::is_root() { "5\n".into() } else { desk.shell("id -g") };
    desk.shell(&format!("chgrp {} folder", group.trim_end()));
    desk.varek(&["apply"]).exited(0);
    assert_eq!(desk.shell("cat b double unrelated; stat -c %g folder"), format!("edited2\nmine\n{group}"));
}

#[test]
fn a_file_that_the_user_removed_does_not_come_back_when_the_run_replaces_it() {
    for replace in ["write new 2\nrename new file", "rename file backup\nwrite file 2"] {
        let Some(desk) = any_desk() else { return };
        desk.shell("echo 1 >file");
        let mut agent = desk.disposable().agent();
        agent.expect("read file");
        desk.shell("rm file");
        // The view still has the file that it has looked up.
        agent.expect(replace);
        agent.finish();
        assert_refused(&desk, replace, "file");
    }
}

#[test]
fn edited_files_look_newer_than_what_was_built_meanwhile_and_new_ones_do_not() {
    let Some(desk) = any_desk() else { return };
    desk.shell("touch source made dated");
    let script = "echo 2 >source; sleep 0.02; echo 2 >made; touch new; touch -d 2020-01-01 dated";
    desk.disposable().shell(script).exited(0);
    desk.shell("sleep 0.02; cp source built");
    desk.varek(&["apply"]).exited(0);
    assert_eq!(desk.shell("ls -t; date -r dated +%F"), "made\nsource\nbuilt\nnew\ndated\n2020-01-01\n");
}

#[test]
fn a_diff_takes_paths_as_git_does() {
    let Some(desk) = any_desk() else { return };
    desk.shell("mkdir a b");
    desk.disposable().shell("mkdir a/new; touch a/new/x b/y").exited(0);
    for path in ["new/x", "./new/", "../a/new", "$WORK/a/new/x", "."] {
        let listed = desk.shell(&format!("cd a; $VAREK diff -- {path}"));
        assert!(listed.contains("a/new/x") && !listed.contains("b/y"), "{path}: {listed}");
    }
    desk.varek(&["diff", "--", "x"]).exited(0).said("changed nothing at");
}
