//! The denied names that must be known, since a numeric rule would otherwise allow their addresses.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use varek_policy::Effective;

#[derive(Clone)]
pub struct Denied {
    names: BTreeSet<String>,
    dns_server: Option<SocketAddr>,
}

impl Denied {
    pub fn new(policy: &Effective, dns_server: Option<SocketAddr>) -> Self {
        let names = policy.subjects().flat_map(|(_, layers)| layers.names_denied_ahead_of_numbers());
        Self { names: names.map(String::from).collect(), dns_server }
    }

    pub fn is_empty(&self) -> bool {
        self.names.is_empty()
    }

    /// Those of the policy that a reload brings.
    pub fn next(&self, policy: &Effective) -> Self {
        Self::new(policy, self.dns_server)
    }

    /// Tries the names that `known` lacks, while a policy can still be refused with nothing lost.
    pub fn ensure_answered(&self, known: Option<&Self>) -> Result<(), String> {
        let is_new = |name: &&String| !known.is_some_and(|known| known.names.contains(*name));
        let names = Vec::from_iter(self.names.iter().filter(is_new).cloned());
        if names.is_empty() {
            return Ok(());
        }
        let unanswered = varek_egress::first_unanswered(self.dns_server, names);
        let unanswered = unanswered.map_err(|error| format!("cannot look up the denied names: {error}"))?;
        unanswered.map_or(Ok(()), |(name, why)| self.do_without(&name, &why))
    }

    /// Fails if the run cannot do without this name's addresses.
    pub fn do_without(&self, name: &str, why: &str) -> Result<(), String> {
        if !self.names.contains(name) {
            return Ok(());
        }
        Err(format!(
            "cannot look up {name}, so a later numeric rule would allow the addresses that its rule is to \
             stop: {why}; try again, or give them by number instead"
        ))
    }
}
