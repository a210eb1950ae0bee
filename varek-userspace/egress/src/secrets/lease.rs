//! Renewing and revoking the leases of Vault's secrets.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout, timeout_at};
use varek_policy::Store;

use super::vault::Lease;
use super::{Credentials, vault_path};
use crate::shared::Shared;
use crate::{Event, lock};

const REVOKING: Duration = Duration::from_secs(3);
const SHORTEST_WAIT: Duration = Duration::from_millis(250);

/// Runs until every lease has ended, or it is aborted.
pub async fn keep_leases(shared: Arc<Shared>) {
    let leases = lock(&shared.credentials.leases).clone();
    let timed = leases.into_iter().filter(|(_, lease)| lease.seconds > 0);
    timed.map(|(path, lease)| keep(shared.clone(), path, lease)).collect::<JoinSet<_>>().join_all().await;
}

/// Renews at two thirds of what is left. Once the lease has run out, the values read at its path go too.
async fn keep(shared: Arc<Shared>, path: String, lease: Arc<Lease>) {
    let is_leased =
        |store: &Store| matches!(store, Store::Vault { path: own, .. } if vault_path(own) == path);
    let leased = shared.settings.credentials.iter().filter(|credential| is_leased(&credential.store));
    let names = Vec::from_iter(leased.map(|credential| &credential.name));
    let note = |event: &dyn Fn(String) -> Event| {
        names.iter().for_each(|&name| shared.reporter.note(event(name.clone())))
    };
    let from_now = |seconds: u64| Instant::now() + Duration::from_secs(seconds.min(u32::MAX.into()));
    let failed = |why: &str| note(&|credential| Event::LeaseRenewalFailed { credential, why: why.into() });
    let mut end = from_now(lease.seconds);
    while lease.renewable && end > Instant::now() + SHORTEST_WAIT {
        sleep_until(end - (end - Instant::now()) / 3).await;
        match timeout_at(end, lease.renew()).await {
            Ok(Ok(seconds)) => {
                end = from_now(seconds);
                note(&|credential| Event::LeaseRenewed { credential, seconds });
            }
            Ok(Err(error)) => failed(&error.to_string()),
            Err(_) => break,
        }
    }
    sleep_until(end).await;
    lock(&shared.credentials.held).retain(|name, _| !names.contains(&name));
    failed("the lease has run out, so the value is wiped");
}

impl Credentials {
    /// The event to report, if there was any lease.
    pub async fn revoke_leases(&self) -> Option<Event> {
        let leases = std::mem::take(&mut *lock(&self.leases));
        let revoke = |(_, lease): (_, Arc<Lease>)| async move {
            matches!(timeout(REVOKING, lease.revoke()).await, Ok(Ok(())))
        };
        let done = leases.into_iter().map(revoke).collect::<JoinSet<_>>().join_all().await;
        let revoked = done.iter().filter(|done| **done).count();
        (!done.is_empty()).then_some(Event::RevocationLeases { revoked, failed: done.len() - revoked })
    }
}
