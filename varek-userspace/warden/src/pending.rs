//! Reaching waiting calls from outside their runs, for `varek pending`, `approve` and `deny`.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;
use varek_authority::{Reply, Waiting};
use varek_policy::Places;

use crate::{LiveRun, Order};

/// Enough of a run's id to tell it from the others on a host.
const RUN_DIGITS: usize = 12;

/// Names one waiting call on a host: `RUN.N`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct AskId {
    run: String,
    pub ask: u64,
}

#[derive(Serialize)]
pub struct Pending {
    pub id: AskId,
    pub run: String,
    #[serde(flatten)]
    pub waiting: Waiting,
}

impl Pending {
    fn new(run: &str, waiting: Waiting) -> Self {
        let id = AskId { run: run.chars().take(RUN_DIGITS).collect(), ask: waiting.ask };
        Self { id, run: run.into(), waiting }
    }

    fn among<'a>(run: &'a LiveRun, lines: &'a [String]) -> impl Iterator<Item = Self> + 'a {
        lines.iter().flat_map(|line| serde_json::from_str(line)).map(|waiting| Self::new(&run.id, waiting))
    }

    /// Of every live run that the caller can reach, the soonest to run out first; and the runs that did not say.
    pub fn all(places: &Places) -> (Vec<Self>, Vec<String>) {
        let (runs, mut all, mut silent) = (LiveRun::all(places), Vec::new(), Vec::new());
        for (run, answer) in runs.iter().zip(LiveRun::give_each(&runs, &Order::Pending)) {
            match answer {
                Ok(lines) => all.extend(Self::among(run, &lines)),
                Err(_) => silent.extend(run.is_there().then(|| run.id.clone())),
            }
        }
        all.sort_by_key(|pending| pending.waiting.until_ns);
        (all, silent)
    }
}

impl AskId {
    /// Returns the call, once its answer is in the run's stream.
    pub fn answer(&self, places: &Places, reply: Reply) -> Result<Pending, String> {
        let run = LiveRun::find(places, &self.run).map_err(|error| error.to_string())?;
        let lines = run.give(&Order::Answer(reply))?;
        Pending::among(&run, &lines).next().ok_or("its warden's reply is malformed".into())
    }
}

impl FromStr for AskId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('.').and_then(|(run, ask)| Some((run, ask.parse().ok()?)));
        // A shorter start could come to mean another run.
        let is_run =
            |run: &str| run.len() >= RUN_DIGITS && run.bytes().all(|digit| digit.is_ascii_hexdigit());
        let (run, ask) =
            parts.filter(|(run, _)| is_run(run)).ok_or("give an id as `varek pending` prints it")?;
        Ok(Self { run: run.to_ascii_lowercase(), ask })
    }
}

impl fmt::Display for AskId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}.{}", self.run, self.ask)
    }
}

impl Serialize for AskId {
    fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(self)
    }
}
