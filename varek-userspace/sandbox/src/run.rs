//! A run, as its warden sees it.

use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::ExitStatusExt;
use std::sync::Arc;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::Signal;
use nix::sys::wait::WaitPidFlag;
use nix::unistd::{Gid, Pid, Uid};
use varek_policy::Network;
use varek_sys::process;

use crate::agent::Agent;
use crate::channel::{Channel, Confined, Event};
use crate::error::{During, Error, Failure, Step};
use crate::job::Job;
use crate::signals::CallerSignals;
use crate::{Isolation, Spec, init};

/// Builds the sandbox, and leaves the agent's process confined and waiting just before its `execve`.
///
/// The caller must have one thread, and that thread must outlive the run. From here on the signals that
/// [`Running::wait`] forwards are blocked, and new threads and child processes inherit that. The paused process
/// holds a copy of the caller's memory, so load secrets afterwards.
pub fn start(spec: Spec) -> Result<Paused, Error> {
    let signals = CallerSignals::take_over().during(Step::Signals)?;
    spawn(&spec, signals).inspect_err(|_| {
        let _ = signals.give_back();
    })
}

/// A run whose command has not been launched. Dropping it ends the run.
pub struct Paused {
    run: Running,
    gate: Channel,
    agent: Pid,
    listener: Option<OwnedFd>,
    root: OwnedFd,
    sock_diag: OwnedFd,
    egress: Vec<OwnedFd>,
    inherited: Vec<RawFd>,
    isolation: Isolation,
}

/// A run whose command has been released. Dropping it ends the run.
pub struct Running {
    init: Init,
    job: Job,
    report: Channel,
}

/// Ends a whole run, from any thread.
#[derive(Clone, Debug)]
pub struct Killer(Arc<OwnedFd>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Exited(u8),
    /// Also `SIGKILL` when the run was ended from outside.
    Signaled(i32),
    ExecFailed(Errno),
}

impl Paused {
    /// In the warden's PID namespace.
    pub fn agent_pid(&self) -> Pid {
        self.agent
    }

    pub fn init_pid(&self) -> Pid {
        self.run.init.pid
    }

    /// The seccomp listener. If it is never taken, routed calls fail with `ENOSYS`.
    ///
    /// # Panics
    /// When called twice.
    pub fn take_listener(&mut self) -> OwnedFd {
        self.listener.take().expect("a run has one listener")
    }

    /// The run's root folder, opened with `O_PATH`.
    pub fn root(&self) -> std::io::Result<OwnedFd> {
        self.root.try_clone()
    }

    /// A `NETLINK_SOCK_DIAG` socket of the run's network namespace.
    pub fn sock_diag(&self) -> std::io::Result<OwnedFd> {
        self.sock_diag.try_clone()
    }

    /// Under [`Spec::egress`]: if it has a resolver, its socket, the proxy's listener and a `NETLINK_SOCK_DIAG` socket, all
    /// in the run's network; then each live file, open for writing.
    pub fn take_egress_descriptors(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.egress)
    }

    /// The descriptors that the agent inherits. Until [`Self::release`], the same numbers name them here.
    pub fn inherited(&self) -> &[RawFd] {
        &self.inherited
    }

    pub fn isolation(&self) -> Isolation {
        self.isolation.clone()
    }

    pub fn killer(&self) -> Killer {
        self.run.killer()
    }

    /// Lets the agent launch the command.
    pub fn release(mut self) -> Running {
        self.run.job.begin();
        self.gate.send(&());
        let_go_of_pipes(&self.inherited);
        self.run
    }
}

impl Running {
    pub fn killer(&self) -> Killer {
        self.init.killer.clone()
    }

    /// Forwards signals and follows job control until the command has ended and no process of the run is left.
    pub fn wait(mut self) -> Outcome {
        let status = self.job.follow();
        self.init.killer.kill();
        // Init can be collected only after every other process of its namespace.
        let _ = process::wait_for_child(Some(self.init.pid), WaitPidFlag::empty());
        self.job.end();
        if let Some(errno) = self.report.receive() {
            return Outcome::ExecFailed(Errno::from_raw(errno));
        }
        match status.and_then(|status| status.code()) {
            Some(code) => Outcome::Exited(code as u8),
            None => Outcome::Signaled(status.and_then(|status| status.signal()).unwrap_or(libc::SIGKILL)),
        }
    }
}

impl Killer {
    /// Given the pidfd of a PID namespace's first process.
    pub fn of(init: OwnedFd) -> Self {
        Self(Arc::new(init))
    }

    /// Does nothing if the run has ended.
    pub fn kill(&self) {
        let _ = process::pidfd_send_signal(self.0.as_fd(), Signal::SIGKILL);
    }
}

