//! Where allow rules might hold, judged by the literal ends of their patterns. Every answer errs towards "might".

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use varek_common::flags;
use varek_policy::{Kind, Layer, Layers, Pattern, Role, Rule, Token, Verb};

/// Whether every layer might allow some launch beneath a folder.
pub fn may_launch_beneath(layers: &Layers, folder: &Path) -> bool {
    let folder = [folder.as_os_str().as_bytes(), b"/"].concat();
    let overlaps = |start: &[u8]| start.starts_with(&folder) || folder.starts_with(start);
    layers.0.iter().all(|layer| allowed(layer, launches).any(|pattern| overlaps(literal(pattern.0.first()))))
}

fn launches(rule: &Rule) -> bool {
    rule.kind == Kind::Exec
}

fn removes(rule: &Rule) -> bool {
    let words = [flags::REMOVE, flags::RENAME_FROM, flags::RENAME_TO, flags::EXCHANGE];
    rule.kind == Kind::Path && words.into_iter().any(|word| rule.flags.holds_for_open(word))
}

/// Folders beneath which lies everything that the policy allows to be launched. Landlock's rules are bound
/// to inodes, so each is one that exists and that the run cannot replace.
pub fn launch_anchors(layers: &Layers) -> BTreeSet<PathBuf> {
    let Some(policy) = layers.0.iter().find(|layer| layer.role == Role::Policy) else {
        return BTreeSet::from(["/".into()]);
    };
    let mut starts: Vec<&Path> = allowed(policy, launches).map(literal_folder).collect();
    starts.sort_unstable();
    starts.dedup_by(|folder, earlier| folder.starts_with(*earlier) && is_plain_folder(earlier));

    let removable: Vec<_> = layers.0.iter().map(Removable::new).collect();
    let is_fixed = |folder: &&Path| !removable.iter().all(|layer| layer.might_cover(folder));
    let anchor = |start: &Path| {
        // A folder is replaced along with any of its ancestors.
        let mut downwards: Vec<_> = start.ancestors().collect();
        downwards.reverse();
        let fixed = downwards.into_iter().skip(1).take_while(|folder| is_fixed(folder) && folder.is_dir());
        fixed.last().unwrap_or(Path::new("/")).to_owned()
    };
    starts.into_iter().map(anchor).collect()
}

fn is_plain_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|found| found.is_dir())
}

/// One layer's patterns that allow removal, by literal start.
struct Removable<'a>(Vec<(&'a [u8], &'a Pattern)>);

impl<'a> Removable<'a> {
    fn new(layer: &'a Layer) -> Self {
        let mut patterns: Vec<_> =
            allowed(layer, removes).map(|pattern| (literal(pattern.0.first()), pattern)).collect();
        patterns.sort_unstable_by_key(|(start, _)| *start);
        Self(patterns)
    }

    fn might_cover(&self, path: &Path) -> bool {
        let path = path.as_os_str().as_bytes();
        (0..=path.len()).any(|length| {
            let start = &path[..length];
            let from = self.0.partition_point(|(other, _)| *other < start);
            self.0[from..].iter().take_while(|(other, _)| *other == start).any(
                |(_, pattern)| match &pattern.0[..] {
                    [Token::Literal(whole)] => whole == path,
                    tokens => path.ends_with(literal(tokens.last())),
                },
            )
        })
    }
}

fn allowed(layer: &Layer, chosen: fn(&Rule) -> bool) -> impl Iterator<Item = &Pattern> {
    layer
        .rules
        .iter()
        .filter(move |rule| rule.verb == Verb::Allow && chosen(rule))
        .flat_map(|rule| &rule.patterns)
}

fn literal(token: Option<&Token>) -> &[u8] {
    match token {
        Some(Token::Literal(bytes)) => bytes,
        _ => b"",
    }
}

/// The last folder that a pattern names in full.
fn literal_folder(pattern: &Pattern) -> &Path {
    let start = literal(pattern.0.first());
    match start.iter().rposition(|&byte| byte == b'/') {
        Some(end) if end > 0 && start[0] == b'/' => Path::new(OsStr::from_bytes(&start[..end])),
        _ => Path::new("/"),
    }
}
