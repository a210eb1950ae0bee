//! Lends the warden's controlling terminal to the agent's process group.

use std::io::stdin;
use std::os::fd::OwnedFd;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::signal::killpg;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

use crate::run::is_pipe;

pub struct Terminal {
    device: OwnedFd,
    agent: Pid,
    /// Whether the agent gets the terminal whenever the job has it. In a pipeline it must first try to use it.
    wanted: bool,
    /// Whether the job was in the foreground when it last started or went on.
    in_foreground: bool,
}

impl Terminal {
    pub fn controlling(agent: Pid) -> Option<Self> {
        let device = open_controlling()?;
        let wanted = tcgetpgrp(stdin()).is_ok() && !is_pipe(libc::STDOUT_FILENO);
        Some(Self { device, agent, wanted, in_foreground: false })
    }

    /// Call when the job starts or goes on, in the foreground or not.
    pub fn resume(&mut self) {
        self.in_foreground = self.is_held_by(getpgrp()) || self.is_held_by(self.agent);
        if self.wanted {
            self.lend();
        }
    }

    /// Says whether the agent's group now has the terminal, which it can only if the job had.
    pub fn lend(&mut self) -> bool {
        self.wanted = true;
        if self.is_held_by(getpgrp()) {
            self.in_foreground = true;
            self.move_to(self.agent);
        }
        self.is_held_by(self.agent)
    }

    /// The holder may be any group of the run, since a shell in it passes the terminal on.
    pub fn is_lent(&self) -> bool {
        self.in_foreground && !self.is_held_by(getpgrp())
    }

    /// Says whether the terminal was lent.
    pub fn take_back(&mut self) -> bool {
        let lent = self.is_lent();
        if lent {
            self.move_to(getpgrp());
        }
        lent
    }

    /// Takes the terminal only from a group that has ended, never from a shell that has since taken it.
    pub fn reclaim_after_run(&mut self) {
        if self.is_lent()
            && tcgetpgrp(&self.device).and_then(|holder| killpg(holder, None)) == Err(Errno::ESRCH)
        {
            self.move_to(getpgrp());
        }
    }

    fn is_held_by(&self, group: Pid) -> bool {
        tcgetpgrp(&self.device) == Ok(group)
    }

    /// This fails only if the terminal or the group has gone.
    fn move_to(&self, group: Pid) {
        let _ = tcsetpgrp(&self.device, group);
    }
}

pub fn open_controlling() -> Option<OwnedFd> {
    open("/dev/tty", OFlag::O_RDONLY | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty()).ok()
}
