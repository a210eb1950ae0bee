//! "chain-1": each line's hash covers the one before and the line's own bytes, and some hashes are signed.

use std::io::{self, Read};

use ring::digest::{Context, SHA256};

pub const NAME: &str = "chain-1";

const CHAIN_FIELD: &[u8] = b",\"chain\":\"";
const SIGNATURE_FIELD: &[u8] = b",\"sig\":\"";

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Chain(pub [u8; 32]);

impl Chain {
    pub fn start() -> Self {
        Self::of(&[b"VAREK-LOG-CHAIN-1"])
    }

    pub fn extend(&mut self, body: &[u8]) {
        *self = Self::of(&[&self.0, body]);
    }

    /// The message that a signature covers.
    pub fn to_sign(self) -> Vec<u8> {
        [b"VAREK-LOG-SIG-1".as_slice(), &self.0].concat()
    }

    pub fn hex(self) -> [u8; 64] {
        let mut digits = [0; 64];
        for (pair, byte) in digits.chunks_exact_mut(2).zip(self.0) {
            pair.copy_from_slice(&[byte >> 4, byte & 15].map(varek_common::address::hex_digit));
        }
        digits
    }

    /// Appends the fields that end a line.
    pub fn seal(self, signature: Option<&[u8; 64]>, line: &mut Vec<u8>) {
        line.extend_from_slice(CHAIN_FIELD);
        line.extend_from_slice(&self.hex());
        if let Some(signature) = signature {
            line.push(b'"');
            line.extend_from_slice(SIGNATURE_FIELD);
            line.extend_from_slice(hex::encode(signature).as_bytes());
        }
        line.extend_from_slice(b"\"}\n");
    }

    fn of(parts: &[&[u8]]) -> Self {
        let mut hash = Context::new(&SHA256);
        parts.iter().for_each(|part| hash.update(part));
        Self(hash.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

/// A line taken apart; the hash and the signature are still hex.
pub struct Sealed<'a> {
    pub body: &'a [u8],
    pub chain: &'a [u8],
    pub signature: Option<&'a [u8]>,
}

impl<'a> Sealed<'a> {
    pub fn split(line: &'a [u8]) -> Option<Self> {
        let last_field = |text: &'a [u8], name: &[u8], digits: usize| {
            let text = text.strip_suffix(b"\"")?;
            let (before, value) = text.split_at(text.len().checked_sub(digits)?);
            Some((before.strip_suffix(name)?, value))
        };
        let fields = line.strip_suffix(b"}")?;
        let signed = last_field(fields, SIGNATURE_FIELD, 128);
        let (body, chain) = last_field(signed.map_or(fields, |(before, _)| before), CHAIN_FIELD, 64)?;
        Some(Self { body, chain, signature: signed.map(|(_, signature)| signature) })
    }
}

/// The SHA-256 of all that is left to read, in hex.
pub fn sha256_of(mut file: impl Read) -> io::Result<String> {
    let (mut digest, mut block) = (Context::new(&SHA256), vec![0; 1 << 16]);
    loop {
        match file.read(&mut block) {
            Ok(0) => return Ok(hex::encode(digest.finish())),
            Ok(length) => digest.update(&block[..length]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}
