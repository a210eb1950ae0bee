//! Folders that ignore case. Rules match bytes, so there `.ENV` would lead round a rule on `.env`.

use std::collections::HashMap;
use std::os::fd::AsFd;

use nix::dir::Dir;
use nix::fcntl::{AtFlags, OFlag};
use nix::sys::stat::fstatat;
use varek_common::flags;
use varek_policy::{Kind, Question, Token, Verb, Verdict};
use varek_solver::Solver;
use varek_sys::mediate::files::has_casefold_attribute;

use crate::view::{View, beneath_root};

/// A folder that ignores case where that matters: the workspace, or one on the way to a denied path whose other
/// spelling the policy allows.
pub fn unsafe_folder(view: &View, solver: &Solver, workspace: &[u8]) -> Option<Vec<u8>> {
    let mut known = HashMap::new();
    let mut ignores = |folder| *known.entry(folder).or_insert_with(|| ignores_case(view, folder));
    if ignores(workspace) {
        return Some(workspace.to_vec());
    }
    for (path, kind) in denied_paths(solver) {
        for slash in (0..path.len()).filter(|&index| path[index] == b'/') {
            let (folder, rest) = path.split_at(slash + 1);
            if ignores(folder) && allows(solver, kind, &[folder, &with_other_case(rest)].concat()) {
                return Some(folder.to_vec());
            }
        }
    }
    None
}

/// The literal start of every rule that denies by an absolute path.
fn denied_paths(solver: &Solver) -> Vec<(&[u8], Kind)> {
    let rules = solver.layers().0.iter().flat_map(|layer| &layer.rules);
    let starts = rules.filter(|rule| rule.verb == Verb::Deny).flat_map(|rule| {
        rule.patterns.iter().filter_map(|pattern| match pattern.0.first() {
            Some(Token::Literal(path)) if path.starts_with(b"/") => Some((&path[..], rule.kind)),
            _ => None,
        })
    });
    starts.collect()
}

fn allows(solver: &Solver, kind: Kind, path: &[u8]) -> bool {
    let solver = solver.approved().unwrap_or(solver);
    let is_satisfied = |question| solver.decide(&question).verdict == Verdict::Satisfied;
    match kind {
        Kind::Exec => is_satisfied(Question::Exec { path, argv: &[], first: false }),
        Kind::Unix => is_satisfied(Question::Unix { path }),
        _ => [0, flags::WRONLY].into_iter().any(|flags| is_satisfied(Question::Open { path, flags })),
    }
}

/// Changes the case of the first letter alone, so that the rest still matches whatever it did.
fn with_other_case(name: &[u8]) -> Vec<u8> {
    let mut other = name.to_vec();
    if let Some(letter) = other.iter_mut().find(|byte| byte.is_ascii_alphabetic()) {
        *letter ^= b'a' ^ b'A';
    }
    other
}

/// Without the attribute, as on FAT, SMB or a share from macOS, it shows in a name that is found but not listed.
fn ignores_case(view: &View, folder: &[u8]) -> bool {
    let opened = view.follow_plain_links(None, beneath_root(folder), OFlag::O_RDONLY | OFlag::O_DIRECTORY);
    let Ok(folder) = opened else { return false };
    if has_casefold_attribute(folder.as_fd()) {
        return true;
    }
    let Some(mut listing) = folder.try_clone().ok().and_then(|copy| Dir::from_fd(copy).ok()) else {
        return false;
    };
    let mut names = listing.iter().map_while(Result::ok).map(|entry| entry.file_name().to_bytes().to_vec());
    let lettered = names.find(|name| name.iter().any(u8::is_ascii_alphabetic));
    lettered.map(|name| with_other_case(&name)).is_some_and(|other| {
        fstatat(&folder, &other[..], AtFlags::AT_SYMLINK_NOFOLLOW).is_ok() && names.all(|name| name != other)
    })
}
