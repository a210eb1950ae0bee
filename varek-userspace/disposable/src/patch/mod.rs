//! A change as a patch that `git apply` takes.

mod binary;
mod text;

use std::io::{Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use ring::digest::{Algorithm, Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use rustix::fs::FileType;

use crate::change::{Change, Changes};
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
}

impl<'a> Patch<'a> {
    pub fn new(changes: &'a Changes<'a>) -> Self {
        let top =
            changes.workspace.ancestors().find(|top| top.join(".git").exists()).unwrap_or(changes.workspace);
        let gits = changes.layers.iter().map(|layer| layer.original.name.clone());
        let outside = gits.filter(|folder| !folder.starts_with(changes.workspace));
        let uses_sha256 = outside.chain([top.join(".git")]).any(|git| names_sha256(&git).unwrap_or(false));
        Self {
            changes,
            prefix: changes.workspace.strip_prefix(top).unwrap_or(Path::new("")),
            hash: if uses_sha256 { &SHA256 } else { &SHA1_FOR_LEGACY_USE_ONLY },
        }
    }

    /// Empty where git sees no change: in its own folders, and in folders, special files and most mode bits.
    pub fn of(&self, change: &Change) -> Result<Vec<u8>, Error> {
        let (layer, pair, mut out) = (&self.changes.layers[change.layer], &change.pair, Vec::new());
        if change.is_gits_own() {
            return Ok(out);
        }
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
