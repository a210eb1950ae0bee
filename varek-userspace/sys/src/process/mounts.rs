//! A process's `mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::errno::Errno;

/// One line of it.
#[derive(Clone, Copy, Debug)]
pub struct Mount<'a> {
    pub id: u64,
    /// `MAJOR:MINOR`.
    pub device: &'a [u8],
    /// The type of file system.
    pub kind: &'a [u8],
    root: &'a [u8],
    point: &'a [u8],
}

impl<'a> Mount<'a> {
    /// `EIO` if any line is malformed.
    pub fn all_in(mountinfo: &'a [u8]) -> nix::Result<Vec<Self>> {
        let lines = mountinfo.split(|&byte| byte == b'\n').filter(|line| !line.is_empty());
        lines.map(|line| Self::parse(line).ok_or(Errno::EIO)).collect()
    }

    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        Some(Self {
            id: str::from_utf8(fields.next()?).ok()?.parse().ok()?,
            device: fields.nth(1)?,
            root: fields.next()?,
            point: fields.next()?,
            kind: fields.skip_while(|field| field != b"-").nth(1)?,
        })
    }

    /// What the mount shows, as its file system names it.
    pub fn root(&self) -> PathBuf {
        unescape(self.root)
    }

    pub fn point(&self) -> PathBuf {
        unescape(self.point)
    }
}

/// The kernel writes blanks and backslashes as `\` and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at(piece.len().min(3));
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}
