//! Flow policies: labels that travel along a plan's edges.

mod matching;
mod read;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use varek_policy::{Error, Verdict};

use crate::{Plan, Step};
use matching::Match;

/// A set of labels, a bit for each id.
type Labels = u128;

#[derive(Clone, Debug, Default)]
pub struct FlowPolicy {
    file: String,
    /// Of the file's bytes, in hex.
    pub sha256: String,
    labels: BTreeMap<u32, String>,
    sticky: Labels,
    is_strict: bool,
    trusts_fields: bool,
    /// Its line.
    first_field_match: Option<u32>,
    rules: Vec<Rule>,
    refusal_budget: Option<u32>,
    session_budget: Option<u32>,
    /// Each with its line.
    on_exhaustion: Option<(Disposition, u32)>,
    on_unknown: Option<(Disposition, u32)>,
}

#[derive(Clone, Debug, Default)]
struct Rule {
    kind: String,
    line: u32,
    matches: Vec<Match>,
    origin: Labels,
    deny_in: Labels,
    unknown_in: Labels,
    permit_in: Labels,
    declassify: Labels,
}

/// How a planner's tries end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Disposition {
    #[default]
    Deny,
    /// The caller runs this action.
    Terminal(String),
}

/// The breaker's settings, from a policy that is progress-safe.
#[derive(Clone, Debug)]
pub struct Budgets {
    pub graph: u32,
    pub session: u32,
    pub on_exhaustion: Disposition,
    pub on_unknown: Disposition,
}

#[derive(Clone, Debug)]
pub struct FlowRefusal {
    pub step: usize,
    pub verdict: Verdict,
    /// The steps by which the label came, from its origin to this one. Empty if no label is the cause.
    pub route: Vec<usize>,
    /// Safe to print.
    pub why: String,
}

impl FlowPolicy {
    pub(crate) fn matches_field(&self, key: &str) -> bool {
        self.rules.iter().flat_map(|rule| &rule.matches).any(|it| it.key == key)
    }

    /// The error says which value is ambiguous.
    fn rule_for(&self, step: &Step) -> Result<Option<&Rule>, String> {
        let target = step.canonical_target();
        for rule in self.rules.iter().filter(|rule| rule.kind == step.kind) {
            let holds = |all, it: &Match| Ok::<_, String>(it.holds(step, &target)? && all);
            if rule.matches.iter().try_fold(true, holds)? {
                return Ok(Some(rule));
            }
        }
        Ok(None)
    }

    /// In the order of the steps. Those in or behind a cycle are not looked at.
    pub fn refusals(&self, plan: &Plan) -> Vec<FlowRefusal> {
        let (before, silent) = (plan.predecessors(), Rule::default());
        let (mut origins, mut out) = (vec![0; plan.steps.len()], vec![0; plan.steps.len()]);
        let mut refusals = Vec::new();
        for step in plan.order() {
            let mut refuse = |verdict, route, why| refusals.push(FlowRefusal { step, verdict, route, why });
            let found = self.rule_for(&plan.steps[step]);
            match &found {
                Err(why) => refuse(Verdict::Unknown, Vec::new(), why.clone()),
                Ok(None) if self.is_strict => refuse(
                    Verdict::Unknown,
                    Vec::new(),
                    format!("{} is strict and has no rule for it", self.file),
                ),
                Ok(_) => {}
            }
            let rule = found.ok().flatten().unwrap_or(&silent);
            let arriving = before[step].iter().fold(0, |labels: Labels, &earlier| labels | out[earlier]);
            for (id, name) in self.labels.iter().filter(|&(id, _)| arriving >> id & 1 == 1) {
                let (bit, place) = (1 << id, format!("{}:{}", self.file, rule.line));
                let (verdict, cause) = if rule.deny_in & bit != 0 {
                    (Verdict::Unsatisfied, format!("the rule at {place} has `deny_in {name}`"))
                } else if rule.unknown_in & bit != 0 {
                    (Verdict::Unknown, format!("the rule at {place} has `unknown_in {name}`"))
                } else if self.sticky & !rule.permit_in & bit != 0 {
                    (Verdict::Unknown, format!("it is sticky, so the step's rule needs `permit_in {name}`"))
                } else {
                    continue;
                };
                let route = route(step, &before, |it| out[it] & bit != 0, |it| origins[it] & bit != 0);
                let why = format!("{name} reaches it by {}, and {cause}", plan.route(route.clone()));
                refuse(verdict, route, why);
            }
            origins[step] = rule.origin;
            out[step] = arriving & !rule.declassify | rule.origin;
        }
        refusals.sort_by_key(|refusal| refusal.step);
        refusals
    }

    /// Shows that refusals end by themselves: they are counted, and what follows the last one cannot be refused.
    pub fn progress_safety(&self) -> Result<Budgets, Error> {
        let unsafe_at = |line, why| Error::Text(format!("{}:{line}: not progress-safe: {why}", self.file));
        let budget = |value: Option<u32>, name| {
            value.ok_or_else(|| unsafe_at(1, format!("a planner could resubmit for ever; add `{name} N`")))
        };
        let graph = budget(self.refusal_budget, "refusal_budget")?;
        let session = budget(self.session_budget, "session_refusal_budget")?;
        for (disposition, line) in self.on_exhaustion.iter().chain(&self.on_unknown) {
            let Disposition::Terminal(action) = disposition else { continue };
            let mut rules = self.rules.iter().filter(|rule| rule.kind == *action).peekable();
            let alone = Plan { steps: vec![Step::new(action, "")], ..Plan::default() };
            if rules.peek().is_none() {
                return Err(unsafe_at(
                    *line,
                    format!("the terminal action has no rule; add `rule {action}`"),
                ));
            } else if let Some(rule) = rules.find(|rule| (rule.deny_in | rule.unknown_in) & self.sticky != 0)
            {
                return Err(unsafe_at(
                    rule.line,
                    format!("a sticky label could stop the terminal action {action}"),
                ));
            } else if let Some(refusal) = self.refusals(&alone).pop() {
                return Err(unsafe_at(*line, format!("{action} is refused on its own: {}", refusal.why)));
            }
        }
        let [on_exhaustion, on_unknown] =
            [&self.on_exhaustion, &self.on_unknown].map(|it| it.clone().unwrap_or_default().0);
        Ok(Budgets { graph, session, on_exhaustion, on_unknown })
    }
}

/// A shortest way to `end` from a step that gives the label, through steps that pass it on.
fn route(
    end: usize,
    before: &[BTreeSet<usize>],
    passes_on: impl Fn(usize) -> bool,
    gives: impl Fn(usize) -> bool,
) -> Vec<usize> {
    let (mut next, mut queue) = (vec![None; before.len()], VecDeque::from([end]));
    while let Some(step) = queue.pop_front() {
        if step != end && gives(step) {
            return std::iter::successors(Some(step), |&step| next[step]).collect();
        }
        for &earlier in &before[step] {
            if next[earlier].is_none() && passes_on(earlier) {
                next[earlier] = Some(step);
                queue.push_back(earlier);
            }
        }
    }
    Vec::new()
}
