//! Following symbolic links on the host, as the kernel will in the run.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

/// As many as the kernel follows in one path.
const MAX_LINKS: usize = 40;

pub(crate) fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

pub(crate) fn as_bytes(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

/// The object that a run's calls on this absolute path would be decided on. A missing part stays as written.
pub fn resolve(path: &Path) -> PathBuf {
    as_path(&Resolver::default().walk(as_bytes(path)).end).into()
}

/// The links that lead to that object, and then the object: whoever can replace one of them chooses the file.
pub fn way_to(path: &Path) -> Vec<PathBuf> {
    let Walk { end, links, .. } = Resolver::default().walk(as_bytes(path));
    links.iter().chain([&end]).map(|name| as_path(name).into()).collect()
}

#[derive(Clone)]
enum Node {
    Missing,
    Present,
    Link(Vec<u8>),
}

/// Remembers each name, so that rules which share folders cost one `lstat` for each.
#[derive(Default)]
pub(crate) struct Resolver(FxHashMap<Vec<u8>, Node>);

pub(crate) struct Walk {
    /// Absolute and clean, with no final `/` unless it is the root.
    pub end: Vec<u8>,
    /// The links that were followed, in order, each by its own resolved name.
    pub links: Vec<Vec<u8>>,
    pub exists: bool,
}

impl Resolver {
    pub fn walk(&mut self, path: &[u8]) -> Walk {
        let mut walk = Walk { end: Vec::with_capacity(path.len()), links: Vec::new(), exists: true };
        self.descend(&mut walk, path);
        if walk.end.is_empty() {
            walk.end.push(b'/');
        }
        walk
    }

    fn descend(&mut self, walk: &mut Walk, path: &[u8]) {
        if path.starts_with(b"/") {
            walk.end.clear();
        }
        for name in path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
            if name == b".." {
                walk.end.truncate(parent(&walk.end).len());
                walk.exists = true;
                continue;
            }
            let folder = walk.end.len();
            walk.end.push(b'/');
            walk.end.extend_from_slice(name);
            match if walk.exists { self.node(&walk.end) } else { Node::Missing } {
                Node::Present => {}
                Node::Link(target) if walk.links.len() < MAX_LINKS => {
                    walk.links.push(walk.end.clone());
                    walk.end.truncate(folder);
                    self.descend(walk, &target);
                }
                _ => walk.exists = false,
            }
        }
    }

    fn node(&mut self, path: &[u8]) -> Node {
        if let Some(known) = self.0.get(path) {
            return known.clone();
        }
        let node = match fs::read_link(as_path(path)) {
            _ if names_a_process(path) => Node::Missing,
            Ok(target) => Node::Link(target.into_os_string().into_vec()),
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => Node::Present,
            Err(_) => Node::Missing,
        };
        self.0.insert(path.to_vec(), node.clone());
        node
    }
}

/// The host's processes are not the run's, so nothing is learnt by looking at one.
fn names_a_process(path: &[u8]) -> bool {
    path.strip_prefix(b"/proc/").is_some_and(|rest| {
        rest.starts_with(b"self")
            || rest.starts_with(b"thread-self")
            || rest.first().is_some_and(u8::is_ascii_digit)
    })
}

/// All before the last `/`; empty for a name in the root.
pub(crate) fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}
