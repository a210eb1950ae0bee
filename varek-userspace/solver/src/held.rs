//! Telling a held plan's refusals from the policy's.

use std::sync::Arc;

use varek_policy::{Layers, Question, Role, Verdict};

use crate::Solver;

impl Solver {
    /// Of a refused question: whether it is SATISFIED, or would be asked about, but for the plan's layer.
    pub fn is_outside_plan(&self, question: &Question) -> bool {
        let Some((_, others)) = self.layers().0.split_last().filter(|(last, _)| last.role == Role::Plan)
        else {
            return false;
        };
        let unheld = self.unheld.get_or_init(|| Box::new(Self::new(Arc::new(Layers(others.to_vec())))));
        let ruling = unheld.decide(question);
        ruling.verdict == Verdict::Satisfied || (ruling.asks() && !self.decide(question).asks())
    }
}
