//! One well-formed text for each way in which the layers can treat one.

use std::collections::VecDeque;
use std::net::SocketAddr;

use rustc_hash::FxHashSet;
use varek_common::MAX_PATH;
use varek_common::address::{Endpoint, KEY_LEN};
use varek_policy::{Kind, Layers, Pattern};

use crate::TooBig;
use crate::explore::{Automaton, check_size, patterns};
use crate::index::rules;
use crate::label::Label;
use crate::residual::Positions;
use crate::words::FlagClasses;

pub struct Example {
    pub text: Vec<u8>,
    pub label: Label,
}

/// Shortest first. All of the kinds must have the first one's shape.
pub fn examples(layers: &Layers, kinds: &[Kind]) -> Result<(Vec<Example>, Positions), TooBig> {
    check_size(layers)?;
    let classes = FlagClasses::new(rules(layers))?;
    let mut positions = Positions::new();
    let start = positions.start(patterns(layers, kinds), Some(&classes));
    Ok((search(&positions, start, Shape::of(kinds[0]), layers)?, positions))
}

/// Requests without a query, then those with one, for which fewer patterns count.
pub fn requests(layers: &Layers) -> Result<Vec<Example>, TooBig> {
    let (mut found, _) = examples(layers, &[Kind::Request])?;
    let mut asking = layers.clone();
    for rule in asking.0.iter_mut().flat_map(|layer| &mut layer.rules) {
        rule.patterns.retain(Pattern::covers_queries);
    }
    let mut positions = Positions::new();
    let start =
        positions.start(patterns(&asking, &[Kind::Request]), Some(&FlagClasses::new(rules(&asking))?));
    found.extend(search(&positions, start, Shape::Query, &asking)?);
    Ok(found)
}

pub fn search(
    positions: &Positions,
    start: Vec<u32>,
    shape: Shape,
    layers: &Layers,
) -> Result<Vec<Example>, TooBig> {
    let automaton = Automaton::explore(positions, &[start], layers)?;
    let class = |byte: u8| usize::from(automaton.byte_class[usize::from(byte)]);
    let mut distinct = FxHashSet::default();
    let readable = (b'a'..=b'z').chain(b'0'..=b'9').chain(b'A'..=b'Z').chain(*b"_-.").chain(b'!'..=u8::MAX);
    let alphabet: Vec<_> =
        readable.chain(1..=b' ').filter(|&byte| distinct.insert((class(byte), shape.sort(byte)))).collect();

    // Breadth first over pairs of an automaton state and a shape state. `trail` has each pair's parent and last byte.
    let mut trail = vec![(0, 0)];
    let mut queue = VecDeque::from([(0u32, 0u8, 0usize, 0usize)]);
    let mut reached = vec![0u128; automaton.residuals.len()];
    let (mut label, mut labels, mut found) = (Label::default(), FxHashSet::default(), Vec::new());
    while let Some((state, form, at, length)) = queue.pop_front() {
        if shape.accepts(form) {
            label.read(positions, &automaton.residuals[state as usize], layers.0.len());
            if !labels.contains(&label) {
                labels.insert(label.clone());
                let steps = std::iter::successors(Some(trail[at]), |&(parent, _)| Some(trail[parent]));
                let mut text: Vec<_> = steps.take(length).map(|(_, byte)| byte).collect();
                text.reverse();
                found.push(Example { text, label: label.clone() });
            }
        }
        for &byte in alphabet.iter().filter(|_| length < MAX_PATH) {
            let (Some(form), target) = (shape.step(form, byte), automaton.row(state)[class(byte)]) else {
                continue;
            };
            if reached[target as usize] >> form & 1 == 0 {
                reached[target as usize] |= 1 << form;
                queue.push_back((target, form, trail.len(), length + 1));
                trail.push((at, byte));
            }
        }
    }
    Ok(found)
}

/// The texts that a call can really present, as a small automaton that starts in state 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// Absolute and resolved: no empty, `.` or `..` name, and no final slash.
    Path,
    /// An address key other than those of `0.0.0.0` and `::`, which are decided as loopback.
    Destination,
    Key,
    /// `name:port`.
    Name,
    /// `METHOD URL`, without a query and with one.
    Request,
    Query,
    /// `URL#METHOD#NAME`.
    Mcp,
    Argument,
}

impl Shape {
    pub fn of(kind: Kind) -> Self {
        match kind {
            Kind::Path | Kind::Exec | Kind::Unix => Self::Path,
            Kind::Address => Self::Destination,
            Kind::Listen => Self::Key,
            Kind::Name => Self::Name,
            Kind::Request => Self::Request,
            Kind::Mcp => Self::Mcp,
            Kind::Credential => Self::Argument,
        }
    }

    pub fn fits(self, text: &[u8]) -> bool {
        text.len() <= MAX_PATH
            && text
                .iter()
                .try_fold(0, |form, &byte| self.step(form, byte))
                .is_some_and(|form| self.accepts(form))
    }

