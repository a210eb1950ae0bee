//! Questions as people write them, in `expect` lines and to `varek why`.

use std::net::SocketAddr;

use varek_common::flags;

use crate::syntax::host::check_name;
use crate::syntax::traffic::is_http_method;
use crate::syntax::url::{Url, port};
use crate::{Layers, Origin, Question, Settings, Verb, mcp_object, printable, request_object, server_url};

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
    Request,
    Mcp,
}

impl Access {
    pub const NAMED: &[(&str, Self)] = &[
        ("read", Self::Read),
        ("write", Self::Write),
        ("lookup", Self::Lookup),
        ("exec", Self::Exec),
        ("connect", Self::Connect),
        ("listen", Self::Listen),
        ("request", Self::Request),
        ("mcp", Self::Mcp),
    ];
}

/// A [`Question`] that owns its objects.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Open {
        path: Vec<u8>,
        flags: u32,
    },
    Lookup {
        path: Vec<u8>,
    },
    Exec {
        path: Vec<u8>,
        argv: Vec<Vec<u8>>,
    },
    Unix {
        path: Vec<u8>,
    },
    Connect(SocketAddr),
    Listen(SocketAddr),
    Host {
        name: String,
        port: u16,
    },
    /// A [`request_object`].
    Request(String),
    /// An [`mcp_object`].
    Mcp(String),
}

impl Probe {
    /// The flags with which a write is asked: those of a shell's `>`.
    pub const WRITE: u32 = flags::WRONLY | flags::CREAT | flags::TRUNC;

    /// The error says what is wrong with the target.
    pub fn new(access: Access, target: &[u8], arguments: &[Vec<u8>]) -> Result<Self, String> {
        if !matches!(access, Access::Exec | Access::Request | Access::Mcp) && !arguments.is_empty() {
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
        let words = || [target].into_iter().chain(arguments.iter().map(Vec::as_slice)).map(printable);
        Ok(match access {
            Access::Request => Self::request(&Vec::from_iter(words()).join(" "))?,
            Access::Mcp => match &Vec::from_iter(words())[..] {
                [url, method] => Self::Mcp(mcp_object(&server_url(url)?, method, "")),
                [url, method, name] => Self::Mcp(mcp_object(&server_url(url)?, method, name)),
                _ => return Err("write the server's URL, a method, and the tool's name if there is one".into()),
            },
            Access::Read => Self::Open { path, flags: 0 },
            Access::Write => Self::Open { path, flags: Self::WRITE },
            Access::Lookup => Self::Lookup { path },
            Access::Exec => Self::Exec { argv: [std::slice::from_ref(&path), arguments].concat(), path },
            Access::Connect => match target.strip_prefix(b"unix:") {
                Some(path) => Self::Unix { path: path.to_vec() },
                None => address().map(Self::Connect).or_else(|_| {
                    Self::host(&printable(target)).ok_or_else(|| {
                        let target = printable(target);
                        format!("`{target}` is not a name or a numeric address with a port, such as example.com:443 or [::1]:80")
                    })
                })?,
            },
            Access::Listen => Self::Listen(address()?),
        })
    }

    pub(crate) fn host(text: &str) -> Option<Self> {
        let (name, digits) = text.split_once(':')?;
        check_name(name).ok()?;
        Some(Self::Host { name: name.to_ascii_lowercase(), port: port(digits).ok()? })
    }

    fn request(text: &str) -> Result<Self, String> {
        let split = text.split_once(' ').filter(|(method, _)| is_http_method(method));
        let (method, url) =
            split.ok_or("write a method in capitals and a URL, as in \"GET https://example.com/\"")?;
        let Url { scheme, host, port, target } = Url::exact(url.trim())?;
        Ok(Self::Request(request_object(method, scheme, &host, port, target)))
    }

    /// The connection that a request or an MCP call needs, and which is decided first.
    pub fn connection(&self) -> Option<Self> {
        let (Self::Request(object) | Self::Mcp(object)) = self else { return None };
        Self::host(object.split('/').nth(2)?)
    }

    /// What a run asks in its place: only the connection where nothing is inspected, and a POST to an MCP server
    /// as a call of no method.
    pub fn as_decided(&self, settings: &Settings, layers: &Layers) -> Self {
        let Some(Self::Host { name, port }) = self.connection() else { return self.clone() };
        if !settings.proxy.as_ref().is_some_and(|proxy| proxy.ports.contains(&port) && proxy.inspects(&name))
        {
            return Self::Host { name, port };
        }
        let is_server = |url: &&str| layers.mcp_urls().any(|known| known == *url);
        let other = match self {
            Self::Request(object) => {
                object.strip_prefix("POST ").filter(is_server).map(|url| Self::Mcp(mcp_object(url, "", "")))
            }
            Self::Mcp(object) => object
                .split('#')
                .next()
                .filter(|url| !is_server(url))
                .map(|url| Self::Request(format!("POST {url}"))),
            _ => None,
        };
        other.unwrap_or_else(|| self.clone())
    }

    pub fn question(&self) -> Question<'_> {
        match self {
            Self::Host { name, port } => Question::Host { name, port: *port },
            Self::Request(object) => Question::Request { object: object.as_bytes() },
            Self::Mcp(object) => Question::Mcp { object: object.as_bytes() },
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
            Self::Host { name, port } => format!("{name}:{port}"),
            Self::Request(object) | Self::Mcp(object) => printable(object.as_bytes()),
        }
    }

    pub fn path_mut(&mut self) -> Option<&mut Vec<u8>> {
        match self {
            Self::Open { path, .. }
            | Self::Lookup { path }
            | Self::Exec { path, .. }
            | Self::Unix { path } => Some(path),
            _ => None,
        }
    }
}
