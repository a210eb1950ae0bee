//! The gate before a run: its plan is decided, counted by the breaker, and made a layer if the run is held to it.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use serde_json::{Value, json};
use varek_evidence::{RunStart, Stream, Summary, display_safe, redact};
use varek_plan::{Breaker, Budgets, Disposition, FlowPolicy, Outcome, Plan, Review, Standing};
use varek_policy::{Effective, Verdict, assemble};

use crate::request::operator;
use crate::rules::Rules;
use crate::{Backend, Error, Request};

/// What a caller puts before the gate.
pub struct Submission {
    pub plan: Plan,
    pub hold: bool,
    pub flow: Option<Flow>,
}

pub struct Flow {
    policy: FlowPolicy,
    budgets: Budgets,
    breaker: Breaker,
    session: String,
}

impl Flow {
    /// Refuses a flow policy that cannot gate a run, and a breaker whose state is damaged.
    pub fn new(policy: FlowPolicy, breaker: Breaker, session: String) -> Result<Self, Error> {
        policy.check_trust()?;
        let budgets = policy.progress_safety()?;
        breaker.check()?;
        Ok(Self { budgets, policy, breaker, session })
    }
}

/// A plan that has been decided.
pub struct Gate {
    pub review: Review,
    is_held: bool,
    flow: Option<Flow>,
    /// Once the breaker has counted the plan.
    standing: Option<Standing>,
}

impl Gate {
    /// Decides the plan, if there is one, and holds the policy to it if it passes. Nothing is counted yet.
    pub fn decide(
        submission: Option<Submission>,
        sources: &varek_policy::Request,
        policy: &mut Effective,
    ) -> Result<Option<Self>, Error> {
        if policy.settings.require_plan && !submission.as_ref().is_some_and(|it| it.hold) {
            return Err(Error::Unmet(
                "`require plan` admits only a run with `--plan FILE --hold-to-plan`".into(),
            ));
        }
        let Some(Submission { plan, hold, flow }) = submission else { return Ok(None) };
        let review = Review::new(plan, policy, flow.as_ref().map(|flow| &flow.policy));
        if hold && review.verdict() == Verdict::Satisfied {
            varek_plan::hold(policy, sources, &review)?;
        }
        Ok(Some(Self { review, is_held: hold, flow, standing: None }))
    }

    /// Has the breaker count the plan, if there is a flow policy.
    pub fn count(&mut self) -> Result<(), Error> {
        if let Some(Flow { budgets, breaker, session, .. }) = &self.flow {
            let signature = self.review.plan.signature();
            self.standing = Some(breaker.submit(session, &signature, self.review.verdict(), budgets)?);
        }
        Ok(())
    }

    /// With no breaker to bound a planner's tries, none is invited.
    fn outcome(&self) -> Outcome {
        match &self.standing {
            Some(standing) => standing.outcome.clone(),
            None if self.review.verdict() == Verdict::Satisfied => Outcome::Pass,
            None => Outcome::Ended(Disposition::Deny),
        }
    }

    /// `None` if the run may start.
    pub fn exit_code(&self) -> Option<u8> {
        match self.outcome() {
            Outcome::Pass => None,
            Outcome::Retryable => Some(3),
            Outcome::Ended(Disposition::Deny) => Some(4),
            Outcome::Ended(Disposition::Terminal(_)) => Some(5),
        }
    }

    pub(crate) fn ensure_passed(&self) -> Result<(), Error> {
        let refusal =
            || Error::Unmet(format!("the plan is refused: {}", self.review.complaints().join("\n")));
        self.exit_code().map_or(Ok(()), |_| Err(refusal()))
    }

    /// The line for `--gate-status`.
    pub fn status(&self) -> String {
        match (self.outcome(), self.standing.as_ref().zip(self.flow.as_ref())) {
            (Outcome::Pass, _) => "PASS".into(),
            (
                Outcome::Retryable,
                Some((Standing { refusals, session_refusals, .. }, Flow { budgets, .. })),
            ) => {
                let Budgets { graph, session, .. } = budgets;
                format!("REFUSED_RETRYABLE {refusals}/{graph} session {session_refusals}/{session}")
            }
            (Outcome::Ended(Disposition::Terminal(action)), _) => format!("TERMINAL_ACTION {action}"),
            _ => "TERMINAL_DENY".into(),
        }
    }

