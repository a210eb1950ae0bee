//! Merges the states that no text tells apart, and orders the rest for the kernel's chunks.

use rustc_hash::FxHashMap;

use crate::explore::Automaton;

/// Cells compared while refining.
const MAX_WORK: usize = 600_000_000;

pub struct Minimal {
    /// For each state, its number in the minimal automaton.
    pub numbers: Vec<u32>,
    /// For each number, one of its states.
    pub members: Vec<u32>,
}

/// `None` if it would take too long. Literal rules make long chains, on which refining is slow, so only the states
/// on or behind a cycle are refined. The rest are merged in one pass, successors first.
pub fn minimise(automaton: &Automaton, labels: &[u32]) -> Option<Minimal> {
    let (chains, floating) = peel(automaton, labels.len());
    let mut blocks = labels.to_vec();
    let mut signatures = Signatures::default();
    let mut work = 0;
    loop {
        let before = signatures.members.len();
        signatures = Signatures::default();
        let refined: Vec<_> =
            floating.iter().map(|&state| signatures.block(automaton, labels, &blocks, state)).collect();
        floating.iter().zip(refined).for_each(|(&state, block)| blocks[state as usize] = block);
        // Blocks are numbered as they are met, so a round that splits none renames none, and its signatures stand.
        if signatures.members.len() == before {
            break;
        }
        work += floating.len() * automaton.width;
        if work > MAX_WORK {
            return None;
        }
    }
    let floating_blocks = signatures.members.len();
    for &state in chains.iter().rev() {
        blocks[state as usize] = signatures.block(automaton, labels, &blocks, state);
    }
    Some(arrange(automaton, &blocks, &signatures.members, floating_blocks))
}

/// The states that no cycle leads to, each before its successors and a chain's together; and the others.
fn peel(automaton: &Automaton, states: usize) -> (Vec<u32>, Vec<u32>) {
    let mut incoming = vec![0u32; states];
    let targets = |state| automaton.row(state).chunk_by(|a, b| a == b).map(|run| run[0] as usize);
    (0..states as u32).flat_map(targets).for_each(|target| incoming[target] += 1);
    let mut ready: Vec<_> = (0..states as u32).filter(|&state| incoming[state as usize] == 0).collect();
    let mut chains = Vec::new();
    while let Some(state) = ready.pop() {
        chains.push(state);
        for target in targets(state) {
            incoming[target] -= 1;
            if incoming[target] == 0 {
                ready.push(target as u32);
            }
        }
    }
    (chains, (0..states as u32).filter(|&state| incoming[state as usize] != 0).collect())
}

/// Numbers the distinct pairs of a label and the successors' blocks. Only a hash and a member of each are kept.
#[derive(Default)]
struct Signatures {
    by_hash: FxHashMap<u64, u32>,
    members: Vec<u32>,
}

impl Signatures {
    fn block(&mut self, automaton: &Automaton, labels: &[u32], blocks: &[u32], state: u32) -> u32 {
        let signature = |state| automaton.row(state).iter().map(|&target| blocks[target as usize]);
        let label = labels[state as usize];
        // A sum of products, so that one cell's multiplication need not wait for the last one's.
        let terms = signature(state).zip(&WEIGHTS).map(|(block, weight)| weight.wrapping_mul(block.into()));
        let mut hash = terms.fold(label.into(), u64::wrapping_add);
        loop {
            let new = self.members.len() as u32;
            let block = *self.by_hash.entry(hash).or_insert(new);
            if block == new {
                self.members.push(state);
                return block;
            }
            let member = self.members[block as usize];
            if labels[member as usize] == label && signature(member).eq(signature(state)) {
                return block;
            }
            hash = hash.wrapping_add(1);
        }
    }
}

const WEIGHTS: [u64; 256] = {
    let (mut weights, mut index) = ([0x9e37_79b9_7f4a_7c15u64; 256], 1);
    while index < weights.len() {
        let last = weights[index - 1];
        weights[index] = (last ^ (last >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) | 1;
        index += 1;
    }
    weights
};

/// A walk spends most of its time in states that loop on themselves, or a few bytes away from one. Those come first,
/// nearest first. Chains follow, as they were met, which keeps each together.
fn arrange(automaton: &Automaton, blocks: &[u32], members: &[u32], floating: usize) -> Minimal {
    let targets =
        |block: usize| automaton.row(members[block]).iter().map(|&target| blocks[target as usize] as usize);
    let mut order: Vec<_> =
        (0..floating).filter(|&block| targets(block).any(|target| target == block)).collect();
    let mut placed = vec![false; members.len()];
    order.iter().for_each(|&block| placed[block] = true);
    let mut next = 0;
    while let Some(&block) = order.get(next) {
        order.extend(targets(block).filter(|&target| !std::mem::replace(&mut placed[target], true)));
        next += 1;
    }
    order.extend((0..floating).chain((floating..members.len()).rev()).filter(|&block| !placed[block]));
    let mut numbers = vec![0; members.len()];
    order.iter().zip(0..).for_each(|(&block, number)| numbers[block] = number);
    Minimal {
        numbers: blocks.iter().map(|&block| numbers[block as usize]).collect(),
        members: order.iter().map(|&block| members[block]).collect(),
    }
}
