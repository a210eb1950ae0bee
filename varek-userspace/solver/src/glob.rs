//! Matching one pattern against one text, and saying how.

use varek_checker::Witness;
use varek_policy::{Pattern, Token};

/// How the pattern matches the whole text, if it does.
pub fn witness(pattern: &Pattern, text: &[u8]) -> Option<Witness> {
    use Token::{Any, Literal};
    let plain = |matches: bool| matches.then_some(Witness::Plain);
    match pattern.0.as_slice() {
        [Any] => plain(true),
        [Literal(bytes)] => plain(text == bytes),
        [Literal(bytes), Any] => plain(text.starts_with(bytes)),
        [Any, Literal(bytes)] => plain(text.ends_with(bytes)),
        [.., Literal(bytes)] if !text.ends_with(bytes) => None,
        tokens => {
            let tried = vec![0; (tokens.len() * (text.len() + 1)).div_ceil(64)];
            let mut search = Search { tokens, text, tried, spans: Vec::new() };
            if !search.from(0, 0) {
                return None;
            }
            search.spans.reverse();
            Some(match tokens {
                [Any, Literal(_), Any] => Witness::Contains(search.spans[0].1),
                _ => Witness::Glob(search.spans),
            })
        }
    }
}

pub fn matches(pattern: &Pattern, text: &[u8]) -> bool {
    witness(pattern, text).is_some()
}

/// Backtracking that tries each wildcard's each end once, so that the cost is tokens times bytes.
struct Search<'a> {
    tokens: &'a [Token],
    text: &'a [u8],
    tried: Vec<u64>,
    /// Of a match, last first.
    spans: Vec<(u32, u32)>,
}

impl Search<'_> {
    fn from(&mut self, mut token: usize, mut at: usize) -> bool {
        loop {
            at += match self.tokens.get(token) {
                None => return at == self.text.len(),
                Some(Token::Literal(bytes)) if self.text[at..].iter().take(bytes.len()).eq(bytes) => {
                    bytes.len()
                }
                Some(Token::Set(set)) if self.text.get(at).is_some_and(|&byte| set.contains(byte)) => 1,
                Some(Token::Literal(_) | Token::Set(_)) => return false,
                Some(Token::Name | Token::Any | Token::Folders) => return self.run(token, at),
            };
            token += 1;
        }
    }

    fn run(&mut self, token: usize, start: usize) -> bool {
        let wildcard = &self.tokens[token];
        for end in start..=self.text.len() {
            let after_slash = end > start && self.text[end - 1] == b'/';
            if after_slash && matches!(wildcard, Token::Name) {
                return false;
            }
            if end > start && !after_slash && matches!(wildcard, Token::Folders) {
                continue;
            }
            // An earlier attempt that came this far went on to every later end too.
            if !self.first_try(token, end) {
                return false;
            }
            if self.from(token + 1, end) {
                self.spans.push((start as u32, end as u32));
                return true;
            }
        }
        false
    }

    fn first_try(&mut self, token: usize, end: usize) -> bool {
        let bit = token * (self.text.len() + 1) + end;
        let fresh = self.tried[bit / 64] >> (bit % 64) & 1 == 0;
        self.tried[bit / 64] |= 1 << (bit % 64);
        fresh
    }
}
