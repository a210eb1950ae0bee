//! What remains of the rules after some text has been read.
//!
//! A *position* is the rest of a pattern with its rule's effect. A *residual* lists the live positions in rule order,
//! and so fixes what every layer says of every continuation of the text.

use rustc_hash::FxHashMap;
use varek_policy::{ByteSet, Kind, Layers, Pattern, Token, Verb};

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

const MAX_POSITIONS: usize = 8_000_000;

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
    /// The set of bytes, by number, that leads to each next position.
    edges: [Option<(u32, u32)>; 2],
    /// A position that this one may skip to without reading.
    skip: Option<u32>,
}

const SLASH: u32 = b'/' as u32;
const NOT_SLASH: u32 = 256;
const EVERY: u32 = 257;

pub struct Positions {
    positions: Vec<Position>,
    /// Each byte alone, then `NOT_SLASH`, `EVERY` and the patterns' own.
    sets: Vec<ByteSet>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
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
        Self { positions: Vec::new(), sets }
    }

    /// Adds the wanted patterns of these kinds, and returns their residual before any text. `classes` has a word of
    /// each flag class, with the class's bit. Without it every rule counts as conditional.
    pub fn start(
        &mut self,
        layers: &Layers,
        kinds: &[Kind],
        classes: Option<&[(u32, u32)]>,
        wanted: impl Fn(&Pattern) -> bool,
    ) -> Result<Vec<u32>, Rejected> {
        let (mut ends, mut shared) = (FxHashMap::default(), FxHashMap::default());
        let mut sets: FxHashMap<_, _> = self.sets.iter().copied().zip(0..).collect();
        let mut residual = Vec::new();
        for (layer, rules) in (0..).zip(&layers.0) {
            for rule in
                kinds.iter().flat_map(|&kind| rules.rules.iter().filter(move |rule| rule.kind == kind))
            {
                for pattern in rule.patterns.iter().filter(|pattern| wanted(pattern)) {
                    let key = (layer, rule.kind, rule.verb, rule.flags, &rule.argv);
                    let mut at = *ends.entry(key).or_insert_with(|| self.end(layer, rule, classes));
                    for token in pattern.0.iter().rev() {
                        let (bytes, op) = match token {
                            Token::Literal(bytes) => (bytes.as_slice(), None),
                            Token::Set(set) => {
                                (&[][..], Some(Op::One(*sets.entry(*set).or_insert_with(|| self.set(set)))))
                            }
                            Token::Name => (&[][..], Some(Op::Name)),
                            Token::Any => (&[][..], Some(Op::Any)),
                            Token::Folders => (&[][..], Some(Op::Folders)),
                        };
                        for op in bytes.iter().rev().map(|&byte| Op::One(byte.into())).chain(op) {
                            at = *shared.entry((op, at)).or_insert_with(|| self.before(op, at));
                            if self.positions.len() > MAX_POSITIONS {
                                return Err(Rejected::TooBig);
                            }
                        }
                    }
                    residual.push(at);
                }
            }
        }
        self.simplify(&mut residual);
        Ok(residual)
    }

    fn set(&mut self, set: &ByteSet) -> u32 {
        self.sets.push(*set);
        self.sets.len() as u32 - 1
    }

    fn end(&mut self, layer: u32, rule: &varek_policy::Rule, classes: Option<&[(u32, u32)]>) -> u32 {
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
            Kind::Name => (0, 0, 0),
        };
        let value = if rule.verb == Verb::Allow { allowed } else { denied };
        let conditional = classes.is_none() || (rule.kind == Kind::Exec && !rule.argv.is_empty());
        let id = self.positions.len() as u32;
        let effect = Effect { id, layer, decides, value, conditional };
        self.positions.push(Position { effect, accepts: true, certain: false, edges: [None; 2], skip: None });
        id
    }

    fn before(&mut self, op: Op, next: u32) -> u32 {
        let this = self.positions.len() as u32;
        let Position { effect, accepts, .. } = self.positions[next as usize];
        let (edges, skip) = match op {
            Op::One(set) => ([Some((set, next)), None], None),
            Op::Name => ([Some((NOT_SLASH, this)), None], Some(next)),
            Op::Any => ([Some((EVERY, this)), None], Some(next)),
            Op::Folders => ([Some((SLASH, this)), Some((NOT_SLASH, this + 1))], Some(next)),
        };
        let accepts = accepts && skip.is_some();
        self.positions.push(Position { effect, accepts, certain: accepts && op == Op::Any, edges, skip });
        if op == Op::Folders {
            // Inside a folder's name, which cannot be skipped out of.
            self.positions.push(Position { effect, accepts: false, certain: false, edges, skip: None });
        }
        this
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
            for at in std::iter::successors(Some(at), |&at| self.positions[at as usize].skip) {
                for &(set, to) in self.positions[at as usize].edges.iter().flatten() {
                    let set = &self.sets[set as usize];
                    let taken = set.contains(byte);
                    if taken {
                        after.push(to);
                    }
                    alike = std::array::from_fn(|word| {
                        alike[word] & if taken { set.0[word] } else { !set.0[word] }
                    });
                    *work += 1;
                }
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
