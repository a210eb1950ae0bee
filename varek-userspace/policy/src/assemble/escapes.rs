//! The other spellings of a denied URL path. A target is never normalised, but its server decodes it.

use varek_common::address::hex_digit;

use crate::{Pattern, Token};

/// So many characters of a path are spelt both ways. Each doubles the patterns, so later ones get a wider match.
const MAX_FORKS: usize = 4;
/// In `METHOD scheme://host:port/`.
const SLASHES_BEFORE_PATH: usize = 3;

/// Patterns for a request rule's path with any escapes that a request may have, in either case.
pub fn spellings(written: &Pattern) -> Vec<Pattern> {
    let (mut all, mut slashes, mut is_query) = (vec![Pattern::default()], 0, false);
    for token in &written.0 {
        let Token::Literal(text) = token else {
            all.iter_mut().for_each(|pattern| pattern.0.push(token.clone()));
            continue;
        };
        let mut rest = &text[..];
        while let [first, tail @ ..] = rest {
            (slashes, is_query) = (slashes + usize::from(*first == b'/'), is_query || *first == b'?');
            let is_path = slashes >= SLASHES_BEFORE_PATH && !is_query;
            let decoded =
                tail.get(..2).filter(|_| is_path && *first == b'%').and_then(|it| hex::decode(it).ok());
            let byte = decoded.as_ref().map_or(*first, |decoded| decoded[0]);
            let forms = match is_path && may_stand_either_way(byte) {
                true if all.len() < 1 << MAX_FORKS => vec![plain(byte), escaped(byte)],
                true => vec![Pattern(vec![Token::Set([byte, b'%'].into_iter().collect()), Token::Name])],
                false => vec![if decoded.is_some() { escaped(byte) } else { plain(byte) }],
            };
            let count = all.len();
            if forms.len() > 1 {
                all.extend_from_within(..);
            }
            for (patterns, form) in all.chunks_mut(count).zip(&forms) {
                patterns.iter_mut().for_each(|pattern| pattern.append(form.clone()));
            }
            rest = &tail[decoded.map_or(0, |_| 2)..];
        }
    }
    all
}

/// [`crate::check_target`] admits only one form of any other byte.
fn may_stand_either_way(byte: u8) -> bool {
    byte.is_ascii_punctuation() && !b"-._~/\\;#?%".contains(&byte)
}

fn plain(byte: u8) -> Pattern {
    Pattern(vec![Token::Literal(vec![byte])])
}

fn escaped(byte: u8) -> Pattern {
    let mut pattern = plain(b'%');
    for digit in [byte >> 4, byte & 0xf].map(hex_digit) {
        match digit {
            b'0'..=b'9' => pattern.push_literal(&[digit]),
            _ => pattern.0.push(Token::Set([digit, digit.to_ascii_uppercase()].into_iter().collect())),
        }
    }
    pattern
}
