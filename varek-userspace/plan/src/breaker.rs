//! Counts of refused plans, which outlive a run and bound how often a planner may try.

use std::collections::BTreeMap;
use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use varek_policy::{Error, Outlasts, Verdict, printable, replace_file};

use crate::{Budgets, Disposition, sha256_hex};

/// The file is this and the SHA-256 of the rest, then a line of JSON.
const HEADER: &str = "varek-breaker 1 ";
const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Debug)]
pub struct Breaker {
    state: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Pass,
    Retryable,
    Ended(Disposition),
}

/// Where a submission leaves its graph and its session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Standing {
    pub outcome: Outcome,
    pub refusals: u32,
    pub session_refusals: u32,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Session {
    refusals: u32,
    /// By signature.
    graphs: BTreeMap<String, Graph>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Graph {
    refusals: u32,
    latched: Option<Disposition>,
}

type Sessions = BTreeMap<String, Session>;

impl Breaker {
    pub fn new(state: PathBuf) -> Self {
        Self { state }
    }

    /// The state, its lock and its next version. An agent must reach none of them.
    pub fn files(&self) -> [PathBuf; 3] {
        [self.state.clone(), self.state.with_added_extension("lock"), self.state.with_added_extension("new")]
    }

    /// Counts one plan. The count is on disk before anyone learns the outcome.
    pub fn submit(
        &self,
        session: &str,
        signature: &str,
        verdict: Verdict,
        budgets: &Budgets,
    ) -> Result<Standing, Error> {
        let failed = |action| move |cause| Error::file(action, &self.state, cause);
        let _lock = self.lock().map_err(failed("lock"))?;
        let mut sessions = self.load()?;
        let session = sessions.entry(session.into()).or_default();
        let before = session.clone();
        let standing = session.submit(signature, verdict, budgets);
        if *session != before {
            self.store(&sessions).map_err(failed("write"))?;
        }
        Ok(standing)
    }

    /// Whether the state can be read. Nothing is counted.
    pub fn check(&self) -> Result<(), Error> {
        self.load().map(drop)
    }

    fn folder(&self) -> &Path {
        self.state.parent().unwrap_or(Path::new("/"))
    }

    fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.folder())?;
        let [_, name, _] = self.files();
        // Never made through a link that someone left in its place.
        let lock = create(&name).or_else(|cause| match cause.kind() {
            ErrorKind::AlreadyExists => File::open(&name),
            _ => Err(cause),
        })?;
        lock.lock().map(|()| lock)
    }

    fn load(&self) -> Result<Sessions, Error> {
        let mut bytes = Vec::new();
        match File::open(&self.state).and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes)) {
            Err(cause) if cause.kind() == ErrorKind::NotFound && !self.state.is_symlink() => {
                return Ok(Sessions::new());
            }
            read => read.map_err(|cause| Error::file("read", &self.state, cause))?,
        };
        let parts = str::from_utf8(&bytes).ok().and_then(|text| text.strip_prefix(HEADER)?.split_once('\n'));
        let whole = parts.filter(|(digest, body)| *digest == sha256_hex(body.as_bytes()));
        whole.and_then(|(_, body)| serde_json::from_str(body).ok()).ok_or_else(|| {
            Error::Refused(format!(
                "the breaker's state {} is damaged, or from another version; restore it, or remove it to \
                 start every count again",
                printable(self.state.as_os_str().as_bytes())
            ))
        })
    }

    fn store(&self, sessions: &Sessions) -> io::Result<()> {
        let body = serde_json::to_string(sessions)? + "\n";
        let text = format!("{HEADER}{}\n{body}", sha256_hex(body.as_bytes()));
        if text.len() as u64 > MAX_BYTES {
            return Err(io::Error::other(format!("it would pass {} MiB", MAX_BYTES >> 20)));
        }
        let [state, _, next] = self.files();
        replace_file(&state, &next, text.as_bytes(), 0o600, Outlasts::PowerCut)
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

impl Session {
    fn submit(&mut self, signature: &str, verdict: Verdict, budgets: &Budgets) -> Standing {
        let mut graph = self.graphs.remove(signature).unwrap_or_default();
        if verdict == Verdict::Satisfied {
            return Standing { outcome: Outcome::Pass, refusals: 0, session_refusals: self.refusals };
        }
        // Past the session's budget every refusal is terminal, so new graphs need not be remembered.
        let is_remembered = graph.refusals > 0 || self.refusals < budgets.session;
        if graph.latched.is_none() {
            graph.refusals += 1;
            self.refusals = self.refusals.saturating_add(1);
            if verdict == Verdict::Unknown {
                graph.latched = Some(budgets.on_unknown.clone());
            } else if graph.refusals >= budgets.graph || self.refusals >= budgets.session {
                graph.latched = Some(budgets.on_exhaustion.clone());
            }
        }
        let outcome = graph.latched.clone().map_or(Outcome::Retryable, Outcome::Ended);
        let standing = Standing { outcome, refusals: graph.refusals, session_refusals: self.refusals };
        self.graphs.extend(is_remembered.then(|| (signature.into(), graph)));
        standing
    }
}
