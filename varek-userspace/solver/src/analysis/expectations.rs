//! A policy's `expect` lines.

use varek_policy::{Expectation, Verb, Verdict};

use crate::{Ruling, Solver};

/// An expectation that does not hold, and what was decided instead.
#[derive(Clone, Debug)]
pub struct Unmet<'a> {
    pub expectation: &'a Expectation,
    pub ruling: Ruling,
}

/// The expectations that do not hold, in order. `expect deny` is met by UNKNOWN too, since the call is refused,
/// unless an approval could let it through.
pub fn check_expectations<'a>(solver: &Solver, expectations: &'a [Expectation]) -> Vec<Unmet<'a>> {
    expectations
        .iter()
        .map(|expectation| Unmet { expectation, ruling: solver.probe(&expectation.probe) })
        .filter(|tried| match tried.expectation.verb {
            Verb::Allow => tried.ruling.verdict != Verdict::Satisfied,
            Verb::Deny => tried.ruling.verdict == Verdict::Satisfied || tried.ruling.asks(),
        })
        .collect()
}
