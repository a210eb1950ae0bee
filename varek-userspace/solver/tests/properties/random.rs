//! Random policies and questions over so few bytes that rules often match and overlap.

use std::net::SocketAddr;

use fastrand::Rng;
use varek_common::address::Endpoint;
use varek_common::flags::*;
use varek_policy::{FlagTest, Kind, Layer, Layers, Origin, Pattern, Role, Rule, Token, Verb};

const BYTES: &[u8] = b"//aabA.";
const ADDRESSES: &[&str] = &[
    "127.0.0.1:80",
    "127.0.0.1:81",
    "127.0.0.2:80",
    "10.0.0.1:443",
    "0.0.0.0:80",
    "[::]:80",
    "[::1]:80",
    "[::ffff:10.0.0.1]:443",
    "[::ffff:0.0.0.0]:81",
];
/// Every bit that a random rule can test.
pub const TESTED: u32 = ACCESS_MODE | CREAT | TRUNC | CLOEXEC;

fn pick<T: Clone>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())].clone()
}

fn text(rng: &mut Rng, longest: usize) -> Vec<u8> {
    (0..rng.usize(1..=longest)).map(|_| pick(rng, BYTES)).collect()
}

pub fn pattern(rng: &mut Rng) -> Pattern {
    let token = |rng: &mut Rng| match rng.u8(..9) {
        0 => Token::Name,
        1 => Token::Any,
        2 => Token::Folders,
        3 => Token::Set(pick(rng, &[b"aA", b"ab", b"b."]).iter().copied().collect()),
        4 if rng.bool() => Token::Set((0..=255).filter(|byte| !b"/a".contains(byte)).collect()),
        _ => Token::Literal(text(rng, 3)),
    };
    let start = Token::Literal([b"/", &text(rng, 4)[1..]].concat());
    Pattern(match rng.u8(..8) {
        0 => vec![start],
        1 | 2 => vec![start, Token::Any],
        3 => vec![Token::Any, Token::Literal(text(rng, 4)), Token::Any],
        4 => (0..rng.u8(1..4)).map(|_| token(rng)).collect(),
        _ => [start].into_iter().chain((0..rng.u8(1..5)).map(|_| token(rng))).collect(),
    })
}

pub fn rule(rng: &mut Rng) -> Rule {
    use Kind::*;
    let kind = pick(rng, &[Path, Path, Path, Path, Path, Exec, Exec, Unix, Address, Listen]);
    let mut rule = allow_all(kind);
    rule.verb = pick(rng, &[Verb::Allow, Verb::Allow, Verb::Deny]);
    rule.patterns = (0..pick(rng, &[1, 1, 1, 2]))
        .map(|_| match kind {
            Address | Listen => {
                let key = Endpoint::from(address(rng)).key();
                Pattern(vec![Token::Literal(key[..pick(rng, &[26, 32, 36])].to_vec()), Token::Any])
            }
            _ => pattern(rng),
        })
        .collect();
    let test = |mask, value| FlagTest { mask, value, ..FlagTest::default() };
    if kind == Path && rng.bool() {
        let (write, lookup) =
            (FlagTest { write: true, ..test(0, 0) }, FlagTest { lookup: true, ..test(0, 0) });
        let tests = [test(WRITING, 0), test(ACCESS_MODE, WRONLY), test(TRUNC, 0), test(CLOEXEC, CLOEXEC)];
        rule.flags = pick(rng, &[tests.as_slice(), &[write, lookup]].concat());
    }
    if kind == Exec && rng.bool() {
        let patterns = [vec![Token::Literal(b"a".to_vec())], vec![Token::Literal(b"b".to_vec()), Token::Any]];
        rule.argv = (0..rng.u8(1..3)).map(|_| Pattern(pick(rng, &patterns))).collect();
    }
    rule.options.ask = rule.verb == Verb::Deny && !rule.flags.lookup && rng.u8(..6) == 0;
    rule
}

fn allow_all(kind: Kind) -> Rule {
    let patterns = vec![Pattern(vec![Token::Any])];
    Rule::new(Verb::Allow, kind, patterns, Origin::default())
}

pub fn layers(rng: &mut Rng) -> Layers {
    let roles = &[Role::Keystone, Role::Ceiling, Role::Policy][rng.usize(..3)..];
    let layer = |&role: &Role| {
        let own = role == Role::Policy;
        let mut rules: Vec<_> = (0..rng.u8(..if own { 10 } else { 4 })).map(|_| rule(rng)).collect();
        // Neighbours that differ only in their patterns are compiled together.
        for at in 1..rules.len() {
            if rules[at].kind == Kind::Path && rules[at - 1].kind == Kind::Path && rng.bool() {
                (rules[at].verb, rules[at].flags) = (rules[at - 1].verb, rules[at - 1].flags);
            }
        }
        let kinds = [Kind::Path, Kind::Exec, Kind::Unix, Kind::Address, Kind::Listen];
        rules.extend(kinds.into_iter().filter(|_| rng.u8(..10) < if own { 3 } else { 9 }).map(allow_all));
        Layer { role, rules }
    };
    Layers(roles.iter().map(layer).collect())
}

/// Usually a text that some rule matches, or nearly.
pub fn path(rng: &mut Rng, layers: &Layers) -> Vec<u8> {
    let rules = layers.0.iter().flat_map(|layer| &layer.rules);
    let patterns: Vec<_> = rules.flat_map(|rule| &rule.patterns).collect();
    if patterns.is_empty() || rng.u8(..4) == 0 {
        return [b"/", &text(rng, 8)[1..]].concat();
    }
    let mut path = Vec::new();
    for token in &pick(rng, &patterns).0 {
        match token {
            Token::Literal(bytes) => path.extend(bytes),
            Token::Set(set) => path.extend(
                rng.choice(b"aAb.\xff".iter().filter(|&&byte| set.contains(byte)).collect::<Vec<_>>()),
            ),
            _ => path.extend(&text(rng, 4)[1..]),
        }
    }
    path
}

pub fn word(rng: &mut Rng) -> u32 {
    rng.u32(..) & pick(rng, &[0, TESTED, TESTED, KNOWN, KNOWN | 0x80_0004])
}

pub fn argv(rng: &mut Rng) -> Vec<Vec<u8>> {
    (0..rng.u8(..5)).map(|_| pick(rng, &["a", "b", "ba", "c"]).into()).collect()
}

pub fn address(rng: &mut Rng) -> SocketAddr {
    pick(rng, ADDRESSES).parse().unwrap()
}

/// The layers with one rule added, removed, moved or reversed.
pub fn edited(rng: &mut Rng, layers: &Layers) -> Layers {
    let mut edited = layers.clone();
    let rules = &mut edited.0[rng.usize(..layers.0.len())].rules;
    let at = rng.usize(..=rules.len());
    match rng.u8(..4).min(if at == rules.len() { 0 } else { 3 }) {
        0 => rules.insert(at, rule(rng)),
        1 => drop(rules.remove(at)),
        2 => rules.swap(0, at),
        _ => rules[at].verb = if rules[at].verb == Verb::Allow { Verb::Deny } else { Verb::Allow },
    }
    edited
}
