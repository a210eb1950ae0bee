//! The store's own files: JSON with a format number, replaced in one step.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use varek_policy::{Outlasts, replace_file};

use crate::FORMAT;
use crate::error::{Doing, Error};

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    content: T,
}

pub fn read<T: DeserializeOwned>(file: &Path) -> Result<Option<T>, Error> {
    #[derive(Deserialize)]
    struct Heading {
        format: u32,
    }
    let text = match fs::read(file) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        text => text.doing("read", file)?,
    };
    match serde_json::from_slice::<Heading>(&text).doing("read", file)?.format {
        FORMAT => Ok(Some(serde_json::from_slice::<Versioned<T>>(&text).doing("read", file)?.content)),
        found => Err(Error::Format { file: file.into(), found }),
    }
}

pub fn write(file: &Path, content: &impl Serialize) -> Result<(), Error> {
    replace(file, content, Outlasts::Process).doing("write", file)
}

/// Returns once the file would survive a power cut.
pub fn write_durably(file: &Path, content: &impl Serialize) -> Result<(), Error> {
    replace(file, content, Outlasts::PowerCut).doing("write", file)
}

/// Writes in the blocks that the file has, where there is no room for a second one.
pub fn overwrite(file: &Path, content: &impl Serialize) -> Result<(), Error> {
    let write = || {
        let (text, mut held) = (text_of(content)?, fs::File::options().write(true).open(file)?);
        held.write_all(&text).and_then(|()| held.set_len(text.len() as u64)).and_then(|()| held.sync_data())
    };
    write().doing("write", file)
}

fn text_of(content: &impl Serialize) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Versioned { format: FORMAT, content })?)
}

fn replace(file: &Path, content: &impl Serialize, outlasts: Outlasts) -> io::Result<()> {
    replace_file(file, &file.with_extension("new"), &text_of(content)?[..], 0o600, outlasts)
}

/// For `#[serde(with)]`: a path need not be UTF-8.
pub mod hex_path {
    use std::ffi::OsString;
    use std::os::unix::ffi::{OsStrExt, OsStringExt};
    use std::path::{Path, PathBuf};

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&hex::encode(path.as_os_str().as_bytes()))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
        let bytes = hex::decode(String::deserialize(from)?).map_err(de::Error::custom)?;
        Ok(OsString::from_vec(bytes).into())
    }
}
