//! Which rule made an automaton explode.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use varek_policy::{Layers, Pattern, Rule, RuleId, Token};

use crate::residual::Positions;

const SAMPLED_POSITIONS: usize = 200_000;

/// Of the rules that can multiply states, the one whose positions come and go most among them.
pub fn blame<'a>(
    residuals: &[Rc<[u32]>],
    positions: &Positions,
    layers: &'a Layers,
) -> Option<(RuleId, &'a Rule)> {
    let held: usize = residuals.iter().map(|residual| residual.len()).sum();
    let sample = residuals.iter().step_by(held / SAMPLED_POSITIONS + 1);
    let states = sample.len();
    let mut counts = FxHashMap::<u32, usize>::default();
    sample.flat_map(|residual| residual.iter()).for_each(|&at| *counts.entry(at).or_default() += 1);
    let mut scores = FxHashMap::<RuleId, usize>::default();
    for (at, count) in counts {
        *scores.entry(positions.owner(at)).or_default() += count.min(states.saturating_sub(count));
    }
    let scored = scores.into_iter().filter_map(|(id, score)| Some((score, id, layers.rule(id)?)));
    let suspects = scored.filter(|(_, _, rule)| rule.patterns.iter().any(multiplies));
    suspects.max_by_key(|&(score, id, _)| (score, id)).map(|(_, id, rule)| (id, rule))
}

/// Whether a match that starts anywhere must be remembered while other rules' matches come and go: across a further
/// wildcard, or across a set as wide as `?`.
fn multiplies(pattern: &Pattern) -> bool {
    let is_run = |token: &Token| !matches!(token, Token::Literal(_) | Token::Set(_));
    let floating: Vec<_> =
        pattern.0.iter().skip_while(|token| !is_run(token)).skip_while(|token| is_run(token)).collect();
    floating.iter().enumerate().any(|(at, token)| match token {
        Token::Literal(_) => false,
        Token::Set(set) => set.0.iter().map(|word| word.count_ones()).sum::<u32>() > 128,
        _ => at + 1 < floating.len(),
    })
}
