//! Writes one run's stream.

mod anchor;
mod log;
mod options;
mod pending;
mod retention;
mod segments;
mod traffic;

use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use self::anchor::Anchor;
pub(crate) use self::log::redact_value;
use self::log::{Log, push_fields};
pub use self::options::{Inherited, Operator, Options, Policy, RunStart};
use self::pending::Pending;
pub use self::retention::Retention;
use self::segments::Segments;
use crate::error::Doing;
use crate::json::{push, push_value};
use crate::{
    Counts, Decision, Error, FORMAT, OnBehalfOf, Refusals, SigningKey, chain, files, key, now_ns, rules,
};

const CHECKPOINT_PERIOD: Duration = Duration::from_secs(1);
/// How many different refusals a run's summary can list.
const SUMMARY_GROUPS: usize = 200;

const OWN_EVENTS: [&str; 4] = ["run_start", "checkpoint", "policy_reloaded", "run_end"];
const OWN_FIELDS: [&str; 5] = ["event", "run", "timestamp_ns", "chain", "sig"];

/// After one failure to write, every later call returns the same error: the run must stop.
pub struct Stream {
    options: Options,
    policy: Policy,
    on_behalf_of: OnBehalfOf,
    log: Log,
    pending: Pending,
    counts: Counts,
    refusals: Refusals,
    last_checkpoint: (Instant, u64),
    /// Whether an event has been written since the last checkpoint.
    unsigned_event: bool,
    sweeping: Option<JoinHandle<()>>,
    failure: Option<Error>,
}

/// What a finished run did.
#[derive(Debug)]
pub struct Summary {
    pub run: String,
    pub path: PathBuf,
    pub records: u64,
    pub counts: Counts,
    pub refusals: Refusals,
}

impl Stream {
    /// Writes and signs `run_start`. Starts no thread.
    pub fn create(options: Options, start: RunStart) -> Result<Self, Error> {
        if options.checkpoint_every == 0 {
            return Err(Error::Misuse("checkpoints must be at least one record apart"));
        }
        let key = options.key.as_deref().map(SigningKey::load_or_create).transpose()?;
        let anchor = options.anchor.as_deref().map(Anchor::open).transpose()?;
        let run = hex::encode(key::random::<16>());
        files::make_folder(&options.folder)?;
        let listed = options.folder.join(files::stream_name(now_ns(), &run));
        let path = options.file.as_ref().unwrap_or(&listed);
        let segments = Segments::create(std::path::absolute(path).doing("find", path)?)?;
        if options.file.is_some() {
            std::os::unix::fs::symlink(&segments.path, &listed).doing("list the run in", &options.folder)?;
        }

        let mut own = json!({ "varek_format": FORMAT, "log": chain::NAME, "anchored": anchor.is_some() });
        own["checkpoint_every"] = options.checkpoint_every.into();
        if let Some(key) = &key {
            own["log_pubkey"] = key.public().to_string().into();
        }
        let (fields, mut log) = (start.fields(&run), Log::new(run, segments, key, anchor));
        log.signed_event("run_start", |line| {
            push_fields(line, own);
            push_fields(line, fields);
            push_policy(line, &start.policy);
        })?;
        Ok(Self {
            options,
            policy: start.policy,
            log,
            pending: Pending::new(start.on_behalf_of.head()),
            on_behalf_of: start.on_behalf_of,
            counts: Counts::default(),
            refusals: Refusals::new(SUMMARY_GROUPS),
            last_checkpoint: (Instant::now(), 0),
            unsigned_event: false,
            sweeping: None,
            failure: None,
        })
    }

    pub fn run_id(&self) -> &str {
        &self.log.run
    }

    pub fn on_behalf_of(&self) -> &OnBehalfOf {
        &self.on_behalf_of
    }

    /// For an event, the `obo` that a decision with these sub-agents gets.
    pub fn obo(&self, subagents: &[String]) -> Value {
        self.on_behalf_of.head().iter().copied().chain(subagents.iter().map(String::as_str)).collect()
    }

