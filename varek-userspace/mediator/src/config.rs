//! What the warden hands to the mediator, and what it gets back.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;

use varek_checker::Checker;
use varek_evidence::Decision;
use varek_policy::{Placement, Settings};
use varek_sandbox::Identity;
use varek_solver::Solver;

use crate::Actor;

pub struct Config {
    /// The seccomp listener of the agent's filter.
    pub listener: OwnedFd,
    /// Whether its filter asked for the killable wait, which not every container runtime can do.
    pub killable_wait: bool,
    /// The run's root folder.
    pub root: OwnedFd,
    /// The agent as the host numbers it, paused before its first `execve`.
    pub agent_pid: u32,
    /// The agent's ids on the host. Without root they must be the warden's own.
    pub identity: Identity,
    /// A `NETLINK_SOCK_DIAG` socket made in the run's network namespace.
    pub sock_diag: OwnedFd,
    /// Copies of the descriptors that the agent inherits. Only terminals are kept open.
    pub inherited: Vec<OwnedFd>,
    pub solver: Arc<Solver>,
    pub checker: Arc<Checker>,
    pub settings: Settings,
    pub placement: Placement,
    pub recorder: Arc<dyn Recorder>,
    /// Without one, whatever an `ask` rule stops is refused.
    pub office: Option<Arc<varek_authority::Office>>,
    /// `Some` when the kernel's hooks also decide this run's calls.
    pub hooks: Option<Arc<dyn Hooks>>,
    /// `Some` when the run has host names or a proxy.
    pub egress: Option<Arc<dyn crate::Egress>>,
    /// `Some` when the settings declare a sub-agent.
    pub subagents: Option<SubAgents>,
}

pub struct SubAgents {
    /// The rules of each confined one, in the order of their declarations.
    pub confined: Vec<(Arc<Solver>, Arc<Checker>)>,
    pub nursery: Arc<dyn Nursery>,
    /// The variables with which the run starts, each as `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
}

/// Makes the rest of the run ready for a sub-agent. It is called from the tracer, which has the warden's ids.
pub trait Nursery: Send + Sync {
    /// The process is stopped, with one thread, and has run nothing of its new program. An error has it killed.
    fn settle(&self, pid: u32, name: &str, actor: &Arc<Actor>) -> Result<(), String>;
}

/// Takes the mediator's decisions. It is called from threads that have the agent's ids and another working folder.
pub trait Recorder: Send + Sync {
    /// Called before the agent learns the outcome, for allowed and refused calls alike.
    fn record(&self, decision: &Decision);

    /// While this is false, every decided call is refused.
    fn is_open(&self) -> bool;
}

/// The mediator's way to the kernel's hooks. It is called from the same threads as [`Recorder`].
pub trait Hooks: Send + Sync {
    /// Lets the thread launch, once, the program and script interpreters with these inode numbers.
    fn grant_launch(&self, tid: u32, inodes: &[u64]) -> io::Result<()>;

    /// Whether the run itself gave this file its extra names. `file` is an `O_PATH` descriptor.
    fn run_made_links(&self, file: BorrowedFd) -> bool;
}

/// What the run's summary should mention.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Notes {
    /// A process called `ptrace`, and got `EPERM`.
    pub ptrace_refused: bool,
    /// Processes killed because the kernel launched something other than what was decided.
    pub launches_killed: u64,
    /// So many calls blocked at once that later ones had to wait for them.
    pub workers_exhausted: bool,
    /// Calls with which a confined sub-agent aimed at a process that is not its own.
    pub signals_refused: u64,
    /// Why sub-agents were not started, a sentence each.
    pub subagents_refused: BTreeSet<String>,
}

impl Notes {
    /// One sentence for each thing worth saying.
    pub fn lines(&self) -> Vec<String> {
        let killed = self.launches_killed;
        [
            self.ptrace_refused.then(|| "ptrace was refused: debuggers do not work inside a run".to_owned()),
            (killed > 0)
                .then(|| format!("launches killed because they differed from what was decided: {killed}")),
            self.workers_exhausted
                .then(|| format!("over {} calls blocked at once, so others had to wait", crate::MAX_WORKERS)),
            (self.signals_refused > 0).then(|| {
                format!(
                    "signals refused to confined sub-agents for other processes: {}",
                    self.signals_refused
                )
            }),
        ]
        .into_iter()
        .flatten()
        .chain(self.subagents_refused.iter().cloned())
        .collect()
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the mediator could not {step}: {source}; `varek doctor` checks what this host lacks")]
    Setup { step: &'static str, source: io::Error },
    #[error(
        "the mediator could not trace the agent: {0}; VAREK cannot run under a debugger that follows children, or \
         where kernel.yama.ptrace_scope forbids tracing"
    )]
    Trace(io::Error),
    #[error(
        "the folder {0:?} ignores the case of names, so another spelling would get round a rule there; work in a \
         folder that tells case apart, and allow nothing around a denied path in this one"
    )]
    IgnoresCase(PathBuf),
}

impl Error {
    pub(crate) fn during<E: Into<io::Error>>(step: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::Setup { step, source: source.into() }
    }
}
