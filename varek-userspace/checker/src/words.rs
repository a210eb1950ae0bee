//! Flag words.

use varek_policy::FlagTest;

const ACCESS_MODE: u32 = 0x3;
const KNOWN: u32 = 0x7f_ffc3;
/// The access mode, `O_CREAT` and `O_TRUNC`.
pub const WRITING: u32 = 0x243;

pub fn decidable(word: u32) -> bool {
    word & !KNOWN == 0 && word & ACCESS_MODE != ACCESS_MODE
}

pub fn holds_for_open(test: &FlagTest, word: u32) -> bool {
    !test.lookup && word & test.mask == test.value && (!test.write || word & WRITING != 0)
}

pub fn holds_for_lookup(test: &FlagTest) -> bool {
    test.lookup || holds_for_open(test, 0)
}

/// The bits on which any of the tests depends, or which make a word a writing one.
pub fn tested_bits<'a>(tests: impl Iterator<Item = &'a FlagTest>) -> u32 {
    tests.fold(WRITING, |bits, test| bits | test.mask) & KNOWN
}

/// Every decidable word made of these bits.
pub fn made_of(bits: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(bits), move |&word| Some(word.checked_sub(1)? & bits))
        .filter(|&word| decidable(word))
}
