//! The run's names: exact ones kept fresh, wildcards' looked up within their budgets, and made-up addresses.

mod askers;
mod budget;
mod entry;
mod first_round;
pub(crate) mod lookup;
pub mod stub;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use varek_evidence::Reason;
use varek_policy::Rule;

pub use self::askers::{AskerKey, read_marks};
use self::budget::Budgets;
use self::entry::Entry;
pub use self::lookup::Lookup;
use crate::refusal::Refusal;
use crate::shared::Shared;
use crate::wire::Report;
use crate::{Event, lock};

const FIRST_SYNTHETIC: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// Names in one run, whatever the budgets; fewer than there are synthetic addresses.
const MAX_NAMES: usize = 130_000;
const SILENCE: Duration = Duration::from_secs(20);
const SWEEP: Duration = Duration::from_secs(10);

pub struct Names {
    pub lookup: Arc<Lookup>,
    /// A name's lock is held while it is looked up, so that its askers share one lookup.
    entries: Mutex<HashMap<String, Arc<tokio::sync::Mutex<Entry>>>>,
    synthetic: Mutex<HashMap<String, (Ipv4Addr, u64)>>,
    budgets: Mutex<Budgets>,
    generation: AtomicU64,
    /// The last generation that is in the warden's view.
    pub seen: watch::Sender<u64>,
}

/// What a question cost its wildcard.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub new: bool,
    pub upstream: bool,
}

pub struct Resolved {
    /// Special ones included.
    pub addresses: Vec<IpAddr>,
    pub failure: Option<String>,
    is_known: bool,
    generation: u64,
}

impl Names {
    pub fn new(lookup: Arc<Lookup>) -> Self {
        Self {
            lookup,
            entries: Mutex::default(),
            synthetic: Mutex::default(),
            budgets: Mutex::default(),
            generation: AtomicU64::new(0),
            seen: watch::Sender::new(0),
        }
    }

    fn entry(&self, name: &str) -> Result<Arc<tokio::sync::Mutex<Entry>>, Refusal> {
        let mut entries = lock(&self.entries);
        if entries.len() >= MAX_NAMES && !entries.contains_key(name) {
            return Err(Refusal::new(Reason::DnsRefused, format!("a run may use {MAX_NAMES} names")));
        }
        Ok(entries.entry(name.into()).or_default().clone())
    }

    fn next_generation(&self) -> u64 {
        self.generation.fetch_add(1, Ordering::Relaxed) + 1
    }

    async fn until_seen(&self, generation: u64) {
        // The sender lives as long as `self`.
        let _ = self.seen.subscribe().wait_for(|seen| *seen >= generation).await;
    }
}

/// Counts an allowed name against the wildcards among `rules`. A name that the rules spell out is free.
pub fn charge(shared: &Shared, name: &str, rules: &[&Rule], upstream: bool) -> Result<Cost, Refusal> {
    if shared.rules().exact_names.contains(name) {
        return Ok(Cost::default());
    }
    Ok(Cost { new: lock(&shared.names.budgets).charge(rules, name, upstream, Instant::now())?, upstream })
}

/// The addresses of a name that `rules` allow. `record` gets the cost before anything is asked of a server.
pub async fn resolve(
    shared: &Shared,
    name: &str,
    rules: &[&Rule],
    record: impl FnOnce(Cost) -> Result<(), Refusal>,
) -> Result<Resolved, Refusal> {
    let known = lock(&shared.names.entries).get(name).cloned();
    let (entry, paid) = match known {
        Some(entry) => (entry, None),
        // Paid for first, so that refused names take no room.
        None => {
            let cost = charge(shared, name, rules, true)?;
            (shared.names.entry(name)?, Some(cost))
        }
    };
    let mut entry = entry.lock().await;
    let stale = !entry.is_fresh(Instant::now());
    record(paid.map_or_else(|| charge(shared, name, rules, stale), Ok)?)?;
    if stale {
        if shared.is_revoked() {
            return Err(Refusal::revoked());
        }
        let found = shared.names.lookup.find(name).await.map_err(|error| error.to_string());
        entry.is_kept = shared.rules().kept_names.contains(name);
        entry.update(found, Instant::now());
        tell(shared, name, &mut entry)?;
    }
    Ok(Resolved {
        addresses: entry.addresses.clone(),
        failure: entry.failure.clone(),
        is_known: entry.is_known,
        generation: entry.generation,
    })
}

