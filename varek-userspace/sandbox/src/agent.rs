//! The agent's process, from its birth to its `execve`, which is the only path call that it makes.

use std::ffi::{CString, OsStr, OsString};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{Pid, execve, setpgid};
use varek_checker::filter::{CheckedFilter, Instruction};
use varek_sys::process;

use crate::backstop::{self, Backstop};
use crate::channel::{Channel, Confined};
use crate::error::{During, Error, Failure, Step};
use crate::signals::CallerSignals;
use crate::{Landlock, NoProgram, Spec, filter, find_program};

/// What the warden prepares for the agent's process.
pub struct Agent {
    program: CString,
    argv: Vec<CString>,
    env: Vec<CString>,
    filter: CheckedFilter,
    signals: CallerSignals,
    /// Carries a `Result<Confined, Failure>`, and later the errno of a failed launch.
    report: Channel,
    /// Any message releases the agent.
    gate: Channel,
}

/// What init prepares for it.
pub struct Surroundings {
    pub root: OwnedFd,
    pub sock_diag: OwnedFd,
    pub egress: Vec<OwnedFd>,
    pub backstop: Backstop,
    pub noexec_mounts: Vec<PathBuf>,
}

impl Agent {
    pub fn new(spec: &Spec, signals: CallerSignals, report: Channel, gate: Channel) -> Result<Self, Error> {
        let text = |text: &OsStr| CString::new(text.as_bytes()).map_err(|_| Error::Nul(text.to_owned()));
        let variable = |(name, value): &(OsString, OsString)| {
            // The value may be a secret, so the error names only the variable.
            CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())
                .map_err(|_| Error::Nul(name.clone()))
        };
        Ok(Self {
            program: text(spec.program.as_os_str())?,
            argv: spec.argv.iter().map(|argument| text(argument)).collect::<Result<_, _>>()?,
            env: spec.env.iter().map(variable).collect::<Result<_, _>>()?,
            filter: filter::checked(&spec.placement)?,
            signals,
            report,
            gate,
        })
    }

    /// Finds the command afresh, since a view can hold programs that the warden does not see.
    pub fn find_in_view(&mut self, spec: &Spec) -> Result<PathBuf, Failure> {
        let path = spec.env.iter().find(|(name, _)| name == "PATH").map(|(_, path)| path.as_os_str());
        let program = match find_program(&spec.argv[0], path.unwrap_or_default(), &spec.cwd) {
            // Launching these fails as a shell would say.
            Ok(program) | Err(NoProgram::NotExecutable(program)) => program,
            Err(NoProgram::NotFound(_)) => PathBuf::new(),
        };
        self.program = CString::new(program.as_os_str().as_bytes()).during(Step::Spawn)?;
        Ok(program)
    }

    pub fn live(self, spec: &Spec, surroundings: Surroundings) {
        let (confined, held) = match self.confine(spec, surroundings) {
            Ok(done) => done,
            Err(failure) => return self.report.send(&Err::<Confined, _>(failure)),
        };
        self.report.send(&Ok::<_, Failure>(confined));
        if self.gate.receive::<()>().is_none() {
            return;
        }
        // While a copy of the listener stayed here, losing the warden's would leave the launch waiting.
        drop(held);
        let Err(errno) =
            self.signals.give_to_agent().and_then(|()| execve(&self.program, &self.argv, &self.env));
        self.report.send(&(errno as i32));
    }

    fn confine(&self, spec: &Spec, surroundings: Surroundings) -> Result<(Confined, Vec<OwnedFd>), Failure> {
        let Surroundings { root, sock_diag, egress, backstop, noexec_mounts } = surroundings;
        // `kill(0, ...)` reaches a whole process group, across PID namespaces too.
        setpgid(Pid::from_raw(0), Pid::from_raw(0)).during(Step::Signals)?;
        spec.user.assume().during(Step::Privileges)?;
        // The warden must be able to copy descriptors out, and to read the launch's arguments.
        prctl::set_dumpable(true).during(Step::Privileges)?;
        let landlock = backstop.enforce().during(Step::Backstop)?;
        let (listener, killable_wait) = self.install_filter().during(Step::Seccomp)?;
        if let Some(limit) = spec.open_files {
            limit_open_files(limit).during(Step::Limits)?;
        }
        if backstop::suits(&spec.placement) && !matches!(landlock, Landlock::Enforced { .. }) {
            // The kernel writes a core dump to the working folder, whichever it is, with no call for the mediator.
            setrlimit(Resource::RLIMIT_CORE, 0, 0).during(Step::Limits)?;
        }
        let confined = Confined {
            listener: listener.as_raw_fd(),
            root: root.as_raw_fd(),
            sock_diag: sock_diag.as_raw_fd(),
            egress: egress.iter().map(AsRawFd::as_raw_fd).collect(),
            killable_wait,
            landlock,
            noexec_mounts,
        };
        Ok((confined, [listener, root, sock_diag].into_iter().chain(egress).collect()))
    }

    /// Returns the listener, and whether the kernel offered the killable wait.
    fn install_filter(&self) -> nix::Result<(OwnedFd, bool)> {
        let native = |&Instruction { code, if_true: jt, if_false: jf, operand: k }| libc::sock_filter {
            code,
            jt,
            jf,
            k,
        };
        let program: Vec<_> = self.filter.instructions().iter().map(native).collect();
        match process::install_filter(&program, true) {
            Err(Errno::EINVAL) => Ok((process::install_filter(&program, false)?, false)),
            listener => Ok((listener?, true)),
        }
    }
}

fn limit_open_files(limit: u64) -> nix::Result<()> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, soft.min(limit), hard.min(limit))
}
