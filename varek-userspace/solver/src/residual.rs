//! What remains of the rules after some text has been read.
//!
//! A *position* is the rest of a pattern together with its rule's [`Effect`]. A *residual* lists the live positions
//! in rule order. Neither mentions a rule's number, and a residual drops what can no longer change a verdict, so
//! texts under like rules meet in one state long before the automaton is minimised.

use std::ops::Range;

use rustc_hash::FxHashMap;
use varek_policy::{Kind, Pattern, Rule, RuleId, Token, Verb};

use crate::bytes::Bytes;
use crate::words::FlagClasses;

/// What one layer says of a text: a bit for each flag class that it allows, then these.
pub mod outcome {
    pub const LOOKUP: u32 = 1 << 24;
    /// A deny with the `lookup` clause.
    pub const HIDE: u32 = 1 << 25;
    pub const ALLOW_LAUNCH: u32 = 1 << 26;
    pub const DENY_LAUNCH: u32 = 1 << 27;
    pub const CONNECT: u32 = 1 << 28;
    pub const LISTEN: u32 = 1 << 29;
    pub const NAME: u32 = 1 << 30;
}

/// A matching rule gives the `decides` bits of its layer's outcome this `value`, unless an earlier one decided them.
#[derive(Clone, Copy)]
pub struct Effect {
    pub layer: u32,
    pub decides: u32,
    pub value: u32,
    /// The text alone does not say whether the rule holds, so it is never dropped and never shadows.
    pub conditional: bool,
    /// The first rule with this effect.
    pub rule: RuleId,
}

