//! `proxy` and `credential` lines, and the names that rules refer to.

use super::host::check_name;
use super::lexer::{Word, Words};
use super::traffic::Server;
use super::url::{Url, port, server_url};
use crate::error::Fault;
use crate::links::as_path;
use crate::{Credential, McpResource, Origin, Proxy, Store, SubAgent, Trust};

const DEFAULT_PORTS: [u16; 2] = [80, 443];
const MAX_PORTS: usize = 16;
const MAX_PASSTHROUGH: usize = 64;
const MAX_CREDENTIALS: usize = 32;
const MAX_SUBAGENTS: usize = 32;

/// What a layer's texts have declared so far, each with its line.
#[derive(Clone, Debug, Default)]
pub(crate) struct Declared {
    /// Whether the proxy inspects.
    pub mode: Option<(bool, Origin)>,
    /// The first `proxy` line of another kind.
    pub proxy_detail: Option<Origin>,
    ports: Option<Vec<u16>>,
    upstream: Option<(String, u16)>,
    pub passthrough: Vec<(String, Origin)>,
    pub credentials: Vec<(Credential, Origin)>,
    pub subagents: Vec<(SubAgent, Origin)>,
    /// Of each request or MCP rule, and each `trust mcp-resource`.
    pub servers: Vec<(Origin, Server)>,
    pub require_plan: bool,
    pub require_user: bool,
    pub trust: Trust,
    pub mcp_resources: Vec<McpResource>,
}

#[derive(Clone, Copy)]
enum ProxyLine {
    Mode { inspect: bool },
    Ports,
    Upstream,
    Passthrough,
}

const PROXY_LINES: &[(&str, ProxyLine)] = &[
    ("on", ProxyLine::Mode { inspect: false }),
    ("inspect", ProxyLine::Mode { inspect: true }),
    ("ports", ProxyLine::Ports),
    ("upstream", ProxyLine::Upstream),
    ("passthrough", ProxyLine::Passthrough),
];

impl Declared {
    pub fn proxy(&self) -> Option<Proxy> {
        Some(Proxy {
            inspect: self.mode.as_ref()?.0,
            ports: self.ports.clone().unwrap_or(DEFAULT_PORTS.into()),
            upstream: self.upstream.clone(),
            passthrough: self.passthrough.iter().map(|(name, _)| name.clone()).collect(),
            only: Vec::new(),
            keyed: Vec::new(),
        })
    }

    pub(super) fn proxy_line(&mut self, words: &mut Words, origin: Origin) -> Result<(), Fault> {
        let span = words.span.clone();
        let once = |is_known: bool, what: &str| match is_known {
            true => Err(Fault::new(span.clone(), format!("{what} may be given only once"))),
            false => Ok(()),
        };
        match words.choose("proxy setting", PROXY_LINES)? {
            ProxyLine::Mode { inspect } => {
                once(self.mode.is_some(), "`proxy on` or `proxy inspect`")?;
                self.mode = Some((inspect, origin));
                return Ok(());
            }
            ProxyLine::Ports => {
                once(self.ports.is_some(), "`proxy ports`")?;
                self.ports = Some(ports(words)?);
            }
            ProxyLine::Upstream => {
                once(self.upstream.is_some(), "`proxy upstream`")?;
                let word = words.need("a URL such as http://proxy.example.com:3128")?;
                self.upstream = Some(upstream(&word.text()).map_err(|reason| word.fault(reason))?);
            }
            ProxyLine::Passthrough => {
                words.choose("word", &[("host", ())])?;
                let word = words.need("a host name")?;
                let name = word.text().to_ascii_lowercase();
                check_name(&name)
                    .map_err(|reason| word.fault(reason).fix("write one name, without a port"))?;
                room(self.passthrough.len(), MAX_PASSTHROUGH, "hosts passed through", &word)?;
                self.passthrough.push((name, origin.clone()));
            }
        }
        self.proxy_detail.get_or_insert(origin);
        Ok(())
    }

    pub(super) fn credential(&mut self, words: &mut Words, origin: Origin) -> Result<(), Fault> {
        let word = words.need("the credential's name")?;
        let name = name(&word)?;
        unique(self.credentials.iter().map(|(known, origin)| (&known.name, origin)), &name, &word)?;
        room(self.credentials.len(), MAX_CREDENTIALS, "credentials", &word)?;
        words.choose("word", &[("from", ())])?;
        let store = store(&words.need("a store such as file:/etc/varek/token")?)?;
        let mut credential = Credential { name, store, audience: None, opaque: false };
        for word in words {
            match word.after("audience=") {
                Some(url) if credential.audience.is_none() => {
                    check_audience(&url)?;
                    credential.audience = Some(url.text());
                }
                None if word.is("opaque") && credential.audience.is_some() && !credential.opaque => {
                    credential.opaque = true;
                }
                _ => return Err(word.fault("only `audience=URL`, and then `opaque`, may follow the store")),
            }
        }
        self.credentials.push((credential, origin));
        Ok(())
    }

