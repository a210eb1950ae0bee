//! What a layer's rules imply on this host: their spellings through links and escapes, and lookups on the way to them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use rustc_hash::FxHashSet;
use varek_common::flags;

use super::trust::Trust;
use crate::links::{Resolver, Walk, as_path, parent};
use crate::load::Site;
use crate::syntax::clause::LOOKUP;
use crate::{Kind, Options, Origin, Pattern, Rule, Token, Verb, printable, quote};

#[derive(Default)]
pub struct Derived {
    /// What the allow rules name beneath the folders that a run has its own of.
    pub host_tmp: BTreeSet<PathBuf>,
    pub notices: Vec<String>,
}

/// Extends the rules in place. `also_reached` is one more path whose ancestors and links can be looked up.
pub fn derive(
    rules: &mut Vec<Rule>,
    site: &Site,
    agent_is_root: bool,
    also_reached: Option<&[u8]>,
    resolver: &mut Resolver,
) -> Derived {
    let spellings: Vec<_> = rules.iter().map(|rule| spellings(rule, resolver)).collect();
    let mut trust = Trust::new(site, agent_is_root, writable(rules, &spellings));
    let mut derived = Derived::default();
    let mut subjects = BTreeMap::<Option<String>, Ancestors>::new();
    for (mut rule, spellings) in std::mem::take(rules).into_iter().zip(spellings) {
        let mut unfollowed = Vec::new();
        let ancestors = subjects.entry(rule.options.subject.clone()).or_default();
        let mut spellings = spellings.into_iter();
        while let Some(Spelling { pattern, walk }) = spellings.next() {
            if rule.may_allow() {
                if let Some(link) = walk.links.iter().find(|link| !trust.holds(link)) {
                    derived.note_unfollowed(&rule, link, &walk);
                    if rule.options.ask {
                        unfollowed.extend([pattern].into_iter().chain(spellings.map(|rest| rest.pattern)));
                    }
                    break;
                }
                walk.links.iter().for_each(|link| ancestors.add(link));
                derived.note_host_tmp(&rule, &walk);
            }
            if !rule.patterns.contains(&pattern) {
                rule.patterns.push(pattern);
            }
        }
        if (rule.verb, rule.kind) == (Verb::Deny, Kind::Request) {
            let mut others = Vec::from_iter(rule.patterns.iter().flat_map(super::escapes::spellings));
            others.retain(|pattern| !rule.patterns.contains(pattern));
            // Some match more than the rule does, and an approval must not reach those.
            if rule.options.ask { &mut unfollowed } else { &mut rule.patterns }.append(&mut others);
        }
        if rule.may_allow() && names_files(&rule) {
            for start in
                rule.patterns.iter().map(Pattern::literal_start).filter(|start| start.starts_with(b"/"))
            {
                ancestors.add(parent(start));
            }
            if rule.kind != Kind::Path {
                ancestors
                    .programs
                    .push(lookup_rule(rule.patterns.clone(), format!("lookups for `{}`", rule.origin.text)));
            }
        }
        rules.extend(super::asks::accompanied(rule, unfollowed));
    }
    if let Some(path) = also_reached {
        let ancestors = subjects.entry(None).or_default();
        resolver.walk(path).links.iter().for_each(|link| ancestors.add(link));
    }
    for (subject, lookups) in subjects {
        let options = Options { subject, ..Options::default() };
        let lookups = lookups.programs.into_iter().chain(lookups.rules);
        rules.extend(lookups.map(|rule| Rule { options: options.clone(), ..rule }));
    }
    derived
}

fn names_files(rule: &Rule) -> bool {
    matches!(rule.kind, Kind::Path | Kind::Exec | Kind::Unix)
}

/// A pattern with its literal start resolved.
struct Spelling {
    pattern: Pattern,
    walk: Walk,
}

