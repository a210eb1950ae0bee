//! Finding a program, and the interpreters that the kernel opens to launch it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, eaccess};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoProgram {
    #[error("{0:?}: command not found")]
    NotFound(OsString),
    #[error("{0:?} is not an executable file")]
    NotExecutable(PathBuf),
}

impl NoProgram {
    /// The status that a shell gives.
    pub fn exit_code(&self) -> u8 {
        match self {
            Self::NotFound(_) => 127,
            Self::NotExecutable(_) => 126,
        }
    }
}

/// Finds a command as a shell would. Links are left unresolved, since programs look at the name they were given.
pub fn find_program(name: &OsStr, path: &OsStr, cwd: &Path) -> Result<PathBuf, NoProgram> {
    let folders =
        if name.as_bytes().contains(&b'/') { vec![PathBuf::new()] } else { env::split_paths(path).collect() };
    let mut problem = NoProgram::NotFound(name.to_owned());
    for folder in folders {
        let candidate: PathBuf = cwd.join(folder).join(name);
        if candidate.is_file() && eaccess(&candidate, AccessFlags::X_OK).is_ok() {
            return Ok(candidate.components().collect());
        }
        let named = candidate.is_file() || (name.as_bytes().contains(&b'/') && candidate.exists());
        if named && matches!(problem, NoProgram::NotFound(_)) {
            problem = NoProgram::NotExecutable(candidate);
        }
    }
    Err(problem)
}

/// The program, each script interpreter after it, and the ELF loader.
pub(crate) fn launch_chain(program: &Path) -> impl Iterator<Item = PathBuf> {
    // The kernel follows five interpreters at most.
    std::iter::successors(Some(program.to_owned()), |file| interpreter(file)).take(7)
}

fn interpreter(program: &Path) -> Option<PathBuf> {
    // Opening a FIFO would block.
    let file = program.is_file().then(|| File::open(program))?.ok()?;
    let mut head = [0; 256];
    file.read_at(&mut head, 0).ok()?;
    let text = match head.strip_prefix(b"#!") {
        Some(line) => line.trim_ascii_start().to_vec(),
        None => elf_loader(&file, &head)?,
    };
    let name = text.split(|byte| b" \t\n\0".contains(byte)).next()?;
    Some(OsStr::from_bytes(name).into())
}

/// The contents of a 64-bit program's `PT_INTERP` segment.
fn elf_loader(file: &File, head: &[u8]) -> Option<Vec<u8>> {
    const HEADER_SIZE: usize = 56;
    let word = |bytes: &[u8], at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
    let read = |offset, length| {
        let mut bytes = vec![0; length];
        file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    };
    head.starts_with(b"\x7fELF\x02").then_some(())?;
    let headers = read(word(head, 32)?, usize::from(word(head, 56)? as u16) * HEADER_SIZE)?;
    let segment =
        headers.chunks(HEADER_SIZE).find(|header| header.starts_with(&libc::PT_INTERP.to_le_bytes()))?;
    read(word(segment, 8)?, word(segment, 32)?.min(libc::PATH_MAX as u64) as usize)
}
