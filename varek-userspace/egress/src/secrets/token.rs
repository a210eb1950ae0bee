//! Binding bearer tokens to their MCP servers. A token's signature is checked only for a trusted resource.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hyper::header::{AUTHORIZATION, HeaderMap};
use varek_evidence::Reason;
use varek_evidence::now_seconds as now;
use varek_identity::{check_unsigned, token_sha256};
use varek_policy::{McpResource, server_url};

use super::fetcher::Fetcher;
use super::resource::Resource;
use super::{Secret, alike, names_server};
use crate::Failure;
use crate::refusal::Refusal;

pub struct Tokens {
    trusted: Vec<Trusted>,
    user_token_sha256: Option<String>,
}

/// One `trust mcp-resource` line.
struct Trusted {
    url: String,
    audience: Option<String>,
    resource: Resource,
}

impl Tokens {
    pub fn new(user_token_sha256: Option<String>) -> Self {
        Self { trusted: Vec::new(), user_token_sha256 }
    }

    /// Fetches each server's metadata and its issuers' keys, all at once, on other threads.
    pub async fn trust(
        &mut self,
        lines: &[McpResource],
        servers: Fetcher,
        issuers: Fetcher,
    ) -> Result<(), Failure> {
        let start = |line: &McpResource| {
            let (url, servers, issuers) = (line.url.clone(), servers.clone(), issuers.clone());
            tokio::task::spawn_blocking(move || Resource::discover(&url, &servers, &issuers))
        };
        for (line, discovery) in lines.iter().zip(Vec::from_iter(lines.iter().map(start))) {
            let resource = discovery.await?.map_err(|why| format!("cannot follow `{line}`: {why}"))?;
            self.trusted.push(Trusted {
                url: server_url(&line.url)?,
                audience: line.audience.clone(),
                resource,
            });
        }
        Ok(())
    }

    /// `url` is a `scheme://host:port/path`, here and below.
    pub fn trusts(&self, url: &str) -> bool {
        self.lines(url).next().is_some()
    }

    /// Accepts an unexpired JWT for this server. The error continues a sentence that starts with the token.
    pub fn check(&self, token: &str, url: &str) -> Result<(), String> {
        let checked = match self.trusts(url) {
            true => self
                .lines(url)
                .try_for_each(|line| line.resource.verify(token, |claimed| line.is_for(claimed))),
            false => check_unsigned(token, |claimed| names_server(claimed, url), now()),
        };
        checked.map_err(|flaw| flaw.to_string()).and_then(|()| self.check_not_users(token))
    }

    pub fn check_not_users(&self, token: &str) -> Result<(), String> {
        match self.user_token_sha256.as_ref().is_some_and(|users| *users == token_sha256(token)) {
            true => Err("is the user's, which is for VAREK and not for a server".into()),
            false => Ok(()),
        }
    }

    /// The part of checking the agent's own token, or the `held` one, that may wait.
    pub async fn prepare(&self, url: &str, headers: &HeaderMap, held: Option<Secret>) {
        let value = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok());
        let own = value.and_then(|value| value.split_whitespace().last());
        for token in own.into_iter().chain(held.as_ref().map(|held| held.as_str())) {
            for line in self.lines(url) {
                line.resource.refresh_for(token).await;
            }
        }
    }

    /// Checks the token that the agent brings to an MCP server, if it brings one.
    pub fn check_own(&self, url: &str, headers: &HeaderMap) -> Result<(), Refusal> {
        let refuse =
            |why| Refusal::new(Reason::CredentialRefused, format!("the agent's own bearer token {why}"));
        let mut values = headers.get_all(AUTHORIZATION).iter();
        let Some(value) = values.next().map(|value| String::from_utf8_lossy(value.as_bytes())) else {
            return Ok(());
        };
        let words = Vec::from_iter(value.split([' ', '\t', ',']).filter(|word| !word.is_empty()));
        words.iter().try_for_each(|word| self.check_not_users(word)).map_err(refuse)?;
        let is_bearer = words.first().is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"));
        match words[..] {
            _ if values.next().is_some() => Err("is malformed: there are two Authorization headers".into()),
            [_, token] if is_bearer && (self.trusts(url) || looks_like_jwt(token)) => self.check(token, url),
            // An API key says nothing of its audience.
            [_, _] if is_bearer => Ok(()),
            _ if is_bearer || self.trusts(url) => Err("is malformed: write `Bearer` and one token".into()),
            _ => Ok(()),
        }
        .map_err(refuse)
    }

    fn lines(&self, url: &str) -> impl Iterator<Item = &Trusted> {
        self.trusted.iter().filter(move |line| alike(&line.url, url))
    }
}

impl Trusted {
    fn is_for(&self, claimed: &str) -> bool {
        self.audience
            .as_ref()
            .map_or_else(|| names_server(claimed, &self.url), |audience| audience == claimed)
    }
}

/// Every JSON Web Token starts with the encoding of `{`, and has a dot.
fn looks_like_jwt(token: &str) -> bool {
    let header = token.split_once('.').and_then(|(header, _)| URL_SAFE_NO_PAD.decode(header).ok());
    header.is_some_and(|header| header.trim_ascii_start().starts_with(b"{"))
}
