//! The other spellings of a denied URL path. A target is never normalised, but its server decodes it.

use varek_common::address::hex_digit;

use crate::syntax::pattern::any_byte;
use crate::{ByteSet, Pattern, Token};

/// So many characters of a path are spelt both ways. Each doubles the patterns, so later ones get a wider match.
const MAX_FORKS: usize = 4;
/// In `METHOD scheme://host:port/`.
const SLASHES_BEFORE_PATH: usize = 3;

/// Patterns for a request rule's path with any escapes that a request may have, in either case.
pub fn spellings(written: &Pattern) -> Vec<Pattern> {
    let (mut all, mut slashes, mut is_query) = (vec![Pattern::default()], 0, false);
    for token in &written.0 {
        let Token::Literal(text) = token else {
            match token {
                Token::Set(set) if slashes >= SLASHES_BEFORE_PATH && !is_query => add_set(&mut all, set),
                _ => add(&mut all, &Pattern(vec![token.clone()])),
            }
            continue;
        };
        let mut rest = &text[..];
        while let [first, tail @ ..] = rest {
            (slashes, is_query) = (slashes + usize::from(*first == b'/'), is_query || *first == b'?');
            let is_path = slashes >= SLASHES_BEFORE_PATH && !is_query;
            let decoded =
                tail.get(..2).filter(|_| is_path && *first == b'%').and_then(|it| hex::decode(it).ok());
            let byte = decoded.as_ref().map_or(*first, |decoded| decoded[0]);
            match is_path && may_stand_either_way(byte) {
                true => fork(&mut all, [plain(byte), escaped(byte)], &[byte]),
                false => add(&mut all, &if decoded.is_some() { escaped(byte) } else { plain(byte) }),
            }
            rest = &tail[decoded.map_or(0, |_| 2)..];
        }
    }
    all
}

fn add(patterns: &mut [Pattern], form: &Pattern) {
    patterns.iter_mut().for_each(|pattern| pattern.append(form.clone()));
}

/// Any escape stands for the members that have one.
fn add_set(all: &mut Vec<Pattern>, set: &ByteSet) {
    let (members, written) =
        (Vec::from_iter((0..=u8::MAX).filter(|&it| set.contains(it))), Pattern(vec![Token::Set(*set)]));
    match members.iter().copied().any(may_stand_either_way) {
        true => {
            fork(all, [written, Pattern(vec![Token::Literal(b"%".into()), any_byte(), any_byte()])], &members)
        }
        false => add(all, &written),
    }
}

/// Adds one of `bytes`, in its plain and its escaped form.
fn fork(all: &mut Vec<Pattern>, [plain, escaped]: [Pattern; 2], bytes: &[u8]) {
    let count = all.len();
    if count >= 1 << MAX_FORKS {
        let start = bytes.iter().copied().chain([b'%']).collect();
        return add(all, &Pattern(vec![Token::Set(start), Token::Name]));
    }
    all.extend_from_within(..);
    add(&mut all[..count], &plain);
    add(&mut all[count..], &escaped);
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
