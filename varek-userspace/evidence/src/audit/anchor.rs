//! Holds a stream and its anchor against each other, reading both in step.

use std::collections::{BTreeMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::read::Lines;
use crate::{Error, Event, Place};

/// How far a live run's anchor may lag: more than the writer lets wait.
const MAX_LAG: usize = 1024;

#[derive(Deserialize)]
struct Line {
    run: String,
    event: String,
    records: u64,
    chain: String,
    sig: Option<String>,
    #[serde(default)]
    timestamp_ns: u64,
    received_ns: Option<u64>,
}

pub struct AnchorCheck {
    lines: Lines,
    run: String,
    max_delay: Option<Duration>,
    last_chain: String,
    /// The stream's signed records that the anchor has yet to show.
    awaited: VecDeque<(Place, Event)>,
}

impl AnchorCheck {
    pub fn open(anchor: &Path, run: &str, max_delay: Option<Duration>) -> Result<Self, Error> {
        let lines = Lines::single(anchor)?;
        Ok(Self { lines, run: run.into(), max_delay, last_chain: String::new(), awaited: [].into() })
    }

    pub fn expect(&mut self, place: &Place, event: &Event) -> Result<(), Error> {
        self.awaited.push_back((place.clone(), event.clone()));
        self.catch_up(MAX_LAG)
    }

    pub fn finish(&mut self, complete: bool, live: bool) -> Result<(), Error> {
        // A warden can die between writing a record and anchoring it.
        self.catch_up(if live { MAX_LAG } else { usize::from(!complete) })?;
        if let Some((place, _)) = self.awaited.front().filter(|_| self.last_chain.is_empty()) {
            return Err(place.error("the anchor holds nothing of this run"));
        }
        match self.next_line()?.filter(|_| !live) {
            Some(Line { records, .. }) => Err(self
                .lines
                .place
                .error(format!("the stream was cut: the anchor goes on, at record {records}"))),
            None => Ok(()),
        }
    }

    fn catch_up(&mut self, may_lag: usize) -> Result<(), Error> {
        while let Some((place, event)) = self.awaited.pop_front() {
            let Some(line) = self.next_line()? else {
                if self.awaited.len() >= may_lag {
                    return Err(place.error("the anchor lacks this record"));
                }
                self.awaited.push_front((place, event));
                break;
            };
            let stream =
                (&*event.name, event.number("records").unwrap_or(0), event.text("chain"), event.text("sig"));
            if stream != (&*line.event, line.records, Some(&*line.chain), line.sig.as_deref()) {
                return Err(
                    place.error(format!("the record differs from its anchor at {}", self.lines.place))
                );
            }
            let delay = line.received_ns.map(|time| Duration::from_nanos(time.abs_diff(event.time_ns())));
            match (self.max_delay, delay) {
                (Some(_), None) => {
                    return Err(self.lines.place.error("no `received_ns` shows the anchor's delay"));
                }
                (Some(most), Some(delay)) if delay > most => {
                    return Err(place.error(format!("the record was anchored {delay:?} from its time")));
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Skips other runs, and a line that was delivered twice.
    fn next_line(&mut self) -> Result<Option<Line>, Error> {
        while self.lines.advance()? {
            if memchr::memmem::find(self.lines.line(), self.run.as_bytes()).is_some() {
                let line = parse(&self.lines)?;
                if line.run == self.run && line.chain != self.last_chain {
                    self.last_chain.clone_from(&line.chain);
                    return Ok(Some(line));
                }
            }
        }
        Ok(None)
    }
}

/// A run as an anchor knows it, whether or not its stream still exists.
#[derive(Debug, Serialize)]
pub struct AnchoredRun {
    pub run: String,
    pub started_ns: u64,
    pub records: u64,
    pub ended: bool,
}

/// Oldest first.
pub fn anchored_runs(anchor: &Path) -> Result<Vec<AnchoredRun>, Error> {
    let (mut lines, mut runs) = (Lines::single(anchor)?, BTreeMap::new());
    while lines.advance()? {
        if !lines.line().trim_ascii().is_empty() {
            let Line { run, event, records, timestamp_ns, .. } = parse(&lines)?;
            let new = AnchoredRun { run: run.clone(), started_ns: timestamp_ns, records, ended: false };
            let known = runs.entry(run).or_insert(new);
            (known.records, known.ended) = (known.records.max(records), known.ended || event == "run_end");
        }
    }
    let mut runs = Vec::from_iter(runs.into_values());
    runs.sort_by_key(|run| run.started_ns);
    Ok(runs)
}

fn parse(lines: &Lines) -> Result<Line, Error> {
    serde_json::from_slice(lines.line()).map_err(|_| lines.place.error("not a valid line of an anchor"))
}
