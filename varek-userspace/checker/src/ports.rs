//! Which ports the rules treat alike, so that one certificate can stand for a range of them.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;

use varek_policy::{ByteSet, Kind, Pattern, Token};

use crate::{Checker, Rejected};

const DIGITS: &[u8] = b"0123456789abcdef";
/// An address's text has 32 hex digits, and then 4 of port.
const ADDRESS_DIGITS: usize = 32;

impl Checker {
    /// Splits the ports so that each name or address rule holds for all of a range or for none of it, whatever the
    /// name or address. Each port `singled_out` gets a range of its own.
    pub fn port_ranges(&self, singled_out: &[u16]) -> Result<Vec<RangeInclusive<u16>>, Rejected> {
        let mut cuts: BTreeSet<u32> =
            singled_out.iter().flat_map(|&port| [port.into(), u32::from(port) + 1]).collect();
        for rule in self.layers.rules().filter(|rule| matches!(rule.kind, Kind::Name | Kind::Address)) {
            for pattern in &rule.patterns {
                cuts.extend(bounds(rule.kind, pattern).ok_or(Rejected::Undecidable)?);
            }
        }
        let inner = cuts.range(1..1 << 16).map(|&cut| cut as u16);
        let (firsts, lasts) =
            ([0].into_iter().chain(inner.clone()), inner.map(|cut| cut - 1).chain([u16::MAX]));
        Ok(firsts.zip(lasts).map(|(first, last)| first..=last).collect())
    }
}

/// The first port that a pattern takes, and the one after its last. `None` unless it takes all between.
fn bounds(kind: Kind, pattern: &Pattern) -> Option<[u32; 2]> {
    const EVERY_PORT: Option<[u32; 2]> = Some([0, 1 << 16]);
    let only = |byte: u8| Some(ByteSet::from_iter([byte]));
    // One for each byte of the text, or `None` for a run of bytes.
    let mut places = Vec::new();
    for token in &pattern.0 {
        match token {
            Token::Literal(bytes) => places.extend(bytes.iter().copied().map(only)),
            Token::Set(set) => places.push(Some(*set)),
            Token::Name | Token::Any => places.push(None),
            Token::Folders => return None,
        }
    }
    let (radix, port) = match (kind, &places[..]) {
        (_, [None]) => return EVERY_PORT,
        (Kind::Name, _) => (10, &places[places.iter().rposition(|place| *place == only(b':'))? + 1..]),
        _ if places.len() == ADDRESS_DIGITS + 4 && !places.contains(&None) => (16, &places[ADDRESS_DIGITS..]),
        _ => return None,
    };
    if port == [None] {
        return EVERY_PORT;
    }
    let (mut low, mut high, mut count) = (0, 0, 1);
    for (index, place) in port.iter().enumerate() {
        let set = (*place)?;
        let values = Vec::from_iter((0..radix).filter(|&value| set.contains(DIGITS[value as usize])));
        let has_others = set.0.iter().map(|word| word.count_ones()).sum::<u32>() != values.len() as u32;
        // A port in decimal is written with no leading zero.
        if has_others || index == 5 || (radix == 10 && index == 1 && low == 0) {
            return None;
        }
        (low, high) = (low * radix + values.first()?, high * radix + values.last()?);
        count *= values.len() as u32;
    }
    (count == high + 1 - low).then_some([low, high + 1])
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use varek_policy::{Layers, Question, Role, parse_layer};

    use super::*;

    const RULES: &str = "deny host a.test:7-1234\nallow host a.test:0-40000\ndeny host 192.0.2.0/24:4097-50001
                         allow host *.b.test:65535 acknowledge=dns-channel\nallow host 192.0.2.1:60000\nallow host c.test";

    fn checker(change: impl FnOnce(&mut Pattern)) -> Checker {
        let mut layer = parse_layer(Role::Policy, "test", RULES.as_bytes()).unwrap();
        change(layer.rules[0].patterns.last_mut().unwrap());
        Checker::new(Arc::new(Layers(vec![layer])))
    }

    #[test]
    fn every_port_has_the_verdict_of_the_first_in_its_range() {
        let (checker, names) = (checker(|_| ()), ["a.test".to_owned(), "x.b.test".to_owned()]);
        let verdict =
            |port| checker.verdict(&Question::Dial { address: ([192, 0, 2, 1], port).into(), names: &names });
        let ranges = checker.port_ranges(&[443]).unwrap();
        assert!(ranges.contains(&(443..=443)) && ranges.len() < 40);
        assert!(ranges.iter().cloned().flatten().eq(0..=u16::MAX));
        for range in ranges {
            let first = verdict(*range.start());
            assert!(range.clone().all(|port| verdict(port) == first), "{range:?}");
        }
    }

    #[test]
    fn a_pattern_whose_ports_have_gaps_is_rejected() {
        let digits = |text: &[u8]| Token::Set(text.iter().copied().collect());
        let tails = [
            vec![digits(b"13")],
            vec![digits(b"12"), digits(b"5")],
            vec![digits(b"01"), digits(b"0123456789")],
            vec![digits(b"1"), Token::Name],
            vec![digits(b"1:")],
        ];
        for tail in tails {
            let checker =
                checker(|pattern| pattern.0 = [vec![Token::Literal(b"a.test:".into())], tail].concat());
            assert_eq!(checker.port_ranges(&[]), Err(Rejected::Undecidable));
        }
    }
}
