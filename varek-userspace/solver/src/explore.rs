//! The subset construction: every residual that some text reaches, within a budget.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use varek_policy::{Kind, Layers, Pattern, Rule, RuleId, Token};

use crate::blame::blame;
use crate::bytes::Bytes;
use crate::index::rules;
use crate::residual::{Positions, Scratch};
use crate::too_big::MAX_STATES;
use crate::{Limit, TooBig};

/// Edges tried, a few nanoseconds each.
const MAX_WORK: usize = 250_000_000;
/// Four-byte words of residuals and transitions together.
const MAX_WORDS: usize = 50_000_000;
const MAX_PATTERN_EDGES: usize = 4_000_000;

pub const PATH_KINDS: &[Kind] = &[Kind::Path, Kind::Exec, Kind::Unix];
pub const ADDRESS_KINDS: &[Kind] = &[Kind::Address, Kind::Listen];

/// A deterministic automaton whose first states are the starts.
pub struct Automaton {
    pub residuals: Vec<Rc<[u32]>>,
    /// For each state after the starts, a state and byte that lead to it by a shortest text.
    pub parents: Vec<(u32, u8)>,
    pub byte_class: [u8; 256],
    pub width: usize,
    /// A row of `width` successors for each state.
    pub next: Vec<u32>,
}

impl Automaton {
    pub fn explore(positions: &Positions, starts: &[Vec<u32>], layers: &Layers) -> Result<Self, TooBig> {
        let lowest = positions.representatives();
        let alphabet = Bytes::from_iter(lowest);
        let byte_class = lowest.map(|byte| alphabet.take_while(|&lower| lower < byte).count() as u8);
        let width = alphabet.count();
        let residuals: Vec<Rc<[u32]>> = starts.iter().map(|start| start.as_slice().into()).collect();
        let mut known: FxHashMap<Rc<[u32]>, u32> = residuals.iter().cloned().zip(0..).collect();
        let mut this = Self { residuals, parents: Vec::new(), byte_class, width, next: Vec::new() };
        let (mut scratch, mut held) = (Scratch::default(), 0);
        let mut state = 0;
        while let Some(residual) = this.residuals.get(state).cloned() {
            this.next.resize((state + 1) * width, 0);
            positions.successors(&residual, alphabet, &mut scratch, |part, after| {
                let target = known.get(after).copied().unwrap_or_else(|| {
                    let (target, after) = (this.residuals.len() as u32, Rc::<[u32]>::from(after));
                    held += after.len();
                    known.insert(after.clone(), target);
                    this.residuals.push(after);
                    this.parents.extend(part.lowest().map(|byte| (state as u32, byte)));
                    target
                });
                let row = &mut this.next[state * width..];
                part.for_each(|byte| row[usize::from(byte_class[usize::from(byte)])] = target);
            });
            state += 1;
            if this.residuals.len() > MAX_STATES {
                return Err(this.too_big(Limit::States, positions, layers));
            }
            if scratch.work > MAX_WORK || held + this.next.len() > MAX_WORDS {
                return Err(this.too_big(Limit::Work, positions, layers));
            }
        }
        Ok(this)
    }

    pub fn row(&self, state: u32) -> &[u32] {
        &self.next[state as usize * self.width..][..self.width]
    }

    pub fn too_big(&self, limit: Limit, positions: &Positions, layers: &Layers) -> TooBig {
        TooBig::new(limit, blame(&self.residuals, positions, layers))
    }
}

/// The patterns of the rules of these kinds, in order.
pub fn patterns<'a>(
    layers: &'a Layers,
    kinds: &'a [Kind],
) -> impl Iterator<Item = (RuleId, &'a Rule, &'a Pattern)> {
    rules(layers)
        .filter(|(_, rule)| kinds.contains(&rule.kind))
        .flat_map(|(id, rule)| rule.patterns.iter().map(move |pattern| (id, rule, pattern)))
}

/// Refuses rules whose positions alone would be too many. A wildcard copies the edges of those that follow it.
pub fn check_size(layers: &Layers) -> Result<(), TooBig> {
    let size = |pattern: &Pattern| {
        let (mut size, mut wildcards) = (0, 0);
        for token in &pattern.0 {
            wildcards = if matches!(token, Token::Literal(_) | Token::Set(_)) { 0 } else { wildcards + 1 };
            size += if let Token::Literal(bytes) = token { bytes.len() } else { 1 + 2 * wildcards };
        }
        size
    };
    let size: usize = rules(layers).flat_map(|(_, rule)| &rule.patterns).map(size).sum();
    if size > MAX_PATTERN_EDGES { Err(TooBig::new(Limit::Work, None)) } else { Ok(()) }
}
