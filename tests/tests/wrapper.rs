//! `varek run` is transparent: pipes, statuses, signals, the terminal and the user.

use nix::sys::signal::Signal;
use varek_tests::{Agent, Terminal, is_root, on_each_backend, skip};

const NOBODY: u32 = 65534;

#[test]
fn preflight_and_bench_report_through_a_pipe() {
    on_each_backend(|site| {
        let backend = site.backend.to_string();
        let report = site.varek(&["preflight", "--run", "--backend", &backend]).exited(0).stdout;
        assert!(report.ends_with(&format!("can run on {backend}\n")), "{report}");
        if !varek_tests::in_vm() {
            let table = site.varek(&["bench", "--backend", &backend]).exited(0).stdout;
            assert!(table.contains(&format!("on {backend},")) && table.contains("open and close"), "{table}");
        }
    });
}

#[test]
fn pipes_pass_through_untouched() {
    on_each_backend(|site| {
        let pipeline = "seq 50000 | \"$@\" | cksum; seq 50000 | cksum";
        let run = site.run("").under(&["sh", "-c", pipeline, "sh"]).shell("cat; echo own >&2").exited(0);
        let sums: Vec<_> = run.stdout.lines().collect();
        assert_eq!((sums[0], run.stderr.as_str()), (sums[1], "own\n"));

        let early_reader = "{ \"$@\"; echo $? >&2; } | head -n 1";
        let run = site.run("").under(&["sh", "-c", early_reader, "sh"]).output(&["yes"]);
        assert_eq!((run.stdout.as_str(), run.stderr.as_str()), ("y\n", "141\n"));
    });
}

#[test]
fn the_exit_status_is_the_commands_or_as_a_shell_would_give() {
    on_each_backend(|site| {
        site.make("not-a-program=text");
        site.run("").shell("exit 42").exited(42);
        site.run("").shell("kill -SEGV $$").exited(128 + 11);
        site.run("").output(&["./not-a-program"]).exited(126).said("not-a-program");
        site.run("").output(&["no-such-program"]).exited(127).said("no-such-program");
    });
}

#[test]
fn signals_to_the_warden_reach_the_command() {
    on_each_backend(|site| {
        let script = "trap 'echo ok user' USR1; trap 'echo ok hangup' HUP; read ping; echo ok; while :; do sleep 0.1; done";
        let run = site.run("").under(&["env", "--default-signal"]);
        let mut agent = Agent::start(site, run.command(&["/bin/sh", "-c", script]), None);
        for (signal, answer) in [(Signal::SIGUSR1, "ok user"), (Signal::SIGHUP, "ok hangup")] {
            agent.signal(signal);
            assert_eq!(agent.next_answer().as_deref(), Some(answer));
        }
        agent.signal(Signal::SIGTERM);
        agent.close().exited(128 + 15);
    });
}

/// Markers are spelt apart in what is typed, so that the terminal's echo is not taken for them.
#[test]
fn the_terminal_and_job_control_work_and_cannot_be_typed_into() {
    on_each_backend(|site| {
        site.write(
            "session",
            site.expand(
                "test -t 0 && test -t 1 && echo \"size $(stty size)\"
                 echo \"typing $($PROBE type x)\" >/dev/tty
                 trap 'echo \"resized $(stty size)\"' WINCH
                 trap 'echo interrupted' INT
                 echo listening
                 until [ \"$line\" = raw ]; do read -r line && echo \"heard $line\"; done
                 stty raw -echo; echo single; key=$(dd bs=1 count=1 2>/dev/null); stty sane; echo \"key $key\"
                 trap - INT
                 echo waiting
                 read -r line",
            ),
        );
        let mut terminal = Terminal::open(site);
        terminal.enter(&site.run("allow path exact /dev/tty").words(&["/bin/dash", "session"]));
        terminal.wait_for("size 24 80");
        terminal.wait_for("typing E");
        terminal.wait_for("listening");
        terminal.resize(50, 132);
        terminal.wait_for("resized 50 132");
        terminal.press("\x03");
        terminal.wait_for("interrupted");
        terminal.press("one\n");
        assert!(!terminal.wait_for("heard one").contains("interrupted"), "Ctrl-C came twice");

        terminal.press("\x1a");
        terminal.wait_for("Stopped");
        terminal.press("echo outer $((6 * 7))\n");
        assert!(!terminal.wait_for("outer 42").contains("heard"), "the stopped job still reads");
        terminal.press("fg\ntwo\n");
        terminal.wait_for("heard two");

        terminal.press("raw\n");
        terminal.wait_for("single");
        terminal.press("q");
        terminal.wait_for("key q");
        terminal.wait_for("waiting");
        terminal.press("\x03");
        terminal.wait_for(Terminal::PROMPT);
        terminal.press("echo status $?\n");
        terminal.wait_for("status 130");
    });
}

#[test]
fn run_as_and_sudo_choose_the_user_whose_permissions_then_hold() {
    const SCRIPT: &str = "id -u; id -G; cat public; cat private 2>/dev/null || echo unreadable; : >own/made";
    if !is_root() {
        let site = varek_tests::any_site();
        site.run("").options(&["--run-as", "root"]).shell(": >started").exited(125);
        assert!(!site.has("started"));
        return skip("choosing another user needs root");
    }
    on_each_backend(|site| {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
        site.make("own/");
        site.write("public", "public\n");
        site.write("private", "private\n");
        std::fs::set_permissions(site.path("private"), PermissionsExt::from_mode(0o640)).unwrap();
        chown(site.path("own"), Some(NOBODY), None).unwrap();
        let sudo = ["env", "SUDO_UID=65534", "SUDO_GID=65534", "SUDO_USER=nobody"];
        for run in [site.run("").options(&["--run-as", "nobody"]), site.run("").under(&sudo)] {
            assert_eq!(run.shell(SCRIPT).exited(0).stdout, "65534\n65534\npublic\nunreadable\n");
            assert_eq!(site.path("own/made").metadata().unwrap().uid(), NOBODY);
            std::fs::remove_file(site.path("own/made")).unwrap();
        }
        site.run("").options(&["--run-as", "no-such-user"]).shell("true").exited(125).said("no-such-user");
    });
}
