//! `trust` lines.

use super::declare::{Declared, clean_path, room};
use super::host::check_name;
use super::lexer::{Word, Words};
use super::traffic::Server;
use super::url::Url;
use crate::error::Fault;
use crate::{McpResource, Origin, TrustedDomain, TrustedIssuer, is_trust_domain};

/// Of each kind, in one layer.
const MAX_LINES: usize = 8;

type Reader = fn(&mut Declared, Word, &mut Words, Origin) -> Result<(), Fault>;

const KINDS: &[(&str, (Reader, &str))] = &[
    ("issuer", (issuer, "the issuer's URL, such as https://login.example.com")),
    ("spiffe", (spiffe, "a trust domain such as example.org")),
    ("mcp-resource", (mcp_resource, "the server's URL")),
];

pub(super) fn parse(words: &mut Words, origin: Origin, declared: &mut Declared) -> Result<(), Fault> {
    let (read, what) = words.choose("kind of trust", KINDS)?;
    read(declared, words.need(what)?, words, origin)
}

fn issuer(declared: &mut Declared, word: Word, words: &mut Words, _: Origin) -> Result<(), Fault> {
    room(declared.trust.issuers.len(), MAX_LINES, "trusted issuers", &word)?;
    let url = https(&word)?;
    if url.contains('?') {
        return Err(word.fault("an issuer's URL has no query").fix("write the `iss` of its tokens"));
    }
    words.choose("word", &[("audience", ())])?;
    let audience = audience(&words.need("the `aud` of the tokens meant for VAREK")?)?;
    let jwks = optional(words, "jwks", "the URL of the issuer's keys")?.as_ref().map(https).transpose()?;
    declared.trust.issuers.push(TrustedIssuer { url, audience, jwks });
    Ok(())
}

fn spiffe(declared: &mut Declared, word: Word, words: &mut Words, _: Origin) -> Result<(), Fault> {
    room(declared.trust.domains.len(), MAX_LINES, "trust domains", &word)?;
    let name = word.text();
    if !is_trust_domain(&name) {
        return Err(word
            .fault("this is not a trust domain")
            .fix("write small letters, digits and `.-_`, without `spiffe://` or a path"));
    }
    words.choose("word", &[("bundle", ())])?;
    let bundle = clean_path(&words.need("the path of the domain's certificates")?)?;
    declared.trust.domains.push(TrustedDomain { name, bundle });
    Ok(())
}

fn mcp_resource(declared: &mut Declared, word: Word, words: &mut Words, origin: Origin) -> Result<(), Fault> {
    room(declared.mcp_resources.len(), MAX_LINES, "trusted MCP resources", &word)?;
    let url = https(&word)?;
    let Url { host, port, .. } = Url::server(&url).map_err(|reason| word.fault(reason))?;
    let audience =
        optional(words, "audience", "the `aud` of its tokens")?.as_ref().map(audience).transpose()?;
    declared.servers.push((origin, Server { is_https: true, host, port }));
    declared.mcp_resources.push(McpResource { url, audience });
    Ok(())
}

/// The word after `keyword`, unless the line has ended.
fn optional(words: &mut Words, keyword: &str, what: &str) -> Result<Option<Word>, Fault> {
    if words.peek().is_none() {
        return Ok(None);
    }
    words.choose("word", &[(keyword, ())])?;
    words.need(what).map(Some)
}

fn https(word: &Word) -> Result<String, Fault> {
    let text = word.text();
    let url = Url::parse(&text).map_err(|reason| word.fault(reason))?;
    if url.scheme != "https" {
        return Err(word.fault("trust is placed only in `https://` URLs"));
    } else if !word.bytes.iter().all(|byte| byte.is_ascii_graphic() && *byte != b'#') {
        return Err(word.fault("the URL holds a space, a `#` or a byte outside ASCII"));
    } else if url.host.parse::<std::net::Ipv4Addr>().is_err() {
        check_name(&url.host).map_err(|reason| word.fault(reason))?;
    }
    Ok(text)
}

fn audience(word: &Word) -> Result<String, Fault> {
    let text = word.text();
    match !text.is_empty() && text.as_bytes() == word.bytes {
        true => Ok(text),
        false => Err(word.fault("an audience is printable UTF-8 text")),
    }
}
