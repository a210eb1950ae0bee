//! The one place where a run's decisions, from the hooks and from the mediator, enter its stream.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard};

use varek_common::Action;
use varek_common::event::Outcome;
use varek_evidence::{Decision, Ground, Reason, Stream, Via};
use varek_policy::{Record, Verdict};
use varek_sandbox::Killer;
use varek_solver::{Ruling, Solver};

use crate::egress::Namings;
use crate::lock;
use crate::meter::Meter;
use crate::records::Call;
use crate::rules::Rules;
use crate::subjects::Roll;

pub struct Scribe {
    desk: Mutex<Desk>,
    is_open: AtomicBool,
    /// The Unix time, in seconds, at which the run loses its authority; or 0.
    closes: AtomicU64,
    pub killer: Killer,
    /// In a disposable run.
    pub witness: std::sync::OnceLock<Arc<varek_disposable::Witness>>,
}

pub struct Desk {
    pub stream: Stream,
    pub meter: Meter,
    pub rules: Arc<Rules>,
    pub subjects: Roll,
    pub namings: Namings,
    /// Whose proofs have expired: `user`, `agent` or both.
    pub expired: Vec<&'static str>,
    /// Why the run was stopped, if it was.
    pub failure: Option<String>,
}

impl Scribe {
    pub fn new(stream: Stream, rules: Arc<Rules>, killer: Killer) -> Self {
        let desk = Desk {
            stream,
            meter: Meter::default(),
            rules,
            subjects: Roll::default(),
            namings: Namings::default(),
            expired: Vec::new(),
            failure: None,
        };
        Self {
            desk: desk.into(),
            witness: Default::default(),
            is_open: true.into(),
            closes: 0.into(),
            killer,
        }
    }

    /// Has the mediator refuse every later call. Returns whether it was still allowing any.
    pub fn refuse_from_now(&self) -> bool {
        self.is_open.swap(false, SeqCst)
    }

    /// Has the mediator refuse every call from that second, however late the revocation comes.
    pub fn refuse_from(&self, time: u64) {
        self.closes.store(time, SeqCst);
    }

    pub fn desk(&self) -> MutexGuard<'_, Desk> {
        lock(&self.desk)
    }

    /// Does something to the stream. If that fails the run is ended, so that it does not go on unrecorded.
    pub fn write<E: ToString>(&self, work: impl FnOnce(&mut Desk) -> Result<(), E>) {
        let mut desk = self.desk();
        if let Err(error) = work(&mut desk) {
            self.is_open.store(false, SeqCst);
            self.killer.kill();
            desk.failure.get_or_insert(error.to_string());
        }
    }
}

impl varek_mediator::Recorder for Scribe {
    fn record(&self, decision: &Decision) {
        self.witness.get().inspect(|witness| witness.note(decision));
        self.write(|desk| desk.record(decision));
    }

    fn is_open(&self) -> bool {
        let closes = self.closes.load(SeqCst);
        self.is_open.load(SeqCst) && (closes == 0 || varek_evidence::now_seconds() < closes)
    }
}

impl Desk {
    /// In a dry run, an allowed call that the real policy would refuse is recorded with that policy's verdict.
    pub fn record(&mut self, decision: &Decision) -> Result<(), varek_evidence::Error> {
        let mut decision = *decision;
        if let Some(shadow) =
            self.rules.shadow.as_ref().filter(|_| decision.reason.ground() == Ground::Certified)
            && let Some(ruling) = decision.question().map(|question| shadow.decide(&question))
            && ruling.verdict != Verdict::Satisfied
        {
            decision = Decision { enforced: false, ..refused_by_rules(shadow, &ruling, decision) };
        }
        // Later records of a sub-agent rest on that of its launch.
        let is_routine = decision.allowed
            && decision.enforced
            && decision.launches.is_none()
            && decision.approval.is_none();
        if is_routine && self.rules.recorded.settings.record == Record::Refusals {
            return Ok(());
        }
        self.stream.decision(&decision)?;
        self.meter.count(&decision);
        Ok(())
    }

