//! Errors, rendered for a terminal.

use std::fmt::{self, Write};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use miette::{
    Diagnostic, GraphicalReportHandler, GraphicalTheme, MietteError, MietteSpanContents, SourceCode,
    SourceSpan, SpanContents,
};

/// How much of a long line is shown on each side of a fault, and of the fault itself.
const EXCERPT_BYTES: usize = 120;

/// `Display` is the whole message, and is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A fault in a file's text; starts `FILE:LINE: reason`.
    #[error("{0}")]
    Text(String),
    #[error("cannot {action} {path}: {cause}")]
    File { action: &'static str, path: String, cause: io::Error },
    /// The request cannot be honoured on this host, or from this folder.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    pub fn file(action: &'static str, path: &Path, cause: io::Error) -> Self {
        Self::File { action, path: shown(path), cause }
    }
}

/// The bytes as text that cannot drive a terminal or hide anything: all else is escaped.
pub fn printable(bytes: &[u8]) -> String {
    if bytes.iter().all(|byte| (b' '..=b'~').contains(byte)) {
        return String::from_utf8_lossy(bytes).into_owned();
    }
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '\t' => text.push(' '),
                _ if is_invisible(letter) => text.extend(letter.escape_default()),
                _ => text.push(letter),
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(text, "\\x{byte:02x}");
        }
    }
    text
}

pub fn shown(path: &Path) -> String {
    printable(path.as_os_str().as_bytes())
}

/// Controls, marks that reorder text, and spaces other than the ordinary one.
pub(crate) fn is_invisible(letter: char) -> bool {
    letter.is_control()
        || (letter.is_whitespace() && letter != ' ')
        || matches!(letter, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}')
        || matches!(letter, '\u{2060}'..='\u{2069}' | '\u{feff}')
}

/// Something wrong within one line.
#[derive(Debug)]
pub struct Fault {
    pub span: Range<usize>,
    pub reason: String,
    pub fix: Option<String>,
}

impl Fault {
    pub fn new(span: Range<usize>, reason: impl Into<String>) -> Self {
        Self { span, reason: reason.into(), fix: None }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn in_line(self, file: &str, number: u32, line: &[u8]) -> Error {
        let Range { start, end } = self.span;
        let end = end.min(start + EXCERPT_BYTES);
        let before = printable(&line[start.saturating_sub(EXCERPT_BYTES)..start]);
        let token = printable(&line[start..end]);
        let after = printable(line[end..line.len().min(end + EXCERPT_BYTES)].trim_ascii_end());
        let report = Report {
            headline: printable(format!("{file}:{number}: {}", self.reason).as_bytes()),
            span: (before.len(), token.len()).into(),
            excerpt: Excerpt { number, text: format!("{before}{token}{after} ") },
            fix: self.fix.map(|fix| printable(fix.as_bytes())),
        };
        let mut theme = GraphicalTheme::none();
        theme.characters.error.clear();
        let handler = GraphicalReportHandler::new_themed(theme).with_wrap_lines(false);
        let mut message = String::new();
        match handler.render_report(&mut message, &report) {
            Ok(()) => Error::Text(message.trim().to_owned()),
            Err(fmt::Error) => Error::Text(report.headline),
        }
    }
}

#[derive(Debug, Diagnostic, thiserror::Error)]
#[error("{headline}")]
struct Report {
    headline: String,
    #[source_code]
    excerpt: Excerpt,
    #[label]
    span: SourceSpan,
    #[help]
    fix: Option<String>,
}

/// One line, which keeps the number it has in its file.
#[derive(Debug)]
struct Excerpt {
    number: u32,
    text: String,
}

impl SourceCode for Excerpt {
    fn read_span<'a>(
        &'a self,
        span: &SourceSpan,
        before: usize,
        after: usize,
    ) -> Result<Box<dyn SpanContents<'a> + 'a>, MietteError> {
        let found = self.text.read_span(span, before, after)?;
        let line = self.number.saturating_sub(1) as usize;
        Ok(Box::new(MietteSpanContents::new(found.data(), *found.span(), line, found.column(), 1)))
    }
}

/// "did you mean" for a near miss, and otherwise the list.
pub fn choose_from(given: &str, choices: &[&str]) -> String {
    let given = given.to_ascii_lowercase();
    let distance = |choice: &&str| strsim::damerau_levenshtein(&given, &choice.to_ascii_lowercase());
    match choices.iter().copied().min_by_key(distance) {
        Some(near) if distance(&near) <= 1 + near.len() / 6 => format!("did you mean `{near}`?"),
        _ => format!("write one of: {}", choices.join(", ")),
    }
}
