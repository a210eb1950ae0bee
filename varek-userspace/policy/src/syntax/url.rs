//! URLs in rules and questions. Nothing is normalised but the case of scheme and host, and the default port.

use super::host::{check_name, decimal};

pub(crate) struct Url<'a> {
    pub scheme: &'static str,
    /// In lowercase. It may start with `*.`.
    pub host: String,
    pub port: u16,
    /// The path and query as written, or nothing.
    pub target: &'a str,
}

impl<'a> Url<'a> {
    /// The error is a whole reason, with its fix.
    pub fn parse(text: &'a str) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or_default();
        let (scheme, default_port) = match &*scheme.to_ascii_lowercase() {
            "http" => ("http", 80),
            "https" => ("https", 443),
            _ => return Err("this is not a URL; start it with `https://` or `http://`".into()),
        };
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        if authority.contains(['@', '[']) {
            return Err("a URL takes a host name and a port here, with no user and no address".into());
        }
        let (host, port) = match authority.split_once(':') {
            Some((host, digits)) => (host, port(digits)?),
            None => (authority, default_port),
        };
        Ok(Self { scheme, host: host.to_ascii_lowercase(), port, target })
    }

    /// One with a name or a wildcard for its host.
    pub fn named(text: &'a str) -> Result<Self, String> {
        let url = Self::parse(text)?;
        check_name(url.host.strip_prefix("*.").unwrap_or(&url.host))?;
        Ok(url)
    }

    /// One that a client could ask for.
    pub fn exact(text: &'a str) -> Result<Self, String> {
        let mut url = Self::parse(text)?;
        check_name(&url.host)?;
        if url.target.is_empty() {
            url.target = "/";
        }
        check_target(url.target).map(|()| url)
    }

    pub fn server(text: &'a str) -> Result<Self, String> {
        if text.contains(['*', '?', '[']) {
            return Err("an MCP server's URL has no wildcard and no query".into());
        }
        Self::exact(text)
    }
}

impl std::fmt::Display for Url<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}://{}:{}{}", self.scheme, self.host, self.port, self.target)
    }
}

/// An MCP server's URL as rules and objects spell it: `scheme://host:port/path`. The error says what is wrong.
pub fn server_url(text: &str) -> Result<String, String> {
    Url::server(text).map(|url| url.to_string())
}

/// A URL's `host:port`. The error says what is wrong.
pub fn url_authority(text: &str) -> Result<String, String> {
    Url::parse(text).map(|url| format!("{}:{}", url.host, url.port))
}

pub(crate) fn port(digits: &str) -> Result<u16, String> {
    let port = decimal(digits, u16::MAX.into()).filter(|&port| port > 0);
    port.map(|port| port as u16).ok_or_else(|| format!("`{digits}` is not a port; write 1 to 65535"))
}

/// Refuses a path and query that servers read in different ways. The error says what is wrong.
pub fn check_target(target: &str) -> Result<(), String> {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let escapes = |text: &'_ str| -> Option<Vec<u8>> {
        let digits = text.split('%').skip(1).map(|rest| hex::decode(rest.get(..2)?).ok()?.pop());
        digits.collect()
    };
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-._~\\".contains(byte);
    let problem = if !path.starts_with('/') {
        "needs a path; write `/**` for every one"
    } else if !target.bytes().all(|byte| byte.is_ascii_graphic()) {
        "holds a space or a byte outside ASCII; write it with `%` escapes"
    } else if target.contains(['\\', ';', '#']) || query.contains('?') {
        "holds `\\`, `;`, `#` or a second `?`"
    } else if path.contains("//") || path.split('/').any(|segment| matches!(segment, "." | "..")) {
        "has an empty, `.` or `..` segment"
    } else if escapes(target).is_none() {
        "has a `%` without two hex digits"
    } else if escapes(path).is_some_and(|bytes| bytes.contains(&b'/')) {
        "escapes `/`; a host that needs this, as npm's registry does, takes `proxy passthrough host NAME`"
    } else if escapes(path).is_some_and(|bytes| bytes.iter().any(is_plain)) {
        "escapes `\\` or a character that needs no escape"
    } else {
        return Ok(());
    };
    Err(format!("the URL {problem}"))
}
