//! What the rules would say of a call once its `ask` rules were answered with yes.

use std::sync::Arc;

use varek_policy::{Kind, Verdict};

use crate::{Ruling, Solver};

impl Ruling {
    /// Whether `ask` rules, and nothing else, keep the call from being SATISFIED.
    pub fn asks(&self) -> bool {
        self.verdict == Verdict::Unknown && self.rule.is_some()
    }
}

impl Solver {
    /// The solver of [`varek_policy::Layers::approved`], unless there is no `ask` rule.
    pub fn approved(&self) -> Option<&Self> {
        let make =
            || self.layers().asks().next().map(|_| Box::new(Self::new(Arc::new(self.layers().approved()))));
        self.approved.get_or_init(make).as_deref()
    }

    /// Only then are renames sure to reach the mediator.
    pub fn asks_about_paths(&self) -> bool {
        self.approved().is_some() && self.layers().asks().any(|rule| rule.kind == Kind::Path)
    }
}
