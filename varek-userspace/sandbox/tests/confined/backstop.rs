//! The fixture performs nothing for the agent, so these runs have only what the backstop leaves.

use std::fs;

use varek_sys::process::landlock_abi;

use crate::{confined, outside, printed, scratch, users};

const SYSTEM: &str = "--backstop=allow exec /usr/\nallow exec /lib/\n";

#[test]
fn the_agent_launches_only_beneath_exec_rules_and_writes_nothing() {
    if landlock_abi().is_none() {
        return varek_tests::skip("this kernel has no Landlock");
    }
    for user in users() {
        let folder = scratch("/var/tmp");
        for name in ["allowed", "other"] {
            fs::create_dir(folder.path().join(name)).unwrap();
            printed(outside(users()[0], "cp").args(["/bin/true", name]).current_dir(&folder));
        }
        let rules = format!("{SYSTEM}allow exec {}/allowed/true", folder.path().display());
        let script = "allowed/true; echo $?; other/true; echo $?; : >made; echo $?; mkdir folder; echo $?";
        assert_eq!(printed(confined(user, &[&rules], script).current_dir(&folder)), "0\n126\n1\n1");
        assert_eq!(printed(confined(user, &[], script).current_dir(&folder)), "0\n0\n0\n0");
    }
}

#[test]
fn a_folder_that_the_run_may_replace_stays_launchable() {
    let folder = scratch("/var/tmp");
    let work = folder.path().display();
    let script = format!(
        "mkdir target; mkfifo started rebuilt
         $RUN '{SYSTEM}allow path {work}/\nallow exec {work}/target/' bash -c 'echo; read -r; target/true' >started <rebuilt &
         exec 3<started 4>rebuilt; read -r <&3; mv target old; mkdir target; cp /bin/true target; echo >&4; wait $!; echo $?"
    );
    assert_eq!(printed(outside(users()[0], "bash").args(["-c", &script]).current_dir(&folder)), "0");
}

#[test]
fn the_first_command_and_its_interpreter_need_no_rule() {
    let folder = scratch("/var/tmp");
    let script = "mkdir bin; cp /bin/echo bin; echo \"#! $PWD/bin/echo ran\" >first; chmod +x first
                  $RUN $'--backstop=allow exec /usr/lib/\\nallow exec /lib/' ./first";
    assert!(
        printed(outside(users()[0], "bash").args(["-c", script]).current_dir(&folder)).starts_with("ran ")
    );
}

#[test]
fn tcp_is_left_to_the_mediator() {
    if landlock_abi() < Some(4) {
        return varek_tests::skip("this kernel's Landlock does not cover TCP");
    }
    let script = "{ : </dev/tcp/127.0.0.1/1; } 2>&1 || true";
    assert!(printed(&mut confined(users()[0], &[SYSTEM], script)).ends_with("Permission denied"));
    assert!(printed(&mut confined(users()[0], &[], script)).ends_with("Connection refused"));
}

#[test]
fn temporary_folders_are_noexec_where_no_rule_reaches() {
    for (rule, noexec) in [
        ("", r#"["/tmp","/dev/shm"]"#),
        ("allow exec /tmp/build/", r#"["/dev/shm"]"#),
        ("allow exec /", "[]"),
    ] {
        let script = "findmnt -no OPTIONS /tmp | tail -n 1";
        // Reading the mount table takes a rule that covers it.
        let rules = format!("{SYSTEM}allow exec /proc/\n{rule}");
        let seen = printed(&mut confined(users()[0], &["--isolation", &rules], script));
        let (isolation, options) = seen.split_once('\n').unwrap();
        assert!(isolation.contains(&format!("\"noexec_mounts\":{noexec}")), "{isolation}");
        assert_eq!(options.contains("noexec"), noexec.contains("/tmp"), "{options}");
    }
}

#[test]
fn core_dumps_are_off_where_only_the_mediator_guards_files() {
    let script = "ulimit -Hc";
    let unconfined = printed(outside(users()[0], "bash").args(["-c", script]));
    if unconfined == "0" {
        return varek_tests::skip("core dumps are off already");
    }
    assert_eq!(printed(&mut confined(users()[0], &["--route-files"], script)), "0");
    assert_eq!(printed(&mut confined(users()[0], &[], script)), unconfined);
}
