//! Bytes to lines, and a line to words.

use std::ops::Range;

use varek_common::{MAX_PATH, ORDINARY_NAME};

use crate::error::{Error, Fault, choose_from, is_invisible, printable};

const MAX_WORDS: usize = 64;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The values of `${NAME}`.
pub(crate) type Variables = [(&'static str, Vec<u8>)];

/// The numbered lines of a text file, or an error if it was saved in a way that would be misread.
pub fn lines<'a>(file: &'a str, text: &'a [u8]) -> impl Iterator<Item = Result<(u32, &'a [u8]), Error>> {
    (1..).zip(text.split(|&byte| byte == b'\n')).map(move |(number, line)| {
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line).trim_ascii_end();
        let wide = number == 1 && (line.starts_with(b"\xff\xfe") || line.starts_with(b"\xfe\xff"));
        let reason = if wide || line.contains(&0) {
            "this file is saved as UTF-16, or is not text; save it as UTF-8"
        } else if line.trim_ascii_start().contains(&b'\r') {
            "a line ends in a bare carriage return (CR); save the file with LF or CRLF line ends"
        } else {
            return Ok((number, line));
        };
        Err(Error::Text(format!("{file}:{number}: {reason}")))
    })
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Word {
    pub bytes: Vec<u8>,
    /// For each byte, whether it came from an escape or a variable, and so is never a wildcard.
    pub literal: Vec<bool>,
    pub quoted: bool,
    pub span: Range<usize>,
}

impl Word {
    /// Whether this is the keyword, in any case. A quoted word never is one.
    pub fn is(&self, keyword: &str) -> bool {
        !self.quoted && self.bytes.eq_ignore_ascii_case(keyword.as_bytes())
    }

    pub fn lookup<T: Copy>(&self, table: &[(&str, T)]) -> Option<T> {
        table.iter().find(|(name, _)| self.is(name)).map(|&(_, value)| value)
    }

    pub fn text(&self) -> String {
        printable(&self.bytes)
    }

    pub fn fault(&self, reason: impl Into<String>) -> Fault {
        Fault::new(self.span.clone(), reason)
    }

    pub fn unknown(&self, what: &str, choices: &[&str]) -> Fault {
        let text: String = self.text().chars().take(60).collect();
        self.fault(format!("unknown {what} `{text}`")).fix(choose_from(&text, choices))
    }

    /// What follows `prefix`, which may be in any case.
    pub fn after(&self, prefix: &str) -> Option<Self> {
        let (head, rest) = self.bytes.split_at_checked(prefix.len())?;
        head.eq_ignore_ascii_case(prefix.as_bytes()).then(|| Self {
            bytes: rest.to_vec(),
            literal: self.literal[prefix.len()..].to_vec(),
            quoted: self.quoted,
            span: self.span.clone(),
        })
    }

    fn push(&mut self, bytes: &[u8], literal: bool) {
        self.bytes.extend_from_slice(bytes);
        self.literal.resize(self.bytes.len(), literal);
    }
}

/// The words of one line, taken from the front.
pub(crate) struct Words {
    rest: std::vec::IntoIter<Word>,
    /// The statement's place in its line, without the comment.
    pub span: Range<usize>,
}

impl Words {
    pub fn new(line: &[u8], variables: &Variables) -> Result<Self, Fault> {
        let mut words: Vec<Word> = Vec::new();
        let mut at = 0;
        loop {
            at += line[at..].iter().take_while(|&&byte| is_space(byte)).count();
            if matches!(line.get(at), None | Some(b'#')) {
                break;
            }
            let is_prose = words.last().is_some_and(|word| word.is("because"));
            let word = read_word(line, at, (!is_prose).then_some(variables))?;
            if words.len() == MAX_WORDS {
                return Err(word.fault(format!("more than {MAX_WORDS} words on one line")));
            }
            at = word.span.end;
            words.push(word);
        }
        let span =
            words.first().zip(words.last()).map_or(0..0, |(first, last)| first.span.start..last.span.end);
        Ok(Self { rest: words.into_iter(), span })
    }

    pub fn peek(&self) -> Option<&Word> {
        self.rest.as_slice().first()
    }

    pub fn need(&mut self, what: &str) -> Result<Word, Fault> {
        let end = self.span.end;
        self.next().ok_or_else(|| Fault::new(end..end, format!("the line ends where {what} should be")))
    }

    /// The next word, which must be one of the table's.
    pub fn choose<T: Copy>(&mut self, what: &str, table: &[(&str, T)]) -> Result<T, Fault> {
        let names = || table.iter().map(|&(name, _)| name).collect::<Vec<_>>();
        let word = self.need("another word").map_err(|fault| fault.fix(choose_from("", &names())))?;
        word.lookup(table).ok_or_else(|| word.unknown(what, &names()))
    }

    pub fn finish(&mut self) -> Result<(), Fault> {
        let Some(extra) = self.next() else { return Ok(()) };
        Err(extra
            .fault("one word too many")
            .fix("put text with spaces in double quotes; start a comment with `#`"))
    }
}

impl Iterator for Words {
    type Item = Word;

    fn next(&mut self) -> Option<Word> {
        self.rest.next()
    }
}

fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | 0x0b | 0x0c)
}

