//! Removes secrets from an agent's text. Everything written or shown passes through [`redact`].

mod encoded;
mod named;
mod shapes;

use std::borrow::Cow;
use std::ops::Range;

use varek_common::Action;

/// What stands where a secret stood.
pub const MARK: &str = "[REDACTED]";

/// A longer text before a query's `=` may be a padded token, and not a name.
const MAX_KEY: usize = 20;

/// Borrows when there is nothing to remove, and then allocates nothing.
pub fn redact(text: &[u8]) -> Cow<'_, [u8]> {
    let mut secrets = Vec::new();
    find_plain(text, &mut secrets);
    encoded::find(text, &mut secrets);
    without(text, secrets)
}

/// A call's object. A query loses every value, since no shape tells which of them are secrets.
pub fn redact_object(action: Action, object: &[u8]) -> Cow<'_, [u8]> {
    let is_url = matches!(action, Action::Request | Action::Mcp);
    let Some(mark) = is_url.then(|| memchr::memchr(b'?', object)).flatten() else { return redact(object) };
    let (mut secrets, mut start) = (Vec::new(), mark + 1);
    for parameter in object[start..].split(|&byte| byte == b'&') {
        let value =
            start + memchr::memchr(b'=', parameter).filter(|&at| at <= MAX_KEY).map_or(0, |at| at + 1);
        start += parameter.len() + 1;
        secrets.extend((value < start - 1).then_some(value..start - 1));
    }
    find_plain(object, &mut secrets);
    encoded::find(object, &mut secrets);
    without(object, secrets)
}

/// Also removes the argument after an option such as `--password`.
pub fn redact_argv(argv: &[Vec<u8>]) -> impl Iterator<Item = Cow<'_, [u8]>> {
    argv.iter().enumerate().map(|(index, argument)| {
        match argv[..index].last().and_then(|option| named::option_value(option, argument)) {
            Some(secret) => Cow::Owned(redact(&without(argument, vec![secret])).into_owned()),
            None => redact(argument),
        }
    })
}

pub(crate) fn redact_str(text: &str) -> Cow<'_, str> {
    match redact(text.as_bytes()) {
        Cow::Borrowed(_) => Cow::Borrowed(text),
        Cow::Owned(bytes) => Cow::Owned(String::from_utf8_lossy(&bytes).into_owned()),
    }
}

/// A rule's line. Its options name a credential and a header, and would pass for their values.
pub(crate) fn redact_rule(text: &str) -> Cow<'_, str> {
    let is_any = |word: &str, known: &[&str]| known.iter().any(|it| word.eq_ignore_ascii_case(it));
    let kind = text.split(' ').skip_while(|word| !is_any(word, &["allow", "ask", "deny"])).nth(1);
    // In any other kind of rule such a word is a part of what is matched.
    if !text.contains(" credential=") || !kind.is_some_and(|kind| is_any(kind, &["request", "mcp"])) {
        return redact_str(text);
    }
    let is_option = |word: &str| {
        let name = word.strip_prefix("credential=").or_else(|| word.strip_prefix("header="));
        name.is_some_and(|name| redact_str(name) == name)
    };
    let words = Vec::from_iter(text.split(' '));
    let parts = words.chunk_by(|one, other| is_option(one) == is_option(other)).map(|words| {
        let text = words.join(" ");
        if is_option(words[0]) { text } else { redact_str(&text).into_owned() }
    });
    Vec::from_iter(parts).join(" ").into()
}

fn find_plain(text: &[u8], secrets: &mut Vec<Range<usize>>) {
    shapes::find(text, secrets);
    named::find(text, secrets);
}

fn without(text: &[u8], mut secrets: Vec<Range<usize>>) -> Cow<'_, [u8]> {
    if secrets.is_empty() {
        return Cow::Borrowed(text);
    }
    secrets.sort_by_key(|secret| secret.start);
    let (mut kept, mut done) = (Vec::with_capacity(text.len()), 0);
    for secret in secrets {
        if secret.start > done || done == 0 {
            kept.extend_from_slice(&text[done..secret.start]);
            kept.extend_from_slice(MARK.as_bytes());
        }
        done = done.max(secret.end);
    }
    kept.extend_from_slice(&text[done..]);
    Cow::Owned(kept)
}

/// How many leading bytes pass the test.
fn span(text: &[u8], test: impl Fn(u8) -> bool) -> usize {
    text.iter().take_while(|&&byte| test(byte)).count()
}

#[cfg(test)]
mod tests {
    use super::{MARK, redact_rule};

    #[test]
    fn only_a_traffic_rules_own_options_are_spared() {
        let token = format!("ghp_{}", "a1B2".repeat(9));
        for start in ["allow request GET https://a.com/", "p:3: ask mcp https://a.com/mcp *"] {
            let rule = format!("{start} credential=api header=Authorization");
            assert_eq!(redact_rule(&rule), rule);
            assert_eq!(
                redact_rule(&format!("{start} credential={token}")),
                format!("{start} credential={MARK}")
            );
        }
        for start in ["deny exec /bin/tool argv", "deny exec /bin/tool argv allow request"] {
            assert_eq!(
                redact_rule(&format!("{start} credential=hunter2")),
                format!("{start} credential={MARK}")
            );
        }
    }
}
