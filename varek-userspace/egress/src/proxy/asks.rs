//! Connections and requests that an `ask` rule stops, while they wait for the warden's answer.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::sync::oneshot;
use varek_evidence::Reason;

use crate::refusal::Refusal;
use crate::rules::Rules;
use crate::shared::Shared;
use crate::{Answer, Decision, Event, lock};

/// How often a waiting call looks whether its client is still there.
const GLANCE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Asks {
    last: AtomicU64,
    waiting: Mutex<HashMap<u64, oneshot::Sender<Answer>>>,
}

impl Asks {
    pub fn answer(&self, number: u64, answer: Answer) {
        let _ = lock(&self.waiting).remove(&number).map(|waiter| waiter.send(answer));
    }

    /// Has every waiting call decided afresh.
    pub fn void(&self) {
        lock(&self.waiting).clear();
    }
}

/// The warden holds the call's place, and then its approval, until this is dropped.
pub struct Ask {
    shared: Arc<Shared>,
    pub number: u64,
    /// An approval holds under no others.
    rules: Arc<Rules>,
}

impl Ask {
    /// `None` if the call is to be decided afresh. `unanswered` is its refusal as it stands.
    pub async fn put(
        shared: &Arc<Shared>,
        decision: Box<Decision>,
        unanswered: Refusal,
        client: Option<&OwnedFd>,
    ) -> Result<Option<Self>, Refusal> {
        let number = shared.asks.last.fetch_add(1, Ordering::Relaxed) + 1;
        let (ask, (waiter, mut answer)) =
            (Self { shared: shared.clone(), number, rules: shared.rules() }, oneshot::channel());
        lock(&shared.asks.waiting).insert(number, waiter);
        shared.reporter.record(Event::Ask { number, decision: decision.clone() })?;
        let mut waiting = Waiting { shared, decision: Some(decision) };
        let outcome = loop {
            let answer = tokio::time::timeout(GLANCE, &mut answer).await;
            if client.is_some_and(has_hung_up) {
                break Err(Reason::ApprovalAbandoned);
            }
            match answer {
                Ok(Ok(Answer::Approved)) => break Ok(Some(ask)),
                Ok(Ok(Answer::Refused(reason))) => {
                    break Err(Reason::from_name(&reason).unwrap_or(unanswered.reason));
                }
                Ok(Err(_)) => break Ok(None),
                Err(_) => {}
            }
        };
        waiting.decision = None;
        outcome.map_err(|reason| Refusal { reason, ..unanswered })
    }

    pub fn holds(&self) -> bool {
        Arc::ptr_eq(&self.rules, &self.shared.rules())
    }
}

impl Drop for Ask {
    fn drop(&mut self) {
        lock(&self.shared.asks.waiting).remove(&self.number);
        self.shared.reporter.note(Event::AskEnded(self.number));
    }
}

/// Records a call whose connection ends while it waits, since nobody is then left to refuse it.
struct Waiting<'a> {
    shared: &'a Shared,
    decision: Option<Box<Decision>>,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let Some(mut decision) = self.decision.take() else { return };
        let reason = if self.shared.is_revoked() { Reason::Revoked } else { Reason::ApprovalAbandoned };
        decision.reason = reason.name().into();
        self.shared.reporter.note(Event::Decision(decision));
    }
}

/// Even if what it sent is still unread.
fn has_hung_up(client: &OwnedFd) -> bool {
    let hung_up = PollFlags::from_bits_retain(nix::libc::POLLRDHUP);
    poll(&mut [PollFd::new(client.as_fd(), hung_up)], PollTimeout::ZERO) == Ok(1)
}
