//! Flag words, and the classes into which rules divide them.

use varek_common::flags;
use varek_policy::FlagTest;

/// The bits on which a test depends.
pub fn tested_bits(test: &FlagTest) -> u32 {
    (test.mask | if test.write { flags::WRITING } else { 0 }) & flags::KNOWN
}

/// Every decidable word made of these bits, ascending.
pub fn words(bits: u32) -> impl Iterator<Item = u32> + Clone {
    std::iter::successors(Some(0u32), move |&word| (word != bits).then(|| word.wrapping_sub(bits) & bits))
        .filter(|&word| flags::decidable(word))
}
