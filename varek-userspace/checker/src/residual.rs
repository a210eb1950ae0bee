//! What remains of the rules after some text has been read.
//!
//! A *position* is the rest of a pattern with its rule's effect. A *residual* lists the live positions in rule order,
//! and so fixes what every layer says of every continuation of the text.

use std::ops::Range;

use rustc_hash::FxHashMap;
use varek_policy::{ByteSet, Kind, Pattern, Rule, Token, Verb};

use crate::Rejected;
use crate::words::{holds_for_lookup, holds_for_open};

/// A layer's *outcome* for a text has a bit for each flag class that it allows, then these.
pub const LOOKUP: u32 = 1 << 24;
pub const HIDE: u32 = 1 << 25;
pub const ALLOW_LAUNCH: u32 = 1 << 26;
pub const DENY_LAUNCH: u32 = 1 << 27;
pub const CONNECT: u32 = 1 << 29;
pub const LISTEN: u32 = 1 << 30;

pub const PATH_KINDS: &[Kind] = &[Kind::Path, Kind::Exec, Kind::Unix];

const MAX_EDGES: usize = 16_000_000;

/// A matching rule gives the `decides` bits of its layer's outcome this `value`, unless an earlier one decided them.
#[derive(Clone, Copy)]
pub struct Effect {
    /// Equal for rules of one layer that differ only in their patterns.
    pub id: u32,
    pub layer: u32,
    pub decides: u32,
    pub value: u32,
    /// The text alone does not say whether the rule holds.
    pub conditional: bool,
}

struct Position {
    effect: Effect,
    /// It matches the empty text.
    accepts: bool,
    /// It matches every text.
    certain: bool,
    edges: Range<usize>,
}

const SLASH: u32 = b'/' as u32;
const NOT_SLASH: u32 = 256;
const EVERY: u32 = 257;

#[derive(Default)]
pub struct Positions {
    positions: Vec<Position>,
    /// A set of bytes, and the position that they lead to.
    edges: Vec<(u32, u32)>,
    /// Each byte alone, then `NOT_SLASH`, `EVERY` and the patterns' own.
    sets: Vec<ByteSet>,
    known_sets: FxHashMap<ByteSet, u32>,
    known_positions: FxHashMap<(Op, u32), u32>,
    known_choices: FxHashMap<Vec<u32>, u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Op {
    One(u32),
    Name,
    Any,
    Folders,
}

impl Positions {
    pub fn new() -> Self {
        let mut sets: Vec<_> = (0..=u8::MAX).map(|byte| ByteSet::from_iter([byte])).collect();
        sets.extend([ByteSet(sets[SLASH as usize].0.map(|word| !word)), ByteSet([u64::MAX; 4])]);
        let known_sets = sets.iter().copied().zip(0..).collect();
        Self { sets, known_sets, ..Self::default() }
    }

    /// Adds those of the patterns, given in order with layer and rule, that are of these kinds, and returns their
    /// residual before any text. `classes` has a word of each flag class, with the class's bit. Without it every rule
    /// counts as conditional.
    pub fn start(
        &mut self,
        all: &[(usize, &Rule, &Pattern)],
        kinds: &[Kind],
        classes: Option<&[(u32, u32)]>,
    ) -> Result<Vec<u32>, Rejected> {
        let (mut ends, mut patterns) = (FxHashMap::default(), Vec::new());
        for of_layer in all.chunk_by(|a, b| a.0 == b.0) {
            // Rules of different kinds decide different bits, so only the order within a kind matters.
            for kind in kinds {
                for &(layer, rule, pattern) in of_layer.iter().filter(|(_, rule, _)| rule.kind == *kind) {
                    let key = (layer, rule.kind, rule.verb, rule.flags, &rule.argv);
                    let end = *ends.entry(key).or_insert_with(|| self.end(layer as u32, rule, classes));
                    patterns.push((end, self.ops(pattern)));
                }
            }
        }
        let runs = patterns.chunk_by_mut(|a, b| a.0 == b.0);
        let mut residual = runs.map(|run| self.tree(run)).collect::<Result<_, _>>()?;
        self.simplify(&mut residual);
        Ok(residual)
    }

