//! A rule, after its verb.

use super::declare::Declared;
use super::lexer::{Word, Words};
use super::options::{ACKNOWLEDGE, Given, is_wildcard};
use super::pattern::Matcher;
use super::{clause, host, tenants, traffic};
use crate::error::Fault;
use crate::{HostName, Kind, Origin, Pattern, Rule, Token, Verb, quote};

const KINDS: &[(&str, Kind)] = &[
    ("path", Kind::Path),
    ("exec", Kind::Exec),
    ("host", Kind::Address),
    ("listen", Kind::Listen),
    ("request", Kind::Request),
    ("mcp", Kind::Mcp),
];

pub(super) fn parse(
    verb: Verb,
    words: &mut Words,
    origin: Origin,
    declared: &mut Declared,
) -> Result<Rule, Fault> {
    complete(Rule::new(verb, words.choose("kind of rule", KINDS)?, Vec::new(), origin), words, declared)
}

/// An `ask` rule covers what a deny would, and takes the options of an allow.
pub(super) fn parse_ask(words: &mut Words, origin: Origin, declared: &mut Declared) -> Result<Rule, Fault> {
    let mut rule = Rule::new(Verb::Deny, words.choose("kind of rule", KINDS)?, Vec::new(), origin);
    rule.options.ask = true;
    complete(rule, words, declared)
}

fn complete(mut rule: Rule, words: &mut Words, declared: &mut Declared) -> Result<Rule, Fault> {
    if matches!(rule.kind, Kind::Request | Kind::Mcp) {
        let server = traffic::parse(&mut rule, words)?;
        let given = Given::read(&mut rule, words)?;
        if let Some(server) = server {
            rule.options.credential = given.credential(rule.kind, &server)?;
            declared.servers.push((rule.origin.clone(), server));
        }
        return Ok(rule);
    }
    let constant = read_constant(&mut rule, words)?;
    let given = Given::read(&mut rule, words)?;
    given.declare_subagent(&mut rule, declared)?;
    if let (true, Some(HostName::Wildcard { suffix, .. })) = (rule.may_allow(), &rule.options.host) {
        tenants::check(suffix).map_err(|reason| constant.fault(reason).fix("name the hosts one by one"))?;
    }
    if rule.may_allow() && is_wildcard(&rule) && !given.acknowledges() {
        let fault = constant.fault("a wildcard lets the agent send data out in the names that it looks up");
        return Err(fault.fix(format!("name the hosts one by one, or add `{ACKNOWLEDGE}`")));
    }
    Ok(rule)
}

/// Gives the rule its patterns, and a `host` rule its real kind.
fn read_constant(rule: &mut Rule, words: &mut Words) -> Result<Word, Fault> {
    let (matcher, constant) = matcher_and_constant(words)?;
    let path = |default, word| path_pattern(rule.verb, matcher.unwrap_or(default), word);
    match (rule.kind, constant.after("unix:")) {
        (Kind::Path, _) => rule.patterns = vec![path(Matcher::Prefix, &constant)?],
        (Kind::Exec, _) => rule.patterns = vec![path(Matcher::Exact, &constant)?],
        (Kind::Address, Some(socket)) => {
            (rule.kind, rule.patterns) = (Kind::Unix, vec![path(Matcher::Exact, &socket)?]);
        }
        _ if matcher.is_some() => {
            let fault = constant.fault("a matcher applies only to paths, programs and `unix:` sockets");
            return Err(fault.fix("write a block like 10.0.0.0/8, or a wildcard like *.example.com"));
        }
        (Kind::Address, _) if constant.is("**") && rule.origin.is_built_in() => {
            (rule.kind, rule.patterns) = (Kind::Name, vec![Pattern(vec![Token::Any])]);
        }
        (kind, _) => {
            let host = host::parse(&constant.text(), kind).map_err(|reason| constant.fault(reason))?;
            (rule.kind, rule.patterns, rule.options.host) = (host.kind, host.patterns, host.name);
        }
    }
    Ok(constant)
}

fn matcher_and_constant(words: &mut Words) -> Result<(Option<Matcher>, Word), Fault> {
    let first = words.need("a path or an address")?;
    let Some(matcher) = first.lookup(Matcher::NAMED) else {
        let is_bare_word = !first.quoted && first.bytes.iter().all(u8::is_ascii_alphabetic);
        if is_bare_word && words.peek().is_some_and(|next| next.bytes.contains(&b'/')) {
            return Err(
                first.unknown("matcher", &Matcher::NAMED.iter().map(|&(name, _)| name).collect::<Vec<_>>())
            );
        }
        return Ok((None, first));
    };
    let constant = words.need("the matcher's constant")?;
    if constant.is("because") || clause::parse(&constant)?.is_some() {
        let fault = first.fault("this matcher has no constant");
        return Err(
            fault.fix("write the path after it; a constant that is also a keyword needs double quotes")
        );
    }
    Ok((Some(matcher), constant))
}

/// An allow that matches nothing is harmless, and only warned of. Such a deny would leave open what it names.
fn path_pattern(verb: Verb, matcher: Matcher, constant: &Word) -> Result<Pattern, Fault> {
    let pattern = matcher.pattern(constant)?;
    if verb == Verb::Allow || pattern.can_be_absolute() {
        return Ok(pattern);
    }
    let text = constant.text();
    let fix = match constant.bytes[0] {
        b'$' => "write a variable with braces, as in `${HOME}/`".to_owned(),
        b'\'' => "use double quotes".to_owned(),
        _ if constant.quoted || quote(&constant.bytes).is_none() => {
            "start it with `/` or `${WORKSPACE}/`".to_owned()
        }
        _ => format!("write `${{WORKSPACE}}/{text}`, or `glob /**/{text}` for that name in any folder"),
    };
    Err(constant.fault("this rule could never match, since paths are absolute").fix(fix))
}
