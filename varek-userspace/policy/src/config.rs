//! `varek.conf`: INI, with one section.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Fault, choose_from, shown};
use crate::files::read_text;
use crate::load::builtin;
use crate::syntax::lexer;
use crate::{Error, printable};

const SECTION: &[u8] = b"[varek]";
const KEYS: &[&str] = &["policy", "log_dir", "sign_key", "anchor", "spool", "run_as", "packs_dir"];

/// Relative paths are taken from the file's own folder, never from the workspace.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// A file, or the name of a built-in pack.
    pub policy: Option<PathBuf>,
    pub log_dir: Option<PathBuf>,
    pub sign_key: Option<PathBuf>,
    pub anchor: Option<PathBuf>,
    /// Where a forwarder of anchors keeps its queue; kept for that program.
    pub spool: Option<PathBuf>,
    pub run_as: Option<String>,
    pub packs_dir: Option<PathBuf>,
}

impl Config {
    /// A missing file sets nothing.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = existing_text(path)?;
        let file = shown(path);
        let mut config = Self::default();
        let mut seen = Vec::new();
        for line in lexer::lines(&file, &text) {
            let (number, line) = line?;
            let line = line.trim_ascii();
            let fail = |fault: Fault| fault.in_line(&file, number, line);
            let Some((key, value)) = entry(line).map_err(fail)? else { continue };
            if seen.contains(&key) {
                return Err(fail(
                    Fault::new(0..key.len(), format!("`{key}` is set twice")).fix("remove one"),
                ));
            }
            seen.push(key);
            let place = (!value.is_empty()).then(|| path.with_file_name(OsStr::from_bytes(value)));
            match key {
                "policy" if builtin::is_built_in(&printable(value)) => {
                    config.policy = Some(OsStr::from_bytes(value).into());
                }
                "policy" => config.policy = place,
                "log_dir" => config.log_dir = place,
                "sign_key" => config.sign_key = place,
                "anchor" => config.anchor = place,
                "spool" => config.spool = place,
                "packs_dir" => config.packs_dir = place,
                _ => config.run_as = place.map(|_| printable(value)),
            }
        }
        Ok(config)
    }

    /// The file's text with these keys set, and every other line kept. An empty value unsets a key.
    pub fn edited(path: &Path, changes: &[(&str, &OsStr)]) -> Result<Vec<u8>, Error> {
        let (file, old) = (shown(path), existing_text(path)?);
        let mut text = Vec::new();
        let mut has_section = false;
        for line in lexer::lines(&file, old.trim_ascii_end()).filter(|_| !old.is_empty()) {
            let line = line?.1;
            has_section |= line.trim_ascii().starts_with(b"[");
            let key = entry(line.trim_ascii()).ok().flatten().map(|(key, _)| key);
            if !changes.iter().any(|&(changed, _)| Some(changed) == key) {
                text.extend([line, b"\n"].concat());
            }
        }
        if !has_section {
            text.extend([SECTION, b"\n"].concat());
        }
        for &(key, value) in changes.iter().filter(|(_, value)| !value.is_empty()) {
            let line = [key.as_bytes(), b" = ", value.as_bytes()].concat();
            if line.iter().any(u8::is_ascii_control)
                || entry(&line).ok() != Some(Some((key, value.as_bytes())))
            {
                let value = printable(value.as_bytes());
                return Err(Error::Refused(format!(
                    "`{value}` cannot be written in {file}; choose a plainer name"
                )));
            }
            text.extend(line.into_iter().chain([b'\n']));
        }
        Ok(text)
    }
}

fn existing_text(path: &Path) -> Result<Vec<u8>, Error> {
    match read_text(path) {
        Err(Error::File { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        other => other,
    }
}

/// A trimmed line's key and value, unless it is blank, a comment or the section's heading.
fn entry(line: &[u8]) -> Result<Option<(&'static str, &[u8])>, Fault> {
    let starts_comment =
        |at: &usize| b"#;".contains(&line[*at]) && (*at == 0 || line[at - 1].is_ascii_whitespace());
    let line = line[..(0..line.len()).find(starts_comment).unwrap_or(line.len())].trim_ascii_end();
    if line.is_empty() || line.eq_ignore_ascii_case(SECTION) {
        return Ok(None);
    }
    let Some(equals) = line.iter().position(|byte| b"=:".contains(byte)) else {
        return Err(
            Fault::new(0..line.len(), "this is not a setting").fix("write `key = value`, under `[varek]`")
        );
    };
    let name = line[..equals].trim_ascii_end();
    let Some(key) = KEYS.iter().find(|key| key.as_bytes().eq_ignore_ascii_case(name)) else {
        let name = printable(&name[..name.len().min(60)]);
        return Err(Fault::new(0..equals, format!("unknown setting `{name}`")).fix(choose_from(&name, KEYS)));
    };
    let value = match line[equals + 1..].trim_ascii_start() {
        [b'"', inside @ .., b'"'] | [b'\'', inside @ .., b'\''] => inside,
        bare => bare,
    };
    let is_plain = String::from_utf8_lossy(value)
        .chars()
        .next()
        .is_none_or(|first| first.is_alphanumeric() || "/._".contains(first));
    if !is_plain {
        let fault = Fault::new(equals + 1..line.len(), "this value does not start as a path or a name does");
        return Err(fault.fix("write the whole path: `~` and variables are not expanded here"));
    }
    Ok(Some((key, value)))
}
