//! Workspaces and state folders on other mounts.

use varek_tests::{is_root, must_succeed, on_each_backend, skip};

use super::applying::{MANY, kill_midway};
use super::{Desk, any_desk, as_each_user, assert_same, is_brief};

/// Runs a script as root in a mount namespace of its own. `run` and `varek` there are the desk's user's.
fn with_mounts(desk: &Desk, script: &str) -> String {
    let (user, backend) = (desk.user.join(" "), desk.site.backend);
    let script = format!(
        "varek() {{ {user} $VAREK \"$@\"; }}
         run() {{ varek run -q --backend {backend} --disposable -- sh -ec \"$1\" 2>&1; }}
         {script}"
    );
    must_succeed(&mut desk.site.command(&["unshare", "-m", "sh", "-ec", &script]))
}

#[test]
fn a_mount_in_the_workspace_gets_a_view_of_its_own_or_stops_the_run() {
    if !is_root() {
        return skip("mounting needs root");
    }
    as_each_user(|desk| {
        desk.shell("mkdir 'a mount' frozen; touch file; echo 0 >../outside/file");
        let said = with_mounts(
            desk,
            "mount -t tmpfs none 'a mount'; echo 1 >'a mount/file'; mount -t tmpfs -o ro none frozen
             run 'echo 2 >>\"a mount/file\"; cat a*/file; touch frozen/x 2>/dev/null || echo frozen' || exit 0
             cat a*/file; varek apply >/dev/null; cat a*/file; ls -A a*
             mount --bind ../outside/file file; run true || echo $?",
        );
        if desk.user.is_empty() {
            assert!(said.starts_with("1\n2\nfrozen\n1\n1\n2\nfile\n"), "{said}");
            assert!(said.contains("a mounted file can have no") && said.ends_with("125\n"), "{said}");
        } else {
            assert!(said.contains("a mount is a mount point, and only root"), "{said}");
        }
    });
}

#[test]
fn a_state_folder_that_cannot_hold_a_view_stops_the_run() {
    if !is_root() {
        return skip("mounting needs root");
    }
    let Some(desk) = any_desk() else { return };
    desk.site.make("$STATE/disposable/ ../outside/lower/ ../outside/upper/ ../outside/work/");
    let overlay =
        "-t overlay -o lowerdir=$SITE/outside/lower,upperdir=$SITE/outside/upper,workdir=$SITE/outside/work";
    for kind in ["-t ramfs", overlay] {
        let script =
            format!("mount {kind} none $STATE/disposable; run 'touch made' || echo $?; ls $STATE/disposable");
        let said = with_mounts(&desk, &script);
        assert!(said.contains("VAREK_STATE_DIR") && said.ends_with("\n125\n"), "{said}");
        assert!(!desk.site.has("made"));
    }
    desk.disposable().shell("touch made").exited(0);
}

#[test]
fn a_workspace_on_another_file_system_than_the_store_is_applied_too() {
    as_each_user(|desk| {
        // The run's own /dev/shm covers this one, as it does a workspace beneath /tmp.
        let far = tempfile::tempdir_in("/dev/shm").unwrap();
        must_succeed(desk.site.command(&["chown", "--reference=$WORK"]).arg(far.path()));
        desk.shell(&format!("rmdir $WORK; ln -s {} $WORK", far.path().display()));
        desk.shell("echo old >edited; echo old >removed; mkdir folder; touch single");
        let script =
            "cp /bin/true tool; ./tool; ln single double; echo 1 >double; mv folder moved; rm removed";
        desk.disposable().shell(script).exited(0);
        desk.varek(&["apply"]).exited(0);
        assert_eq!(desk.shell("echo $(ls -A); cat single"), "double edited moved single tool\n1\n");
        if !is_brief() {
            desk.shell("touch removed");
            let before = desk.site.tree(".", false);
            desk.disposable().shell(MANY).exited(0);
            kill_midway(desk);
            let stage = desk.shell("cat .varek-apply-*/.gitignore >&2; echo .varek-apply-*");
            let peek = format!("cat single; cat {}/.gitignore", stage.trim_end());
            desk.direct().shell(&peek).exited(1).said("1\n").said("Permission denied");
            desk.varek(&["apply", "--undo"]).exited(0);
            assert_same(&desk.site.tree(".", false), &before);
            assert_eq!(desk.shell("ls $STATE/disposable-stages"), "");
        }
    });
}

#[test]
fn what_root_applies_for_another_user_is_that_users() {
    if !is_root() {
        return skip("`--run-as` needs root");
    }
    on_each_backend(|site| {
        let desk = Desk::new(site.backend);
        desk.shell("mkdir old; echo 1 >old/file; chown -R nobody: . ../home; echo 2 >roots; chmod 600 roots");
        let script = "mv old new; echo 3 >new/made; ln -s made new/link; if cat roots; then exit 9; fi";
        desk.disposable().options(&["--run-as", "nobody"]).shell(script).exited(0);
        desk.resumed().shell("true").exited(125).said("--run-as");
        desk.varek(&["apply"]).exited(0);
        assert_eq!(desk.shell("find . ! -user nobody; cat new/file new/made"), "./roots\n1\n3\n");
    });
}

#[test]
fn a_change_that_filled_its_disk_can_be_discarded() {
    if !is_root() {
        return skip("mounting needs root");
    }
    let Some(desk) = any_desk() else { return };
    desk.site.make("$STATE/disposable/");
    let script = "mount -t tmpfs -o size=1m none $STATE/disposable
                  run 'cat /dev/zero >big' || varek discard; run 'echo 1 >small'; varek apply";
    let said = with_mounts(&desk, script);
    assert!(said.contains("No space") && said.contains("discarded"), "{said}");
    assert_eq!(desk.shell("ls"), "small\n");
}
