//! Checking a table against the rules, for every text at once.
//!
//! The certificate names a finite set of texts. Each gives a pair: the rules' residual after it, and the table's state
//! after it. The empty text is in the set, and the checker shows that any byte takes each pair to a pair of the set.
//! By induction every text reaches one of the pairs, so it is enough to compare rights on those.

use rustc_hash::{FxHashMap, FxHashSet};
use varek_policy::{Kind, Layers, Role};

use crate::layout::Table;
use crate::residual::{ALLOW_LAUNCH, CONNECT, DENY_LAUNCH, HIDE, LISTEN, LOOKUP, PATH_KINDS, Positions};
use crate::{Malformed, Rejected};

/// The table's rights that are not also bits of an outcome.
const EVERY_OPEN: u32 = (1 << 24) - 1;
const LAUNCH: u32 = 1 << 25;
const FIRST_LAUNCH: u32 = 1 << 26;
const GRANTED_LAUNCH: u32 = 1 << 27;
const MAP: u32 = 1 << 28;

/// Above all that the solver will spend, so that they refuse only a certificate from elsewhere.
const MAX_TEXTS: usize = 1 << 18;
const MAX_HELD: usize = 60_000_000;
const MAX_WORK: usize = 1_000_000_000;

const CERTIFICATE_MAGIC: &[u8] = b"VRKC\x01\0\0\0";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TableCertificate {
    /// Texts 0 and 1 are the empty path and the empty address. Each of these is an earlier text and one more byte.
    pub texts: Vec<(u32, u8)>,
}

impl TableCertificate {
    pub fn to_bytes(&self) -> Vec<u8> {
        let texts =
            self.texts.iter().flat_map(|&(earlier, byte)| earlier.to_le_bytes().into_iter().chain([byte]));
        CERTIFICATE_MAGIC.iter().copied().chain(texts).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Malformed> {
        match bytes.strip_prefix(CERTIFICATE_MAGIC).map(<[u8]>::as_chunks) {
            Some((texts, [])) if texts.len() <= MAX_TEXTS => Ok(Self {
                texts: texts
                    .iter()
                    .map(|&[a, b, c, d, byte]| (u32::from_le_bytes([a, b, c, d]), byte))
                    .collect(),
            }),
            _ => Err(Malformed),
        }
    }
}

/// A table that says exactly what its layers say. Only [`check_table`] makes one.
#[derive(Debug, PartialEq, Eq)]
pub struct CertifiedTable {
    layers: Layers,
    table: Table,
}

impl CertifiedTable {
    /// The bytes that were checked, without padding.
    pub fn bytes(&self) -> &[u8] {
        &self.table.bytes
    }

    pub fn states(&self) -> usize {
        self.table.states
    }

