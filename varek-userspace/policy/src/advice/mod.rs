//! From calls back to rules: the line that would allow one, and a draft for a whole run.

mod draft;
mod fold;

use std::net::SocketAddr;

pub use draft::Draft;
use varek_common::{Action, flags};

use crate::load::lines::constant;
use crate::syntax::traffic::is_http_method;
use crate::syntax::url::Url;
use crate::{Probe, quote, server_url};

impl Probe {
    /// What a recorded call asked. `None` if no rule can name its object, as with a pipe.
    pub fn of_call(action: Action, object: &[u8], flags: u32) -> Option<Self> {
        let address = || str::from_utf8(object).ok()?.parse::<SocketAddr>().ok();
        let absolute = |path: &[u8]| path.starts_with(b"/").then(|| path.to_vec());
        Some(match action {
            Action::Connect | Action::Send => match object.strip_prefix(b"unix:").unwrap_or(object) {
                path @ [b'/', ..] => Self::Unix { path: path.to_vec() },
                // A refused lookup has no port, and nearly every client wants this one.
                name if !name.contains(&b':') => Self::host(&format!("{}:443", str::from_utf8(name).ok()?))?,
                _ => address().map(Self::Connect).or_else(|| Self::host(str::from_utf8(object).ok()?))?,
            },
            Action::Proxy => Self::host(str::from_utf8(object).ok()?)?,
            Action::Request => Self::Request(String::from_utf8(object.to_vec()).ok()?),
            Action::Mcp => Self::Mcp(String::from_utf8(object.to_vec()).ok()?),
            Action::Bind => Self::Listen(address()?),
            Action::Exec | Action::Map => Self::Exec { path: absolute(object)?, argv: Vec::new() },
            _ if action.is_lookup() => Self::Lookup { path: absolute(object)? },
            _ => Self::Open { path: absolute(object)?, flags },
        })
    }

    /// Whether it goes to a name server, which would carry any data out and hide the hosts that were wanted.
    pub fn is_name_lookup(&self) -> bool {
        matches!(self, Self::Connect(address) if address.port() == 53)
    }

    /// `O_TMPFILE` is decided on its folder with a final `/`.
    fn is_nameless_file(&self) -> bool {
        matches!(self, Self::Open { path, .. } if path.len() > 1 && path.ends_with(b"/"))
    }

    /// The line that allows this on its one object. It is safe to print, and holds no single quote.
    pub fn rule(&self) -> Option<String> {
        Some(match self {
            Self::Open { path, .. } if self.is_nameless_file() => format!("allow path {}", quote(path)?),
            Self::Open { path, flags } if flags & flags::WRITING != 0 => {
                format!("allow path exact {}", quote(path)?)
            }
            // A program that looks at a file usually reads it next.
            Self::Open { path, .. } | Self::Lookup { path } => {
                format!("allow path exact {} readonly", quote(path)?)
            }
            Self::Exec { path, .. } => format!("allow exec {}", quote(path)?),
            Self::Unix { path } => format!("allow host {}", quote(&[b"unix:", &path[..]].concat())?),
            Self::Connect(address) => format!("allow host {}", SocketAddr::new(address.ip(), address.port())),
            Self::Host { .. } => format!("allow host {}", self.object()),
            Self::Request(object) => {
                // Records keep no query, so the rule admits any.
                let (asked, query) =
                    object.split_once('?').map_or((&**object, ""), |(asked, _)| (asked, "?**"));
                let (method, url) = asked.split_once(' ').filter(|(method, _)| is_http_method(method))?;
                format!(
                    "allow request {method} {}",
                    constant(Url::exact(url).ok()?.to_string().as_bytes(), query)?
                )
            }
            Self::Mcp(object) => {
                let [url, method, name] = Vec::from_iter(object.split('#'))[..] else { return None };
                let is_plain = |text: &str| {
                    !text.is_empty()
                        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_./-".contains(&byte))
                };
                let url = quote(server_url(url).ok().filter(|_| is_plain(method))?.as_bytes())?;
                let name = match name {
                    "" => String::new(),
                    _ if is_plain(name) && !name.eq_ignore_ascii_case("because") => name.into(),
                    // Bare, a word with `=` is an option.
                    _ => quote(name.as_bytes())
                        .map(|word| if word.starts_with('"') { word } else { format!("\"{word}\"") })?,
                };
                format!("allow mcp {url} {method} {name}").trim_end().into()
            }
            Self::Listen(address) => {
                format!("allow listen {}", SocketAddr::new(address.ip(), address.port()))
            }
        })
    }
}
