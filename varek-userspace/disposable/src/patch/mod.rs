//! A change as a patch that `git apply` takes.

mod binary;
mod renames;
mod text;

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use rustix::fs::FileType;

use crate::change::{Change, Changes, Kind};
use crate::error::Error;
use crate::tree::{Stamp, Tree};

/// Both sides of a file are held in memory, and git takes no patch over 1 GiB.
const MAX_FILE_MIB: u64 = 512;
const SYMLINK: u32 = 0o120_000;

/// A file or a link, as git sees it.
#[derive(PartialEq)]
struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

/// Writes one change after another for the repository in which the workspace lies.
pub struct Patch<'a> {
    changes: &'a Changes<'a>,
    /// Git reads a patch's names from the top of the checkout, and silently skips those outside the current folder.
    prefix: &'a Path,
    hash: &'static Algorithm,
    partners: HashMap<usize, usize>,
    is_readable: &'a dyn Fn(&Path) -> bool,
}

/// What a patch makes of one change.
pub enum Piece {
    Text(Vec<u8>),
    /// It would overwrite what has changed in the original.
    Conflicting(Vec<u8>),
    /// Another piece covers it, or it is no change to git.
    Needless,
    /// Git's own files, empty folders, special files and most mode bits.
    Inexpressible,
    /// It would show a file that the run was not let read.
    Withheld,
}

impl<'a> Patch<'a> {
    /// `is_readable` says whether the run's policy lets it read the file at an absolute path.
    pub fn new(changes: &'a Changes<'a>, is_readable: &'a dyn Fn(&Path) -> bool) -> Result<Self, Error> {
        let top =
            changes.workspace.ancestors().find(|top| top.join(".git").exists()).unwrap_or(changes.workspace);
        let gits = changes.layers.iter().map(|layer| layer.original.name.clone());
        let outside = gits.filter(|folder| !folder.starts_with(changes.workspace));
        let uses_sha256 = outside.chain([top.join(".git")]).any(|git| names_sha256(&git).unwrap_or(false));
        Ok(Self {
            changes,
            is_readable,
            partners: renames::partners(changes)?,
            prefix: changes.workspace.strip_prefix(top).unwrap_or(Path::new("")),
            hash: if uses_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY },
        })
    }

    /// For the change at this place in the list.
    pub fn piece(&self, at: usize) -> Result<Piece, Error> {
        let (list, change) = (&self.changes.list, &self.changes.list[at]);
        let partner = self.partners.get(&at).map(|&other| &list[other]);
        let is_file = [change.before(), change.after()].into_iter().flatten().any(|it| it.kind == "file");
        let text = match partner {
            _ if change.kind == Kind::Touched => return Ok(Piece::Needless),
            _ if change.is_gits_own() => return Ok(Piece::Inexpressible),
            Some(_) if change.kind == Kind::Deleted => return Ok(Piece::Needless),
            Some(source) => self.rename(source, change),
            None if is_file && !(self.is_readable)(&self.changes.workspace.join(&change.path)) => {
                return Ok(Piece::Withheld);
            }
            None => self.edit(change)?,
        };
        // Git makes and removes a folder along with its contents.
        let has_contents = list.get(at + 1).is_some_and(|next| next.path.starts_with(&change.path));
        Ok(match () {
            () if text.is_empty() && has_contents && change.kind != Kind::Modified => Piece::Needless,
            () if text.is_empty() => Piece::Inexpressible,
            () if change.conflicts || partner.is_some_and(|source| source.conflicts) => {
                Piece::Conflicting(text)
            }
            () => Piece::Text(text),
        })
    }

    fn rename(&self, from: &Change, to: &Change) -> Vec<u8> {
        let (from, to) = (self.prefix.join(&from.path), self.prefix.join(&to.path));
        let [a, b, from, to] =
            [("a/", &from), ("b/", &to), ("", &from), ("", &to)].map(|(side, it)| quoted(side, it));
        format!("diff --git {a} {b}\nsimilarity index 100%\nrename from {from}\nrename to {to}\n").into()
    }

    /// Empty if git sees no change.
    fn edit(&self, change: &Change) -> Result<Vec<u8>, Error> {
        let (layer, pair, mut out) = (&self.changes.layers[change.layer], &change.pair, Vec::new());
        let old = Blob::read(&layer.original, &pair.path, pair.old)?;
        let new = Blob::read(&layer.upper, &pair.path, pair.new)?;
        let path = self.prefix.join(&change.path);
        let written = match (&old, &new) {
            _ if old == new => Ok(()),
            (Some(old), Some(new)) if (old.mode == SYMLINK) != (new.mode == SYMLINK) => self
                .write(&mut out, &path, Some(old), None)
                .and_then(|()| self.write(&mut out, &path, None, Some(new))),
            _ => self.write(&mut out, &path, old.as_ref(), new.as_ref()),
        };
        layer.original.doing(written, "write a patch for", &pair.path).map(|()| out)
    }

    fn write(
        &self,
        out: &mut Vec<u8>,
        path: &Path,
        old: Option<&Blob>,
        new: Option<&Blob>,
    ) -> std::io::Result<()> {
        let (old_name, new_name) = (quoted("a/", path), quoted("b/", path));
        writeln!(out, "diff --git {old_name} {new_name}")?;
        let mut kept_mode = String::new();
        match (old.map(|old| old.mode), new.map(|new| new.mode)) {
            (None, Some(mode)) => writeln!(out, "new file mode {mode:o}")?,
            (Some(mode), None) => writeln!(out, "deleted file mode {mode:o}")?,
            (Some(old), Some(new)) if old != new => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
            (mode, _) => kept_mode = format!(" {:o}", mode.unwrap_or_default()),
        }
        let [before, after] = [old, new].map(|blob| blob.map(|blob| &blob.bytes[..]));
        if before == after {
            return Ok(());
        }
        writeln!(out, "index {}..{}{kept_mode}", self.id(before), self.id(after))?;
        let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());
        if before.contains(&0) || after.contains(&0) {
            binary::write(out, before, after)
        } else if before == after {
            Ok(())
        } else {
            writeln!(out, "--- {}", old.map_or("/dev/null", |_| &old_name))?;
            writeln!(out, "+++ {}", new.map_or("/dev/null", |_| &new_name))?;
            text::write(out, before, after)
        }
    }

    /// Git's name for these bytes.
    fn id(&self, bytes: Option<&[u8]>) -> String {
        let Some(bytes) = bytes else { return "00".repeat(self.hash.output_len()) };
        let mut hash = Context::new(self.hash);
        hash.update(format!("blob {}\0", bytes.len()).as_bytes());
        hash.update(bytes);
        hex::encode(hash.finish())
    }
}

