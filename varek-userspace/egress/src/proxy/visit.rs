//! One connection of the agent's, and the records of what is decided on it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use varek_checker::{Call, Certified};
use varek_evidence::Reason;

use crate::refusal::Refusal;
use crate::rules::Permit;
use crate::shared::Shared;
use crate::{Action, Caller, Decision, Event};

pub struct Visit {
    pub shared: Arc<Shared>,
    pub id: u64,
    pub caller: Caller,
    /// Where the agent thinks it is connected.
    pub destination: SocketAddr,
}

/// A decision in the making.
#[derive(Clone)]
pub struct Draft {
    pub decision: Box<Decision>,
    started: Instant,
}

impl Visit {
    pub fn draft(&self, action: Action, target: String) -> Draft {
        let decision =
            Decision { caller: self.caller, action, target, proxy_conn: self.id, ..Decision::default() };
        Draft { decision: Box::new(decision), started: Instant::now() }
    }

    /// A draft about the connection itself.
    pub fn connection_draft(&self, resolved: String) -> Draft {
        let mut draft = self.draft(Action::Proxy, self.destination.to_string());
        draft.decision.resolved = resolved;
        draft
    }

    pub fn judge<C: Call + Clone>(&self, draft: &mut Draft, call: C) -> Result<Permit<C>, Refusal> {
        let judgement = self.shared.judge(self.caller.subject, call);
        (draft.decision.outcome, draft.decision.rule) = (judgement.outcome, judgement.rule);
        judgement.permit
    }

    /// Records that a call goes on, and only then gives up the value that forwarding takes.
    pub fn allow<C>(
        &self,
        mut draft: Draft,
        permit: Permit<C>,
        reason: Reason,
    ) -> Result<Certified<C>, Refusal> {
        let decision = &mut draft.decision;
        decision.allowed = true;
        match permit.waived {
            Some(waived) => {
                (decision.reason, decision.detail) = (waived.reason.name().into(), Some(waived.detail))
            }
            None => {
                (decision.reason, decision.certificate) =
                    (reason.name().into(), Some(permit.certificate.to_string()))
            }
        }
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
    fn finish(mut self) -> Event {
        self.decision.latency_us = self.started.elapsed().as_micros() as u64;
        Event::Decision(self.decision)
    }
}
