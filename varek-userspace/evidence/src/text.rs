//! An agent's bytes as text that is harmless on a terminal.

use std::path::Path;

use crate::redact::redact;

/// Redacts secrets, then escapes backslashes, invalid UTF-8 and whatever a terminal would act on.
pub fn display_safe(bytes: impl AsRef<[u8]>) -> String {
    // Escaping these two as well keeps different names apart.
    let mut distinct = Vec::new();
    for &byte in redact(bytes.as_ref()).iter() {
        match byte {
            b'\\' | b'\t' => distinct.extend(byte.escape_ascii()),
            _ => distinct.push(byte),
        }
    }
    varek_policy::printable(&distinct)
}

pub fn display_path(path: &Path) -> String {
    display_safe(path.as_os_str().as_encoded_bytes())
}
