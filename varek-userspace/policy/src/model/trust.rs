//! Whose word is taken for who a user or an agent is.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{printable, quote};

/// One layer's `trust issuer` and `trust spiffe` lines. A token or an SVID must satisfy every layer that has a
/// line of its kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trust {
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ceiling: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub issuers: Vec<TrustedIssuer>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<TrustedDomain>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrustedIssuer {
    /// As written: a token's `iss` is compared with it byte for byte.
    pub url: String,
    pub audience: String,
    /// Where its keys are, if not where its discovery document says.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub jwks: Option<String>,
}

/// A SPIFFE trust domain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TrustedDomain {
    pub name: String,
    pub bundle: PathBuf,
}

/// An MCP server whose bearer tokens are verified. Every line that names a server must hold.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct McpResource {
    /// As written.
    pub url: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub audience: Option<String>,
}

fn word(bytes: impl AsRef<[u8]>) -> String {
    let bytes = bytes.as_ref();
    let is_plain = bytes.iter().all(|byte| byte.is_ascii_alphanumeric() || b"/._-+@:,=%?&".contains(byte));
    quote(bytes).filter(|_| !is_plain).unwrap_or_else(|| printable(bytes))
}

impl fmt::Display for TrustedIssuer {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "trust issuer {} audience {}", word(&self.url), word(&self.audience))?;
        self.jwks.iter().try_for_each(|url| write!(out, " jwks {}", word(url)))
    }
}

impl fmt::Display for TrustedDomain {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "trust spiffe {} bundle {}", self.name, word(self.bundle.as_os_str().as_encoded_bytes()))
    }
}

impl fmt::Display for McpResource {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "trust mcp-resource {}", word(&self.url))?;
        self.audience.iter().try_for_each(|audience| write!(out, " audience {}", word(audience)))
    }
}

impl Trust {
    /// As a policy would write them.
    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.issuers.iter().map(ToString::to_string).chain(self.domains.iter().map(ToString::to_string))
    }
}

/// Whether SPIFFE allows this as a trust domain's name.
pub fn is_trust_domain(name: &str) -> bool {
    let is_usable = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'-' | b'_');
    (1..=255).contains(&name.len()) && name.bytes().all(is_usable)
}
