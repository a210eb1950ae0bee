//! The run's first process. It builds the namespaces, reaps, and passes signals on. When it exits, the kernel
//! kills everything else in the run.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;

use nix::fcntl::{OFlag, open};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill, killpg};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};
use nix::sys::stat::Mode;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{Pid, chdir, setsid};
use varek_policy::Network;
use varek_sys::process;

use crate::agent::{Agent, Surroundings};
use crate::backstop::Backstop;
use crate::channel::{Channel, Event, Order};
use crate::error::{During, Failure, Step};
use crate::lookout::Lookout;
use crate::signals::{self, Inbox};
use crate::{Egress, Spec, mounts, terminal};

pub fn live(spec: &Spec, namespaces: CloneFlags, agent: Agent, warden: &Channel) {
    let (agent, terminal_name) = match build(spec, namespaces, agent, warden) {
        Ok(built) => built,
        Err(failure) => return warden.send(&Event::Failed(failure)),
    };
    let keep: Vec<_> = terminal_name.iter().map(AsFd::as_fd).chain([warden.as_fd()]).collect();
    process::exit_after_keeping(&keep, |closed| {
        match closed.during(Step::Descriptors).and_then(|()| Init::retire(spec, agent, warden)) {
            Ok(init) => init.serve(),
            Err(failure) => warden.send(&Event::Failed(failure)),
        }
    })
}

/// Returns the agent's process, and the descriptor that reserves the terminal's name.
fn build(
    spec: &Spec,
    namespaces: CloneFlags,
    mut agent: Agent,
    warden: &Channel,
) -> Result<(Pid, Option<OwnedFd>), Failure> {
    process::wipe_environment().during(Step::Privileges)?;
    if namespaces.contains(CloneFlags::CLONE_NEWUSER) {
        spec.user.map_into_namespace()?;
    }
    let mounted = mounts::build(spec)?;
    chdir(&spec.cwd).map_err(|errno| Step::Folder.failed(format_args!("{:?}: {errno}", spec.cwd)))?;

    let program = if spec.overlays.is_empty() { spec.program.clone() } else { agent.find_in_view(spec)? };

    let flags = SockFlag::SOCK_CLOEXEC;
    let sock_diag = socket(AddressFamily::Netlink, SockType::Datagram, flags, SockProtocol::NetlinkSockDiag)
        .during(Step::Network)?;
    if spec.network == Network::Private {
        process::raise_loopback(sock_diag.as_fd()).during(Step::Network)?;
    }
    let sockets = spec.egress.as_ref().map(Egress::listen).transpose().during(Step::Network)?;
    let egress = sockets.into_iter().flatten().chain(mounted.live_files).collect();
    // Everything that needs a path is opened here, since in its cgroup the agent's calls are already decided.
    let root = open("/", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).during(Step::Descriptors)?;
    let backstop = Backstop::prepare(spec, &program).during(Step::Backstop)?;
    let surroundings = Surroundings { root, sock_diag, egress, backstop, noexec_mounts: mounted.noexec };

    process::forbid_gaining_capabilities().during(Step::Privileges)?;
    prctl::set_no_new_privs().during(Step::Privileges)?;
    (signals::forwarded() | Signal::SIGCHLD).thread_block().during(Step::Signals)?;
    let cgroup = spec.cgroup.as_ref().map(AsFd::as_fd);
    let Some(pid) = process::fork_into(CloneFlags::empty(), cgroup).during(Step::Spawn)? else {
        process::exit_after(|| agent.live(spec, surroundings))
    };
    warden.send_pid(pid).during(Step::Handover)?;
    Ok((pid, mounted.terminal_name))
}

struct Init<'a> {
    agent: Pid,
    warden: &'a Channel,
    inbox: Inbox,
    lookout: Option<Lookout>,
    /// Signals that reached init from outside. Since it shares the warden's process group, that tells a signal
    /// for the whole group from one for the warden alone. The kernel signals a group's newest member first.
    sent_to_group: SigSet,
}

impl<'a> Init<'a> {
    /// Leaves init with nothing that the agent lacks, and out of its sight.
    fn retire(spec: &Spec, agent: Pid, warden: &'a Channel) -> Result<Self, Failure> {
        spec.user.assume().during(Step::Privileges)?;
        // A change of ids resets both of these. If the warden died earlier, its channel has closed.
        prctl::set_dumpable(false).during(Step::Privileges)?;
        prctl::set_pdeathsig(Signal::SIGKILL).during(Step::Signals)?;
        let has_terminal = terminal::open_controlling().is_some();
        let lookout = has_terminal.then(|| Lookout::post(agent, warden)).transpose().during(Step::Spawn)?;
        let inbox = Inbox::open(&(signals::forwarded() | Signal::SIGCHLD)).during(Step::Signals)?;
        Ok(Self { agent, warden, inbox, lookout, sent_to_group: SigSet::empty() })
    }

    /// Returns when the agent or the warden has ended.
    fn serve(mut self) {
        self.warden.send(&Event::Ready);
        while let Ok(has_order) = self.inbox.wait_with(self.warden) {
            // A signal for the whole group reaches init before the order that it causes, so is read after it.
            let order = has_order.then(|| self.warden.receive());
            self.read_signals();
            if self.reap() {
                return self.lookout.into_iter().for_each(Lookout::dismiss);
            }
            match order {
                Some(Some(order)) => _ = self.obey(order),
                Some(None) => return,
                None => {}
            }
        }
    }

    fn read_signals(&mut self) {
        while let Some((signal, info)) = self.inbox.next() {
            // No process can forge these two codes, and a sender outside the namespace has no number.
            let from_outside = [libc::SI_USER, libc::SI_KERNEL].contains(&info.ssi_code) && info.ssi_pid == 0;
            if from_outside {
                self.sent_to_group.add(signal);
            }
        }
    }

    /// Says whether the agent has ended.
    fn reap(&mut self) -> bool {
        let flags =
            WaitPidFlag::WNOHANG | WaitPidFlag::WUNTRACED | WaitPidFlag::WCONTINUED | WaitPidFlag::__WALL;
        while let Ok(Some((pid, status))) = process::wait_for_child(None, flags) {
            let has_ended = status.stopped_signal().is_none() && !status.continued();
            self.lookout.take_if(|lookout| has_ended && lookout.0 == pid);
            if pid == self.agent {
                self.warden.send(&Event::Status(status.into_raw()));
                if has_ended {
                    return true;
                }
            }
        }
        false
    }

    fn obey(&mut self, order: Order) -> nix::Result<()> {
        match order {
            Order::Forward(number) => {
                let signal = Signal::try_from(number)?;
                let whole_group = self.sent_to_group.contains(signal);
                self.sent_to_group.remove(signal);
                if whole_group { killpg(self.agent, signal) } else { kill(self.agent, signal) }
            }
            Order::SignalGroup(number) => killpg(self.agent, Signal::try_from(number)?),
            Order::Disregard(number) => {
                Signal::try_from(number).map(|signal| self.sent_to_group.remove(signal))
            }
            Order::Orphan => setsid().map(drop),
        }
    }
}