impl Outcome {
    /// The status that a shell gives.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Exited(code) => code,
            Self::Signaled(signal) => 128 + signal as u8,
            Self::ExecFailed(Errno::ENOENT) => 127,
            Self::ExecFailed(_) => 126,
        }
    }
}

struct Init {
    pid: Pid,
    killer: Killer,
}

impl Drop for Init {
    fn drop(&mut self) {
        self.killer.kill();
    }
}

fn spawn(spec: &Spec, signals: CallerSignals) -> Result<Paused, Error> {
    let namespaces = namespaces(spec)?;
    if spec.backstop.is_some() && !crate::backstop::suits(&spec.placement) {
        return Err(Error::UnmediatedFiles);
    }
    let inherited = inherited_descriptors().during(Step::Descriptors)?;
    let (channel, to_warden) = Channel::pair().during(Step::Descriptors)?;
    let (report, agent_report) = Channel::pipe().during(Step::Descriptors)?;
    let (agent_gate, gate) = Channel::pipe().during(Step::Descriptors)?;
    let agent = Agent::new(spec, signals, agent_report, agent_gate)?;

    let flags = namespaces.iter().map(|(_, flag)| *flag).collect();
    let Some(pid) = process::fork_into(flags, None).during(Step::Namespaces)? else {
        process::exit_after(|| {
            drop((channel, report, gate));
            init::live(spec, flags, agent, &to_warden);
        })
    };
    drop((to_warden, agent));
    let init = Init { pid, killer: Killer(Arc::new(process::pidfd_open(pid).during(Step::Handover)?)) };

    let (agent, confined) = await_confinement(&channel, &report)?;
    let process = process::pidfd_open(agent).during(Step::Handover)?;
    let copy = |number| process::pidfd_getfd(process.as_fd(), number).during(Step::Handover);
    let egress = confined.egress.iter().copied().map(copy).collect::<Result<_, _>>()?;
    Ok(Paused {
        egress,
        listener: Some(copy(confined.listener)?),
        root: copy(confined.root)?,
        sock_diag: copy(confined.sock_diag)?,
        run: Running { job: Job::new(channel, agent).during(Step::Signals)?, init, report },
        gate,
        agent,
        inherited,
        isolation: Isolation {
            namespaces: namespaces.iter().map(|(name, _)| name.to_string()).collect(),
            user_namespace: flags.contains(CloneFlags::CLONE_NEWUSER),
            uid: spec.user.uid,
            gid: spec.user.gid,
            landlock: confined.landlock,
            noexec_mounts: confined.noexec_mounts,
            killable_wait: confined.killable_wait,
        },
    })
}

fn namespaces(spec: &Spec) -> Result<Vec<(&'static str, CloneFlags)>, Error> {
    let mut namespaces = vec![
        ("pid", CloneFlags::CLONE_NEWPID),
        ("mount", CloneFlags::CLONE_NEWNS),
        ("ipc", CloneFlags::CLONE_NEWIPC),
    ];
    if spec.network == Network::Private {
        namespaces.push(("network", CloneFlags::CLONE_NEWNET));
    }
    if !Uid::effective().is_root() {
        if (spec.user.uid, spec.user.gid) != (Uid::effective().as_raw(), Gid::effective().as_raw()) {
            return Err(Error::NotRoot(spec.user.uid));
        }
        namespaces.push(("user", CloneFlags::CLONE_NEWUSER));
    }
    Ok(namespaces)
}

fn await_confinement(init: &Channel, report: &Channel) -> Result<(Pid, Confined), Failure> {
    let failure = |event| match event {
        Some(Event::Failed(failure)) => failure,
        _ => Step::Handover.failed("its processes ended during the set-up"),
    };
    let agent = init.receive_pid().map_err(failure)?;
    match (init.receive(), report.receive::<Result<Confined, Failure>>()) {
        (Some(Event::Ready), Some(confined)) => Ok((agent, confined?)),
        (event, _) => Err(failure(event)),
    }
}

fn inherited_descriptors() -> std::io::Result<Vec<RawFd>> {
    let mut numbers = Vec::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok()));
    }
    numbers.retain(|&number| process::survives_exec(number));
    Ok(numbers)
}

/// Lets the other end of a pipe see the agent close it. The warden needs only standard error for itself.
fn let_go_of_pipes(inherited: &[RawFd]) {
    let Ok(null) = File::options().read(true).write(true).open("/dev/null") else { return };
    for &number in inherited.iter().filter(|&&number| number != libc::STDERR_FILENO && is_pipe(number)) {
        let _ = process::replace_inherited(number, null.as_fd());
    }
}

/// Some shells and runtimes make their pipes of socket pairs.
pub(crate) fn is_pipe(number: RawFd) -> bool {
    fs::metadata(format!("/proc/self/fd/{number}"))
        .is_ok_and(|file| file.file_type().is_fifo() || file.file_type().is_socket())
}
