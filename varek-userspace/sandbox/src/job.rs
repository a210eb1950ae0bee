//! Makes the warden and the agent look like one job to the shell.
//!
//! The agent has a process group of its own, so that it cannot signal the warden's. Whatever reaches the warden
//! is therefore passed on, the warden stops when the agent does, and the terminal is lent to the agent's group.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal::{self, *};
use nix::sys::signal::{SigSet, kill};
use nix::unistd::Pid;

use crate::channel::{Channel, Event, Order};
use crate::signals::{self, Inbox};
use crate::terminal::Terminal;

/// A stopped warden answers no calls, so the agent's children get this long to put the terminal in order.
const TIME_TO_TIDY: Duration = Duration::from_millis(50);
const OWN_GROUP: Pid = Pid::from_raw(0);

pub struct Job {
    init: Channel,
    inbox: Inbox,
    terminal: Option<Terminal>,
    agent_is_stopped: bool,
    /// The warden was told to stop, and will once the agent has.
    told_to_stop: bool,
}

impl Job {
    pub fn new(init: Channel, agent: Pid) -> nix::Result<Self> {
        let inbox = Inbox::open(&signals::forwarded())?;
        let terminal = Terminal::controlling(agent);
        Ok(Self { init, inbox, terminal, agent_is_stopped: false, told_to_stop: false })
    }

    pub fn begin(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.resume();
        }
    }

    /// Returns the agent's last status once init has ended, unless init was killed first.
    pub fn follow(&mut self) -> Option<ExitStatus> {
        let mut last = None;
        while let Ok(has_event) = self.inbox.wait_with(&self.init) {
            while let Some((signal, info)) = self.inbox.next() {
                self.on_signal(signal, info.ssi_code == libc::SI_KERNEL);
            }
            match has_event.then(|| self.init.receive()) {
                Some(None) => break,
                Some(Some(Event::Status(raw))) => last = self.on_status(ExitStatus::from_raw(raw)),
                Some(Some(Event::FromTerminal(number))) => self.share(number),
                _ => {}
            }
        }
        last
    }

    pub fn end(&mut self) {
        if let Some(terminal) = &mut self.terminal {
            terminal.reclaim_after_run();
        }
    }

    fn on_signal(&mut self, signal: Signal, from_kernel: bool) {
        match signal {
            SIGCONT => self.resume(),
            // Another process of the job, such as a pager, was stopped for using the lent terminal.
            SIGTTIN | SIGTTOU if from_kernel && self.terminal.as_mut().is_some_and(Terminal::take_back) => {
                signal_rest_of_job(SIGCONT);
            }
            SIGTSTP | SIGTTIN | SIGTTOU if self.agent_is_stopped => self.stop(Pid::this(), signal),
            SIGTSTP | SIGTTIN | SIGTTOU => {
                self.told_to_stop = true;
                self.init.send(&Order::SignalGroup(signal as i32));
            }
            _ => self.init.send(&Order::Forward(signal as i32)),
        }
    }

    /// Returns the status if it is the agent's last.
    fn on_status(&mut self, status: ExitStatus) -> Option<ExitStatus> {
        self.agent_is_stopped = status.stopped_signal().is_some();
        match status.stopped_signal() {
            Some(libc::SIGTTIN) => self.on_stop(SIGTTIN),
            Some(libc::SIGTTOU) => self.on_stop(SIGTTOU),
            Some(_) => self.on_stop(SIGTSTP),
            None if status.continued() => {}
            None => return Some(status),
        }
        None
    }

    fn on_stop(&mut self, signal: Signal) {
        if self.told_to_stop {
            return self.stop(Pid::this(), signal);
        }
        // With no shell to notice, the warden stays awake: whoever stopped the agent will continue only the agent.
        let Some(terminal) = &mut self.terminal else { return };
        let wants_terminal = signal != SIGTSTP;
        if wants_terminal && terminal.lend() {
            self.continue_agent();
        } else if wants_terminal || terminal.is_lent() {
            // The terminal would have stopped the whole job, and the shell waits until all of it has.
            self.stop(OWN_GROUP, signal);
        }
    }

    /// Returns when the warden has been continued.
    fn stop(&mut self, whom: Pid, signal: Signal) {
        sleep(TIME_TO_TIDY);
        if let Some(terminal) = &mut self.terminal {
            terminal.take_back();
        }
        let only = SigSet::from(signal);
        let _ = kill(whom, signal).and_then(|()| only.thread_unblock()).and_then(|()| only.thread_block());
        let was_stopped = take_pending(SIGCONT);
        // The kernel does not stop an orphaned group; it fails its uses of the terminal instead.
        if !was_stopped && signal != SIGTSTP {
            self.init.send(&Order::Orphan);
        }
        self.resume();
    }

    fn resume(&mut self) {
        self.begin();
        self.continue_agent();
    }

    fn continue_agent(&mut self) {
        (self.agent_is_stopped, self.told_to_stop) = (false, false);
        self.init.send(&Order::SignalGroup(SIGCONT as i32));
    }

    /// Had the terminal not been lent, the rest of the job would have got these too: Ctrl-C ends a calling script.
    fn share(&self, number: i32) {
        if let Ok(signal @ (SIGINT | SIGQUIT | SIGHUP | SIGWINCH)) = Signal::try_from(number) {
            signal_rest_of_job(signal);
            self.init.send(&Order::Disregard(number));
        }
    }
}

/// The warden's own copy is dropped at once. It could not be told by its sender later: many kernels blank that for
/// the whole group once they have signalled init, in whose namespace the warden has no number.
fn signal_rest_of_job(signal: Signal) {
    let _ = kill(OWN_GROUP, signal);
    take_pending(signal);
}

fn take_pending(signal: Signal) -> bool {
    Inbox::open(&signal.into()).is_ok_and(|inbox| inbox.next().is_some())
}
