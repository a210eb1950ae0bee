//! The bytes of a table, read as the hooks read them.

use varek_policy::{Kind, Layers};

use crate::Rejected;
use crate::words::{self, WRITING, holds_for_open};

const MAGIC: u32 = u32::from_le_bytes(*b"VRKT");
const VERSION: u32 = 1;

/// Offsets in bytes. Six cells come first: magic, version, states, cells in a row, and the two starts.
const BYTE_CLASS: usize = 6 * 4;
const FLAG_INDEX: usize = BYTE_CLASS + 256;
const FLAG_CLASS: usize = FLAG_INDEX + 3 * 256 * 2;
const FLAG_INDICES: usize = 1 << 12;
const HEADER: usize = FLAG_CLASS + FLAG_INDICES;

const FLAG_CLASSES: u8 = 24;

/// A table whose header is in bounds and whose rows are all present.
#[derive(Debug, PartialEq, Eq)]
pub struct Table {
    /// Without padding.
    pub bytes: Vec<u8>,
    pub states: usize,
    row_cells: usize,
    pub path_start: u32,
    pub address_start: u32,
}

/// How a table divides flag words, once it is known that no rule divides a class further.
pub struct FlagClasses {
    /// A word of each class, with the class's bit.
    pub examples: Vec<(u32, u32)>,
    /// The classes that hold a writing word.
    pub writing: u32,
}

impl Table {
    pub fn decode(bytes: &[u8]) -> Result<Self, Rejected> {
        let header = bytes.get(..HEADER).ok_or(Rejected::Layout("it is shorter than a header"))?;
        let [magic, version, states, row_cells, path_start, address_start] =
            std::array::from_fn(|at| cell(header, at));
        if (magic, version) != (MAGIC, VERSION) {
            return Err(Rejected::Layout("it is not a table of this version"));
        }
        let byte_classes = &header[BYTE_CLASS..FLAG_INDEX];
        if row_cells > 257 || byte_classes.iter().any(|&class| u32::from(class) + 1 >= row_cells) {
            return Err(Rejected::Layout("a byte class lies outside a row"));
        }
        let (states, row_cells) = (states as usize, row_cells as usize);
        match bytes.split_at_checked(states.saturating_mul(row_cells * 4).saturating_add(HEADER)) {
            Some((table, padding)) if padding.iter().all(|&byte| byte == 0) => {
                Ok(Self { bytes: table.to_vec(), states, row_cells, path_start, address_start })
            }
            _ => Err(Rejected::Layout("its length is not what its header says")),
        }
    }

    /// The number of the row that starts at this cell.
    pub fn row(&self, state: u32) -> Result<usize, Rejected> {
        let offset = (state as usize).checked_sub(HEADER / 4).filter(|offset| offset % self.row_cells == 0);
        let row = offset.map(|offset| offset / self.row_cells).filter(|&row| row < self.states);
        row.ok_or(Rejected::Layout("a state is not the start of a row"))
    }

    /// `state` must be the start of a row.
    pub fn rights(&self, state: u32) -> u32 {
        cell(&self.bytes, state as usize)
    }

    /// `state` must be the start of a row.
    pub fn step(&self, state: u32, byte: u8) -> u32 {
        cell(&self.bytes, state as usize + 1 + usize::from(self.bytes[BYTE_CLASS + usize::from(byte)]))
    }

    /// The state after each byte, in order. `state` must be the start of a row.
    pub fn successors(&self, state: u32) -> impl Iterator<Item = u32> {
        let row = &self.bytes.as_chunks().0[state as usize + 1..];
        self.bytes[BYTE_CLASS..FLAG_INDEX].iter().map(|&class| u32::from_le_bytes(row[usize::from(class)]))
    }

    pub fn flag_classes(&self, layers: &Layers) -> Result<FlagClasses, Rejected> {
        let rules = layers.0.iter().flat_map(|layer| &layer.rules).filter(|rule| rule.kind == Kind::Path);
        let tests: rustc_hash::FxHashSet<_> = rules.map(|rule| rule.flags).collect();
        let bits = words::tested_bits(tests.iter());
        if (bits & !WRITING).count_ones() > FLAG_INDICES.ilog2() || tests.len() > FLAG_INDICES {
            return Err(Rejected::TooBig);
        }
        // If no other bit moves the index, the words made of the tested bits stand for all.
        let mut values = (0..3).flat_map(|byte| (0..256).map(move |value| (byte, value << (8 * byte))));
        if values.any(|(byte, word)| self.share(byte, word) != self.share(byte, word & bits)) {
            return Err(Rejected::FlagClasses);
        }
        let mut classes = FlagClasses { examples: Vec::new(), writing: 0 };
        for word in words::made_of(bits) {
            let index = (0..3).fold(0, |index, byte| index | self.share(byte, word));
            let class = self.bytes[FLAG_CLASS..HEADER].get(index).filter(|&&class| class < FLAG_CLASSES);
            let bit = 1 << class.ok_or(Rejected::FlagClasses)?;
            match classes.examples.iter().find(|example| example.1 == bit) {
                None => classes.examples.push((word, bit)),
                Some(&(example, _))
                    if tests
                        .iter()
                        .all(|test| holds_for_open(test, word) == holds_for_open(test, example)) => {}
                Some(_) => return Err(Rejected::FlagClasses),
            }
            classes.writing |= if word & WRITING != 0 { bit } else { 0 };
        }
        Ok(classes)
    }

    /// What one of a word's three low bytes adds to its index.
    fn share(&self, byte: usize, word: u32) -> usize {
        let at = FLAG_INDEX + 2 * (256 * byte + usize::from(word.to_le_bytes()[byte]));
        u16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]).into()
    }
}

fn cell(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}
