//! Which rules match a text.

use std::collections::{BTreeMap, BTreeSet};

use varek_policy::{Kind, Layers, Pattern, Rule, Token};

use crate::Witness;

/// A rule that matches, and where it stands.
#[derive(Clone, Copy)]
pub struct Hit<'a> {
    pub layer: usize,
    pub index: usize,
    pub rule: &'a Rule,
}

/// The layers' patterns, sorted by literal start. It only skips patterns that cannot match.
pub struct Index(Vec<Start>);

struct Start {
    bytes: Vec<u8>,
    /// The longest other start that is a prefix of this one.
    shorter: Option<usize>,
    entries: Vec<Entry>,
}

struct Entry {
    layer: usize,
    index: usize,
    pattern: usize,
    /// Fingerprints that any matching text has after the literal start.
    needs: Vec<u16>,
}

impl Index {
    pub fn new(layers: &Layers) -> Self {
        let mut sorted = BTreeMap::<&[u8], Vec<Entry>>::new();
        for (layer, rules) in layers.0.iter().enumerate() {
            for (index, rule) in rules.rules.iter().enumerate() {
                for (pattern, tokens) in rule.patterns.iter().enumerate() {
                    let (start, rest) = literal_start(tokens);
                    sorted.entry(start).or_default().push(Entry {
                        layer,
                        index,
                        pattern,
                        needs: needs(rest),
                    });
                }
            }
        }
        let mut starts = Self(Vec::new());
        for (bytes, entries) in sorted {
            let shorter = starts.longest_prefix(starts.0.len(), bytes);
            starts.0.push(Start { bytes: bytes.to_vec(), shorter, entries });
        }
        starts
    }

    /// The rules of these kinds that match, in order.
    pub fn hits<'a>(&self, layers: &'a Layers, kinds: &[Kind], text: &[u8]) -> Vec<Hit<'a>> {
        let mut present = [false; FINGERPRINTS];
        fingerprints(text).for_each(|print| present[usize::from(print)] = true);
        let mut hits = Vec::new();
        for start in self.prefixes(text) {
            for &Entry { layer, index, pattern, ref needs } in &start.entries {
                if !needs.iter().all(|&print| present[usize::from(print)]) {
                    continue;
                }
                let rule = &layers.0[layer].rules[index];
                if kinds.contains(&rule.kind) && matches(&rule.patterns[pattern], text) {
                    hits.push(Hit { layer, index, rule });
                }
            }
        }
        hits.sort_unstable_by_key(|hit| (hit.layer, hit.index));
        hits
    }

    /// The patterns that could match a text which starts with one of these, in order, each with its layer and rule.
    pub fn beneath<'a>(
        &self,
        layers: &'a Layers,
        folders: &[Vec<u8>],
    ) -> Vec<(usize, &'a Rule, &'a Pattern)> {
        let starts = folders.iter().flat_map(|folder| {
            let later = &self.0[self.0.partition_point(|start| start.bytes <= *folder)..];
            self.prefixes(folder).chain(later.iter().take_while(|start| start.bytes.starts_with(folder)))
        });
        let entries =
            starts.flat_map(|start| &start.entries).map(|entry| (entry.layer, entry.index, entry.pattern));
        let resolve = |(layer, index, pattern): (usize, usize, usize)| {
            let rule = &layers.0[layer].rules[index];
            (layer, rule, &rule.patterns[pattern])
        };
        BTreeSet::from_iter(entries).into_iter().map(resolve).collect()
    }

    fn prefixes(&self, text: &[u8]) -> impl Iterator<Item = &Start> {
        let longest = self.longest_prefix(self.0.partition_point(|start| *start.bytes <= *text), text);
        std::iter::successors(longest, |&at| self.0[at].shorter).map(|at| &self.0[at])
    }

    /// `count` starts sort at or before `text`. Any that is a prefix of `text` is a prefix of the last of them too.
    fn longest_prefix(&self, count: usize, text: &[u8]) -> Option<usize> {
        std::iter::successors(count.checked_sub(1), |&at| self.0[at].shorter)
            .find(|&at| text.starts_with(&self.0[at].bytes))
    }
}

fn literal_start(pattern: &Pattern) -> (&[u8], &[Token]) {
    match pattern.0.as_slice() {
        [Token::Literal(start), rest @ ..] => (start, rest),
        all => (&[], all),
    }
}

const FINGERPRINTS: usize = 1 << 10;
const CASE_BIT: u8 = 0x20;

