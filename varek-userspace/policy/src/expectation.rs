//! Questions as people write them, in `expect` lines and to `varek why`.

use std::net::SocketAddr;

use varek_common::flags;

use crate::{Origin, Question, Verb, printable};

/// An `expect` line. `Allow` wants SATISFIED; `Deny` wants anything else.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expectation {
    pub verb: Verb,
    pub probe: Probe,
    pub origin: Origin,
}

impl Expectation {
    pub fn question(&self) -> Question<'_> {
        self.probe.question()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Lookup,
    Exec,
    Connect,
    Listen,
}

impl Access {
    pub const NAMED: &[(&str, Self)] = &[
        ("read", Self::Read),
        ("write", Self::Write),
        ("lookup", Self::Lookup),
        ("exec", Self::Exec),
        ("connect", Self::Connect),
        ("listen", Self::Listen),
    ];
}

/// A [`Question`] that owns its objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Open { path: Vec<u8>, flags: u32 },
    Lookup { path: Vec<u8> },
    Exec { path: Vec<u8>, argv: Vec<Vec<u8>> },
    Unix { path: Vec<u8> },
    Connect(SocketAddr),
    Listen(SocketAddr),
}

impl Probe {
    /// The flags with which a write is asked: those of a shell's `>`.
    pub const WRITE: u32 = flags::WRONLY | flags::CREAT | flags::TRUNC;

    /// The error says what is wrong with the target.
    pub fn new(access: Access, target: &[u8], arguments: &[Vec<u8>]) -> Result<Self, String> {
        if access != Access::Exec && !arguments.is_empty() {
            return Err("only `exec` takes arguments; put a target with spaces in double quotes".into());
        }
        let path = target.to_vec();
        let address = || {
            let parsed = str::from_utf8(target).ok().and_then(|text| text.parse().ok());
            parsed.ok_or_else(|| {
                let target = printable(target);
                format!("`{target}` is not a numeric address with a port, such as 127.0.0.1:80 or [::1]:80")
            })
        };
        Ok(match access {
            Access::Read => Self::Open { path, flags: 0 },
            Access::Write => Self::Open { path, flags: Self::WRITE },
            Access::Lookup => Self::Lookup { path },
            Access::Exec => Self::Exec { argv: [std::slice::from_ref(&path), arguments].concat(), path },
            Access::Connect => match target.strip_prefix(b"unix:") {
                Some(path) => Self::Unix { path: path.to_vec() },
                None => Self::Connect(address()?),
            },
            Access::Listen => Self::Listen(address()?),
        })
    }

    pub fn question(&self) -> Question<'_> {
        match self {
            Self::Open { path, flags } => Question::Open { path, flags: *flags },
            Self::Lookup { path } => Question::Lookup { path },
            Self::Exec { path, argv } => Question::Exec { path, argv, first: false },
            Self::Unix { path } => Question::Unix { path },
            Self::Connect(address) => Question::Connect(*address),
            Self::Listen(address) => Question::Listen(*address),
        }
    }

    /// What the question is about, safe to print.
    pub fn object(&self) -> String {
        match self {
            Self::Open { path, .. } | Self::Lookup { path } | Self::Exec { path, .. } => printable(path),
            Self::Unix { path } => format!("unix:{}", printable(path)),
            Self::Connect(address) | Self::Listen(address) => address.to_string(),
        }
    }

    pub fn path_mut(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Open { path, .. }
            | Self::Lookup { path }
            | Self::Exec { path, .. }
            | Self::Unix { path } => Some(path),
            Self::Connect(_) | Self::Listen(_) => None,
        }
    }
}
