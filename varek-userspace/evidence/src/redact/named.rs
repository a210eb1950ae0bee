//! Secrets known by what stands before them: `token=`, `Authorization:`, `--password`, `https://user:`.

use std::ops::Range;

use super::{MARK, span};

/// How the name of a secret ends, in any case.
const NAME_ENDINGS: &[&str] = &[
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "apikey",
    "api_key",
    "api-key",
    "secret_key",
    "secret-key",
    "secretkey",
    "access_key",
    "access-key",
    "accesskey",
    "private_key",
    "accountkey",
    "signature",
    "credential",
    "authorization",
    "cookie",
    "_auth",
    "_pass",
    "_pwd",
];

/// Names that mean a secret only in a query.
const QUERY_NAMES: &[&str] = &["key", "sig", "code", "auth", "pwd", "pass"];

const SCHEMES: &[&str] = &["bearer ", "basic ", "token "];

/// Options that take `USER:PASSWORD`.
const USER_OPTIONS: &[&str] = &["-u", "--user", "--proxy-user"];

pub fn find(text: &[u8], secrets: &mut Vec<Range<usize>>) {
    let mut done = 0;
    for at in memchr::memchr3_iter(b'=', b':', b' ', text) {
        if at < done {
            continue;
        }
        let (before, after) = (&text[..at], &text[at + 1..]);
        let secret = match text[at] {
            b':' if after.starts_with(b"//") => url_password(after),
            b' ' if ends_with(before, "bearer") => Some(value(after)).filter(|token| token.len() >= 16),
            b' ' => {
                let option = last_word(before);
                let takes_secret = option.starts_with(b"-") && takes_secret(option);
                takes_secret.then(|| value(after)).and_then(|value| {
                    option_value(option, &after[value.clone()]).map(|part| shifted(part, value.start))
                })
            }
            // Two colons join the names in a test's or a module's path.
            b':' if after.starts_with(b":") => None,
            b':' if ends_with(before, "cookie") => Some(0..span(after, |byte| !b"\"'\r\n".contains(&byte))),
            b'=' if is_user_option(last_word(before)) => password(&after[..value(after).end]),
            _ => names_secret(before).then(|| value(after)),
        };
        if let Some(secret) = secret.filter(|secret| !secret.is_empty()) {
            done = at + 1 + secret.end;
            if after[secret.clone()].trim_ascii() != MARK.as_bytes() {
                secrets.push(shifted(secret, at + 1));
            }
        }
    }
}

/// The secret part of an argument that follows `option`.
pub fn option_value(option: &[u8], argument: &[u8]) -> Option<Range<usize>> {
    if argument.is_empty() || argument.starts_with(b"-") || !takes_secret(option) {
        return None;
    }
    if is_user_option(option) { password(argument) } else { Some(0..argument.len()) }
}

/// Cut at a length that no option reaches, which keeps the search linear.
fn last_word(text: &[u8]) -> &[u8] {
    let end = &text[text.len().saturating_sub(64)..];
    end.rsplit(|&byte| byte == b' ').next().unwrap_or(end)
}

fn takes_secret(option: &[u8]) -> bool {
    let is_option = option.starts_with(b"-") && !option.contains(&b'=');
    is_user_option(option) || ((is_option || ends_with(option, "_access_key")) && names_secret(option))
}

fn is_user_option(option: &[u8]) -> bool {
    USER_OPTIONS.iter().any(|name| option == name.as_bytes())
}

/// In `USER:PASSWORD`. Two numbers are a user and a group.
fn password(pair: &[u8]) -> Option<Range<usize>> {
    let start = memchr::memchr(b':', pair)? + 1;
    let numeric = pair.iter().all(|&byte| byte.is_ascii_digit() || byte == b':');
    (!numeric && start < pair.len()).then_some(start..pair.len())
}

fn names_secret(before: &[u8]) -> bool {
    let name = before.strip_suffix(b" ").unwrap_or(before);
    let name = name.strip_suffix(b"\"").or(name.strip_suffix(b"'")).unwrap_or(name);
    let in_query = |word: &&str| {
        ends_with(name, word) && matches!(name[..name.len() - word.len()].last(), Some(b'?' | b'&'))
    };
    NAME_ENDINGS.iter().any(|ending| ends_with(name, ending)) || QUERY_NAMES.iter().any(in_query)
}

/// One value, quoted or bare, less any authorization scheme.
fn value(text: &[u8]) -> Range<usize> {
    let mut start = span(text, |byte| byte == b' ');
    if let Some(&quote @ (b'"' | b'\'')) = text.get(start) {
        return start + 1..start + 1 + span(&text[start + 1..], |byte| byte != quote);
    }
    let scheme =
        SCHEMES.iter().find(|word| text.get(..start + word.len()).is_some_and(|to| ends_with(to, word)));
    start += scheme.map_or(0, |word| word.len());
    start..start + span(&text[start..], |byte| !byte.is_ascii_whitespace() && !b"&\"'".contains(&byte))
}

/// In `//user:password@host`.
fn url_password(text: &[u8]) -> Option<Range<usize>> {
    let authority = &text[2..2 + span(&text[2..], |byte| !byte.is_ascii_whitespace() && byte != b'/')];
    let user = &authority[..memchr::memrchr(b'@', authority)?];
    Some(shifted(memchr::memchr(b':', user)? + 1..user.len(), 2))
}

fn ends_with(text: &[u8], ending: &str) -> bool {
    text.len().checked_sub(ending.len()).is_some_and(|at| text[at..].eq_ignore_ascii_case(ending.as_bytes()))
}

fn shifted(range: Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}
