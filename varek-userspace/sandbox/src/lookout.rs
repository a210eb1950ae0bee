//! A member of the agent's process group that tells the warden what the terminal sends there.
//!
//! Init cannot do this itself: a PID namespace does not end while its first process holds another's number, even
//! as its group, so a killed init would hang for ever.

use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{Pid, setpgid};
use varek_sys::process;

use crate::channel::{Channel, Event};
use crate::signals::Inbox;

/// Pending signals are read in order of number, so this comes after all of the terminal's.
const DISMISS: Signal = Signal::SIGPWR;

pub struct Lookout(pub Pid);

impl Lookout {
    /// Called by init once it has retired, so that the child is as powerless and as hidden.
    pub fn post(agent: Pid, warden: &Channel) -> nix::Result<Self> {
        SigSet::all().thread_block()?;
        let inbox = Inbox::open(&SigSet::all())?;
        let Some(pid) = process::fork_into(CloneFlags::empty(), None)? else {
            process::exit_after(|| watch(&inbox, warden))
        };
        // The agent may not have made its group yet.
        setpgid(agent, agent)?;
        setpgid(pid, agent)?;
        Ok(Self(pid))
    }

    /// Waits for its last report, which may be the Ctrl-C that ended the agent.
    pub fn dismiss(self) {
        let _ = kill(self.0, Signal::SIGCONT)
            .and_then(|()| kill(self.0, DISMISS))
            .and_then(|()| process::wait_for_child(Some(self.0), WaitPidFlag::WUNTRACED));
    }
}

fn watch(inbox: &Inbox, warden: &Channel) {
    while inbox.wait().is_ok() {
        match inbox.next() {
            Some((DISMISS, _)) => return,
            // No process can forge this code.
            Some((signal, info)) if info.ssi_code == libc::SI_KERNEL => {
                warden.send(&Event::FromTerminal(signal as i32));
            }
            _ => {}
        }
    }
}