impl Effect {
    /// Without flag classes every rule is conditional.
    pub fn of(id: RuleId, rule: &Rule, classes: Option<&FlagClasses>) -> Self {
        use outcome::*;
        let (decides, allowed, denied) = match (rule.kind, classes) {
            (Kind::Path, Some(classes)) => {
                let opens = classes.holding(&rule.flags);
                let lookup = if rule.flags.holds_for_lookup() { LOOKUP | HIDE } else { 0 };
                (opens | lookup, opens | lookup & LOOKUP, if rule.flags.lookup { HIDE } else { 0 })
            }
            (Kind::Path, None) => (LOOKUP, 0, 0),
            (Kind::Exec, _) => (ALLOW_LAUNCH | DENY_LAUNCH, ALLOW_LAUNCH, DENY_LAUNCH),
            (Kind::Unix | Kind::Address, _) => (CONNECT, CONNECT, 0),
            (Kind::Listen, _) => (LISTEN, LISTEN, 0),
            (Kind::Name | Kind::Request | Kind::Mcp | Kind::Credential, _) => (NAME, NAME, 0),
        };
        let value = if rule.verb == Verb::Allow { allowed } else { denied };
        let conditional = classes.is_none() || (rule.kind == Kind::Exec && !rule.argv.is_empty());
        Self { layer: id.layer, decides, value, conditional, rule: id }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Op {
    /// One byte of this set.
    One(u32),
    Name,
    Any,
    Folders,
}

#[derive(Clone)]
struct Position {
    /// In [`Positions::edges`]. They include those of the positions that a wildcard can skip to.
    edges: Range<u32>,
    effect: u32,
    /// It matches the empty text.
    accepts: bool,
    /// It matches every text.
    certain: bool,
}

const SLASH: u32 = b'/' as u32;
const NOT_SLASH: u32 = 256;
const EVERY: u32 = 257;

#[derive(Clone, Copy)]
struct Edge {
    set: u32,
    to: u32,
}

/// Buffers that outlive a step, and the work done with them.
#[derive(Default)]
pub struct Scratch {
    edges: Vec<Edge>,
    residual: Vec<u32>,
    pub work: usize,
}

pub struct Positions {
    positions: Vec<Position>,
    edges: Vec<Edge>,
    /// The rule that first needed each position.
    owners: Vec<RuleId>,
    pub effects: Vec<Effect>,
    /// Each byte alone, then `NOT_SLASH`, `EVERY` and the patterns' own.
    sets: Vec<Bytes>,
    known_positions: FxHashMap<(Op, u32), u32>,
    known_choices: FxHashMap<Vec<u32>, u32>,
    known_sets: FxHashMap<Bytes, u32>,
}

impl Positions {
    pub fn new() -> Self {
        let sets: Vec<_> = (0..=u8::MAX).map(Bytes::only).chain([!Bytes::only(b'/'), Bytes::ALL]).collect();
        Self {
            positions: Vec::new(),
            edges: Vec::new(),
            owners: Vec::new(),
            effects: Vec::new(),
            known_positions: FxHashMap::default(),
            known_choices: FxHashMap::default(),
            known_sets: sets.iter().copied().zip(0..).collect(),
            sets,
        }
    }

    /// Adds patterns, given in rule order, and returns their residual before any text.
    pub fn start<'a>(
        &mut self,
        patterns: impl Iterator<Item = (RuleId, &'a Rule, &'a Pattern)>,
        classes: Option<&FlagClasses>,
    ) -> Vec<u32> {
        let mut patterns: Vec<_> = patterns.collect();
        // Kinds do not affect each other, and apart they leave longer runs of one effect.
        patterns.sort_by_key(|(id, rule, _)| (id.layer, rule.kind as u8));
        let mut ends = FxHashMap::default();
        let with_end = |(id, rule, pattern): (RuleId, &'a Rule, &'a Pattern)| {
            let key = (id.layer, rule.kind, rule.verb, rule.flags, &rule.argv);
            let end = *ends.entry(key).or_insert_with(|| self.end(Effect::of(id, rule, classes)));
            (end, self.ops(pattern), id)
        };
        let mut patterns: Vec<_> = patterns.into_iter().map(with_end).collect();
        let mut residual: Vec<_> =
            patterns.chunk_by_mut(|a, b| a.0 == b.0).map(|run| self.tree(run)).collect();
        self.simplify(&mut residual);
        residual
    }

    /// A position that matches only the empty text, for a new effect.
    pub fn end(&mut self, effect: Effect) -> u32 {
        let number = self.effects.len() as u32;
        self.effects.push(effect);
        self.push(Position { edges: 0..0, effect: number, accepts: true, certain: false }, effect.rule)
    }

    /// The position before the pattern, with the position `end` after it.
    pub fn pattern(&mut self, pattern: &Pattern, end: u32, owner: RuleId) -> u32 {
        let ops = self.ops(pattern);
        self.tree(&mut [(end, ops, owner)])
    }

    fn ops(&mut self, pattern: &Pattern) -> Vec<Op> {
        let mut ops = Vec::new();
        for token in &pattern.0 {
            match token {
                Token::Literal(bytes) => ops.extend(bytes.iter().map(|&byte| Op::One(byte.into()))),
                Token::Set(set) => {
                    ops.push(Op::One(*self.known_sets.entry(Bytes(set.0)).or_insert_with(|| {
                        self.sets.push(Bytes(set.0));
                        self.sets.len() as u32 - 1
                    })))
                }
                Token::Name => ops.push(Op::Name),
                Token::Any => ops.push(Op::Any),
                Token::Folders => ops.push(Op::Folders),
            }
        }
        ops
    }

    /// One position for all these patterns, which have one end. They share their common starts, so that thirty `/**/`
    /// rules idle as one.
    fn tree(&mut self, patterns: &mut [(u32, Vec<Op>, RuleId)]) -> u32 {
        patterns.sort_unstable();
        // The finished branches off the current pattern, each with its depth.
        let mut branches: Vec<(usize, u32)> = Vec::new();
        for (index, (end, ops, owner)) in patterns.iter().enumerate() {
            let next = patterns.get(index + 1).map_or(&[][..], |next| &next.1);
            let shared = ops.iter().zip(next).take_while(|(a, b)| a == b).count();
            branches.push((ops.len(), *end));
            for depth in (shared..ops.len()).rev() {
                let first = branches.partition_point(|branch| branch.0 <= depth);
                let after = self.either(&branches[first..], *owner);
                branches.truncate(first);
                branches.push((depth, self.before(ops[depth], after, *owner)));
            }
        }
        self.either(&branches, patterns[0].2)
    }

    fn before(&mut self, op: Op, next: u32, owner: RuleId) -> u32 {
        let this = self.positions.len() as u32;
        let known = *self.known_positions.entry((op, next)).or_insert(this);
        if known != this {
            return known;
        }
        let Position { edges: skipped, effect, accepts, certain } = self.positions[next as usize].clone();
        let first = self.edges.len() as u32;
        match op {
            Op::One(set) => self.edges.push(Edge { set, to: next }),
            Op::Name => self.edges.push(Edge { set: NOT_SLASH, to: this }),
            Op::Any => self.edges.push(Edge { set: EVERY, to: this }),
            Op::Folders => {
                self.edges.extend([Edge { set: SLASH, to: this }, Edge { set: NOT_SLASH, to: this + 1 }])
            }
        }
        let skips = !matches!(op, Op::One(_));
        if skips {
            self.edges.extend_from_within(skipped.start as usize..skipped.end as usize);
        }
        let (edges, accepts) = (first..self.edges.len() as u32, accepts && skips);
        self.push(Position { edges, effect, accepts, certain: accepts && (certain || op == Op::Any) }, owner);
        if op == Op::Folders {
            // Inside a folder's name.
            self.push(Position { edges: first..first + 2, effect, accepts: false, certain: false }, owner);
        }
        this
    }

    /// A position that matches what any of these does. There is at least one, and all have one effect.
    fn either(&mut self, branches: &[(usize, u32)], owner: RuleId) -> u32 {
        if let [(_, only)] = *branches {
            return only;
        }
        let choices: Vec<_> = branches.iter().map(|branch| branch.1).collect();
        let this = self.positions.len() as u32;
        let known = *self.known_choices.entry(choices.clone()).or_insert(this);
        if known != this {
            return known;
        }
        let first = self.edges.len() as u32;
        let (mut effect, mut accepts, mut certain) = (0, false, false);
        for choice in choices {
            let choice = &self.positions[choice as usize];
            self.edges.extend_from_within(choice.edges.start as usize..choice.edges.end as usize);
            (effect, accepts, certain) =
                (choice.effect, accepts || choice.accepts, certain || choice.certain);
        }
        self.push(Position { edges: first..self.edges.len() as u32, effect, accepts, certain }, owner)
    }

    fn push(&mut self, position: Position, owner: RuleId) -> u32 {
        self.positions.push(position);
        self.owners.push(owner);
        self.positions.len() as u32 - 1
    }

    pub fn owner(&self, position: u32) -> RuleId {
        self.owners[position as usize]
    }

    /// For each byte, the lowest that no pattern tells apart from it.
    pub fn representatives(&self) -> [u8; 256] {
        let mut used = vec![false; self.sets.len()];
        self.edges.iter().for_each(|edge| used[edge.set as usize] = true);
        used[SLASH as usize] = true;
        let mut lowest = [0; 256];
        for (set, _) in self.sets.iter().zip(used).filter(|(_, used)| *used) {
            let mut split = [[None; 2]; 256];
            for (byte, lowest) in (0..=u8::MAX).zip(&mut lowest) {
                *lowest = *split[usize::from(*lowest)][usize::from(set.contains(byte))].get_or_insert(byte);
            }
        }
        lowest
    }

    /// The effects of the positions that match here, in order, with their numbers.
    pub fn matching<'a>(&'a self, residual: &'a [u32]) -> impl Iterator<Item = (u32, &'a Effect)> {
        let accepting =
            residual.iter().map(|&at| &self.positions[at as usize]).filter(|position| position.accepts);
        accepting.map(|position| (position.effect, &self.effects[position.effect as usize]))
    }

