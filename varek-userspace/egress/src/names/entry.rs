//! One name's addresses over time.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use varek_policy::is_special;

use super::lookup::Found;
use crate::is_synthetic;

const SHORTEST_TTL: u32 = 30;
const LONGEST_TTL: u32 = 3600;
/// How long a client may go on using an address that its name has dropped.
const GRACE: Duration = Duration::from_secs(300);
/// How long a failure stands before the server is asked again.
const RETRY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Entry {
    /// As the server gave them, special ones included.
    pub addresses: Vec<IpAddr>,
    pub failure: Option<String>,
    pub expires: Option<Instant>,
    /// Its addresses outlast any failure, since they refuse.
    pub is_kept: bool,
    /// Some lookup has told of both families.
    pub is_known: bool,
    /// When the last good answer stopped being fresh.
    stale_since: Option<Instant>,
    lingering: Vec<(IpAddr, Instant)>,
    /// What the warden has been told, and when.
    pub told: (Vec<IpAddr>, Vec<IpAddr>),
    pub generation: u64,
}

impl Entry {
    pub fn is_fresh(&self, now: Instant) -> bool {
        self.expires.is_some_and(|expires| now < expires)
    }

    /// After a failure the old addresses stand, until they have been stale for as long as dropped ones linger.
    pub fn update(&mut self, found: Result<Found, String>, now: Instant) {
        self.failure = found.as_ref().err().cloned();
        let Ok(Found { mut addresses, ttl, gap }) = found else {
            self.expires = Some(now + RETRY);
            return self.age(now);
        };
        self.is_known |= gap.is_none();
        if gap.is_some() && self.is_kept {
            let is_ipv4 = addresses.iter().any(IpAddr::is_ipv4);
            addresses.extend(self.addresses.iter().filter(|old| old.is_ipv4() != is_ipv4));
        }
        self.failure = gap;
        let mut seen = std::collections::HashSet::new();
        addresses.retain(|address| seen.insert(*address));
        self.lingering.extend(self.addresses.iter().map(|address| (*address, now + GRACE)));
        self.lingering.retain(|(address, _)| !addresses.contains(address));
        self.addresses = addresses;
        self.expires =
            Some(now + Duration::from_secs(ttl.unwrap_or(0).clamp(SHORTEST_TTL, LONGEST_TTL).into()));
        self.stale_since = self.expires;
        self.age(now);
    }

    pub fn age(&mut self, now: Instant) {
        self.lingering.retain(|(_, until)| now < *until);
        if !self.is_kept && self.stale_since.is_some_and(|since| now >= since + GRACE) {
            self.addresses.clear();
        }
    }

    /// The present and the lingering addresses that a connect may be decided by.
    pub fn held(&self) -> (Vec<IpAddr>, Vec<IpAddr>) {
        let mut present: Vec<_> = self.addresses.iter().copied().filter(is_ordinary).collect();
        present.sort_unstable();
        (present, self.lingering.iter().map(|(address, _)| *address).filter(is_ordinary).collect())
    }
}

pub fn is_ordinary(address: &IpAddr) -> bool {
    !is_special(*address) && !is_synthetic(*address)
}

#[test]
fn addresses_expire_linger_and_go() {
    let (start, mut entry) = (Instant::now(), Entry::default());
    let at = |seconds| start + Duration::from_secs(seconds);
    let [one, two, metadata] = ["192.0.2.1", "192.0.2.2", "169.254.0.1"].map(|text| text.parse().unwrap());
    entry.update(Ok(Found { addresses: vec![one, metadata], ttl: Some(1), gap: None }), at(0));
    assert_eq!((entry.is_fresh(at(29)), entry.is_fresh(at(30))), (true, false));
    assert_eq!(entry.held(), (vec![one], vec![]));

    entry.update(Ok(Found { addresses: vec![two], ttl: Some(u32::MAX), gap: None }), at(30));
    assert_eq!((entry.expires, entry.held()), (Some(at(3630)), (vec![two], vec![one])));
    entry.age(at(330));
    assert_eq!(entry.held(), (vec![two], vec![]));

    entry.update(Err("down".into()), at(3630));
    assert_eq!(entry.held(), (vec![two], vec![]));
    entry.is_kept = true;
    entry.update(Err("down".into()), at(3930));
    assert_eq!(entry.held(), (vec![two], vec![]));
    entry.is_kept = false;
    entry.update(Err("down".into()), at(3930));
    assert_eq!(entry.held(), (vec![], vec![]));
}

#[test]
fn half_an_answer_neither_settles_a_denied_name_nor_frees_its_other_addresses() {
    let (now, mut entry) = (Instant::now(), Entry { is_kept: true, ..Entry::default() });
    let [four, six] = ["192.0.2.1", "2001:db8::1"].map(|text| text.parse().unwrap());
    let half = || Ok(Found { addresses: vec![four], ttl: None, gap: Some("down".into()) });
    entry.update(half(), now);
    assert!(!entry.is_known);
    entry.update(Ok(Found { addresses: vec![four, six], ..Found::default() }), now);
    entry.update(half(), now);
    assert_eq!((entry.is_known, entry.held()), (true, (vec![four, six], vec![])));
}