    /// The table says only yes or no, so the rule behind a hook's verdict is found here.
    pub fn record_hook(&mut self, call: &Call, boot_ns: u64) -> Result<(), String> {
        let (verdict, reason) = meaning(call);
        let (actor, names) = (self.subjects.holder(call.ticket), self.namings.names(call.naming));
        let decision = Decision {
            subject: actor.as_ref().map_or(0, |actor| actor.subject),
            obo: actor.as_ref().map_or(&[], |actor| &actor.obo),
            time_ns: boot_ns + call.monotonic_ns,
            pid: call.pid,
            first: call.outcome == Outcome::FirstLaunch,
            reason,
            via: Via::Kernel,
            candidates: names.as_deref().unwrap_or_default(),
            errno: call.outcome.errno(),
            ..Decision::new(call.action, call.object, call.flags, verdict)
        };
        if reason == Reason::KernelTableAllow && self.stream.repeat(&decision) {
            self.meter.count(&decision);
            return Ok(());
        }
        let solver = self.solver(decision.subject);
        let by_rules =
            matches!(call.outcome, Outcome::Satisfied | Outcome::FirstLaunch | Outcome::NotSatisfied);
        let ruling = decision.question().filter(|_| by_rules).map(|question| solver.decide(&question));
        let decision = match &ruling {
            Some(Ruling { verdict: Verdict::Satisfied, rule, certificate }) if decision.allowed => {
                Decision { rule: *rule, certificate: Some(certificate), ..decision }
            }
            Some(ruling) if ruling.verdict != Verdict::Satisfied && !decision.allowed => {
                refused_by_rules(solver, ruling, decision)
            }
            _ => decision,
        };
        self.record(&decision).map_err(|error| error.to_string())?;
        if by_rules && decision.allowed && decision.certificate.is_none() {
            self.meter.report.certificates_rejected += 1;
            return Err(format!(
                "a hook allowed {}, which the rules do not",
                varek_evidence::display_safe(call.object)
            ));
        }
        Ok(())
    }
}

fn refused_by_rules<'a>(solver: &Solver, ruling: &Ruling, decision: Decision<'a>) -> Decision<'a> {
    if decision.question().is_some_and(|question| solver.is_outside_plan(&question)) {
        return Decision { verdict: Verdict::Satisfied, rule: None, reason: Reason::OutsidePlan, ..decision };
    }
    let usual = Reason::usual(decision.action, ruling.verdict, decision.resolved, decision.flags);
    let reason = Reason::of_rule(solver.layers(), ruling.rule).unwrap_or(usual);
    Decision { verdict: ruling.verdict, rule: ruling.rule, reason, ..decision }
}

fn meaning(call: &Call) -> (Verdict, Reason) {
    use Verdict::{Satisfied, Unknown, Unsatisfied};
    match call.outcome {
        Outcome::Satisfied => (Satisfied, Reason::KernelTableAllow),
        Outcome::FirstLaunch => (Satisfied, Reason::ExecAllowed),
        Outcome::Inherited => (Satisfied, Reason::InheritedDescriptor),
        Outcome::Nameless => (Satisfied, Reason::NamelessObject),
        // Stands only if the rules allow the call after all, which a table does when it depends on the mediator.
        Outcome::NotSatisfied | Outcome::NoGrant => (Unknown, Reason::NoGrant),
        Outcome::Unresolved if matches!(call.action, Action::Exec | Action::Map) => {
            (Unsatisfied, Reason::NamelessLaunch)
        }
        Outcome::Unresolved => (Unknown, Reason::ResolutionFailed),
        Outcome::TooLong => (Unknown, Reason::FragmentEscapeLength),
        Outcome::ForeignLinks => (Unsatisfied, Reason::ForeignHardLink),
        Outcome::GainsRights => (Unsatisfied, Reason::RightsGained),
        Outcome::FolderRulesDiffer => (Unsatisfied, Reason::FolderRulesDiffer),
        Outcome::SymlinkRulesDiffer => (Unsatisfied, Reason::SymlinkRulesDiffer),
        Outcome::HostDevice => (Unsatisfied, Reason::ProtectedObject),
        Outcome::Revoked => (Unsatisfied, Reason::Revoked),
    }
}
