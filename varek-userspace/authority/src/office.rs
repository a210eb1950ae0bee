//! Where one run's calls come for an answer.

use std::io;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use serde_json::{Value, json};
use varek_evidence::approval::{
    ANSWERED_EVENT, ASKED_EVENT, Approval, Asked, Check, Principals, policy_digest,
};
use varek_evidence::{Policy, PublicKey, Reason, to_json};
use varek_policy::cite;
use varek_sys::lock;

use crate::clerk::Clerk;
use crate::queue::Queue;
use crate::{Caller, Reply, Store, Waiting};

/// How often a waiter looks whether its caller still wants the answer.
const GLANCE: Duration = Duration::from_millis(50);
/// How many of the grants that did not hold an event names.
const MISSES_NAMED: usize = 8;

/// Everything of a call that needs an answer. One answer, or one use of one grant, must cover it all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Query {
    /// Whose layers decided: 0 for the agent's.
    pub subject: u32,
    /// The sub-agents between the agent and the caller, as in a record's `obo`.
    pub subagents: Vec<String>,
    pub calls: Vec<Asked>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Settled {
    /// It is spent, and belongs in the call's records.
    Approved(Approval),
    Refused(Reason),
    /// [`Office::wait`] with this number, then decide the call afresh.
    Waiting(u64),
}

/// Hears what happens in the office. It must not call back into it.
pub trait Witness: Send + Sync {
    /// Returns once the event is in the stream, or the run has been stopped.
    fn event(&self, name: &str, fields: Value);

    /// A call has begun to wait. Its thread may hold locks, so this must not.
    fn waits(&self);
}

pub struct Setup {
    pub store: Store,
    /// Finds the key under which grants must verify. Most runs never need it.
    pub key: Box<dyn Fn() -> Option<PublicKey> + Send + Sync>,
    pub principals: Principals,
    pub workspace: String,
    /// How long a call waits for a person. With none, only grants answer.
    pub patience: Duration,
    pub witness: Arc<dyn Witness>,
}

pub struct Office {
    setup: Setup,
    state: Mutex<State>,
    answered: Condvar,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// `None` while the policy has no `ask` rule.
    open: Option<Open>,
    /// Of the last call that no grant answered, the grant that came nearest and the checks that it failed.
    nearest_miss: Option<(String, Vec<Check>)>,
}

#[derive(Clone)]
struct Open {
    policy: Arc<Policy>,
    digest: Arc<str>,
    clerk: Clerk,
}

impl Office {
    /// It refuses everything until it [adopts](Self::adopt) a policy.
    pub fn new(setup: Setup) -> Self {
        Self { setup, state: Mutex::default(), answered: Condvar::new() }
    }

    /// Voids all answers, and has waiting calls decided afresh. Call it with the warden's own ids.
    pub fn adopt(&self, policy: &Policy) -> io::Result<()> {
        let mut state = lock(&self.state);
        state.queue.clear();
        state.open = None;
        self.answered.notify_all();
        let mut all =
            [&policy.layers].into_iter().chain(policy.confined.iter().map(|subject| &subject.layers));
        if all.any(|layers| layers.asks().next().is_some()) {
            let Setup { store, key, principals, workspace, .. } = &self.setup;
            state.open = Some(Open {
                policy: policy.clone().into(),
                digest: policy_digest(&policy.sha256, policy.deciding(false)).into(),
                clerk: Clerk::start(store.clone(), key(), principals.clone(), workspace.clone())?,
            });
        }
        Ok(())
    }

    /// Tries an earlier answer, then the grants, and then asks. `version` gives
    /// the SHA-256 of the one file concerned, if the run cannot change that unasked.
    pub fn settle(&self, caller: Caller, query: &Query, version: impl FnOnce() -> Option<String>) -> Settled {
        let mut state = lock(&self.state);
        if let Some(settled) = state.queue.find(caller, query) {
            return settled;
        }
        let Some(Open { policy, digest, clerk }) = state.open.clone() else {
            return Settled::Refused(Reason::ApprovalNeeded);
        };
        drop(state);
        let Setup { patience, witness, .. } = &self.setup;
        let misses = match clerk.spend(query, &digest, version) {
            Ok(Ok(approval)) => return Settled::Approved(approval),
            Ok(Err(misses)) => misses,
            Err(why) => {
                witness.event("grant_store_error", json!({ "why": why }));
                return Settled::Refused(Reason::GrantStoreUnreadable);
            }
        };
        if !misses.is_empty() {
            let is_beside =
                |check: &Check| matches!(check, Check::Resource | Check::Epoch | Check::Revocation);
            if let Some(miss) = misses.iter().find(|(_, failed)| !failed.iter().any(is_beside)) {
                lock(&self.state).nearest_miss = Some(miss.clone());
            }
            let nearest =
                misses.iter().take(MISSES_NAMED).map(|(id, failed)| json!({ "id": id, "failed": failed }));
            witness.event(
                "grants_refused",
                json!({ "agent_pid": caller.pid, "grants": Vec::from_iter(nearest) }),
            );
        }
        if patience.is_zero() {
            return Settled::Refused(Reason::ApprovalNeeded);
        }
        let mut state = lock(&self.state);
        let Some(waiting) = state.queue.add(caller, query, rules_of(query, &policy), *patience) else {
            return Settled::Refused(Reason::ApprovalLimit);
        };
        witness.event(ASKED_EVENT, json!(waiting));
        drop(state);
        witness.waits();
        Settled::Waiting(waiting.ask)
    }

    /// Returns once there is an answer, the time is up, or `is_wanted` says that the caller has other business.
    pub fn wait(&self, ask: u64, mut is_wanted: impl FnMut() -> bool) {
        while is_wanted() {
            let mut state = lock(&self.state);
            if !state.queue.attend(ask) {
                return;
            }
            drop(self.answered.wait_timeout(state, GLANCE));
        }
    }

    /// What the user should hear at the run's end.
    pub fn note(&self) -> Option<String> {
        let (id, failed) = lock(&self.state).nearest_miss.take()?;
        let failed = to_json(&failed).replace(['[', ']', '"'], "").replace(',', ", ");
        Some(format!("the grant {id} did not answer a call, since it failed these checks: {failed}"))
    }

    /// For a caller that will not be back. Returns what it had asked.
    pub fn give_up(&self, ask: u64) -> Option<Query> {
        lock(&self.state).queue.give_up(ask)
    }

    pub fn waiting(&self) -> Vec<Waiting> {
        lock(&self.state).queue.waiting()
    }

    /// Returns the call that was answered. The answer is in the stream before any call can use it.
    pub fn answer(&self, reply: &Reply, by_uid: u32) -> Result<Waiting, String> {
        let mut state = lock(&self.state);
        let (answer, waiting) = state.queue.answer(reply, by_uid)?;
        self.setup.witness.event(ANSWERED_EVENT, json!(answer));
        self.answered.notify_all();
        Ok(waiting)
    }
}

fn rules_of(query: &Query, policy: &Policy) -> Vec<String> {
    let mut ids = Vec::from_iter(query.calls.iter().flat_map(|call| &call.rules));
    ids.sort();
    ids.dedup();
    let rule = |id| policy.layers_of(query.subject, true)?.rule(id);
    ids.into_iter().filter_map(|&id| rule(id)).map(|rule| cite(&rule.origin)).collect()
}
