//! Finds arguments under which one policy allows a launch that another refuses.
//!
//! Taking arguments away never makes an `argv` rule hold. So if any arguments will do, then so will some that do no
//! more than meet the deciding rules: an allow in each new layer, and a deny in one old layer.

use rustc_hash::FxHashSet;
use varek_policy::{Layers, Pattern, Rule, RuleId, Verb};

use super::examples::{Shape, search};
use crate::residual::{Effect, Positions};
use crate::{Limit, TooBig, glob};

const MAX_TRIES: usize = 200_000;

/// `conditions` are the `argv` rules that bear on the program, in `both`, whose first `old` layers are the old ones.
pub fn find(
    both: &Layers,
    old: usize,
    conditions: &[(RuleId, &Rule)],
    program: &[u8],
    widens: impl Fn(&[Vec<u8>]) -> bool,
) -> Result<Option<Vec<Vec<u8>>>, TooBig> {
    let arguments = distinct_arguments(both, conditions)?;
    let too_big = || TooBig::new(Limit::Work, conditions.first().copied());
    let deciding = |layers: std::ops::Range<usize>, verb| {
        let rules =
            conditions.iter().filter(|(id, rule)| layers.contains(&(id.layer as usize)) && rule.verb == verb);
        [&[][..]].into_iter().chain(rules.map(|(_, rule)| rule.argv.as_slice())).collect::<Vec<_>>()
    };
    let mut choices = vec![deciding(0..old, Verb::Deny)];
    choices.extend((old..both.0.len()).map(|layer| deciding(layer..layer + 1, Verb::Allow)));
    let count = choices.iter().fold(1, |count: usize, rules| count.saturating_mul(rules.len()));
    let mut tries = 0;
    for mut choice in 0..count {
        let mut pick = |count: usize| {
            let picked = choice % count;
            choice /= count;
            picked
        };
        let unmet: Vec<&[Pattern]> = choices.iter().map(|rules| rules[pick(rules.len())]).collect();
        let mut pending = vec![(vec![program.to_vec()], unmet)];
        while let Some((argv, unmet)) = pending.pop() {
            tries += 1;
            if tries > MAX_TRIES {
                return Err(too_big());
            }
            if unmet.iter().all(|patterns| patterns.is_empty()) && widens(&argv) {
                return Ok(Some(argv));
            }
            for argument in arguments.iter().rev() {
                let left: Vec<_> = unmet.iter().map(|patterns| after(patterns, argument)).collect();
                if left != unmet {
                    pending.push(([&argv, std::slice::from_ref(argument)].concat(), left));
                }
            }
        }
    }
    Ok(None)
}

fn after<'a>(patterns: &'a [Pattern], argument: &[u8]) -> &'a [Pattern] {
    match patterns {
        [first, rest @ ..] if glob::witness(first, argument).is_some() => rest,
        _ => patterns,
    }
}

/// An argument for each set of the patterns that one argument can match.
fn distinct_arguments(both: &Layers, conditions: &[(RuleId, &Rule)]) -> Result<Vec<Vec<u8>>, TooBig> {
    let (mut positions, mut seen, mut start) = (Positions::new(), FxHashSet::default(), Vec::new());
    for &(id, rule) in conditions {
        for pattern in rule.argv.iter().filter(|pattern| seen.insert(*pattern)) {
            let end = positions.end(Effect::of(id, rule, None));
            start.push(positions.pattern(pattern, end, id));
        }
    }
    Ok(search(&positions, start, Shape::Argument, both)?.into_iter().map(|example| example.text).collect())
}