    /// The position that matches only the empty text.
    fn end(&mut self, layer: u32, rule: &Rule, classes: Option<&[(u32, u32)]>) -> u32 {
        let held = classes.unwrap_or_default().iter().filter(|(word, _)| holds_for_open(&rule.flags, *word));
        let opens = held.fold(0, |opens, (_, bit)| opens | bit);
        let (decides, allowed, denied) = match rule.kind {
            Kind::Path if classes.is_none() => (LOOKUP, 0, 0),
            Kind::Path if rule.flags.lookup => (LOOKUP | HIDE, LOOKUP, HIDE),
            Kind::Path if holds_for_lookup(&rule.flags) => (opens | LOOKUP | HIDE, opens | LOOKUP, 0),
            Kind::Path => (opens, opens, 0),
            Kind::Exec => (ALLOW_LAUNCH | DENY_LAUNCH, ALLOW_LAUNCH, DENY_LAUNCH),
            Kind::Unix | Kind::Address => (CONNECT, CONNECT, 0),
            Kind::Listen => (LISTEN, LISTEN, 0),
            Kind::Name | Kind::Request | Kind::Mcp | Kind::Credential => (0, 0, 0),
        };
        let value = if rule.verb == Verb::Allow { allowed } else { denied };
        let conditional = classes.is_none() || (rule.kind == Kind::Exec && !rule.argv.is_empty());
        let id = self.positions.len() as u32;
        let effect = Effect { id, layer, decides, value, conditional };
        self.positions.push(Position { effect, accepts: true, certain: false, edges: 0..0 });
        id
    }

    fn ops(&mut self, pattern: &Pattern) -> Vec<Op> {
        let mut ops = Vec::new();
        for token in &pattern.0 {
            match token {
                Token::Literal(bytes) => ops.extend(bytes.iter().map(|&byte| Op::One(byte.into()))),
                Token::Set(set) => ops.push(Op::One(*self.known_sets.entry(*set).or_insert_with(|| {
                    self.sets.push(*set);
                    self.sets.len() as u32 - 1
                }))),
                Token::Name => ops.push(Op::Name),
                Token::Any => ops.push(Op::Any),
                Token::Folders => ops.push(Op::Folders),
            }
        }
        ops
    }

    /// One position for neighbouring patterns with one end: a tree, in which they share their common starts.
    fn tree(&mut self, patterns: &mut [(u32, Vec<Op>)]) -> Result<u32, Rejected> {
        patterns.sort_unstable();
        // The patterns so far are these branches, each after so many ops of the current pattern.
        let mut branches: Vec<(usize, u32)> = Vec::new();
        for (index, (end, ops)) in patterns.iter().enumerate() {
            let next = patterns.get(index + 1).map_or(&[][..], |next| &next.1);
            let shared = ops.iter().zip(next).take_while(|(a, b)| a == b).count();
            branches.push((ops.len(), *end));
            for depth in (shared..ops.len()).rev() {
                let deeper = branches.partition_point(|branch| branch.0 <= depth);
                let after = self.either(&branches[deeper..])?;
                branches.truncate(deeper);
                branches.push((depth, self.before(ops[depth], after)?));
            }
        }
        self.either(&branches)
    }

    fn either(&mut self, branches: &[(usize, u32)]) -> Result<u32, Rejected> {
        if let [(_, only)] = *branches {
            return Ok(only);
        }
        let choices: Vec<_> = branches.iter().map(|branch| branch.1).collect();
        if !self.known_choices.contains_key(&choices) {
            let this = self.push(self.positions[choices[0] as usize].effect, &[], choices.iter().copied())?;
            self.known_choices.insert(choices.clone(), this);
        }
        Ok(self.known_choices[&choices])
    }

    fn before(&mut self, op: Op, next: u32) -> Result<u32, Rejected> {
        let this = self.positions.len() as u32;
        let known = *self.known_positions.entry((op, next)).or_insert(this);
        if known != this {
            return Ok(known);
        }
        let effect = self.positions[next as usize].effect;
        // The position after that of `Folders` is inside a folder's name, which must reach its slash.
        let in_folders = [(SLASH, this), (NOT_SLASH, this + 1)];
        match op {
            Op::One(set) => self.push(effect, &[(set, next)], []),
            Op::Name => self.push(effect, &[(NOT_SLASH, this)], [next]),
            Op::Any => self.push(effect, &[(EVERY, this)], [next]),
            Op::Folders => {
                self.push(effect, &in_folders, [next]).and_then(|_| self.push(effect, &in_folders, []))
            }
        }?;
        Ok(this)
    }