    /// Writes the gate's events, which follow `run_start`.
    pub(crate) fn record(&self, stream: &mut Stream) -> Result<(), varek_evidence::Error> {
        let Review { plan, findings, flow_refusals, flaw } = &self.review;
        let text = |bytes: &[u8]| String::from_utf8_lossy(&redact(bytes)).into_owned();
        let refused = findings.iter().enumerate().filter(|(_, it)| it.verdict != Verdict::Satisfied);
        let by_rules = refused.map(|(at, it)| (at, it.verdict, it.rule.as_ref(), it.grounds()));
        let by_flow = flow_refusals.iter().map(|it| (it.step, it.verdict, None, it.why.clone()));
        for (at, verdict, rule, why) in by_rules.chain(by_flow) {
            let step = &plan.steps[at];
            let fields = json!({
                "plan": plan.file, "label": step.label, "kind": step.kind, "target": text(&step.target),
                "resolved": text(&step.canonical_target()), "decision": verdict.to_string(),
                "policy_line": rule.map_or(-1, |rule| i64::from(rule.line)), "why": text(why.as_bytes()),
            });
            stream.event("plan_step", fields)?;
        }
        let mut fields = json!({
            "gate": if self.flow.is_some() { "flow" } else { "plan" },
            "plan": plan.file, "plan_sha256": plan.sha256, "actions": plan.steps.len(), "edges": plan.edges.len(),
            "verdict": self.review.verdict().to_string(), "hold": self.is_held, "why": flaw,
        });
        if let (Value::Object(fields), Some(Value::Object(more))) = (&mut fields, self.flow_fields()) {
            fields.extend(more);
        }
        stream.event("plan_gate", fields)
    }

    fn flow_fields(&self) -> Option<Value> {
        let (flow, standing) = (self.flow.as_ref()?, self.standing.as_ref()?);
        let action = match &standing.outcome {
            Outcome::Ended(Disposition::Terminal(action)) => Some(action),
            _ => None,
        };
        Some(json!({
            "flow_policy_sha256": flow.policy.sha256,
            "node_axis": self.review.step_verdict().to_string(),
            "flow_axis": self.review.flow_verdict().to_string(),
            "session": display_safe(&flow.session), "signature": self.review.plan.signature(),
            "breaker": self.status().split(' ').next(), "terminal_action": action,
            "refusals": standing.refusals, "budget": flow.budgets.graph,
            "session_refusals": standing.session_refusals, "session_budget": flow.budgets.session,
            "session_exhausted": standing.session_refusals >= flow.budgets.session,
        }))
    }

    /// The whole stream of a run that the gate stops.
    pub fn record_refusal(&self, request: &Request, exit_code: u8) -> Result<Summary, Error> {
        let Request { sources, policy, evidence, .. } = request;
        let start = RunStart {
            command: sources.command.iter().map(|word| word.as_bytes().to_vec()).collect(),
            workspace: sources.workspace.as_os_str().as_bytes().to_vec(),
            backend: "none".into(),
            policy: Rules::new(policy, Backend::Notify, &sources.places.state_dir)?.0.recorded,
            operator: operator(),
            on_behalf_of: crate::identity::on_behalf_of(&request.principal),
            ..RunStart::default()
        };
        let mut stream = Stream::create(evidence.clone(), start)?;
        self.record(&mut stream)?;
        Ok(stream.finish(exit_code.into())?)
    }
}

impl Request {
    /// Another policy for this run, with the same layer on top if the run is held to a plan.
    pub(crate) fn reassemble(&self, file: PathBuf) -> Result<Effective, Error> {
        let mut policy = assemble(&varek_policy::Request { policy: Some(file), ..self.sources.clone() })?;
        if self.gate.as_ref().is_some_and(|gate| gate.is_held) {
            policy.hold_like(&self.policy, &self.sources)?;
        } else if policy.settings.require_plan {
            return Err(Error::Unmet(
                "this policy has `require plan`, and the run is not held to one".into(),
            ));
        }
        Ok(policy)
    }
}
