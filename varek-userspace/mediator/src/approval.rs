//! Calls that an `ask` rule stops. One that must wait gives up its locks and descriptors, and is decided afresh
//! when its answer comes; the answer holds only if the call still resolves to what was shown.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};

use nix::Result;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use varek_authority::{Office, Query, Settled};
use varek_evidence::approval::{ABSENT, Asked};
use varek_evidence::{Decision, Reason};
use varek_policy::{Question, Verdict};
use varek_sys::mediate::files::Status;

use crate::claim::Claim;
use crate::judge::Permit;
use crate::request::{Reply, Request};
use crate::resolve::holding;
use crate::signals::{RESTART_IF_ASKED, Waking};
use crate::view::open_without_links;

/// Where the file of a claim is, for a grant that names its version.
#[derive(Clone, Copy)]
pub enum Content<'a> {
    Held(BorrowedFd<'a>),
    Named((BorrowedFd<'a>, &'a CStr)),
}

impl<'a> Request<'a> {
    /// Whether an answer could allow this, which is refused without one.
    pub fn asks(&self, question: &Question) -> bool {
        self.policy.solver.approved().is_some() && self.policy.solver.decide(question).asks()
    }

    /// The condition on a name that would lead to a file by another way too, which nobody would be shown. On `EXDEV`
    /// tools copy instead, and that is asked about.
    pub fn unless_asked<'c>(&self, claim: Claim<'c>) -> Option<Claim<'c>> {
        self.asks(&claim.question).then(|| claim.provided(claim.question, Reason::RightsGained, Errno::EXDEV))
    }

    /// [`Self::permit`] under a policy that has `ask` rules.
    pub fn permit_or_ask<T>(&'a self, claims: &'a [Claim<'a>], objects: T) -> Result<Permit<'a, T>> {
        let (solver, checker) = (&*self.policy.solver, &*self.policy.checker);
        let approved = solver.approved().unwrap_or(solver);
        let conditions = Vec::from_iter(claims.iter().copied().filter(|claim| claim.is_condition));
        let stopped = claims.iter().filter(|claim| !claim.is_condition).find_map(|claim| {
            let ruling = solver.decide(&claim.question);
            ruling.asks().then(|| self.refusal(claim, ruling.verdict, ruling.rule))
        });
        let (Some(refusal), Some(office)) = (stopped, &self.run.office) else {
            let permit = self.try_permit(claims, objects).map_err(|it| self.refuse_with(&it))?;
            // A new name must not bring an object within reach of an approval either.
            if !conditions.is_empty() && solver.asks_about_paths() {
                self.certify((approved, checker.approved()), &conditions, ())
                    .map_err(|it| self.refuse_with(&it))?;
            }
            return Ok(permit);
        };
        // Nobody is asked about a call that would fail anyway.
        let permit = self
            .certify((approved, checker.approved()), claims, objects)
            .map_err(|it| self.refuse_with(&it))?;
        // No answer lifts a condition.
        if !conditions.is_empty() {
            self.try_permit(&conditions, ()).map_err(|it| self.refuse_with(&it))?;
        }

        let (mut places, mut calls) = (Vec::new(), Vec::new());
        for (place, (claim, certificate)) in claims.iter().zip(permit.certificates()).enumerate() {
            if checker.verdict(&claim.question) != Verdict::Satisfied && !claim.is_condition {
                let asked = Asked::new((claim.action, claim.resolved), &claim.question, certificate, checker);
                calls.push(asked.ok_or_else(|| self.refuse_with(&refusal))?);
                places.push(place);
            }
        }
        let Some(first) = places.first().map(|&place| &claims[place]) else {
            return Err(self.refuse_with(&refusal));
        };
        self.ensure_waiting()?;
        let query = Query { subject: self.actor.subject, subagents: self.actor.obo.to_vec(), calls };
        match office.settle(self.call.tid.into(), &query, || self.version_of(first)) {
            Settled::Approved(approval) => Ok(permit.approved(approval, places)),
            Settled::Refused(reason) => Err(self.refuse_with(&refusal.because(reason))),
            Settled::Waiting(ask) => {
                self.awaits.set(Some(ask));
                Err(Errno::EAGAIN)
            }
        }
    }

    /// `None` if the call is to be decided afresh.
    pub fn await_answer(&self, office: &Office, ask: u64) -> Option<Reply> {
        const GONE: Reply = Reply::Value(-(Errno::ESRCH as i64));
        let interruption = || {
            if self.run.pool.is_stopping() || self.ensure_waiting().is_err() {
                return Some(GONE);
            }
            // The handler runs, or the signal kills. The tracer then has the call made again, and it keeps its place.
            (self.caller.waking() == Some(Waking::Surely)).then_some(Reply::Value(RESTART_IF_ASKED))
        };
        let mut reply = None;
        self.run.pool.expect_to_block();
        office.wait(ask, || {
            reply = interruption();
            reply.is_none() && self.run.recorder.is_open()
        });
        // Where a signal can withdraw a call, its caller may be back.
        let has_left =
            reply.is_some_and(|it| (it == GONE && self.run.withdrawn.is_none()) || self.caller.is_dying());
        if has_left {
            office
                .give_up(ask)
                .iter()
                .flat_map(|query| query.calls.first())
                .for_each(|call| self.record_abandoned(call));
        } else if !self.run.recorder.is_open() {
            office.give_up(ask);
        }
        reply
    }

    fn record_abandoned(&self, call: &Asked) {
        self.run.recorder.record(&Decision {
            pid: self.call.tid,
            subject: self.actor.subject,
            obo: &self.actor.obo,
            argv: &call.arguments,
            candidates: &call.names,
            reason: Reason::ApprovalAbandoned,
            rule: call.rules.first().copied(),
            ..Decision::new(call.action, &call.resolved, call.flags, Verdict::Unknown)
        });
    }

    /// `None` for a file that the run could change between this and its use.
    fn version_of(&self, claim: &Claim) -> Option<String> {
        match claim.content.filter(|_| !self.policy.solver.may_write(claim.resolved))? {
            Content::Held(file) => self.sha256(file),
            Content::Named((folder, name)) => {
                match open_without_links(folder, name.to_bytes(), holding(false)) {
                    Err(Errno::ENOENT) => Some(ABSENT.into()),
                    opened => self.sha256(opened.ok()?.as_fd()),
                }
            }
        }
    }

    /// Of a regular file that the agent's ids can read.
    pub fn sha256(&self, file: BorrowedFd) -> Option<String> {
        Status::of(file).ok().filter(|status| status.is(libc::S_IFREG))?;
        varek_evidence::sha256_of(File::from(self.run.view.reopen(file, OFlag::O_RDONLY).ok()?)).ok()
    }
}