    pub fn path(&self) -> &Path {
        &self.log.segments.path
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn refusals(&self) -> &Refusals {
        &self.refusals
    }

    pub fn decision(&mut self, decision: &Decision) -> Result<(), Error> {
        self.guarded(|stream| {
            stream.counts.add(decision.allowed, decision.enforced, 1);
            if !(decision.allowed && decision.enforced) {
                stream.refusals.add_decision(decision, &stream.policy);
            }
            let Err(slot) = stream.pending.fold(decision) else { return Ok(()) };
            stream.pending.add(decision, slot, &stream.policy);
            if stream.unsigned_records() >= stream.options.checkpoint_every.into() {
                stream.checkpoint()
            } else if stream.pending.is_full() {
                stream.drain()
            } else {
                Ok(())
            }
        })
    }

    /// Records the decision, and returns true, only if it repeats an allowed one that is still waiting. Its rule
    /// and certificate are not looked at, so a caller can try this before finding them.
    pub fn repeat(&mut self, decision: &Decision) -> bool {
        let folded = self.failure.is_none() && decision.enforced && self.pending.fold(decision).is_ok();
        self.counts.add(true, true, folded.into());
        folded
    }

    /// `fields` is an object, or null. After `revoked`, the audit accepts only refusals.
    pub fn event(&mut self, name: &str, fields: Value) -> Result<(), Error> {
        if OWN_EVENTS.contains(&name)
            || OWN_FIELDS.iter().any(|own| fields.get(own).is_some())
            || !(fields.is_object() || fields.is_null())
        {
            return Err(Error::Misuse("an event is an object, and cannot use the stream's own names"));
        }
        self.guarded(|stream| {
            stream.drain()?;
            stream.log.event(name, |line| push_fields(line, fields))?;
            stream.unsigned_event = true;
            if name == "revoked" { stream.checkpoint() } else { stream.keep_within_limits() }
        })
    }

    /// Every decision handed over before this call must be the old policy's, and every later one the new policy's.
    pub fn policy_reloaded(&mut self, policy: Policy) -> Result<(), Error> {
        self.guarded(|stream| {
            stream.drain()?;
            stream.log.event("policy_reloaded", |line| push_policy(line, &policy))?;
            stream.policy = policy;
            stream.checkpoint()
        })
    }

    /// Call a few times a second. Writes what is waiting, and signs it once a second.
    pub fn tick(&mut self) -> Result<(), Error> {
        self.guarded(|stream| {
            let unsigned = stream.unsigned_event || stream.unsigned_records() > 0;
            if unsigned && stream.last_checkpoint.0.elapsed() >= CHECKPOINT_PERIOD {
                stream.checkpoint()?;
                stream.sweep_in_background();
            }
            stream.drain()?;
            stream.log.anchor.as_mut().map_or(Ok(()), Anchor::send)
        })
    }

    /// Writes `run_end`, after which the stream takes nothing more. A stream that has failed gets no end, since
    /// records may be missing from it.
    pub fn finish(&mut self, exit_status: i32) -> Result<Summary, Error> {
        self.guarded(|stream| {
            stream.drain()?;
            stream.signed_counts("run_end", json!({ "exit_status": exit_status }))?;
            stream.log.anchor.as_mut().map_or(Ok(()), |anchor| anchor.send_all_but(0))
        })?;
        self.failure = Some(Error::Misuse("the run has ended"));
        self.log.segments.close();
        self.sweep_in_background();
        self.sweeping.take().map(JoinHandle::join);
        Ok(Summary {
            run: self.log.run.clone(),
            path: self.path().into(),
            records: self.log.records,
            counts: self.counts,
            refusals: std::mem::replace(&mut self.refusals, Refusals::new(0)),
        })
    }

    fn guarded(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        work(self).inspect_err(|failure| self.failure = Some(failure.clone()))
    }

    fn unsigned_records(&self) -> u64 {
        self.log.records + self.pending.len() as u64 - self.last_checkpoint.1
    }

    fn write_pending(&mut self) -> Result<(), Error> {
        for index in 0..self.pending.len() {
            self.log
                .decision(|run, seq, line| self.pending.push_body(index, run, seq, &self.policy, line))?;
        }
        self.pending.clear();
        Ok(())
    }

    fn drain(&mut self) -> Result<(), Error> {
        self.write_pending()?;
        self.log.flush()?;
        self.keep_within_limits()
    }

    fn checkpoint(&mut self) -> Result<(), Error> {
        self.write_pending()?;
        self.signed_counts("checkpoint", Value::Null)?;
        self.keep_within_limits()
    }

    fn signed_counts(&mut self, name: &str, fields: Value) -> Result<(), Error> {
        let counts = json!({ "records": self.log.records, "calls": self.counts });
        (self.last_checkpoint, self.unsigned_event) = ((Instant::now(), self.log.records), false);
        self.log.signed_event(name, |line| {
            push_fields(line, counts);
            push_fields(line, fields);
        })
    }

    /// Called with nothing waiting.
    fn keep_within_limits(&mut self) -> Result<(), Error> {
        let quota = self.options.quota_bytes;
        if self.log.segments.bytes_on_disk() > quota {
            self.log.segments.wait_for_compression();
        }
        if self.log.segments.bytes_on_disk() > quota {
            self.log.event("limit_hit", |line| {
                push_fields(line, json!({ "limit": "evidence", "value": quota }))
            })?;
            self.signed_counts("checkpoint", Value::Null)?;
            return Err(Error::Quota(quota));
        }
        if self.log.segments.length < self.options.segment_bytes {
            return Ok(());
        }
        if self.unsigned_event || self.unsigned_records() > 0 {
            self.signed_counts("checkpoint", Value::Null)?;
        }
        self.log.segments.rotate()?;
        let link =
            json!({ "segment": self.log.segments.number, "prev_chain": hex::encode(self.log.chain.0) });
        self.signed_counts("checkpoint", link)
    }

    /// A failed sweep harms no record, and the next one tries again.
    fn sweep_in_background(&mut self) {
        let idle = self.sweeping.as_ref().is_none_or(JoinHandle::is_finished);
        if idle && Retention::claim_sweep(&self.options.folder) {
            let (retention, folder) = (self.options.retention, self.options.folder.clone());
            let sweep = move || drop(retention.sweep(&folder));
            self.sweeping = thread::Builder::new().name("retention".into()).spawn(sweep).ok();
        }
    }
}

fn push_policy(line: &mut Vec<u8>, policy: &Policy) {
    push_fields(line, policy.fields());
    for (name, layers) in [("layers", Some(&policy.layers)), ("shadow_layers", policy.shadow.as_ref())] {
        if let Some(layers) = layers {
            push(line, &[",\"", name, "\":"]);
            push_value(line, &rules::store(layers));
        }
    }
    if !policy.confined.is_empty() {
        let confined = policy.confined.iter().map(|subject| (&subject.name, rules::store(&subject.layers)));
        push(line, &[",\"confined_layers\":"]);
        push_value(line, &Vec::from_iter(confined));
    }
}
