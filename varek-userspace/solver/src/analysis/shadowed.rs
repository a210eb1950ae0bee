//! Rules that can never decide a call.

use varek_policy::{Layer, Layers, Role, Rule, Verb};

use super::examples::{Shape, examples};
use crate::glob;
use crate::index::{Index, split_literal_start};
use crate::residual::outcome;
use crate::words::{tested_bits, words};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shadowed {
    /// The rule's index in its layer.
    pub rule: u32,
    /// An earlier rule that takes some or all of its calls. `None` if it matches nothing that a call can name.
    pub by: Option<u32>,
}

/// The rules that are proved never to be the first to hold, in order. One that is too intricate to prove is left out.
pub fn shadowed(layer: &Layer) -> Vec<Shadowed> {
    let layers = Layers(vec![layer.clone()]);
    let index = Index::new(&layers);
    let shadow = |(number, rule): (u32, &Rule)| {
        let Some(text) =
            plain_example(rule).map_or_else(|| escape(rule, [].into_iter()), |text| Some(Some(text)))?
        else {
            return Some(Shadowed { rule: number, by: None });
        };
        let mut rivals = index.matches(&layers, &[rule.kind], &text);
        rivals.retain(|rival| rival.id.index < number && overlaps(rival.rule, rule));
        let by = Some(rivals.first()?.id.index);
        // The rules that match the example are usually all that it takes.
        let covered = escape(rule, rivals.iter().map(|rival| rival.rule)) == Some(None)
            || escape(rule, layer.rules[..number as usize].iter().filter(|earlier| overlaps(earlier, rule)))
                == Some(None);
        covered.then_some(Shadowed { rule: number, by })
    };
    (0..).zip(&layer.rules).filter_map(shadow).collect()
}

/// Spares most rules a search.
fn plain_example(rule: &Rule) -> Option<Vec<u8>> {
    let pattern = rule.patterns.first()?;
    let texts = [&b"x"[..], b""].map(|end| [split_literal_start(pattern).0, end].concat());
    texts.into_iter().find(|text| Shape::of(rule.kind).fits(text) && glob::witness(pattern, text).is_some())
}

/// Whether `earlier` may take some of the rule's calls whatever their arguments.
fn overlaps(earlier: &Rule, rule: &Rule) -> bool {
    let mut own = rule.argv.iter();
    let may_meet = |one, other| {
        let (one, other) = (split_literal_start(one).0, split_literal_start(other).0);
        one.starts_with(other) || other.starts_with(one)
    };
    let tests = [earlier.flags, rule.flags];
    earlier.kind == rule.kind
        && earlier.argv.iter().all(|pattern| own.any(|same| same == pattern))
        && earlier.patterns.iter().any(|one| rule.patterns.iter().any(|other| may_meet(one, other)))
        && (tests.iter().all(|test| test.holds_for_lookup())
            || words(tested_bits(&tests[0]) | tested_bits(&tests[1]))
                .any(|word| tests.iter().all(|test| test.holds_for_open(word))))
}

/// A text for which the rule holds and none of the others does, if there is one. `None` if the search is too big.
fn escape<'a>(rule: &Rule, others: impl Iterator<Item = &'a Rule>) -> Option<Option<Vec<u8>>> {
    let plain = |rule: &Rule, verb| Rule { verb, argv: Vec::new(), ..rule.clone() };
    let rules = others.map(|other| plain(other, Verb::Deny)).chain([plain(rule, Verb::Allow)]).collect();
    let (examples, _) = examples(&Layers(vec![Layer { role: Role::Policy, rules }]), &[rule.kind]).ok()?;
    let mut allowed = examples
        .into_iter()
        .filter(|example| example.label.outcomes[0] & !(outcome::HIDE | outcome::DENY_LAUNCH) != 0);
    Some(allowed.next().map(|example| example.text))
}
