//! The disk that brings a job into an image, laid out for cloud-init's NoCloud source.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Job, kernel};
use crate::tools::{Run, require};
use crate::workspace;

pub const FILE: &str = "seed.iso";

/// An image has its own.
const SYSTEM_FOLDERS: [&str; 10] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/dev", "/proc", "/sys", "/run"];

/// Packs `share`, which holds the job's scripts, with what the job needs of this host's files.
pub fn write(share: &Path, job: &Job) -> Result<()> {
    fs::write(share.join("user-data"), include_str!("../../guest/cloud-init.sh"))?;
    // cloud-init runs the script only for an instance that it has not seen.
    let instance = crate::cache::keyed("job", share);
    fs::write(share.join("meta-data"), format!("instance-id: {instance}\nlocal-hostname: localhost\n"))?;
    fs::write(share.join("folder"), job.folder.as_os_str().as_bytes())?;
    fs::copy(kernel::busybox()?, share.join("busybox"))?;
    // Tests of job control name this shell, which only Debian's family is sure to have.
    fs::copy("/bin/dash", share.join("dash"))?;

    let list = tempfile::NamedTempFile::new()?;
    let names: Vec<_> = carried(job)?.into_iter().map(PathBuf::into_os_string).collect();
    fs::write(&list, names.join(OsStr::new("\0")).as_bytes())?;
    let mut tar = require("tar", "tar")?;
    tar.args(["--create", "--dereference", "--absolute-names", "--transform=s,^/,,", "--file"]);
    tar.arg(share.join("carried.tar")).args(["--null", "--files-from"]).arg(list.path()).run()?;

    let mut iso = require("genisoimage", "genisoimage")?;
    iso.args(["-quiet", "-volid", "cidata", "-rational-rock", "-m", FILE, "-output"]);
    iso.arg(share.join(FILE)).arg(share).run()
}

/// The checkout's files, the acceptance data, and each file that the job names.
fn carried(job: &Job) -> Result<BTreeSet<PathBuf>> {
    let words = job.command.iter().chain(job.env.iter().map(|(_, value)| value));
    let named = words.flat_map(|word| named_files(word, &job.folder));
    let tracked =
        workspace::git()?.args(["ls-files", "-z", "--cached", "--others", "--exclude-standard"]).read()?;
    let tracked = tracked.split_terminator('\0').map(|name| workspace::root().join(name));
    let data = ["cases", "compat"].map(|name| workspace::shared().join(name));
    Ok(named.chain(tracked).chain(data).chain(job.files.clone()).filter(|path| path.exists()).collect())
}

/// A word may be a path, or `NAME=PATH`.
fn named_files(word: &OsStr, folder: &Path) -> Vec<PathBuf> {
    let value = word.as_bytes().splitn(2, |&byte| byte == b'=').nth(1).map(OsStr::from_bytes);
    let paths = [Some(word), value].into_iter().flatten().map(|path| folder.join(path));
    paths.filter(|path| path.is_file() && !SYSTEM_FOLDERS.iter().any(|own| path.starts_with(own))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_carries_the_file_that_it_names_unless_the_image_has_its_own() {
        let folder = workspace::scratch("seed").unwrap();
        let (folder, file) = (folder.path(), folder.path().join("job.sh"));
        fs::write(&file, "").unwrap();
        for word in ["job.sh".into(), file.display().to_string(), format!("BIN={}", file.display())] {
            assert_eq!(named_files(word.as_ref(), folder), std::slice::from_ref(&file), "{word}");
        }
        for word in ["/bin/sh", "SHELL=/bin/sh", "absent", ".", ""] {
            assert!(named_files(word.as_ref(), folder).is_empty(), "{word}");
        }
    }
}
