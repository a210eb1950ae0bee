//! Files that only moved. A patch names them without their content, which the run may not have been let read.

use std::collections::{HashMap, HashSet};

use rustix::fs::FileType;

use crate::change::{Change, Changes, Kind};
use crate::error::Error;
use crate::tree::Stamp;

/// For each added file that equals a deleted one, the other's place in the list; and the other way round.
pub fn partners(changes: &Changes) -> Result<HashMap<usize, usize>, Error> {
    let files =
        |kind| changes.list.iter().enumerate().filter_map(move |(at, it)| Some((at, it, file(it, kind)?)));
    let sizes = |kind| files(kind).map(|(.., file)| file.size).collect::<HashSet<_>>();
    let (gone_sizes, come_sizes) = (sizes(Kind::Deleted), sizes(Kind::Added));
    let mut gone = HashMap::<_, Vec<usize>>::new();
    for (at, change, file) in files(Kind::Deleted).rev().filter(|(.., file)| come_sizes.contains(&file.size))
    {
        gone.entry((file.mode, digest(changes, change)?)).or_default().push(at);
    }
    let mut partners = HashMap::new();
    for (at, change, file) in files(Kind::Added).filter(|(.., file)| gone_sizes.contains(&file.size)) {
        if let Some(source) = gone.get_mut(&(file.mode, digest(changes, change)?)).and_then(Vec::pop) {
            partners.extend([(at, source), (source, at)]);
        }
    }
    Ok(partners)
}

fn file(change: &Change, kind: Kind) -> Option<Stamp> {
    let stamp = change.pair.old.or(change.pair.new).filter(|_| change.kind == kind && !change.is_gits_own());
    stamp.filter(|stamp| stamp.kind() == FileType::RegularFile && stamp.size <= super::MAX_FILE_MIB << 20)
}

fn digest(changes: &Changes, change: &Change) -> Result<String, Error> {
    let (layer, path) = (&changes.layers[change.layer], &change.pair.path);
    let tree = if change.kind == Kind::Deleted { &layer.original } else { &layer.upper };
    tree.doing(varek_evidence::sha256_of(tree.file(path)?), "read", path)
}
