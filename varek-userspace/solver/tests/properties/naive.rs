//! What the questions mean, as plainly as it can be written: first-match loops and a backtracking matcher.

use varek_common::address::Endpoint;
use varek_common::{MAX_PATH, flags};
use varek_policy::{Kind, Layer, Layers, Pattern, Question, Role, Rule, Token, Verb, Verdict};

use crate::random::TESTED;

pub fn matches(tokens: &[Token], text: &[u8]) -> bool {
    let Some((token, rest)) = tokens.split_first() else { return text.is_empty() };
    (0..=text.len()).map(|length| text.split_at(length)).any(|(taken, left)| {
        let fits = match token {
            Token::Literal(bytes) => taken == bytes,
            Token::Set(set) => taken.len() == 1 && set.contains(taken[0]),
            Token::Name => !taken.contains(&b'/'),
            Token::Any => true,
            Token::Folders => taken.is_empty() || taken.ends_with(b"/"),
        };
        fits && matches(rest, left)
    })
}

fn in_order(patterns: &[Pattern], arguments: &[Vec<u8>]) -> bool {
    let Some((pattern, rest)) = patterns.split_first() else { return true };
    (0..arguments.len()).any(|at| matches(&pattern.0, &arguments[at]) && in_order(rest, &arguments[at + 1..]))
}

pub fn first<'a>(
    layer: &'a Layer,
    kind: Kind,
    text: &[u8],
    holds: impl Fn(&Rule) -> bool,
) -> Option<&'a Rule> {
    let covers = |rule: &Rule| rule.patterns.iter().any(|pattern| matches(&pattern.0, text));
    layer.rules.iter().find(|rule| rule.kind == kind && holds(rule) && covers(rule))
}

pub fn words() -> impl Iterator<Item = u32> {
    let low = (0..=flags::WRITING).filter(|word| word & !TESTED == 0 && flags::decidable(*word));
    low.flat_map(|word| [word, word | flags::CLOEXEC])
}

pub fn allows(layers: &Layers, question: Question) -> bool {
    verdict(layers, question) == Verdict::Satisfied
}

/// Of a question about one object.
pub fn verdict(layers: &Layers, question: Question) -> Verdict {
    layers.0.iter().map(|layer| in_layer(layers, layer, question)).max().unwrap_or(Verdict::Unknown)
}

fn in_layer(layers: &Layers, layer: &Layer, question: Question) -> Verdict {
    let opens = |path, flags| allows(layers, Question::Open { path, flags });
    let rule = match question {
        Question::Open { path, flags } if path.len() > MAX_PATH || !flags::decidable(flags) => None,
        Question::Open { path, flags } => {
            first(layer, Kind::Path, path, |rule| rule.flags.holds_for_open(flags))
        }
        Question::Lookup { path } => {
            match first(layer, Kind::Path, path, |rule| rule.flags.holds_for_lookup()) {
                Some(rule) if rule.verb == Verb::Allow || rule.flags.lookup => Some(rule),
                _ if words().any(|word| opens(path, word)) => return Verdict::Satisfied,
                rule => rule,
            }
        }
        Question::Exec { path, argv, first: first_launch } => {
            match first(layer, Kind::Exec, path, |rule| {
                in_order(&rule.argv, argv.get(1..).unwrap_or_default())
            }) {
                None if first_launch && matches!(layer.role, Role::Policy | Role::Plan) => {
                    return Verdict::Satisfied;
                }
                rule => rule,
            }
        }
        Question::Map { path } => {
            match first(layer, Kind::Exec, path, |rule| rule.verb == Verb::Allow || rule.argv.is_empty()) {
                None if !words().any(|word| word & flags::WRITING != 0 && opens(path, word)) => {
                    return Verdict::Satisfied;
                }
                rule => rule,
            }
        }
        Question::Unix { path } => first(layer, Kind::Unix, path, |_| true),
        Question::Connect(to) => {
            first(layer, Kind::Address, &Endpoint::from(to).as_destination().key(), |_| true)
        }
        Question::Listen(on) => first(layer, Kind::Listen, &Endpoint::from(on).key(), |_| true),
        Question::GainsNothing { .. } | Question::SameBeneath { .. } => {
            unreachable!("the table is their oracle")
        }
        _ => unreachable!("`traffic` has their oracle"),
    };
    match rule.map(|rule| rule.verb) {
        Some(Verb::Allow) => Verdict::Satisfied,
        Some(Verb::Deny) if rule.is_some_and(|rule| rule.options.ask) => Verdict::Unknown,
        Some(Verb::Deny) => Verdict::Unsatisfied,
        None => Verdict::Unknown,
    }
}

pub fn is_resolved(path: &[u8]) -> bool {
    let mut names = path.split(|&byte| byte == b'/');
    path == b"/"
        || (path.len() > 1
            && names.next() == Some(b"")
            && names.all(|name| !matches!(name, b"" | b"." | b"..")))
}
