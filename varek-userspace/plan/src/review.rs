//! A whole plan's verdict, and its reports.

use std::collections::HashSet;
use std::fmt::Write;

use varek_policy::{Effective, Verdict, cite};

use crate::beneath::caveats;
use crate::judge::Judge;
use crate::{Finding, FlowPolicy, FlowRefusal, Plan};

#[derive(Clone, Debug)]
pub struct Review {
    pub plan: Plan,
    /// One for each step.
    pub findings: Vec<Finding>,
    /// As [`Plan::flaw`] gives it.
    pub flaw: Option<String>,
    pub flow_refusals: Vec<FlowRefusal>,
}

impl Review {
    /// `policy` must not be held to a plan yet.
    pub fn new(plan: Plan, policy: &Effective, flow: Option<&FlowPolicy>) -> Self {
        let mut judge = Judge::new(policy);
        Self {
            findings: plan.steps.iter().map(|step| judge.step(&plan, step, flow)).collect(),
            flaw: plan.flaw(),
            flow_refusals: flow.map(|flow| flow.refusals(&plan)).unwrap_or_default(),
            plan,
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.step_verdict().max(self.flow_verdict())
    }

    /// One step's, by its rules and by what flows into it.
    pub fn verdict_of(&self, step: usize) -> Verdict {
        let flows = self.flow_refusals.iter().filter(|refusal| refusal.step == step);
        flows.fold(self.findings[step].verdict, |worst, refusal| worst.max(refusal.verdict))
    }

    pub fn step_verdict(&self) -> Verdict {
        let worst = || self.findings.iter().map(|finding| finding.verdict).max();
        self.flaw.is_none().then(worst).flatten().unwrap_or(Verdict::Unknown)
    }

    pub fn flow_verdict(&self) -> Verdict {
        let worst = || self.flow_refusals.iter().map(|it| it.verdict).max().unwrap_or(Verdict::Satisfied);
        if self.flaw.is_some() { Verdict::Unknown } else { worst() }
    }

    /// Why the plan is refused: a line for each cause, starting with its place. Safe to print.
    pub fn complaints(&self) -> Vec<String> {
        let about = |at: usize, verdict, why: String| {
            let step = &self.plan.steps[at];
            format!("{}:{}: {verdict} {} ({step}): {why}", self.plan.file, step.line, step.label)
        };
        let refused = self.findings.iter().enumerate().filter(|(_, it)| it.verdict != Verdict::Satisfied);
        let steps = refused.map(|(at, finding)| about(at, finding.verdict, finding.grounds()));
        let flows = self.flow_refusals.iter().map(|it| about(it.step, it.verdict, it.why.clone()));
        self.flaw.clone().into_iter().chain(steps).chain(flows).collect()
    }

    /// For each step, what a run may be refused although the step is SATISFIED.
    pub fn caveats(&self, policy: &Effective) -> Vec<Vec<String>> {
        let mut judge = Judge::new(policy);
        let of = |finding: &Finding| match &finding.call {
            Some((subject, call)) if finding.verdict == Verdict::Satisfied => {
                caveats(judge.subject(*subject), call)
            }
            _ => Vec::new(),
        };
        self.findings.iter().map(of).collect()
    }

    /// The graph for Graphviz: steps in their verdicts' colours, and the routes of refused labels in red.
    pub fn dot(&self) -> String {
        let mut dot = String::from("digraph plan {\n  node [shape=box, style=filled];\n");
        for (at, step) in self.plan.steps.iter().enumerate() {
            let verdict = self.verdict_of(at);
            let colour = match verdict {
                Verdict::Satisfied => "palegreen",
                Verdict::Unknown => "khaki",
                Verdict::Unsatisfied => "salmon",
            };
            let text = step.to_string().replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
            let label = &step.label;
            let _ =
                writeln!(dot, "  \"{label}\" [label=\"{label}\\n{text}\\n{verdict}\", fillcolor={colour}];");
        }
        let carrying = HashSet::<_>::from_iter(self.flow_refusals.iter().flat_map(|it| it.route.windows(2)));
        for edge in &self.plan.edges {
            let style = if carrying.contains(&[edge.from, edge.to][..]) { " [color=red]" } else { "" };
            let [from, to] = [edge.from, edge.to].map(|step| &self.plan.steps[step].label);
            let _ = writeln!(dot, "  \"{from}\" -> \"{to}\"{style};");
        }
        dot + "}\n"
    }
}

impl Finding {
    /// The reason and the rule, whichever there are. Safe to print.
    pub fn grounds(&self) -> String {
        let why = Some(self.why.clone()).filter(|why| !why.is_empty());
        Vec::from_iter(why.into_iter().chain(self.rule.as_ref().map(cite))).join("; ")
    }
}
