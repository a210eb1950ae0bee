//! What a run may still be refused under a step that is SATISFIED.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use varek_policy::{Kind, Pattern, Question, Token, Verb, Verdict, cite, printable, resolve};

use crate::call::{Call, TOOLS_CALL};
use crate::judge::Subject;

/// A sentence each, safe to print.
pub fn caveats(subject: &Subject, call: &Call) -> Vec<String> {
    match call {
        Call::Open { path, word } => {
            let words = word.as_ref().map_or(&subject.words[..], std::slice::from_ref);
            let mut caveats = Vec::from_iter(through_links(subject, path, words));
            if path.ends_with(b"/") {
                caveats.extend(refused_beneath(subject, path, words));
            }
            caveats
        }
        Call::Mcp { url, method, name: None } if method == TOOLS_CALL => {
            let denies = subject.solver.layers().rules().filter(|rule| {
                let start = rule.patterns.first().map(Pattern::literal_start).unwrap_or_default();
                rule.verb == Verb::Deny && start.starts_with(format!("{url}#{method}#").as_bytes())
            });
            denies.map(|rule| format!("some tools are still refused by {}", cite(&rule.origin))).collect()
        }
        _ => Vec::new(),
    }
}

/// A step is decided as it is written, and a call on where its path leads.
fn through_links(subject: &Subject, path: &[u8], words: &[u32]) -> Option<String> {
    let real = resolve(OsStr::from_bytes(path).as_ref());
    let real = if path.ends_with(b"/") { real.join("") } else { real };
    let real = real.as_os_str().as_bytes();
    let verdict =
        words.iter().map(|&flags| subject.solver.decide(&Question::Open { path: real, flags }).verdict);
    let worst = verdict.max().filter(|&worst| worst != Verdict::Satisfied)?;
    Some(format!("it leads to {}, which is {worst}", printable(real)))
}

/// Each rule is named with a path that the solver finds it to refuse.
fn refused_beneath(subject: &Subject, folder: &[u8], words: &[u32]) -> Vec<String> {
    let layers = subject.solver.layers();
    let denies = layers.rules().filter(|rule| rule.verb == Verb::Deny && rule.kind == Kind::Path);
    let texts = denies.flat_map(|rule| &rule.patterns).map(spell).chain([b"/x".to_vec()]);
    let examples = texts.flat_map(|text| {
        let tails = (0..text.len()).filter(|&at| at == 0 || text[at - 1] == b'/');
        let mut paths = Vec::from_iter(tails.map(|at| [folder, &text[at..]].concat()));
        paths.extend(text.starts_with(folder).then_some(text));
        paths.into_iter().rev().filter(|path| !path.ends_with(b"/") && !path.windows(2).any(|it| it == b"//"))
    });
    let (mut seen, mut caveats, mut built_in) = (BTreeSet::new(), Vec::new(), BTreeMap::new());
    for path in examples {
        for &flags in words {
            let ruling = subject.solver.decide(&Question::Open { path: &path, flags });
            if ruling.verdict == Verdict::Satisfied || !seen.insert(ruling.rule) {
                continue;
            }
            let path = printable(&path);
            match ruling.rule.and_then(|id| layers.rule(id)).map(|rule| &rule.origin) {
                Some(origin) if origin.is_built_in() => _ = built_in.entry(&*origin.file).or_insert(path),
                Some(origin) => caveats.push(format!("{path} is still refused by {}", cite(origin))),
                None => caveats.push(format!("{path} is still refused, since no rule allows it")),
            }
        }
    }
    // The baseline has dozens of rules that hold in every folder.
    if let Some(path) = built_in.values().next() {
        let files = Vec::from_iter(built_in.keys().copied()).join(", ");
        caveats.push(format!("paths such as {path} are still refused by {files}"));
    }
    caveats
}

/// A plain text that the pattern matches.
fn spell(pattern: &Pattern) -> Vec<u8> {
    let pieces = pattern.0.iter().map(|token| match token {
        Token::Literal(bytes) => bytes.clone(),
        Token::Set(set) => {
            Vec::from_iter([b'x'].into_iter().chain(b'!'..=255).find(|&byte| set.contains(byte)))
        }
        Token::Name | Token::Any => b"x".to_vec(),
        Token::Folders => Vec::new(),
    });
    pieces.flatten().collect()
}