fn tell(shared: &Shared, name: &str, entry: &mut Entry) -> Result<(), Refusal> {
    let held = entry.held();
    if held == entry.told {
        return Ok(());
    }
    (entry.told, entry.generation) = (held.clone(), shared.names.next_generation());
    let ((addresses, grace), dynamic) = (held, !shared.rules().exact_names.contains(name));
    let generation = entry.generation;
    shared.reporter.record(Event::Resolution { name: name.into(), addresses, grace, generation, dynamic })
}

/// A proxied name's address for the whole run, and the generation in which the warden learns of it.
fn synthetic(shared: &Shared, name: &str) -> Result<(Ipv4Addr, u64), Refusal> {
    shared.names.entry(name)?;
    let mut made = lock(&shared.names.synthetic);
    if let Some(known) = made.get(name) {
        return Ok(*known);
    }
    let address = Ipv4Addr::from_bits(FIRST_SYNTHETIC.to_bits() + made.len() as u32);
    let generation = shared.names.next_generation();
    shared.reporter.record(Event::SyntheticAddress {
        name: name.into(),
        address: address.into(),
        generation,
    })?;
    Ok(*made.entry(name.into()).or_insert((address, generation)))
}

/// Keeps the present rules' exact names fresh, and lets old addresses go. It runs until it is aborted.
pub async fn maintain(shared: Arc<Shared>) {
    let (mut keepers, turns) = (JoinSet::new(), Arc::new(Semaphore::new(lookup::AT_ONCE)));
    let (rules, (tried, outcomes)) = (shared.rules(), mpsc::unbounded_channel());
    // Denied names first: until one is known, its addresses are left to other rules.
    for name in rules.names_in_denies.iter().chain(rules.exact_names.difference(&rules.names_in_denies)) {
        keepers.spawn(keep_fresh(shared.clone(), name.clone(), turns.clone(), tried.clone()));
    }
    let denied = rules.names_in_denies.clone();
    drop((rules, tried));
    first_round::finish(denied, outcomes, SILENCE, |name, why| {
        shared.reporter.note(Event::DeniedNameUnknown { name, why });
    })
    .await;
    let _ = shared.reporter.send(&Report::Settled);
    loop {
        tokio::time::sleep(SWEEP).await;
        for (name, entry) in lock(&shared.names.entries).iter() {
            if let Ok(mut entry) = entry.try_lock() {
                entry.age(Instant::now());
                let _ = tell(&shared, name, &mut entry);
            }
        }
    }
}

async fn keep_fresh(
    shared: Arc<Shared>,
    name: String,
    turns: Arc<Semaphore>,
    tried: mpsc::UnboundedSender<first_round::Outcome>,
) {
    let mut tried = Some(tried);
    loop {
        let turn = turns.acquire().await;
        let resolved = resolve(&shared, &name, &[], |_| Ok(())).await;
        drop(turn);
        if let Some(tried) = tried.take() {
            let failure = match resolved {
                Ok(Resolved { is_known, failure, .. }) => failure.filter(|_| !is_known),
                Err(refusal) => (!shared.is_revoked()).then_some(refusal.detail),
            };
            // After a silence nobody listens.
            let _ = tried.send((name.clone(), failure));
        }
        let Ok(entry) = shared.names.entry(&name) else { return };
        let expires = entry.lock().await.expires;
        // A name that fails is tried again at leisure here, and at once when the agent asks for it.
        let soonest = Instant::now() + SWEEP;
        tokio::time::sleep_until(expires.unwrap_or(soonest).max(soonest).into()).await;
    }
}

/// The lowercase form of a host's name; `None` for an address, a final dot, or bytes that no rule can name.
pub fn host_name(text: &str) -> Option<String> {
    let label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
            && !label.starts_with('-')
            && !label.ends_with('-')
    };
    let numeric = text.rsplit('.').next()?.bytes().all(|byte| byte.is_ascii_digit());
    (text.len() <= 253 && text.split('.').all(label) && !numeric).then(|| text.to_ascii_lowercase())
}
