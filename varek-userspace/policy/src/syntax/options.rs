//! The words after a rule's constant.

use super::declare::{self, Declared};
use super::lexer::{Word, Words};
use super::pattern::{Subject, glob};
use super::traffic::Server;
use super::{clause, host};
use crate::error::Fault;
use crate::{CredentialUse, HostName, Kind, Rule, SubAgent};

const MAX_ARGV_PATTERNS: usize = 16;
const MAX_NAMES: u32 = 100_000;
const MAX_RATE: u32 = 10_000;
const MAX_BODY: u64 = 1 << 30;
pub(super) const ACKNOWLEDGE: &str = "acknowledge=dns-channel";
/// They frame or route a request.
const FORBIDDEN_HEADERS: &[&str] = &[
    "host",
    "content-length",
    "transfer-encoding",
    "connection",
    "upgrade",
    "te",
    "trailer",
    "keep-alive",
    "proxy-connection",
    "proxy-authorization",
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Key {
    Because,
    For,
    Argv,
    Subagent,
    Confined,
    Acknowledge,
    Names,
    Rate,
    MaxBody,
    Credential,
    Header,
    Optional,
}

/// A name that ends in `=` takes a value.
const KEYS: &[(&str, Key)] = &[
    ("because", Key::Because),
    ("for=", Key::For),
    ("argv", Key::Argv),
    ("subagent=", Key::Subagent),
    ("confined", Key::Confined),
    (ACKNOWLEDGE, Key::Acknowledge),
    ("names=", Key::Names),
    ("rate=", Key::Rate),
    ("max_body=", Key::MaxBody),
    ("credential=", Key::Credential),
    ("header=", Key::Header),
    ("optional", Key::Optional),
];

impl Key {
    /// The key, and its value or else the word itself.
    fn of(word: &Word) -> Option<(Self, Word)> {
        KEYS.iter().find_map(|&(name, key)| match name.ends_with('=') && !word.quoted {
            true => Some((key, word.after(name)?)),
            false => word.is(name).then(|| (key, word.clone())),
        })
    }

    /// The rules on which it belongs, if this is not one of them.
    fn misplaced_on(self, rule: &Rule) -> Option<&'static str> {
        let allows = rule.may_allow();
        let (fits, place) = match self {
            Self::Because | Self::For => return None,
            Self::Argv => (rule.kind == Kind::Exec, "an exec rule"),
            Self::Subagent | Self::Confined => (allows && rule.kind == Kind::Exec, "an `allow exec` rule"),
            Self::Acknowledge | Self::Names | Self::Rate => {
                (allows && is_wildcard(rule), "a rule that allows a wildcard host")
            }
            Self::MaxBody | Self::Credential | Self::Header | Self::Optional => (
                allows && matches!(rule.kind, Kind::Request | Kind::Mcp),
                "an `allow request` or `allow mcp` rule",
            ),
        };
        (!fits).then_some(place)
    }
}

pub(super) fn is_wildcard(rule: &Rule) -> bool {
    matches!(rule.options.host, Some(HostName::Wildcard { .. }))
}

/// The options of one rule, each with its value.
pub(super) struct Given(Vec<(Key, Word)>);

impl Given {
    pub fn read(rule: &mut Rule, words: &mut Words) -> Result<Self, Fault> {
        let mut given = Self(Vec::new());
        while let Some(word) = words.next() {
            let misplaced = |place| word.fault(format!("`{}` belongs only on {place}", word.text()));
            if let Some(test) = clause::parse(&word)? {
                if rule.kind != Kind::Path {
                    return Err(misplaced("a path rule"));
                } else if test.lookup && rule.options.ask {
                    return Err(word.fault("nobody is asked about a lookup").fix("allow it, or deny it"));
                }
                let contradiction =
                    || word.fault("this clause contradicts an earlier one").fix("write two rules");
                rule.flags = clause::combine(rule.flags, test).ok_or_else(contradiction)?;
                continue;
            }
            let (key, value) = Key::of(&word).ok_or_else(|| unknown(rule, &word))?;
            if let Some(place) = key.misplaced_on(rule) {
                return Err(misplaced(place));
            } else if given.get(key).is_some() {
                return Err(word.fault("this option is given twice"));
            }
            apply(rule, key, &value, words)?;
            given.0.push((key, value));
        }
        Ok(given)
    }

    fn get(&self, key: Key) -> Option<&Word> {
        self.0.iter().find(|(known, _)| *known == key).map(|(_, value)| value)
    }

    pub fn acknowledges(&self) -> bool {
        self.get(Key::Acknowledge).is_some()
    }

    pub fn declare_subagent(&self, rule: &mut Rule, declared: &mut Declared) -> Result<(), Fault> {
        let confined = self.get(Key::Confined);
        match (self.get(Key::Subagent), confined) {
            (None, None) => Ok(()),
            (None, Some(word)) => Err(word.fault("`confined` needs `subagent=NAME`")),
            (Some(_), Some(word)) if rule.options.subject.is_some() => {
                Err(word.fault("a confined sub-agent cannot start another, which would shed its rules"))
            }
            (Some(word), _) => {
                let name = rule.options.subagent.insert(declare::name(word)?).clone();
                declared.subagent(
                    SubAgent { name, confined: confined.is_some(), server: None },
                    word,
                    &rule.origin,
                )
            }
        }
    }

