//! What request and MCP rules match.

use super::host::name_start;
use super::lexer::{Word, Words};
use super::pattern::{Subject, glob};
use super::url::{Url, check_target};
use crate::error::Fault;
use crate::{Kind, Pattern, Rule, Token, Verb};

const MAX_HTTP_METHOD: usize = 20;
const MAX_MCP_METHOD: usize = 128;

/// Where the requests of a rule go.
#[derive(Clone, Debug)]
pub(crate) struct Server {
    pub is_https: bool,
    /// It may start with `*.`.
    pub host: String,
    pub port: u16,
}

impl Server {
    fn of(url: Url) -> Self {
        Self { is_https: url.scheme == "https", host: url.host, port: url.port }
    }

    pub fn covers(&self, name: &str) -> bool {
        self.host.strip_prefix('*').map_or(self.host == name, |suffix| name.ends_with(suffix))
    }
}

pub(crate) fn is_http_method(method: &str) -> bool {
    (1..=MAX_HTTP_METHOD).contains(&method.len()) && method.bytes().all(|byte| byte.is_ascii_uppercase())
}

/// Reads the words between the rule's kind and its options. Only `use everything` has no server.
pub(super) fn parse(rule: &mut Rule, words: &mut Words) -> Result<Option<Server>, Fault> {
    if rule.origin.is_built_in() && words.peek().is_some_and(|word| word.is("**")) {
        words.next();
        rule.patterns.push(Pattern(vec![Token::Any]));
        return Ok(None);
    }
    if rule.kind == Kind::Request { request(rule, words) } else { mcp(rule, words) }.map(Some)
}

fn request(rule: &mut Rule, words: &mut Words) -> Result<Server, Fault> {
    let method = words.need("a method such as GET, or `*`")?;
    let mut pattern = Pattern::default();
    match &*method.text() {
        "*" => pattern.0.push(Token::Name),
        name if is_http_method(name) => pattern.push_literal(name.as_bytes()),
        _ => {
            let fix = format!("write `*`, or up to {MAX_HTTP_METHOD} capitals such as GET, before the URL");
            return Err(method.fault("this is not a method").fix(fix));
        }
    }
    let word = words.need("a URL")?;
    let text = String::from_utf8_lossy(&word.bytes);
    let url = Url::named(&text).map_err(|reason| word.fault(reason))?;
    check_target(url.target).map_err(|reason| word.fault(reason))?;
    pattern.push_literal(format!(" {}://", url.scheme).as_bytes());
    pattern.append(name_start(&url.host).map_err(|reason| word.fault(reason))?);
    pattern.push_literal(url.port.to_string().as_bytes());

    let mut target = word.clone();
    let start = word.bytes.len() - url.target.len();
    (target.bytes, target.literal) = (target.bytes.split_off(start), target.literal.split_off(start));
    if let Some(mark) = url.target.find('?') {
        target.literal[mark] = true;
    }
    pattern.append(glob(&target, Subject::Path)?);
    rule.patterns.push(pattern.clone());
    if rule.verb == Verb::Deny && !pattern.covers_queries() {
        pattern.push_literal(b"?");
        pattern.0.push(Token::Any);
        rule.patterns.push(pattern);
    }
    Ok(Server::of(url))
}

fn mcp(rule: &mut Rule, words: &mut Words) -> Result<Server, Fault> {
    let word = words.need("the server's URL")?;
    let text = String::from_utf8_lossy(&word.bytes);
    let url = Url::server(&text).map_err(|reason| word.fault(reason))?;
    let method = words.need("a method such as tools/call, or `*`")?;
    let is_usable = |byte: &u8| byte.is_ascii_alphanumeric() || b"_./-*".contains(byte);
    if !(1..=MAX_MCP_METHOD).contains(&method.bytes.len()) || !method.bytes.iter().all(is_usable) {
        let fix = format!("write up to {MAX_MCP_METHOD} letters, digits and `_./-*`, such as tools/call");
        return Err(method.fault("this is not an MCP method").fix(fix));
    }
    let anything = || Pattern(vec![Token::Any]);
    let mut pattern = Pattern::default();
    pattern.push_literal(format!("{url}#").as_bytes());
    pattern.append(if method.is("*") { anything() } else { glob(&method, Subject::Path)? });
    pattern.push_literal(b"#");
    let is_option = |word: &Word| word.is("because") || (!word.quoted && word.bytes.contains(&b'='));
    match words.peek().is_some_and(|word| !is_option(word)).then(|| words.next()).flatten() {
        Some(name) => pattern.append(glob(&without_hashes(name), Subject::Path)?),
        None => pattern.append(anything()),
    }
    rule.patterns.push(pattern);
    rule.options.url = Some(url.to_string());
    Ok(Server::of(url))
}

/// As [`crate::mcp_object`] spells a name.
fn without_hashes(name: Word) -> Word {
    let units = name.bytes.iter().zip(&name.literal).flat_map(|(byte, &literal)| {
        let bytes = if *byte == b'#' { b"%23" } else { std::slice::from_ref(byte) };
        bytes.iter().map(move |&byte| (byte, literal))
    });
    let (bytes, literal) = units.unzip();
    Word { bytes, literal, ..name }
}
