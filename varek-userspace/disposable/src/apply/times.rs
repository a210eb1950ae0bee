//! The times that applied files get.
//!
//! With the run's own, an edited file would look older than what the user has built from it since, and `make` would
//! pass it by. A new file keeps its time: it may be built from a source that the user has edited since.

use crate::change::Changes;
use crate::manifest::now;
use crate::tree::Time;

const SECOND: i64 = 1_000_000_000;

pub struct Times {
    /// Those that the runs' writes left, in order.
    written: Vec<Time>,
    now: Time,
}

impl Times {
    pub fn new(changes: &Changes, created: Time) -> Self {
        let (now, all) = (now(), changes.list.iter().filter_map(|change| Some(change.pair.new?.modified)));
        // Some file systems keep whole seconds.
        let is_written = |time: &Time| (created..=now).contains(time) || *time == (created.0, 0);
        let mut written = Vec::from_iter(all.filter(is_written));
        written.sort_unstable();
        written.dedup();
        Self { written, now }
    }

    /// The present, a nanosecond apart so that the order holds. A time that the agent chose stays.
    pub fn applied(&self, time: Time) -> Time {
        let Ok(rank) = self.written.binary_search(&time) else { return time };
        let nanoseconds = self.now.1 + rank as i64;
        (self.now.0 + nanoseconds / SECOND, nanoseconds % SECOND)
    }
}