    pub(super) fn subagent(&mut self, subagent: SubAgent, word: &Word, origin: &Origin) -> Result<(), Fault> {
        unique(self.subagents.iter().map(|(known, origin)| (&known.name, origin)), &subagent.name, word)?;
        room(self.subagents.len(), MAX_SUBAGENTS, "sub-agents", word)?;
        self.subagents.push((subagent, origin.clone()));
        Ok(())
    }
}

/// The name of a credential or a sub-agent.
pub(super) fn name(word: &Word) -> Result<String, Fault> {
    let is_usable = |byte: &u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    match &word.bytes[..] {
        [b'a'..=b'z', rest @ ..] if rest.len() < 32 && rest.iter().all(is_usable) => Ok(word.text()),
        _ => Err(word
            .fault("this is not a name")
            .fix("write up to 32 small letters, digits and `_`, starting with a letter")),
    }
}

fn unique<'a>(
    mut known: impl Iterator<Item = (&'a String, &'a Origin)>,
    name: &str,
    word: &Word,
) -> Result<(), Fault> {
    let Some((_, Origin { file, line, .. })) = known.find(|(known, _)| *known == name) else { return Ok(()) };
    Err(word.fault(format!("`{name}` is already declared at {file}:{line}")))
}

pub(super) fn room(count: usize, most: usize, what: &str, word: &Word) -> Result<(), Fault> {
    if count < most { Ok(()) } else { Err(word.fault(format!("more than {most} {what}"))) }
}

fn ports(words: &mut Words) -> Result<Vec<u16>, Fault> {
    let mut ports = Vec::new();
    while ports.is_empty() || words.peek().is_some() {
        let word = words.need("a port")?;
        let port = port(&word.text()).map_err(|reason| word.fault(reason))?;
        room(ports.len(), MAX_PORTS, "proxied ports", &word)?;
        if ports.contains(&port) {
            return Err(word.fault("this port is given twice"));
        }
        ports.push(port);
    }
    Ok(ports)
}

fn upstream(text: &str) -> Result<(String, u16), String> {
    let url = Url::parse(text)?;
    if url.scheme != "http" || !matches!(url.target, "" | "/") || text.matches(':').count() != 2 {
        return Err("write the upstream proxy as http://HOST:PORT".into());
    }
    if url.host.parse::<std::net::Ipv4Addr>().is_err() {
        check_name(&url.host)?;
    }
    Ok((url.host, url.port))
}

fn check_audience(word: &Word) -> Result<(), Fault> {
    let url = server_url(&word.text()).map_err(|reason| word.fault(reason))?;
    if url.starts_with("https:") { Ok(()) } else { Err(word.fault("tokens go only to `https://` URLs")) }
}

/// A path that is absolute, and has no empty, `.` or `..` name.
pub(super) fn clean_path(word: &Word) -> Result<std::path::PathBuf, Fault> {
    let mut names = word.bytes.split(|&byte| byte == b'/');
    let is_clean = word.bytes.starts_with(b"/")
        && names.by_ref().skip(1).all(|name| !matches!(name, b"" | b"." | b".."));
    match str::from_utf8(&word.bytes) {
        Ok(_) if is_clean => Ok(as_path(&word.bytes).into()),
        _ => Err(word
            .fault("this is not a file's plain, absolute path")
            .fix("write it in UTF-8, without `.` or `..`")),
    }
}

fn store(word: &Word) -> Result<Store, Fault> {
    if let Some(path) = word.after("file:") {
        return clean_path(&path).map(Store::File);
    }
    let text = word.text();
    let (kind, reference) = text.split_once(':').unwrap_or_default();
    let is_plain = |text: &str, others: &[u8]| {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
    };
    let is_vault_path =
        |path: &str| path.split('/').all(|name| is_plain(name, b"-_.@+=~") && !matches!(name, "." | ".."));
    match (&*kind.to_ascii_lowercase(), reference.split_once('#')) {
        ("vault", Some((path, field))) if is_vault_path(path) && !field.is_empty() => {
            Ok(Store::Vault { path: path.into(), field: field.into() })
        }
        ("aws-sm", _)
            if reference.starts_with("arn:") && reference.split(':').nth(2) == Some("secretsmanager") =>
        {
            Ok(Store::AwsSm(reference.into()))
        }
        ("env", _) if is_plain(reference, b"_") => Ok(Store::Env(reference.into())),
        _ => Err(word
            .fault("this is not a secret's place")
            .fix("write file:/PATH, vault:PATH#FIELD, aws-sm:ARN[#FIELD] or env:VARIABLE")),
    }
}