    /// Equal for bytes that the shape treats alike.
    fn sort(self, byte: u8) -> u8 {
        match (self, byte) {
            (Self::Path, b'/' | b'.') | (Self::Name, b'0' | b'-' | b'.' | b':') => byte,
            (Self::Destination | Self::Key, b'0' | b'f') => byte,
            (Self::Destination | Self::Key, b'1'..=b'9' | b'a'..=b'e') | (Self::Name, b'1'..=b'9') => b'1',
            (Self::Name, b'a'..=b'z') => b'a',
            (Self::Request | Self::Query, b' ' | b'?') | (Self::Mcp, b'#') => byte,
            (Self::Request | Self::Query, b'A'..=b'Z') => b'A',
            (Self::Request | Self::Query, b'!'..=b'~') => b'a',
            _ => 0,
        }
    }

    fn step(self, form: u8, byte: u8) -> Option<u8> {
        let sort = self.sort(byte);
        match self {
            Self::Path => path::step(form, sort),
            Self::Destination | Self::Key => key::step(form, sort, self == Self::Destination),
            Self::Name => name::step(form, sort),
            Self::Request | Self::Query => request::step(form, sort),
            Self::Mcp => Some(form + u8::from(sort == b'#')).filter(|&marks| marks <= 2),
            Self::Argument => Some(0),
        }
    }

    fn accepts(self, form: u8) -> bool {
        match self {
            Self::Path => matches!(form, path::ROOT | path::NAME),
            Self::Destination | Self::Key => usize::from(form / key::STAGES) == KEY_LEN,
            Self::Name => form >= name::PORT,
            Self::Request => form == request::URL,
            Self::Query => form == request::QUERY,
            Self::Mcp => form == 2,
            Self::Argument => true,
        }
    }
}

mod path {
    pub const ROOT: u8 = 1;
    const SLASH: u8 = 2;
    const DOT: u8 = 3;
    const DOTS: u8 = 4;
    pub const NAME: u8 = 5;

    pub fn step(form: u8, sort: u8) -> Option<u8> {
        match (form, sort) {
            (0, b'/') => Some(ROOT),
            (NAME, b'/') => Some(SLASH),
            (0, _) | (_, b'/') => None,
            (ROOT | SLASH, b'.') => Some(DOT),
            (DOT, b'.') => Some(DOTS),
            _ => Some(NAME),
        }
    }
}

/// A state is the number of digits read and which unspecified address they could still become.
mod key {
    pub const STAGES: u8 = 3;
    const ZERO: u8 = 0;
    const MAPPED_ZERO: u8 = 1;
    const OTHER: u8 = 2;

    pub fn step(form: u8, sort: u8, destination: bool) -> Option<u8> {
        let digits = form / STAGES;
        let stage = match (form % STAGES, digits, sort) {
            (_, 36.., _) | (_, _, 0) => return None,
            (ZERO, _, b'0') => ZERO,
            (ZERO, 20, b'f') | (MAPPED_ZERO, ..24, b'f') | (MAPPED_ZERO, 24.., b'0') => MAPPED_ZERO,
            _ => OTHER,
        };
        (!destination || digits != 31 || stage == OTHER).then_some((digits + 1) * STAGES + stage)
    }
}

mod name {
    const LABEL: u8 = 1;
    const HYPHEN: u8 = 2;
    const COLON: u8 = 3;
    /// After the port's first digit; each further one adds 1.
    pub const PORT: u8 = 4;
    const FIFTH_DIGIT: u8 = PORT + 4;

    pub fn step(form: u8, sort: u8) -> Option<u8> {
        match (form, sort) {
            (0 | LABEL | HYPHEN, b'a' | b'0' | b'1') => Some(LABEL),
            (LABEL | HYPHEN, b'-') => Some(HYPHEN),
            (LABEL, b'.') => Some(0),
            (LABEL, b':') => Some(COLON),
            (COLON, b'1') | (PORT..FIFTH_DIGIT, b'0' | b'1') => Some(form + 1),
            _ => None,
        }
    }
}

mod request {
    const METHOD: u8 = 1;
    const SPACE: u8 = 2;
    pub const URL: u8 = 3;
    pub const QUERY: u8 = 4;

    pub fn step(form: u8, sort: u8) -> Option<u8> {
        match (form, sort) {
            (0 | METHOD, b'A') => Some(METHOD),
            (METHOD, b' ') => Some(SPACE),
            (SPACE | URL, b'A' | b'a') => Some(URL),
            (URL, b'?') | (QUERY, b'A' | b'a') => Some(QUERY),
            _ => None,
        }
    }
}

/// The address whose key this is.
pub fn address(key: &[u8]) -> Option<SocketAddr> {
    let (address, port) = str::from_utf8(key).ok()?.split_at_checked(32)?;
    let (address, port) = (u128::from_str_radix(address, 16).ok()?, u16::from_str_radix(port, 16).ok()?);
    Some(Endpoint { address: address.to_be_bytes(), port }.into())
}
