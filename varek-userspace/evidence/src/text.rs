//! An agent's bytes as text that is harmless on a terminal.

use std::fmt::Write;
use std::path::Path;

use crate::redact::redact;

/// Redacts secrets, then escapes backslashes, invalid UTF-8 and whatever a terminal would act on.
pub fn display_safe(bytes: impl AsRef<[u8]>) -> String {
    let mut shown = String::new();
    for chunk in redact(bytes.as_ref()).utf8_chunks() {
        for character in chunk.valid().chars() {
            if character == '\\' || acts_on_terminal(character) {
                shown.extend(character.escape_default());
            } else {
                shown.push(character);
            }
        }
        for byte in chunk.invalid() {
            let _ = write!(shown, "\\x{byte:02x}");
        }
    }
    shown
}

pub fn display_path(path: &Path) -> String {
    display_safe(path.as_os_str().as_encoded_bytes())
}

/// Controls, line separators, and the invisible marks that reorder or hide text.
pub(crate) fn acts_on_terminal(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{2060}'..='\u{2069}' | '\u{feff}' | '\u{e0000}'..='\u{e007f}')
}
