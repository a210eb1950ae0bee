//! The thread that goes to the grant store. The mediator's own have the agent's ids, to which it is shut.

use std::io;
use std::sync::{Arc, mpsc};

use varek_evidence::PublicKey;
use varek_evidence::approval::{Approval, Check, Facts, Principals};

use crate::store::{Misses, Seen};
use crate::{Query, Store};

/// A use of a grant, or why there is none. The outer error says why the store is unusable.
pub type Spending = Result<Result<Approval, Misses>, String>;

struct Errand {
    query: Query,
    policy: Arc<str>,
    version: Option<String>,
    back: mpsc::Sender<Spending>,
}

/// The thread ends when the last of these is dropped.
#[derive(Clone)]
pub struct Clerk(mpsc::Sender<Errand>);

impl Clerk {
    pub fn start(
        store: Store,
        key: Option<PublicKey>,
        principals: Principals,
        workspace: String,
    ) -> io::Result<Self> {
        let (sender, errands) = mpsc::channel::<Errand>();
        let serve = move || {
            let mut seen = Seen::new();
            for Errand { query, policy, version, back } in errands {
                let facts = Facts {
                    key: key.as_ref(),
                    principals: &principals,
                    subagents: &query.subagents,
                    calls: &query.calls,
                    workspace: &workspace,
                    version: version.as_deref(),
                    policy: &policy,
                    now_ns: 0,
                    epoch: 0,
                    is_revoked: true,
                    spent: u64::MAX,
                };
                let _ = back.send(store.spend(facts, &mut seen).map_err(|error| error.to_string()));
            }
        };
        std::thread::Builder::new().name("varek-grants".into()).spawn(serve).map(|_| Self(sender))
    }

    /// `version` reads the file, so it is called only if a grant lacks nothing else.
    pub fn spend(
        &self,
        query: &Query,
        policy: &Arc<str>,
        version: impl FnOnce() -> Option<String>,
    ) -> Spending {
        let send = |version| {
            let (back, spending) = mpsc::channel();
            let _ = self.0.send(Errand { query: query.clone(), policy: policy.clone(), version, back });
            spending.recv().unwrap_or_else(|_| Err("the thread that reads it has failed".into()))
        };
        match send(None)? {
            Err(misses) if misses.iter().any(|(_, failed)| *failed == [Check::Version]) => {
                version().map_or(Ok(Err(misses)), |version| send(Some(version)))
            }
            spending => Ok(spending),
        }
    }
}
