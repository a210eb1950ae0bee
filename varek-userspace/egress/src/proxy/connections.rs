//! The connections that the warden has announced, and those that are open.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use tokio::task::AbortHandle;
use varek_checker::Certified;

use super::dial::Reach;
use super::request::{Asking, Underway};
use crate::rules::Rules;
use crate::{Caller, canonical, lock};

/// How long a connection waits for its announcement.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long an announcement waits for its connection, which may sit in a full backlog.
const KEPT: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Connections {
    /// By the cookie of the caller's socket. Unlike its port, that is never another socket's.
    announced: Mutex<HashMap<u64, (SocketAddr, Caller, Instant)>>,
    arrived: Notify,
    open: Mutex<HashMap<u64, Open>>,
}

pub struct Open {
    task: AbortHandle,
    /// The subject, and what it was allowed.
    allowed: Option<(usize, Reach)>,
    request: Weak<Certified<Asking>>,
    why_closed: Option<&'static str>,
}

impl Open {
    /// One that has not been decided yet will be, by these rules. No approval outlasts the old ones.
    pub fn is_allowed_by(&self, rules: &Rules) -> bool {
        let Some((subject, reach)) = &self.allowed else { return true };
        let request = self.request.upgrade();
        rules.judge(*subject, reach.clone()).permit.is_ok_and(|permit| permit.asks.is_none())
            && request.is_none_or(|request| {
                rules.judge(*subject, request.call().clone()).permit.is_ok_and(|permit| permit.asks.is_none())
            })
    }
}

impl Connections {
    pub fn announce(&self, cookie: u64, destination: SocketAddr, caller: Caller) {
        let mut announced = lock(&self.announced);
        // Just before the map would grow, so that sweeping costs no more than growing does.
        if announced.len() == announced.capacity() {
            announced.retain(|_, (_, _, when)| when.elapsed() < KEPT);
        }
        announced.insert(cookie, (canonical(destination), caller, Instant::now()));
        self.arrived.notify_waiters();
    }

    /// Spends the announcement of this socket: where it was going, and who made it.
    pub async fn claim(&self, cookie: u64) -> Option<(SocketAddr, Caller)> {
        let claimed = async {
            loop {
                let arrived = self.arrived.notified();
                match lock(&self.announced).remove(&cookie) {
                    Some((destination, caller, when)) if when.elapsed() < KEPT => {
                        return (destination, caller);
                    }
                    _ => {}
                }
                arrived.await;
            }
        };
        tokio::time::timeout(PATIENCE, claimed).await.ok()
    }

    pub fn count(&self) -> usize {
        lock(&self.open).len()
    }

    pub fn add(&self, id: u64, task: AbortHandle) {
        lock(&self.open).insert(id, Open { task, allowed: None, request: Weak::new(), why_closed: None });
    }

    pub fn allow(&self, id: u64, subject: usize, reach: Reach) {
        lock(&self.open).entry(id).and_modify(|open| open.allowed = Some((subject, reach)));
    }

    pub fn begin(&self, id: u64, request: &Underway) {
        lock(&self.open).entry(id).and_modify(|open| open.request = Arc::downgrade(request));
    }

    pub fn explain(&self, id: u64, why: &'static str) {
        lock(&self.open).entry(id).and_modify(|open| open.why_closed = Some(why));
    }

    /// Why the connection ended, if it was ever allowed.
    pub fn remove(&self, id: u64) -> Option<&'static str> {
        let open = lock(&self.open).remove(&id)?;
        open.allowed.map(|_| open.why_closed.unwrap_or("closed"))
    }

    pub fn close(&self, why: &'static str, which: impl Fn(&Open) -> bool) -> usize {
        let mut closed = 0;
        for open in lock(&self.open).values_mut().filter(|open| which(open)) {
            open.why_closed = Some(why);
            open.task.abort();
            closed += 1;
        }
        closed
    }
}
