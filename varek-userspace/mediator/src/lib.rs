//! Resolves, decides and performs the calls that the kernel's table does not settle.
//!
//! A worker copies a call's arguments once (`caller`), resolves them in the run's own view into descriptors
//! (`resolve`, `view`), gets a certified permit (`judge`), and acts on those descriptors (`files`, `net`).
//! Launches cannot be performed for another process, so the `tracer` confirms them instead.

mod approval;
mod caller;
mod claim;
mod config;
mod dispatch;
mod files;
mod judge;
mod launch;
mod letter_case;
mod mapping;
mod mounts;
mod net;
mod pool;
mod program;
mod request;
mod resolve;
#[cfg(target_arch = "x86_64")]
mod restart;
mod signals;
mod subjects;
mod tracer;
mod view;
mod withdrawn;
mod worker;

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex, mpsc};

use nix::fcntl::{OFlag, open};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::Mode;
use varek_checker::Checker;
use varek_solver::Solver;
use varek_sys::mediate::{Listener, has_killable_wait};

pub use config::{Config, Error, Hooks, Notes, Nursery, Recorder, SubAgents};
pub use net::{Doors, Egress, Holders, Visitor};
pub use subjects::Actor;
pub use varek_sandbox::Identity;

use crate::caller::Caller;
use crate::net::Network;
use crate::pool::Member;
use crate::request::{Policy, Run, lock};
use crate::subjects::Subjects;
use crate::view::View;

/// The most calls of one run that can be in progress at once. Further ones wait.
pub const MAX_WORKERS: usize = 256;

/// The threads that answer one run's calls. Dropping it stops them, and kills whatever is still traced.
///
/// One of them traces the agent, so the rest of the process must wait for children by id, never with `waitpid(-1)`.
pub struct Mediator {
    run: Arc<Run>,
    threads: Vec<Member>,
}

impl Mediator {
    /// Call this while the agent is paused before its first `execve`.
    pub fn start(config: Config) -> Result<Self, Error> {
        // Each blocked call holds a few descriptors. The agent has its own limit by now.
        getrlimit(Resource::RLIMIT_NOFILE)
            .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
            .map_err(Error::during("raise its limit on open files"))?;
        let agent = config.agent_pid;
        let mut mediator = Self { run: Arc::new(shared_state(config)?), threads: Vec::new() };

        let (report, reports) = mpsc::channel();
        let (run, worker_report) = (Arc::clone(&mediator.run), report.clone());
        mediator.spawn("varek-pool", move || {
            let failed = worker_report.clone();
            let started = move |result: nix::Result<()>| {
                let _ = worker_report.send(result.map_err(Error::during("take the agent's ids")));
            };
            match pool::spawn_worker(&run, started) {
                Ok(first) => {
                    drop(failed);
                    pool::supervise(&run, first);
                }
                Err(error) => drop(failed.send(Err(Error::during("start a thread")(error)))),
            }
        })?;
        let run = Arc::clone(&mediator.run);
        let traced = run.placement.needs_tracer();
        if traced {
            mediator.spawn("varek-tracer", move || {
                let _ = report.send(tracer::attach(agent).map_err(|errno| Error::Trace(errno.into())));
                tracer::follow(&run);
            })?;
        }
        reports.iter().take(1 + usize::from(traced)).collect::<Result<(), _>>()?;
        Ok(mediator)
    }

    /// Decides later calls under another policy. A call in progress keeps the one it began with.
    pub fn replace(&self, solver: Arc<Solver>, checker: Arc<Checker>) {
        *lock(&self.run.policy) = Arc::new(Policy { solver, checker });
    }

    /// Does `work` once every call in progress has been recorded, and before any other begins. Calls that wait, as on
    /// a FIFO, are broken off and begun again.
    pub fn between_calls<T>(&self, work: impl FnOnce() -> T) -> T {
        self.run.pool.break_waits(true);
        let _none_in_progress = self.run.in_progress.write();
        self.run.pool.break_waits(false);
        work()
    }

    /// Call this after the run. When it returns, every record has been delivered and the recorder dropped.
    pub fn finish(mut self) -> Notes {
        self.stop();
        lock(&self.run.notes).clone()
    }

    fn spawn(&mut self, name: &str, life: impl FnOnce() + Send + 'static) -> Result<(), Error> {
        self.threads.push(Member::spawn(name, |_| life()).map_err(Error::during("start a thread"))?);
        Ok(())
    }

    fn stop(&mut self) {
        self.run.pool.stop();
        self.threads.drain(..).for_each(Member::stop);
    }
}

impl Drop for Mediator {
    fn drop(&mut self) {
        self.stop();
    }
}

fn shared_state(config: Config) -> Result<Run, Error> {
    let proc = open("/proc", OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())
        .map_err(Error::during("open /proc"))?;
    let agent = Caller { proc: proc.as_fd(), tid: config.agent_pid };
    let view =
        View::new(config.root, agent, config.inherited).map_err(Error::during("read the run's mounts"))?;
    if view.kernel_text(view.root.as_fd()).as_deref() != Ok(b"/") {
        let cause = io::Error::other("VAREK cannot run inside a chroot");
        return Err(Error::during("name the run's files")(cause));
    }
    let workspace = agent.open("cwd", OFlag::O_PATH).and_then(|folder| view.kernel_text(folder.as_fd()));
    let workspace = workspace.map_err(Error::during("name the workspace"))?;
    let confined = config.subagents.iter().flat_map(|it| &it.confined).map(|(solver, _)| solver);
    let unsafe_for = |solver: &Arc<Solver>| letter_case::unsafe_folder(&view, solver, &workspace);
    if let Some(folder) = [&config.solver].into_iter().chain(confined).find_map(unsafe_for) {
        return Err(Error::IgnoresCase(OsString::from_vec(folder).into()));
    }
    let network = Network::new(config.sock_diag, config.settings.network, config.egress)
        .map_err(Error::during("identify the run's network"))?;
    let subjects = config.subagents.map(|it| Subjects::new(it, config.settings.subagents.clone(), agent));
    Ok(Run {
        subjects: subjects.transpose().map_err(Error::during("examine the agent"))?,
        listener: Listener::new(config.listener),
        proc,
        identity: config.identity,
        placement: config.placement,
        policy: Mutex::new(Arc::new(Policy { solver: config.solver, checker: config.checker })),
        in_progress: Default::default(),
        recorder: config.recorder,
        hooks: config.hooks,
        office: config.office,
        view,
        network,
        hard_links: Default::default(),
        launches: Default::default(),
        pool: Default::default(),
        handing_over: Default::default(),
        real_waits: Default::default(),
        notes: Default::default(),
        withdrawn: (!(config.killable_wait && has_killable_wait())).then(Default::default),
    })
}
