//! One connection of the agent's, and the records of what is decided on it.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use varek_checker::{Call, Certified};
use varek_evidence::Reason;

use super::asks::Ask;
use crate::refusal::Refusal;
use crate::rules::Permit;
use crate::shared::Shared;
use crate::{Action, Caller, Decision, Event, Outcome};

pub struct Visit {
    pub shared: Arc<Shared>,
    pub id: u64,
    pub caller: Caller,
    /// Where the agent thinks it is connected.
    pub destination: SocketAddr,
    /// A copy of the client's, by which a call that waits for an answer sees it leave.
    pub socket: Option<OwnedFd>,
}

/// A decision in the making.
#[derive(Clone)]
pub struct Draft {
    pub decision: Box<Decision>,
    started: Instant,
    approval: Option<Arc<Ask>>,
}

impl Visit {
    pub fn draft(&self, action: Action, target: String) -> Draft {
        let decision =
            Decision { caller: self.caller, action, target, proxy_conn: self.id, ..Decision::default() };
        Draft { decision: Box::new(decision), started: Instant::now(), approval: None }
    }

    /// A draft about the connection itself.
    pub fn connection_draft(&self, resolved: String) -> Draft {
        let mut draft = self.draft(Action::Proxy, self.destination.to_string());
        draft.decision.resolved = resolved;
        draft
    }

    /// The permit may still need an approval, without which [`Self::allow`] does not take it.
    pub fn judge<C: Call + Clone>(&self, draft: &mut Draft, call: C) -> Result<Permit<C>, Refusal> {
        let judgement = self.shared.judge(self.caller.subject, call);
        (draft.decision.outcome, draft.decision.rule) = (judgement.outcome, judgement.rule);
        judgement.permit
    }

    /// Waits for an approval, if the permit lacks one. Returns whether it did: the call must then be judged again.
    pub async fn ask<C>(&self, draft: &mut Draft, permit: &Permit<C>) -> Result<bool, Refusal> {
        let Err(unanswered) = draft.approval_for(permit) else { return Ok(false) };
        // Boxed, since asking is rare and would make every request's future large.
        let ask = Box::pin(Ask::put(&self.shared, draft.decision.clone(), unanswered, self.socket.as_ref()));
        draft.approval = ask.await?.map(Arc::new);
        Ok(true)
    }

    /// Records that a call goes on, and only then gives up the value that forwarding takes.
    pub fn allow<C>(
        &self,
        mut draft: Draft,
        permit: Permit<C>,
        reason: Reason,
    ) -> Result<Certified<C>, Refusal> {
        draft.decision.ask = draft.approval_for(&permit)?;
        let decision = &mut draft.decision;
        decision.allowed = true;
        match permit.waived {
            Some(waived) => {
                (decision.reason, decision.detail) = (waived.reason.name().into(), Some(waived.detail))
            }
            None => {
                (decision.outcome, decision.reason) = (Outcome::Satisfied, reason.name().into());
                decision.certificate = Some(permit.certificates[0].to_string());
            }
        }
        // The warden keeps the approval until this is dropped.
        let _approval = draft.approval.take();
        self.shared.reporter.record(draft.finish())?;
        Ok(permit.certified)
    }

    pub fn refuse(&self, mut draft: Draft, refusal: Refusal) -> Refusal {
        (draft.decision.reason, draft.decision.detail) =
            (refusal.reason.name().into(), Some(refusal.detail.clone()));
        self.shared.reporter.note(draft.finish());
        refusal
    }
}

impl Draft {
    /// The number of the approval that a permit needs, if it needs one.
    pub fn approval_for<C>(&self, permit: &Permit<C>) -> Result<Option<u64>, Refusal> {
        let Some(unanswered) = &permit.asks else { return Ok(None) };
        let approval = self.approval.as_ref().filter(|approval| approval.holds());
        approval.map(|approval| Some(approval.number)).ok_or_else(|| unanswered.clone())
    }

    fn finish(mut self) -> Event {
        self.decision.latency_us = self.started.elapsed().as_micros() as u64;
        Event::Decision(self.decision)
    }
}
