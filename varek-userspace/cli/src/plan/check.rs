//! `varek plan check`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::{Value, json};
use varek_evidence::to_json;
use varek_plan::{FlowPolicy, Plan, Review};
use varek_policy::{Verdict, printable};

use crate::policy::Selection;
use crate::{print, say, status_of};

/// Of each step's; `--json` has them all.
const CAVEATS_SHOWN: usize = 20;

#[derive(clap::Args)]
pub struct Args {
    /// The plan
    file: PathBuf,
    #[command(flatten)]
    selection: Selection,
    /// Also follow this flow policy's labels; nothing is counted
    #[arg(long, value_name = "FILE")]
    flow_policy: Option<PathBuf>,
    /// Print the graph for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

impl Args {
    pub fn execute(self) -> anyhow::Result<ExitCode> {
        let plan = Plan::read(&self.file)?;
        let flow = self.flow_policy.as_deref().map(FlowPolicy::read).transpose()?;
        for objection in flow.iter().flat_map(|flow| [flow.check_trust().err(), flow.progress_safety().err()])
        {
            objection.into_iter().for_each(|why| say(format_args!("this cannot gate a run: {why}")));
        }
        let policy = self.selection.load()?;
        let review = Review::new(plan, &policy, flow.as_ref());
        review.flaw.iter().for_each(say);
        print(&match (self.dot, self.json) {
            (true, _) => review.dot(),
            (_, true) => to_json(&as_json(&review, &review.caveats(&policy))) + "\n",
            _ => report(&review, &review.caveats(&policy)),
        })?;
        Ok(status_of(review.verdict() == Verdict::Satisfied))
    }
}

fn report(review: &Review, caveats: &[Vec<String>]) -> String {
    let (plan, mut text) = (&review.plan, String::new());
    for (at, (step, finding)) in plan.steps.iter().zip(&review.findings).enumerate() {
        let flows = review.flow_refusals.iter().filter(|refusal| refusal.step == at);
        text += &format!("{:<11} {}: {step}\n", review.verdict_of(at), step.label);
        let more = caveats[at].len().saturating_sub(CAVEATS_SHOWN);
        let details = [finding.grounds()]
            .into_iter()
            .chain(flows.map(|refusal| format!("flow: {}", refusal.why)))
            .chain(caveats[at].iter().take(CAVEATS_SHOWN).map(|caveat| format!("note: {caveat}")))
            .chain((more > 0).then(|| format!("note: and {more} more, which --json lists")));
        details.for_each(|detail| text += &format!("{:<13} {detail}\n", ""));
    }
    let (verdict, steps, edges) = (review.verdict(), plan.steps.len(), plan.edges.len());
    text + &format!("the plan is {verdict} (steps: {steps}, edges: {edges})\n")
}

fn as_json(review: &Review, caveats: &[Vec<String>]) -> Value {
    let plan = &review.plan;
    let steps = plan.steps.iter().zip(&review.findings).enumerate().map(|(at, (step, finding))| {
        let flows = review.flow_refusals.iter().filter(|refusal| refusal.step == at).map(|refusal| {
            let route = Vec::from_iter(refusal.route.iter().map(|&step| &plan.steps[step].label));
            json!({ "verdict": refusal.verdict.to_string(), "route": route, "why": refusal.why })
        });
        json!({
            "label": step.label, "line": step.line, "kind": step.kind, "target": printable(&step.target),
            "verdict": review.verdict_of(at).to_string(), "rule": finding.rule, "why": finding.why,
            "flow": flows.collect::<Vec<_>>(), "notes": caveats[at],
        })
    });
    json!({
        "plan": plan.file, "plan_sha256": plan.sha256, "signature": plan.signature(), "why": review.flaw,
        "verdict": review.verdict().to_string(), "steps": steps.collect::<Vec<_>>(),
    })
}