/// First through the folders of the start, then through its last name too.
fn spellings(rule: &Rule, resolver: &mut Resolver) -> Vec<Spelling> {
    let Some(written) = rule.patterns.first().filter(|_| names_files(rule)) else { return Vec::new() };
    let (start, rest) = (written.literal_start(), written.0.get(1..).unwrap_or_default());
    if !start.starts_with(b"/") {
        return Vec::new();
    }
    let spell = |literal: Vec<u8>, rest: &[Token]| Pattern([&[Token::Literal(literal)], rest].concat());
    let beneath =
        |folder: &[u8], name: &[u8]| [folder.strip_suffix(b"/").unwrap_or(folder), b"/", name].concat();
    let (folder, name) = start.split_at(parent(start).len() + 1);
    let walk = resolver.walk(folder);
    let mut found = vec![Spelling { pattern: spell(beneath(&walk.end, name), rest), walk }];
    let is_prefix = rest == [Token::Any];
    if !name.is_empty() && (rest.is_empty() || is_prefix) {
        let walk = resolver.walk(start);
        let is_elsewhere = walk.end != found[0].pattern.literal_start();
        // `/data` covers `/database`, but its link to `/mnt/d` must not bring in `/mnt/disk`.
        if is_prefix && is_elsewhere {
            found
                .push(Spelling { pattern: spell(beneath(&walk.end, b""), rest), walk: resolver.walk(start) });
        }
        let pattern = if is_elsewhere { spell(walk.end.clone(), &[]) } else { found[0].pattern.clone() };
        found.push(Spelling { pattern, walk });
    }
    found
}

fn writable(rules: &[Rule], spellings: &[Vec<Spelling>]) -> FxHashSet<(Vec<u8>, bool)> {
    let writes = |rule: &Rule| {
        let words = [flags::MAKE, flags::RENAME_TO];
        rule.may_allow()
            && rule.kind == Kind::Path
            && words.iter().any(|&word| rule.flags.holds_for_open(word))
    };
    let patterns =
        rules.iter().zip(spellings).filter(|(rule, _)| writes(rule)).flat_map(|(_, spellings)| spellings);
    patterns.map(|Spelling { pattern, .. }| (pattern.literal_start().to_vec(), pattern.0.len() > 1)).collect()
}

impl Derived {
    fn note_unfollowed(&mut self, rule: &Rule, link: &[u8], walk: &Walk) {
        let Origin { file, line, .. } = &rule.origin;
        if !rule.origin.is_built_in() {
            self.notices.push(format!(
                "{file}:{line}: the link {} is not followed, since an agent could have made it; name {} if you mean it",
                printable(link),
                printable(&walk.end),
            ));
        }
    }

    fn note_host_tmp(&mut self, rule: &Rule, walk: &Walk) {
        if walk.exists && !rule.flags.lookup && is_private(&walk.end) {
            self.host_tmp.insert(as_path(&walk.end).into());
        }
    }
}

/// Whether the path lies beneath a folder that a run has its own of.
pub fn is_private(path: &[u8]) -> bool {
    let is_beneath =
        |folder: &str| path.strip_prefix(folder.as_bytes()).is_some_and(|rest| rest.starts_with(b"/"));
    crate::PRIVATE_FOLDERS.into_iter().any(is_beneath)
}

/// The lookups that one subject needs.
#[derive(Default)]
struct Ancestors {
    programs: Vec<Rule>,
    seen: FxHashSet<Vec<u8>>,
    rules: Vec<Rule>,
}

impl Ancestors {
    /// The path and every folder above it; the empty path is the root.
    fn add(&mut self, mut path: &[u8]) {
        while !self.seen.contains(path) {
            self.seen.insert(path.to_vec());
            let name = if path.is_empty() { b"/" } else { path };
            let text = format!("allow path exact {} lookup", quote(name).unwrap_or_default());
            self.rules.push(lookup_rule(vec![Pattern(vec![Token::Literal(name.to_vec())])], text));
            path = parent(path);
        }
    }
}

fn lookup_rule(patterns: Vec<Pattern>, text: String) -> Rule {
    Rule { flags: LOOKUP, ..derived_rule(Verb::Allow, Kind::Path, patterns, text) }
}

pub(super) fn derived_rule(verb: Verb, kind: Kind, patterns: Vec<Pattern>, text: String) -> Rule {
    Rule::new(verb, kind, patterns, Origin { file: Arc::from("derived"), line: 0, text, because: None })
}
