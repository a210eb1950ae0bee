//! A user at an interactive shell. Commands print sums, so that their echo is never taken for their output.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::process::Child;

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::pty::{PtyMaster, posix_openpt, ptsname_r, unlockpt};

use crate::{outside, printed, users};

const PROMPT: &str = "outer> ";
const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

struct Session {
    master: PtyMaster,
    name: String,
    shell: Child,
    unread: String,
}

impl Session {
    fn each(test: impl Fn(&mut Self)) {
        for user in users() {
            let master = posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC).unwrap();
            unlockpt(&master).unwrap();
            let name = ptsname_r(&master).unwrap();
            std::os::unix::fs::chown(&name, Some(user), None).unwrap();
            let side = || {
                use std::os::unix::fs::OpenOptionsExt;
                File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open(&name).unwrap()
            };
            let mut command = outside(user, "setsid");
            // Tests started with `&` inherit an ignored SIGINT, and a shell would hand that on.
            command.args(["--ctty", "env", "--default-signal"]);
            command.args(["bash", "--norc", "--noediting", "+o", "history", "-i"]).env("PS1", PROMPT);
            let shell = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
            let mut session = Self { master, name, shell, unread: String::new() };
            test(session.see(PROMPT));
        }
    }

    fn press(&mut self, keys: &str) -> &mut Self {
        self.master.write_all(keys.as_bytes()).unwrap();
        self
    }

    fn enter(&mut self, line: &str) -> &mut Self {
        self.press(line).press("\n")
    }

    #[track_caller]
    fn see(&mut self, text: &str) -> &mut Self {
        while !self.unread.contains(text) {
            let ready = poll(&mut [PollFd::new(self.master.as_fd(), PollFlags::POLLIN)], 20_000u16).unwrap();
            assert!(ready > 0, "no {text:?} in {:?}", self.unread);
            let mut bytes = [0; 4096];
            let length = self.master.read(&mut bytes).unwrap();
            self.unread += &String::from_utf8_lossy(&bytes[..length]);
        }
        self.unread.drain(..self.unread.find(text).unwrap() + text.len());
        self
    }

    #[track_caller]
    fn see_status(&mut self, status: u8) -> &mut Self {
        self.see(PROMPT).enter("echo status=$?").see(&format!("status={status}\r")).see(PROMPT)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let _ = self.shell.kill();
        let _ = self.shell.wait();
    }
}

/// Says when it is ready, then repeats a line from the terminal.
const READER: &str = "$RUN sh -c 'echo ready$((1+1)); read line; echo got-$line'";

#[test]
fn the_terminal_keeps_its_name_and_new_ones_can_be_made() {
    Session::each(|session| {
        let name = session.name.clone();
        session
            .enter("$RUN sh -c 'echo is-$(tty) >$(tty); ls /dev/pts | wc -l'")
            .see(&format!("is-{name}\r\n2\r"));
        session
            .see_status(0)
            .enter("$RUN env SHELL=/bin/sh script -qec 'test -t 0 && tty' /dev/null")
            .see("/dev/pts/")
            .see_status(0);
    });
}

#[test]
fn ctrl_c_reaches_the_agent_and_the_calling_script() {
    Session::each(|session| {
        session.enter(READER).see("ready2").press(CTRL_C).see_status(130);
        session.enter("$RUN sh -c 'echo ready$((1+1)); exec sleep 30' </dev/null").see("ready2");
        session.press(CTRL_C).see_status(130);
        let script = r#"trap "echo script$((1+2))" INT; $RUN sh -c "echo ready$((1+1)); read line"; true"#;
        session.enter(&format!("bash -c '{script}'")).see("ready2");
        session.press(CTRL_C).see("script3");
    });
}

#[test]
fn ctrl_z_and_fg_work_alone_in_a_script_and_in_a_pipeline() {
    Session::each(|session| {
        // In a pipeline the first read moves the terminal and continues the agent, which cancels a stop just then.
        let reader = "$RUN sh -c 'read line; echo got-$line; read line; echo got-$line'";
        for job in [reader.to_owned(), format!("({reader}; true)"), format!("{reader} | cat")] {
            session.enter(&job).enter("first").see("got-first").press(CTRL_Z).see("Stopped").see(PROMPT);
            session.enter("fg").enter("word").see("got-word").see_status(0);
        }
    });
}

#[test]
fn a_background_run_stops_when_it_reads() {
    Session::each(|session| {
        session.enter("set -b").see(PROMPT).enter(&format!("{READER} &")).see("Stopped");
        session.enter("fg").enter("word").see("got-word").see_status(0);
    });
}

#[test]
fn the_rest_of_the_job_can_use_the_terminal() {
    Session::each(|session| {
        session
            .enter("($RUN true; read line; echo after-$line)")
            .enter("word")
            .see("after-word")
            .see_status(0);
        let pager = "(read first; echo $first; read line </dev/tty; echo pager-$line)";
        session.enter(&format!("$RUN sh -c 'read line; echo got-$line; sleep 1' | {pager}"));
        session.enter("one").see("got-one").enter("two").see("pager-two").see_status(0);
    });
}

#[test]
fn a_shell_inside_has_job_control() {
    Session::each(|session| {
        for shell in ["bash --norc --noediting +o history", "dash"] {
            session.enter(&format!("$RUN env PS1=inner$((1+1)) {shell} -i")).see("inner2");
            session.enter("sh -c 'echo ready$((1+1)); read line; echo got-$line'").see("ready2");
            session.press(CTRL_Z).see("Stopped").see("inner2").enter("fg").enter("word").see("got-word");
            session.see("inner2").enter("exit 9").see_status(9);
        }
    });
}

#[test]
fn a_resize_reaches_the_agent() {
    Session::each(|session| {
        session.enter(
            "$RUN bash -c 'trap \"stty size; exit\" WINCH; echo ready$((1+1)); while :; do sleep 0.05; done'",
        );
        session.see("ready2");
        printed(outside(users()[0], "stty").args(["-F", &session.name, "rows", "33"]));
        session.see("33 0");
    });
}
