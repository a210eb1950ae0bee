use std::net::{Ipv4Addr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use varek_policy::{Access, Question, Role, Verdict, parse_layer, quote};

use crate::{allows, checker};

const PIECES: &[&str] = &[
    "allow ",
    "deny ",
    "path ",
    "exec ",
    "host ",
    "listen ",
    "glob ",
    "exact ",
    "argv ",
    "because ",
    "expect ",
    "limit ",
    "memory ",
    "require ",
    "warden ",
    "readonly ",
    "+O_",
    "/",
    "*",
    "**",
    "[",
    "]",
    "!",
    "-",
    "\\",
    "\"",
    "${",
    "}",
    "~/",
    "#",
    ":",
    ".",
    "1",
    "99999",
    "unix:",
    "\\x",
    " ",
    "\n",
    "\r",
    "é",
    "\u{202e}",
    "\x1b",
];

fn config() -> ProptestConfig {
    let cases = if std::env::var_os("VAREK_TEST_FULL").is_some() { 20_000 } else { 400 };
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn piece() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![8 => select(PIECES).prop_map(Vec::from), 1 => vec(any::<u8>(), 1)]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn any_text_loads_or_gives_a_harmless_message(
        start in select(&["", "allow path glob /", "deny host ", "deny exec /a argv ", "limit time "][..]),
        pieces in vec(piece(), 0..12),
    ) {
        let said = match parse_layer(Role::Policy, "p", &[start.as_bytes(), &pieces.concat()].concat()) {
            Ok(layer) => layer.rules.iter().map(|rule| rule.origin.text.as_str()).collect(),
            Err(error) => {
                prop_assert!(error.to_string().starts_with("p:"));
                error.to_string()
            }
        };
        prop_assert!(!said.contains(|letter: char| letter == '\u{202e}' || (letter.is_control() && letter != '\n')), "{said:?}");
    }

    #[test]
    fn a_quoted_name_matches_itself_alone(
        pieces in vec(piece(), 1..8),
        matcher in select(&["exact", "glob"][..]),
        other in vec(piece(), 1..3),
    ) {
        let path = [b"/", &pieces.concat()[..]].concat();
        prop_assume!(path.iter().all(|&byte| byte > 1));
        let word = quote(&path).unwrap();
        prop_assert!(!word.contains(['\'', '\n']));
        let rules = parse_layer(Role::Policy, "p", format!("allow path {matcher} {word}").as_bytes()).unwrap().rules;
        prop_assert_eq!(&rules[0].patterns[0].0, &[varek_policy::Token::Literal(path.clone())]);
        let policy = checker(format!("allow path {matcher} {word}"));
        prop_assert!(!allows(&policy, Access::Read, &[path, other.concat()].concat()));
    }

    #[test]
    fn a_block_and_a_range_hold_just_their_members(
        address in 1u32 << 24..,
        length in 1u32..=32,
        ports in any::<[u16; 2]>(),
        flipped in 0u32..33,
        port in any::<u16>(),
    ) {
        let mask = u32::MAX << (32 - length);
        let (low, high) = (ports[0].min(ports[1]), ports[0].max(ports[1]));
        let policy = checker(format!("allow listen {}/{length}:{low}-{high}", Ipv4Addr::from(address & mask)));
        let near = address ^ 1u32.checked_shl(flipped).unwrap_or(0);
        for port in [low, high, low.wrapping_sub(1), high.wrapping_add(1), port] {
            let verdict = policy.verdict(&Question::Listen(SocketAddr::from((near.to_be_bytes(), port))));
            let is_member = near & mask == address & mask && (low..=high).contains(&port);
            prop_assert_eq!(verdict == Verdict::Satisfied, is_member);
        }
    }
}
