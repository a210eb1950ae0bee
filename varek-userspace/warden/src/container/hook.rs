//! The `createRuntime` hook, which leaves a warden behind.

use std::fs::{self, File};
use std::io::{self, PipeWriter, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::sched::CloneFlags;
use nix::unistd::{chdir, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use serde::Deserialize;
use varek_evidence::display_safe;
use varek_policy::Places;
use varek_sys::process;

use super::life::Claimed;
use crate::Error;

/// In the state folder: what wardens have to say, since nobody reads their output.
const LOG: &str = "containers.log";
/// The log is begun again past this size.
const LOG_BYTES: u64 = 8 << 20;
const READY: &str = "ready";

/// What a runtime gives a hook on its standard input.
#[derive(Deserialize)]
pub struct State {
    pub id: String,
    pub pid: i32,
    pub bundle: PathBuf,
}

/// Returns once the container can launch nothing without its warden. The caller must have one thread.
pub fn hook(places: &Places, folder: &Path, state: impl Read) -> Result<(), Error> {
    let state: State = serde_json::from_reader(state).map_err(Error::during("read the container's state"))?;
    varek_sys::bpf::close_inherited();
    let (mut answer, report) = io::pipe().map_err(Error::during("make a pipe"))?;
    if process::fork_into(CloneFlags::empty(), None).map_err(Error::during("start the warden"))?.is_none() {
        drop(answer);
        process::exit_after(|| live(places, folder, state, report));
    }
    drop(report);
    let mut said = String::new();
    answer.read_to_string(&mut said).map_err(Error::during("hear from the warden"))?;
    match said.as_str() {
        READY => Ok(()),
        "" => Err(Error::Unmet("the container's warden ended as it started".into())),
        _ => Err(Error::Unmet(said)),
    }
}

fn live(places: &Places, folder: &Path, state: State, mut report: PipeWriter) {
    let id = display_safe(state.id.as_bytes()).to_string();
    let say = |line: &str| _ = io::stderr().write_all(format!("varek: container {id}: {line}\n").as_bytes());
    let claimed = detach(places).map_err(Error::during("detach the warden"));
    let claimed = claimed.and_then(|()| Claimed::new(places, folder, state));
    let _ = report.write_all(claimed.as_ref().map_or_else(ToString::to_string, |_| READY.into()).as_bytes());
    drop(report);
    match claimed.and_then(Claimed::attend) {
        Ok(notes) => notes.iter().for_each(|note| say(note)),
        Err(error) => say(&error.to_string()),
    }
}

/// The runtime waits for the hook's output to close.
fn detach(places: &Places) -> io::Result<()> {
    setsid()?;
    chdir("/")?;
    fs::DirBuilder::new().recursive(true).mode(0o700).create(&places.state_dir)?;
    let path = places.state_dir.join(LOG);
    if path.metadata().is_ok_and(|log| log.len() > LOG_BYTES) {
        let _ = fs::rename(&path, path.with_added_extension("old"));
    }
    let log = File::options().create(true).append(true).mode(0o600).open(path)?;
    Ok(dup2_stdin(File::open("/dev/null")?).and(dup2_stdout(&log)).and(dup2_stderr(&log))?)
}
