//! Uniting plans.

use std::collections::HashMap;

use varek_policy::Error;

use super::Draft;
use crate::Plan;

/// A step that an earlier plan has too is kept once, with the edges of both, so that no flow is lost.
pub fn merge(plans: &[Plan]) -> Result<Draft, Error> {
    let mut draft = Draft::new(false);
    for plan in plans {
        if let Some(flaw) = plan.flaw() {
            return Err(Error::Refused(flaw));
        }
        draft.note(&format!("from {}", plan.file));
        // Within one plan, like steps that have edges may stand at different places in a flow, so they stay apart.
        let mut repeats = HashMap::<_, usize>::new();
        let mut labels = Vec::new();
        for (at, step) in plan.steps.iter().enumerate() {
            let mut repeat = 0;
            if plan.edges.iter().any(|edge| edge.from == at || edge.to == at) {
                let seen = repeats.entry(step.essence()).or_default();
                repeat = std::mem::replace(seen, *seen + 1);
            }
            let label = draft.step_as(&step.label, step, format!("{} {repeat}", step.essence()));
            let unwritable =
                || Error::Refused(format!("{}:{}: this target is not visible text", plan.file, step.line));
            labels.push(label.ok_or_else(unwritable)?);
        }
        plan.edges.iter().for_each(|edge| draft.edge(labels[edge.from].clone(), labels[edge.to].clone()));
    }
    Ok(draft)
}
