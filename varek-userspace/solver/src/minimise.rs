//! Merges the states that no text tells apart, and orders the rest for the kernel's chunks.

use rustc_hash::FxHashMap;

use crate::explore::Automaton;

/// Runs hashed while refining.
const MAX_WORK: usize = 400_000_000;

pub struct Minimal {
    /// For each state, its number in the minimal automaton.
    pub numbers: Vec<u32>,
    /// For each number, one of its states.
    pub members: Vec<u32>,
}

/// `None` if it would take too long. Literal rules make long chains, on which refining is slow, so only the states
/// on or behind a cycle are refined. The rest are merged in one pass, successors first.
pub fn minimise(automaton: &Automaton, labels: &[u32]) -> Option<Minimal> {
    let rows = Rows::new(automaton);
    let (chains, floating) = peel(&rows, labels.len());
    let round: usize = floating.iter().map(|&state| rows.runs(state).len() + 4).sum();
    let (mut blocks, mut refined) = (labels.to_vec(), labels.to_vec());
    let mut signatures = Signatures::default();
    for rounds in 1.. {
        let before = signatures.members.len();
        signatures.blocks.clear();
        signatures.members.clear();
        floating
            .iter()
            .for_each(|&state| refined[state as usize] = signatures.block(&rows, labels, &blocks, state));
        std::mem::swap(&mut blocks, &mut refined);
        // Blocks are numbered as they are met, so a round that splits none renames none, and its signatures stand.
        if signatures.members.len() == before {
            break;
        }
        if rounds * round > MAX_WORK {
            return None;
        }
    }
    let floating_blocks = signatures.members.len();
    for &state in chains.iter().rev() {
        blocks[state as usize] = signatures.block(&rows, labels, &blocks, state);
    }
    Some(arrange(&rows, &blocks, &signatures.members, floating_blocks))
}

/// The transitions as runs of byte classes with one target, of which most rows have a handful.
struct Rows {
    starts: Vec<usize>,
    /// The target, above the run's last class in the low byte.
    runs: Vec<u32>,
}

impl Rows {
    fn new(automaton: &Automaton) -> Self {
        let mut rows = Self { starts: vec![0], runs: Vec::new() };
        for row in automaton.next.chunks(automaton.width) {
            let ends = (0..row.len()).filter(|&class| row.get(class + 1) != Some(&row[class]));
            rows.runs.extend(ends.map(|class| row[class] << 8 | class as u32));
            rows.starts.push(rows.runs.len());
        }
        rows
    }

    fn runs(&self, state: u32) -> &[u32] {
        &self.runs[self.starts[state as usize]..self.starts[state as usize + 1]]
    }

    fn targets(&self, state: u32) -> impl Iterator<Item = usize> {
        self.runs(state).iter().map(|run| (run >> 8) as usize)
    }
}

/// The states that no cycle leads to, each before its successors and a chain's together; and the others.
fn peel(rows: &Rows, states: usize) -> (Vec<u32>, Vec<u32>) {
    let mut incoming = vec![0u32; states];
    (0..states as u32).flat_map(|state| rows.targets(state)).for_each(|target| incoming[target] += 1);
    let mut ready: Vec<_> = (0..states as u32).filter(|&state| incoming[state as usize] == 0).collect();
    let mut chains = Vec::new();
    while let Some(state) = ready.pop() {
        chains.push(state);
        for target in rows.targets(state) {
            incoming[target] -= 1;
            if incoming[target] == 0 {
                ready.push(target as u32);
            }
        }
    }
    (chains, (0..states as u32).filter(|&state| incoming[state as usize] != 0).collect())
}

/// Numbers the distinct pairs of a label and the successors' blocks, by a 64-bit hash alone. A collision would make a
/// table that the checker rejects.
#[derive(Default)]
struct Signatures {
    blocks: FxHashMap<u64, u32>,
    members: Vec<u32>,
}

impl Signatures {
    fn block(&mut self, rows: &Rows, labels: &[u32], blocks: &[u32], state: u32) -> u32 {
        // Each class weighs the difference of two marks, so the sum is the same however a row is cut into runs.
        let (mut hash, mut mark) = (u64::from(labels[state as usize]), 0u64);
        for run in rows.runs(state) {
            let end = MARKS[(run & 0xff) as usize];
            hash = hash.wrapping_add(end.wrapping_sub(mark).wrapping_mul(blocks[(run >> 8) as usize].into()));
            mark = end;
        }
        *self.blocks.entry(hash).or_insert_with(|| {
            self.members.push(state);
            self.members.len() as u32 - 1
        })
    }
}

/// Pseudo-random, from the SplitMix64 generator.
const MARKS: [u64; 256] = {
    let (mut marks, mut index) = ([0; 256], 0);
    while index < marks.len() {
        let seed = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let seed = (seed ^ (seed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let seed = (seed ^ (seed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        marks[index] = seed ^ (seed >> 31);
        index += 1;
    }
    marks
};

/// A walk spends most of its time in states that loop on themselves, or a few bytes away from one. Those come first,
/// nearest first. Chains follow, as they were met, which keeps each together.
fn arrange(rows: &Rows, blocks: &[u32], members: &[u32], floating: usize) -> Minimal {
    let targets = |block: usize| rows.targets(members[block]).map(|target| blocks[target] as usize);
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
