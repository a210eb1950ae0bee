//! One call in progress, and the state that all of a run's calls share.

use std::cell::Cell;
use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex, RwLock};
use std::time::Instant;

use nix::Result;
use nix::errno::Errno;
use varek_checker::Checker;
use varek_policy::Placement;
use varek_solver::Solver;
pub use varek_sys::lock;
use varek_sys::mediate::{Listener, Notification};

use crate::caller::Caller;
use crate::files::HardLinks;
use crate::launch::Launches;
use crate::net::Network;
use crate::pool::Pool;
use crate::subjects::{Actor, Subjects};
use crate::view::View;
use crate::withdrawn::Withdrawn;
use crate::{Hooks, Identity, Notes, Recorder};

/// A solver and the checker of the same rules.
pub struct Policy {
    pub solver: Arc<Solver>,
    pub checker: Arc<Checker>,
}

pub struct Run {
    pub listener: Listener,
    /// The host's `/proc`.
    pub proc: OwnedFd,
    pub identity: Identity,
    pub placement: Placement,
    pub policy: Mutex<Arc<Policy>>,
    /// Read-locked while a call is being decided, performed and recorded.
    pub in_progress: RwLock<()>,
    pub recorder: Arc<dyn Recorder>,
    pub hooks: Option<Arc<dyn Hooks>>,
    pub office: Option<Arc<varek_authority::Office>>,
    pub view: View,
    pub hard_links: HardLinks,
    pub launches: Launches,
    pub subjects: Option<Subjects>,
    pub network: Network,
    pub pool: Pool,
    /// Read-locked while we still hold a copy of a file that the agent has been given for writing.
    pub handing_over: RwLock<()>,
    /// For a thread, the call in which it really waits. A signal may end that wait with `EINTR`.
    pub real_waits: Mutex<HashMap<u32, i64>>,
    pub notes: Mutex<Notes>,
    /// Only where the kernel lets signals withdraw a call that we have received.
    pub withdrawn: Option<Withdrawn>,
}

impl Run {
    pub fn caller(&self, tid: u32) -> Caller<'_> {
        Caller { proc: self.proc.as_fd(), tid }
    }
}

/// How a call ends, unless with an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    Value(i64),
    /// The kernel runs the call. It reads the arguments afresh, so something else must hold it to the decision.
    PassOn,
    /// The caller has its answer already.
    Sent,
}

impl Reply {
    pub fn zero((): ()) -> Self {
        Self::Value(0)
    }

    pub fn count(count: usize) -> Self {
        Self::Value(count as i64)
    }
}

pub struct Request<'a> {
    pub run: &'a Run,
    pub call: Notification,
    pub caller: Caller<'a>,
    pub actor: Arc<Actor>,
    /// The actor's. Fixed for the whole call, whatever is reloaded meanwhile.
    pub policy: Arc<Policy>,
    pub began: Instant,
    /// Set when the call has to wait for the answer with this number.
    pub awaits: Cell<Option<u64>>,
}

impl<'a> Request<'a> {
    /// `None` if the caller has ended.
    pub fn new(run: &'a Run, call: Notification) -> Option<Self> {
        let (actor, policy) = run.standing(call.tid)?;
        let (caller, began) = (run.caller(call.tid), Instant::now());
        Some(Self { run, call, caller, actor, policy, began, awaits: Cell::new(None) })
    }

    /// A thread id can be reused once its thread is dead. This shows that all we have read through it was the caller's.
    pub fn ensure_waiting(&self) -> Result<()> {
        if self.run.listener.is_waiting(self.call.id) { Ok(()) } else { Err(Errno::ESRCH) }
    }

    /// Writes a result into the caller's memory.
    pub fn copy_out(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.ensure_waiting()?;
        self.caller.write(address, bytes)
    }

    /// Puts `file` in the place of the caller's descriptor `at`.
    pub fn replace_descriptor(&self, at: RawFd, file: &OwnedFd) -> Result<()> {
        self.run.listener.replace_file(self.call.id, at, file.as_fd(), self.caller.closes_on_exec(at)?)
    }

    /// Tells the tracer that if a signal now ends this call, it was not merely waiting for us.
    pub fn note_real_wait(&self) {
        if self.run.placement.needs_tracer() {
            lock(&self.run.real_waits).insert(self.call.tid, self.call.number);
        }
    }
}
