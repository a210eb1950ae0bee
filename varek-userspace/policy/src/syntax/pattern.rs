//! Matchers and globs, spelt as tokens.

use super::lexer::Word;
use crate::error::Fault;
use crate::{ByteSet, Pattern, Token};

const MAX_WILDCARDS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Matcher {
    Exact,
    Prefix,
    Suffix,
    Contains,
    Glob,
}

impl Matcher {
    pub const NAMED: &[(&str, Self)] = &[
        ("exact", Self::Exact),
        ("prefix", Self::Prefix),
        ("suffix", Self::Suffix),
        ("contains", Self::Contains),
        ("glob", Self::Glob),
    ];

    pub fn pattern(self, constant: &Word) -> Result<Pattern, Fault> {
        if constant.bytes.is_empty() {
            return Err(constant.fault("the constant is empty"));
        }
        let literal = Token::Literal(constant.bytes.clone());
        Ok(Pattern(match self {
            Self::Exact => vec![literal],
            Self::Prefix => vec![literal, Token::Any],
            Self::Suffix => vec![Token::Any, literal],
            Self::Contains => vec![Token::Any, literal, Token::Any],
            Self::Glob => return glob(constant, Subject::Path),
        }))
    }
}

impl Pattern {
    /// The bytes with which every match starts.
    pub fn literal_start(&self) -> &[u8] {
        match self.0.first() {
            Some(Token::Literal(bytes)) => bytes,
            _ => &[],
        }
    }

    pub(crate) fn push_literal(&mut self, bytes: &[u8]) {
        match self.0.last_mut() {
            Some(Token::Literal(last)) => last.extend_from_slice(bytes),
            _ => self.0.push(Token::Literal(bytes.to_vec())),
        }
    }

    pub(crate) fn append(&mut self, more: Self) {
        for token in more.0 {
            match token {
                Token::Literal(bytes) => self.push_literal(&bytes),
                wildcard => self.0.push(wildcard),
            }
        }
    }

    /// Whether this pattern of a request rule counts for a request with a query: it spells a `?`, or is everything.
    pub fn covers_queries(&self) -> bool {
        self.0 == [Token::Any]
            || self.0.iter().any(|token| matches!(token, Token::Literal(bytes) if bytes.contains(&b'?')))
    }

    /// Whether a match could start with `/`, as every resolved path does.
    pub(crate) fn can_be_absolute(&self) -> bool {
        match self.0.iter().find(|token| **token != Token::Name) {
            Some(Token::Literal(bytes)) => bytes.starts_with(b"/"),
            Some(Token::Any | Token::Folders) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    Path,
    /// In an argument `/` is an ordinary byte.
    Argument,
}

impl Subject {
    fn one_of(self, holds: impl Fn(u8) -> bool) -> Token {
        Token::Set(
            (0..=u8::MAX).filter(|&byte| holds(byte) && (byte != b'/' || self == Self::Argument)).collect(),
        )
    }
}

/// One byte of a name.
pub(crate) fn any_byte() -> Token {
    Subject::Path.one_of(|_| true)
}

/// Each byte, and whether it stands for itself whatever it is.
type Unit = (u8, bool);

pub(crate) fn glob(word: &Word, subject: Subject) -> Result<Pattern, Fault> {
    let units = unescape(word)?;
    let mut pattern = Pattern::default();
    let mut rest = units.as_slice();
    let mut after_slash = false;
    while let [unit, tail @ ..] = rest {
        const STAR: Unit = (b'*', false);
        const SLASH: Unit = (b'/', false);
        let (token, tail) = match rest {
            [STAR, STAR, STAR, ..] => return Err(word.fault("`***` in a glob").fix("write `*` or `**`")),
            [STAR, STAR, SLASH, tail @ ..] if after_slash => (Token::Folders, tail),
            [STAR, STAR, tail @ ..] => (Token::Any, tail),
            [STAR, ..] if subject == Subject::Argument => (Token::Any, tail),
            [STAR, ..] => (Token::Name, tail),
            [(b'?', false), ..] => (subject.one_of(|_| true), tail),
            [(b'[', false), ..] => set(tail, subject).map_err(|reason| word.fault(reason))?,
            _ => {
                pattern.push_literal(&[unit.0]);
                (rest, after_slash) = (tail, *unit == SLASH);
                continue;
            }
        };
        (rest, after_slash) = (tail, token == Token::Folders);
        pattern.0.push(token);
    }
    if pattern.0.iter().filter(|token| !matches!(token, Token::Literal(_))).count() > MAX_WILDCARDS {
        return Err(word.fault(format!("more than {MAX_WILDCARDS} wildcards in one glob")));
    }
    Ok(pattern)
}

fn unescape(word: &Word) -> Result<Vec<Unit>, Fault> {
    let mut written = word.bytes.iter().copied().zip(word.literal.iter().copied());
    let mut units = Vec::with_capacity(word.bytes.len());
    while let Some(unit) = written.next() {
        if unit != (b'\\', false) {
            units.push(unit);
            continue;
        }
        let lone = || word.fault("the glob ends in a lone `\\`").fix("write `\\\\` for a backslash");
        units.push((written.next().ok_or_else(lone)?.0, true));
    }
    Ok(units)
}

/// The set that starts after a `[`, and what follows its `]`.
fn set(units: &[Unit], subject: Subject) -> Result<(Token, &[Unit]), &'static str> {
    const CLOSE: Unit = (b']', false);
    let negated = matches!(units.first(), Some((b'!' | b'^', false)));
    let mut rest = &units[usize::from(negated)..];
    let mut members = Vec::new();
    loop {
        let (low, high, tail) = match rest {
            [] => return Err("a `[` is never closed; write `\\[` for a bracket"),
            [CLOSE, tail @ ..] if !members.is_empty() => {
                let members: ByteSet = members.into_iter().flatten().collect();
                return Ok((subject.one_of(|byte| members.contains(byte) != negated), tail));
            }
            [(low, _), (b'-', false), high, tail @ ..] if *high != CLOSE => (*low, high.0, tail),
            [(only, _), tail @ ..] => (*only, *only, tail),
        };
        if low > high {
            return Err("a range in a set runs backwards");
        }
        if subject == Subject::Path && (low..=high).contains(&b'/') {
            return Err("a set cannot hold `/`");
        }
        if rest[..rest.len() - tail.len()].iter().any(|&(byte, literal)| !byte.is_ascii() && !literal) {
            return Err(
                "a set matches one byte, and an accented letter is several; write a rule for each spelling",
            );
        }
        members.push(low..=high);
        rest = tail;
    }
}