    /// Adds a position that has these edges, and also matches all that the `others` do.
    fn push(
        &mut self,
        effect: Effect,
        edges: &[(u32, u32)],
        others: impl IntoIterator<Item = u32>,
    ) -> Result<u32, Rejected> {
        let (this, first) = (self.positions.len() as u32, self.edges.len());
        let (mut accepts, mut certain) = (false, false);
        self.edges.extend(edges);
        for other in others.into_iter().map(|at| &self.positions[at as usize]) {
            if self.edges.len() > MAX_EDGES {
                break;
            }
            self.edges.extend_from_within(other.edges.clone());
            (accepts, certain) = (accepts || other.accepts, certain || other.certain);
        }
        certain |= accepts && edges == [(EVERY, this)];
        self.positions.push(Position { effect, accepts, certain, edges: first..self.edges.len() });
        if self.edges.len() > MAX_EDGES { Err(Rejected::TooBig) } else { Ok(this) }
    }

    /// The effects of the positions that match here, in order.
    pub fn matching<'a>(&'a self, residual: &'a [u32]) -> impl Iterator<Item = &'a Effect> {
        let positions = residual.iter().map(|&at| &self.positions[at as usize]);
        positions.filter(|position| position.accepts).map(|position| &position.effect)
    }

    pub fn walk(&self, start: &[u32], text: &[u8]) -> Vec<u32> {
        let (mut residual, mut after) = (start.to_vec(), Vec::new());
        for &byte in text {
            self.step(&residual, byte, &mut after, &mut 0);
            std::mem::swap(&mut residual, &mut after);
        }
        residual
    }

    /// Sets `after` to the residual after one byte, and returns bytes that all lead to it, that one among them.
    pub fn step(&self, residual: &[u32], byte: u8, after: &mut Vec<u32>, work: &mut usize) -> ByteSet {
        let mut alike = [u64::MAX; 4];
        after.clear();
        for &at in residual {
            let edges = &self.edges[self.positions[at as usize].edges.clone()];
            *work += edges.len() + 1;
            for &(set, to) in edges {
                let set = &self.sets[set as usize];
                let taken = set.0[usize::from(byte / 64)] >> (byte % 64) & 1 == 1;
                if taken {
                    after.push(to);
                }
                let flip = if taken { 0 } else { u64::MAX };
                alike = std::array::from_fn(|word| alike[word] & (set.0[word] ^ flip));
            }
        }
        self.simplify(after);
        ByteSet(alike)
    }

    /// Shortens a residual without changing any layer's outcome for any text, or the `argv` rules met before it.
    fn simplify(&self, residual: &mut Vec<u32>) {
        // A position is idle if earlier ones that match every text decide all that it would.
        let (mut layer, mut settled) = (u32::MAX, 0);
        residual.retain(|&at| {
            let Position { effect, certain, .. } = &self.positions[at as usize];
            if effect.layer != layer {
                (layer, settled) = (effect.layer, 0);
            }
            let idle = effect.decides & !settled == 0;
            if *certain && !effect.conditional {
                settled |= effect.decides;
            }
            !idle
        });
        // So is one whose value the later ones give anyway. For every text, they give the `fixed` bits this `value`.
        let (mut layer, mut fixed, mut value) = (u32::MAX, 0, 0);
        residual.reverse();
        residual.retain(|&at| {
            let Position { effect, certain, .. } = &self.positions[at as usize];
            if effect.layer != layer {
                (layer, fixed, value) = (effect.layer, u32::MAX, 0);
            }
            let changes =
                if effect.conditional { u32::MAX } else { !fixed | (value ^ effect.value) } & effect.decides;
            if *certain && !effect.conditional {
                (fixed, value) = (fixed | effect.decides, value & !effect.decides | effect.value);
            } else {
                fixed &= !changes;
            }
            changes != 0
        });
        residual.reverse();
        // Among neighbours of one effect, order and repetition mean nothing.
        let effect = |at: &u32| self.positions[*at as usize].effect.id;
        residual.chunk_by_mut(|a, b| effect(a) == effect(b)).for_each(<[u32]>::sort_unstable);
        residual.dedup();
    }
}
