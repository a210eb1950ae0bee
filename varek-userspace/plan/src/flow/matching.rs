//! A flow rule's `match` lines.

use std::net::Ipv6Addr;

use varek_policy::{Pattern, Token, check_target, printable};

use crate::Step;
use crate::call::{MCP_CALL, NET_CONNECT};

pub const TARGET: &str = "target";
pub const PARTS: &[(&str, Part)] =
    &[("scheme", Part::Scheme), ("host", Part::Host), ("port", Part::Port), ("path", Part::Path)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Scheme,
    Host,
    Port,
    Path,
}

#[derive(Clone, Debug)]
pub struct Match {
    pub key: String,
    part: Option<Part>,
    /// As written, and with its host in lowercase if that differs.
    patterns: Vec<Pattern>,
}

impl Match {
    /// `kind` is its rule's.
    pub fn new(kind: &str, key: String, part: Option<Part>, glob: &[u8]) -> Self {
        // Schemes and hosts are compared in lowercase, so a capital in one would never match.
        let caseless = match (part, kind) {
            (Some(Part::Scheme | Part::Host), _) => glob.len(),
            (None, NET_CONNECT | MCP_CALL) if key == TARGET => {
                let host = glob.windows(3).position(|it| it == b"://").map_or(0, |at| at + 3);
                host + glob[host..].iter().take_while(|&&byte| byte != b'/').count()
            }
            _ => 0,
        };
        let mut globs =
            vec![glob.to_vec(), [&glob[..caseless].to_ascii_lowercase(), &glob[caseless..]].concat()];
        globs.dedup();
        let token = |byte| match byte {
            b'*' => Token::Any,
            b'?' => Token::Set((0..=255).collect()),
            _ => Token::Literal(vec![byte]),
        };
        let patterns = globs.into_iter().map(|glob| Pattern(glob.into_iter().map(token).collect()));
        Self { key, part, patterns: patterns.collect() }
    }

    /// `target` is the step's, in its canonical spelling. The error says that a URL is ambiguous.
    pub fn holds(&self, step: &Step, target: &[u8]) -> Result<bool, String> {
        let is_target = self.key == TARGET;
        let value = if is_target { Some(target) } else { step.fields.get(&self.key).map(Vec::as_slice) };
        let Some(value) = value.filter(|value| !value.is_empty() || self.part.is_none()) else {
            return Ok(false);
        };
        let fits = |text: &[u8]| self.patterns.iter().any(|pattern| varek_solver::matches(pattern, text));
        let text = printable(value);
        let Some(part) = self.part else {
            // A server's canonical URL spells the port, which people leave out.
            let usual =
                [("https:", ":443/"), ("http:", ":80/")].into_iter().filter(|it| text.starts_with(it.0));
            let mut short = usual.map(|(_, port)| text.replacen(port, "/", 1));
            return Ok(
                fits(value) || (is_target && step.kind == MCP_CALL && short.any(|it| fits(it.as_bytes())))
            );
        };
        let url = match is_target && step.kind == NET_CONNECT {
            true if text.starts_with("unix:/") => return Ok(false),
            true => split(&format!("tcp://{text}"), part),
            false => split(&text, part).filter(|_| value.iter().all(u8::is_ascii_graphic)),
        };
        let ambiguous =
            || format!("a flow rule reads `{}` as a URL, and readers could differ on this one", self.key);
        Ok(fits(url.ok_or_else(ambiguous)?.as_bytes()))
    }
}

/// One part of a URL that has no user, no escapes in its host, and nothing in its path that a server would fold.
fn split(url: &str, part: Part) -> Option<String> {
    let (scheme, rest) = url.split('#').next()?.split_once("://")?;
    let (authority, target) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
    let (scheme, authority) = (scheme.to_ascii_lowercase(), authority.to_ascii_lowercase());
    let (host, port) = match (authority.rsplit_once(':').filter(|_| !authority.ends_with(']')), &*scheme) {
        (Some((host, port)), _) => (host, port.parse::<u16>().ok()?.to_string()),
        (None, "http" | "ws") => (&*authority, "80".into()),
        (None, "https" | "wss") => (&*authority, "443".into()),
        (None, _) => (&*authority, String::new()),
    };
    let is_plain = |text: &str, others: &[u8]| {
        !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
    };
    let host = match host.strip_prefix('[') {
        Some(address) => format!("[{}]", address.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?),
        None => host.split('.').all(|label| is_plain(label, b"-_")).then(|| host.into())?,
    };
    let path = target.split('?').next().filter(|path| !path.is_empty()).unwrap_or("/");
    (is_plain(&scheme, b"+-.") && check_target(path).is_ok()).then(|| match part {
        Part::Scheme => scheme,
        Part::Host => host,
        Part::Port => port,
        Part::Path => path.into(),
    })
}
