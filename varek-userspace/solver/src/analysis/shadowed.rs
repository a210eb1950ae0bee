//! Rules that can never decide a call.

use std::collections::BTreeSet;

use varek_policy::{Kind, Layer, Layers, Role, Rule, Verb};

use super::examples::{Shape, examples, requests};
use crate::index::{Index, split_literal_start};
use crate::residual::outcome;
use crate::words::{tested_bits, words};
use crate::{TooBig, glob};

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
    // Each text that escapes the known rivals either brings in more of them, or shows that the rule is live.
    let shadow = |(number, rule): (u32, &Rule)| {
        let mut rivals = BTreeSet::new();
        let mut example = plain_example(rule);
        loop {
            let others = rivals.iter().map(|&rival| &layer.rules[rival as usize]);
            let Some(text) =
                example.take().map_or_else(|| escape(rule, others), |text| Ok(Some(text))).ok()?
            else {
                return Some(Shadowed { rule: number, by: rivals.first().copied() });
            };
            let known = rivals.len();
            let matches = index.matches(&layers, &[rule.kind], &text);
            let earlier =
                matches.iter().filter(|rival| rival.id.index < number && overlaps(rival.rule, rule));
            rivals.extend(earlier.map(|rival| rival.id.index));
            if rivals.len() == known {
                return None;
            }
        }
    };
    // A rule without patterns is another subject's.
    (0..).zip(&layer.rules).filter(|(_, rule)| !rule.patterns.is_empty()).filter_map(shadow).collect()
}

/// Spares most rules a search.
fn plain_example(rule: &Rule) -> Option<Vec<u8>> {
    let pattern = rule.patterns.first()?;
    let texts = [&b"x"[..], b""].map(|end| [split_literal_start(pattern).0, end].concat());
    texts.into_iter().find(|text| Shape::of(rule.kind).fits(text) && glob::witness(pattern, text).is_some())
}

/// Whether `earlier`, on a text that both match, takes some of the rule's calls whatever their arguments.
fn overlaps(earlier: &Rule, rule: &Rule) -> bool {
    let mut own = rule.argv.iter();
    let tests = [earlier.flags, rule.flags];
    earlier.argv.iter().all(|pattern| own.any(|same| same == pattern))
        && (tests.iter().all(|test| test.holds_for_lookup())
            || words(tested_bits(&tests[0]) | tested_bits(&tests[1]))
                .any(|word| tests.iter().all(|test| test.holds_for_open(word))))
}

/// A text for which the rule holds and none of the others does, if there is one.
fn escape<'a>(rule: &Rule, others: impl Iterator<Item = &'a Rule>) -> Result<Option<Vec<u8>>, TooBig> {
    let plain = |rule: &Rule, verb| Rule { verb, argv: Vec::new(), ..rule.clone() };
    let rules = others.map(|other| plain(other, Verb::Deny)).chain([plain(rule, Verb::Allow)]).collect();
    let layers = Layers(vec![Layer { role: Role::Policy, rules }]);
    let examples =
        if rule.kind == Kind::Request { requests(&layers)? } else { examples(&layers, &[rule.kind])?.0 };
    let mut allowed = examples
        .into_iter()
        .filter(|example| example.label.outcomes[0] & !(outcome::HIDE | outcome::DENY_LAUNCH) != 0);
    Ok(allowed.next().map(|example| example.text))
}
