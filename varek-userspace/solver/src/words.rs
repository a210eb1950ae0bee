//! Flag words, and the classes into which rules divide them.

use rustc_hash::FxHashSet;
use varek_common::flags;
use varek_common::table::{Header, MAX_FLAG_BITS, MAX_FLAG_CLASSES};
use varek_policy::{FlagTest, Kind, Rule, RuleId};

use crate::{Limit, TooBig};

/// The bits on which a test depends.
pub fn tested_bits(test: &FlagTest) -> u32 {
    (test.mask | if test.write { flags::WRITING } else { 0 }) & flags::KNOWN
}

/// Every decidable word made of these bits, ascending.
pub fn words(bits: u32) -> impl Iterator<Item = u32> + Clone {
    std::iter::successors(Some(0u32), move |&word| (word != bits).then(|| word.wrapping_sub(bits) & bits))
        .filter(|&word| flags::decidable(word))
}

/// Flag words that no rule tells apart share a class.
pub struct FlagClasses {
    /// The bits that some rule tests.
    pub bits: u32,
    /// The lowest word of each class.
    pub examples: Vec<u32>,
    /// By a word's tested bits, packed.
    classes: Vec<u8>,
}

impl FlagClasses {
    pub fn new<'a>(rules: impl Iterator<Item = (RuleId, &'a Rule)>) -> Result<Self, TooBig> {
        let mut this = Self { bits: 0, examples: vec![0], classes: vec![0; 1 << MAX_FLAG_BITS] };
        let mut seen = FxHashSet::default();
        let tests: Vec<_> =
            rules.filter(|(_, rule)| rule.kind == Kind::Path && seen.insert(rule.flags)).collect();
        for &(id, rule) in &tests {
            this.bits |= tested_bits(&rule.flags);
            if this.bits.count_ones() > MAX_FLAG_BITS {
                return Err(TooBig::new(Limit::FlagBits, Some((id, rule))));
            }
        }
        for &(id, rule) in &tests {
            let mut split = Vec::new();
            this.examples.clear();
            for word in words(this.bits) {
                let index = this.index(word);
                let key = (this.classes[index], rule.flags.holds_for_open(word));
                let class = split.iter().position(|&known| known == key).unwrap_or_else(|| {
                    split.push(key);
                    this.examples.push(word);
                    split.len() - 1
                });
                this.classes[index] = class as u8;
            }
            if split.len() > MAX_FLAG_CLASSES as usize {
                return Err(TooBig::new(Limit::FlagClasses, Some((id, rule))));
            }
        }
        Ok(this)
    }

    /// The classes that hold a word which passes the test, a bit each.
    pub fn holding(&self, test: &FlagTest) -> u32 {
        (0..).zip(&self.examples).map(|(class, &word)| u32::from(test.holds_for_open(word)) << class).sum()
    }

    /// The classes that hold a writing word.
    pub fn writing(&self) -> u32 {
        let writing = words(self.bits | flags::WRITING).filter(|word| word & flags::WRITING != 0);
        writing.fold(0, |classes, word| classes | 1 << self.classes[self.index(word)])
    }

    pub fn fill(&self, header: &mut Header) {
        header.flag_class.copy_from_slice(&self.classes);
        for (byte, shares) in header.flag_index.iter_mut().enumerate() {
            *shares = std::array::from_fn(|value| self.index((value as u32) << (8 * byte)) as u16);
        }
    }

    fn index(&self, word: u32) -> usize {
        ones(self.bits).enumerate().map(|(place, bit)| usize::from(word & bit != 0) << place).sum()
    }
}

/// Each set bit as a mask, lowest first.
pub fn ones(bits: u32) -> impl Iterator<Item = u32> {
    let rests = std::iter::successors(Some(bits), |rest| Some(rest & rest.wrapping_sub(1)));
    rests.take_while(|&rest| rest != 0).map(|rest| rest & rest.wrapping_neg())
}