    pub fn walk(&self, start: &[u32], text: impl IntoIterator<Item = u8>) -> Vec<u32> {
        let mut scratch = Scratch::default();
        let (mut residual, mut next) = (start.to_vec(), Vec::new());
        for byte in text {
            self.successors(&residual, Bytes::only(byte), &mut scratch, |_, after| {
                after.clone_into(&mut next)
            });
            std::mem::swap(&mut residual, &mut next);
        }
        residual
    }

    /// Divides the bytes into parts that the residual treats alike, and visits each with the residual after it.
    pub fn successors(
        &self,
        residual: &[u32],
        mut bytes: Bytes,
        scratch: &mut Scratch,
        mut visit: impl FnMut(Bytes, &[u32]),
    ) {
        scratch.edges.clear();
        for &at in residual {
            let edges = &self.positions[at as usize].edges;
            scratch.edges.extend((edges.start..edges.end).map(|edge| self.edges[edge as usize]));
        }
        while let Some(byte) = bytes.lowest() {
            let mut part = bytes;
            scratch.residual.clear();
            for edge in &scratch.edges {
                let set = &self.sets[edge.set as usize];
                if set.contains(byte) {
                    scratch.residual.push(edge.to);
                    part = part & *set;
                } else {
                    part = part & !*set;
                }
            }
            scratch.work += scratch.edges.len() + 1;
            self.simplify(&mut scratch.residual);
            visit(part, &scratch.residual);
            bytes = bytes & !part;
        }
    }

    /// The checker shares positions and simplifies in the same way, and a table's certificate holds only if the two meet in the same
    /// states: change both together.
    fn simplify(&self, residual: &mut Vec<u32>) {
        let look = |at: u32| {
            let position = &self.positions[at as usize];
            (position.certain, &self.effects[position.effect as usize])
        };
        // Forwards, drop what stands behind a certain match.
        let (mut layer, mut settled) = (u32::MAX, 0);
        residual.retain(|&at| {
            let (certain, effect) = look(at);
            if effect.layer != layer {
                (layer, settled) = (effect.layer, 0);
            }
            let open = effect.decides & !settled != 0;
            if certain && !effect.conditional {
                settled |= effect.decides;
            }
            open
        });
        // Backwards, drop what only repeats the outcome that the later positions give to every text.
        let (mut layer, mut fixed, mut value) = (u32::MAX, 0, 0);
        let mut kept = residual.len();
        for index in (0..residual.len()).rev() {
            let (certain, effect) = look(residual[index]);
            if effect.layer != layer {
                (layer, fixed, value) = (effect.layer, u32::MAX, 0);
            }
            let changes = effect.decides & (!fixed | (value ^ effect.value));
            if effect.conditional {
                fixed &= !effect.decides;
            } else if changes == 0 {
                continue;
            } else if certain {
                (fixed, value) = (fixed | effect.decides, value & !effect.decides | effect.value);
            } else {
                fixed &= !changes;
            }
            kept -= 1;
            residual[kept] = residual[index];
        }
        residual.drain(..kept);
        // Among neighbours of one effect, order means nothing.
        let effect = |at: &u32| self.positions[*at as usize].effect;
        residual.chunk_by_mut(|a, b| effect(a) == effect(b)).for_each(<[u32]>::sort_unstable);
        residual.dedup();
    }
}
