//! Reading a text of bounded size.

use std::fs::File;
use std::io::Read;
use std::path::Path;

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
