//! A run's office for approvals, and the way to it from `varek pending`, `approve` and `deny`.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use serde::Serialize;
use varek_authority::{Office, Reply, Setup, Store, Waiting, Witness};
use varek_evidence::approval::Principals;
use varek_evidence::{PublicKey, to_json};
use varek_policy::Places;

use crate::request::operator;
use crate::scribe::Scribe;
use crate::{Error, LiveRun, Order, Request};

/// Enough of a run's id to tell it from the others on a host.
const RUN_DIGITS: usize = 12;
/// Escaped once more, this still fits a message. Calls past it are listed once older ones have been answered.
const MAX_LISTING: usize = 400 << 10;

/// How a run treats the calls that an `ask` rule stops. By default only grants answer them.
#[derive(Clone, Copy, Default)]
pub struct Asking {
    /// How long one waits for a person.
    pub patience: Duration,
    /// Is called, on a thread of its own, when one begins to wait.
    pub tell: Option<fn()>,
}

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

struct Minutes {
    scribe: Arc<Scribe>,
    tell: Option<fn()>,
    is_telling: Arc<AtomicBool>,
}

pub(crate) fn open_office(request: &Request, scribe: &Arc<Scribe>) -> Result<Arc<Office>, Error> {
    let (run, rules) = {
        let desk = scribe.desk();
        (desk.stream.run_id().to_owned(), desk.rules.clone())
    };
    let (principal, Asking { patience, tell }) = (&request.principal, request.asking);
    let key = request.evidence.key.clone();
    let office = Office::new(Setup {
        store: Store::within(&request.sources.places.state_dir),
        key: Box::new(move || PublicKey::of_host(key.as_ref()?)),
        principals: Principals::new(&run, operator().uid, principal.user(), principal.spiffe_id()),
        patience,
        witness: Arc::new(Minutes { scribe: scribe.clone(), tell, is_telling: Arc::default() }),
    });
    office.adopt(&rules.recorded).map_err(Error::during("start a thread"))?;
    Ok(Arc::new(office))
}

pub(crate) fn listing(office: &Office) -> Vec<String> {
    let mut size = 0;
    let fits = |line: &String| {
        size += line.len();
        size <= MAX_LISTING || size == line.len()
    };
    office.waiting().iter().map(to_json).take_while(fits).collect()
}

impl Witness for Minutes {
    fn event(&self, name: &str, fields: serde_json::Value) {
        self.scribe.write(|desk| desk.stream.event(name, fields));
    }

    /// The agent can fill the pipe that `tell` writes to.
    fn waits(&self) {
        let Some(tell) = self.tell.filter(|_| !self.is_telling.swap(true, SeqCst)) else { return };
        let is_telling = self.is_telling.clone();
        let life = move || {
            tell();
            is_telling.store(false, SeqCst);
        };
        let _ = std::thread::Builder::new().name("varek-tell".into()).spawn(life);
    }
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
