//! Launches, their arguments, and executable mappings. Programs are copies of `true`, so 0 means that one ran.

use varek_tests::{Site, on_each_backend};

const RULES: &str = "
deny exec $WORK/bin/denied
allow exec prefix $WORK/bin/
allow exec $SITE/outside/unreadable
";

const LOADER: &str =
    if cfg!(target_arch = "x86_64") { "/lib64/ld-linux-x86-64.so.2" } else { "/lib/ld-linux-aarch64.so.1" };

fn install_programs(site: &Site) {
    for name in ["bin/allowed", "bin/denied", "unlisted", "../outside/unreadable"] {
        site.install("/usr/bin/true", name);
    }
}

#[test]
fn a_launch_needs_an_exec_rule_for_what_really_runs_and_no_read_rule() {
    on_each_backend(|site| {
        install_programs(site);
        site.make("to-allowed->bin/allowed bin/to-denied->denied bin/to-unlisted->../unlisted");
        site.install_script("bin/script", "#!/bin/sh\necho script $1");
        site.install_script("unlisted-script", "#!/bin/sh\necho script");
        site.install_script("bin/on-allowed", "#!$WORK/bin/allowed");
        site.install_script("bin/on-denied", "#!$WORK/bin/denied");
        site.install_script("bin/on-script", "#!$WORK/bin/on-allowed");
        site.install_script("bin/on-denied-script", "#!$WORK/bin/on-denied");
        site.agent(RULES).expect(
            "run bin/allowed              -> ok 0
             run bin/denied               -> EACCES
             run ./unlisted               -> EACCES
             run ../outside/unreadable    -> ok 0
             read ../outside/unreadable   -> EACCES
             run ./to-allowed             -> ok 0
             run bin/to-denied            -> EACCES
             run bin/to-unlisted          -> EACCES

             run bin/script word          -> ok 0 script word
             run ./unlisted-script        -> EACCES
             run bin/on-allowed           -> ok 0
             run bin/on-denied            -> EACCES
             run bin/on-script            -> ok 0
             run bin/on-denied-script     -> EACCES

             run $PROBE exec-from-thread bin/script thread  -> ok 0 script thread
             run $PROBE exec-from-thread bin/denied         -> ok 0 EACCES

             hold allowed bin/allowed PATH
             hold denied bin/denied PATH
             run-held allowed             -> ok 0
             run-held denied              -> EACCES
             run /proc/self/fd/{allowed}  -> ok 0
             run /proc/self/fd/{denied}   -> EACCES

             memfd memory
             fill memory bin/allowed
             run-held memory              -> EACCES
             run /proc/self/fd/{memory}   -> EACCES",
        );
    });
}

#[test]
fn what_the_run_may_write_is_not_mapped_as_code_without_an_exec_rule() {
    on_each_backend(|site| {
        install_programs(site);
        site.install("/usr/bin/true", "frozen/library");
        site.agent(&format!("{RULES}deny path $WORK/frozen/ write")).expect(&format!(
            "map bin/allowed
             map-later bin/allowed
             map frozen/library
             map unlisted                 -> EACCES
             map-later unlisted           -> EACCES
             map bin/denied               -> EACCES
             run {LOADER} bin/allowed     -> ok 0
             run {LOADER} bin/denied      -> ok 127
             run {LOADER} ./unlisted      -> ok 127"
        ));
    });
}

#[test]
fn the_first_command_needs_no_rule_but_only_once_and_a_deny_holds() {
    on_each_backend(|site| {
        site.install("/bin/sh", "shell");
        site.run("")
            .output(&["./shell", "-c", "echo first; ./shell -c 'echo second' || echo refused"])
            .said("first\nrefused");
        let denied = site.run("deny exec $WORK/shell").output(&["./shell", "-c", ": >started"]);
        denied.exited(126);
        assert!(!site.has("started"));
    });
}

#[test]
fn an_argv_rule_sends_launches_to_the_mediator_and_leaves_opens_alone() {
    on_each_backend(|site| {
        site.make("file=text to-echo->/usr/bin/echo");
        site.install_script("bin/script", "#!/bin/sh\necho script $*");
        let mut agent = site.agent(
            "deny exec /usr/bin/echo argv push --force*
             deny exec $WORK/bin/script argv push
             allow exec prefix $WORK/bin/",
        );
        agent.expect(
            "run /usr/bin/echo push origin                        -> ok 0 push origin
             run /usr/bin/echo --force push                       -> ok 0 --force push
             run /usr/bin/echo push --force                       -> EACCES
             run /usr/bin/echo -C x push origin --force-with-lease -> EACCES
             run ./to-echo push --force                           -> EACCES
             run $PROBE exec-from-thread /usr/bin/echo pull       -> ok 0 pull
             run $PROBE exec-from-thread /usr/bin/echo push --force -> ok 0 EACCES
             run bin/script pull                                  -> ok 0 script pull
             run bin/script push                                  -> EACCES
             read file                                            -> ok text",
        );
        let run = agent.finish();
        let stream = run.stream();
        let launch = stream.find("process.exec", "/usr/bin/echo");
        assert!(launch.allowed() && launch.0["cert_rule"].is_u64(), "{launch:?}");
        assert_eq!((launch.text("via"), launch.text("check")), ("mediator", "ok"));
        assert_eq!(stream.find("file.open", "/work/file").text("via"), site.backend.decides_via());
        site.varek(&["audit", run.log()]).exited(0);
    });
}
