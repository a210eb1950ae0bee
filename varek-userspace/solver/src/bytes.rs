//! Sets of bytes.

use std::ops::{BitAnd, Not};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bytes(pub [u64; 4]);

impl Bytes {
    pub const ALL: Self = Self([u64::MAX; 4]);

    pub fn only(byte: u8) -> Self {
        Self::from_iter([byte])
    }

    pub fn lowest(mut self) -> Option<u8> {
        self.next()
    }

    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte >> 6)] >> (byte & 63) & 1 == 1
    }
}

/// Takes the members out, lowest first.
impl Iterator for Bytes {
    type Item = u8;

    fn next(&mut self) -> Option<u8> {
        let (index, word) = self.0.iter_mut().enumerate().find(|(_, word)| **word != 0)?;
        let bit = word.trailing_zeros();
        *word &= *word - 1;
        Some(index as u8 * 64 + bit as u8)
    }
}

impl FromIterator<u8> for Bytes {
    fn from_iter<I: IntoIterator<Item = u8>>(bytes: I) -> Self {
        Self(varek_policy::ByteSet::from_iter(bytes).0)
    }
}

impl BitAnd for Bytes {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index] & other.0[index]))
    }
}

impl Not for Bytes {
    type Output = Self;

    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}