/// A hash of every three bytes in a row, blind to letter case.
fn fingerprints(text: &[u8]) -> impl Iterator<Item = u16> {
    let windows = text.iter().scan(0u32, |window, &byte| {
        *window = (*window | u32::from(byte | CASE_BIT)) << 8;
        Some((window.wrapping_mul(0x9e37_79b1) >> 22) as u16)
    });
    windows.skip(2)
}

fn needs(tokens: &[Token]) -> Vec<u16> {
    let mut runs = vec![Vec::new()];
    for token in tokens {
        let fixed = match token {
            Token::Literal(bytes) => bytes.clone(),
            Token::Set(set) => {
                let mut members =
                    (0..=u8::MAX).filter(|&byte| set.contains(byte)).map(|byte| byte | CASE_BIT);
                Vec::from_iter(members.next().filter(|&first| members.all(|other| other == first)))
            }
            _ => Vec::new(),
        };
        match runs.last_mut() {
            Some(run) if !fixed.is_empty() => run.extend(fixed),
            _ => runs.push(Vec::new()),
        }
    }
    runs.iter().flat_map(|run| fingerprints(run)).collect()
}

/// Whether the pattern matches the whole text, in time proportional to the product of their lengths.
pub fn matches(pattern: &Pattern, text: &[u8]) -> bool {
    let (start, tokens) = literal_start(pattern);
    let Some(text) = text.strip_prefix(start) else { return false };
    match tokens {
        [] => return text.is_empty(),
        [Token::Any] => return true,
        _ => {}
    }
    // The offsets at which the tokens so far can end, ascending.
    let mut ends = vec![0];
    for token in tokens {
        let Some(&first) = ends.first() else { return false };
        let mut starts = ends.iter().copied().peekable();
        let mut open = false;
        let offsets = first..=text.len();
        ends = match token {
            Token::Literal(bytes) => starts
                .filter(|&at| text[at..].iter().take(bytes.len()).eq(bytes))
                .map(|at| at + bytes.len())
                .collect(),
            Token::Set(set) => starts
                .filter(|&at| text.get(at).is_some_and(|&byte| set.contains(byte)))
                .map(|at| at + 1)
                .collect(),
            Token::Any => offsets.collect(),
            Token::Folders => {
                offsets.filter(|at| starts.next_if_eq(at).is_some() || text[at - 1] == b'/').collect()
            }
            Token::Name => offsets
                .filter(|at| {
                    open = starts.next_if_eq(at).is_some() || (open && text[at - 1] != b'/');
                    open
                })
                .collect(),
        };
    }
    ends.last() == Some(&text.len())
}

/// Whether the witness shows the pattern consuming the text exactly.
pub fn witnessed(witness: &Witness, kind: Kind, pattern: &Pattern, text: &[u8]) -> bool {
    use Token::{Any, Literal};
    match (witness, pattern.0.as_slice()) {
        (Witness::Plain, [Literal(_) | Any] | [Literal(_), Any] | [Any, Literal(_)]) => {
            matches(pattern, text)
        }
        (Witness::Plain, _) => {
            matches!(kind, Kind::Address | Kind::Listen | Kind::Name) && matches(pattern, text)
        }
        (Witness::Contains(offset), [Any, Literal(bytes), Any]) => {
            text.get(*offset as usize..).is_some_and(|rest| rest.starts_with(bytes))
        }
        (Witness::Contains(_), _) => false,
        (Witness::Glob(spans), tokens) => replay(spans, tokens, text) == Some(text.len()),
    }
}

/// Where the tokens end, if each run wildcard can take its span and no span is left over.
fn replay(spans: &[(u32, u32)], tokens: &[Token], text: &[u8]) -> Option<usize> {
    let mut spans = spans.iter();
    let end = tokens.iter().try_fold(0, |at, token| match token {
        Token::Literal(bytes) => text[at..].starts_with(bytes).then_some(at + bytes.len()),
        Token::Set(set) => set.contains(*text.get(at)?).then_some(at + 1),
        Token::Name | Token::Any | Token::Folders => {
            let &(start, end) = spans.next()?;
            let run = text.get(at..end as usize).filter(|_| start as usize == at)?;
            let fits = match token {
                Token::Name => !run.contains(&b'/'),
                Token::Folders => run.last().is_none_or(|&byte| byte == b'/'),
                _ => true,
            };
            fits.then_some(end as usize)
        }
    });
    end.filter(|_| spans.next().is_none())
}
