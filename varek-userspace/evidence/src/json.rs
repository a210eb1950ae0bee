//! JSON that is valid whatever the bytes, and harmless when a terminal shows it.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};

/// One compact line, without its end.
pub fn to_json(value: &impl Serialize) -> String {
    let mut line = Vec::new();
    push_value(&mut line, value);
    String::from_utf8(line).expect("JSON is UTF-8")
}

pub(crate) fn push_value(line: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    value.serialize(&mut Serializer::with_formatter(line, Harmless)).expect("every map has text for keys");
}

/// Writes `,"name":"text"`. Bytes that are not UTF-8 also get `,"name_hex":"..."`, which restores them exactly.
pub(crate) fn push_bytes_field(line: &mut Vec<u8>, name: &str, bytes: &[u8]) {
    push(line, &[",\"", name, "\":"]);
    if is_plain(bytes) {
        line.push(b'"');
        line.extend_from_slice(bytes);
        line.push(b'"');
        return;
    }
    push_value(line, &String::from_utf8_lossy(bytes));
    if str::from_utf8(bytes).is_err() {
        push(line, &[",\"", name, "_hex\":\"", &hex::encode(bytes), "\""]);
    }
}

#[inline(always)]
pub(crate) fn push(line: &mut Vec<u8>, parts: &[&str]) {
    for part in parts {
        line.extend_from_slice(part.as_bytes());
    }
}

#[inline(always)]
pub(crate) fn push_number(line: &mut Vec<u8>, before: &str, number: impl itoa::Integer) {
    push(line, &[before, itoa::Buffer::new().format(number)]);
}

/// No early exit, so that it vectorises.
fn is_plain(bytes: &[u8]) -> bool {
    bytes
        .iter()
        .fold(true, |plain, &byte| plain & matches!(byte, b' '..=b'~') & (byte != b'"') & (byte != b'\\'))
}

struct Harmless;

impl Formatter for Harmless {
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> io::Result<()> {
        if is_plain(text.as_bytes()) {
            return out.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|character| match character != '\'' && character.escape_debug().len() > 1 {
            true => {
                character.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))
            }
            false => out.write_all(character.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}
