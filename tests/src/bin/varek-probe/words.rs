//! What the words of an operation stand for.

use std::collections::BTreeMap;
use std::ffi::{CString, OsString};
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::{Arc, Mutex};

use nix::fcntl::OFlag;

static HELD: Mutex<BTreeMap<String, Arc<File>>> = Mutex::new(BTreeMap::new());

pub fn hold(name: &str, descriptor: impl Into<OwnedFd>) -> String {
    HELD.lock().unwrap().insert(name.to_owned(), Arc::new(descriptor.into().into()));
    String::new()
}

pub fn held(name: &str) -> io::Result<Arc<File>> {
    HELD.lock().unwrap().get(name).cloned().ok_or_else(|| io::Error::other("not held"))
}

pub fn release(name: &str) -> Option<Arc<File>> {
    HELD.lock().unwrap().remove(name)
}

pub fn bytes(word: &str) -> Vec<u8> {
    let mut word = word.to_owned();
    if word.contains('{') {
        for (name, file) in HELD.lock().unwrap().iter() {
            word = word.replace(&format!("{{{name}}}"), &file.as_raw_fd().to_string());
        }
    }
    let mut pieces = word.split('%');
    let mut bytes = pieces.next().unwrap_or_default().as_bytes().to_vec();
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).expect("% takes two hex digits"));
        bytes.extend(piece[2..].bytes());
    }
    bytes
}

pub fn path(word: &str) -> PathBuf {
    OsString::from_vec(bytes(word)).into()
}

pub fn c_string(word: &str) -> io::Result<CString> {
    Ok(CString::new(bytes(word))?)
}

pub fn parse<T: FromStr<Err: Display>>(word: &str) -> io::Result<T> {
    word.parse().map_err(|error| io::Error::other(format!("{word}: {error}")))
}

pub fn octal(word: &str) -> io::Result<u32> {
    u32::from_str_radix(word, 8).map_err(io::Error::other)
}

/// Names without their `O_`, such as `WRONLY,CREAT`, or raw bits in hex.
pub fn open_flags(word: &str) -> io::Result<OFlag> {
    word.split(',').try_fold(OFlag::empty(), |flags, name| {
        let raw = || i32::from_str_radix(name.strip_prefix("0x")?, 16).ok().map(OFlag::from_bits_retain);
        let flag = OFlag::from_name(&format!("O_{name}")).or_else(raw);
        Ok(flags | flag.ok_or_else(|| io::Error::other(format!("no flag {name}")))?)
    })
}

/// Bytes as one line of an answer.
pub fn text(bytes: impl AsRef<[u8]>) -> String {
    bytes.as_ref().trim_ascii_end().escape_ascii().to_string()
}
