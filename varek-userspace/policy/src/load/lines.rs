//! Policy text that is written for one run.

use std::path::Path;

use crate::links::as_bytes;
use crate::quote;

#[derive(Default)]
pub(crate) struct Lines {
    pub text: String,
    /// Whether a deny was left out, because no constant can hold its path.
    pub lost_a_deny: bool,
}

impl Lines {
    /// Adds `START PATH+TAIL OPTIONS`. The path stands for itself; the tail may hold wildcards.
    pub fn add(&mut self, start: &str, path: &Path, tail: &str, options: &str) {
        match constant(as_bytes(path), tail) {
            Some(constant) => {
                self.text += &format!("{}\n", format!("{start} {constant} {options}").trim_end())
            }
            None => self.lost_a_deny |= start.starts_with("deny"),
        }
    }

    pub fn add_launchable(&mut self, folder: &Path) {
        self.add("allow path exact", folder, "", "readonly");
        self.add("allow path", folder, "/", "readonly");
        self.add("allow exec prefix", folder, "/", "");
    }
}

/// One word: the bytes, quoted if they need it, then the tail as it is.
pub(crate) fn constant(bytes: &[u8], tail: &str) -> Option<String> {
    let mut word = quote(bytes)?;
    let tail = tail.strip_prefix('/').filter(|_| bytes.ends_with(b"/")).unwrap_or(tail);
    word.insert_str(word.len() - usize::from(word.starts_with('"')), tail);
    Some(word)
}
