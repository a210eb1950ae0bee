//! The warden's view of which names hold which addresses.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use crate::lock;

/// Up to date before the agent gets an answer from the stub. It never holds a special address.
#[derive(Debug, Default)]
pub struct Resolutions {
    table: Mutex<Table>,
    settled: Condvar,
}

#[derive(Debug, Default)]
struct Table {
    addresses: HashMap<String, Vec<IpAddr>>,
    holders: HashMap<IpAddr, BTreeSet<String>>,
    settled: bool,
}

impl Resolutions {
    /// The names that hold an address, in order. A synthetic address has the one name that it stands for.
    pub fn names(&self, address: IpAddr) -> Vec<String> {
        lock(&self.table).holders.get(&address.to_canonical()).into_iter().flatten().cloned().collect()
    }

    /// Each address that a name would gain or lose by having these, with all the names that would then hold it.
    pub fn changes(&self, name: &str, addresses: &[IpAddr]) -> Vec<(IpAddr, Vec<String>)> {
        let table = lock(&self.table);
        let old = BTreeSet::from_iter(table.addresses.get(name).into_iter().flatten());
        let new = BTreeSet::from_iter(addresses);
        let holders = |&&address: &&IpAddr| {
            let mut names = table.holders.get(&address).cloned().unwrap_or_default();
            if !names.remove(name) {
                names.insert(name.into());
            }
            (address, Vec::from_iter(names))
        };
        old.symmetric_difference(&new).map(holders).collect()
    }

    /// Waits until every exact name of the latest rules has been tried, so that a denied name is known to hold its addresses.
    pub fn wait_until_settled(&self, limit: Duration) -> bool {
        let waited = self.settled.wait_timeout_while(lock(&self.table), limit, |table| !table.settled);
        waited.is_ok_and(|(table, _)| table.settled)
    }

    pub(crate) fn set_settled(&self, settled: bool) {
        lock(&self.table).settled = settled;
        self.settled.notify_all();
    }

    pub(crate) fn add(&self, name: &str, address: IpAddr) {
        lock(&self.table).holders.entry(address).or_default().insert(name.into());
    }

    pub(crate) fn replace(&self, name: &str, addresses: Vec<IpAddr>) {
        let mut table = lock(&self.table);
        for old in table.addresses.insert(name.into(), addresses.clone()).unwrap_or_default() {
            if table.holders.get_mut(&old).is_some_and(|names| names.remove(name) && names.is_empty()) {
                table.holders.remove(&old);
            }
        }
        for address in addresses {
            table.holders.entry(address).or_default().insert(name.into());
        }
    }
}