    pub fn credential(&self, kind: Kind, server: &Server) -> Result<Option<CredentialUse>, Fault> {
        let Some(word) = self.get(Key::Credential) else {
            let stray = self.get(Key::Header).or(self.get(Key::Optional));
            return stray.map_or(Ok(None), |word| Err(word.fault("this option needs `credential=NAME`")));
        };
        if !server.is_https {
            return Err(word.fault("a credential goes only to `https://` URLs"));
        }
        let (header, scheme) = match self.get(Key::Header) {
            Some(word) => header(word)?,
            None if kind == Kind::Mcp => ("Authorization".into(), Some("Bearer".into())),
            None => {
                return Err(word
                    .fault("a credential needs a header")
                    .fix("add one, as in `header=Authorization:Bearer`"));
            }
        };
        let optional = self.get(Key::Optional).is_some();
        Ok(Some(CredentialUse {
            name: declare::name(word)?,
            header,
            scheme,
            optional,
            is_profiles: false,
            stand_ins: Vec::new(),
        }))
    }
}

/// Takes in an option that depends on no other.
fn apply(rule: &mut Rule, key: Key, value: &Word, words: &mut Words) -> Result<(), Fault> {
    let count = |most| {
        let count = host::decimal(&value.text(), most).filter(|&count| count > 0);
        count.ok_or_else(|| value.fault(format!("this option takes 1 to {most}")))
    };
    match (key, &mut rule.options.host) {
        (Key::Because, _) => rule.origin.because = Some(words.need("a reason in double quotes")?.text()),
        (Key::For, _) => rule.options.subject = Some(declare::name(value)?),
        (Key::Names, Some(HostName::Wildcard { names, .. })) => *names = count(MAX_NAMES)?,
        (Key::Rate, Some(HostName::Wildcard { rate, .. })) => *rate = count(MAX_RATE)?,
        (Key::MaxBody, _) => {
            let invalid = || {
                value.fault("this is not a size").fix("write bytes, or a number with `k` or `m`, up to 1024m")
            };
            rule.options.max_body = Some(size(&value.text().to_ascii_lowercase()).ok_or_else(invalid)?);
        }
        (Key::Argv, _) => {
            let ends =
                |word: &Word| matches!(Key::of(word), Some((Key::Because | Key::For | Key::Subagent, _)));
            while rule.argv.is_empty() || words.peek().is_some_and(|next| !ends(next)) {
                let argument = words.need("a pattern for an argument")?;
                if ends(&argument) || rule.argv.len() == MAX_ARGV_PATTERNS {
                    return Err(argument.fault(format!("`argv` takes 1 to {MAX_ARGV_PATTERNS} patterns")));
                } else if argument.is("confined") {
                    let fault = argument.fault("`confined` would be taken for an argument here");
                    return Err(fault.fix("write it after `subagent=NAME`, or put it in double quotes"));
                }
                rule.argv.push(glob(&argument, Subject::Argument)?);
            }
        }
        _ => {}
    }
    Ok(())
}

fn size(text: &str) -> Option<u64> {
    let (digits, shift) = match text.split_at_checked(text.len().checked_sub(1)?)? {
        (digits, "k") => (digits, 10),
        (digits, "m") => (digits, 20),
        _ => (text, 0),
    };
    Some(u64::from(host::decimal(digits, 9_999_999)?) << shift).filter(|&bytes| bytes <= MAX_BODY)
}

fn header(word: &Word) -> Result<(String, Option<String>), Fault> {
    let text = word.text();
    let (name, scheme) = text.split_once(':').map_or((&*text, None), |(name, scheme)| (name, Some(scheme)));
    let is_token = |text: &str| {
        (1..=64).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    if !is_token(name) || !scheme.is_none_or(is_token) {
        return Err(word
            .fault("this is not a header")
            .fix("write NAME or NAME:SCHEME, as in Authorization:Bearer"));
    } else if FORBIDDEN_HEADERS.contains(&&*name.to_ascii_lowercase()) {
        return Err(word.fault(format!("`{name}` frames or routes a request, and cannot carry a credential")));
    }
    Ok((name.into(), scheme.map(Into::into)))
}

fn unknown(rule: &Rule, word: &Word) -> Fault {
    let fitting = KEYS.iter().filter(|(_, key)| key.misplaced_on(rule).is_none());
    let mut choices: Vec<_> = fitting.map(|&(name, _)| name).collect();
    if rule.kind == Kind::Path {
        choices.extend(clause::NAMED.iter().map(|&(name, _)| name).chain(["+O_FLAG", "-O_FLAG"]));
    }
    let fault = word.unknown("option", &choices);
    let fix = format!("{} (text with spaces needs double quotes)", fault.fix.as_deref().unwrap_or_default());
    fault.fix(fix)
}
