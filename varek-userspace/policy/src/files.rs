//! Reading and replacing the files that people and VAREK write.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::error::shown;
use crate::syntax::too_large;
use crate::{Error, MAX_POLICY_BYTES};

/// Reads a file or a pipe. A file past the limit is refused unread, and a pipe as soon as it gets there.
pub fn read_text(path: &Path) -> Result<Vec<u8>, Error> {
    let fail = |cause| Error::file("read", path, cause);
    let limit = MAX_POLICY_BYTES as u64;
    let file = File::open(path).map_err(fail)?;
    let size = file.metadata().map_err(fail)?.len();
    let mut text = Vec::new();
    if size > limit || file.take(limit + 1).read_to_end(&mut text).map_err(fail)? > MAX_POLICY_BYTES {
        return Err(too_large(&shown(path)));
    }
    Ok(text)
}

/// Files' contents by their absolute names, for a policy that is assembled where the files cannot be trusted.
#[derive(Clone, Debug, Default)]
pub struct Texts(pub Arc<BTreeMap<PathBuf, Vec<u8>>>);

impl Texts {
    pub(crate) fn get(&self, path: &Path) -> Result<Vec<u8>, Error> {
        let mut name = PathBuf::new();
        for part in path.components() {
            if part != Component::ParentDir || !name.pop() {
                name.push(part);
            }
        }
        self.0
            .get(&name)
            .cloned()
            .ok_or_else(|| Error::file("read", path, io::Error::from_raw_os_error(nix::libc::ENOENT)))
    }
}

/// The text without the byte-order mark with which editors on Windows start a file.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(ring::digest::digest(&ring::digest::SHA256, bytes))
}

/// What a replaced file must outlast.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outlasts {
    Process,
    PowerCut,
}

/// Replaces a file in one step, by way of `draft`: a name beside it that nobody else is using.
pub fn replace_file(
    path: &Path,
    draft: &Path,
    mut content: impl Read,
    mode: u32,
    outlasts: Outlasts,
) -> io::Result<()> {
    let sync = |file: File| if outlasts == Outlasts::PowerCut { file.sync_all() } else { Ok(()) };
    let _ = fs::remove_file(draft);
    let mut file = File::options().write(true).create_new(true).mode(mode).open(draft)?;
    io::copy(&mut content, &mut file)?;
    file.set_permissions(Permissions::from_mode(mode))?;
    // This closes it too: a program that is open for writing cannot be launched.
    sync(file)?;
    fs::rename(draft, path)?;
    sync(File::open(Path::new(".").join(path).with_file_name(""))?)
}
