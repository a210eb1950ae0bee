use std::fs;
use std::io::{BufRead, BufReader, Lines};
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill, killpg};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, geteuid};

use crate::{NOBODY, confined, is_root, outside, printed, scratch, users};

/// A warden in a process group of its own, whose command has printed `ready`.
struct Started {
    child: Child,
    pid: Pid,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Started {
    fn new(mut command: Command) -> Self {
        let mut child =
            command.process_group(0).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut started = Self { pid: Pid::from_raw(child.id() as i32), child, lines };
        assert_eq!(started.line().as_deref(), Some("ready"));
        started
    }

    /// `None` once every writer has gone.
    fn line(&mut self) -> Option<String> {
        self.lines.next().map(Result::unwrap)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn the_status_is_the_commands() {
    for user in users() {
        for (script, code) in [("true", 0), ("exit 42", 42), ("kill -TERM $$", 143), ("kill -40 $$", 168)] {
            assert_eq!(confined(user, &[], script).status().unwrap().code(), Some(code), "{script}");
        }
        let folder = scratch("/var/tmp");
        let script = "echo '#!/missing' >lost; echo text >plain; chmod +x *; $RUN ./lost; echo $?; $RUN ./plain; echo $?";
        assert_eq!(printed(outside(user, "bash").args(["-c", script]).current_dir(&folder)), "127\n126");
    }
}

#[test]
fn the_agent_has_no_privileges_and_cannot_see_init() {
    for user in users() {
        let script = "grep -c '^Cap.*0000000000000000$' /proc/self/status; grep NoNewPrivs /proc/self/status
                      id -u; echo /proc/[0-9]*; kill -KILL 1; echo $PPID";
        assert_eq!(
            printed(&mut confined(user, &[], script)),
            format!("5\nNoNewPrivs:\t1\n{user}\n/proc/2\n1")
        );
    }
}

#[test]
fn only_root_picks_another_user() {
    if is_root() {
        assert_eq!(
            printed(&mut confined(0, &["--user=nobody"], "id -u; id -G; echo $USER")),
            "65534\n65534\nnobody"
        );
        let refused = confined(NOBODY, &["--user=0"], "true").output().unwrap();
        assert!(String::from_utf8_lossy(&refused.stderr).contains("only root"));
    }
}

#[test]
fn the_agent_starts_as_the_caller_left_it() {
    let show = "grep -E '^(Umask|SigBlk|SigIgn)' /proc/self/status; ls /proc/self/fd";
    for user in users() {
        for settings in ["--default-signal", "--ignore-signal=PIPE,CHLD,HUP --block-signal=USR1"] {
            let seen = |prefix: &str| {
                let script = format!("umask 027; exec 7</dev/null; via='env {settings} {prefix}'; ");
                let script =
                    script + &show.split("; ").map(|part| format!("$via {part};")).collect::<String>();
                printed(outside(user, "bash").args(["-c", &script]))
            };
            assert_eq!(seen(crate::FIXTURE), seen(""));
        }
    }
}

#[test]
fn a_signal_arrives_once_and_as_widely_as_it_was_sent() {
    // Perl's default handlers would merge two deliveries; `sigaction` ones do not.
    let script = r#"exec perl -MPOSIX -e '$| = 1; pipe R, W; $who = fork ? "agent" : "child";
        sigaction $_, POSIX::SigAction->new(sub { print "$who $_[0]\n" }, POSIX::SigSet->new(SIGTERM, SIGUSR1))
            for SIGTERM, SIGUSR1;
        close W; if ($who eq "agent") { <R>; syswrite STDOUT, "ready\n" } sleep 1 while 1'"#;
    for user in users() {
        let mut run = Started::new(confined(user, &[], script));
        for _ in 0..20 {
            kill(run.pid, Signal::SIGTERM).unwrap();
            assert_eq!(run.line().unwrap(), "agent TERM");
            killpg(run.pid, Signal::SIGUSR1).unwrap();
            let mut both = [run.line().unwrap(), run.line().unwrap()];
            both.sort();
            assert_eq!(both, ["agent USR1", "child USR1"]);
        }
    }
}

#[test]
fn the_warden_stops_and_goes_on_with_the_agent() {
    for user in users() {
        let mut run = Started::new(confined(
            user,
            &[],
            "exec perl -e '$| = 1; $SIG{CONT} = sub { exit 7 }; print qq(ready\n); sleep 1 for 1..20'",
        ));
        kill(run.pid, Signal::SIGTSTP).unwrap();
        assert_eq!(
            waitpid(run.pid, Some(WaitPidFlag::WUNTRACED)),
            Ok(WaitStatus::Stopped(run.pid, Signal::SIGTSTP))
        );
        kill(run.pid, Signal::SIGCONT).unwrap();
        assert_eq!(run.child.wait().unwrap().code(), Some(7));
    }
}

#[test]
fn signalling_its_own_group_stays_inside_the_run() {
    let script =
        "trap 'echo outside' TERM; $RUN bash -c 'trap \"echo inside\" TERM; kill -TERM 0'; echo done";
    for user in users() {
        assert_eq!(printed(outside(user, "bash").args(["-c", script]).process_group(0)), "inside\ndone");
    }
}

#[test]
fn nothing_outlives_the_command_the_warden_or_the_killer() {
    let script = "setsid bash -c 'echo ready; sleep 20; echo survived' & read -r; exit 0";
    for user in users() {
        let mut ended = Started::new(confined(user, &[], script));
        drop(ended.child.stdin.take());
        assert_eq!(ended.line(), None);

        let mut orphaned = Started::new(confined(user, &[], script));
        orphaned.child.kill().unwrap();
        assert_eq!(orphaned.line(), None);

        let folder = scratch("/var/tmp");
        let fifo = folder.path().join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::from_bits_truncate(0o644)).unwrap();
        let mut killed =
            Started::new(confined(user, &[&format!("--kill-when-opened={}", fifo.display())], script));
        fs::write(&fifo, "").unwrap();
        assert_eq!(killed.line(), None);
        assert_eq!(killed.child.wait().unwrap().code(), Some(137));
    }
}

#[test]
fn a_pipe_that_the_agent_closes_is_closed() {
    let mut run = Started::new(confined(geteuid().as_raw(), &[], "echo ready; exec >&-; read -r -t 20"));
    assert_eq!(run.line(), None);
    assert_eq!(run.child.try_wait().unwrap(), None);
}

#[test]
fn the_environment_is_scrubbed() {
    let mut command = confined(geteuid().as_raw(), &[], "echo \"$LC_TIME,$TOKEN,$TMPDIR\"");
    assert_eq!(printed(command.env("LC_TIME", "C").env("TOKEN", "dummy")), "C,,/tmp");
}

#[test]
fn only_the_agent_is_born_in_the_cgroup() {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let tree =
        mounts.lines().find(|line| line.contains(" cgroup2 rw")).and_then(|line| line.split(' ').nth(1));
    let Some(tree) = tree.filter(|_| is_root()) else { return varek_tests::skip("no writable cgroup2 tree") };
    let cgroup = format!("{tree}/varek-sandbox-test-{}", std::process::id());
    fs::create_dir(&cgroup).unwrap();
    let members =
        confined(0, &[&format!("--cgroup={cgroup}")], &format!("exec cat {cgroup}/cgroup.procs")).output();
    fs::remove_dir(&cgroup).unwrap();
    assert_eq!(members.unwrap().stdout, b"2\n");
}