/// Without `variables` the word is prose, in which `$` and `~` mean nothing.
fn read_word(line: &[u8], start: usize, variables: Option<&Variables>) -> Result<Word, Fault> {
    let quoted = line[start] == b'"';
    let mut word = Word { quoted, ..Word::default() };
    let mut at = start + usize::from(quoted);
    loop {
        if word.bytes.len() > MAX_PATH {
            return Err(Fault::new(start..at, format!("a word is longer than {MAX_PATH} bytes")));
        }
        let rest = &line[at..];
        let at_path_start = word.bytes.is_empty() || word.bytes.eq_ignore_ascii_case(b"unix:");
        at += match (rest, variables) {
            ([], _) if quoted => {
                return Err(Fault::new(start..at, "this quote is never closed").fix("add a `\"` at its end"));
            }
            ([], _) => break,
            ([byte, ..], _) if !quoted && is_space(*byte) => break,
            ([b'"', next, ..], _) if quoted && !is_space(*next) => {
                let fault = Fault::new(at..at + 2, "text follows the closing quote");
                return Err(fault.fix("quote the whole word, and write a quote inside it as `\\\"`"));
            }
            ([b'"', ..], _) if quoted => {
                at += 1;
                break;
            }
            ([b'\\', byte @ (b'"' | b'\\' | b'$' | b'~'), ..], _) if quoted => {
                word.push(&[*byte], true);
                2
            }
            ([b'\\', b'x', digits @ ..], _) if quoted => {
                let mut byte = [0];
                let decoded = hex::decode_to_slice(digits.get(..2).unwrap_or_default(), &mut byte);
                if decoded.is_err() || byte == [0] || byte == ORDINARY_NAME {
                    return Err(Fault::new(at..at + 2, "`\\x` needs two hex digits, from 02 to ff"));
                }
                word.push(&byte, true);
                4
            }
            ([b'~', b'/', ..], Some(variables)) if at_path_start => {
                push_variable(&mut word, b"HOME", variables, line, at..at + 1)?
            }
            ([b'$', b'{', name @ ..], Some(variables)) => {
                let Some(length) = name.iter().position(|&byte| byte == b'}') else {
                    return Err(Fault::new(at..at + 2, "this `${` is never closed").fix("add the `}`"));
                };
                push_variable(&mut word, &name[..length], variables, line, at..at + length + 3)?
            }
            ([byte, ..], _) if byte.is_ascii_control() => {
                let fault = Fault::new(at..at + 1, "a control character");
                return Err(
                    fault.fix(format!("remove it, or write it inside double quotes as `\\x{byte:02x}`"))
                );
            }
            _ => {
                word.push(&rest[..1], false);
                1
            }
        };
    }
    word.span = start..at;
    if !quoted && !word.bytes.is_ascii() {
        refuse_lookalikes(&word, &String::from_utf8_lossy(&line[start..at]))?;
    }
    Ok(word)
}

/// Returns how many bytes of the line the reference took.
fn push_variable(
    word: &mut Word,
    name: &[u8],
    variables: &Variables,
    line: &[u8],
    span: Range<usize>,
) -> Result<usize, Fault> {
    let Some((_, value)) = variables.iter().find(|(known, _)| known.as_bytes().eq_ignore_ascii_case(name))
    else {
        let name = printable(&name[..name.len().min(60)]);
        let known: Vec<_> = variables.iter().map(|&(known, _)| known).collect();
        let fault = Fault::new(span, format!("the variable `{name}` has no value here"));
        return Err(fault.fix(if known.is_empty() {
            "write the path out".into()
        } else {
            choose_from(&name, &known)
        }));
    };
    // A home at the root must not make `//`.
    if !(value == b"/" && line.get(span.end) == Some(&b'/')) {
        word.push(value, true);
    }
    Ok(span.len())
}

/// What word processors and web pages put in place of spaces and quotes would silently become part of a constant.
fn refuse_lookalikes(word: &Word, text: &str) -> Result<(), Fault> {
    if let Some(letter) = text.chars().find(|&letter| is_invisible(letter)) {
        let reason = format!("an invisible character or no-break space (U+{:04X})", u32::from(letter));
        return Err(word
            .fault(reason)
            .fix("use an ordinary space, or double quotes if it is part of the name"));
    }
    if text.starts_with(['“', '”', '„', '‘', '’']) {
        return Err(word.fault("a curly quote").fix("use straight double quotes: \"like this\""));
    }
    Ok(())
}

/// The bytes as one word that reads back as exactly them, even after `glob`, and is safe to print.
///
/// `None` if no constant can hold them.
pub fn quote(bytes: &[u8]) -> Option<String> {
    if bytes.is_empty() || bytes.len() > MAX_PATH || bytes.iter().any(|&byte| byte <= ORDINARY_NAME[0]) {
        return None;
    }
    if bytes.contains(&b'/')
        && bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+@:,=%".contains(byte))
    {
        return String::from_utf8(bytes.to_vec()).ok();
    }
    let hex = |bytes: &[u8]| bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    let mut text = String::from('"');
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '"' | '\\' | '$' | '~' => text.extend(['\\', letter]),
                // The single quote, so that a rule can be pasted between a shell's.
                _ if is_invisible(letter) || "*?['".contains(letter) => {
                    text += &hex(letter.to_string().as_bytes())
                }
                _ => text.push(letter),
            }
        }
        text += &hex(chunk.invalid());
    }
    Some(text + "\"")
}
