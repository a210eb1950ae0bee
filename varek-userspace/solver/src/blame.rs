//! Which rule made an automaton explode.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::rc::Rc;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use varek_policy::RuleId;

use crate::residual::Positions;

const SAMPLED_POSITIONS: usize = 1_000_000;
const SUSPECTS: usize = 16;

/// The rule without whose positions the most states would be one, if that is at least a tenth of them.
pub fn blame(residuals: &[Rc<[u32]>], positions: &Positions) -> Option<RuleId> {
    let mut held = 0;
    let within_budget = residuals.iter().take_while(|residual| {
        held += residual.len();
        held < SAMPLED_POSITIONS
    });
    let sample = &residuals[..within_budget.count()];

    // The suspects are the rules whose positions come and go most.
    let mut counts = FxHashMap::<u32, usize>::default();
    sample.iter().flat_map(|residual| residual.iter()).for_each(|&at| *counts.entry(at).or_default() += 1);
    let mut scores = FxHashMap::<RuleId, usize>::default();
    for (at, count) in counts {
        *scores.entry(positions.owner(at)).or_default() += count.min(sample.len().saturating_sub(count));
    }
    let mut suspects = Vec::from_iter(scores);
    suspects.sort_unstable_by_key(|&(id, score)| (Reverse(score), id));

    let states_without = |id| {
        let hash = |residual: &Rc<[u32]>| {
            let others = residual.iter().filter(|&&at| positions.owner(at) != id);
            others.fold(0u64, |hash, at| FxBuildHasher.hash_one((hash, at)))
        };
        sample.iter().map(hash).collect::<FxHashSet<_>>().len()
    };
    let (states, id) = suspects.iter().take(SUSPECTS).map(|&(id, _)| (states_without(id), id)).min()?;
    (states * 10 <= sample.len() * 9).then_some(id)
}
