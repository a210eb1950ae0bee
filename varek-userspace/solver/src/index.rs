//! Finds the rules that match a text without trying the others: a radix tree over literal starts, and for what
//! follows a wildcard, a filter on the byte triples that a match must contain.

use varek_checker::Witness;
use varek_policy::{ByteSet, Kind, Layers, Pattern, Rule, RuleId, Token};

use crate::glob;

pub struct Match<'a> {
    pub id: RuleId,
    pub rule: &'a Rule,
    pub witness: Witness,
}

pub struct Index {
    /// The root is first.
    nodes: Vec<Node>,
}

#[derive(Default)]
struct Node {
    /// The bytes that lead here from the parent.
    edge: Vec<u8>,
    /// Each child, by the first byte of its edge.
    children: Vec<(u8, u32)>,
    entries: Vec<Entry>,
}

struct Entry {
    id: RuleId,
    pattern: u32,
    kind: Kind,
    triples: [u16; TRIPLES_KEPT],
}

const TRIPLES_KEPT: usize = 4;
const TRIPLE_HASHES: usize = 1 << 10;
/// Counts as present in every text, and pads the triples of a short pattern.
const ALWAYS: u16 = 0;

impl Index {
    pub fn new(layers: &Layers) -> Self {
        let mut index = Self { nodes: vec![Node::default()] };
        for (id, rule) in rules(layers) {
            for (number, pattern) in rule.patterns.iter().enumerate() {
                let (start, rest) = split_literal_start(pattern);
                let node = index.node_for(start);
                let entry =
                    Entry { id, pattern: number as u32, kind: rule.kind, triples: needed_triples(rest) };
                index.nodes[node].entries.push(entry);
            }
        }
        index
    }

    /// The rules of these kinds that match, in order.
    pub fn matches<'a>(&self, layers: &'a Layers, kinds: &[Kind], text: &[u8]) -> Vec<Match<'a>> {
        let mut present = [false; TRIPLE_HASHES];
        present[usize::from(ALWAYS)] = true;
        text.windows(3).for_each(|triple| present[usize::from(hash(triple))] = true);
        let mut found = Vec::new();
        let (mut node, mut rest) = (&self.nodes[0], text);
        loop {
            for entry in &node.entries {
                if entry.triples.iter().all(|&triple| present[usize::from(triple) % TRIPLE_HASHES])
                    && kinds.contains(&entry.kind)
                    && let Some(rule) = layers.rule(entry.id)
                    && let Some(witness) = glob::witness(&rule.patterns[entry.pattern as usize], text)
                {
                    found.push(Match { id: entry.id, rule, witness });
                }
            }
            let Some(child) = rest.first().and_then(|&byte| node.child(byte)) else { break };
            node = &self.nodes[child];
            let Some(after) = rest.strip_prefix(node.edge.as_slice()) else { break };
            rest = after;
        }
        found.sort_by_key(|found| found.id);
        found
    }

    /// The patterns that could match a text which starts with one of these, in order.
    pub fn beneath<'a>(
        &self,
        layers: &'a Layers,
        folders: &[Vec<u8>],
    ) -> Vec<(RuleId, &'a Rule, &'a Pattern)> {
        let mut found = Vec::new();
        let mut pending: Vec<_> = folders.iter().map(|folder| (&self.nodes[0], folder.as_slice())).collect();
        while let Some((node, rest)) = pending.pop() {
            if node.edge.iter().zip(rest).all(|(a, b)| a == b) {
                found.extend(node.entries.iter().map(|entry| (entry.id, entry.pattern as usize)));
                let rest = rest.get(node.edge.len()..).unwrap_or_default();
                let children =
                    node.children.iter().filter(|child| rest.first().is_none_or(|&byte| byte == child.0));
                pending.extend(children.map(|child| (&self.nodes[child.1 as usize], rest)));
            }
        }
        found.sort_unstable();
        found.dedup();
        let with_rule =
            |(id, pattern): (RuleId, usize)| layers.rule(id).map(|rule| (id, rule, &rule.patterns[pattern]));
        found.into_iter().filter_map(with_rule).collect()
    }

    fn node_for(&mut self, mut start: &[u8]) -> usize {
        let mut node = 0;
        while let Some(&byte) = start.first() {
            let added = self.nodes.len();
            let Some(child) = self.nodes[node].child(byte) else {
                self.nodes[node].children.push((byte, added as u32));
                self.nodes.push(Node { edge: start.to_vec(), ..Node::default() });
                return added;
            };
            let shared = self.nodes[child].edge.iter().zip(start).take_while(|(a, b)| a == b).count();
            if shared < self.nodes[child].edge.len() {
                let mut lower = std::mem::take(&mut self.nodes[child]);
                self.nodes[child].edge = lower.edge.drain(..shared).collect();
                self.nodes[child].children.push((lower.edge[0], added as u32));
                self.nodes.push(lower);
            }
            (node, start) = (child, &start[shared..]);
        }
        node
    }
}

impl Node {
    fn child(&self, byte: u8) -> Option<usize> {
        self.children.iter().find(|child| child.0 == byte).map(|child| child.1 as usize)
    }
}

/// Every rule, in order.
pub fn rules(layers: &Layers) -> impl Iterator<Item = (RuleId, &Rule)> {
    (0..).zip(&layers.0).flat_map(|(layer, rules)| {
        (0..).zip(&rules.rules).map(move |(index, rule)| (RuleId { layer, index }, rule))
    })
}

pub fn split_literal_start(pattern: &Pattern) -> (&[u8], &[Token]) {
    match pattern.0.split_first() {
        Some((Token::Literal(start), rest)) => (start, rest),
        _ => (&[], &pattern.0),
    }
}

/// Blind to letter case, so that `[pP][eE][mM]` filters as well as `pem`.
fn hash(triple: &[u8]) -> u16 {
    let folded = u32::from_le_bytes([triple[0], triple[1], triple[2], 0]) | 0x20_2020;
    (folded.wrapping_mul(0x85eb_ca6b) >> (32 - TRIPLE_HASHES.ilog2())) as u16
}

/// Triples from all along the pattern's fixed parts.
fn needed_triples(tokens: &[Token]) -> [u16; TRIPLES_KEPT] {
    let mut hashes = Vec::new();
    let mut run = Vec::new();
    for token in tokens.iter().chain([&Token::Any]) {
        match token {
            Token::Literal(bytes) => run.extend(bytes),
            Token::Set(set) if let Some(letter) = sole_letter(set) => run.push(letter),
            _ => {
                hashes.extend(run.windows(3).map(hash));
                run.clear();
            }
        }
    }
    hashes.reverse();
    std::array::from_fn(|kept| hashes.get(kept * hashes.len() / TRIPLES_KEPT).copied().unwrap_or(ALWAYS))
}

fn sole_letter(set: &ByteSet) -> Option<u8> {
    let lowest = (0..=u8::MAX).find(|&byte| set.contains(byte))?;
    (*set == ByteSet::from_iter([lowest, lowest | 0x20])).then_some(lowest)
}
