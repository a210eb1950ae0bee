//! What a node puts on its host.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use varek_policy::{Outlasts, replace_file};

use crate::Error;
use crate::fitness::PROFILE;

/// The runtime loads it before it launches the command, so not one of the command's instructions runs.
const REFUSE_EVERYTHING: &str = "{\"defaultAction\": \"SCMP_ACT_KILL_PROCESS\"}\n";

/// containerd takes a program for its runtime, but no arguments.
const WRAPPER: &str = "#!/bin/sh\nexec \"${0%-runc}\" container wrap runc \"$@\"\n";

/// Writes the profile that pods name, under which nothing runs until it is replaced.
pub fn install_profile(seccomp_dir: &Path) -> Result<(), Error> {
    replace(&seccomp_dir.join(PROFILE), REFUSE_EVERYTHING.as_bytes(), 0o644)
}

/// Copies the running program to where the runtime will find it, with a wrapper beside it whose name ends in
/// `-runc`. Wardens that run the old program go on.
pub fn install_program(path: &Path) -> Result<(), Error> {
    let own = Path::new("/proc/self/exe");
    replace(path, File::open(own).map_err(Error::file("read", own))?, 0o755)?;
    let mut wrapper = path.as_os_str().to_owned();
    wrapper.push("-runc");
    replace(wrapper.as_ref(), WRAPPER.as_bytes(), 0o755)
}

/// The runtime must never find half a file.
fn replace(path: &Path, content: impl Read, mode: u32) -> Result<(), Error> {
    let draft = path.with_added_extension(hex::encode(varek_evidence::random::<8>()));
    fs::create_dir_all(path.parent().unwrap_or(path))
        .and_then(|()| replace_file(path, &draft, content, mode, Outlasts::PowerCut))
        .map_err(Error::file("write", path))
}
