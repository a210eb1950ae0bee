//! The runs in a log folder, from the first line and the last checkpoint of each stream.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::error::Doing;
use crate::files::{run_in_name, streams_in};
use crate::read::{Lines, split_event};
use crate::{Counts, Error, Event, OnBehalfOf, is_live};

/// How far from a stream's end a checkpoint is looked for.
const TAIL_BYTES: [u64; 4] = [4 << 10, 64 << 10, 1 << 20, 16 << 20];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum RunState {
    Live,
    Ended,
    /// The warden is gone, and wrote no end.
    Incomplete,
}

/// What a stream says of itself. Nothing here is audited.
#[derive(Clone, Debug, Serialize)]
pub struct RunInfo {
    pub run: String,
    pub state: RunState,
    pub started_ns: u64,
    pub command: Vec<String>,
    pub on_behalf_of: OnBehalfOf,
    pub backend: String,
    pub dry_run: bool,
    pub anchored: bool,
    pub warden_pid: Option<u64>,
    pub exit_status: Option<i64>,
    /// At the last checkpoint, which for a live run is about a second old.
    pub records: u64,
    /// `None` for a stream whose checkpoints do not count calls.
    pub calls: Option<Counts>,
    #[serde(serialize_with = "lossy")]
    pub stream: PathBuf,
}

impl RunInfo {
    pub fn read(stream: &Path) -> Result<Self, Error> {
        let live = is_live(stream);
        let mut lines = Lines::open(stream)?;
        while lines.advance()? && !lines.line().starts_with(b"{") {}
        let start = event(lines.line()).filter(|event| event.name == "run_start");
        let start = start.ok_or_else(|| Error::file(stream, "does not begin with `run_start`"))?;
        let last = last_counted(stream)?.unwrap_or_default();
        let nothing_yet = start.fields.get("varek_format").map(|_| Counts::default());
        Ok(Self {
            run: start.text("run").unwrap_or_default().into(),
            state: match (last.name == "run_end", live) {
                (true, _) => RunState::Ended,
                (false, true) => RunState::Live,
                (false, false) => RunState::Incomplete,
            },
            started_ns: start.time_ns(),
            command: serde_json::from_value(start.fields["command"].clone()).unwrap_or_default(),
            on_behalf_of: OnBehalfOf::of(&start),
            backend: start.text("backend").unwrap_or_default().into(),
            dry_run: start.text("mode") == Some("dry_run"),
            anchored: start.fields["anchored"] == true,
            warden_pid: start.number("warden_pid"),
            exit_status: last.fields["exit_status"].as_i64(),
            records: last.number("records").unwrap_or(0),
            calls: serde_json::from_value(last.fields["calls"].clone()).ok().or(nothing_yet),
            stream: lines.stream,
        })
    }
}

/// Every live run, and the `recent` newest of the others, newest first. Unreadable streams are passed over.
pub fn list_runs(folder: &Path, mut recent: usize) -> Result<Vec<RunInfo>, Error> {
    let mut runs = Vec::new();
    for stream in streams_in(folder)? {
        if let Some(run) = (recent > 0 || is_live(&stream)).then(|| listed_run(&stream)).flatten() {
            recent = recent.saturating_sub(usize::from(run.state != RunState::Live));
            runs.push(run);
        }
    }
    Ok(runs)
}

/// The stream of the run whose id starts with `run`, or else the latest.
pub fn find_stream(folder: &Path, run: Option<&str>) -> Result<PathBuf, Error> {
    let streams = streams_in(folder)?;
    let Some(run) = run else {
        // A damaged stream is still the latest; a link whose file has gone, or been reused, is not.
        let latest = streams.into_iter().find(|stream| !stream.is_symlink() || listed_run(stream).is_some());
        return latest
            .ok_or_else(|| Error::file(folder, "holds no stream yet; start a run with `varek run`"));
    };
    let mut found =
        streams.into_iter().filter(|stream| run_in_name(stream).is_some_and(|id| is_named(id, run)));
    match (found.next(), found.next()) {
        (Some(stream), None) => Ok(stream),
        (None, _) => Err(Error::file(folder, "holds no run with that id; `varek runs` lists them")),
        _ => Err(Error::file(folder, "holds several runs whose ids start like that; give more digits")),
    }
}

/// Whether someone who typed `start` can mean the run with this id.
pub fn is_named(id: &str, start: &str) -> bool {
    !start.is_empty() && id.starts_with(start)
}

/// `None` also for a link to a `--log` file that a later run has taken over.
fn listed_run(stream: &Path) -> Option<RunInfo> {
    let info = stream.is_file().then(|| RunInfo::read(stream).ok())??;
    run_in_name(stream).is_none_or(|run| run == info.run).then_some(info)
}

fn last_counted(stream: &Path) -> Result<Option<Event>, Error> {
    let file = File::open(stream).doing("open the stream", stream)?;
    let length = file.metadata().doing("examine", stream)?.len();
    for size in TAIL_BYTES.map(|size| size.min(length)) {
        let mut tail = vec![0; size as usize];
        file.read_exact_at(&mut tail, length - size).doing("read", stream)?;
        let counted = |line: &&[u8]| {
            line.starts_with(b"{\"event\":\"checkpoint\"") || line.starts_with(b"{\"event\":\"run_end\"")
        };
        let found = tail.rsplit(|&byte| byte == b'\n').filter(counted).find_map(event);
        if found.is_some() || size == length {
            return Ok(found);
        }
    }
    Ok(None)
}

fn event(line: &[u8]) -> Option<Event> {
    split_event(&String::from_utf8_lossy(line)).ok().map(|(event, _)| event)
}

fn lossy<S: serde::Serializer>(path: &Path, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&path.to_string_lossy())
}
