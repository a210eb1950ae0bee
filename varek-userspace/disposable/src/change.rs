//! What a disposable workspace would do to its original.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::error::Error;
use crate::layer::{Layer, Pair};
use crate::seal::{Seal, keeps_group};
use crate::tree::Stamp;
use crate::workspace::Workspace;

pub(crate) const SET_ID: u32 = 0o6000;

/// Every change, a folder before its contents.
pub struct Changes<'a> {
    pub(crate) layers: Vec<Layer<'a>>,
    pub(crate) workspace: &'a Path,
    pub list: Vec<Change>,
}

#[derive(Clone, Debug)]
pub struct Change {
    /// Relative to the workspace, or absolute if it lies outside.
    pub path: PathBuf,
    pub kind: Kind,
    /// Where it leads, if it is now a symbolic link.
    pub target: Option<PathBuf>,
    /// Whether the original has changed here since the run saw it.
    pub conflicts: bool,
    pub(crate) layer: usize,
    pub(crate) pair: Pair,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Added,
    Deleted,
    /// In content, type or mode.
    Modified,
    /// Only in time, group, extended attributes or hard links.
    Touched,
}

/// What a name holds, before or after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    /// `file`, `folder`, `symlink`, `fifo`, `socket` or `device`.
    pub kind: &'static str,
    pub mode: u32,
    /// 0 for a folder.
    pub size: u64,
}

impl Workspace {
    /// Changes nothing, so it can be asked while a run is live.
    pub fn changes(&self) -> Result<Changes<'_>, Error> {
        self.ensure_settled()?;
        let (layers, workspace) = (Layer::all(self)?, &self.manifest.workspace);
        let (mut seal, mut list) = (Seal::read(self)?, Vec::new());
        for layer in &layers {
            let is_replaced = !layer.has_its_original()?;
            let compare = |pair: &Pair| {
                let conflicts = !seal.holds(layer, pair)? || is_replaced;
                // Where both came to the same content, the original's stays.
                if let Some(kind) =
                    kind_of(layer, pair)?.filter(|&kind| !(conflicts && kind == Kind::Touched))
                {
                    let full = layer.original.full(&pair.path);
                    let path = full.strip_prefix(workspace).unwrap_or(&full).to_owned();
                    let link = pair.new.filter(|new| new.kind() == FileType::Symlink);
                    let target = link.map(|_| layer.upper.link_target(&pair.path)).transpose()?;
                    list.push(Change {
                        path,
                        kind,
                        target,
                        conflicts,
                        layer: layer.number,
                        pair: pair.clone(),
                    });
                }
                Ok(())
            };
            layer.walk(compare, Err)?;
        }
        Ok(Changes { layers, workspace, list })
    }
}

impl Change {
    /// Whether it deserves a look even among many: the host might act on it, or it leads elsewhere.
    pub fn is_notable(&self) -> bool {
        let leads_out = |target: &std::path::Path| {
            let climbs = target.components().filter(|part| *part == std::path::Component::ParentDir).count();
            target.is_absolute() || climbs >= self.path.components().count()
        };
        let is_object = self.path.ancestors().any(|folder| {
            folder.parent().is_some_and(|objects| objects.ends_with(".git/objects"))
                && !folder.ends_with("info")
        });
        let is_odd = self.after().is_some_and(|new| match new.kind {
            "folder" => false,
            "file" => self.is_gits_own() && !is_object,
            "symlink" => self.is_gits_own() || self.target.as_deref().is_some_and(leads_out),
            _ => true,
        });
        is_odd || self.conflicts || self.loses_set_id()
    }

    pub fn before(&self) -> Option<Object> {
        self.pair.old.map(Object::of)
    }

    pub fn after(&self) -> Option<Object> {
        self.pair.new.map(Object::of)
    }

    /// Whether it has a set-id bit, which an apply leaves off.
    pub fn loses_set_id(&self) -> bool {
        self.pair.new.is_some_and(|new| !new.is_folder() && new.mode & SET_ID != 0)
    }

    /// Whether it is a repository's own file, in any file system's spelling. Git patches no such name.
    pub fn is_gits_own(&self) -> bool {
        let mut names = self.path.as_os_str().as_encoded_bytes().split(|byte| b"/\\".contains(byte));
        let is_link =
            [self.before(), self.after()].into_iter().flatten().any(|object| object.kind == "symlink");
        let is_reserved = |name: &[u8]| {
            let name = String::from_utf8_lossy(name).to_ascii_lowercase();
            match name.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']) {
                ".git" | "git~1" => true,
                name => {
                    is_link
                        && (name == ".gitmodules"
                            || name.starts_with("gitmod~")
                            || name.starts_with("gi7eba~"))
                }
            }
        };
        self.path.is_absolute() || names.any(is_reserved)
    }
}

impl Object {
    fn of(stamp: Stamp) -> Self {
        let kind = match stamp.kind() {
            FileType::RegularFile => "file",
            FileType::Directory => "folder",
            FileType::Symlink => "symlink",
            FileType::Fifo => "fifo",
            FileType::Socket => "socket",
            _ => "device",
        };
        Self { kind, mode: stamp.permissions(), size: if stamp.is_folder() { 0 } else { stamp.size } }
    }
}

fn kind_of(layer: &Layer, pair: &Pair) -> Result<Option<Kind>, Error> {
    let (Some(old), Some(new), path) = (pair.old, pair.new, &pair.path) else {
        return Ok(Some(if pair.old.is_none() { Kind::Added } else { Kind::Deleted }));
    };
    if old.mode != new.mode {
        return Ok(Some(Kind::Modified));
    } else if old.is_folder() {
        return Ok((!keeps_group(pair, &old, &new)).then_some(Kind::Touched));
    } else if old.size != new.size || !has_same_content(layer, path, old.kind())? {
        return Ok(Some(Kind::Modified));
    }
    // Merely opening a file for writing copies it.
    let is_same = (old.modified, old.group, new.links) == (new.modified, new.group, 1)
        && layer.original.attributes(path)? == layer.upper.attributes(path)?;
    Ok((!is_same).then_some(Kind::Touched))
}

fn has_same_content(layer: &Layer, path: &Path, kind: FileType) -> Result<bool, Error> {
    match kind {
        FileType::Symlink => Ok(layer.original.link_target(path)? == layer.upper.link_target(path)?),
        FileType::RegularFile => {
            let same = same_bytes(layer.original.file(path)?, layer.upper.file(path)?);
            layer.original.doing(same, "compare", path)
        }
        _ => Ok(true),
    }
}

fn same_bytes(one: impl Read, other: impl Read) -> std::io::Result<bool> {
    let (mut one, mut other) =
        (BufReader::with_capacity(1 << 16, one), BufReader::with_capacity(1 << 16, other));
    loop {
        let (these, those) = (one.fill_buf()?, other.fill_buf()?);
        let length = these.len().min(those.len());
        if length == 0 || these[..length] != those[..length] {
            return Ok(these.is_empty() && those.is_empty());
        }
        one.consume(length);
        other.consume(length);
    }
}