    /// Whether the table is for these layers, and both paths reach one state of it.
    pub(crate) fn equates(&self, layers: &Layers, one: &[u8], other: &[u8]) -> bool {
        let walk = |text: &[u8]| {
            text.iter().fold(self.table.path_start, |state, &byte| self.table.step(state, byte))
        };
        walk(one) == walk(other) && self.layers == *layers
    }
}

/// Accepts a table if, for every text and flag word, each of its rights is what the rules say, and texts that share a
/// state are treated alike by each layer, whatever follows them. `bytes` may end in zeros.
pub fn check_table(
    layers: &Layers,
    bytes: &[u8],
    certificate: &TableCertificate,
) -> Result<CertifiedTable, Rejected> {
    let table = Table::decode(bytes)?;
    let classes = table.flag_classes(layers)?;
    let mut positions = Positions::new();
    let rules =
        layers.0.iter().enumerate().flat_map(|(layer, of)| of.rules.iter().map(move |rule| (layer, rule)));
    let patterns: Vec<_> =
        rules.flat_map(|(layer, rule)| rule.patterns.iter().map(move |one| (layer, rule, one))).collect();
    let mut start = |kinds| positions.start(&patterns, kinds, Some(&classes.examples));
    let mut pairs = vec![
        (start(PATH_KINDS)?, table.path_start),
        (start(&[Kind::Address, Kind::Listen])?, table.address_start),
    ];
    let (mut after, mut held, mut work) = (Vec::new(), 0, 0);
    for &(earlier, byte) in &certificate.texts {
        let (residual, state) = pairs.get(earlier as usize).ok_or(Rejected::NotInductive)?;
        table.row(*state)?;
        positions.step(residual, byte, &mut after, &mut work);
        held += after.len();
        if pairs.len() > MAX_TEXTS || held > MAX_HELD || work > MAX_WORK {
            return Err(Rejected::TooBig);
        }
        pairs.push((after.clone(), table.step(*state, byte)));
    }

    let states: FxHashMap<&[u32], u32> =
        pairs.iter().map(|(residual, state)| (residual.as_slice(), *state)).collect();
    let mut labels = FxHashMap::default();
    let mut row_labels = vec![None; table.states];
    for &(ref residual, state) in &pairs {
        let row = table.row(state)?;
        let count = labels.len();
        let entry = labels.entry(Label::new(layers, &positions, residual));
        let &mut (label, rights) = entry.or_insert_with_key(|label| {
            held += label.outcomes.len() + 3 * label.conditions.len();
            work += label.outcomes.len() * label.conditions.len();
            (count, label.rights(layers, classes.writing))
        });
        if table.rights(state) != rights {
            return Err(Rejected::Rights { state });
        }
        if *row_labels[row].get_or_insert(label) != label {
            return Err(Rejected::RenameClass { state });
        }
        // One step settles all the bytes that the residual treats alike.
        let (mut targets, mut unsettled) = ([0; 256], [u64::MAX; 4]);
        while let Some(byte) = lowest(&unsettled) {
            let mut alike = positions.step(residual, byte, &mut after, &mut work).0;
            let target = *states.get(after.as_slice()).ok_or(Rejected::NotInductive)?;
            for (word, alike) in alike.iter_mut().enumerate() {
                unsettled[word] &= !*alike;
                while *alike != 0 {
                    targets[64 * word + alike.trailing_zeros() as usize] = target;
                    *alike &= *alike - 1;
                }
            }
        }
        if !table.successors(state).eq(targets) {
            return Err(Rejected::NotInductive);
        }
        work += layers.0.len();
        if held > MAX_HELD || work > MAX_WORK {
            return Err(Rejected::TooBig);
        }
    }
    if row_labels.contains(&None) {
        return Err(Rejected::Layout("no text reaches one of its rows"));
    }
    Ok(CertifiedTable { layers: layers.clone(), table })
}

fn lowest(set: &[u64; 4]) -> Option<u8> {
    (0..).zip(set).find(|(_, bits)| **bits != 0).map(|(word, bits)| 64 * word + bits.trailing_zeros() as u8)
}

/// What each layer says of a text.
#[derive(PartialEq, Eq, Hash)]
struct Label {
    outcomes: Vec<u32>,
    /// The `argv` rules that come before their layer's outcome, in order: layer, value and effect.
    conditions: Vec<(u32, u32, u32)>,
}

impl Label {
    fn new(layers: &Layers, positions: &Positions, residual: &[u32]) -> Self {
        let mut label = Self { outcomes: vec![0; layers.0.len()], conditions: Vec::new() };
        let (mut decided, mut met) = (vec![0; layers.0.len()], FxHashSet::default());
        for effect in positions.matching(residual) {
            let (layer, condition) = (effect.layer as usize, (effect.layer, effect.value, effect.id));
            if !effect.conditional {
                label.outcomes[layer] |= effect.value & !decided[layer];
                decided[layer] |= effect.decides;
            } else if effect.decides & !decided[layer] != 0 && met.insert(effect.id) {
                label.conditions.push(condition);
            }
        }
        label
    }

    fn rights(&self, layers: &Layers, writing: u32) -> u32 {
        let Some(everywhere) = self.outcomes.iter().copied().reduce(|a, b| a & b) else { return 0 };
        // A layer's launch bits, supposing that the `argv` rules with the value `met` hold and the others do not.
        let launch = |layer: usize, met| {
            let holds = self.conditions.iter().any(|&(of, value, _)| (of as usize, value) == (layer, met));
            if holds { met } else { self.outcomes[layer] & (ALLOW_LAUNCH | DENY_LAUNCH) }
        };
        let launches = |met, first: bool| {
            layers.0.iter().enumerate().all(|(number, layer)| match launch(number, met) {
                0 => first && matches!(layer.role, Role::Policy | Role::Plan),
                bits => bits == ALLOW_LAUNCH,
            })
        };
        let hidden = self.outcomes.iter().any(|outcome| outcome & HIDE != 0);
        let denied = (0..layers.0.len()).any(|layer| launch(layer, ALLOW_LAUNCH) == DENY_LAUNCH);
        let right = |bit, held| if held { bit } else { 0 };
        everywhere & (EVERY_OPEN | CONNECT | LISTEN)
            | right(LOOKUP, !hidden && everywhere & (EVERY_OPEN | LOOKUP) != 0)
            | right(LAUNCH, launches(DENY_LAUNCH, false))
            | right(FIRST_LAUNCH, launches(DENY_LAUNCH, true))
            | right(GRANTED_LAUNCH, launches(ALLOW_LAUNCH, false))
            | right(GRANTED_LAUNCH, launches(ALLOW_LAUNCH, true) && !launches(DENY_LAUNCH, true))
            | right(MAP, launches(ALLOW_LAUNCH, false) || (!denied && everywhere & writing == 0))
    }
}
