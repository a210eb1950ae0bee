//! The lines and words that plans and flow policies are made of.

use std::ops::Range;

use varek_policy::{Error, Fault, choose_from, numbered_lines, printable};

/// Hands each line that is neither blank nor a comment to `statement`, which must use it up.
pub fn each_line(
    file: &str,
    text: &[u8],
    longest: usize,
    mut statement: impl FnMut(&mut Line) -> Result<(), Fault>,
) -> Result<(), Error> {
    for line in numbered_lines(file, text) {
        let (number, bytes) = line?;
        let mut line = Line { number, bytes, at: 0 };
        let outcome = match line.rest().first() {
            None | Some(b'#') => continue,
            _ if bytes.len() > longest => {
                Err(Fault::new(longest..bytes.len(), format!("the line is longer than {longest} bytes")))
            }
            _ => statement(&mut line).and_then(|()| line.finish()),
        };
        outcome.map_err(|fault| fault.in_line(file, number, bytes))?;
    }
    Ok(())
}

pub struct Line<'a> {
    pub number: u32,
    pub bytes: &'a [u8],
    pub at: usize,
}

#[derive(Clone)]
pub struct Word<'a> {
    pub bytes: &'a [u8],
    pub span: Range<usize>,
}

impl<'a> Line<'a> {
    /// What is left, from its first word on.
    pub fn rest(&mut self) -> &'a [u8] {
        let rest = self.bytes[self.at..].trim_ascii_start();
        self.at = self.bytes.len() - rest.len();
        rest
    }

    pub fn word(&mut self) -> Option<Word<'a>> {
        let bytes = self.rest().split(u8::is_ascii_whitespace).next().filter(|word| !word.is_empty())?;
        self.at += bytes.len();
        Some(Word { bytes, span: self.at - bytes.len()..self.at })
    }

    pub fn need(&mut self, what: &str) -> Result<Word<'a>, Fault> {
        self.word()
            .ok_or_else(|| Fault::new(self.at..self.at, format!("the line ends where {what} should be")))
    }

    /// The next word, which must be one of the table's, in any case.
    pub fn choose<T: Copy>(&mut self, what: &str, table: &[(&str, T)]) -> Result<(T, Word<'a>), Fault> {
        let word = self.need("another word")?;
        match table.iter().find(|(name, _)| word.bytes.eq_ignore_ascii_case(name.as_bytes())) {
            Some(&(_, value)) => Ok((value, word)),
            None => Err(word.unknown(what, table.iter().map(|&(name, _)| name))),
        }
    }

    fn finish(&mut self) -> Result<(), Fault> {
        self.word().map_or(Ok(()), |extra| Err(extra.stray("one word too many")))
    }
}

impl Word<'_> {
    pub fn text(&self) -> String {
        printable(self.bytes)
    }

    pub fn fault(&self, reason: impl Into<String>) -> Fault {
        Fault::new(self.span.clone(), reason)
    }

    /// For a word that has no place here, which is often the start of a comment.
    pub fn stray(&self, reason: &str) -> Fault {
        self.fault(if self.bytes.starts_with(b"#") { "a comment needs a line of its own" } else { reason })
    }

    pub fn unknown<'c>(&self, what: &str, choices: impl Iterator<Item = &'c str>) -> Fault {
        let (text, choices): (String, Vec<_>) = (self.text().chars().take(64).collect(), choices.collect());
        let fix = Some(choose_from(&text, &choices)).filter(|fix| !choices.is_empty() && fix.len() < 300);
        self.fault(format!("unknown {what} `{text}`"))
            .fix(fix.unwrap_or_else(|| "declare it on an earlier line".into()))
    }

    /// A label or a kind.
    pub fn name(&self) -> Result<String, Fault> {
        let starts_well = self.bytes[0].is_ascii_alphabetic() || self.bytes[0] == b'_';
        if starts_well && self.bytes.len() <= MAX_NAME && self.bytes.iter().all(|&byte| is_in_name(byte)) {
            return Ok(self.text());
        }
        let fix = format!("write up to {MAX_NAME} letters, digits, `_` and `-`, with a letter or `_` first");
        Err(self.fault("this is not a name").fix(fix))
    }

    pub fn number(&self, least: u32, most: u32) -> Result<u32, Fault> {
        let number = self.text().parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| self.fault(format!("write a whole number from {least} to {most}")))
    }
}

pub const MAX_NAME: usize = 64;

pub fn is_in_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'-')
}

/// Whether a field can have this key.
pub fn is_key(key: &[u8]) -> bool {
    key.first().is_some_and(u8::is_ascii_lowercase)
        && key.len() <= 32
        && key.iter().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
}
