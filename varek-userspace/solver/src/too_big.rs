//! The limits of a table.

use std::fmt;

use varek_common::table::{MAX_FLAG_BITS, MAX_FLAG_CLASSES};
use varek_policy::{Origin, Rule, RuleId, printable};

/// Before minimising.
pub const MAX_STATES: usize = 250_000;

/// The rules need more than the solver will spend on them.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct TooBig {
    pub limit: Limit,
    /// The rule most to blame, unless it is their sheer number.
    pub rule: Option<RuleId>,
    origin: Option<Box<Origin>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    States,
    /// Time or memory.
    Work,
    FlagBits,
    FlagClasses,
}

impl TooBig {
    pub(crate) fn new(limit: Limit, blamed: Option<(RuleId, &Rule)>) -> Self {
        let (rule, origin) = blamed.map(|(id, rule)| (id, Box::new(rule.origin.clone()))).unzip();
        Self { limit, rule, origin }
    }
}

impl fmt::Display for TooBig {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.limit {
            Limit::States => write!(out, "the rules need more than {MAX_STATES} automaton states"),
            Limit::Work => write!(out, "the rules take too much time or memory to compile"),
            Limit::FlagBits => write!(out, "the rules test more than {MAX_FLAG_BITS} different open flags"),
            Limit::FlagClasses => {
                write!(out, "the rules tell apart more than {MAX_FLAG_CLASSES} kinds of open")
            }
        }?;
        match self.origin.as_deref() {
            Some(Origin { file, line, text, .. }) => {
                write!(
                    out,
                    "; simplify `{}` ({}:{line}) and rules like it",
                    printable(text.as_bytes()),
                    printable(file.as_bytes())
                )
            }
            None => write!(out, "; use fewer rules, above all of those that can match at any depth"),
        }
    }
}
