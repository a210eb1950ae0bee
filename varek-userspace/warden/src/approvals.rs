//! A run's office for approvals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use varek_authority::{Office, Setup, Store, Witness};
use varek_evidence::approval::Principals;
use varek_evidence::{PublicKey, to_json};

use crate::request::operator;
use crate::scribe::Scribe;
use crate::{Error, Request};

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

struct Minutes {
    scribe: Arc<Scribe>,
    tell: Option<fn()>,
    is_telling: Arc<AtomicBool>,
}

pub(crate) fn open_office(
    request: &Request,
    workspace: String,
    scribe: &Arc<Scribe>,
) -> Result<Arc<Office>, Error> {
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
        workspace,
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
