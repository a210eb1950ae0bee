//! The signals that the warden passes on, and the caller's settings that the agent gets back.

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};
use varek_sys::process;

use crate::channel::Channel;

pub fn forwarded() -> SigSet {
    [
        SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGTTIN, SIGTTOU,
        SIGCONT,
    ]
    .into_iter()
    .collect()
}

/// How the warden's caller left the signals that the warden changes.
#[derive(Clone, Copy)]
pub struct CallerSignals {
    mask: SigSet,
    ignores_children: bool,
}

impl CallerSignals {
    /// Blocks the forwarded signals, in this thread and in those that it starts later.
    pub fn take_over() -> nix::Result<Self> {
        let mask = forwarded().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // While this is ignored, children leave no status.
        Ok(Self { mask, ignores_children: process::set_ignored(SIGCHLD, false)? })
    }

    pub fn give_back(&self) -> nix::Result<()> {
        process::set_ignored(SIGCHLD, self.ignores_children)?;
        self.mask.thread_set_mask()
    }

    /// Also undoes what Rust's runtime did.
    pub fn give_to_agent(&self) -> nix::Result<()> {
        process::set_ignored(SIGPIPE, process::sigpipe_was_ignored())?;
        self.give_back()
    }
}

/// Blocked signals, read as events.
pub struct Inbox(SignalFd);

impl Inbox {
    pub fn open(signals: &SigSet) -> nix::Result<Self> {
        SignalFd::with_flags(signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK).map(Self)
    }

    pub fn next(&self) -> Option<(Signal, siginfo)> {
        let info = self.0.read_signal().ok()??;
        Some((Signal::try_from(info.ssi_signo as i32).ok()?, info))
    }

    pub fn wait(&self) -> nix::Result<()> {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE).map(drop)
    }

    /// Waits for a signal or a message, and says whether the channel can be read.
    pub fn wait_with(&self, channel: &Channel) -> nix::Result<bool> {
        let mut sources = [channel.as_fd(), self.0.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut sources, PollTimeout::NONE) {
            Ok(_) => Ok(sources[0].any() != Some(false)),
            Err(Errno::EINTR) => Ok(false),
            Err(errno) => Err(errno),
        }
    }
}
