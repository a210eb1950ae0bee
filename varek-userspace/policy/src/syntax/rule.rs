//! A rule, after its verb.

use super::lexer::{Word, Words};
use super::pattern::{Matcher, Subject, glob};
use super::{clause, host, unsupported};
use crate::error::Fault;
use crate::{Kind, Origin, Pattern, Rule, Verb, quote};

const MAX_ARGV_PATTERNS: usize = 16;
const KINDS: &[(&str, Kind)] =
    &[("path", Kind::Path), ("exec", Kind::Exec), ("host", Kind::Address), ("listen", Kind::Listen)];
const ACKNOWLEDGE: &str = "acknowledge=dns-channel";
const WILDCARD_BUDGETS: &[(&str, u32)] = &[("names=", 100_000), ("rate=", 10_000)];

pub(crate) fn parse(verb: Verb, words: &mut Words, origin: Origin) -> Result<Rule, Fault> {
    if let Some(word) = words.peek().filter(|word| word.is("request") || word.is("mcp")) {
        return Err(unsupported(word, &word.text()));
    }
    let kind = words.choose("kind of rule", KINDS)?;
    let mut rule = Rule::new(verb, kind, Vec::new(), origin);
    let (matcher, constant) = matcher_and_constant(words)?;
    let mut is_wildcard = false;
    match (kind, constant.after("unix:")) {
        (Kind::Path, _) => {
            rule.patterns.push(path_pattern(verb, matcher.unwrap_or(Matcher::Prefix), &constant)?)
        }
        (Kind::Exec, _) => {
            rule.patterns.push(path_pattern(verb, matcher.unwrap_or(Matcher::Exact), &constant)?)
        }
        (Kind::Address, Some(path)) => {
            rule.kind = Kind::Unix;
            rule.patterns.push(path_pattern(verb, matcher.unwrap_or(Matcher::Exact), &path)?);
        }
        _ if matcher.is_some() => {
            let fault = constant.fault("a matcher applies only to paths, programs and `unix:` sockets");
            return Err(fault.fix("write a block like 10.0.0.0/8, or a wildcard like *.example.com"));
        }
        _ => {
            let host = host::parse(&constant.text(), kind).map_err(|reason| constant.fault(reason))?;
            (rule.kind, rule.patterns, is_wildcard) = (host.kind, host.patterns, host.is_wildcard);
        }
    }

    let needs_acknowledgement = is_wildcard && verb == Verb::Allow;
    let mut seen = Vec::new();
    while let Some(word) = words.next() {
        let option = read_option(&mut rule, &word, words, needs_acknowledgement)?;
        if option.is_some() && seen.contains(&option) {
            return Err(word.fault("this option is given twice"));
        }
        seen.push(option);
    }
    if needs_acknowledgement && !seen.contains(&Some(ACKNOWLEDGE)) {
        let fault = constant.fault("a wildcard lets the agent send data out in the names that it looks up");
        return Err(fault.fix(format!("name the hosts one by one, or add `{ACKNOWLEDGE}`")));
    }
    Ok(rule)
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

/// Returns the option's name if it may be given only once.
fn read_option(
    rule: &mut Rule,
    word: &Word,
    words: &mut Words,
    allows_wildcard: bool,
) -> Result<Option<&'static str>, Fault> {
    let only_on = |holds: bool, place: &str| {
        holds.then_some(()).ok_or_else(|| word.fault(format!("`{}` belongs only on {place}", word.text())))
    };
    if let Some(test) = clause::parse(word)? {
        only_on(rule.kind == Kind::Path, "a path rule")?;
        let contradiction = || word.fault("this clause contradicts an earlier one").fix("write two rules");
        rule.flags = clause::combine(rule.flags, test).ok_or_else(contradiction)?;
        return Ok(None);
    }
    if word.is("because") {
        rule.origin.because = Some(words.need("a reason in double quotes")?.text());
        return Ok(Some("because"));
    }
    if word.is("argv") {
        only_on(rule.kind == Kind::Exec, "an exec rule")?;
        while rule.argv.is_empty() || words.peek().is_some_and(|next| !next.is("because")) {
            let argument = words.need("a pattern for an argument")?;
            refuse_subjects(&argument)?;
            if argument.is("because") || rule.argv.len() == MAX_ARGV_PATTERNS {
                return Err(argument.fault(format!("`argv` takes 1 to {MAX_ARGV_PATTERNS} patterns")));
            }
            rule.argv.push(glob(&argument, Subject::Argument)?);
        }
        return Ok(Some("argv"));
    }
    const WILDCARD: &str = "a rule that allows a wildcard host";
    if word.is(ACKNOWLEDGE) {
        return only_on(allows_wildcard, WILDCARD).map(|()| Some(ACKNOWLEDGE));
    }
    for &(name, most) in WILDCARD_BUDGETS {
        if let Some(value) = word.after(name) {
            only_on(allows_wildcard, WILDCARD)?;
            let valid = host::decimal(&value.text(), most).filter(|&count| count > 0);
            return valid
                .map(|_| Some(name))
                .ok_or_else(|| word.fault(format!("`{name}` takes 1 to {most}")));
        }
    }
    refuse_subjects(word)?;
    let mut choices = vec!["because"];
    match rule.kind {
        Kind::Path => {
            choices.extend(clause::NAMED.iter().map(|&(name, _)| name).chain(["+O_FLAG", "-O_FLAG"]))
        }
        Kind::Exec => choices.push("argv"),
        _ if allows_wildcard => choices.extend([ACKNOWLEDGE, "names=N", "rate=N"]),
        _ => {}
    }
    let fault = word.unknown("option", &choices);
    let fix = format!("{} (text with spaces needs double quotes)", fault.fix.as_deref().unwrap_or_default());
    Err(fault.fix(fix))
}

fn refuse_subjects(word: &Word) -> Result<(), Fault> {
    let form = ["for=", "subagent="].into_iter().find(|form| !word.quoted && word.after(form).is_some());
    form.map_or(Ok(()), |form| Err(unsupported(word, form)))
}
