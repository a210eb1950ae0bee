//! Rules that load, but probably do not mean what their writer thought.

use std::fmt;

use rustc_hash::FxHashSet;

use crate::links::as_path;
use crate::{HostName, Kind, MCP_RESPONSE, Origin, Rule, Token, Verb, printable};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    /// The rule works, but covers more or less than it seems to.
    Surprising,
    /// The rule does not do its job. Every run says so.
    Ineffective,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Warning {
    pub severity: Severity,
    pub origin: Origin,
    pub message: String,
}

impl fmt::Display for Warning {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}: {}", self.origin.file, self.origin.line, self.message)
    }
}

/// Warnings about the user's own rules in one layer, in order.
pub fn lint(rules: &[Rule]) -> Vec<Warning> {
    let is_path_rule = |rule: &&Rule| rule.kind == Kind::Path && !rule.flags.lookup;
    let named: FxHashSet<_> = rules
        .iter()
        .filter(is_path_rule)
        .filter_map(|rule| Some(rule.patterns.first()?.literal_start()))
        .collect();
    let reaches_addresses = rules.iter().any(|rule| rule.kind == Kind::Address && rule.may_allow());
    let judged = rules.iter().filter(|rule| !rule.origin.is_built_in()).filter_map(|rule| {
        let (severity, message) = match rule.kind {
            Kind::Name => by_name(rule, reaches_addresses),
            Kind::Mcp => by_method(rule),
            Kind::Path | Kind::Exec | Kind::Unix => ineffective(rule)
                .map(|message| (Severity::Ineffective, message))
                .or_else(|| Some((Severity::Surprising, surprising(rule, &named)?))),
            _ => None,
        }?;
        Some(Warning { severity, origin: rule.origin.clone(), message })
    });
    judged.collect()
}

fn by_name(rule: &Rule, reaches_addresses: bool) -> Option<(Severity, String)> {
    let is_local = matches!(&rule.options.host, Some(HostName::Exact(name)) if name == "localhost");
    let message = "a name never reaches this host; write 127.0.0.1 or [::1]";
    (rule.verb == Verb::Allow && is_local && !reaches_addresses)
        .then(|| (Severity::Ineffective, message.into()))
}

/// MCP's other methods all have a `/`.
fn by_method(rule: &Rule) -> Option<(Severity, String)> {
    let is_foreign =
        |method: &&str| !method.contains('/') && !["initialize", "ping", MCP_RESPONSE].contains(method);
    let method = rule.mcp_method().filter(is_foreign)?;
    let severity = if rule.verb == Verb::Deny { Severity::Ineffective } else { Severity::Surprising };
    Some((severity, format!("MCP has no method `{method}`; for a tool, write `tools/call {method}`")))
}

fn ineffective(rule: &Rule) -> Option<String> {
    let pattern = rule.patterns.first()?;
    if !pattern.can_be_absolute() {
        return Some(
            "this rule can never match, since paths are absolute; start it with `/` or `${WORKSPACE}/`"
                .into(),
        );
    }
    let start = pattern.literal_start();
    let is_prefix_or_exact = matches!(pattern.0[..], [Token::Literal(_)] | [Token::Literal(_), Token::Any]);
    // What `quote` escaped, or a variable brought in, is not in the text.
    let written =
        |byte: u8| rule.origin.text.split(" because ").next().is_some_and(|text| text.contains(byte as char));
    if is_prefix_or_exact && start.contains(&b'*') && written(b'*') && !written(b'\\') {
        return Some(
            "`*` is an ordinary character here; write `glob` before the path to make it a wildcard".into(),
        );
    }
    if pattern.0.len() == 1 && start.len() > 1 && start.ends_with(b"/") {
        return Some(
            "no path ends in `/`, so this rule can never match; write `prefix` for what the folder holds"
                .into(),
        );
    }
    let is_accent = |letter| matches!(letter, '\u{300}'..='\u{36f}');
    if rule.origin.text.split(" because ").next()?.contains(is_accent) && !as_path(start).exists() {
        return Some(
            "an accent is stored apart from its letter (NFD), so the usual spelling is missed; retype it"
                .into(),
        );
    }
    let is_foreign = |token: &Token| matches!(token, Token::Literal(bytes) if str::from_utf8(bytes).is_err());
    if pattern.0.iter().any(is_foreign) && written(b'\\') && !written(b'"') {
        return Some("this path is not UTF-8, so it misses names that are; save the file as UTF-8".into());
    }
    None
}

fn surprising(rule: &Rule, named: &FxHashSet<&[u8]>) -> Option<String> {
    let [Token::Literal(prefix), Token::Any] = &rule.patterns.first()?.0[..] else { return None };
    let shown = || printable(prefix);
    match prefix.strip_suffix(b"/") {
        None => Some(format!(
            "the prefix ends mid-name, so it also covers {0}-old and the like; end it with `/`, or write `exact`",
            shown()
        )),
        Some(folder) if rule.kind == Kind::Path && rule.verb == Verb::Allow && !rule.flags.lookup => {
            let is_covered = as_path(folder)
                .ancestors()
                .skip(1)
                .any(|above| named.contains(above.join("").as_os_str().as_encoded_bytes()));
            (!folder.is_empty() && !named.contains(folder) && !is_covered).then(|| {
                let folder = printable(folder);
                format!("{} does not cover {folder} itself, which cannot be listed; add an `exact` rule if it must be", shown())
            })
        }
        Some(_) => None,
    }
}