impl Blob {
    fn read(tree: &Tree, path: &Path, stamp: Option<Stamp>) -> Result<Option<Self>, Error> {
        let Some(stamp) = stamp else { return Ok(None) };
        Ok(match stamp.kind() {
            FileType::Symlink => {
                Some(Self { mode: SYMLINK, bytes: tree.link_target(path)?.into_os_string().into_vec() })
            }
            FileType::RegularFile if stamp.size > MAX_FILE_MIB << 20 => {
                return Err(Error::TooLarge { path: path.into(), mib: MAX_FILE_MIB });
            }
            FileType::RegularFile => {
                let mut bytes = Vec::new();
                tree.doing(tree.file(path)?.take(stamp.size).read_to_end(&mut bytes), "read", path)?;
                Some(Self { mode: if stamp.mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 }, bytes })
            }
            _ => None,
        })
    }
}

fn names_sha256(git: &Path) -> Option<bool> {
    let mut config = String::new();
    Tree::open(git).ok()?.file("config".as_ref()).ok()?.take(1 << 20).read_to_string(&mut config).ok()?;
    Some(config.lines().any(|line| line.replace([' ', '\t'], "").eq_ignore_ascii_case("objectformat=sha256")))
}

/// A name as git quotes it, in printable ASCII.
fn quoted(side: &str, path: &Path) -> String {
    let spell = |&byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", byte as char),
        b' '..=b'~' => (byte as char).into(),
        _ => format!("\\{byte:03o}"),
    };
    let name: String = path.as_os_str().as_bytes().iter().map(spell).collect();
    if name.contains([' ', '\\']) { format!("\"{side}{name}\"") } else { format!("{side}{name}") }
}
